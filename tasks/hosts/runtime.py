"""Configure a GPU node's container runtime, and restart the GPU Operator's pods that need it."""

from collections.abc import Iterator
from functools import partial

from pyinfra.api.deploy import deploy
from pyinfra.api.host import Host

from mlrack import preflight
from mlrack.deploy import current_machine, current_site
from mlrack.errors import Problem, warning_problem
from mlrack.facts import HostFacts, read_facts
from mlrack.kube.changes import Change
from mlrack.kube.client import Client
from mlrack.kube.objects import Obj, Ref, dig, is_condition_true, is_deleted
from mlrack.kube.wait import Gate, PendingReason
from mlrack.operations import crio
from mlrack.operations.containerd import (
    plan_incompatible_drop_in_removal,
    remove_incompatible_drop_ins,
)
from mlrack.operations.host_change import HostChange, apply_host_plan
from mlrack.site import Machine, Site
from mlrack.tasks.gpu_operator.operands import TOOLKIT, VALIDATOR

from .restarts import plan_restart_when_idle
from .roles import needs_gpu_runtime_config

_VALIDATOR, _TOOLKIT = f"app={VALIDATOR}", f"app={TOOLKIT}"


@deploy("cri-o")
def crio_hooks_dir() -> None:
    preflight.check_hosts(_check_crio_hooks_can_be_set)
    if machine := current_machine(needs_gpu_runtime_config, runtime="cri-o"):
        restart = partial(_restart_stuck_validator, current_site(), machine)
        crio.hooks_dir(name="Add NVIDIA's hook folders", after_restart=restart, _serial=True)


@deploy("containerd")
def containerd() -> None:
    preflight.check_hosts(_check_containerd_drop_ins)
    if current_machine(needs_gpu_runtime_config, runtime="containerd"):
        remove_incompatible_drop_ins(name="Mend NVIDIA's drop-in", _serial=True)


@deploy("NVIDIA's runtime")
def nvidia_runtime() -> None:
    preflight.check_hosts(_check_container_runtime)
    if machine := current_machine(needs_gpu_runtime_config):
        plan = partial(_plan_nvidia_runtime_repair, current_site(), machine)
        apply_host_plan(name="Restore it", plan=plan, _serial=True)


def _restart_stuck_validator(site: Site, machine: Machine) -> None:
    """Delete the node's GPU Operator validator pod if it is not ready.

    cri-o adds a hook only when it creates a container, and the pod's back-off would take minutes.
    """
    if machine.node:
        on_node = f"spec.nodeName={machine.node}"
        for pod in site.cluster.list("v1", "Pod", labels=_VALIDATOR, fields=on_node):
            if not is_condition_true(pod, "Ready"):
                site.progress(f"restarting {Ref.of(pod)}")
                site.cluster.delete(pod)


def _plan_nvidia_runtime_repair(
    site: Site, machine: Machine, facts: HostFacts
) -> HostChange | None:
    """Plan a restart of NVIDIA's toolkit pod if the runtime's configuration has lost `nvidia`.

    Cluster tools regenerate that configuration, and the toolkit adds its runtime only at startup.
    """
    if not machine.node or not _lacks_nvidia_runtime(facts):
        return None
    pods = site.live.list("v1", "Pod", labels=_TOOLKIT)
    here = (pod for pod in pods if dig(pod, "spec", "nodeName") == machine.node)
    if (
        pod := next((pod for pod in here if _should_pod_add_nvidia_runtime(pod, facts)), None)
    ) is None:
        return None

    def restart(host: Host) -> None:
        # The toolkit restarts the runtime, and on k3s and RKE2 the node's whole agent.
        if _lacks_nvidia_runtime(read_facts(host)):
            site.cluster.delete(pod)
            site.waiter.wait([_NvidiaRuntimeRestoredGate(host)])

    note = f"{facts.runtime} has lost its nvidia runtime"
    changes = [Change("restart", str(Ref.of(pod)), note=note)]
    return plan_restart_when_idle(site, machine, changes, f"{note}, and the repair", restart)


