"""Run several NVIDIA driver versions at once, with one NVIDIADriver object for each version.

Each NVIDIADriver selects the nodes by a version label. So no node can match two of them, and a node
that mlrack's rollout has not reached keeps its driver through a reboot.
"""

from collections.abc import Iterator
from contextlib import suppress

from mlrack.errors import MlrackError, Problem
from mlrack.kube.objects import Obj, dig, json_digest, labels, object_stub
from mlrack.pins import major_minor
from mlrack.site import Site
from mlrack.stack.patches import apply_patches
from mlrack.tasks.common.marks import tolerations_for
from mlrack.tasks.common.node_patches import node_and_label_patch

from .keys import DRIVER_OWNER, DRIVER_VERSION, STAMP_ANNOTATION
from .nodes import NAMESPACE, all_nodes, names_of
from .operands import DRIVER, operand_name
from .setup import OUR_DRIVERS, GpuSetup, live_cluster_policy

DRIVER_API = "nvidia.com/v1alpha1"
#: The fields of the ClusterPolicy's `driver` section that an NVIDIADriver has too.
_SAME = """
    args env hostNetwork image imagePullPolicy imagePullSecrets kernelModuleType livenessProbe
    manager rdma readinessProbe repository resources secretEnv startupProbe usePrecompiled
"""
#: The NVIDIADriver fields that name a ConfigMap, each with its path in the policy's `driver`.
_NAMED = {
    "certConfig": ("certConfig", "name"),
    "kernelModuleConfig": ("kernelModuleConfig", "name"),
    "licensingConfig": ("licensingConfig", "configMapName"),
    "repoConfig": ("repoConfig", "configMapName"),
    "virtualTopologyConfig": ("virtualTopology", "config"),
}
_EVICTION = "ENABLE_GPU_POD_EVICTION"
_VERSION = "app.kubernetes.io/version"


def nvidia_driver_objects(site: Site, setup: GpuSetup) -> list[Obj]:
    """Return an NVIDIADriver for each version that a node has or is to get.

    The list is empty if the ClusterPolicy provides the driver.
    """
    if not setup.uses_nvidia_driver_objects:
        return []
    spec, settings = _common_nvidia_driver_spec(site, setup), site.settings
    pulling = (settings.image_registry, settings.image_pull_policy, settings.image_pull_secrets)
    present = {node.labels.get(DRIVER_VERSION, "") for node in all_nodes(site)}
    objects = []
    for version in sorted({*setup.nodes_by_driver_version, *present} - {""}):
        obj = object_stub(DRIVER_API, "NVIDIADriver", OUR_DRIVERS + version)
        obj["metadata"]["labels"] = {_VERSION: setup.operator_version}
        own = {"version": version, "nodeSelector": {DRIVER_VERSION: version}}
        obj["spec"] = spec | own
        # The status has no generation, so this digest shows when a DaemonSet has caught up.
        stamp = {
            STAMP_ANNOTATION: json_digest([_with_user_patches(site, obj).get("spec"), pulling])[:16]
        }
        obj["spec"]["annotations"] = spec.get("annotations", {}) | stamp
        objects.append(obj)
    return objects


def _with_user_patches(site: Site, obj: Obj) -> Obj:
    with suppress(MlrackError):  # An invalid patch is reported later.
        patches = site.settings.gpu_operator_patches
        return next(iter(apply_patches([obj], patches, "", must_match=False)), obj)
    return obj


def disable_gpu_pod_eviction(driver: Obj) -> None:
    """Turn off GPU pod eviction in a ClusterPolicy's `driver` section or an NVIDIADriver's spec.

    Otherwise, while the GPU Operator's upgrades are off, the driver's pod evicts pods and uncordons
    the node by itself, whoever cordoned it, and before the driver is even built.
    """
    manager = driver.get("manager") or {}
    others = [each for each in manager.get("env") or [] if each["name"] != _EVICTION]
    driver["manager"] = manager | {"env": [*others, {"name": _EVICTION, "value": "false"}]}


