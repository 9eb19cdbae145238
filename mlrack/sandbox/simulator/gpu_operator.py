"""Simulate the GPU Operator's operands, ClusterPolicy status, and node labels and resources."""

import json
import time

from mlrack.kube.nodes import SIMULATED_GPUS
from mlrack.kube.objects import (
    Obj,
    annotations,
    creation_timestamp,
    dig,
    ensure_dict,
    is_deleted,
    json_digest,
    labels,
    name_of,
    owner_refs,
)
from mlrack.sandbox.nodes import PRODUCT, gpu_architecture_of
from mlrack.sandbox.simulator.gpu_devices import (
    GPU,
    PLUGIN,
    gpu_resources_and_labels,
    is_device_plugin_registered,
    is_mig_capable,
    mig_config_name,
    validator_lacks_gpu_memory,
)
from mlrack.sandbox.simulator.gpu_drivers import (
    DRIVER,
    HASH,
    is_driver_pod_or_daemon_set,
    nvidia_driver_daemon_sets,
    upgrade_driver_on_next_node,
)
from mlrack.sandbox.simulator.registry import Simulator
from mlrack.sandbox.simulator.watches import WatchedKind, resource_version_of
from mlrack.sandbox.simulator.world import (
    SimulatedCluster,
    is_serving,
    new_condition,
    owner_references_to,
    set_status,
)

_MANAGER = "gpu-operator"
_TOOLKIT = "nvidia-container-toolkit-daemonset"
_VALIDATOR = "nvidia-operator-validator"
#: Each DaemonSet's section of the policy, and the node label that admits it.
_OPERANDS = {
    DRIVER: ("driver", "driver"),
    _TOOLKIT: ("toolkit", "container-toolkit"),
    PLUGIN: ("devicePlugin", "device-plugin"),
    _VALIDATOR: ("validator", "operator-validator"),
}
#: The validations that the pods of each policy section run before they start.
_VALIDATIONS = {"toolkit": ("driver",), "validator": ("driver", "toolkit", "cuda", "plugin")}
_DEPLOY = "nvidia.com/gpu.deploy."
_NFD = "feature.node.kubernetes.io/"
#: The node annotation that lists the labels and resources which the simulator set and may remove.
_OURS = "sandbox.mlrack/gpu-operator"
_REACTION_SECONDS = 0.5
# A kubelet reports only now and then, so its node advertises a stopped plugin's GPUs for a while.
_REPORT_SECONDS = 2
_NFD_LABELS = "nfd.node.kubernetes.io/feature-labels"
#: The keys of the policy's DaemonSet labels that are not copied to the pods.
_NOT_FOR_PODS = ("app", "app.kubernetes.io/part-of")


def simulate_gpu_operator(world: SimulatedCluster) -> None:
    if not world.synced("ClusterPolicy", "NVIDIADriver"):
        return
    policies = [policy for policy in world.all("ClusterPolicy") if not is_deleted(policy)]
    policy = min(policies, key=creation_timestamp, default=None)
    operator = world.ready_pod_of_deployment("gpu-operator")
    _delete_orphaned_operands(world)
    operands: dict[str, dict[str, Obj]] = {}
    for pod in world.all("Pod"):
        app = DRIVER if is_driver_pod_or_daemon_set(pod) else labels(pod).get("app", "")
        if app in _OPERANDS and not is_deleted(pod):
            operands.setdefault(pod["spec"].get("nodeName", ""), {})[app] = pod
    nodes = [node for node in world.all("Node") if SIMULATED_GPUS in annotations(node)]
    mig_config = mig_config_name(policy)
    layouts = [
        resource_version_of(each) for each in world.all("ConfigMap") if name_of(each) == mig_config
    ]
    shared = (policy and _policy_uid_and_generation(policy), bool(operator), layouts)
    for node in nodes:
        own, memory = operands.get(name_of(node), {}), world.simulated_program_state(node)
        inputs = (shared, resource_version_of(node), *map(resource_version_of, own.values()))
        if memory.get("right under") != inputs and _sync_node_gpu_state(
            world, policy, operator, node, own
        ):
            memory["right under"] = inputs
    if policy and operator and _has_operator_seen_policy(world, policy, operator):
        _reconcile_cluster_policy(world, policy, operator, nodes)
        upgrade_driver_on_next_node(world, policy)


