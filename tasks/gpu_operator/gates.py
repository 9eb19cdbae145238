"""Wait until the nodes really offer their GPUs.

The GPU Operator's own status is not enough: it reports ready on a cluster without a single GPU.
"""

from collections.abc import Callable, Iterator

from mlrack.errors import short_list
from mlrack.kube.client import Client
from mlrack.kube.nodes import taints
from mlrack.kube.objects import (
    Obj,
    annotations,
    condition,
    dig,
    is_condition_true,
    is_deleted,
    labels,
    name_of,
    owner_refs,
)
from mlrack.kube.pods import why_pod_is_not_ready
from mlrack.kube.wait import Fault, Gate, PendingReason
from mlrack.settings.queues import GPU
from mlrack.site import Site
from mlrack.tasks.common.gpus import MIG_PREFIX, VENDOR_LABELS, gpu_resources, is_labelled_by_nfd

from .drivers import DRIVER_API
from .faults import OperatorFaultFinder, reconcile_error
from .keys import MIG_CONFIG, MIG_OFF, MIG_STATE, PLUGIN_CONFIG, STAMP_ANNOTATION
from .nodes import NAMESPACE, GpuNode, all_nodes, gpu_nodes, reasons_not_to_wait
from .operands import CUDA_TEST, DRIVER, VALIDATOR, operand_name, operands_blocking_startup
from .outdated import OutdatedGpuSoftware
from .setup import POLICY_API, GpuSetup, live_cluster_policy
from .sharing import CONFIG_PREFIX, mig_resource, time_slicing_replicas
from .stamp import STAMP, policy_revision_label
from .upgrades import driver_upgrade_state, stopped_driver_upgrade
from .work import gpu_pods_on, operand_pods_on
from .workarounds import needed_workarounds

NO_GPU = "No node of this cluster has an NVIDIA GPU."
NO_GPU_REMEDY = "Add a GPU node, or set gpu_operator_enabled = False."
_FULL = "its validator does not pass while jobs use its GPUs, which may leave it no memory"
_NOT_READY = "node.kubernetes.io/not-ready"
_DEPLOY_PLUGIN = "nvidia.com/gpu.deploy.device-plugin"


