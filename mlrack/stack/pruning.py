"""End a run: delete the installed objects that are no longer wanted, and update mlrack's list."""

from collections.abc import Iterator
from itertools import takewhile

from mlrack.charts.revision import DELETE
from mlrack.component import Step
from mlrack.errors import short_list
from mlrack.kube.changes import Change
from mlrack.kube.names import GUARDS, TEAM, WORKLOADS
from mlrack.kube.normalise import is_custom_resource
from mlrack.kube.objects import Ref, dig, labels
from mlrack.kube.prune import RemovalPlan, execute_removal, plan_removal
from mlrack.kube.record import RECORD_CHANGE, InstallRecord, InstallRecordEntry, component_note_key
from mlrack.site import Site
from mlrack.stack import guard, intake
from mlrack.stack.chart_steps import ChartDeleteHooks
from mlrack.stack.finalizers import delete_custom_resources
from mlrack.stack.render import ComponentStack

_SHAREABLE = ("CustomResourceDefinition", "Namespace", "Secret")


class PruneStep(Step):
    name = "Remove what is no longer wanted"
    component = "prune"

    def __init__(self, stack: ComponentStack, *, delete_data: bool = False) -> None:
        self._stack, self._site, self._delete_data = stack, stack.site, delete_data

    def plan(self) -> list[Change]:
        removal = self._plan_removal()
        for warning in _warnings_about_kept_objects(self._site, removal.kept):
            self._site.warn(warning)
        held = (
            guard.change_held_for_jobs(each.subject, "its removal", each.work)
            for each in self._held_back_for_jobs()
        )
        due = self._changes_with_hooks(removal) or _plan_record_update(
            self._site, self._record_after_removal(removal)
        )
        return [*held, *due]

    def execute(self) -> None:
        unwanted = [ref for refs in self._unwanted_refs_by_component().values() for ref in refs]
        with intake.refuse_jobs_during_prune(self._stack, self._plan_removal(), unwanted):
            # Plan again, since a job may have arrived before the policy took effect.
            removal = self._plan_removal()
            # Work out the record before the removal, since a job may end meanwhile.
            record = self._record_after_removal(removal)
            with self._chart_delete_hooks(removal).around_removal() as rest:
                execute_removal(
                    self._site.cluster, self._delete_custom_resources_first(rest), self._site.waiter
                )
            self._site.save_record(record)

    def unwanted_objects_in_use(self) -> list[guard.ObjectsNeededByJobs]:
        return list(guard.objects_used_by_jobs(self._stack, self._unwanted_refs_by_component()))

    def _held_back_for_jobs(self) -> list[guard.ObjectsNeededByJobs]:
        return [] if self._site.settings.disrupt_jobs else self.unwanted_objects_in_use()

    def _chart_delete_hooks(self, removal: RemovalPlan) -> ChartDeleteHooks:
        wanted = self._wanted_record_entries() if removal.groups else {}
        refs = (ref for entry in wanted.values() for ref in entry.objects)
        # Components may share a namespace, a CRD or the pull secret.
        needed = {ref for ref in refs if ref.kind not in _SHAREABLE}
        # A component that was renamed lives on, since another one now wants its objects.
        going = [
            name
            for name, entry in self._site.record.components.items()
            if name not in wanted and needed.isdisjoint(entry.objects)
        ]
        return ChartDeleteHooks(self._site, removal, going)

    def _changes_with_hooks(self, removal: RemovalPlan) -> list[Change]:
        before, after = map(self._chart_delete_hooks(removal).changes, DELETE)
        return [*before, *removal.changes, *after]

    def _delete_custom_resources_first(self, removal: RemovalPlan) -> RemovalPlan:
        """Delete a removal plan's custom resources, and return the plan for the other objects."""
        resources = list(
            takewhile(lambda group: is_custom_resource(Ref.of(group[0])), removal.groups)
        )
        for group in resources:
            delete_custom_resources(self._stack, group)
        return RemovalPlan(removal.groups[len(resources) :])

    def _wanted_record_entries(self) -> dict[str, InstallRecordEntry]:
        settings, parts = self._site.settings, self._stack.parts
        refs = {part.component: part.refs() for part in parts}
        return {each.name: InstallRecordEntry(each.version(settings), refs[each]) for each in refs}

    def _unwanted_refs_by_component(self) -> dict[str, list[Ref]]:
        """Return the installed objects that are no longer wanted, by component in install order."""
        recorded = self._site.record.components
        needed = {ref for entry in self._wanted_record_entries().values() for ref in entry.objects}
        names = dict.fromkeys([*(each.name for each in self._stack.components), *recorded])
        return {
            name: [ref for ref in recorded[name].objects if ref not in needed]
            for name in names
            if name in recorded and self._stack.is_selected(name)
        }

    def _plan_removal(self) -> RemovalPlan:
        wanted, held = (
            self._wanted_record_entries(),
            {ref for each in self._held_back_for_jobs() for ref in each.refs},
        )
        known = {component.name: component for component in self._stack.components}
        stale, byproducts = [], []
        for name, unwanted in self._unwanted_refs_by_component().items():
            refs = [ref for ref in unwanted if ref not in held]
            # Remove run-time objects only along with the component's controllers. Afterwards,
            # objects with those names belong to someone else.
            if name in known and name not in wanted and any(r.kind in WORKLOADS for r in refs):
                made = list(map(Ref.of, known[name].rules.runtime_objects))
                byproducts += made
                refs += made
            stale.append(refs)
        client, delete_data = self._site.cluster, self._delete_data
        return plan_removal(client, stale, made_by_controllers=byproducts, delete_data=delete_data)

    def _record_after_removal(self, removal: RemovalPlan) -> InstallRecord:
        """Return mlrack's record of installed objects as it should be after the removal.

        Objects that stay for their data or for running jobs remain listed, for a later run to find.
        """
        record, wanted = self._site.record, self._wanted_record_entries()
        components = dict(record.components)
        staying = {
            *removal.kept,
            *(ref for each in self._held_back_for_jobs() for ref in each.refs),
        }
        for name in filter(self._stack.is_selected, {**components, **wanted}):
            old = components.pop(name, InstallRecordEntry())
            new = wanted.get(name, InstallRecordEntry(old.version))
            if listed := [*new.objects, *(ref for ref in old.objects if ref in staying)]:
                components[name] = InstallRecordEntry(new.version, listed)
        gone = tuple(component_note_key(n, "") for n in record.components if n not in components)
        return InstallRecord(
            components, {k: v for k, v in record.notes.items() if not k.startswith(gone)}
        )


