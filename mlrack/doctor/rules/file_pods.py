"""Explain why the pods of the jobs in a file would never be created, scheduled or started."""

import re
from collections.abc import Iterator
from decimal import Decimal

from mlrack.doctor.expectations import QUEUE_FLAVORS
from mlrack.doctor.finding import Finding, file_rule
from mlrack.doctor.job_kinds import training_runtime_of
from mlrack.doctor.layout import volume_claim_names
from mlrack.doctor.pod_sets import PodSet, keeps_pods_running, predict_pod_sets, total_job_requests
from mlrack.doctor.quota import describe_requests_over_limit
from mlrack.doctor.snapshot import ClusterSnapshot, qualified_name
from mlrack.doctor.trials import (
    correct_and_dry_run,
    dry_run_error,
    is_object_in_job_file,
    jobs_in_file,
)
from mlrack.kube.amounts import ResourceAmounts, parse_resource_amounts, pod_requests
from mlrack.kube.nodes import blocking_taints, taints, tolerates
from mlrack.kube.objects import Obj, Ref, dig, labels, name_of, namespace_of, object_stub
from mlrack.kube.pods import required_secrets_and_config_maps
from mlrack.kube.selectors import selects_node

# Other rules report these refusals.
_TOLD = re.compile(r"exceeded quota|RuntimeClass|cannot create resource|^namespaces ")
_QUEUE_POLICY = "mlrack-team-queue"


@file_rule("file-pods", rank=1800)
def find_pods_that_would_be_refused(cluster: ClusterSnapshot) -> Iterator[Finding]:
    said = {qualified_name(o): correct_and_dry_run(cluster, o).refusal for o in cluster.documents}
    refused = {name for name, refusal in said.items() if refusal and refusal.status == 422}
    for obj in (obj for obj in jobs_in_file(cluster) if obj["kind"] != "Pod"):
        invalid = refused & {qualified_name(obj), training_runtime_of(cluster, obj)[0]}
        for each in predict_pod_sets(cluster, obj):
            pod = object_stub("v1", "Pod", "mlrack-trial", namespace_of(obj)) | {"spec": each.spec}
            if keeps_pods_running(obj):
                marks = ("labels", "annotations")
                pod["metadata"] |= {key: dig(each.template, "metadata", key) for key in marks}
            error = dry_run_error(cluster, pod)
            if not error or _TOLD.search(error.message) or (invalid and error.status == 422):
                continue
            # A job is queued as a whole, so its pods need none of the queue's labels.
            if _QUEUE_POLICY in error.message and not keeps_pods_running(obj):
                continue
            if not _is_missing_object_in_job_file(cluster, error.message):
                cause = "The API server would refuse its pods."
                remedy, command = "Correct what it names.", cluster.kubectl("explain", "pod.spec")
                yield Finding(qualified_name(obj), cause, [error.message], remedy, command)


def _is_missing_object_in_job_file(cluster: ClusterSnapshot, message: str) -> bool:
    missing = re.search(r'serviceaccount "(\S+)" not found|PriorityClass with name (\S+)', message)
    return bool(missing and (missing[1] or missing[2]) in map(name_of, cluster.documents))


