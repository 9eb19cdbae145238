"""Reboot hosts to unload nouveau: only when allowed, after a drain, and one node at a time."""

from collections.abc import Iterator
from functools import partial

from pyinfra.api.deploy import deploy
from pyinfra.api.host import Host
from pyinfra.context import ctx_state

from mlrack import preflight
from mlrack.deploy import current_machine, current_site
from mlrack.errors import MlrackError, Problem, warning_problem
from mlrack.facts import HostFacts, read_facts
from mlrack.kube.changes import Change
from mlrack.kube.objects import dig, name_of
from mlrack.operations.drain import (
    CORDONED,
    NodeReadyAfterBootGate,
    drain,
    is_cordoned_by_mlrack,
    uncordon,
)
from mlrack.operations.host_change import HostChange, apply_host_plan, one_host_at_a_time
from mlrack.operations.reboot import manual_reboot_advice
from mlrack.operations.reboot import reboot as reboot_host
from mlrack.site import Machine, Site
from mlrack.stack.upgrade import UpgradeHeldForNonJobReason
from mlrack.suggestions import complete_commands

from . import etcd
from .roles import is_gpu_node


@deploy("Reboot")
def reboot() -> None:
    preflight.check_hosts(check_pending_reboot)
    if machine := current_machine():
        # A node that a killed run left cordoned must return before the next node is drained.
        uncordon_if_mlrack_cordoned(machine)
    machine = current_machine(is_gpu_node)
    if machine and machine.facts and machine.facts.nouveau_loaded:
        plan = partial(plan_reboot_to_unload_nouveau, current_site(), machine)
        apply_host_plan(name="Unload nouveau", plan=plan, _serial=True)


def uncordon_if_mlrack_cordoned(machine: Machine) -> None:
    plan = partial(plan_uncordon, current_site(), machine)
    if machine.facts and plan(machine.facts):
        apply_host_plan(name="Uncordon", plan=plan, _serial=True)


def check_pending_reboot(machine: Machine, facts: HostFacts) -> Iterator[Problem]:
    if not is_gpu_node(machine):
        return
    if facts.nouveau_loaded and (remedy := manual_reboot_advice(machine, facts)):
        loaded = f"{facts.blocking_module_names} is loaded"
        cause = f"A reboot is due: {loaded}, and keeps NVIDIA's driver off the GPUs."
        yield warning_problem(machine.name, cause, remedy)
    elif facts.nouveau_loaded:
        yield from etcd.check_quorum_survives_reboot(
            ctx_state.get().inventory.get_host(machine.name)
        )
    elif facts.reboot_due:
        remedy = "Reboot it when that suits you. mlrack does not need it."
        yield warning_problem(machine.name, f"A reboot is due: {facts.reboot_due}.", remedy)


def plan_reboot_to_unload_nouveau(
    site: Site, machine: Machine, facts: HostFacts
) -> HostChange | None:
    if not facts.nouveau_loaded:
        return None
    if advice := manual_reboot_advice(machine, facts):
        note = f"they wait for a reboot that unloads {facts.blocking_module_names}. {advice}"
        held = UpgradeHeldForNonJobReason("held", "the GPUs", note=complete_commands(note))
        return HostChange([held], lambda host: None)
    node = machine.node or ""

    def apply(host: Host) -> None:
        with one_host_at_a_time(host):
            # Another run may have rebooted the host while this run waited for the lock.
            if not (now := read_facts(host)).nouveau_loaded:
                return
            _require_no_other_node_rebooting(site, node)
            etcd.require_quorum_during_reboot(host)
            site.progress(f"draining {node}")
            drain(site.waiter, node, disrupt_jobs=site.settings.disrupt_jobs)
            try:
                etcd.require_quorum_during_reboot(
                    host
                )  # etcd may have changed during a long drain.
            except MlrackError:
                uncordon(site.cluster, node)
                raise
            site.progress(f"rebooting {host.name}")
            reboot_host(host, now.boot_id, machine.settings.reboot_timeout)
            after = read_facts(host)
            _wait_for_node_and_uncordon(site, host, node, after.boot_id)
            if after.nouveau_loaded:
                raise MlrackError(
                    f"{host.name} has loaded {after.blocking_module_names} again, "
                    "in spite of the blacklist.",
                    f"Add modprobe.blacklist={','.join(after.blocking_modules)} to its kernel's "
                    "command line, and look for the module in /etc/modules-load.d.",
                )

    return HostChange([Change("restart", "the host", note="drain, reboot, uncordon")], apply)


def plan_uncordon(site: Site, machine: Machine, facts: HostFacts) -> HostChange | None:
    """Plan the uncordon of a node that a killed run had drained and not brought back."""
    name = machine.node or ""
    if not is_cordoned_by_mlrack(site.node(name)):
        return None

    def apply(host: Host) -> None:
        _wait_for_node_and_uncordon(site, host, name, read_facts(host).boot_id)

    return HostChange([Change("change", f"Node/{name}", note="uncordon it")], apply)


def _wait_for_node_and_uncordon(site: Site, host: Host, node: str, boot_id: str) -> None:
    site.waiter.wait([etcd.EtcdMemberHealthyGate(host), NodeReadyAfterBootGate(node, boot_id)])
    uncordon(site.cluster, node)


def _require_no_other_node_rebooting(site: Site, name: str) -> None:
    """Raise if another node is still cordoned for its own reboot.

    Otherwise, after a failed reboot, each new run would take one more node down.
    """
    for node in site.cluster.list("v1", "Node"):
        other = name_of(node)
        if other != name and is_cordoned_by_mlrack(node) and dig(node, "spec", "unschedulable"):
            raise MlrackError(
                f"{name} was not rebooted, because {other} is still cordoned for its own reboot.",
                f"Run again with {other} once it is up. To go on without it, "
                f"run `kubectl annotate node {other} {CORDONED}-`.",
            )
