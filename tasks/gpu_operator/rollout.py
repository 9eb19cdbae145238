"""Roll a change of the GPU software out to the idle nodes, and hold it back on the busy ones.

A node is cordoned, restarts what has changed, passes the GPU check and is uncordoned. A driver goes
to one node at a time. Any other change goes to one node first, and then to all idle nodes together.
All state is on the nodes and in the ClusterPolicy, so any run can resume a killed run.
"""

from weakref import WeakKeyDictionary

from mlrack.component import Step
from mlrack.errors import MlrackError
from mlrack.kube.changes import Change
from mlrack.kube.gates import ObjectsDeletedGate
from mlrack.kube.nodes import DRAINED, DRAINING, drain_state
from mlrack.kube.objects import Obj, Ref, annotations, dig
from mlrack.kube.parallel import parallel_map
from mlrack.operations.drain import PodsEvictedGate
from mlrack.site import Site
from mlrack.stack import guard, upgrade
from mlrack.tasks.common.gpus import gpu_resources

from . import cordon
from .check import GpuCheckStep
from .drivers import driver_labels
from .gates import NodesOfferGpusGate
from .keys import DEPLOY_DRIVER, MIG_CONFIG, ROLLOUT_CORDON
from .labels import label_patches_for_rollout
from .nodes import GpuNode, names_of, why_node_is_skipped, why_operator_pods_cannot_start
from .operands import FEATURE_DISCOVERY, PLUGIN, VALIDATOR, operand_name
from .outdated import OutdatedGpuSoftware
from .setup import GpuSetup, are_driver_upgrades_paused, live_cluster_policy
from .stamp import patch_live_cluster_policy
from .work import (
    LAYOUT,
    gpu_pods_about_to_bind,
    gpu_pods_blocking_update,
    gpu_pods_on,
    is_gpu_layout_changing,
    operand_pods_on,
    terminating_gpu_pods,
)

#: The ClusterPolicy's generation at the time when `show_operand_restarts_in_plan` was called.
_forecast: WeakKeyDictionary[Site, int] = WeakKeyDictionary()


def show_operand_restarts_in_plan(site: Site) -> None:
    """Make the plan list the GPU Operator's pod restarts before the ClusterPolicy has changed.

    This is a forecast: only the DaemonSets that the operator then writes show what must restart.
    """
    _forecast[site] = dig(live_cluster_policy(site), "metadata", "generation")


def driver_change_held_for_jobs(node: GpuNode, jobs: list[Obj]) -> Change:
    return guard.change_held_for_jobs(f"the GPU driver of {node.name}", "its change", jobs)


