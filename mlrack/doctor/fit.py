"""The queue and the flavors that a job in a file would get."""

from mlrack.doctor.layout import gpus_asked
from mlrack.doctor.snapshot import ClusterSnapshot
from mlrack.kube.amounts import flavors
from mlrack.kube.jobs import QUEUE_LABEL
from mlrack.kube.objects import Obj, dig, labels, namespace_of
from mlrack.kube.selectors import selects_node


def queue_name(cluster: ClusterSnapshot, job: Obj) -> str:
    """Empty where it would go through no queue."""
    if named := labels(job).get(QUEUE_LABEL):
        return str(named)
    is_given_one = job["kind"] != "Pod" or gpus_asked(job.get("spec") or {})
    exists = cluster.find("LocalQueue", "default", namespace_of(job))
    return "default" if is_given_one and exists else ""


def queues_of(cluster: ClusterSnapshot, job: Obj) -> tuple[Obj, Obj]:
    """Its LocalQueue and its ClusterQueue; empty where there is none."""
    local = cluster.find("LocalQueue", queue_name(cluster, job), namespace_of(job)) or {}
    return local, (local and cluster.find("ClusterQueue", dig(local, "spec", "clusterQueue"))) or {}


def flavors_for(cluster: ClusterSnapshot, queue: Obj, pod_spec: Obj) -> dict[str, Obj]:
    """Their specs, by name. Like Kueue, it goes only by the labels that a flavor has."""
    names = (flavor["name"] for flavor in flavors(queue))
    specs = {name: dig(cluster.find("ResourceFlavor", name), "spec", default={}) for name in names}
    return {
        name: spec
        for name, spec in specs.items()
        if selects_node(pod_spec, spec.get("nodeLabels") or {})
    }
