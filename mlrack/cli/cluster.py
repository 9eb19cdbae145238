"""Define `mlrack cluster`, which resets or recovers a cluster that cluster.py has made."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

import click

from mlrack.backup.layout import open_newest_backup
from mlrack.cli.backup import chosen_backup_folder, folder_argument
from mlrack.cli.options import raise_errors_or_confirm, yes_option
from mlrack.cli.site_command import SiteCommand
from mlrack.deploy.session import begin_executing, open_run
from mlrack.errors import MlrackError, Problem, ProblemsError, as_message, short_list
from mlrack.reporting.report import report_command_outcome
from mlrack.tasks.kubeadm.recovery import ControlPlaneRecovery
from mlrack.tasks.kubeadm.teardown import ClusterReset, lock_control_planes

_PACKAGED = Path(__file__).parents[1] / "new_site" / "cluster.py"


@click.group("cluster")
def command() -> None:
    """Reset or recover a cluster that `pyinfra inventory cluster.py` has made."""


@command.command("reset", cls=SiteCommand)
@yes_option
@click.option(
    "--delete-data", is_flag=True, help="Delete the volumes too, instead of refusing to go on."
)
@click.option(
    "--delete-jobs", is_flag=True, help="End unfinished jobs, instead of refusing to go on."
)
def reset(inventory: str, data: tuple[str, ...], yes: bool, **deleting: bool) -> None:
    """Delete the cluster, and remove Kubernetes from its hosts. If interrupted, run it again."""
    with (
        report_command_outcome("cluster") as report,
        open_run(inventory, data, need_cluster=False) as run,
    ):
        shown = ClusterReset(run, **deleting)
        names = short_list((host.name for host in shown.hosts), 8)
        question = f"Delete the cluster and all that is in it, and reset {names}?"
        raise_errors_or_confirm(shown.problems(), question, yes or not shown.hosts)
        if not shown.hosts:
            click.echo("The hosts are bare already.")
            return
        if not run.site.has_cluster:
            run.logbook = None
        begin_executing(run, report)
        with lock_control_planes(run, shown.hosts):
            if run.site.has_cluster:
                run.lock()
            now = ClusterReset(run, **deleting)
            _raise_if_any_error(now.problems())
            if not yes and (unnamed := now.jobs_and_volumes - shown.jobs_and_volumes):
                cause = f"Nothing was reset, since that would now also end {short_list(unnamed)}."
                raise MlrackError(cause, "Run again, to see all that it would end.")
            now.reset_hosts()
    outcome = f"Reset {names}. `pyinfra inventory cluster.py` makes a new cluster."
    click.secho(as_message(outcome), bold=True)


@command.command("recover", cls=SiteCommand)
@folder_argument
@yes_option
@click.option("--delete-jobs", is_flag=True, help="End the jobs on the control-plane hosts.")
def recover(
    inventory: str, folder: Path | None, data: tuple[str, ...], yes: bool, delete_jobs: bool
) -> None:
    """Recreate the control plane from a backup, after etcd has lost its data or its majority.

    DIR is a backup, or a folder of backups, of which the newest is used. The default is
    `backup_folder`.
    """
    with (
        report_command_outcome("cluster") as report,
        open_run(inventory, data, need_cluster=False) as run,
    ):
        run.logbook = None
        backup = open_newest_backup(chosen_backup_folder(folder, run.settings))
        backup.verify(lambda _: None)
        shown = ControlPlaneRecovery(run, backup, delete_jobs=delete_jobs)
        taken = f"{backup.manifest.created:%Y-%m-%d %H:%M} UTC"
        click.echo(f"Using the backup {backup.path}.", err=True)
        question = f"Put the cluster back to {taken}? Jobs that began since then are ended."
        raise_errors_or_confirm(shown.problems(), question, yes)
        begin_executing(run, report)
        with lock_control_planes(run, (node.host for node in shown.heads)):
            now = ControlPlaneRecovery(run, backup, delete_jobs=delete_jobs)
            _raise_if_any_error(now.problems())
            now.stage_backup()
    file = "cluster.py" if Path("cluster.py").is_file() else str(_PACKAGED)
    # An upgrade that the settings ask for is left to a later run.
    given = (*data, f"kubernetes_version={now.saved.kubernetes_version}")
    options = [word for item in given for word in ("--data", item)]
    click.echo("The backup is on the control plane. cluster.py now does the rest:", err=True)
    os.execv(
        sys.executable, [sys.executable, "-P", "-m", "pyinfra", "-y", inventory, file, *options]
    )


def _raise_if_any_error(problems: Iterable[Problem]) -> None:
    if errors := [problem for problem in problems if not problem.warning]:
        raise ProblemsError(errors)