@file_rule("file-missing", rank=1805)
def find_missing_references(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for obj, kind, name, namespace in _objects_referenced_by_file(cluster):
        place = str(Ref("", kind, namespace, name))
        if not is_object_in_job_file(cluster, place) and not cluster.get(kind, name, namespace):
            yield Finding(
                qualified_name(obj),
                f"It needs {place}, which does not exist.",
                ["neither the cluster nor the file has it"],
                "Create that first, or correct the name.",
                cluster.kubectl(*(("-n", namespace) if namespace else ()), "get", kind.lower()),
            )


def _objects_referenced_by_file(cluster: ClusterSnapshot) -> Iterator[tuple[Obj, str, str, str]]:
    for obj in jobs_in_file(cluster):
        for spec in (each.spec for each in predict_pod_sets(cluster, obj)):
            needed = [("PersistentVolumeClaim", name) for name in volume_claim_names(spec)]
            needed += [
                (kind, name) for kind, name, _ in required_secrets_and_config_maps(spec) if name
            ]
            yield from ((obj, kind, name, namespace_of(obj)) for kind, name in needed)
    for obj in (obj for obj in cluster.documents if obj["kind"] == "PersistentVolumeClaim"):
        # A StorageClass that does not exist can still bind a claim to a volume made by hand.
        if (name := dig(obj, "spec", "storageClassName")) and not dig(obj, "spec", "volumeName"):
            yield obj, "StorageClass", str(name), ""


@file_rule("file-nodes", rank=1810)
def find_jobs_that_fit_no_node(cluster: ClusterSnapshot) -> Iterator[Finding]:
    """Report jobs whose pods the cluster's nodes could never run.

    A node that is busy, cordoned or down still counts, because those states are temporary.
    """
    for obj in jobs_in_file(cluster):
        for each in predict_pod_sets(cluster, obj):
            answers = (flavors_of(cluster, obj, each.spec) for flavors_of in QUEUE_FLAVORS)
            queues = [answer for answer in answers if answer is not None]
            given = [flavor for queue in queues for flavor in queue] or [{}]
            # The pods of a batch Job outside any queue may run one after the other.
            together = each.size if queues or obj["apiVersion"] != "batch/v1" else 1
            if lack := _why_pods_fit_no_node(
                cluster.all("Node"), each._replace(size=together), given
            ):
                cause, evidence, remedy = lack
                command = cluster.kubectl("describe", "nodes")
                yield Finding(qualified_name(obj), cause, evidence, remedy, command, needs=["GPUs"])


def _why_pods_fit_no_node(
    nodes: list[Obj], pods: PodSet, flavors: list[Obj]
) -> tuple[str, list[str], str] | None:
    """Return the cause, evidence and remedy if the nodes can never hold the pods, else None."""
    spec, asked = pods.spec, {k: amount for k, amount in pod_requests(pods.spec).items() if amount}
    chosen = [
        (node, [*(spec.get("tolerations") or []), *(flavor.get("tolerations") or [])])
        for node in nodes
        for flavor in flavors
        if selects_node(spec, labels(node), name_of(node))
        and (flavor.get("nodeLabels") or {}).items() <= labels(node).items()
    ]
    if not chosen:
        said = ", ".join(
            f"{key}={value}" for key, value in (spec.get("nodeSelector") or {}).items()
        )
        evidence = [f"it selects {said}" if said else "its affinity or its flavor selects none"]
        return "No node has the labels that it selects.", evidence, "Correct its selector."
    barred: dict[str, list[Obj]] = {}
    # A node is usable if the pod tolerates the node's taints under any one of its flavors.
    for node, tolerations in chosen:
        left = [t for t in blocking_taints(taints(node)) if not tolerates(tolerations, t)]
        barred[name_of(node)] = min(barred.get(name_of(node), left), left, key=len)
    room = {name_of(node): _node_capacity(node, asked) for node, _ in chosen}
    places = {name: _count_pods_that_fit(room[name], asked) for name in room}
    if sum(places[name] for name in places if not barred[name]) >= pods.size:
        return None
    if sum(places.values()) >= pods.size:
        evidence = [f"{n} has {t[0]['key']}:{t[0]['effect']}" for n, t in barred.items() if t]
        cause = "The nodes that could take it have taints that it does not tolerate."
        return cause, evidence[:5], "Submit it to a queue, which adds the tolerations."
    if any(places.values()):
        evidence = [f"{pods.name} has {pods.size} pods; {sum(places.values())} would fit"]
        cause = "Even idle, the nodes could not hold all its pods at once."
        return cause, evidence, "Ask for less."
    if absent := [k for k in asked if not any(_node_capacity(n, asked)[k] for n in nodes)]:
        evidence = [f"it requests {name}" for name in absent]
        remedy = "Remove that request to run without it, or ask the administrator."
        return f"No node of this cluster has {' or '.join(absent)}.", evidence, remedy
    closest = min(
        room,
        key=lambda name: (
            len(describe_requests_over_limit(asked, room[name])),
            -room[name]["memory"],
        ),
    )
    evidence = describe_requests_over_limit(asked, room[closest], closest)
    return "No node is large enough for one of its pods.", evidence, "Ask for less in each pod."


def _node_capacity(node: Obj, requests: ResourceAmounts) -> ResourceAmounts:
    """Return how much the node has of memory, pods and each requested resource.

    Capacity stands in where nothing is allocatable, as happens to GPUs while the device plugin
    restarts.
    """
    most, free = (
        parse_resource_amounts(dig(node, "status", key)) for key in ("capacity", "allocatable")
    )
    return {name: free[name] or most[name] for name in {*requests, "memory", "pods"}}


def _count_pods_that_fit(capacity: ResourceAmounts, requests: ResourceAmounts) -> int:
    """Return how many pods with the requests `requests` fit into a node's `capacity`."""
    return int(
        min(capacity[name] / amount for name, amount in (requests | {"pods": Decimal(1)}).items())
    )


@file_rule("file-quota", rank=1705)
def find_jobs_over_resource_quota(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for obj in jobs_in_file(cluster):
        # The dry run of a bare pod has already checked the pod against the quota.
        quotas = [] if obj["kind"] == "Pod" else cluster.all("ResourceQuota")
        here = (q for q in quotas if namespace_of(q) == namespace_of(obj))
        for quota in (q for q in here if not q["spec"].keys() & {"scopes", "scopeSelector"}):
            hard = parse_resource_amounts(quota["spec"].get("hard"))
            most = {name.removeprefix("requests."): amount for name, amount in hard.items()}
            if over := describe_requests_over_limit(
                total_job_requests(cluster, obj), most, "the quota"
            ):
                cause = f"Its pods would exceed the hard quota of {namespace_of(obj)}."
                remedy, command = (
                    "Request less, or ask the administrator for more quota.",
                    cluster.kubectl("describe", on=quota),
                )
                yield Finding(qualified_name(obj), cause, over, remedy, command)