class SaveRecordNotesStep(Step):
    name = "Record the results"
    component = "prune"

    def __init__(self, site: Site) -> None:
        self._site = site

    def plan(self) -> list[Change]:
        return _plan_record_update(self._site, self._site.record)

    def execute(self) -> None:
        self._site.save_record(self._site.record)


def _warnings_about_kept_objects(site: Site, kept: dict[Ref, str]) -> Iterator[str]:
    """Yield warnings about the objects that stay although they are no longer wanted.

    Removed teams share one warning for all their objects. Quotas and policies get none.
    """
    homes = (ref.name for ref in kept if ref.kind in ("Namespace", "Profile"))
    teams = {name for name in homes if TEAM in labels(site.namespaces.get(name))}
    if teams:
        yield (
            f"These teams were removed, and their data and limits stay: "
            f"{short_list(sorted(teams), 8)}. "
            "`mlrack team purge TEAM...` deletes what they have left."
        )
    volumes = site.live.list("v1", "PersistentVolume") if teams else []
    claimed_from = {Ref.of(each): dig(each, "spec", "claimRef", "namespace") for each in volumes}
    for ref, reason in kept.items():
        home = ref.name if ref.kind in ("Namespace", "Profile") else ref.namespace
        if ref.kind not in GUARDS and claimed_from.get(ref, home) not in teams:
            yield f"{ref} is no longer wanted, but stays: {reason}."


def _plan_record_update(site: Site, record: InstallRecord) -> list[Change]:
    if site.record_with_pending_notes(record) == site.record:
        return []
    return [RECORD_CHANGE]
