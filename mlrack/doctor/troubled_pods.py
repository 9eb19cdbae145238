"""Find the unhealthy pods that concern the platform, with their status, events and logs."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from mlrack.doctor.finding import Finding
from mlrack.doctor.layout import concerns_platform
from mlrack.doctor.registry import RankedRegistry
from mlrack.doctor.snapshot import ClusterSnapshot, qualified_name
from mlrack.kube.objects import (
    Obj,
    condition,
    containers,
    creation_timestamp,
    dig,
    is_deleted,
    labels,
    name_of,
    namespace_of,
    owner_refs,
    service_selects,
)
from mlrack.kube.pods import (
    container_statuses,
    has_ended,
    log_lines,
    was_really_run,
    why_pod_is_not_ready,
    why_waiting,
)

#: Seconds after which a pod's failure is too old to report.
RECENT = 3600
_LOG_LINES_SHOWN = 3


@dataclass
class TroubledPod:
    cluster: ClusterSnapshot
    pod: Obj

    @property
    def node(self) -> str:
        return str(self.pod["spec"].get("nodeName", ""))

    @cached_property
    def failing_container_status(self) -> Obj:
        """Return the status of the container at fault, or {} if no container is at fault."""
        statuses = container_statuses(self.pod)
        blamed = (
            status
            for status in statuses
            if dig(status, "state", "terminated", "exitCode")
            or why_waiting(status) not in ("", *_STARTING)
            or (dig(status, "lastState", "terminated", "exitCode") and not status.get("ready"))
        )
        return next(blamed, {}) or self._retrying_container

    @property
    def is_stuck_retrying(self) -> bool:
        """Return whether one of the pod's containers is stuck in a retry loop."""
        return bool(self._retrying_container)

    @cached_property
    def _retrying_container(self) -> Obj:
        return next(filter(None, (find(self.cluster, self.pod) for find in RETRY_DETECTORS)), {})

    @property
    def waiting_reason(self) -> str:
        return why_waiting(self.failing_container_status)

    @property
    def last_terminated_state(self) -> Obj:
        """Return the latest `terminated` state of the container at fault, or {} if it has none."""
        states = (
            dig(self.failing_container_status, key, "terminated") for key in ("state", "lastState")
        )
        return next(filter(None, states), {})

    @property
    def image(self) -> str:
        named = (
            c
            for c in containers(self.pod["spec"])
            if c["name"] == self.failing_container_status.get("name")
        )
        return str(next(named, {}).get("image", ""))

    @property
    def unschedulable_message(self) -> str:
        """Return the scheduler's message if it found no node for the pod, or else ""."""
        scheduled = condition(self.pod, "PodScheduled")
        refused = scheduled.get("status") == "False" and scheduled.get("reason") == "Unschedulable"
        return scheduled.get("message") or "Unschedulable" if refused else ""

    @cached_property
    def status(self) -> list[str]:
        """Return what the kubelet and the scheduler say about the pod, as lines of evidence."""
        trouble = why_pod_is_not_ready(self.pod)
        lines = [trouble.reason] if trouble else []
        if self.waiting_reason and (ending := self.last_terminated_state):
            said = f"it last exited with {ending.get('exitCode')} ({ending.get('reason')})"
            lines.append(": ".join(filter(None, (said, ending.get("message")))))
        return (
            [self.cluster.mask_pod_secrets(line, self.pod) for line in lines]
            if self.last_terminated_state
            else lines
        )

    @cached_property
    def warnings(self) -> list[str]:
        events = self.cluster.events(self.pod)
        return list(dict.fromkeys(f"{e.get('reason')}: {e.get('message', '')}" for e in events))

    @cached_property
    def log(self) -> list[str]:
        if not (self.last_terminated_state or self.is_stuck_retrying) or not was_really_run(
            self.pod
        ):
            return []
        like = f"{controller_name_of(self.pod)} {self.last_terminated_state.get('exitCode')}"
        text = (
            self.cluster.log(self.pod, self.failing_container_status["name"], cache_key=like) or ""
        )
        return [f"log: {line}" for line in log_lines(text)]

    @property
    def log_tail(self) -> list[str]:
        return self.log[-_LOG_LINES_SHOWN:]

    def finding(
        self,
        cause: str,
        evidence: Iterable[str],
        remedy: str,
        command: str = "",
        *,
        depends_on: Iterable[str] = (),
        breaks: Iterable[str] = (),
        fallback: bool = False,
    ) -> Finding:
        """Return doctor's finding of a fault in the pod.

        With `fallback`, the finding gives way to any rule that knows more about the pod.
        """
        name = qualified_name(self.pod)
        relied_on = {f"Node/{self.node}", *depends_on}
        return Finding(
            name,
            cause,
            list(dict.fromkeys(evidence)),
            remedy,
            command or self.cluster.kubectl("describe", on=self.pod),
            breaks={*self._subjects_that_depend_on_pod(), *breaks},
            needs=relied_on | {name} if fallback else relied_on,
        )

    @property
    def logs_command(self) -> str:
        container = (
            ("-c", self.failing_container_status["name"]) if self.failing_container_status else ()
        )
        return self.cluster.kubectl("logs", *container, on=self.pod)

    def _subjects_that_depend_on_pod(self) -> Iterator[str]:
        yield f"pods of {controller_name_of(self.pod)}"
        yield from (
            qualified_name(s)
            for s in self.cluster.list_or_empty_if_refused("Service")
            if service_selects(s, self.pod)
        )
        yield from (name for breaks in POD_BREAKS for name in breaks(self))


