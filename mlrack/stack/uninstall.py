"""Remove all that mlrack has recorded as installed, needing no manifests or working controller."""

from collections.abc import Collection, Iterator

from mlrack.component import Step
from mlrack.errors import MlrackError, short_list
from mlrack.kube.changes import Change
from mlrack.kube.objects import Obj, Ref, dig
from mlrack.kube.occupants import crd_storage_version_and_kind
from mlrack.kube.prune import RemovalPlan, execute_removal, will_be_reclaimed
from mlrack.kube.record import RECORD_CHANGE, InstallRecordEntry
from mlrack.stack import adoption, existing, guard, intake, upgrade
from mlrack.stack.finalizers import delete_custom_resources, wait_briefly_until_gone
from mlrack.stack.pruning import PruneStep
from mlrack.stack.render import ComponentStack


def uninstall_steps(
    stack: ComponentStack, *, delete_data: bool, delete_jobs: bool
) -> Iterator[Step]:
    going = [each.name for each in stack.components if stack.is_selected(each.name)]
    for name in filter(stack.site.record.has_workloads, going):
        if needing := _remaining_dependents(stack, name, going):
            raise MlrackError(
                f"{short_list(needing)} would stay, and requires {name}. Nothing was removed.",
                "Name that component in `only` too. Or switch the component off, and deploy.",
            )
    uninstall = UninstallStep(stack, delete_data=delete_data, delete_jobs=delete_jobs)
    yield intake.AcceptJobsAgainStep(stack.site)
    yield uninstall.end_jobs
    yield uninstall
    for component in stack.components:
        if stack.is_selected(component.name):
            yield from component.rules.steps_after_removal(stack.site)


def _remaining_dependents(
    stack: ComponentStack, name: str, being_removed: Collection[str]
) -> list[str]:
    """Return the installed components that require `name` and are not being removed."""
    site = stack.site
    return [
        each.name
        for each in stack.components
        if name in each.required_components(site.settings)
        and each.name not in being_removed
        and site.record.has_workloads(each.name)
    ]


class DeleteUnfinishedJobsStep(Step):
    name = "Make sure that no job runs"
    component = "jobs"

    def __init__(self, stack: ComponentStack, uninstall: PruneStep, *, delete: bool) -> None:
        self._stack, self._uninstall, self._delete = stack, uninstall, delete

    def plan(self) -> list[Change]:
        return [
            Change("delete", str(Ref.of(job)), note="unfinished") for job in self._jobs_to_delete()
        ]

    def execute(self) -> None:
        delete_custom_resources(self._stack, self._jobs_to_delete())

    def _jobs_to_delete(self) -> list[Obj]:
        found = {
            Ref.of(job): job
            for each in self._uninstall.unwanted_objects_in_use()
            for job in each.work
        }
        if found and not self._delete:
            raise MlrackError(
                f"Jobs are unfinished, so nothing was removed: "
                f"{adoption.abbreviated_names(found)}.",
                "Wait for them, or give --delete-jobs.",
            )
        return list(found.values())


