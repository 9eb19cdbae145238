"""Print the summary after pyinfra's table: that all is converged, what changed, or what failed."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import click
from pyinfra.api.state import State, StateStage

from mlrack.errors import short_list
from mlrack.kube.changes import Change
from mlrack.kube.record import RECORD_CHANGE
from mlrack.pyinfra_internals import (
    has_detected_changes,
    is_idempotent,
    operation_meta,
    operation_name,
)
from mlrack.reporting.report import RunReport
from mlrack.run import Run
from mlrack.stack.upgrade import UpgradeHeldForNonJobReason
from mlrack.suggestions import complete_commands

_NAMED = 3
_NAMED_HOSTS = 8


class UserDefinedOperation(NamedTuple):
    """A pyinfra operation that the site has added to deploy.py."""

    name: str
    hosts: list[str]
    #: False if the operation runs every time or on a condition, and so says nothing about drift.
    idempotent: bool


def user_operations_with_changes(run: Run) -> Iterator[UserDefinedOperation]:
    """Yield deploy.py's own operations that are due or, once executing, have changed something."""
    state = run.state
    for key in state.get_op_order():
        metas = {host: meta for host in run.hosts if (meta := operation_meta(host, key))}
        due = [host for host, meta in metas.items() if has_detected_changes(meta)]
        if state.is_executing:
            due = [host for host, meta in metas.items() if meta.is_complete() and meta.executed]
        if due and key not in run.plan.operations:
            names = sorted(host.name for host in due)
            yield UserDefinedOperation(
                operation_name(state, key), names, is_idempotent(due[0], key)
            )


def print_run_summary(state: State, report: RunReport) -> None:
    run = Run.of_pyinfra_state(state)
    finished = not state.is_executing or state.current_stage == StateStage.Disconnect
    if run and finished and not state.failed_hosts and (state.is_executing or not report.errors):
        notes = [line for lines in run.notes for line in lines()] if state.is_executing else []
        lines, colour = (
            [*map(complete_commands, notes), format_change_summary(run)],
            "yellow" if run.plan.held_changes else "green",
        )
    else:
        changed = [format_changes_before_failure(run)] if run and state.is_executing else []
        lines, colour = [*changed, format_failure_summary(state, run, report)], "red"
    click.echo("\n".join(["", *lines[:-1], click.style(lines[-1], colour, bold=True)]), err=True)


def format_change_summary(run: Run) -> str:
    done = run.state.is_executing
    if not done and not run.state.check_for_changes:
        return "Nothing was changed. Leave out -y to see what is due."
    parts = [*_lines_by_heading(run, lambda _: True), *_user_operation_lines(run)]
    if not parts and any(RECORD_CHANGE in changes for changes in run.plan.changes.values()):
        parts = ["only mlrack's own record of what it has installed"]
    if not parts and not run.plan.held_changes:
        return "Converged: nothing was changed." if done else "Converged: nothing is due."
    heading = "Changed:" if done else "Nothing was changed. Due:"
    text = "\n  ".join([heading, *parts]) if parts else "Nothing was changed."
    return "\n".join([text, *_held_change_lines(run)])


def format_changes_before_failure(run: Run) -> str:
    """Return what a failed run has changed, and apart from that what it had only begun."""
    begun = {id(change) for changes in run.plan.unfinished.values() for change in changes}
    made = [*_lines_by_heading(run, lambda c: id(c) not in begun), *_user_operation_lines(run)]
    sections = {
        "Changed:": made,
        "Begun, and not finished:": [*_lines_by_heading(run, lambda c: id(c) in begun)],
    }
    shown = ["\n  ".join([title, *lines]) for title, lines in sections.items() if lines]
    return "\n".join([*(shown or ["Changed: nothing."]), *_held_change_lines(run)])


