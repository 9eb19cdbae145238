"""Start, end and remove the pods on simulated nodes, without running anything."""

import ipaddress
import time

from mlrack.kube.nodes import SIMULATED_GPUS
from mlrack.kube.objects import (
    Obj,
    annotations,
    dig,
    is_condition_true,
    is_deleted,
    labels,
    name_of,
)
from mlrack.kube.pods import container_statuses, has_ended, required_secrets_and_config_maps
from mlrack.sandbox.hosts import host_file_system, simulate_gpu_toolkit_start
from mlrack.sandbox.nodes import node_ip_address, now_timestamp
from mlrack.sandbox.simulator import chart_backends, webhook_certificates
from mlrack.sandbox.simulator.gpu_devices import (
    fails_cuda_test,
    lacks_registered_device_plugin,
    validator_lacks_gpu_memory,
)
from mlrack.sandbox.simulator.gpu_drivers import (
    is_driver_pod_or_daemon_set,
    uncordon_node_on_driver_start,
    uses_gpus,
)
from mlrack.sandbox.simulator.registry import Simulator
from mlrack.sandbox.simulator.watches import resource_version_of
from mlrack.sandbox.simulator.world import SimulatedCluster, new_condition, value_for_pod_by_prefix

NOT_EXECUTED = "Scheduled, not executed: the sandbox runs no container."

# A Service takes no endpoint on loopback. This range is reserved for tests, and nothing dials it.
_POD_ADDRESSES = ipaddress.IPv4Network("198.18.0.0/15")
# Writes are limited, so that a flood of pods does not keep the operators or a pause waiting.
_WRITES_PER_STEP = 50
_CRASHES = ("CrashLoopBackOff", "Init:Error")
_LONGEST_BACK_OFF = 300
_REFUSED = {
    "phase": "Failed",
    "reason": "UnexpectedAdmissionError",
    "message": "Pod was rejected: no device plugin offers a healthy nvidia.com/gpu.",
}