def _common_nvidia_driver_spec(site: Site, setup: GpuSetup) -> Obj:
    """Return the spec that all NVIDIADrivers share, taken from the patched ClusterPolicy."""
    policy, driver = setup.patched_policy_spec, setup.patched_driver_section
    spec = {key: driver[key] for key in _SAME.split() if key in driver}
    spec |= {key: {"name": name} for key, path in _NAMED.items() if (name := dig(driver, *path))}
    if dig(driver, "licensingConfig", "secretName"):
        spec["licensingConfig"] = driver["licensingConfig"]
    spec |= {key: policy[key] for key in ("gds", "gdrcopy") if dig(policy, key, "enabled")}
    pods = policy.get("daemonsets") or {}
    spec |= {key: pods[key] for key in ("annotations", "priorityClassName") if pods.get(key)}
    spec["tolerations"] = tolerations_for(site.nodes_with_settings(), pods.get("tolerations") or [])
    if setup.line.policy_per_driver:
        spec["upgradePolicy"] = {"autoUpgrade": False}  # mlrack rolls the drivers out.
    disable_gpu_pod_eviction(spec)
    return {"driverType": "gpu", **spec}


def driver_labels(version: str | None) -> dict[str, str | None]:
    """Return the labels that assign a node to an NVIDIA driver version, or unassign it for None.

    The GPU Operator should set the owner label, but it overlooks a new version label on a node that
    has no owner.
    """
    return {DRIVER_VERSION: version, DRIVER_OWNER: version and OUR_DRIVERS + version}


def initial_driver_label_patches(site: Site) -> Iterator[tuple[Obj, Obj]]:
    """Yield the patches that set the NVIDIA driver labels of nodes without a driver pod.

    The node-by-node rollout changes the labels of a node that has a driver pod.
    """
    if not (setup := GpuSetup(site)).uses_nvidia_driver_objects:
        return
    pods = (pod for pod in site.live.list("v1", "Pod", NAMESPACE) if operand_name(pod) == DRIVER)
    running = {pod["spec"].get("nodeName") for pod in pods}
    for node in (node for node in setup.nodes if node.settings and node.name not in running):
        if not setup.installs_driver_on(node):
            yield node_and_label_patch(node.obj, driver_labels(None))
        elif DRIVER_VERSION not in node.labels:
            yield node_and_label_patch(node.obj, driver_labels(setup.driver_version_for(node)))


def check_mixed_driver_versions(site: Site, setup: GpuSetup) -> Iterator[Problem]:
    """Yield the problems that keep the nodes from running different driver versions."""
    if not setup.uses_nvidia_driver_objects:
        return
    given = "; ".join(
        f"{each} on {names_of(nodes)}" for each, nodes in setup.nodes_by_driver_version.items()
    )
    cause, one = f"The nodes get different drivers ({given})", "Give all nodes one version"
    live = setup.live_policy_spec.get("driver") or {}
    switching = live and live.get("enabled") is not False and not live.get("useNvidiaDriverCRD")
    running = labels(live_cluster_policy(site)).get(_VERSION, setup.operator_version)
    if setup.patched_driver_section.get("useNvidiaDriverCRD") or "sha256:" in "".join(
        setup.nodes_by_driver_version
    ):
        yield Problem(
            "gpu_driver_version",
            f"{cause}, and the site's values or patches choose the driver too.",
            f"{one}. Or remove `nvidiaDriverCRD`, `useNvidiaDriverCRD` and any digest there.",
        )
    elif switching and not setup.line.policy_per_driver:
        yield Problem(
            "gpu_driver_version",
            f"{cause}. GPU Operator {setup.operator_version} would switch to that by ending all "
            "its drivers at once.",
            f'{one}, deploy with stack_release = "2026.08", and then set the different '
            "versions. Or, while no job runs: `mlrack uninstall --data "
            "only=gpu_operator`, then deploy.",
        )
    elif switching and major_minor(running) != major_minor(setup.operator_version):
        yield Problem(
            "gpu_driver_version",
            f"{cause}, and the operator cannot switch to that while it is upgraded from {running}.",
            f"{one} and deploy. Then set the different versions, and deploy again.",
        )