def _policy_uid_and_generation(policy: Obj) -> str:
    return f"{policy['metadata']['uid']} {policy['metadata']['generation']}"


def _sync_node_gpu_state(
    world: SimulatedCluster,
    policy: Obj | None,
    operator: Obj | None,
    node: Obj,
    operands: dict[str, Obj],
) -> bool:
    """Update the node's GPU labels and resources. Return True if the node needed no change."""
    if policy is None:
        # Nothing takes labels away once the operator and feature discovery have gone.
        left = json.loads(annotations(node).get(_OURS, "{}")).get("labels", {})
        wanted = {key: value for key, value in left.items() if labels(node).get(key) == value}
        wanted |= _node_feature_discovery_labels(node) if operator else {}
        return _set_node_labels_and_resources(world, node, wanted, {}, available=False)
    if operator or _OURS in annotations(node):
        return _simulate_gpu_discovery(world, policy, node, operands)
    return True


def _has_operator_seen_policy(world: SimulatedCluster, policy: Obj, operator: Obj) -> bool:
    """Return whether the simulated GPU Operator has had time to see the ClusterPolicy's change.

    The real operator takes seconds, and until then the status describes the earlier spec.
    """
    change = _policy_uid_and_generation(policy)
    moment: float = world.simulated_program_state(operator).setdefault(
        change, time.time() + _REACTION_SECONDS
    )
    if moment > time.time():
        world.schedule_step_at(moment)
    return moment <= time.time()


def _delete_orphaned_operands(world: SimulatedCluster) -> None:
    """Delete the DaemonSets and RuntimeClasses whose ClusterPolicy or NVIDIADriver is gone.

    The real garbage collector would do so, but it learns of a new kind only every half minute.
    """
    kinds = ("ClusterPolicy", "NVIDIADriver")
    alive = {obj["metadata"]["uid"] for k in kinds for obj in world.all(k) if not is_deleted(obj)}
    for obj in (*world.all("DaemonSet"), *world.all("RuntimeClass")):
        owner = next(iter(owner_refs(obj)), {})
        if owner.get("kind") in kinds and owner["uid"] not in alive and not is_deleted(obj):
            world.delete(obj)


def _node_feature_discovery_labels(node: Obj) -> dict[str, str]:
    """Return the labels that Node Feature Discovery sets, with or without a ClusterPolicy."""
    return {
        f"{_NFD}system-os_release.ID": "ubuntu",
        f"{_NFD}system-os_release.VERSION_ID": "24.04",
        f"{_NFD}kernel-version.full": dig(node, "status", "nodeInfo", "kernelVersion"),
        **({f"{_NFD}pci-10de.present": "true"} if int(annotations(node)[SIMULATED_GPUS]) else {}),
    }


def _simulate_gpu_discovery(
    world: SimulatedCluster, policy: Obj, node: Obj, operands: dict[str, Obj]
) -> bool:
    current, wanted = labels(node), _node_feature_discovery_labels(node)
    if int(annotations(node)[SIMULATED_GPUS]):
        wanted["nvidia.com/gpu.present"] = "true"
        if PLUGIN in operands:  # Feature discovery does not wait for the validator's test.
            wanted["nvidia.com/gpu.family"] = gpu_architecture_of(annotations(node)[PRODUCT])
        defaults = {_DEPLOY + label: "true" for _, label in _OPERANDS.values()}
        if current.get(f"{_DEPLOY}operands") == "false":
            defaults = {}
        if is_mig_capable(node) and dig(policy, "spec", "migManager", "enabled", default=True):
            defaults["nvidia.com/mig.config"] = "all-disabled"
        # Keep a label value that somebody else has chosen.
        wanted.update({k: v for k, v in defaults.items() if current.get(k, v) == v})
    # The plugin starts only after the driver and the toolkit have started.
    memory, plugin = world.simulated_program_state(node), operands.get(PLUGIN)
    if plugin and all(
        is_serving(pod) or validator_lacks_gpu_memory(world, pod) for pod in operands.values()
    ):
        if not is_device_plugin_registered(world, plugin, node):
            return False
        memory.pop("plugin stopped", None)
        found = gpu_resources_and_labels(world, policy, plugin, node, operands.get(DRIVER))
        return _set_node_labels_and_resources(
            world, node, wanted | found.labels, found.resources, available=True
        )
    if dig(node, "status", "allocatable", GPU, default="0") != "0":
        report = memory.setdefault("plugin stopped", time.time()) + _REPORT_SECONDS
        if report > time.time():
            world.schedule_step_at(report)
            return False
    ours = json.loads(annotations(node).get(_OURS, "{}"))
    chosen = (_DEPLOY, "nvidia.com/mig.config")
    kept = {k: v for k, v in ours.get("labels", {}).items() if not k.startswith(chosen)}
    return _set_node_labels_and_resources(
        world, node, kept | wanted, ours.get("resources", {}), available=False
    )