class NodeRolloutStep(Step):
    name = "GPU Operator: update the nodes"
    component = "gpu_operator"

    def __init__(self, site: Site) -> None:
        self._site = site
        #: The changes held back on nodes that got a job after the plan had counted them as idle.
        self.became_busy: list[Change] = []
        self._named_as_held: set[str] = set()

    def plan(self) -> list[Change]:
        site, setup = self._site, GpuSetup(self._site)
        if self.component in (site.get_persistent_note(upgrade.NOTE) or ()):
            return []  # In an upgrade through several versions, only the last is rolled out.
        outdated, changes, self._named_as_held = OutdatedGpuSoftware(site, setup), [], set()
        expected = _forecast.get(site, 0) == dig(
            live_cluster_policy(site), "metadata", "generation"
        )
        for node in self._updatable_nodes(
            setup, setup.nodes if expected else outdated.outdated_nodes()
        ):
            if jobs := gpu_pods_blocking_update(site, node):
                self._named_as_held.add(node.name)
                changes.append(self._change_held_for_jobs(outdated, node, jobs))
                if ROLLOUT_CORDON in annotations(node.obj):
                    changes.append(Change("change", f"Node/{node.name}", note="uncordon it"))
            elif _has_driver_change_pending(outdated, node):
                note = f"{setup.driver_version_for(node)}, one node at a time"
                changes.append(Change("restart", f"the GPU driver of {node.name}", note=note))
            else:
                subject = f"the GPU Operator's pods on {node.name}"
                changes.append(Change("restart", subject, note="it takes no new job meanwhile"))
        if self._may_resume_driver_upgrades(setup):
            note = "let it upgrade drivers again"
            changes.append(Change("change", str(Ref.of(live_cluster_policy(site))), note=note))
        return changes

    def execute(self) -> None:
        site = self._site
        try:
            self._update_idle_nodes()
        finally:
            site.live.follow_node("")
        if self._may_resume_driver_upgrades(GpuSetup(site)):
            patch_live_cluster_policy(site, {"driver": {"upgradePolicy": {"autoUpgrade": True}}})

    def _update_idle_nodes(self) -> None:
        site, tried, proven = self._site, set[str](), False
        while True:
            site.cluster.expire_cached_reads()
            setup = GpuSetup(site)
            outdated = OutdatedGpuSoftware(site, setup)
            left = [
                n
                for n in self._updatable_nodes(setup, outdated.outdated_nodes())
                if n.name not in tried
            ]
            busy = {node.name for node in left if gpu_pods_blocking_update(site, node)}
            idle = [node for node in left if node.name not in busy]
            nodes, for_driver = _next_node_batch(outdated, idle, has_batch_passed=proven)
            if site.live.follow_node(nodes[0].name if for_driver else ""):
                continue  # The choice may rest on an old state of that node.
            unnamed = busy - self._named_as_held
            late = (node for node in left if node.name in unnamed)
            self.became_busy += [
                self._change_held_for_jobs(outdated, node, gpu_pods_blocking_update(site, node))
                for node in late
            ]
            tried.update(busy, (node.name for node in nodes))
            # Nothing restarts under a job, so a busy node is uncordoned without a GPU check.
            cordon.uncordon_nodes(site, sorted(busy))
            if not nodes:
                break
            proven |= self._cordon_and_update_nodes(nodes, for_driver=for_driver) and not for_driver

    def _updatable_nodes(self, setup: GpuSetup, nodes: list[GpuNode]) -> list[GpuNode]:
        found, outdated = [], OutdatedGpuSoftware(self._site, setup)
        for node in nodes:
            if ROLLOUT_CORDON in annotations(node.obj) and drain_state(node.obj) not in (
                DRAINING,
                DRAINED,
            ):
                # Even a node that is down is included, since the change may be the cause.
                found.append(node)
            elif not (
                reason := why_node_is_skipped(node)
                or why_operator_pods_cannot_start(node, setup.live_policy_spec)
            ):
                found.append(node)
            elif node.name in label_patches_for_rollout(self._site) and gpu_pods_blocking_update(
                self._site, node
            ):
                found.append(node)  # The node is only reported as held.
            else:
                what = "driver" if outdated.needs_new_driver(node) else "GPU Operator pods"
                self._site.warn(f"{node.name} keeps its old {what} for now, since {reason}.")
        return found

    def _change_held_for_jobs(
        self, outdated: OutdatedGpuSoftware, node: GpuNode, jobs: list[Obj]
    ) -> Change:
        if outdated.needs_new_driver(node):
            return driver_change_held_for_jobs(node, jobs)
        layout = is_gpu_layout_changing(self._site, node)
        what = "its new GPU layout" if layout else "the restart of the GPU Operator's pods"
        return guard.change_held_for_jobs(f"Node/{node.name}", what, jobs)

    def _may_resume_driver_upgrades(self, setup: GpuSetup) -> bool:
        if (
            not are_driver_upgrades_paused(setup.live_policy_spec)
            or not setup.mlrack_rolls_out_drivers
            or setup.uses_nvidia_driver_objects
        ):
            return False
        outdated = OutdatedGpuSoftware(self._site, setup)
        return not any(
            _has_driver_change_pending(outdated, node) for node in outdated.outdated_nodes()
        )

    def _cordon_and_update_nodes(self, nodes: list[GpuNode], *, for_driver: bool) -> bool:
        """Cordon the nodes, update and test their GPU software, and uncordon them.

        Return whether any node was updated.
        """
        site, names = self._site, {node.name for node in nodes}
        cordon.cordon_nodes(site, nodes, for_driver=for_driver)
        setup = GpuSetup(site)
        outdated, nodes = OutdatedGpuSoftware(site, setup), []
        for node in (node for node in setup.nodes if node.name in names):
            if jobs := gpu_pods_blocking_update(site, node) or gpu_pods_about_to_bind(site, node):
                self.became_busy.append(self._change_held_for_jobs(outdated, node, jobs))
            else:
                nodes.append(node)
        cordon.uncordon_nodes(site, sorted(names - {node.name for node in nodes}))
        if not nodes:
            return False
        driver = setup.driver_version_for(nodes[0]) if for_driver else ""
        site.progress(f"{names_of(nodes)} takes {f'driver {driver}' if driver else 'the change'}")
        self._relabel_and_restart_operands(setup, nodes, for_driver=for_driver)
        self._check_and_uncordon_nodes(nodes, driver)
        return True

    def _relabel_and_restart_operands(
        self, setup: GpuSetup, nodes: list[GpuNode], *, for_driver: bool
    ) -> None:
        site, client, outdated = (
            self._site,
            self._site.cluster,
            OutdatedGpuSoftware(self._site, setup),
        )
        deferred, leaving, patches, pods = label_patches_for_rollout(site), [], [], []
        for node in nodes:
            patch = deferred.get(node.name, {})
            relabelled = dig(patch, "metadata", "labels", default={}).keys()
            # A job still runs here only with `disrupt_jobs`. It survives a new device plugin.
            resets_gpus = for_driver or not relabelled.isdisjoint({MIG_CONFIG, DEPLOY_DRIVER})
            ending = gpu_pods_on(site, [node]) if resets_gpus else []
            if ending := ending + terminating_gpu_pods(site, node):
                leaving.append(PodsEvictedGate(node.name, ending))
            patches += [(node.obj, patch)] if patch else []
            if setup.uses_nvidia_driver_objects and (for_driver or DEPLOY_DRIVER in relabelled):
                version = setup.driver_version_for(node) if setup.installs_driver_on(node) else None
                patches.append((node.obj, {"metadata": {"labels": driver_labels(version)}}))
            own = outdated.outdated_pods(node)
            only_layout = not own and not relabelled.isdisjoint(LAYOUT)
            always = (PLUGIN, FEATURE_DISCOVERY, *(() if only_layout else (VALIDATOR,)))
            pods += [
                pod
                for pod in operand_pods_on(site, node)
                if pod in own or operand_name(pod) in always
            ]
        site.waiter.wait(leaving)
        for obj, patch in patches:
            client.patch(obj, patch)
        parallel_map(client.delete, pods)
        plugins = [pod for pod in pods if operand_name(pod) == PLUGIN]
        site.waiter.wait([ObjectsDeletedGate(plugins)])
        restarted = {pod["spec"].get("nodeName") for pod in plugins}
        parallel_map(
            self._zero_allocatable_gpus, [node for node in nodes if node.name in restarted]
        )

    def _zero_allocatable_gpus(self, node: GpuNode) -> None:
        """Set the node's allocatable GPUs to 0 until the kubelet reports the new device plugin's.

        The kubelet reports only every 10 s. Until then the node would advertise the old plugin's
        GPUs, and a pod that was sent there would fail with UnexpectedAdmissionError.
        """
        none = dict.fromkeys(gpu_resources(node.obj, "capacity"), "0")
        self._site.cluster.patch(node.obj, {"status": {"allocatable": none}}, subresource="status")

    def _check_and_uncordon_nodes(self, nodes: list[GpuNode], driver: str) -> None:
        site, errors = self._site, []
        gate, check = NodesOfferGpusGate(site, *(node.name for node in nodes)), GpuCheckStep(site)
        try:
            site.waiter.wait([gate])
        except MlrackError as error:
            errors.append(error)
        in_use = [
            node.name for node in nodes if node.name in gate.serving and gpu_pods_on(site, [node])
        ]
        checked = sorted(gate.serving.difference(in_use))
        try:
            check.require_nodes_to_pass(*checked)
        except MlrackError as error:
            errors.append(error)
        working = {*in_use, *filter(check.has_passed, checked)}
        cordon.uncordon_nodes(site, sorted(working))
        if errors:
            raise _rollout_failed_error(
                [n for n in nodes if n.name not in working] or nodes, driver, errors[0]
            )