class GpusReadyGate(Gate):
    """A wait condition that the GPU Operator has applied its ClusterPolicy and nodes offer GPUs.

    Each node must offer the resources that the settings imply.
    """

    def __init__(
        self, site: Site, policy_name: str, roll_out: Callable[[], None] | None = None
    ) -> None:
        """Set up the wait for GPUs. `roll_out` updates the nodes if the ClusterPolicy changes."""
        self.subject = f"ClusterPolicy/{policy_name}"
        self._site = site
        self._policy_name = policy_name
        self._recovering: set[str] = set()
        self._adjusted = False
        self._roll_out = roll_out

    def check(self, client: Client) -> PendingReason | None:
        policy = client.get(POLICY_API, "ClusterPolicy", self._policy_name)
        if policy is None:
            return PendingReason("it does not exist yet")
        if dig(policy, "status", "state") == "ignored":
            return PendingReason(
                "the operator follows another ClusterPolicy; delete that one", True
            )
        objects = self._site.nodes
        nodes = gpu_nodes(self._site, objects)
        faults = OperatorFaultFinder(self._site, policy, self._recovering)
        if not nodes:
            if reconcile_error(policy):
                return _combine_pending_reasons({}, faults.find([]))
            return _pending_for_no_gpu_nodes(all_nodes(self._site, objects))
        if not self._adjusted and not all(node.facts for node in nodes):
            # Without the hosts' facts, only the operator's own labels tell which GPUs there are.
            for variable in needed_workarounds(GpuSetup(self._site, objects)):
                if variable.value_in_policy_spec(policy["spec"]) is None:
                    self._adjusted = True
                    return PendingReason(
                        f"its GPUs need {variable.name}={variable.value}", outdated=True
                    )
        if self._adjusted and self._roll_out:
            reason = "its pods do not have the adjusted policy yet"
            return PendingReason(
                reason, faults=[Fault("adjusted", reason, retry=self._roll_out_once)]
            )
        excused = reasons_not_to_wait(nodes, policy["spec"])
        has_gpus = any(gpu_resources(node.obj, "capacity") or node.awaits_reboot for node in nodes)
        if len(excused) == len(nodes) and not has_gpus:
            reasons = "; ".join(f"{name}: {excuse}" for name, excuse in list(excused.items())[:3])
            return PendingReason(
                f"no node can offer a GPU: {reasons}", all(node.is_up for node in nodes)
            )
        outdated = OutdatedGpuSoftware(self._site, GpuSetup(self._site))
        # An outdated node is not awaited here. The rollout waits for it after updating it.
        behind = {node.name for node in outdated.outdated_nodes()}
        if _why_policy_is_not_ready(policy, allow_unready_operands=False):
            excused |= {
                node.name: _FULL for node in nodes if self._is_validator_blocked_by_jobs(node)
            }
        awaited = [node for node in nodes if node.name not in excused and node.name not in behind]
        short = {
            n.name: found for n in awaited if (found := _why_gpus_are_not_ready(n, policy["spec"]))
        }
        done = f" ({len(awaited) - len(short)} of {len(awaited)} nodes done)" if short else ""
        self.subject = f"ClusterPolicy/{self._policy_name}{done}"
        lenient = bool(excused or behind or outdated.daemon_sets_with_old_pods)
        unready = _why_policy_is_not_ready(policy, allow_unready_operands=lenient)
        if short or unready:
            return _combine_pending_reasons(short, faults.find(awaited), "" if short else unready)
        for daemon_set in self._site.live.list("apps/v1", "DaemonSet", NAMESPACE):
            if _is_daemon_set_outdated(daemon_set, policy) or (
                _is_rollout_in_progress(daemon_set) and not lenient
            ):
                updating = f"DaemonSet {name_of(daemon_set)} is being updated"
                return _combine_pending_reasons({}, faults.find(awaited), updating)
        for name, excuse in excused.items():
            self._site.warn(f"Not waiting for the GPUs of {name}: {excuse}.")
        return None

    def _roll_out_once(self) -> None:
        roll_out, self._roll_out = self._roll_out, None
        if roll_out:
            roll_out()

    def _is_validator_blocked_by_jobs(self, node: GpuNode) -> bool:
        """Return whether only NVIDIA's validator fails, on a node where jobs use GPU memory."""
        stuck = set(map(operand_name, operands_blocking_startup(operand_pods_on(self._site, node))))
        only_the_test = stuck and stuck <= {VALIDATOR, CUDA_TEST} and gpu_resources(node.obj)
        return bool(only_the_test and gpu_pods_on(self._site, [node]))


class DaemonSetsUpdatedGate(Gate):
    """A wait condition that the GPU Operator's DaemonSets reflect the current ClusterPolicy.

    Only then do their pods show which nodes are outdated.
    """

    subject = "the operator's DaemonSets"

    def __init__(self, site: Site) -> None:
        self._site = site

    def check(self, client: Client) -> PendingReason | None:
        live, policy = self._site.live, live_cluster_policy(self._site)
        if not policy or not gpu_nodes(self._site):
            return None  # The next wait says what is wrong.
        uses_nvidia_driver_objects = dig(policy, "spec", "driver", "useNvidiaDriverCRD")
        stamps = {
            driver["metadata"]["uid"]: dig(driver, "spec", "annotations", STAMP_ANNOTATION)
            for driver in (
                live.list(DRIVER_API, "NVIDIADriver") if uses_nvidia_driver_objects else ()
            )
        }
        for daemon_set in live.list("apps/v1", "DaemonSet", NAMESPACE):
            own = [
                stamps[owner["uid"]] for owner in owner_refs(daemon_set) if owner["uid"] in stamps
            ]
            stamp = annotations(daemon_set["spec"]["template"]).get(STAMP_ANNOTATION)
            if _is_daemon_set_outdated(daemon_set, policy) or own not in ([], [stamp]):
                faults = OperatorFaultFinder(self._site, policy, set()).find([])
                return _combine_pending_reasons(
                    {}, faults, f"{name_of(daemon_set)} is not updated yet"
                )
        return None