class UninstallStep(PruneStep):
    """An uninstall step, which removes all components or those that the `only` setting selects."""

    name = "Remove the components"
    component = "cluster"

    def __init__(
        self, stack: ComponentStack, *, delete_data: bool = False, delete_jobs: bool = False
    ) -> None:
        super().__init__(stack, delete_data=delete_data)
        self.end_jobs = DeleteUnfinishedJobsStep(
            stack, self, delete=delete_jobs or stack.site.settings.disrupt_jobs
        )

    def plan(self) -> list[Change]:
        removal = self._plan_removal()
        if removal.changes or self._record_after_removal(removal) == self._site.record:
            return [
                *self._changes_with_hooks(removal),
                *self._claims_deleted_with_namespaces(removal),
            ]
        return [RECORD_CHANGE]

    def kept_objects_with_reasons(self) -> dict[Ref, str]:
        return self._plan_removal().kept

    def execute(self) -> None:
        site = self._site
        unwanted = [ref for refs in self._unwanted_refs_by_component().values() for ref in refs]
        with intake.refuse_jobs_during_removal(
            self._stack, unwanted, delete_data=self._delete_data
        ):
            self.end_jobs.execute()  # A job may have arrived since the last check.
            # Drop the notes first, so a deploy after an interrupted uninstall trusts no old result.
            self._clear_component_notes()
            site.save_record(site.record)
            self._execute_removal(self._plan_removal())
            # Plan again: the controllers' own objects are gone now, and may have been the only
            # reason to keep other objects.
            self._execute_removal(removal := self._plan_removal())
            site.save_record(self._record_after_removal(removal))
        for volume in site.cluster.list("v1", "PersistentVolume") if self._delete_data else []:
            claim = dig(volume, "spec", "claimRef", "namespace", default="")
            if dig(volume, "status", "phase") == "Released" and not site.live.get(
                "v1", "Namespace", claim
            ):
                site.warn(
                    f"{Ref.of(volume)} is released, but its data is still on the disk. Unless it "
                    "is retained, its provisioner deletes it once that is installed again."
                )

    def _held_back_for_jobs(self) -> list[guard.ObjectsNeededByJobs]:
        return []  # Nothing is held: an uninstall does not begin while any job is in the way.

    def _claims_deleted_with_namespaces(self, removal: RemovalPlan) -> Iterator[Change]:
        """Yield a deletion for each user's claim that goes with a deleted namespace or Profile."""
        doomed = {Ref.of(obj) for group in removal.groups for obj in group}
        namespaces = {ref.name for ref in doomed if ref.kind in ("Namespace", "Profile")}
        for claim in self._site.live.list("v1", "PersistentVolumeClaim") if namespaces else []:
            if (ref := Ref.of(claim)).namespace in namespaces and ref not in doomed:
                yield Change("delete", str(ref), note="a user's data; it goes with its namespace")

    def _wanted_record_entries(self) -> dict[str, InstallRecordEntry]:
        recorded = self._site.record.components
        return {name: recorded[name] for name in recorded if not self._stack.is_selected(name)}

    def _plan_removal(self) -> RemovalPlan:
        return self._site.live.compute_once(("removal",), super()._plan_removal)

    def _clear_component_notes(self) -> None:
        site, is_selected = self._site, self._stack.is_selected
        for component in self._stack.components:
            for key in component.rules.notes if is_selected(component.name) else ():
                site.set_persistent_note(key, None)
        for key in (existing.NOTE, upgrade.NOTE):
            noted = site.get_persistent_note(key) or {}
            site.set_persistent_note(
                key, {k: v for k, v in noted.items() if not is_selected(k)} or None
            )

    def _execute_removal(self, removal: RemovalPlan) -> None:
        site = self._site
        doomed = [obj for group in removal.groups for obj in group]
        with self._chart_delete_hooks(removal).around_removal() as between_hooks:
            delete_custom_resources(self._stack, list(self._user_resources_with_finalizers(doomed)))
            rest = self._delete_custom_resources_first(between_hooks)
            self._wait_for_volume_reclaim()
            execute_removal(site.cluster, rest, site.waiter)

    def _user_resources_with_finalizers(self, to_delete: list[Obj]) -> Iterator[Obj]:
        """Yield the users' objects that have finalizers and will be deleted with their CRD.

        They must be deleted early, or their finalizers would outlive their controller.
        """
        planned = set(map(Ref.of, to_delete))
        for crd in to_delete if self._delete_data else []:
            if crd["kind"] == "CustomResourceDefinition":
                api, kind = crd_storage_version_and_kind(self._site.cluster, crd)
                for obj in self._site.cluster.list(api, kind, metadata_only=True):
                    if obj["metadata"].get("finalizers") and Ref.of(obj) not in planned:
                        yield obj

    def _wait_for_volume_reclaim(self) -> None:
        """Wait briefly for the volumes of already deleted claims to be reclaimed.

        An interrupted run may have deleted a claim without waiting for its volume.
        """
        site = self._site
        claims = {ref for ref in site.record.refs() if ref.kind == "PersistentVolumeClaim"}
        released = [
            volume
            for volume in (site.cluster.list("v1", "PersistentVolume") if self._delete_data else [])
            if (claim := dig(volume, "spec", "claimRef"))
            and (ref := Ref("", "PersistentVolumeClaim", claim["namespace"], claim["name"]))
            in claims
            and will_be_reclaimed(site.cluster, volume)
            and not site.cluster.read(ref)
        ]
        wait_briefly_until_gone(site, released)
