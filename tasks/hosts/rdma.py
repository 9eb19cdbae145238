"""Let containers lock the memory that RDMA needs, so that a pod needs no IPC_LOCK capability."""

from collections.abc import Iterator
from functools import partial

from pyinfra.api.deploy import deploy
from pyinfra.api.host import Host

from mlrack import preflight
from mlrack.deploy import current_machine, current_site
from mlrack.errors import Problem, warning_problem
from mlrack.facts import HostFacts
from mlrack.kube.changes import Change
from mlrack.operations import services
from mlrack.operations.host_change import HostChange, apply_host_plan
from mlrack.operations.scripts import edit_files, file_changes, file_edits
from mlrack.site import Machine, Site

from .restarts import plan_restart_when_idle
from .roles import is_component_selected

_FILE = "mlrack-memlock.conf"
_DROP_IN = "# Written by mlrack. Containers inherit this limit.\n[Service]\nLimitMEMLOCK=infinity\n"
_SERVICES = {"cri-o": "crio", "containerd": "containerd"}


@deploy("RDMA")
def locked_memory() -> None:
    preflight.check_hosts(_check_limit_can_be_raised)
    machine = current_machine(lambda machine: is_component_selected(machine, "rdma"))
    if machine and machine.facts:
        plan = partial(plan_locked_memory, current_site(), machine)
        if plan(machine.facts):
            apply_host_plan(name="Set the limit of locked memory", plan=plan, _serial=True)


def plan_locked_memory(site: Site, machine: Machine, facts: HostFacts) -> HostChange | None:
    """Plan the drop-in for the container runtime's service, and the restart that it needs."""
    if not _has_rdma(machine):
        return plan_drop_in_removal(facts)
    if not (service := _configurable_service(machine, facts)) or not machine.node:
        return None
    path, present = f"/etc/systemd/system/{service}.service.d/{_FILE}", _drop_ins(facts)
    if not (edits := file_edits(present, {path: _DROP_IN})):
        return None

    def restart(host: Host) -> None:
        # A reload of systemd can take the GPUs away from running containers.
        services.edit_files_and_restart(host, service, edits, ["systemctl", "daemon-reload"])
        services.clear_post_restart_marker(host, service)

    changes = [*file_changes(present, edits), Change("restart", service)]
    return plan_restart_when_idle(site, machine, changes, "the new limit of locked memory", restart)


def plan_drop_in_removal(facts: HostFacts) -> HostChange | None:
    """Plan the drop-in's removal. Nothing is restarted, so the limit stays until a reboot."""
    edits = file_edits(present := _drop_ins(facts), {})
    return HostChange(file_changes(present, edits), partial(edit_files, edits=edits)) or None


def _drop_ins(facts: HostFacts) -> dict[str, str]:
    return {path: text for path, text in facts.own_files.items() if path.endswith(_FILE)}


def _has_rdma(machine: Machine) -> bool:
    return machine.settings.rdma_enabled and machine.settings.rdma_group in machine.groups


def _configurable_service(machine: Machine, facts: HostFacts) -> str:
    """Return the systemd service of the container runtime, or "" if mlrack must leave it alone."""
    is_ours = machine.settings.configure_runtime and not facts.runtime_bundled
    return _SERVICES.get(facts.runtime or "", "") if is_ours else ""


def _check_limit_can_be_raised(machine: Machine, facts: HostFacts) -> Iterator[Problem]:
    is_due = _has_rdma(machine) and machine.settings.configure_runtime
    if is_due and not _configurable_service(machine, facts):
        yield warning_problem(
            machine.name,
            "Its container runtime has no service of its own, so mlrack cannot let pods lock the "
            "memory that RDMA needs.",
            "Set LimitMEMLOCK=infinity in the systemd service that starts the runtime.",
        )