def _set_node_labels_and_resources(
    world: SimulatedCluster,
    node: Obj,
    wanted: dict[str, str],
    resources: dict[str, int],
    *,
    available: bool,
) -> bool:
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
        return True
    not_nfds = (_DEPLOY, "nvidia.com/gpu.present", "nvidia.com/mig.config")
    listed = (key.removeprefix(_NFD) for key in sorted(wanted) if not key.startswith(not_nfds))
    notes = {_OURS: record if wanted else None, _NFD_LABELS: ",".join(listed) or None}
    metadata = {"labels": dropped | wanted, "annotations": notes}
    world.patch(node, {"metadata": metadata, "status": status}, _MANAGER, "status")
    return False


def _reconcile_cluster_policy(
    world: SimulatedCluster, policy: Obj, operator: Obj, nodes: list[Obj]
) -> None:
    namespace = operator["metadata"]["namespace"]
    if error := world.state().policy_error:
        _set_cluster_policy_status(world, policy, namespace, "ReconcileFailed", error)
        return
    runtime_class = world.get("RuntimeClass", "nvidia")
    if dig(policy, "spec", "cdi", "nriPluginEnabled"):
        if runtime_class:
            world.delete(runtime_class)
    elif runtime_class is None:
        metadata: Obj = {"name": "nvidia", "ownerReferences": owner_references_to(policy)}
        world.create({"kind": "RuntimeClass", "metadata": metadata, "handler": "nvidia"}, _MANAGER)
    gpu_nodes = [node for node in nodes if int(annotations(node)[SIMULATED_GPUS])]
    waiting = []
    for name, (section, _) in _OPERANDS.items():
        live = world.get("DaemonSet", name, namespace)
        switched = name == DRIVER and dig(policy, "spec", "driver", "useNvidiaDriverCRD")
        if switched or not gpu_nodes or not dig(policy, "spec", section, "enabled", default=True):
            if live and not is_deleted(live):
                world.delete(live, propagationPolicy="Orphan" if switched else "Background")
        elif not _apply_daemon_set(
            world, policy, namespace, name, _operand_daemon_set_spec(policy, name)
        ):
            waiting.append(name)
    for name, driver in nvidia_driver_daemon_sets(world, policy):
        _apply_daemon_set(world, driver, namespace, name, _driver_daemon_set_spec(driver, name))
    if not all(_OURS in annotations(node) for node in gpu_nodes):
        waiting.append("node-feature-discovery")
    if waiting:
        trouble = f"not ready: {', '.join(waiting)}"
        _set_cluster_policy_status(world, policy, namespace, "OperandNotReady", trouble)
    else:
        _set_cluster_policy_status(
            world, policy, namespace, "Reconciled" if gpu_nodes else "NoGPUNodes"
        )


def _set_cluster_policy_status(
    world: SimulatedCluster, policy: Obj, namespace: str, reason: str, error: str = ""
) -> None:
    conditions = [
        new_condition(policy, "Ready", not error, "Error" if error else reason),
        new_condition(policy, "Error", bool(error), reason if error else "Ready", error),
    ]
    status = {"namespace": namespace, "state": "notReady" if error else "ready"}
    set_status(world, policy, {**status, "conditions": conditions}, _MANAGER)