def simulate_kubelets(world: SimulatedCluster) -> None:
    simulated = (node for node in world.all("Node") if SIMULATED_GPUS in annotations(node))
    nodes = {name_of(node): node for node in simulated if is_condition_true(node, "Ready")}
    faults = world.state().pod_faults
    # Every step looks at all nodes, so the number of steps must not grow with them too.
    writes_left = max(_WRITES_PER_STEP, len(nodes) // 2)
    for pod in world.all("Pod"):
        if not (node := nodes.get(pod["spec"].get("nodeName"))):
            continue
        # Only a change in these inputs can stop a running pod.
        inputs = (resource_version_of(pod), resource_version_of(node), faults)
        if world.simulated_program_state(pod).get("runs under") == inputs:
            continue
        if (
            _finish_pod_deletion(world, pod, node)
            if is_deleted(pod)
            else _advance_pod_state(world, pod, node)
        ):
            writes_left -= 1
        elif is_condition_true(pod, "Ready"):
            world.simulated_program_state(pod)["runs under"] = inputs
        if not writes_left:
            world.changed.set()
            return


def _finish_pod_deletion(world: SimulatedCluster, pod: Obj, node: Obj) -> bool:
    if pod["metadata"].get("deletionGracePeriodSeconds") == 0:
        return False
    if pod["metadata"].get("finalizers") and not has_ended(pod):
        _write_pod_status(world, pod, node, "Error", "The pod was deleted.")
    else:
        world.delete(pod)
        world.discard_pod_bookkeeping(pod)
    return True


def _advance_pod_state(world: SimulatedCluster, pod: Obj, node: Obj) -> bool:
    if has_ended(pod):
        return False
    if (
        not dig(pod, "status", "startTime")
        and uses_gpus(pod)
        and lacks_registered_device_plugin(world, node)
    ):
        world.patch(pod, {"status": _REFUSED}, "kubelet", "status")
        return True
    wanted, message = _wanted_container_state(world, pod)
    if wanted == _current_container_state(pod) and not (
        wanted in _CRASHES and _is_next_crash_due(world, pod)
    ):
        return False
    finishers = (webhook_certificates.create_init_job_secret, chart_backends.finish_certgen_job)
    if wanted == "NotExecuted" and not all(finish(world, pod) for finish in finishers):
        return True
    if is_condition_true(pod, "Ready"):
        world.discard_pod_bookkeeping(pod)
    if wanted == "Running":
        if labels(pod).get("app") == "nvidia-container-toolkit-daemonset":
            simulate_gpu_toolkit_start(host_file_system(world.folder, name_of(node)))
        if is_driver_pod_or_daemon_set(pod):
            uncordon_node_on_driver_start(world, pod, node)
        world.started[pod["metadata"]["uid"]] = time.time()
    _write_pod_status(world, pod, node, wanted, message)
    return True


def _is_next_crash_due(world: SimulatedCluster, pod: Obj) -> bool:
    """Return whether the pod's next crash is due. The back-off doubles, as in a real kubelet."""
    memory = world.simulated_program_state(pod)
    delay, due = memory.setdefault("back-off", (10, time.time() + 10))
    if again := due <= time.time():
        delay = min(2 * delay, _LONGEST_BACK_OFF)
        memory["back-off"] = delay, due = delay, time.time() + delay
    world.schedule_step_at(due)
    return bool(again)


def _current_container_state(pod: Obj) -> str:
    if is_condition_true(pod, "Ready"):
        return "Running"
    for status in dig(pod, "status", "initContainerStatuses", default=[]):
        if "running" in status["state"]:
            return "Init"
        if dig(status, "state", "waiting", "reason") == "CrashLoopBackOff":
            return "Init:Error"
    statuses = dig(pod, "status", "containerStatuses") or [{}]
    return str(dig(statuses[0], "state", "waiting", "reason", default=""))


def _wanted_container_state(world: SimulatedCluster, pod: Obj) -> tuple[str, str]:
    """Return the state that the pod's containers should be in, and the status message."""
    state, spec = world.state(), pod["spec"]
    fault = value_for_pod_by_prefix(state.pod_faults, pod)
    if fault in ("Init", "Init:Error") and spec.get("initContainers"):
        return fault, ""
    if fails_cuda_test(world, pod):
        return "CrashLoopBackOff", "The CUDA test has no code for this GPU."
    if validator_lacks_gpu_memory(world, pod):
        return "CrashLoopBackOff", "The CUDA test has run out of memory."
    if fault == "ImagePullBackOff":
        return fault, f'Back-off pulling image "{spec["containers"][0]["image"]}"'
    if fault == "CrashLoopBackOff":
        reason = "Error" if spec["restartPolicy"] == "Never" else fault
        return reason, "The container keeps failing: a fault set in the sandbox."
    if fault == "ContainerCreating":
        return fault, ""
    if _current_container_state(pod) != "Running":
        if missing := _missing_config_message(world, pod, mounted=True):
            _record_event(world, pod, "FailedMount", f"MountVolume.SetUp failed: {missing}")
            return "ContainerCreating", ""
        if missing := _missing_config_message(world, pod, mounted=False):
            return "CreateContainerConfigError", missing
        start = world.simulated_program_state(pod).setdefault("seen", time.time()) + state.pod_start
        if start > time.time():
            world.schedule_step_at(start)
            return "ContainerCreating", ""
    if spec["restartPolicy"] == "Always" or fault == "Running":
        return "Running", ""
    return "NotExecuted", NOT_EXECUTED


def _missing_config_message(world: SimulatedCluster, pod: Obj, *, mounted: bool) -> str:
    namespace = pod["metadata"]["namespace"]
    for kind, name, key in required_secrets_and_config_maps(pod["spec"], in_volumes=mounted):
        if (found := world.get(kind, name, namespace)) is None:
            return f'{kind.lower()} "{name}" not found'
        if key and key not in (found.get("data") or {}):
            return f"couldn't find key {key} in {kind} {namespace}/{name}"
    return ""


def _record_event(world: SimulatedCluster, pod: Obj, reason: str, message: str) -> None:
    if world.simulated_program_state(pod).get("event") == message:
        return
    world.simulated_program_state(pod)["event"] = message
    subject = {key: pod["metadata"][key] for key in ("name", "namespace", "uid")}
    event = {
        "metadata": {"name": f"{subject['name'][:200].rstrip('-.')}.{time.time_ns():x}"},
        "involvedObject": {"apiVersion": "v1", "kind": "Pod", **subject},
        "type": "Warning",
        "reason": reason,
        "message": message,
        "source": {"component": "kubelet", "host": pod["spec"]["nodeName"]},
        "count": 1,
        "firstTimestamp": now_timestamp(),
        "lastTimestamp": now_timestamp(),
    }
    world.send("POST", f"/api/v1/namespaces/{subject['namespace']}/events", event, "kubelet")


def _container_status(container: Obj, reason: str, message: str, restarts: int) -> Obj:
    status = {"name": container["name"], "image": container["image"], "imageID": ""}
    status.update(ready=reason == "Running", started=reason == "Running", restartCount=restarts)
    times = {"startedAt": now_timestamp(), "finishedAt": now_timestamp()}
    if reason == "Running":
        return {**status, "state": {"running": {"startedAt": now_timestamp()}}}
    if reason in ("NotExecuted", "Error"):
        ended = {"reason": reason, "message": message, "exitCode": int(reason == "Error")}
        return {**status, "state": {"terminated": {**ended, **times}}}
    if reason == "CrashLoopBackOff":
        last = {"terminated": {"reason": "Error", "exitCode": 1, **times}}
        status.update(restartCount=restarts + 1 if restarts else 5, lastState=last)
    return {**status, "state": {"waiting": {"reason": reason, "message": message}}}


def _write_pod_status(
    world: SimulatedCluster, pod: Obj, node: Obj, reason: str, message: str
) -> None:
    old = pod.get("status") or {}
    phases = {"NotExecuted": "Succeeded", "Error": "Failed"}
    has_run = reason in ("Running", "CrashLoopBackOff") or old.get("phase") == "Running"
    phase = phases.get(reason) or ("Running" if has_run else "Pending")
    ready, initialized = reason == "Running", phase != "Pending"
    restarts = max((status["restartCount"] for status in container_statuses(pod)), default=0)
    why_not = "PodCompleted" if phase == "Succeeded" else "ContainersNotReady"
    address = _POD_ADDRESSES[int(pod["metadata"]["uid"][:8], 16) % _POD_ADDRESSES.num_addresses]
    init = pod["spec"].get("initContainers") or []
    step = {"Init": "Running", "Init:Error": "CrashLoopBackOff"}.get(reason)
    status: Obj = {
        "phase": phase,
        "startTime": old.get("startTime") or now_timestamp(),
        "hostIP": node_ip_address(name_of(node)),
        "podIP": str(address),
        "conditions": [
            new_condition(pod, "PodScheduled", True),
            new_condition(pod, "Initialized", initialized or not init),
            new_condition(pod, "ContainersReady", ready, "" if ready else why_not),
            new_condition(pod, "Ready", ready, "" if ready else why_not),
        ],
        "initContainerStatuses": [
            _container_status(container, "NotExecuted", NOT_EXECUTED, 0)
            if initialized and not step
            else _container_status(container, "PodInitializing", "", 0)
            for container in init
        ],
        "containerStatuses": [
            _container_status(container, "PodInitializing" if step else reason, message, restarts)
            for container in pod["spec"]["containers"]
        ],
    }
    if step:
        first = _container_status(init[0], step, message, restarts) | {"ready": False}
        status["initContainerStatuses"][0] = first
    world.patch(pod, {"status": status}, "kubelet", "status")


SIMULATOR = Simulator(simulate_kubelets, rank=10)
