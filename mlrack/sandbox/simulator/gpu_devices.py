"""Simulate how the device plugin and feature discovery report GPUs, MIG and time-slicing."""

import re
import time
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

import yaml

from mlrack.kube.nodes import SIMULATED_GPUS
from mlrack.kube.objects import (
    Obj,
    annotations,
    dig,
    is_condition_true,
    labels,
    name_of,
    namespace_of,
)
from mlrack.kube.pods import has_ended
from mlrack.sandbox.hosts import HOST_DRIVER
from mlrack.sandbox.nodes import PRODUCT, gpu_architecture_of
from mlrack.sandbox.simulator.world import SimulatedCluster, is_serving

GPU = "nvidia.com/gpu"
PLUGIN = "nvidia-device-plugin-daemonset"
#: Annotation on a pod that stands for a job which takes nearly all of its GPUs' memory.
FILLS_MEMORY = "sandbox.mlrack/fills-gpu-memory"
# The time from a device plugin's start until the kubelet can give out its GPUs.
_REGISTERING_SECONDS = 0.3
#: How many of a MIG profile fit on one GPU, by its compute slices.
_FIT = {"1": 7, "2": 3, "3": 2, "4": 1, "7": 1}


class GpuResourcesAndLabels(NamedTuple):
    resources: dict[str, int]
    labels: dict[str, str]


def fails_cuda_test(world: SimulatedCluster, pod: Obj) -> bool:
    """Return whether the pod runs a CUDA validation that fails on its node's GPUs.

    From v26.7, the validator's test is built with a CUDA that has no code for older GPUs.
    """
    node = world.get("Node", pod["spec"].get("nodeName", ""))
    return any(
        step["name"] == "cuda-validation"
        and not re.search(r":v(25\.|26\.3\.)", step["image"])
        and {"name": "WITH_WORKLOAD", "value": "false"} not in (step.get("env") or [])
        and node is not None
        and gpu_architecture_of(annotations(node)[PRODUCT]) in ("maxwell", "pascal", "volta")
        for step in pod["spec"].get("initContainers") or []
    )


def validator_lacks_gpu_memory(world: SimulatedCluster, pod: Obj) -> bool:
    """Return whether the pod's CUDA validation fails because a job fills the GPU's memory.

    The test runs once, when the validator pod starts, and needs some GPU memory.
    """
    steps = [step["name"] for step in pod["spec"].get("initContainers") or []]
    if "cuda-validation" not in steps or is_condition_true(pod, "Ready"):
        return False
    beside = (p for p in world.all("Pod") if p["spec"].get("nodeName") == pod["spec"]["nodeName"])
    return any(FILLS_MEMORY in annotations(other) and not has_ended(other) for other in beside)


def is_device_plugin_registered(world: SimulatedCluster, plugin: Obj, node: Obj) -> bool:
    """Return whether the device plugin has run long enough to be registered with the kubelet.

    The plugin also restarts, within its pod, when the node selects another config.
    """
    if not is_serving(plugin):
        return False
    _loaded_device_plugin_config(world, plugin, node)
    started = max(
        world.ready_since(plugin), world.simulated_program_state(plugin).get("restarted", 0)
    )
    if is_early := time.time() < started + _REGISTERING_SECONDS:
        world.schedule_step_at(started + _REGISTERING_SECONDS)
    return not is_early


def lacks_registered_device_plugin(world: SimulatedCluster, node: Obj) -> bool:
    """Return whether the kubelet lacks a device plugin, whatever the node still advertises."""
    is_deployed = world.get("DaemonSet", PLUGIN, "gpu-operator") is not None
    if not is_deployed or labels(node).get("nvidia.com/gpu.deploy.device-plugin") != "true":
        return False  # The node's GPUs come from a plugin that is not simulated.
    here = (pod for pod in world.all("Pod") if pod["spec"].get("nodeName") == name_of(node))
    plugins = (pod for pod in here if labels(pod).get("app") == PLUGIN)
    return not any(is_device_plugin_registered(world, plugin, node) for plugin in plugins)


def container_env_value(container: Obj, name: str) -> str:
    """Return the value of a container's environment variable, or "" if it has none."""
    return next((e.get("value", "") for e in container.get("env") or [] if e["name"] == name), "")


def is_mig_capable(node: Obj) -> bool:
    return bool(re.search(r"\b(A100|A30|H100|H200|B200)\b", annotations(node)[PRODUCT]))


def mig_config_name(policy: Obj | None) -> str:
    return str(dig(policy, "spec", "migManager", "config", "name", default=""))