def _apply_daemon_set(
    world: SimulatedCluster, owner: Obj, namespace: str, name: str, spec: Obj
) -> bool:
    """Create or update the DaemonSet, and return whether it has rolled out."""
    own = dig(owner, "spec", "daemonsets", "labels", default={})
    if name == DRIVER or owner["kind"] == "NVIDIADriver":
        ensure_dict(spec, "template", "metadata", "annotations")[HASH] = json_digest(
            spec["template"]
        )
    live, marks = world.get("DaemonSet", name, namespace), {HASH: json_digest([spec, own])}
    metadata: Obj = {"labels": own | {"app": name}, "annotations": marks}
    if live is None:
        metadata |= {
            "name": name,
            "namespace": namespace,
            "ownerReferences": owner_references_to(owner),
        }
        world.create({"kind": "DaemonSet", "metadata": metadata, "spec": spec}, _MANAGER)
    elif annotations(live).get(HASH) != marks[HASH]:
        spec["updateStrategy"].setdefault("rollingUpdate", None)
        world.patch(live, {"metadata": metadata, "spec": spec}, _MANAGER)
    status = dig(live, "status", default={})
    wanted = status.get("desiredNumberScheduled", 0)
    return (
        annotations(live).get(HASH) == marks[HASH]
        and status.get("observedGeneration") == dig(live, "metadata", "generation")
        and status.get("numberAvailable", 0) == status.get("updatedNumberScheduled", 0) == wanted
    )


def _driver_daemon_set_spec(driver: Obj, name: str) -> Obj:
    own = driver["spec"]
    spec = _operand_daemon_set_spec({"spec": {"driver": own, "daemonsets": own}}, DRIVER)
    spec["selector"]["matchLabels"] = {"app": name}
    notes = dict(own.get("annotations") or {})
    spec["template"]["metadata"] = {"labels": {"app": name}, "annotations": notes}
    spec["template"]["spec"]["nodeSelector"] |= own.get("nodeSelector") or {}
    return spec


def _operand_daemon_set_spec(policy: Obj, name: str) -> Obj:
    section, label = _OPERANDS[name]
    settings = dig(policy, "spec", section, default={})
    usual = {"repository": "nvcr.io/nvidia", "image": label, "version": "sandbox"}
    image = "{repository}/{image}:{version}".format_map(usual | settings)
    config = (settings.get("config") or {}) if name == PLUGIN else {}
    variables = [{"name": "DEFAULT_CONFIG", "value": config.get("default", "")}] if config else []
    if name in (PLUGIN, _VALIDATOR):
        strategy = dig(policy, "spec", "mig", "strategy", default="single")
        variables.append({"name": "MIG_STRATEGY", "value": strategy})
    if name in (PLUGIN, _TOOLKIT) and dig(policy, "spec", "cdi", "enabled"):
        variables.append({"name": "CDI_ENABLED", "value": "true"})
    steps = [
        {"name": f"{step}-validation", "image": image, "env": dig(settings, step, "env") or []}
        for step in _VALIDATIONS.get(section, ())
    ]
    if name == DRIVER:
        steps = [{"name": "manager", "image": image, "env": dig(settings, "manager", "env") or []}]
    volume = {"name": "config", "configMap": {"name": config.get("name")}}
    gpus_only = [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}]
    pod = {
        "nodeSelector": {_DEPLOY + label: "true"},
        "tolerations": dig(policy, "spec", "daemonsets", "tolerations", default=gpus_only),
        "initContainers": steps,
        "containers": [
            {"name": label, "image": image, "env": variables + (settings.get("env") or [])}
        ],
        "volumes": [volume] if config.get("name") else [],
    }
    common = dig(policy, "spec", "daemonsets", default={})
    marks = {k: v for k, v in (common.get("labels") or {}).items() if k not in _NOT_FOR_PODS}
    on_delete = name == DRIVER or common.get("updateStrategy") == "OnDelete"
    at_once = {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": "100%"}}
    return {
        "selector": {"matchLabels": {"app": name}},
        "updateStrategy": {"type": "OnDelete"} if on_delete else at_once,
        "template": {"metadata": {"labels": marks | {"app": name}}, "spec": pod},
    }


SIMULATOR = Simulator(
    simulate_gpu_operator,
    rank=30,
    kinds=[
        WatchedKind("nvidia.com", "v1", "ClusterPolicy", "clusterpolicies", namespaced=False),
        WatchedKind("nvidia.com", "v1alpha1", "NVIDIADriver", "nvidiadrivers", namespaced=False),
    ],
)