class NodesOfferGpusGate(Gate):
    """A wait condition that each named node runs its GPU Operator pods and offers its GPUs."""

    def __init__(self, site: Site, *names: str) -> None:
        self.subject, self._site, self._names = f"Node/{short_list(names)}", site, names
        #: The names of the nodes that passed at the last check.
        self.serving: set[str] = set()

    def check(self, client: Client) -> PendingReason | None:
        setup, policy = GpuSetup(self._site), live_cluster_policy(self._site)
        nodes = {node.name: node for node in setup.nodes}
        gone = PendingReason("is gone, or has no GPU any more", hopeless=True)
        found = {
            n: self._why_node_is_not_ready(setup, nodes[n]) if n in nodes else gone
            for n in self._names
        }
        self.serving = {name for name, lack in found.items() if not lack}
        if not (short := {name: lack for name, lack in found.items() if lack}):
            return None
        waiting = [nodes[name] for name in short if name in nodes]
        return _combine_pending_reasons(
            short, OperatorFaultFinder(self._site, policy, set()).find(waiting)
        )

    def _why_node_is_not_ready(self, setup: GpuSetup, node: GpuNode) -> PendingReason | None:
        pods = operand_pods_on(self._site, node, deleted=True)
        needed = [DRIVER, VALIDATOR] if setup.installs_driver_on(node) else [VALIDATOR]
        for daemon_set in self._site.live.list("apps/v1", "DaemonSet", NAMESPACE):
            template = daemon_set["spec"]["template"]
            if template["spec"].get("nodeSelector", {}).items() <= node.labels.items():
                needed += filter(None, [operand_name(template)])
        if any(map(is_deleted, pods)):
            return PendingReason("still has old pods that are stopping")
        if missing := [app for app in needed if app not in map(operand_name, pods)]:
            return PendingReason(f"has no {missing[0]} pod yet")
        if troubles := list(
            filter(None, map(why_pod_is_not_ready, operands_blocking_startup(pods)))
        ):
            return PendingReason(f"waits, since {troubles[0].reason}")
        return _why_gpus_are_not_ready(node, setup.live_policy_spec)


def _pending_for_no_gpu_nodes(nodes: list[GpuNode]) -> PendingReason:
    if unseen := [node.name for node in nodes if node.is_up and not is_labelled_by_nfd(node)]:
        return PendingReason(
            f"no GPU found yet; Node Feature Discovery has not labelled {short_list(unseen)}"
        )
    return PendingReason(f"{NO_GPU} {NO_GPU_REMEDY}", hopeless=True)


def _combine_pending_reasons(
    reason_by_node: dict[str, PendingReason], faults: list[Fault], general_reason: str = ""
) -> PendingReason:
    worst_first = sorted(reason_by_node.items(), key=lambda item: not item[1].hopeless)
    parts = [f"{name} {pending.reason}" for name, pending in worst_first[:3]]
    if len(reason_by_node) > 3:
        parts.append(f"and {len(reason_by_node) - 3} more nodes")
    hopeless = any(pending.hopeless for pending in reason_by_node.values())
    causes = [fault.reason for fault in faults[:1] if fault.reason not in parts]
    return PendingReason(
        "; ".join(filter(None, (*causes, general_reason, *parts))), hopeless, faults=faults
    )


def _why_policy_is_not_ready(policy: Obj, *, allow_unready_operands: bool) -> str:
    ready, error = condition(policy, "Ready"), condition(policy, "Error")
    if ready.get("status") == "True":
        reason = ready.get("reason")
        return "" if reason == "Reconciled" else f"the operator says {reason}"
    # The operator counts the pods of a node that is down, and would never be ready.
    if allow_unready_operands and error.get("reason") == "OperandNotReady":
        return ""
    if reconcile_error(policy):
        return "the operator cannot act on it"  # The fault quotes the operator's message.
    return str(error.get("message") or "the operator has not reconciled it yet")


