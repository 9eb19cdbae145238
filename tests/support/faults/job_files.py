"""Slips in a job's file, and the changes to a cluster that make a sound file fail."""

from tests.support.faults.machines import GPU
from tests.support.faults.work import GANG
from tests.support.stage import POD

TAINT = {"key": "lab", "effect": "NoSchedule"}
INJECTED = {"metadata": {"labels": {"istio-injection": "enabled"}}}
LINUX = {"spec": {"nodeLabels": {"kubernetes.io/os": "linux"}}}


def trainer(**fields):
    return lambda job: job["spec"]["trainer"].update(fields)


def pod_patch(**spec):
    node = {"name": "node", "template": {"spec": {"template": {"spec": spec}}}}
    patch = {"template": {"spec": {"replicatedJobs": [node]}}}
    return spec_of(runtimePatches=[{"manager": "example.com/me", "trainingRuntimeSpec": patch}])


def spec_of(**fields):
    return lambda job: job["spec"].update(fields)


def asking(nodes=1, **limits):
    return trainer(numNodes=nodes, resourcesPerNode={"limits": limits})


def labelled(**labels):
    return lambda job: job["metadata"]["labels"].update(labels)


def older(kind, roles, replicas=1, **more):
    main = {**POD["containers"][0], "resources": {"limits": {GPU: 1}}}
    worker = {"replicas": replicas, "template": {"spec": {"containers": [main]}}}
    spec = {roles: {"Worker": worker}, **more}
    return lambda job: job.update(apiVersion="kubeflow.org/v1", kind=kind, spec=spec)


def volume(**source):
    return pod_patch(volumes=[{"name": "data", **source}])


def on_the_gang_runtime(job):
    job["metadata"].pop("labels")
    job["spec"]["runtimeRef"]["name"] = GANG


def tainted(stage):
    for name in ("gpu-1", "gpu-2"):
        stage.change(stage.get("Node", name), {"spec": {"taints": [TAINT]}})


def change(kind, name, patch):
    return lambda stage: stage.change(stage.get(kind, name), patch)


def hard_quota(stage):
    stage.add("ResourceQuota", "hard", "ml-jobs", spec={"hard": {f"requests.{GPU}": 1}})


def borrowing(limit):
    def prepare(stage):
        queue = stage.get("ClusterQueue", "gpu-clusterqueue")
        stage.add("ClusterQueue", "lender", spec={**queue["spec"], "cohortName": "lab"})
        for resource in queue["spec"]["resourceGroups"][0]["flavors"][0]["resources"]:
            if resource["name"] == GPU:
                resource.update(nominalQuota="1", borrowingLimit=str(limit))
        stage.change(queue, {"spec": {**queue["spec"], "cohortName": "lab"}})

    return prepare


#: The rules that must report it, their words, the change to the file, and that to the cluster.
FILES = [
    ("trainjob-slip", "numProcPerNode: 1", trainer(numProcPerNode="1")),
    ("trainjob-slip", "Leave it out", trainer(numProcPerNode="auto")),
    ("trainjob-slip", "under requests or limits", trainer(resourcesPerNode={"cpu": 1})),
    ("trainjob-slip", "spec.initializer.model", spec_of(model={})),
    ("trainjob-slip", "Move it to spec.runtimePatches", spec_of(podTemplateOverrides=[])),
    (
        "old-field",
        "spec.runPolicy.cleanPodPolicy",
        older("TFJob", "tfReplicaSpecs", cleanPodPolicy="All"),
    ),
    ("file-refused", "numNode", trainer(numNode=1)),
    ("file-refused", "must be of type", trainer(numNodes="two")),
    ("file-refused", "Write apiVersion: trainer", lambda j: j.update(apiVersion="kubeflow.org/v2")),
    ("file-runtime", "does not exist", spec_of(runtimeRef={"name": "a"})),
    ("file-queue", "bypass Kueue", lambda job: job["metadata"].pop("labels")),
    ("file-queue", "kubeflow does not have", lambda j: j["metadata"].update(namespace="kubeflow")),
    ("file-queue", "the priority top", labelled(**{"kueue.x-k8s.io/priority-class": "top"})),
    ("file-queue", "only MPIJobs of v2beta1", older("MPIJob", "mpiReplicaSpecs")),
    ("file-queue", "3 of nvidia.com/gpu; the queue has 2", asking(**{GPU: 3}), borrowing(1)),
    ("file-queue file-nodes", "whole quota", trainer(numNodes=9)),
    ("file-queue file-nodes", "does not cover", asking(**{"example.com/fpga": 1})),
    (
        "file-queue file-nodes",
        "nodes of no flavor",
        pod_patch(nodeSelector={"kubernetes.io/os": "windows"}),
        change("ResourceFlavor", "gpu", LINUX),
    ),
    (
        "file-queue",
        "no jobs from its namespace",
        None,
        change("ClusterQueue", "gpu-clusterqueue", {"spec": {"namespaceSelector": None}}),
    ),
    ("file-quota", "3 of nvidia.com/gpu; the quota has 1", asking(**{GPU: 3}), hard_quota),
    (
        "file-gang",
        "the queue has 100m",
        on_the_gang_runtime,
        change("Queue", "training-queue", {"spec": {"capability": {"cpu": "100m"}}}),
    ),
    ("file-nodes", "5 of nvidia.com/gpu; gpu-1 has 4", asking(**{GPU: 5})),
    ("file-queue file-nodes", "cluster has amd.com/gpu", asking(**{"amd.com/gpu": 1})),
    ("file-nodes", "selects room=a", pod_patch(nodeSelector={"room": "a"})),
    ("file-nodes", "gpu-1 has lab:NoSchedule", None, tainted),
    ("file-pods", '"nobody" not found', pod_patch(serviceAccountName="nobody")),
    ("file-missing", "Claim/ml-jobs/gone", volume(persistentVolumeClaim={"claimName": "gone"})),
    ("file-missing", "Secret/ml-jobs/gone", volume(secret={"secretName": "gone"})),
    ("file-sidecar", "Istio", None, change("Namespace", "ml-jobs", INJECTED)),
]
