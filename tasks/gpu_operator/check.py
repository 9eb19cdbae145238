"""Run cuda-vectoradd on each GPU node, once for each version of the driver and GPU Operator."""

from mlrack.component import Step
from mlrack.deploy.blocks import register_cluster_operation
from mlrack.errors import MlrackError, short_list
from mlrack.kube import parallel
from mlrack.kube.changes import Change
from mlrack.kube.client import Client
from mlrack.kube.gates import ObjectsDeletedGate
from mlrack.kube.objects import (
    Obj,
    Ref,
    condition,
    dig,
    is_condition_true,
    is_deleted,
    json_digest,
    labels,
    name_of,
)
from mlrack.kube.pods import UNFINISHED, has_ended, was_really_run, why_pod_is_not_ready
from mlrack.kube.wait import Gate, PendingReason, WaitFailed
from mlrack.run import Run
from mlrack.settings.queues import GPU
from mlrack.site import Site
from mlrack.stack.pruning import SaveRecordNotesStep
from mlrack.tasks.common.gpus import gpu_resources

from . import devices
from .keys import LOADED_DRIVER
from .nodes import NAMESPACE, GpuNode, reasons_not_to_wait
from .outdated import OutdatedGpuSoftware
from .setup import GpuSetup
from .work import pods_using_operator_driver

LABEL = "mlrack/gpu-check"
_NOTE = "gpu_check"
_LOG_LINES = 10
_BUSY = "all are in use"
_REMEDY = (
    "Try `nvidia-smi` on that host, or in its nvidia-driver-daemonset pod, and `mlrack doctor`. "
    "A new run checks again; gpu_check = False turns the check off."
)


def gpu_check_pod(site: Site, node: str, resource: str = GPU) -> Obj:
    settings = site.settings
    (made,) = site.render(
        "workloads/cuda-vectoradd.yaml.j2",
        name=f"cuda-vectoradd-{node.partition('.')[0][:30]}-{json_digest(node)[:6]}",
        namespace=NAMESPACE,
        labels={LABEL: "true"},
        image=settings.gpu_check_image,
        node=node,
        resource=resource,
        tolerations=[{"operator": "Exists", "effect": "NoSchedule"}],
    )
    made["spec"]["priorityClassName"] = "mlrack-gpu-check"  # This class never preempts.
    site.adjust_images([made])
    return made


def check_gpus() -> None:
    """Run cuda-vectoradd on the GPU nodes where it has not passed with this driver."""

    def steps(run: Run) -> list[Step]:
        wanted = run.site.is_enabled("gpu_operator") and run.stack.is_selected("gpu_operator")
        # `run.listed` is empty under `pyinfra inventory mlrack.tasks.gpu_operator.check_gpus`.
        return (
            [GpuCheckStep(run.site), SaveRecordNotesStep(run.site)]
            if wanted or not run.listed
            else []
        )

    register_cluster_operation(GpuCheckStep.name, steps)