def _why_gpus_are_not_ready(node: GpuNode, spec: Obj) -> PendingReason | None:
    if not is_condition_true(node.obj, "Ready") or any(
        t["key"] == _NOT_READY for t in taints(node.obj)
    ):
        return PendingReason("is not Ready, as while its container runtime restarts")
    layout, state = node.labels.get(MIG_CONFIG, MIG_OFF), node.labels.get(MIG_STATE)
    if state == "failed" and layout != MIG_OFF:
        return PendingReason(
            f"could not apply the MIG layout {layout}: see the log of its nvidia-mig-manager pod, "
            "and check that the layout suits the GPU and that no job is using it",
            hopeless=MIG_CONFIG in node.list_from_mlrack_annotation("labels"),
        )
    if state != "success" and (state or layout != MIG_OFF):
        return PendingReason(f"is applying the MIG layout {layout} ({state or 'not begun'})")
    if stopped := stopped_driver_upgrade(node.obj, spec):
        return PendingReason(stopped.state)
    if step := driver_upgrade_state(node.obj, spec):
        return PendingReason(f"is changing its driver ({step})")
    capacity, allocatable = gpu_resources(node.obj, "capacity"), gpu_resources(node.obj)
    if not allocatable:
        if is_labelled_by_nfd(node) and not any(key in node.labels for key in VENDOR_LABELS):
            return PendingReason(
                f"lacks the label {VENDOR_LABELS[0]}, by which the operator finds GPUs"
            )
        return PendingReason(f"has no allocatable {GPU} yet")
    # The kubelet keeps a withdrawn resource in the capacity for five minutes.
    if stale := capacity.keys() - allocatable.keys():
        return PendingReason(f"still lists {', '.join(sorted(stale))}, which it no longer offers")
    return next(map(PendingReason, _gpu_capacity_mismatches(node, spec, capacity, layout)), None)


def _gpu_capacity_mismatches(
    node: GpuNode, spec: Obj, capacity: dict[str, int], layout: str
) -> Iterator[str]:
    config = dig(spec, "devicePlugin", "config", "name")
    if config and not config.startswith(CONFIG_PREFIX):
        return  # The user's own config may offer any number of GPUs under any name.
    if dig(spec, "devicePlugin", "enabled") is False or node.labels.get(_DEPLOY_PLUGIN) == "false":
        return  # The user's own device plugin may offer anything too.
    by_profile = any(name.startswith(MIG_PREFIX) for name in capacity)
    mixed = dig(spec, "mig", "strategy") == "mixed"
    if MIG_CONFIG in node.labels and by_profile and not (mixed and layout != MIG_OFF):
        yield "still offers MIG devices by profile"
    if mixed and (wanted := mig_resource(layout)) and wanted not in capacity:
        yield f"offers no {wanted} yet"
    replicas = time_slicing_replicas(node.labels.get(PLUGIN_CONFIG, "")) if config else 1
    for name, offered in capacity.items():
        counts = {int(text)} if (text := node.labels.get(f"{name}.count", "")).isdigit() else set()
        if layout == MIG_OFF and node.facts and node.facts.gpus:
            counts.add(len(node.facts.gpus))
        elif layout == MIG_OFF and "nvidia.com/gpu.replicas" in node.labels and counts:
            # On a node with different GPU models, the label counts one model only.
            settled = node.labels["nvidia.com/gpu.replicas"] == str(replicas)
            if settled and offered % replicas == 0 and offered >= min(counts) * replicas:
                counts.add(offered // replicas)
        if offered % replicas or (counts and offered // replicas not in counts):
            expected = min(counts) * replicas if counts else f"a multiple of {replicas}"
            yield f"offers {offered} {name}, and should offer {expected}"


def _is_daemon_set_outdated(daemon_set: Obj, policy: Obj) -> bool:
    """Return whether a GPU Operator DaemonSet lags behind its own spec or the ClusterPolicy.

    The policy's status has no generation, so its Ready condition may be for an earlier spec.
    """
    kinds = {owner["kind"] for owner in owner_refs(daemon_set)} & {"ClusterPolicy", "NVIDIADriver"}
    seen = dig(daemon_set, "status", "observedGeneration", default=0)
    if kinds and seen < daemon_set["metadata"]["generation"]:
        return True
    stamp = policy_revision_label(policy)
    return "ClusterPolicy" in kinds and stamp not in (None, labels(daemon_set).get(STAMP))


def _is_rollout_in_progress(daemon_set: Obj) -> bool:
    if not any(
        owner["kind"] in ("ClusterPolicy", "NVIDIADriver") for owner in owner_refs(daemon_set)
    ):
        return False
    status = daemon_set["status"]
    done = min(status.get("updatedNumberScheduled", 0), status.get("numberAvailable", 0))
    return bool(done < status["desiredNumberScheduled"])
