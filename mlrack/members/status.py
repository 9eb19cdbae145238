"""Report who holds the GPUs and who waits for them, as far as the caller may see."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from mlrack.kube.api.transport import ApiError
from mlrack.kube.client import Client
from mlrack.kube.jobs import is_finished
from mlrack.kube.nodes import drain_state
from mlrack.kube.objects import (
    Obj,
    condition,
    creation_timestamp,
    dig,
    is_condition_true,
    labels,
    name_of,
    namespace_of,
    owner_refs,
)
from mlrack.kube.pods import UNFINISHED
from mlrack.kube.quantity import parse_quantity
from mlrack.kube.rights import sees_all_namespaces
from mlrack.tasks.common.apis import KUEUE_API
from mlrack.tasks.common.cluster_queues import flavors
from mlrack.tasks.common.gpu_models import model_of_product
from mlrack.tasks.common.gpus import MIG_PREFIX, gpu_resources
from mlrack.tasks.gpu_operator.devices import gpus_requested_by_pod, why_node_is_unschedulable
from mlrack.tasks.kueue.flavors import PRODUCT

FORMAT = 1
_TEAM = "team-"
_REPLICAS = "nvidia.com/gpu.replicas"
# "promised" is the nominal quota, and "may_borrow" is the borrowing limit.
_AMOUNTS = ("used", "promised", "may_borrow")


@dataclass
class _PermissionTolerantLister:
    client: Client
    #: The only namespace that is read, or None if the caller may see all namespaces.
    namespace: str | None
    hidden: list[str] = field(default_factory=list)

    def list(self, api: str, kind: str, *, fields: str = "") -> list[Obj]:
        try:
            return self.client.list(api, kind, self.namespace, fields=fields)
        except ApiError as error:
            if error.status != 403:
                raise
            self.hidden.append(kind)
            return []


def read_status(client: Client, namespace: str) -> Obj:
    """Return the status of the GPU nodes, queues, teams and waiting jobs.

    A caller who may not see all namespaces gets the status of `namespace` only.
    """
    view = _PermissionTolerantLister(client, None if sees_all_namespaces(client) else namespace)
    pods = [
        pod
        for pod in view.list("v1", "Pod", fields=UNFINISHED)
        if gpus_requested_by_pod(pod["spec"])
    ]
    queues = {name_of(queue): queue for queue in view.list(KUEUE_API, "ClusterQueue")}
    workloads = [each for each in view.list(KUEUE_API, "Workload") if not is_finished(each)]
    closed = [name for name, queue in queues.items() if dig(queue, "spec", "stopPolicy") == "Hold"]
    return {
        "format": FORMAT,
        "namespace": view.namespace,
        "nodes": list(_gpu_node_rows(view, pods)),
        "queues": [row for queue in queues.values() for row in _queue_quota_rows(queue)],
        "teams": list(_team_gpu_rows(view, pods, queues)),
        "closed_queues": closed,
        "waiting": [
            *_queued_workload_rows(view, workloads, set(closed)),
            *_unscheduled_pod_rows(pods),
        ],
        "hidden": view.hidden,
    }


def _gpu_node_rows(view: _PermissionTolerantLister, pods: list[Obj]) -> Iterator[Obj]:
    holders = defaultdict[str, Counter[str]](Counter)
    for pod in pods:
        holders[pod["spec"].get("nodeName")][namespace_of(pod)] += gpus_requested_by_pod(
            pod["spec"]
        ).total()
    for node in view.list("v1", "Node"):
        if gpu_resources(node, "capacity") or PRODUCT in labels(node):
            held = holders[name_of(node)]
            offered = gpu_resources(node)
            replicas = labels(node).get(_REPLICAS, "")
            in_mig = sum(count for name, count in offered.items() if name.startswith(MIG_PREFIX))
            # With MIG's single strategy, only the product's name tells MIG devices from GPUs.
            is_all_mig = "-MIG-" in labels(node).get(PRODUCT, "")
            yield {
                "name": name_of(node),
                "model": model_of_product(labels(node).get(PRODUCT, "")),
                "gpus": sum(offered.values()),
                "mig_devices": sum(offered.values()) if is_all_mig else in_mig,
                "slices_per_gpu": max(int(replicas), 1) if replicas.isdecimal() else 1,
                "used": None if view.namespace else held.total(),
                "holders": dict(held.most_common()),
                "state": drain_state(node)
                or why_node_is_unschedulable(node).removeprefix("it is ")
                or "ready",
            }


def _queue_quota_rows(queue: Obj) -> Iterator[Obj]:
    def gpus(flavor: Obj | None, key: str) -> int:
        resources = [r for r in dig(flavor, "resources", default=[]) if "nvidia.com/" in r["name"]]
        if key != "total" and name_of(queue).startswith(_TEAM):
            # A team's quota of each MIG device only repeats its limit, and adds nothing to it.
            resources = [each for each in resources if each["name"] == "nvidia.com/gpu"]
        amounts = (each.get(key, 0) for each in resources)
        return int(sum(map(parse_quantity, amounts)))

    usage = {each["name"]: each for each in dig(queue, "status", "flavorsReservation", default=[])}
    for flavor in flavors(queue):
        own = (gpus(flavor, "nominalQuota"), gpus(flavor, "borrowingLimit"))
        row = dict(zip(_AMOUNTS, (gpus(usage.get(flavor["name"]), "total"), *own), strict=True))
        if any(row.values()):
            yield {"name": name_of(queue), "flavor": flavor["name"], **row}


def _team_gpu_rows(
    view: _PermissionTolerantLister, pods: list[Obj], queues: dict[str, Obj]
) -> Iterator[Obj]:
    """Yield a row for each team, and for each other namespace that holds GPUs.

    `used` counts the GPUs of scheduled pods, whether or not they came through a queue.
    """
    used = Counter[str]()
    for pod in (pod for pod in pods if pod["spec"].get("nodeName")):
        used[namespace_of(pod)] += gpus_requested_by_pod(pod["spec"]).total()
    quotas = view.list("v1", "ResourceQuota", fields="metadata.name=team-quota")
    hard = {namespace_of(q): dig(q, "spec", "hard", "requests.nvidia.com/gpu") for q in quotas}
    own = {
        n.removeprefix(_TEAM): list(_queue_quota_rows(q))
        for n, q in queues.items()
        if n.startswith(_TEAM)
    }
    for name in sorted({*used, *hard, *own}):
        team: Obj = {key: sum(row[key] for row in own.get(name, ())) for key in _AMOUNTS}
        if view.namespace in (None, name):
            team["used"] = used[name]
        if name not in own:
            team["promised"] = hard.get(name) and int(parse_quantity(hard[name]))
        yield {"name": name, **team}


def _queued_workload_rows(
    view: _PermissionTolerantLister, workloads: list[Obj], closed: set[str]
) -> Iterator[Obj]:
    """Yield a row for each Workload that waits for quota, in Kueue's order.

    Kueue tries the higher priority first, and then the Workload that has waited longer.
    """
    local = view.list(KUEUE_API, "LocalQueue")
    targets = {(namespace_of(q), name_of(q)): dig(q, "spec", "clusterQueue") for q in local}
    waiting = [
        w
        for w in workloads
        if not is_condition_true(w, "QuotaReserved") and w["spec"].get("active")
    ]
    waiting.sort(
        key=lambda each: (-dig(each, "spec", "priority", default=0), creation_timestamp(each))
    )
    places = Counter[str]()
    for workload in waiting:
        spec, namespace = workload["spec"], namespace_of(workload)
        queue = targets.get((namespace, spec.get("queueName"))) or ""
        places[queue] += 1
        # Other namespaces' jobs may be ahead in any queue but the team's own.
        is_known = queue and (not view.namespace or queue == _TEAM + namespace)
        owner = next(iter(owner_refs(workload)), {"kind": "Workload", "name": name_of(workload)})
        sizes = (
            (s.get("count", 1), gpus_requested_by_pod(s["template"]["spec"]))
            for s in spec["podSets"]
        )
        said = condition(workload, "QuotaReserved").get("message", "")
        yield {
            "job": f"{owner['kind']}/{namespace}/{owner['name']}",
            "queue": queue or spec.get("queueName"),
            "place": places[queue] if is_known else None,
            "gpus": sum(count * held.total() for count, held in sizes),
            "since": creation_timestamp(workload),
            "reason": "its queue is closed" if queue in closed else _simplify_kueue_message(said),
        }


def _unscheduled_pod_rows(pods: list[Obj]) -> Iterator[Obj]:
    for pod in pods:
        if not pod["spec"].get("nodeName") and not pod["spec"].get("schedulingGates"):
            yield {
                "job": f"Pod/{namespace_of(pod)}/{name_of(pod)}",
                "queue": None,
                "place": None,
                "gpus": gpus_requested_by_pod(pod["spec"]).total(),
                "since": creation_timestamp(pod),
                "reason": condition(pod, "PodScheduled").get("message") or "not scheduled yet",
            }


def _simplify_kueue_message(message: str) -> str:
    if short := re.findall(r"unused quota for (\S+) in flavor (\S+), (\S+) more needed", message):
        return "; ".join(f"needs {more} more {name} of {flavor}" for name, flavor, more in short)
    if "maximum capacity" in message:
        return "never: it asks for more than the queue's whole quota"
    return message.rpartition("to pod set ")[2] or "it has not been admitted yet"
