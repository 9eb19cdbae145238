"""`mlrack doctor`"""

import json
import sys
from pathlib import Path

import click

from mlrack.cli.options import inventory_options, json_option
from mlrack.deploy.session import open_run
from mlrack.doctor.archive import check_target, write_archive
from mlrack.doctor.job_file import examine_file, read_objects
from mlrack.doctor.one_job import examine_job
from mlrack.doctor.report import Report, examine, paragraph
from mlrack.doctor.snapshot import ClusterSnapshot
from mlrack.errors import MlrackError
from mlrack.kube.masking import MASK, mask_object

_UNCHECKED_SHOWN = 5


@click.command("doctor")
@inventory_options
@click.option("--job", metavar="[KIND/]NAME", help="Say why this job is not running.")
@click.option("-f", "--file", metavar="FILE", help="Check a job's file, without submitting it.")
@click.option("-n", "--namespace", metavar="NAME", help="The namespace of that job or file.")
@click.option("--archive", metavar="FILE", help="Also write a support archive (.tar.gz).")
@json_option
def command(
    inventory: str,
    data: tuple[str, ...],
    job: str | None,
    file: str | None,
    namespace: str | None,
    archive: str | None,
    as_json: bool,
) -> None:
    """Say why something does not work, and change nothing.

    Exits with 0 when healthy, 2 when it finds a fault, and 1 on an error.
    """
    if job is not None and file is not None:
        raise click.UsageError("Give --job or --file, not both.")
    if namespace is not None and job is None and file is None:
        raise click.UsageError("--namespace goes with --job or --file.")
    try:
        target = None if archive is None else Path(archive).expanduser()
        if target:
            check_target(target)
        objects = None if file is None else read_objects(file)
        with open_run(inventory, data, connect_hosts=not objects) as run:
            home = namespace or run.settings.queue_namespace
            options = [part for item in data for part in ("--data", _shown(item))]
            asked = None if job is None and file is None else home
            snapshot = ClusterSnapshot.of(run, arguments=[inventory, *options], namespace=asked)
            snapshot.host_errors = {problem.subject: problem.cause for problem in run.problems}
            if objects:
                snapshot.machines = []
                report = examine_file(snapshot, objects, home)
            else:
                report = examine(snapshot) if job is None else examine_job(snapshot, job, namespace)
            if target:
                write_archive(snapshot, report, target)
                click.echo(f"Wrote {target}. Look through it before you pass it on.", err=True)
    except MlrackError as error:
        if as_json:
            click.echo(json.dumps(Report([], [], []).document(str(error)), indent=2))
        raise
    if as_json:
        click.echo(json.dumps(report.document(), indent=2))
    else:
        _show(report, "Healthy: no finding." if job is None and file is None else "No finding.")
    sys.exit(report.exit_status)


def _shown(option: str) -> str:
    """A JSON patch's value may go anywhere, so nothing says whether it is a secret."""
    key, _, value = option.partition("=")
    shown = MASK if '"operations"' in value else mask_object({key: value})[key]
    return f"{key}={shown}"


def _show(report: Report, all_well: str) -> None:
    for finding in [*report.findings, *report.notes]:
        heading, _, rest = paragraph(finding).partition("\n")
        colour = None if finding.normal else "red"
        click.secho(f"Note: {heading}" if finding.normal else heading, bold=True, fg=colour)
        click.echo(f"{rest}\n")
    for reason in report.unchecked[:_UNCHECKED_SHOWN]:
        click.echo(f"Not checked: {reason}")
    if (more := len(report.unchecked) - _UNCHECKED_SHOWN) > 0:
        click.echo(f"Not checked: {more} more, which --json lists.")
    if count := len(report.findings):
        click.echo("1 finding." if count == 1 else f"{count} findings. Start with the first.")
    else:
        click.echo("No finding in what could be checked." if report.unchecked else all_well)
