"""Explain why the jobs in a file would never be admitted."""

import json
from collections.abc import Iterator
from typing import Any

from mlrack.doctor.closed_queues import is_closed_on_purpose, job_in_closed_queue_finding
from mlrack.doctor.finding import Finding, file_rule
from mlrack.doctor.job_kinds import job_kind_name
from mlrack.doctor.pod_sets import predict_pod_sets, total_job_requests
from mlrack.doctor.quota import describe_requests_over_limit, total_pod_set_requests
from mlrack.doctor.snapshot import ClusterSnapshot, qualified_name
from mlrack.doctor.trials import is_object_in_job_file, is_out_of_sight, jobs_in_file
from mlrack.kube.amounts import sum_amounts
from mlrack.kube.objects import Obj, condition, dig, labels, name_of, namespace_of
from mlrack.kube.selectors import selector_matches_labels
from mlrack.tasks.common.apis import KUEUE_GROUP, QUEUE_LABEL
from mlrack.tasks.common.gangs import volcano_queue_of
from mlrack.tasks.kueue.main import UNCOUNTED

from .flavors import flavors_usable_by_pod, local_and_cluster_queue_of, local_queue_name
from .queues import INTEGRATIONS
from .quota import max_usable_quota_by_flavor
from .workloads import missing_local_queue_finding

_PRIORITY = f"{KUEUE_GROUP}/priority-class"


@file_rule("file-queue", "kueue", rank=1700)
def job_file_queue_problems(cluster: ClusterSnapshot) -> Iterator[Finding]:
    yield from _check_named_queues_exist(cluster)
    for obj in jobs_in_file(cluster):
        name, kind = local_queue_name(cluster, obj), job_kind_name(obj)
        if kind == "MPIJob" and obj["apiVersion"].endswith("/v1"):
            yield Finding(
                qualified_name(obj),
                "Kueue holds only MPIJobs of v2beta1, so this one would start outside any queue.",
                [f"it is of {obj['apiVersion']}"],
                "Submit a TrainJob: the runtime deepspeed-distributed uses MPI.",
                cluster.kubectl("get", "clustertrainingruntimes"),
            )
        elif not name and kind in INTEGRATIONS:
            yield from _check_job_has_queue_label(cluster, obj)
        elif name and not is_object_in_job_file(cluster, f"LocalQueue/{namespace_of(obj)}/{name}"):
            yield from _check_queue_can_admit_job(cluster, obj)
            yield from _check_priority_class_exists(cluster, obj)


def _check_named_queues_exist(cluster: ClusterSnapshot) -> Iterator[Finding]:
    """Report each missing LocalQueue that an object of any kind names, in any of its templates."""
    for obj in cluster.documents:
        visible = namespace_of(obj) and not is_out_of_sight(cluster, obj)
        for name in dict.fromkeys(_queue_labels_in(obj)) if visible else ():
            in_file = is_object_in_job_file(cluster, f"LocalQueue/{namespace_of(obj)}/{name}")
            if not in_file and (missing := missing_local_queue_finding(cluster, obj, name)):
                yield missing


def _queue_labels_in(value: Any) -> Iterator[str]:
    if name := dig(value, "metadata", "labels", QUEUE_LABEL):
        yield str(name)
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _queue_labels_in(child)


def _check_job_has_queue_label(cluster: ClusterSnapshot, obj: Obj) -> Iterator[Finding]:
    here = [name_of(q) for q in cluster.all("LocalQueue") if namespace_of(q) == namespace_of(obj)]
    misplaced = QUEUE_LABEL in json.dumps(obj)
    if misplaced or not volcano_queue_of(cluster, obj):
        yield Finding(
            qualified_name(obj),
            "It names no queue, so it would bypass Kueue and its quota.",
            [f"metadata.labels lacks {QUEUE_LABEL}" + ", which is elsewhere" * misplaced],
            f"Give the job itself the label {QUEUE_LABEL}: {here[0] if here else 'QUEUE'}.",
            cluster.kubectl("-n", namespace_of(obj), "get", "localqueues.kueue.x-k8s.io"),
        )