class ReportBusyNodesStep(Step):
    """A step that only reports the nodes that got a job during the rollout of the GPU software."""

    name = "GPU Operator: report the nodes that became busy"
    component = "gpu_operator"

    def __init__(self, rollout: NodeRolloutStep) -> None:
        self._rollout = rollout

    def plan(self) -> list[Change]:
        return self._rollout.became_busy

    def execute(self) -> None:
        raise AssertionError("a held change is never due")


def _has_driver_change_pending(outdated: OutdatedGpuSoftware, node: GpuNode) -> bool:
    return cordon.is_cordoned_for_driver_change(node.obj) or outdated.needs_new_driver(node)


def _next_node_batch(
    outdated: OutdatedGpuSoftware, idle_nodes: list[GpuNode], *, has_batch_passed: bool
) -> tuple[list[GpuNode], bool]:
    """Return the next nodes to update GPU software on, and whether the update is of the driver."""
    # A node that is still cordoned has not passed the GPU check, so the others wait for it.
    begun = [node for node in idle_nodes if ROLLOUT_CORDON in annotations(node.obj)]
    if not (nodes := begun or idle_nodes):
        return [], False
    if _has_driver_change_pending(outdated, nodes[0]):
        return nodes[:1], True
    alike = [node for node in nodes if not _has_driver_change_pending(outdated, node)]
    return (alike if begun or has_batch_passed else alike[:1]), False


def _rollout_failed_error(nodes: list[GpuNode], driver: str, error: MlrackError) -> MlrackError:
    what = f"Driver {driver}" if driver else "The change of the GPU Operator's pods"
    closed = "That node stays" if len(nodes) == 1 else "Those nodes stay"
    return MlrackError(
        f"{what} failed on {names_of(nodes)}, so the rollout has stopped. {closed} cordoned, and "
        f"no further one is changed. {error.cause}",
        f"Put the earlier {'gpu_driver_version' if driver else 'settings'} back and deploy. Or "
        "repair the node and run again, or go on without it: "
        f"`mlrack node drain {nodes[0].name}`.",
    )