class GpuCheckStep(Step):
    name = "Check the GPUs with cuda-vectoradd"
    component = "gpu_operator"

    def __init__(self, site: Site) -> None:
        self._site = site

    def plan(self) -> list[Change]:
        leftovers = self._site.live.list("v1", "Pod", NAMESPACE, labels=LABEL)
        note = "left by an earlier run"
        return [
            *(
                Change("delete", str(Ref.of(old)), note=note)
                for old in _without_terminating_pods(leftovers)
            ),
            *(Change("run", f"cuda-vectoradd on {name}") for name in self._nodes_to_check()),
        ]

    def execute(self) -> None:
        self._delete_check_pods(wait=True)
        self._run_check_pods(self._nodes_to_check())

    def require_nodes_to_pass(self, *names: str) -> None:
        """Check these cordoned nodes now, ignoring earlier results, and raise unless all pass."""
        site = self._site
        if not (site.settings.gpu_check and names):
            return
        known, chosen = site.get_persistent_note(_NOTE) or {}, set(names)
        site.set_persistent_note(_NOTE, {name: known[name] for name in known if name not in chosen})
        self._delete_check_pods(wait=True)
        try:
            self._run_check_pods(
                self._free_gpu_resource_by_node(
                    [node for node in GpuSetup(site).nodes if node.name in chosen]
                )
            )
        finally:
            for name in filter(self.has_passed, names):
                # The node's label for the loaded driver may be a minute out of date.
                site.get_persistent_note(_NOTE)[name]["loaded"] = ""
            site.save_record(site.record)
        if unchecked := [name for name in names if not self.has_passed(name)]:
            raise MlrackError(f"The GPU check could not run on {short_list(unchecked)}.", _REMEDY)

    def has_passed(self, name: str) -> bool:
        return not self._site.settings.gpu_check or name in (
            self._site.get_persistent_note(_NOTE) or {}
        )

    def _run_check_pods(self, resource_by_node: dict[str, str]) -> None:
        site, client = self._site, self._site.cluster
        for name in [name for name, resource in resource_by_node.items() if not resource]:
            self._warn_node_not_checked(name, "it offers none")
        pods = {
            name: gpu_check_pod(site, name, resource)
            for name, resource in resource_by_node.items()
            if resource
        }
        if not pods:
            return
        ended = _CheckPodsEndedGate(site, set(pods))
        try:
            parallel.parallel_map(client.create, list(pods.values()))
            try:
                site.waiter.wait([ended])
            except WaitFailed:
                site.progress("Out of time (wait_timeout) for the GPU check.")
            failures = self._record_passes_and_list_failures(ended, set(pods))
        finally:
            self._delete_check_pods(wait=False)
        if failures:
            site.save_record(site.record)  # The nodes that passed need not be checked again.
            raise MlrackError("\n".join(failures), _REMEDY)

    def _nodes_to_check(self) -> dict[str, str]:
        site = self._site
        if not site.settings.gpu_check:
            return {}
        setup, known = GpuSetup(site), site.get_persistent_note(_NOTE) or {}
        excused = reasons_not_to_wait(setup.nodes, setup.live_policy_spec)
        behind, nodes = (
            {node.name for node in OutdatedGpuSoftware(site, setup).outdated_nodes()},
            [],
        )
        for node in setup.nodes:
            # The rollout checks an outdated node after it has updated the node.
            if node.name in behind or _is_earlier_result_valid(
                known.get(node.name), _node_software_fingerprint(site, setup, node)
            ):
                continue
            if reason := excused.get(node.name) or devices.why_node_is_unschedulable(node.obj):
                self._warn_node_not_checked(node.name, reason)
            else:
                nodes.append(node)
        return self._free_gpu_resource_by_node(nodes)

    def _free_gpu_resource_by_node(self, nodes: list[GpuNode]) -> dict[str, str]:
        """Return the GPU resource to request on each node, skipping nodes whose GPUs are all busy.

        The resource is "" for a node that offers no GPU.
        """
        running = self._site.live.list("v1", "Pod", fields=UNFINISHED) if nodes else []
        theirs = [each for each in running if LABEL not in labels(each)]
        free = devices.free_gpus([node.obj for node in nodes], theirs)
        due = {}
        for node in nodes:
            if gpu_resources(node.obj) and not free[node.name]:
                self._warn_node_not_checked(node.name, _BUSY)
            else:
                due[node.name] = next(iter(free[node.name]), "")
        return due

    def _record_passes_and_list_failures(
        self, ended: "_CheckPodsEndedGate", node_names: set[str]
    ) -> list[str]:
        site = self._site
        setup = GpuSetup(site)
        nodes = {node.name: node for node in setup.nodes}
        known = {
            name: v for name, v in (site.get_persistent_note(_NOTE) or {}).items() if name in nodes
        }
        failures = []
        for name in sorted(node_names & nodes.keys()):
            if name in ended.given_up:
                self._warn_node_not_checked(name, ended.given_up[name])
                continue
            outcome, reason = self._pod_outcome(ended.pods.get(name))
            if outcome == "failed":
                failures.append(f"The GPU check failed on {name}: {reason}")
            else:
                site.progress(f"GPU check on {name}: {reason}")
                known[name] = {
                    "outcome": outcome,
                    **_node_software_fingerprint(site, setup, nodes[name]),
                }
        site.set_persistent_note(_NOTE, known or None)
        return failures

    def _pod_outcome(self, check_pod: Obj | None) -> tuple[devices.Outcome, str]:
        if check_pod is None:
            return "failed", "its pod was deleted"
        if not has_ended(check_pod):
            return "failed", (
                why_pod_is_not_ready(check_pod) or PendingReason("its pod is still running")
            ).reason
        log = ""
        if was_really_run(check_pod):
            try:
                log = self._site.cluster.logs(name_of(check_pod), NAMESPACE)
            except MlrackError as error:
                outcome, reason = devices.outcome_of_test_pod(check_pod, "", expected="")
                reason = reason if outcome == "failed" else "it exited with 0"
                return "failed", f"{reason}, and its log cannot be read: {error.cause}"
        outcome, reason = devices.outcome_of_test_pod(check_pod, log)
        tail = log.splitlines()[-_LOG_LINES:] if outcome == "failed" else []
        return outcome, "\n".join([reason, *(f"    {line}" for line in tail)])

    def _warn_node_not_checked(self, node: str, reason: str) -> None:
        self._site.warn(f"The GPUs of {node} are not checked this time, since {reason}.")

    def _delete_check_pods(self, *, wait: bool) -> None:
        site = self._site
        pods = site.cluster.list("v1", "Pod", NAMESPACE, labels=LABEL)
        # There is no grace period, since a node that is down never confirms a deletion, and the
        # pod's name is needed again.
        parallel.parallel_map(lambda old: site.cluster.delete(old, gracePeriodSeconds=0), pods)
        if pods and wait:
            site.waiter.wait([ObjectsDeletedGate(pods)])