def _check_priority_class_exists(cluster: ClusterSnapshot, obj: Obj) -> Iterator[Finding]:
    name, kind = labels(obj).get(_PRIORITY), "WorkloadPriorityClass"
    if (
        name
        and not cluster.find(kind, name)
        and not is_object_in_job_file(cluster, f"{kind}/{name}")
    ):
        yield Finding(
            qualified_name(obj),
            f"It names the priority {name}, which does not exist, so it would never be admitted.",
            [f"there are: {', '.join(map(name_of, cluster.all(kind))) or 'none'}"],
            f"Correct or remove the label {_PRIORITY}.",
            cluster.kubectl("get", "workloadpriorityclasses"),
        )


def _check_queue_can_admit_job(cluster: ClusterSnapshot, obj: Obj) -> Iterator[Finding]:
    local, queue = local_and_cluster_queue_of(cluster, obj)
    if queue and is_closed_on_purpose(cluster, queue):
        yield job_in_closed_queue_finding(cluster, obj, queue)
    elif (active := condition(local, "Active")).get("status") == "False":
        yield Finding(
            qualified_name(obj),
            f"Its queue {name_of(local)} is not Active.",
            [active.get("message", "")],
            "See why the queue is not Active.",
            cluster.kubectl("describe", on=local),
            needs=[qualified_name(local)],
        )
    for cause, evidence, remedy in (
        _reasons_queue_never_admits(cluster, obj, queue) if queue else ()
    ):
        command, never = cluster.kubectl("describe", on=queue), "so it would never be admitted."
        needs = [qualified_name(queue)]
        yield Finding(
            qualified_name(obj), f"{cause}, {never}", evidence, remedy, command, needs=needs
        )


def _reasons_queue_never_admits(
    cluster: ClusterSnapshot, obj: Obj, queue: Obj
) -> Iterator[tuple[str, list[str], str]]:
    """Yield a cause, evidence and remedy for each reason the ClusterQueue never admits the job."""
    selector, namespace = dig(queue, "spec", "namespaceSelector"), namespace_of(obj)
    if selector is None or not selector_matches_labels(
        selector, labels(cluster.get("Namespace", namespace, ""))
    ):
        evidence = [f"the namespaceSelector of {qualified_name(queue)} leaves out {namespace}"]
        yield "Its queue takes no jobs from its namespace", evidence, "Name another queue."
    sets, by_flavor = predict_pod_sets(cluster, obj), max_usable_quota_by_flavor(cluster, queue)
    asked, most = total_job_requests(cluster, obj), dict(sum_amounts(by_flavor.values()))
    counted = (name for name in asked if asked[name] and not name.startswith(tuple(UNCOUNTED)))
    if lacking := ", ".join(name for name in counted if name not in most):
        evidence = [f"the queue has only {', '.join(most)}"]
        yield f"It asks for {lacking}, which its queue does not cover", evidence, "Drop that."
    if over := describe_requests_over_limit(asked, most):
        yield (
            "It asks for more than its queue's whole quota",
            over,
            "Request less, or ask the administrator for more quota.",
        )
        return
    for each in sets:
        names = list(flavors_usable_by_pod(cluster, queue, each.spec))
        need = total_pod_set_requests([(each.size, each.spec)])
        short = [
            describe_requests_over_limit(need, by_flavor[name], f"the flavor {name}")
            for name in names
        ]
        if not names:
            evidence = [f"the queue's flavors: {', '.join(by_flavor)}"]
            yield "It selects nodes of no flavor in its queue", evidence, "Select one of those."
        elif all(short):
            cause = "Its pods must all get one flavor, and none has quota enough"
            yield cause, [lines[0] for lines in short], "Ask for less, or select another flavor."