#: The functions that return the status of a container that keeps running but is stuck, or else {}.
RETRY_DETECTORS = RankedRegistry[Callable[[ClusterSnapshot, Obj], Obj]]()
#: The functions that name what a troubled pod of their component breaks.
POD_BREAKS = RankedRegistry[Callable[[TroubledPod], list[str]]]()
#: The functions that name what a pod of their component waits for, or crashes without.
POD_NEEDS = RankedRegistry[Callable[[TroubledPod], list[str]]]()
#: The functions that return whether a pod concerns the platform, wherever it runs.
WATCHED_POD_TESTS = RankedRegistry[Callable[[Obj], bool]]()
_STARTING = ("PodInitializing", "ContainerCreating")


def troubled_pods(cluster: ClusterSnapshot) -> list[TroubledPod]:
    return cluster.compute_once("troubled pods", lambda: list(_find_troubled_pods(cluster)))


def pods_with_matching_messages(
    cluster: ClusterSnapshot, pattern: str, *, logs: bool = False
) -> Iterator[tuple[TroubledPod, list[str]]]:
    """Yield each troubled pod whose status or events match the pattern, with the evidence.

    With `logs`, the pod's log is searched too.
    """
    for troubled in troubled_pods(cluster):
        lines = [*troubled.status, *troubled.warnings, *(troubled.log if logs else ())]
        if matching := [line for line in lines if re.search(pattern, line, re.I)]:
            yield troubled, [*troubled.status[:1], matching[-1 if logs else 0]]


def controller_name_of(pod: Obj) -> str:
    """Return `Kind/namespace/name` of the pod's controller, or of the pod itself if it has none.

    For a pod of a Deployment, the controller is the Deployment and not the ReplicaSet.
    """
    owner = next((each for each in owner_refs(pod) if each.get("controller")), None)
    kind, name = (owner["kind"], owner["name"]) if owner else ("Pod", name_of(pod))
    if kind == "ReplicaSet" and (suffix := labels(pod).get("pod-template-hash")):
        kind, name = "Deployment", name.removesuffix(f"-{suffix}")
    return f"{kind}/{namespace_of(pod)}/{name}"


def has_failed_recently(cluster: ClusterSnapshot, pod: Obj) -> bool:
    ends = [dig(status, "state", "terminated", "finishedAt") for status in container_statuses(pod)]
    last = max(filter(None, ends), default=creation_timestamp(pod))
    return cluster.age(last) < RECENT or qualified_name(pod) in cluster.focus


def _find_troubled_pods(cluster: ClusterSnapshot) -> Iterator[TroubledPod]:
    pods = cluster.all("Pod")
    # A failed pod is of no concern once another has taken its place.
    newest: dict[str, str] = {}
    for pod in pods:
        if dig(pod, "status", "phase") != "Failed":
            owner = controller_name_of(pod)
            newest[owner] = max(newest.get(owner, ""), creation_timestamp(pod))
    for pod in pods:
        if is_deleted(pod) or not why_pod_is_not_ready(pod):
            continue
        if cluster.is_drained(pod["spec"].get("nodeName")):
            continue
        replaced = newest.get(controller_name_of(pod), "") > creation_timestamp(pod)
        if has_ended(pod) and (replaced or not has_failed_recently(cluster, pod)):
            continue
        if concerns_platform(cluster, pod) or any(test(pod) for test in WATCHED_POD_TESTS):
            yield TroubledPod(cluster, pod)
