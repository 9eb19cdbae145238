"""`mlrack rebuild`"""

import sys

import click

from mlrack import backup
from mlrack.cli import verify
from mlrack.cli.options import confirm, inventory_options, yes_option
from mlrack.deploy.session import begin_executing, execute, open_run
from mlrack.deploy.verdict import changes_made, failure
from mlrack.errors import MlrackError, some
from mlrack.lifecycle.rebuild import TakeDown, is_unready, reasons_to_stay
from mlrack.lifecycle.report import Report, reporting
from mlrack.lifecycle.uninstall import Uninstall, required_by
from mlrack.run import Run
from mlrack.run.guard import job_names
from mlrack.verify.results import FAILED
from mlrack.verify.suite import Suite

_ONLY_CONVERGED = 3


@click.command("rebuild")
@inventory_options
@yes_option
def command(inventory: str, data: tuple[str, ...], yes: bool) -> None:
    """Check, back up, uninstall, deploy and verify, under one lock. Data and the hosts stay.

    Exits with 0 when rebuilt and verified, 3 when it only converged because jobs run, and 1 on a
    failure.
    """
    # The deploy is loaded and checked first, and that very deploy is what runs afterwards.
    with reporting("rebuild") as report, open_run(inventory, data, plan=True) as run:
        if failed := sorted(host.name for host in run.state.failed_hosts):
            cause = f"Nothing was changed, since {some(failed)} cannot be reached."
            raise MlrackError(cause, "Check that SSH works, or take it out of the inventory.")
        backup.check(run.settings)
        going, can_back_up = _going(run), not is_unready(run.changes.get("pipelines", []))
        if not yes:
            confirm(f"Take down and install again: {', '.join(going) or 'nothing'}?")
        begin_executing(run, report)
        run.lock()
        if can_back_up:
            _back_up(run, report)
        jobs = _take_down(run, report, going)
        if not execute(run):
            raise MlrackError(failure(run.state, run, report).removeprefix("Failed: "))
        click.echo(f"\n{changes_made(run)}\n", err=True)
        if not can_back_up:
            _back_up(run, report)
        _verify(run, report)
    click.secho(
        f"Only converged, since these run: {jobs}." if jobs else "Rebuilt and verified.", bold=True
    )
    sys.exit(_ONLY_CONVERGED if jobs else 0)


def _going(run: Run) -> list[str]:
    names: list[str] = []
    for part in reversed(run.stack.selected):  # Those first that may require the others.
        name, needing = part.component.name, required_by(run.everything, part.component.name, names)
        reasons = reasons_to_stay(run.stack, part, run.changes.get(name, []))
        if reason := f"{some(needing)} stays, and requires it" if needing else next(reasons, None):
            run.site.warn(f"{part.component.title} is converged in place: {reason}.")
        elif part.objects():
            names.insert(0, name)
    return names


def _back_up(run: Run, report: Report) -> None:
    if run.settings.backup_folder:
        report.begin_step("Back up")
        run.expire()
        backup.make_backup(run.site)


def _take_down(run: Run, report: Report, names: list[str]) -> str:
    """Gives the jobs that keep it from doing so."""
    run.expire()  # A backup takes long enough for a job to start.
    everything = Uninstall(run.everything.listing(run.listed, with_held=True))
    if work := [job for each in everything.in_use() for job in each.work]:
        run.site.warn(f"Nothing is taken down, since these run: {job_names(work)}.")
        return job_names(work)
    step = TakeDown(run.everything.listing(names))
    if changes := step.plan():
        report.begin_step(step.name)
        run.site.progress(f"Taking down {', '.join(names)}")
        run.changes["uninstall"] = changes
        step.execute()
    return ""


def _verify(run: Run, report: Report) -> None:
    report.begin_step("Verify")
    run.lock()
    run.survey_again(run.hosts)
    suite = Suite(run)
    verify.run_suite(suite)
    verify.show(suite.results)
    if suite.signal:
        sys.exit(128 + suite.signal)
    if failed := [each for each in suite.results.checks if each.outcome == FAILED]:
        lines = (f"{each.check} {each.subject}: {each.reason}" for each in failed)
        cause = "\n".join(["It is deployed, but these checks fail:", *lines])
        raise MlrackError(cause, "`mlrack doctor INVENTORY` looks for the cause.")
