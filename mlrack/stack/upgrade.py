"""Check that a component may change its version, and install the versions that it cannot skip.

Such an intermediate version is called a waypoint.
"""

from collections.abc import Iterator
from dataclasses import replace

from mlrack.component import Component, Step, Upgrade
from mlrack.errors import MlrackError, Problem, warning_problem
from mlrack.kube.changes import Change
from mlrack.kube.compare import ObjectDiff
from mlrack.kube.names import COMPONENT
from mlrack.kube.objects import dig, labels, of_kind
from mlrack.kube.ownership import is_managed_by_mlrack
from mlrack.pins import major_minor, version_numbers
from mlrack.site import Site
from mlrack.stack import guard
from mlrack.stack.closed_queues import closed_queue_predicate
from mlrack.stack.order import all_steps
from mlrack.stack.programs import duplicate_controllers, main_image_name_and_tag
from mlrack.stack.render import ComponentStack, RenderedComponent

#: The key of the record's note on unfinished upgrades: each component's current waypoint.
NOTE = "waypoints"


class UpgradeHeldForNonJobReason(Change):
    """An upgrade that waits for something other than running jobs. Its note gives the remedy."""


def check_version_changes(stack: ComponentStack) -> Iterator[Problem]:
    for part in stack.selected_components:
        upgrade = _planned_upgrade(stack, part)
        yield from filter(None, map(_check_crd_keeps_stored_versions, upgrade.diffs))
        yield from _warn_of_downgrade(stack.site, part.component, upgrade)
        yield from part.component.rules.check_upgrade(stack.site, upgrade)
        for version in _intermediate_versions(stack, part):
            try:
                # Render the waypoint now, so that a missing source fails before any change.
                _stack_at_version(stack, part, version)
            except MlrackError as error:
                cause = f"Its upgrade must pass through {version}. {error.cause}"
                yield Problem(part.component.name, cause, error.remedy)


def hold_back_blocked_upgrades(stack: ComponentStack) -> None:
    """Take out of the run each component whose version change must wait, such as for jobs."""
    site = stack.site
    parts = [] if site.settings.disrupt_jobs else stack.selected_components
    upgrades = {part.component: _planned_upgrade(stack, part) for part in parts}
    is_waiting = closed_queue_predicate(stack)
    work = {
        component.name: [
            job
            for job in component.rules.jobs_disrupted_by_upgrade(site, upgrade)
            if not (is_waiting(job) and component.rules.queued_job_survives_upgrade(upgrade, job))
        ]
        for component, upgrade in upgrades.items()
    }
    for component, upgrade in upgrades.items():
        partners = component.rules.upgrades_with if upgrade.running != upgrade.wanted else ()
        if jobs := [job for name in (component.name, *partners) for job in work.get(name, ())]:
            running, wanted = _version_names(site, component, upgrade)
            what = f"its change from {running} to {wanted}"
            stack.held[component.name] = guard.change_held_for_jobs(component.title, what, jobs)
    for part in stack.selected_components:
        component = part.component
        if note := component.rules.reason_to_delay_upgrade(site, _planned_upgrade(stack, part)):
            stack.held[component.name] = UpgradeHeldForNonJobReason(
                "held", component.title, note=note
            )


def _version_names(site: Site, component: Component, upgrade: Upgrade) -> tuple[str, str]:
    """Return the running and the wanted version, as the manual names them.

    They are the images' tags, unless those name commits, as Trainer v1's do.
    """
    running, wanted = site.record.of(component.name).version, component.version(site.settings)
    if version_numbers(upgrade.running) or running in ("", wanted):
        return upgrade.running, upgrade.wanted
    return running, wanted


def pre_upgrade_steps(stack: ComponentStack) -> Iterator[Step]:
    for part in stack.selected_components:
        yield from part.component.rules.steps_before_upgrade(
            stack.site, _planned_upgrade(stack, part)
        )


def upgrade_steps(stack: ComponentStack) -> Iterator[Step]:
    for part in stack.selected_components:
        if (step := StepwiseUpgrade(stack, part)).plan():
            yield step


class StepwiseUpgrade(Step):
    """A step that installs each version that an upgrade cannot skip, and plans its side effects."""

    def __init__(self, stack: ComponentStack, part: RenderedComponent) -> None:
        self.name = f"{part.component.title}: prepare the upgrade"
        self.component = part.component.name
        self._stack, self._site, self._part = stack, stack.site, part

    def plan(self) -> list[Change]:
        component, upgrade = self._part.component, _planned_upgrade(self._stack, self._part)
        note = f"installed and waited for on the way to {upgrade.wanted}, which cannot skip it"
        return [
            *(
                Change("run", f"{component.title} {version}", note=note)
                for version in _intermediate_versions(self._stack, self._part)
            ),
            *component.rules.upgrade_side_effects(self._site, upgrade),
        ]

    def execute(self) -> None:
        for version in _intermediate_versions(self._stack, self._part):
            # Once the waypoint's controller runs, only this note shows that the wait is unfinished.
            # The note is saved first, because the waypoint's stack reads the record and writes it
            # back.
            self._save_intermediate_version(version)
            for step in all_steps(_stack_at_version(self._stack, self._part, version)):
                self._site.before_write()
                if step.plan():
                    self._site.progress(f"{version}: {step.name}")
                    step.execute()
            self._save_intermediate_version(None)

    def _save_intermediate_version(self, version: str | None) -> None:
        site = self._site
        note = {**(site.get_persistent_note(NOTE) or {}), self.component: version}
        site.set_persistent_note(
            NOTE, {name: noted for name, noted in note.items() if noted} or None
        )
        site.save_record(site.record)