class _CheckPodsEndedGate(Gate):
    """A wait condition that every GPU test pod has ended, or is known never to end."""

    subject = "the GPU check"

    def __init__(self, site: Site, nodes: set[str]) -> None:
        self._site, self._nodes = site, nodes
        self.pods: dict[str, Obj] = {}
        #: By node, why its pod is no longer awaited although the GPUs are not at fault.
        self.given_up: dict[str, str] = {}

    def check(self, client: Client) -> PendingReason | None:
        found = _without_terminating_pods(client.list("v1", "Pod", NAMESPACE, labels=LABEL))
        self.pods = {
            name: each for each in found if (name := devices.pinned_node_name(each)) in self._nodes
        }
        waiting = {name: each for name, each in self.pods.items() if not has_ended(each)}
        nodes = self._site.nodes if waiting else []
        crowded = any(map(_is_pending_for_lack_of_gpu, waiting.values()))
        running = self._site.live.list("v1", "Pod", fields=UNFINISHED) if crowded else []
        free = devices.free_gpus(nodes, running)
        self.given_up = {}
        for node in nodes:
            if (name := name_of(node)) not in waiting:
                continue
            if not is_condition_true(node, "Ready"):
                self.given_up[name] = "it is down"
            elif (
                _is_pending_for_lack_of_gpu(waiting[name])
                and gpu_resources(node)
                and not free[name]
            ):
                self.given_up[name] = _BUSY  # A job took the last GPU after it was counted as free.
        for name, each in waiting.items():
            trouble = why_pod_is_not_ready(each) or PendingReason(f"pod {name_of(each)} is running")
            if name not in self.given_up and not trouble.hopeless:
                return trouble
        return None


def _without_terminating_pods(pods: list[Obj]) -> list[Obj]:
    return [each for each in pods if not is_deleted(each)]


def _is_pending_for_lack_of_gpu(check_pod: Obj) -> bool:
    return "Insufficient nvidia.com/" in condition(check_pod, "PodScheduled").get("message", "")


def _node_software_fingerprint(site: Site, setup: GpuSetup, node: GpuNode) -> dict[str, str]:
    """Return the facts, such as the driver version, for which a node's GPU test stays valid.

    An empty value means that the fact is not known now.
    """
    driver, installed = (
        setup.driver_version_for(node),
        dig(setup.live_policy_spec, "driver", "version"),
    )
    if (
        not setup.uses_nvidia_driver_objects
        and driver != installed
        and _is_driver_change_held_back(site, driver)
    ):
        driver = str(installed or "")
    if setup.is_provided_by_host("driver", node):
        driver = node.facts.driver_version if node.facts else ""
    return {
        "node": node.obj["metadata"]["uid"],
        "operator": site.settings.version_of("gpu_operator"),
        "mode": "cdi" if setup.uses_cdi else "hook",
        "driver": driver,
        "loaded": node.labels.get(LOADED_DRIVER, ""),
    }


def _is_driver_change_held_back(site: Site, driver: str) -> bool:
    users = site.live.compute_once(
        ("driver users", driver), lambda: pods_using_operator_driver(site, driver)
    )
    return bool(users) and not site.settings.disrupt_jobs


def _is_earlier_result_valid(
    old_fingerprint: dict[str, str] | None, new_fingerprint: dict[str, str]
) -> bool:
    return old_fingerprint is not None and all(
        old_fingerprint[k] == v for k, v in new_fingerprint.items() if v and old_fingerprint.get(k)
    )
