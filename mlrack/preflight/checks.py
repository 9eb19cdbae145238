"""Collect the problems that can be detected before the first write."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from functools import partial
from pathlib import Path

from mlrack.component import Component
from mlrack.errors import MlrackError, Problem, ProblemsError, warning_problem
from mlrack.kube.objects import dig
from mlrack.kube.plan import list_crds_ahead
from mlrack.preflight import (
    HostCheck,
    assumptions,
    cluster,
    host_checks,
    images,
    neighbours,
    omissions,
    pull_secrets,
)
from mlrack.preflight.inventory import warn_of_hosts_in_no_node_group
from mlrack.reporting import report
from mlrack.run import Run
from mlrack.settings.types import did_you_mean
from mlrack.site import Site
from mlrack.stack import adoption, upgrade
from mlrack.stack.render import ComponentStack


def site_problems(run: Run) -> list[Problem]:
    def find() -> list[Problem]:
        settings = run.settings
        return [
            *report.check_reporting_settings(settings),
            *omissions.warn_if_only_setting_is_empty(settings),
            *omissions.warn_of_empty_settings_files(settings),
            *omissions.warn_of_ignored_group_data(run.state),
            *warn_of_hosts_in_no_node_group(run),
        ]

    return [*run.survey.problems, *run.site.live.compute_once(("site problems",), find)]


def host_problems(site: Site, checks: Sequence[HostCheck]) -> Iterator[Problem]:
    for machine in site.machines if checks else ():
        if not (facts := machine.facts):
            continue
        bound = (partial(check, machine, facts) for check in checks)
        found = [
            problem
            for check in bound
            for problem in _run_check_catching_errors(machine.name, check)
        ]
        yield from found
        for path, reason in facts.unreadable.items() if "gpu_nodes" in machine.groups else ():
            if not any(path in problem.cause for problem in found):
                remedy = "The checks that need this file cannot be made. Make it readable for root."
                yield warning_problem(machine.name, f"Cannot read {path}: {reason}.", remedy)


def new_host_problems(run: Run) -> list[Problem]:
    """Run the host checks registered since the last call, and return their problems."""
    registered = host_checks.get(run.state, {})
    due = [check for check, made in registered.items() if not made]
    registered.update(dict.fromkeys(due, True))
    return list(host_problems(run.site, due))


def cluster_problems(
    run: Run, render_components: Callable[[], ComponentStack] | None
) -> Iterator[Problem]:
    """Check the cluster, and register the same checks to be repeated once it is locked.

    `render_components`, if given, renders the components to check along with the cluster.
    """
    is_first_block = not run.cluster_lock.rechecks
    if render_components and is_first_block:
        list_crds_ahead(run.site.cluster)
    run.cluster_lock.rechecks.append(partial(_repeat_preflight_under_lock, run, render_components))
    return _cluster_and_component_problems(run, render_components)


def _cluster_and_component_problems(
    run: Run, render_components: Callable[[], ComponentStack] | None
) -> Iterator[Problem]:
    applied = (lambda: render_components().objects()) if render_components else list
    yield from _run_check_catching_errors(
        "cluster", partial(cluster.check_cluster, run.site, applied)
    )
    if render_components:
        yield from _run_check_catching_errors(
            "only", partial(check_only_names_known_components, run, _deploy_file_text(run))
        )
        yield from _run_check_catching_errors(
            "components", lambda: _component_problems(render_components(), run.listed)
        )
        yield from _run_check_catching_errors(
            "components", partial(images.check_images, run, render_components)
        )


def _repeat_preflight_under_lock(
    run: Run, render_components: Callable[[], ComponentStack] | None
) -> None:
    """Repeat preflight, and raise on an error or if a component must now be held back.

    A job that has started since the plan was made can hold back an upgrade.
    """
    found = list(_cluster_and_component_problems(run, render_components))
    if render_components:
        trial = copy(render_components())
        trial.held = dict(trial.held)
        upgrade.hold_back_blocked_upgrades(trial)
        for name, change in trial.held.items():
            if name not in render_components().held:
                cause = (
                    f"Since the plan was made, it has to be held back: {change.note.rstrip('.')}."
                )
                found.append(Problem(name, cause, "Run again, to apply the other changes."))
    if errors := [problem for problem in found if not problem.warning]:
        raise ProblemsError(errors)


def check_only_names_known_components(run: Run, pending_code: str = "") -> Iterator[Problem]:
    """Yield an error for each name in `only` that no component has.

    A name that occurs in the text `pending_code` passes, since that code may declare it.
    """
    for name in run.settings.only:
        declared = (text for each in run.components() for text in (each.name, each.task_name))
        names = dict.fromkeys([*declared, *run.site.record.components])
        if name not in names and not re.search(rf"\b{re.escape(name)}\b", pending_code):
            yield Problem("only", f"There is no component {name!r}.", did_you_mean(name, names))


def _deploy_file_text(run: Run) -> str:
    path = Path(run.state.current_deploy_filename or "")
    return path.read_text(errors="replace") if run.settings.only and path.is_file() else ""


def _run_check_catching_errors(
    subject: str, check: Callable[[], Iterable[Problem] | None]
) -> Iterator[Problem]:
    """Yield a check's problems. Report an MlrackError as a problem, so that other checks run."""
    try:
        yield from check() or ()
    except ProblemsError as error:
        yield from error.problems
    except MlrackError as error:
        yield Problem(subject, error.cause, error.remedy)


