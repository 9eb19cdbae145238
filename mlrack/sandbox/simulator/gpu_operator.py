"""The GPU Operator's operands, its policy's status, and what they leave on the nodes."""

import json
import time

from mlrack.kube.objects import Obj, annotations, dig, digest, is_deleted, labels, name_of, owners
from mlrack.sandbox.nodes import GPUS
from mlrack.sandbox.simulator.gpu_devices import can_mig, devices, family_of
from mlrack.sandbox.simulator.world import World, is_serving, new_condition, set_status

_MANAGER = "gpu-operator"
_PLUGIN = "nvidia-device-plugin-daemonset"
#: Each DaemonSet's section of the policy, and the node label that admits it.
_OPERANDS = {
    "nvidia-driver-daemonset": ("driver", "driver"),
    "nvidia-container-toolkit-daemonset": ("toolkit", "container-toolkit"),
    _PLUGIN: ("devicePlugin", "device-plugin"),
    "nvidia-operator-validator": ("validator", "operator-validator"),
}
#: What a section's pods check before they start.
_VALIDATIONS = {"toolkit": ("driver",), "validator": ("driver", "toolkit", "cuda", "plugin")}
_DEPLOY = "nvidia.com/gpu.deploy."
_NFD = "feature.node.kubernetes.io/"
#: Annotation on a node: the labels and resources that we put there, and so may take away.
_OURS = "sandbox.mlrack/gpu-operator"
_REACTION_SECONDS = 0.5
_HASH = "nvidia.com/last-applied-hash"


def step(world: World) -> None:
    if not world.synced("ClusterPolicy"):
        return
    policies = [policy for policy in world.all("ClusterPolicy") if not is_deleted(policy)]
    policy = min(policies, key=lambda found: found["metadata"]["creationTimestamp"], default=None)
    operator = world.pod_of("gpu-operator")
    _collect_garbage(world, policy)
    operands: dict[str, dict[str, Obj]] = {}
    for pod in world.all("Pod"):
        if (app := labels(pod).get("app", "")) in _OPERANDS and not is_deleted(pod):
            operands.setdefault(pod["spec"].get("nodeName", ""), {})[app] = pod
    nodes = [node for node in world.all("Node") if GPUS in annotations(node)]
    for node in nodes:
        if policy is None:
            _set_node(world, node, {}, {}, available=False)
        elif operator or _OURS in annotations(node):
            _discover(world, policy, node, operands.get(name_of(node), {}))
    if policy and operator and _has_noticed(world, policy, operator):
        _reconcile(world, policy, operator, nodes)


def _has_noticed(world: World, policy: Obj, operator: Obj) -> bool:
    """The real one takes seconds, and until then its status is that of the earlier spec."""
    change = f"{policy['metadata']['uid']} {policy['metadata']['generation']}"
    moment: float = world.memory(operator).setdefault(change, time.time() + _REACTION_SECONDS)
    if moment > time.time():
        world.wake_at(moment)
    return moment <= time.time()


def _collect_garbage(world: World, policy: Obj | None) -> None:
    """The real collector would, but it learns of a new kind only every half minute."""
    for obj in (*world.all("DaemonSet"), *world.all("RuntimeClass")):
        owner = next(iter(owners(obj)), {})
        orphan = owner.get("uid") != dig(policy, "metadata", "uid")
        if owner.get("kind") == "ClusterPolicy" and orphan and not is_deleted(obj):
            world.delete(obj)


def _discover(world: World, policy: Obj, node: Obj, operands: dict[str, Obj]) -> None:
    current = labels(node)
    wanted = {
        f"{_NFD}system-os_release.ID": "ubuntu",
        f"{_NFD}system-os_release.VERSION_ID": "24.04",
        f"{_NFD}kernel-version.full": dig(node, "status", "nodeInfo", "kernelVersion"),
    }
    if int(annotations(node)[GPUS]):
        wanted.update({f"{_NFD}pci-10de.present": "true", "nvidia.com/gpu.present": "true"})
        if _PLUGIN in operands:  # Feature discovery does not wait for the validator's test.
            wanted["nvidia.com/gpu.family"] = family_of(node)
        defaults = {_DEPLOY + label: "true" for _, label in _OPERANDS.values()}
        if current.get(f"{_DEPLOY}operands") == "false":
            defaults = {}
        if can_mig(node) and dig(policy, "spec", "migManager", "enabled", default=True):
            defaults["nvidia.com/mig.config"] = "all-disabled"
        # A value that somebody else has chosen stays theirs.
        wanted.update({k: v for k, v in defaults.items() if current.get(k, v) == v})
    # The plugin starts only once the driver and the toolkit have.
    if _PLUGIN in operands and all(map(is_serving, operands.values())):
        found = devices(world, policy, operands[_PLUGIN], node)
        _set_node(world, node, wanted | found.labels, found.resources, available=True)
    else:
        ours = json.loads(annotations(node).get(_OURS, "{}"))
        chosen = (_DEPLOY, "nvidia.com/mig.config")
        kept = {k: v for k, v in ours.get("labels", {}).items() if not k.startswith(chosen)}
        _set_node(world, node, kept | wanted, ours.get("resources", {}), available=False)


