"""Define `mlrack node`, which drains, returns, reboots and retires nodes."""

from collections.abc import Callable

import click

from mlrack.cli.options import confirm, raise_errors_or_confirm, yes_option
from mlrack.cli.site_command import SiteCommand
from mlrack.deploy.session import begin_executing, open_run, run_operations
from mlrack.errors import MlrackError, short_list
from mlrack.kube.display import plan_lines
from mlrack.kube.nodes import RETURNING, drain_state, is_made_by_mlrack
from mlrack.operations.drain import NodeReadyAfterBootGate
from mlrack.reporting.report import report_command_outcome
from mlrack.reporting.verdict import format_change_summary, format_failure_summary
from mlrack.tasks.kubeadm.retiring import NodeRetirement
from mlrack.tasks.nodes import departure, draining, rebooting, service
from mlrack.tasks.nodes.controllers import (
    ControllersRescheduledGate,
    controllers_with_unscheduled_pods,
)
from mlrack.tasks.nodes.draining import find_node


@click.group("node")
def command() -> None:
    """Take a node out of service, bring it back, reboot it, or remove it for good."""


def _node_subcommand(name: str) -> Callable[[Callable[..., None]], click.Command]:
    def declare(function: Callable[..., None]) -> click.Command:
        with_node = click.argument("node")(yes_option(function))
        return command.command(name, cls=SiteCommand)(with_node)

    return declare


@_node_subcommand("drain")
def drain(inventory: str, node: str, data: tuple[str, ...], yes: bool) -> None:
    """Take the node out of the quotas, let its jobs end, and empty it. It may then be off.

    With `--data disrupt_jobs=true` its jobs are evicted. Disruption budgets hold either way.
    """
    with report_command_outcome("node") as report, open_run(inventory, data) as run:
        member = find_node(run.site, node)
        raise_errors_or_confirm(
            departure.drain_problems(run.site, member), f"Drain {member.name}?", yes
        )
        # An earlier drain may have ended before the controllers that it evicted had a node.
        unplaced = controllers_with_unscheduled_pods(run.site) if drain_state(member.obj) else []
        begin_executing(run, report)
        draining.drain_node(run, member.name, departure.drain_problems)
        draining.await_evicted_controllers(
            run, member.name, ControllersRescheduledGate(unplaced, member.name)
        )
    click.secho(f"{member.name} is drained, and may be switched off.", bold=True)


@_node_subcommand("return")
def return_to_service(inventory: str, node: str, data: tuple[str, ...], yes: bool) -> None:
    """Return a drained node to service: deploy to it, check its GPUs, and then uncordon it."""
    with (
        report_command_outcome("node") as report,
        open_run(inventory, data, plan=True, returning_node=node) as run,
    ):
        site, member = run.site, find_node(run.site, node)
        if not member.settings or (member.machine and not member.machine.facts):
            cause = f"{member.name} is not in the inventory, or its host cannot be reached or read."
            raise MlrackError(cause, "List it, switch it on, and check that SSH and sudo work.")
        if not run.stack.is_selected("nodes"):
            cause = "This deploy leaves out `nodes`, which does the return."
            raise MlrackError(cause, "Leave out `only`, and list nodes.install() in deploy.py.")
        if not yes:
            click.echo("\n".join(plan_lines(run.plan.changes, full=False)))
            confirm(f"Deploy, and bring {member.name} back?")
        begin_executing(run, report)
        if drain_state(find_node(site, node).obj):
            site.waiter.wait([NodeReadyAfterBootGate(member.name, "")])
            run.lock()
            if drain_state(
                find_node(site, node).obj
            ):  # Another run may have returned it meanwhile.
                draining.set_drain_state(run, member, RETURNING)
        # Another host that is unreachable is no reason to keep this one out.
        others = set(run.state.failed_hosts)
        run_operations(run)
        member = find_node(site, node)
        if still_out := drain_state(member.obj):
            # If the node stayed marked as returning, every nightly run would fail on it.
            draining.set_drain_state(
                run, member, service.drain_state_after_failed_return(site, member)
            )
        if still_out or run.state.failed_hosts - others:
            outcome = "" if still_out else f"{member.name} is in service, but the deploy failed: "
            raise MlrackError(
                outcome + format_failure_summary(run.state, run, report).removeprefix("Failed: ")
            )
        click.echo(f"\n{format_change_summary(run)}\n", err=True)
    click.secho(f"{member.name} is in service.", bold=True)


@command.command("reboot", cls=SiteCommand)
@click.argument("nodes", metavar="[NODE]...", nargs=-1)
@click.option("--all", "everyone", is_flag=True, help="Reboot every node that is in service.")
@click.option("--run", "first", metavar="COMMAND", help="Run this as root before each reboot.")
@yes_option
def reboot(
    inventory: str,
    nodes: tuple[str, ...],
    everyone: bool,
    first: str | None,
    data: tuple[str, ...],
    yes: bool,
) -> None:
    """Drain, reboot and check one node after another. Each waits for its jobs to end."""
    if everyone == bool(nodes):
        raise click.UsageError("Name the nodes, or else give --all.")
    due: list[str] = []
    name = ""
    with report_command_outcome("node") as report:
        while due or not name:
            with open_run(inventory, data, returning_node=name) as run:
                if not name:
                    due, problems = rebooting.choose_nodes(run, nodes)
                    raise_errors_or_confirm(
                        problems, f"Reboot {short_list(due, 8)}, one at a time?", yes
                    )
                begin_executing(run, report)
                while due:
                    report.begin_step(f"Reboot {(name := rebooting.next_node_name(run.site, due))}")
                    if not rebooting.take_out_of_service(run, name):
                        break
                    rebooting.reboot_and_return(run, name, first)
                    due.remove(name)
                    click.secho(f"{name} has rebooted, and is in service.", bold=True)


@_node_subcommand("retire")
def retire(inventory: str, node: str, data: tuple[str, ...], yes: bool) -> None:
    """Drain the node and delete it from the cluster, unless a volume on it holds data.

    A host that cluster.py has set up has Kubernetes removed, and a control plane leaves etcd.
    """
    with report_command_outcome("node") as report, open_run(inventory, data) as run:
        site, retirement = run.site, NodeRetirement(run)
        if host := next((n for n in site.retired if node in (n, n.rpartition("/")[2])), None):
            # Its host may have been off when it was retired.
            if to_reset := retirement.resettable_host(host):
                raise_errors_or_confirm((), f"Reset {host}?", yes)
                begin_executing(run, report)
                retirement.make_host_bare(to_reset)
        else:
            member = find_node(site, node)
            host = member.machine.name if member.machine else None
            last = "reset its host" if is_made_by_mlrack(member.obj) else "leave its host as it is"
            question = f"Drain {member.name}, delete it from the cluster, and {last}?"
            raise_errors_or_confirm(retirement.problems(site, member), question, yes)
            begin_executing(run, report)
            retirement.retire_node(member.name)
        advice = retirement.advice_for_host(host)
    click.secho(f"{node} is retired.", bold=True)
    click.echo(advice)