def _planned_upgrade(stack: ComponentStack, rendered: RenderedComponent) -> Upgrade:
    """Return the component's running and wanted versions, with the diffs of its objects.

    The running version comes from the live controller and not from mlrack's record of installed
    objects, so that it is also known during adoption.
    """

    def compute() -> Upgrade:
        rules = rendered.component.rules
        diffs = stack.planner.plan(guard.hold_back_disruptive_changes(stack, rendered.objects())[0])
        main = Upgrade("", "", diffs).diff("Deployment", rules.main)
        if main is None:
            return Upgrade("", "", diffs)
        name, wanted = main_image_name_and_tag(main.desired)
        if not main.action:
            return Upgrade(wanted, wanted, diffs)
        live = map(
            main_image_name_and_tag,
            [main.live, *duplicate_controllers(stack.site, rules, rendered.controller_objects)],
        )
        tags = [tag for other, tag in live if other == name]
        return Upgrade(min(tags, key=version_numbers, default=""), wanted, diffs)

    return stack.site.live.compute_once(("upgrade", rendered.component.name), compute)


def _warn_of_downgrade(site: Site, component: Component, upgrade: Upgrade) -> Iterator[Problem]:
    """Yield a warning if the change is a downgrade.

    The versions come from the controller's image tags, or from mlrack's record of installed objects
    and the settings if a tag is not a version.
    """
    old, new = upgrade.running, upgrade.wanted
    if not (version_numbers(old) and version_numbers(new)):
        installed = site.record.has_workloads(component.name)
        old = site.record.components[component.name].version if installed else ""
        new = component.version(site.settings)
    pairs = list(
        zip(version_numbers(old), version_numbers(new), strict=False)
    )  # "v1.9" is any v1.9.x.
    if next((a > b for a, b in pairs if a != b), False) and any(d.action for d in upgrade.diffs):
        setting = component.setting_name("version")
        yield warning_problem(
            component.name,
            f"This is a downgrade from {old} to {new}. Fields that only {old} knows may be lost "
            "from jobs and queues.",
            f'If that is not meant, put stack_release back, or set {setting} = "{old}".'
            if hasattr(site.settings, setting) or component.source
            else "If that is not meant, use the mlrack that installed it.",
        )


def _intermediate_versions(stack: ComponentStack, rendered: RenderedComponent) -> list[str]:
    site, component, upgrade = stack.site, rendered.component, _planned_upgrade(stack, rendered)
    begun = (site.get_persistent_note(NOTE) or {}).get(component.name)
    if begun and version_numbers(begun) >= version_numbers(upgrade.wanted):
        site.drop_note_entry(NOTE, component.name)
        begun = None  # The upgrade was called off.
    versions = filter(None, (begun, *component.rules.intermediate_versions(site, upgrade)))
    return list(dict.fromkeys(versions))


def _stack_at_version(
    stack: ComponentStack, rendered: RenderedComponent, version: str
) -> ComponentStack:
    site, component = stack.site, rendered.component
    changed = component.rules.intermediate_settings(site) | {
        f"{component.name}_version": version,
        "only": [],
    }
    machines = [replace(m, settings=m.settings.model_copy(update=changed)) for m in site.machines]
    there = Site(site.settings.model_copy(update=changed), site.cluster, machines)
    there.on_warning, there.progress = site.warn, site.progress
    there.before_write = site.before_write
    result = ComponentStack(there, [component], others=stack.components)
    mains = of_kind(result.objects(), "Deployment", component.rules.main)
    if [major_minor(main_image_name_and_tag(main)[1]) for main in mains] != [major_minor(version)]:
        raise MlrackError(
            f"{component.name}_source does not follow {component.name}_version.",
            f"Deploy once with a source of {version}, and then with the version that you want.",
        )
    return result


def _check_crd_keeps_stored_versions(diff: ObjectDiff) -> Problem | None:
    if diff.ref.kind != "CustomResourceDefinition" or not diff.action:
        return None
    stored = dig(diff.live, "status", "storedVersions", default=[])
    offered = [version["name"] for version in diff.desired["spec"]["versions"]]
    if not (dropped := [version for version in stored if version not in offered]):
        return None
    name = diff.ref.name
    served = {version["name"] for version in dig(diff.live, "spec", "versions")}
    if served.isdisjoint(offered) and not is_managed_by_mlrack(diff.live or {}):
        return Problem(
            str(diff.ref),
            f"It serves {', '.join(sorted(served))}, and mlrack's {', '.join(offered)}. It "
            "belongs to another program, or to a much older version.",
            f"To keep that program, switch off {labels(diff.desired)[COMPONENT]}. Otherwise save "
            f"its objects, and run `kubectl delete crd {name}`.",
        )
    return Problem(
        str(diff.ref),
        f"Objects may be stored as {', '.join(dropped)}, which the new definition lacks.",
        "First deploy a version that serves both API versions. With it, rewrite the objects "
        f"(`kubectl get {name} -A -o json | kubectl replace -f -`), then take {dropped[0]} out of "
        "the definition's status.storedVersions.",
    )