def _component_problems(stack: ComponentStack, component_names: list[str]) -> Iterator[Problem]:
    site = stack.site
    yield from _run_check_catching_errors(
        "settings", partial(omissions.check_for_accidental_removals, stack)
    )
    yield from _run_check_catching_errors(
        "settings", partial(pull_secrets.check_pull_secrets, stack)
    )
    for component in stack.components:
        check_site = partial(component.rules.check_site, site, stack.is_selected)
        yield from _run_check_catching_errors(component.task_name, check_site)
    known = {component.name: component for component in stack.components}
    coming = {
        part.component.name
        for part in stack.with_only_components(component_names).selected_components
    }
    for part in stack.selected_components:
        name = part.component.name
        for check in part.checks:
            yield from _run_check_catching_errors(name, check)
        for needed in part.component.required_components(site.settings):
            if needed not in coming and not _is_installed(site, needed, known.get(needed)):
                line = known[needed].task_name if needed in known else needed
                yield Problem(
                    name,
                    f"It requires {line}, which is neither installed nor part of this run.",
                    f"List {line} in deploy.py, in this block or before it, and switch it on.",
                )
    yield from _run_check_catching_errors(
        "other software", partial(neighbours.check_for_overlapping_software, stack)
    )
    yield from _run_check_catching_errors(
        "cluster", partial(assumptions.check_cluster_assumptions, stack, component_names)
    )
    yield from _run_check_catching_errors(
        "adoption", partial(adoption.check_existing_installations, stack)
    )
    upgrades = list(
        _run_check_catching_errors("upgrade", partial(upgrade.check_version_changes, stack))
    )
    yield from upgrades
    explained = {problem.subject for problem in upgrades}
    yield from (each for each in _check_objects_are_valid(stack) if each.subject not in explained)


def _is_installed(site: Site, name: str, component: Component | None) -> bool:
    if component and not component.rules.needs_workloads:
        return name in site.record.components
    return site.record.has_workloads(name)


def _check_objects_are_valid(stack: ComponentStack) -> Iterator[Problem]:
    diffs = stack.planner.plan(stack.objects())
    # An object that is invalid now may fit the CRD schema that this run is about to install.
    renewed = {
        (dig(diff.desired, "spec", "group"), dig(diff.desired, "spec", "names", "kind"))
        for diff in diffs
        if diff.action and diff.ref.kind == "CustomResourceDefinition"
    }
    for diff in diffs:
        if diff.is_invalid and diff.ref[:2] not in renewed:
            yield Problem(
                str(diff.ref),
                f"It would be {diff.note}",
                "Correct the setting or patch behind it. An object that may hold data is never "
                "replaced: if it must be, delete it yourself.",
            )