def _set_node(
    world: World, node: Obj, wanted: dict[str, str], resources: dict[str, int], *, available: bool
) -> None:
    recorded = annotations(node).get(_OURS)
    record = json.dumps({"labels": wanted, "resources": resources}, sort_keys=True)
    old, current = json.loads(recorded or "{}"), labels(node)
    dropped = {k: None for k, v in old.get("labels", {}).items() if current.get(k) == v}
    gone = dict.fromkeys(old.get("resources", {}))
    status = {
        "capacity": gone | {name: str(n) for name, n in resources.items()},
        "allocatable": gone | {name: str(n * available) for name, n in resources.items()},
    }
    if (
        recorded == (record if wanted else None)
        and wanted.items() <= current.items()
        and all(dig(node, "status", k, name) == n for k in status for name, n in status[k].items())
    ):
        return
    metadata = {"labels": dropped | wanted, "annotations": {_OURS: record if wanted else None}}
    world.patch(node, {"metadata": metadata, "status": status}, _MANAGER, "status")


def _reconcile(world: World, policy: Obj, operator: Obj, nodes: list[Obj]) -> None:
    namespace = operator["metadata"]["namespace"]
    if error := world.state().policy_error:
        _set_conditions(world, policy, namespace, "ReconcileFailed", error)
        return
    owner = {key: policy["metadata"][key] for key in ("name", "uid")}
    owned = [{"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy", "controller": True, **owner}]
    runtime_class = world.get("RuntimeClass", "nvidia")
    if dig(policy, "spec", "cdi", "nriPluginEnabled"):
        if runtime_class:
            world.delete(runtime_class)
    elif runtime_class is None:
        metadata: Obj = {"name": "nvidia", "ownerReferences": owned}
        world.create({"kind": "RuntimeClass", "metadata": metadata, "handler": "nvidia"}, _MANAGER)
    gpu_nodes = [node for node in nodes if int(annotations(node)[GPUS])]
    waiting = []
    for name, (section, _) in _OPERANDS.items():
        live = world.get("DaemonSet", name, namespace)
        if not gpu_nodes or not dig(policy, "spec", section, "enabled", default=True):
            if live and not is_deleted(live):
                world.delete(live)
            continue
        spec = _operand(policy, name)
        metadata = {"labels": {"app": name}, "annotations": {_HASH: digest(spec)}}
        if live is None:
            metadata |= {"name": name, "namespace": namespace, "ownerReferences": owned}
            world.create({"kind": "DaemonSet", "metadata": metadata, "spec": spec}, _MANAGER)
        elif annotations(live).get(_HASH) != digest(spec):
            world.patch(live, {"metadata": metadata, "spec": spec}, _MANAGER)
        if not _rolled_out(live, spec):
            waiting.append(name)
    if not all(_OURS in annotations(node) for node in gpu_nodes):
        waiting.append("node-feature-discovery")
    if waiting:
        trouble = f"not ready: {', '.join(waiting)}"
        _set_conditions(world, policy, namespace, "OperandNotReady", trouble)
    else:
        _set_conditions(world, policy, namespace, "Reconciled" if gpu_nodes else "NoGPUNodes")


def _set_conditions(
    world: World, policy: Obj, namespace: str, reason: str, error: str = ""
) -> None:
    conditions = [
        new_condition(policy, "Ready", not error, "Error" if error else reason),
        new_condition(policy, "Error", bool(error), reason if error else "Ready", error),
    ]
    status = {"namespace": namespace, "state": "notReady" if error else "ready"}
    set_status(world, policy, {**status, "conditions": conditions}, _MANAGER)


def _rolled_out(live: Obj | None, spec: Obj) -> bool:
    status = dig(live, "status", default={})
    wanted = status.get("desiredNumberScheduled", 0)
    return (
        annotations(live).get(_HASH) == digest(spec)
        and status.get("observedGeneration") == dig(live, "metadata", "generation")
        and status.get("numberAvailable", 0) == status.get("updatedNumberScheduled", 0) == wanted
    )


def _operand(policy: Obj, name: str) -> Obj:
    section, label = _OPERANDS[name]
    settings = dig(policy, "spec", section, default={})
    usual = {"repository": "nvcr.io/nvidia", "image": label, "version": "sandbox"}
    image = "{repository}/{image}:{version}".format_map(usual | settings)
    config = (settings.get("config") or {}) if name == _PLUGIN else {}
    variables = [{"name": "DEFAULT_CONFIG", "value": config.get("default", "")}] if config else []
    volume = {"name": "config", "configMap": {"name": config.get("name")}}
    gpus_only = [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]
    pod = {
        "nodeSelector": {_DEPLOY + label: "true"},
        "tolerations": dig(policy, "spec", "daemonsets", "tolerations", default=gpus_only),
        "initContainers": [
            {"name": f"{step}-validation", "image": image, "env": dig(settings, step, "env") or []}
            for step in _VALIDATIONS.get(section, ())
        ],
        "containers": [
            {"name": label, "image": image, "env": variables + (settings.get("env") or [])}
        ],
        "volumes": [volume] if config.get("name") else [],
    }
    return {
        "selector": {"matchLabels": {"app": name}},
        "updateStrategy": {"rollingUpdate": {"maxUnavailable": "100%"}},
        "template": {"metadata": {"labels": {"app": name}}, "spec": pod},
    }
