"""Find the workloads whose pods the API server refuses to create."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from mlrack.doctor.finding import Finding
from mlrack.doctor.layout import concerns_platform
from mlrack.doctor.registry import RankedRegistry
from mlrack.doctor.snapshot import ClusterSnapshot, qualified_name
from mlrack.kube.jobs import is_finished, is_suspended
from mlrack.kube.objects import (
    Obj,
    condition,
    creation_timestamp,
    is_condition_true,
    namespace_of,
    owner_refs,
)
from mlrack.kube.pods import event_last_seen_time

# Controllers differ in their event reason for a failed creation.
_REASONS = ("FailedCreate", "FailedCreatePod", "JobCreationFailed")
#: The kinds whose controllers create pods, each with the kind that its controller creates directly.
POD_CREATORS = RankedRegistry[tuple[str, str]]()
POD_CREATORS.add(("DaemonSet", "Pod"), ("StatefulSet", "Pod"), ("Job", "Pod"), rank=10)


@dataclass(frozen=True)
class PodCreationRefusal:
    """A workload whose pods cannot be created, with the API server's message."""

    obj: Obj
    message: str

    @property
    def subject(self) -> str:
        return qualified_name(self.obj)

    @property
    def subjects_broken_by_refusal(self) -> list[str]:
        return [f"pods of {self.subject}", f"new pods in {namespace_of(self.obj)}"]

    @property
    def missing_runtime_class(self) -> str:
        """The missing RuntimeClass's name, or "" if the pods are refused for another reason."""
        found = re.search(r'RuntimeClass "([^"]+)" not found', self.message)
        return found[1] if found else ""

    def finding(
        self, cause: str, remedy: str, command: str, depends_on: Iterable[str] = ()
    ) -> Finding:
        evidence = [self.message]
        return Finding(
            self.subject,
            cause,
            evidence,
            remedy,
            command,
            self.subjects_broken_by_refusal,
            list(depends_on),
        )


def pod_creation_refusals(cluster: ClusterSnapshot) -> list[PodCreationRefusal]:
    return cluster.compute_once("refusals", lambda: list(_find_pod_creation_refusals(cluster)))


def _find_pod_creation_refusals(cluster: ClusterSnapshot) -> Iterator[PodCreationRefusal]:
    for deployment in cluster.list_or_empty_if_refused("Deployment"):
        if is_condition_true(deployment, "ReplicaFailure") and concerns_platform(
            cluster, deployment
        ):
            yield PodCreationRefusal(
                deployment, condition(deployment, "ReplicaFailure").get("message", "")
            )
    for kind, creates in POD_CREATORS:
        for obj in cluster.list_or_empty_if_refused(kind):
            event = next((e for e in cluster.events(obj) if e.get("reason") in _REASONS), None)
            # Events outlive their cause by an hour.
            lacking = event and _still_lacks_pods(
                cluster, obj, creates, event_last_seen_time(event)
            )
            if event and lacking and concerns_platform(cluster, obj):
                yield PodCreationRefusal(obj, event.get("message", ""))


def _still_lacks_pods(cluster: ClusterSnapshot, obj: Obj, child_kind: str, refused_at: str) -> bool:
    status = obj.get("status", {})
    if obj["kind"] == "DaemonSet":
        wanted = status.get("desiredNumberScheduled", 0)
        # The DaemonSet controller writes no status at all while every pod is refused.
        unseen = status.get("observedGeneration", 0) < obj["metadata"]["generation"]
        return bool(unseen or status.get("currentNumberScheduled", 0) < wanted)
    if obj["kind"] == "StatefulSet":
        return bool(status.get("replicas", 0) < obj["spec"].get("replicas", 1))
    if is_finished(obj) or is_suspended(obj):
        return False
    uid = obj["metadata"]["uid"]
    return not any(
        creation_timestamp(child) > refused_at
        for child in cluster.list_or_empty_if_refused(child_kind)
        if any(o["uid"] == uid for o in owner_refs(child))
    )
