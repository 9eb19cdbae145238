"""Catch configuration mistakes, above all a missing setting that would delete objects.

A missing setting is not treated as an empty one. A setting that is given is complete: whatever it
leaves out is removed.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from pyinfra.api.state import State

from mlrack import shim
from mlrack.component import Component
from mlrack.errors import MlrackError, Problem, short_list, warning_problem
from mlrack.kube.names import DATA, GUARDS, KEEP
from mlrack.kube.objects import Ref, annotations
from mlrack.kube.parallel import parallel_map
from mlrack.kube.record import InstallRecordEntry
from mlrack.pins import RELEASES
from mlrack.settings import Settings
from mlrack.site import Site
from mlrack.stack.render import ComponentStack
from mlrack.yamlfile import read_documents

_NAMED = 8
# Prune keeps objects of these kinds if they hold anything.
_SAFE = DATA | {"Namespace", "CustomResourceDefinition"}
_LOST = (
    "Otherwise bring the setting back: check that no file of group_data/ is missing, and that "
    "this is the right site."
)


def check_unset_setting_loses_nothing(
    settings: Settings, setting: str, losses: Iterable[object]
) -> Iterator[Problem]:
    """Yield an error if the items in `losses` would be deleted only because a setting is unset."""
    if setting not in settings.model_fields_set and (lost := list(losses)):
        default = getattr(settings, setting)
        if isinstance(default, list | tuple):
            default = [item.model_dump(exclude_unset=True) for item in default]
        written = f"{setting} = {default!r}".replace("'", '"')
        cause = f"It is not set, so a deploy would take away {short_list(lost, _NAMED)}."
        yield Problem(setting, cause, f"Write `{written}` if that is meant. {_LOST}")


def check_for_accidental_removals(stack: ComponentStack) -> Iterator[Problem]:
    site, recorded = stack.site, stack.site.record.components
    wanted = {part.component.name: set(part.refs()) for part in stack.parts}
    needed = {ref for refs in wanted.values() for ref in refs}
    losses = defaultdict[str, dict[str, Ref]](dict)
    for component in stack.components:
        if not stack.is_selected(name := component.name) or name not in recorded:
            continue
        stale = [ref for ref in _prunable_objects(recorded[name]) if ref not in needed]
        if not wanted.get(name) and hasattr(site.settings, component.enabling_setting):
            yield from _check_emptied_component_is_off(site, component, stale)
            continue
        yield from _check_version_change_is_explicit(site.settings, component, recorded[name])
        for ref in stale:
            if loss := component.rules.loss_if_pruned(site, ref):
                losses[loss.setting][loss.what] = ref
    for setting, lost in losses.items():
        yield from check_unset_setting_loses_nothing(
            site.settings, setting, _existing_objects_not_kept(site, lost)
        )


def warn_if_only_setting_is_empty(settings: Settings) -> Iterator[Problem]:
    if "only" in settings.model_fields_set and not settings.only:
        yield warning_problem(
            "only", "It is empty, which means all components.", "Name components, or leave it out."
        )


def warn_of_empty_settings_files(settings: Settings) -> Iterator[Problem]:
    of_charts = (
        (f"charts[{entry.name}].{key}", getattr(entry, key))
        for entry in settings.charts
        for key in ("values", "patches")
    )
    for setting, given in (*settings, *of_charts):
        if setting.endswith(("values", "patches")):
            for entry in given if isinstance(given, list | tuple) else [given]:
                # A file that cannot be read is an error where it is used.
                with suppress(MlrackError):
                    if isinstance(entry, str) and not any(read_documents(entry)):
                        remedy = "Bring its content back, or take it out of the setting."
                        yield warning_problem(setting, f"{entry} is empty.", remedy)


def warn_of_ignored_group_data(state: State) -> Iterator[Problem]:
    """Warn about files in group_data/ whose settings reach no host.

    pyinfra reads only group_data/GROUP.py, and silently ignores any other file there.
    """
    inventory = shim.inventory_path.absolute()
    # pyinfra makes a group of an inventory's name, so a file may be meant for another inventory.
    siblings = (path.stem for path in inventory.parent.glob("*.py") if inventory.is_file())
    groups = {"all", *siblings, *(group for host in state.inventory for group in host.groups)}
    for home in dict.fromkeys(path.resolve() for path in (Path(state.cwd or ""), inventory.parent)):
        for path in sorted((home / "group_data").glob("[!._]*")):
            if path.suffix != ".py":
                cause = "pyinfra ignores it, since it reads only files named GROUP.py."
                yield warning_problem(
                    f"group_data/{path.name}", cause, "Move its settings into all.py."
                )
            elif path.stem not in groups:
                cause = f"Its settings reach no host, since none is in the group {path.stem!r}."
                yield warning_problem(
                    f"group_data/{path.name}", cause, "Name it all.py, or after a group."
                )


def _prunable_objects(entry: InstallRecordEntry) -> list[Ref]:
    """Return the objects that mlrack installed for a component and that a prune could delete.

    If the component was removed already, its quotas and policies stay with its data.
    """
    kinds = {ref.kind for ref in entry.objects}
    was_removed = "Namespace" in kinds and kinds <= {*_SAFE, *GUARDS, "Secret"}
    safe = _SAFE | GUARDS if was_removed else _SAFE
    return [ref for ref in entry.objects if ref.kind not in safe]


def _existing_objects_not_kept(site: Site, refs: dict[str, Ref]) -> Iterator[str]:
    for what, live in zip(refs, parallel_map(site.cluster.read, list(refs.values())), strict=True):
        if live and annotations(live).get(KEEP) != "true":
            yield what


def _check_emptied_component_is_off(
    site: Site, component: Component, to_prune: list[Ref]
) -> Iterator[Problem]:
    switch, settings = component.enabling_setting, site.settings
    given = settings.model_fields_set.intersection(component.switches or [switch])
    said = any(not getattr(settings, name) for name in given)
    if not said and (
        lost := list(_existing_objects_not_kept(site, {str(ref): ref for ref in to_prune}))
    ):
        yield Problem(
            component.name,
            f"It lists no object any more, and that would take away {short_list(lost, _NAMED)}.",
            f"Write `{switch} = False` if that is meant. Otherwise bring back what it lost.",
        )


def _check_version_change_is_explicit(
    settings: Settings, component: Component, entry: InstallRecordEntry
) -> Iterator[Problem]:
    """Yield an error if the component's version would change while `stack_release` is unset.

    An upgrade prunes objects, and an upgrade of Pipelines cannot be rolled back.
    """
    name, new = component.name, component.version(settings)
    by_release = name in RELEASES[settings.stack_release] and not getattr(
        settings, f"{name}_version"
    )
    if by_release and entry.version not in ("", new):
        yield from check_unset_setting_loses_nothing(
            settings,
            "stack_release",
            ["the installed versions of the components, by installing other ones"],
        )
