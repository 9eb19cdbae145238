"""Define `mlrack status`, which shows who holds the GPUs and which jobs wait."""

import math
import sys
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime

import click

from mlrack.cli.options import echo_json, json_option
from mlrack.cli.site_command import SiteCommand
from mlrack.cli.sites import kubeconfig_namespace, open_site
from mlrack.errors import short_list
from mlrack.kube.objects import Obj
from mlrack.members.status import read_status
from mlrack.members.tables import Row, as_text

_ROWS_SHOWN = 10


@click.command("status", cls=SiteCommand, needs_site=lambda _: False)
@click.option("-n", "--namespace", metavar="NAME", help="The team to show, if you are in several.")
@click.option("--all", "whole", is_flag=True, help="Show every row, instead of one screenful.")
@json_option
def command(
    inventory: str | None, data: tuple[str, ...], namespace: str | None, whole: bool, as_json: bool
) -> None:
    """Show who holds the GPUs, and who waits.

    Outside a site it uses the kubeconfig that kubectl would, and shows what those rights allow.
    """
    with open_site(inventory, data) as site:
        status = read_status(site.cluster, namespace or kubeconfig_namespace(site.settings))
    if as_json:
        echo_json(status)
        return
    click.echo(_gpu_summary_line(status["nodes"]))
    most_rows = _ROWS_SHOWN if sys.stdout.isatty() and not whole else None
    for header, rows in _status_tables(status):
        if rows:
            click.echo("\n".join(["", *as_text(header, rows, most_rows)]))
    if closed := status["closed_queues"]:
        click.echo(
            f"\nThese queues are closed, so they accept jobs and start none: {short_list(closed)}."
        )
    team, hidden = status["namespace"], status["hidden"]
    if hidden:
        where = f" in {team}" if team else ""
        click.echo(
            f"\nThis is incomplete: you may not see {', '.join(hidden)}{where}. "
            "Choose your own team with -n TEAM, or ask your administrator for access."
        )
        return
    if not status["waiting"]:
        click.echo(f"\nNo job of {team} waits." if team else "\nNo job waits.")
    if team:
        click.echo(f"\nThese are the jobs of {team}. If you have another team, add -n TEAM.")


def _gpu_summary_line(nodes: list[Obj]) -> str:
    if not nodes:
        return "No GPU node can be seen."
    in_service = defaultdict[str, list[Obj]](list)
    for node in nodes:
        in_service[node["model"]] += [node] * (node["state"] == "ready")
    offered = ", ".join(_describe_gpus(alike, model) for model, alike in in_service.items())
    used = "" if nodes[0]["used"] is None else f"; {sum(n['used'] for n in nodes)} in use"
    line = f"GPUs in service: {offered}{used}"
    if any(node["mig_devices"] or node["slices_per_gpu"] > 1 for node in nodes):
        line += "\nIn what is used, promised or asked for, each slice or MIG device counts as one."
    return line


def _describe_gpus(nodes: list[Obj], model: str = "") -> str:
    """Count the nodes' whole GPUs, their time-sliced GPUs and slices, and their MIG devices."""
    whole = shared = slices = 0
    for node in nodes:
        offered = node["gpus"] - node["mig_devices"]
        if node["slices_per_gpu"] > 1:
            shared, slices = shared + math.ceil(offered / node["slices_per_gpu"]), slices + offered
        else:
            whole += offered
    mig, name = sum(node["mig_devices"] for node in nodes), f" {model}".rstrip()
    parts = {
        f"{whole}{name}": whole,
        f"{shared}{name} as {slices} slices": slices,
        f"{mig}{name} MIG devices": mig,
    }
    return ", ".join(text for text, count in parts.items() if count) or f"0{name}"


def _status_tables(status: Obj) -> Iterator[tuple[Row, list[Row]]]:
    nodes = sorted(status["nodes"], key=lambda node: node["state"] == "ready")
    yield (
        ("NODE", "MODEL", "USED", "GPUS", "STATE", "HELD BY"),
        [
            (
                *_table_cells(node, "name", "model", "used"),
                _describe_gpus([node]),
                node["state"],
                short_list(f"{team} {count}" for team, count in node["holders"].items()),
            )
            for node in nodes
        ],
    )
    by_queue = defaultdict(list)
    for row in status["queues"]:
        by_queue[row["name"]].append(f"{row['flavor']} {row['used']}/{row['promised']}")
    teams = sorted(status["teams"], key=lambda t: (t["name"] != status["namespace"], -t["used"]))
    yield (
        ("TEAM", "USED", "PROMISED", "MAY BORROW", "ADMITTED BY FLAVOR"),
        [
            (
                *_table_cells(team, "name", "used", "promised", "may_borrow"),
                ", ".join(by_queue.pop(f"team-{team['name']}", ())),
            )
            for team in teams
        ],
    )
    yield ("SHARED QUEUE", "ADMITTED BY FLAVOR"), [(q, ", ".join(by_queue[q])) for q in by_queue]
    waiting = sorted(status["waiting"], key=lambda job: job["place"] or 0)
    yield (
        ("WAITING", "QUEUE", "PLACE", "GPUS", "FOR", "REASON"),
        [
            (
                *_table_cells(job, "job", "queue", "place", "gpus"),
                _format_age(job["since"]),
                job["reason"],
            )
            for job in waiting
        ],
    )


def _table_cells(row: Obj, *keys: str) -> list[object]:
    return ["-" if row[key] is None else row[key] for key in keys]


def _format_age(since: str) -> str:
    minutes = max(int((datetime.now(UTC) - datetime.fromisoformat(since)).total_seconds() // 60), 0)
    return f"{minutes // 60}h{minutes % 60:02}m" if minutes >= 60 else f"{minutes}m"