def _lines_by_heading(run: Run, is_wanted: Callable[[Change], bool]) -> Iterator[str]:
    """Yield a summary line for each component of the run, with its changes named or counted.

    The update of mlrack's own record is left out, since it follows almost every other change.
    """
    unmade = ("held", "wait") if run.state.is_executing else ("held",)
    for heading, changes in run.plan.changes.items():
        shown = (each for each in changes if each.action not in unmade and each != RECORD_CHANGE)
        if made := list(filter(is_wanted, shown)):
            counts = Counter(change.action for change in made)
            named = (f"{change.action} {change.subject}" for change in made)
            counted = (f"{count} {action}" for action, count in counts.items())
            yield f"{heading}: {', '.join(named if len(made) <= _NAMED else counted)}"


def _user_operation_lines(run: Run) -> Iterator[str]:
    for operation in user_operations_with_changes(run):
        yield f"{operation.name}: {short_list(operation.hosts, _NAMED_HOSTS)}"


def _held_change_lines(run: Run) -> Iterator[str]:
    for title, is_for_other_reason in (("Held back", True), ("Held back for running work", False)):
        if held := [
            f"{change.subject}: {change.note}"
            for change in run.plan.held_changes
            if isinstance(change, UpgradeHeldForNonJobReason) == is_for_other_reason
        ]:
            yield "\n  ".join([f"{title}:", *held])
    yield from advice_on_held_changes(run)


def advice_on_held_changes(run: Run) -> Iterator[str]:
    """Say how to let through the changes that wait for running jobs, if there are any."""
    if all(isinstance(change, UpgradeHeldForNonJobReason) for change in run.plan.held_changes):
        return
    yield (
        "Deploy again when that work has ended. To go ahead now, which may end it, deploy once "
        "with `--data disrupt_jobs=true`."
    )
    if run.settings.queues_closed:
        yield (
            "Once the queues are closed (queues_closed), a job that is named above is either "
            "running, or waiting and unable to survive the change. Delete those that wait, and "
            "submit them again afterwards."
        )
    else:
        yield "To stop new jobs from starting meanwhile, set queues_closed = True and deploy."


def format_failure_summary(state: State, run: Run | None, report: RunReport) -> str:
    # The first host to fail has the cause. Later ones may only have been stopped by it.
    places = {name: place for place, name in enumerate(run.failures if run else ())}
    hosts = sorted(state.inventory, key=lambda host: places.get(host.name, len(places)))
    for key in state.get_op_order() if state.is_executing else ():
        for host in hosts:
            meta = operation_meta(host, key)
            failed = meta and meta.is_complete() and not meta.did_succeed()
            if failed and host in state.failed_hosts:
                name = operation_name(state, key)
                on_cluster = run and key in run.cluster_operations
                if not (error := run and run.failures.get("" if on_cluster else host.name)):
                    return f"Failed: {name}, on {host}.\nFix the error that it shows and run again."
                where = "" if on_cluster else f", on {host}"
                cause = error.cause.splitlines()[0]
                return f"Failed: {name}{where}. {cause}\n{error.remedy}".strip()
    if report.stopped or not state.failed_hosts:
        first = (report.stopped or "It stopped early.").splitlines()[0]
        return f"Failed: {first}\nFix any error that is shown above, and run again."
    names = ", ".join(sorted(host.name for host in state.failed_hosts))
    return f"Failed: {names} cannot be reached.\n{advice_on_unreachable_hosts(run)}"


def advice_on_unreachable_hosts(run: Run | None) -> str:
    """Say what to do about hosts that did not connect, and how to drain those that are nodes."""
    machines = (run.survey.machine(host) for host in run.state.failed_hosts) if run else ()
    nodes = [machine.node for machine in machines if machine and machine.node]
    advice = "Check that SSH works, and run again."
    if nodes:
        command = f"mlrack node drain {nodes[0] if len(nodes) == 1 else 'NODE'}"
        advice += f" If a node stays off, `{command}` takes it out of service, and runs skip it."
    return complete_commands(advice)