def gpu_resources_and_labels(
    world: SimulatedCluster, policy: Obj, plugin_pod: Obj, node: Obj, driver_pod: Obj | None
) -> GpuResourcesAndLabels:
    """Return the GPU resources and labels that the node should advertise.

    `driver_pod` is the node's driver pod, if the node has one.
    """
    count, product = int(annotations(node)[SIMULATED_GPUS]), annotations(node)[PRODUCT]
    strategy = container_env_value(plugin_pod["spec"]["containers"][0], "MIG_STRATEGY") or "single"
    found = {"mig.capable": str(is_mig_capable(node)).lower(), "mig.strategy": strategy}
    slices, whole = Counter[str](), count
    if is_mig_capable(node) and dig(policy, "spec", "migManager", "enabled", default=True):
        layout = _mig_layout(world, policy, plugin_pod, node)
        found["mig.config.state"] = "failed" if layout is None else "success"
        for gpu in layout or []:
            slices.update(gpu)
        whole -= sum(map(bool, layout or []))
    resources = {GPU: count}
    if slices and strategy == "mixed":
        resources = {GPU: whole, **{f"nvidia.com/mig-{name}": n for name, n in slices.items()}}
        found.update({f"mig-{name}.count": str(n) for name, n in slices.items()})
    elif slices and strategy == "single":
        uniform = len(slices) == 1 and not whole
        count = resources[GPU] = slices.total() if uniform else 0
        product += f"-MIG-{next(iter(slices)) if uniform else 'INVALID'}"
    found.update({"gpu.replicas": "1", "gpu.sharing-strategy": "none"})
    sharing = dig(
        _loaded_device_plugin_config(world, plugin_pod, node), "sharing", "timeSlicing", default={}
    )
    for shared in sharing.get("resources") or []:
        name, replicas = shared["name"], int(shared["replicas"])
        if name in resources:
            suffix = ".shared" if sharing.get("renameByDefault") else ""
            resources[name + suffix] = resources.pop(name) * replicas
            if name == GPU:
                found |= {"gpu.replicas": str(replicas), "gpu.sharing-strategy": "time-slicing"}
                product += "" if suffix else "-SHARED"
    driver = (
        driver_pod["spec"]["containers"][0]["image"].rpartition(":")[2]
        if driver_pod
        else HOST_DRIVER
    )
    if re.fullmatch(r"[\d.]*\d", driver):
        found["cuda.driver-version.full"] = driver
        found["cuda.driver-version.major"] = found["cuda.driver.major"] = driver.split(".")[0]
    found |= {"gpu.count": str(count), "gpu.product": product}
    found["gpu.memory"] = str(_gpu_memory_gigabytes(node) * 1024)
    return GpuResourcesAndLabels(
        resources, {f"nvidia.com/{key}": value for key, value in found.items()}
    )


def _gpu_memory_gigabytes(node: Obj) -> int:
    size = re.search(r"(\d+)GB", annotations(node)[PRODUCT])
    return int(size[1]) if size else 24


def _yaml_from_config_map(world: SimulatedCluster, pod: Obj, config_map: str, key: str) -> Obj:
    found = world.get("ConfigMap", config_map, namespace_of(pod))
    return _parse_yaml_or_empty(dig(found, "data", key, default=""))


@lru_cache(maxsize=32)
def _parse_yaml_or_empty(text: str) -> Obj:
    try:
        return dict(yaml.safe_load(text) or {})
    except (yaml.YAMLError, TypeError, ValueError):
        return {}


def _loaded_device_plugin_config(world: SimulatedCluster, plugin: Obj, node: Obj) -> Obj:
    """Return the config that the device plugin has loaded.

    The plugin reads the config at its start and when the node selects another key, but not when the
    ConfigMap is edited.
    """
    spec = plugin["spec"]
    volume = next((v for v in spec.get("volumes") or [] if v["name"] == "config"), None)
    default = container_env_value(spec["containers"][0], "DEFAULT_CONFIG")
    key = labels(node).get("nvidia.com/device-plugin.config") or default
    memory = world.simulated_program_state(plugin)
    if memory.get("key") != key:
        if "key" in memory:
            memory["restarted"] = time.time()
        name = dig(volume, "configMap", "name", default="")
        keys = dig(world.get("ConfigMap", name, namespace_of(plugin)), "data", default={})
        only = next(iter(keys)) if len(keys) == 1 else ""
        memory.update(key=key, config=_yaml_from_config_map(world, plugin, name, key or only))
    return dict(memory["config"])


def _mig_layout(
    world: SimulatedCluster, policy: Obj, plugin: Obj, node: Obj
) -> list[dict[str, int]] | None:
    """Return each GPU's MIG profiles, or None if the node's label names no known layout."""
    name = labels(node).get("nvidia.com/mig.config", "all-disabled")
    count, size = int(annotations(node)[SIMULATED_GPUS]), _gpu_memory_gigabytes(node)
    custom = mig_config_name(policy)
    if custom and custom != "default-mig-parted-config":
        entries = dig(
            _yaml_from_config_map(world, plugin, custom, "config.yaml"), "mig-configs", name
        )
        if entries is None:
            return None
        layout: list[dict[str, int]] = [{} for _ in range(count)]
        for entry in entries:
            for index in range(count):
                if entry["devices"] == "all" or index in entry["devices"]:
                    layout[index] = (entry.get("mig-enabled") and entry.get("mig-devices")) or {}
        return layout
    if name == "all-disabled":
        return []
    if name == "all-balanced":
        return [{f"1g.{size // 8}gb": 2, f"2g.{size // 4}gb": 1, f"3g.{size // 2}gb": 1}] * count
    profile = re.fullmatch(r"all-(([12347])g\.([1-9]\d*)gb)", name)
    fit = min(_FIT[profile[2]], size // int(profile[3])) if profile else 0
    return [{profile[1]: fit}] * count if profile and fit else None