def _lacks_nvidia_runtime(facts: HostFacts) -> bool:
    """Return whether the runtime's configuration is readable and has no `nvidia` runtime."""
    if facts.containerd:
        return not facts.containerd.errors and "nvidia" not in facts.containerd.runtimes
    if facts.crio:
        readable = not any(file.error for file in facts.crio.files)
        return readable and "nvidia" not in facts.crio.runtimes
    return False


def _should_pod_add_nvidia_runtime(pod: Obj, facts: HostFacts) -> bool:
    variables = (entry for each in pod["spec"]["containers"] for entry in each.get("env") or [])
    env = {entry["name"]: entry.get("value", "") for entry in variables}
    if not is_condition_true(pod, "Ready") or is_deleted(pod):
        return False
    # The operator picks one runtime for the whole cluster, and with NRI it configures none.
    runtime = "crio" if facts.crio else "containerd"
    if env.get("RUNTIME", runtime) != runtime or env.get("ENABLE_NRI_PLUGIN") == "true":
        return False
    if (containerd := facts.containerd) is None:
        return env.get("CRIO_CONFIG_MODE") == "config"
    # This pod would write a drop-in that stops containerd. The operator is about to replace it.
    versions = {containerd.config_version, containerd.dumped_version} - {None}
    misled = len(versions) > 1 or bool(containerd.too_new)
    return not misled or env.get("RUNTIME_CONFIG_SOURCE", "").startswith("file")


class _NvidiaRuntimeRestoredGate(Gate):
    def __init__(self, host: Host) -> None:
        self.subject = host.name
        self._host = host

    def check(self, client: Client) -> PendingReason | None:
        facts = read_facts(self._host)
        if _lacks_nvidia_runtime(facts):
            return PendingReason(f"the new toolkit pod has not added nvidia to {facts.runtime}")
        return PendingReason(f"{facts.runtime} is down") if facts.runtime_active is False else None


def _check_crio_hooks_can_be_set(machine: Machine, facts: HostFacts) -> None:
    if needs_gpu_runtime_config(machine):
        crio.plan_hooks_dir(facts)


def _check_containerd_drop_ins(machine: Machine, facts: HostFacts) -> None:
    if needs_gpu_runtime_config(machine):
        plan_incompatible_drop_in_removal(facts)


def _check_container_runtime(machine: Machine, facts: HostFacts) -> Iterator[Problem]:
    """Yield the problems of a GPU node's container runtime. Most are only warnings."""
    if not needs_gpu_runtime_config(machine):
        return
    warning = partial(warning_problem, machine.name)
    if facts.runtime is None:
        yield warning(
            f"Cannot tell which container runtime its kubelet uses: {facts.runtime_doubt}.",
            "Its runtime is left alone. GPUs need cri-o or containerd. For a containerd in another "
            "place, set CONTAINERD_SOCKET and CONTAINERD_CONFIG in the operator's `toolkit.env`.",
        )
    elif facts.runtime_active is False:
        yield warning(f"Its {facts.runtime} is not running.", "No pod starts there until it is.")
    if config := facts.crio:
        for handler, program in config.missing_programs.items():
            yield warning(
                f"cri-o's runtime `{handler}` needs {program}, which is missing.",
                "Install it, or correct that runtime's `runtime_path` and `monitor_path`.",
            )
        for path in config.misplaced:
            yield warning(f"cri-o does not read {path}.", f"Move it to {config.drop_in_folder}.")
    if containerd := facts.containerd:
        for path, error in containerd.errors.items():
            # This is an error, since the toolkit is about to make containerd read the file again.
            yield Problem(machine.name, f"containerd cannot use {path}: {error}.", "Mend the file.")
        if containerd.bad_template:
            yield Problem(
                machine.name,
                f"{containerd.bad_template} replaces the configuration of {facts.flavour} and has "
                "no CNI section: the next restart leaves the node without a pod network.",
                'Delete it, or begin it with {{ template "base" . }}.',
            )
