"""Define `mlrack doctor`, which diagnoses the platform, a job or a job's file."""

import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from mlrack.cli.options import echo_json, errors_as_json, json_option
from mlrack.cli.site_command import SiteCommand
from mlrack.cli.sites import kubeconfig_namespace, site_from_default_kubeconfig
from mlrack.deploy import catalog
from mlrack.deploy.session import open_run
from mlrack.doctor.archive import require_new_archive_path, write_archive
from mlrack.doctor.job_file import examine_file, read_objects
from mlrack.doctor.kinds import known_kinds
from mlrack.doctor.one_job import examine_job
from mlrack.doctor.report import Diagnosis, examine_cluster, format_finding
from mlrack.doctor.snapshot import ClusterSnapshot
from mlrack.kube.nodes import is_simulated
from mlrack.kube.rights import sees_all_namespaces
from mlrack.masking import MASK, mask_object
from mlrack.suggestions import CLUSTER_OPTIONS

_UNCHECKED_SHOWN = 5


def _needs_site(options: Mapping[str, Any]) -> bool:
    return bool(options["archive"]) or (options["job"] is None and options["file"] is None)


@click.command("doctor", cls=SiteCommand, needs_site=_needs_site)
@click.option("--job", metavar="[KIND/]NAME", help="Say why this job is not running.")
@click.option("-f", "--file", metavar="FILE", help="Check a job's file, without submitting it.")
@click.option("-n", "--namespace", metavar="NAME", help="The namespace of that job or file.")
@click.option("--archive", metavar="FILE", help="Also write a support archive (.tar.gz).")
@json_option
def command(
    inventory: str | None,
    data: tuple[str, ...],
    job: str | None,
    file: str | None,
    namespace: str | None,
    archive: str | None,
    as_json: bool,
) -> None:
    """Say why something does not work, and change nothing.

    Outside a site, --job and --file use the kubeconfig that kubectl would: a member's will do.

    Exits with 0 when healthy, 2 when it finds a fault, and 1 on an error.
    """
    if job is not None and file is not None:
        raise click.UsageError("Give --job or --file, not both.")
    is_whole = job is None and file is None
    if namespace is not None and is_whole:
        raise click.UsageError("--namespace goes with --job or --file.")
    with errors_as_json(as_json, Diagnosis([], [], []).as_json_document):
        target = None if archive is None else Path(archive).expanduser()
        if target:
            require_new_archive_path(target)
        objects = None if file is None else read_objects(file)
        with ExitStack() as stack:
            snapshot = _open_cluster_snapshot(stack, inventory, data, with_hosts=not objects)
            home = namespace or _default_namespace(snapshot, has_inventory=bool(inventory))
            snapshot.namespace = None if is_whole else home
            if objects:
                snapshot.machines = []
                report = examine_file(snapshot, objects, home)
            else:
                report = (
                    examine_cluster(snapshot)
                    if job is None
                    else examine_job(snapshot, job, namespace)
                )
            # What the sandbox does not simulate would otherwise pass for a fault.
            is_sandbox = (job or (is_whole and report.findings)) and any(
                map(is_simulated, snapshot.list_or_empty_if_refused("Node"))
            )
            if target:
                write_archive(snapshot, report, target)
                click.echo(f"Wrote {target}. Look through it before you pass it on.", err=True)
    if as_json:
        echo_json(report.as_json_document())
    else:
        _print_diagnosis(report, "Healthy: no finding." if is_whole else "No finding.")
        if job and report.findings and not snapshot.can_read_whole_platform:
            click.echo("The platform itself was not checked. Ask its administrator to do that.")
        if is_sandbox:
            click.echo("This is the sandbox, where Kueue queues no job and no container runs.")
    sys.exit(report.exit_status)


def _open_cluster_snapshot(
    stack: ExitStack, inventory: str | None, data_options: tuple[str, ...], *, with_hosts: bool
) -> ClusterSnapshot:
    if inventory is None:
        site = site_from_default_kubeconfig(data_options)
        installed = (
            each
            for each in catalog.all_components()
            if each.location
            and any(site.live.serves(*known_kinds()[k]) for k in each.location.kinds)
        )
        return ClusterSnapshot(site.cluster, site.settings, components=installed, has_site=False)
    run = stack.enter_context(open_run(inventory, data_options, connect_hosts=with_hosts))
    # Every suggested command has the options that choose the cluster already.
    others = (item for item in data_options if item.partition("=")[0] not in CLUSTER_OPTIONS)
    snapshot = ClusterSnapshot.of(run, data_options=map(_masked_data_option, others))
    snapshot.host_errors = {problem.subject: problem.cause for problem in run.survey.problems}
    return snapshot


def _default_namespace(snapshot: ClusterSnapshot, *, has_inventory: bool) -> str:
    """Return the namespace to use when --namespace is not given.

    The site's administrator gets `queue_namespace`, and anyone else the one that kubectl would use.
    """
    if has_inventory and sees_all_namespaces(snapshot.client):
        return snapshot.settings.queue_namespace
    return kubeconfig_namespace(snapshot.settings)


def _masked_data_option(option: str) -> str:
    """Return a --data option with its secret values masked.

    A JSON patch is masked whole: its values may go to any field, so any of them may be a secret.
    """
    key, _, value = option.partition("=")
    shown = MASK if '"operations"' in value else mask_object({key: value})[key]
    return f"{key}={shown}"


def _print_diagnosis(report: Diagnosis, healthy_message: str) -> None:
    for finding in [*report.findings, *report.notes]:
        heading, _, rest = format_finding(finding).partition("\n")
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
        click.echo("No finding in what could be checked." if report.unchecked else healthy_message)
