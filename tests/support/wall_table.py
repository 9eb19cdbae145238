# ruff: noqa: E501
"""The table of what each kind of user may do, and of the guard that refuses the rest.

A row's `request` is a function of a team's namespace. Every write is sent as a dry run.
"""

from collections.abc import Callable
from typing import NamedTuple

from mlrack.kube.objects import object_stub
from mlrack.settings import load_settings
from mlrack.site import Site
from mlrack.verify.workloads import WorkloadManifests

GPU, RBAC = "nvidia.com/gpu", "rbac.authorization.k8s.io/v1"
QUEUE, TIME = "kueue.x-k8s.io/queue-name", "kueue.x-k8s.io/max-exec-time-seconds"
NETWORKING, RAY = "networking.k8s.io/v1", "ray.io/v1"
#: The team whose things the others must not get. Its GPUs are of the flavor `large`.
OTHER = "speech"

# The guards. An admission policy goes by its name.
ROLES, POD_SECURITY, QUOTA = "roles", "pod security", "quota"
PODS, OBJECTS, KUEUE, DELETION, KINDS = (
    f"mlrack-team-{name}" for name in ("pods", "objects", "queue", "deletion", "kinds")
)
STEPS, TRAINJOB_FIELDS = "mlrack-pipeline-steps", "mlrack-trainjob-fields"

OWNERS = {"owner"}
EDITORS = {"owner", "editor"}
MEMBERS = {"owner", "editor", "viewer"}
NOBODY = set()


class Request(NamedTuple):
    method: str
    obj: dict
    body: dict | None = None
    subresource: str = ""


class Row(NamedTuple):
    what: str
    request: Callable
    #: Those whose roles let them ask. The roles refuse everyone else.
    askers: set
    #: The guard that refuses the askers, if any does.
    guard: str | None = None
    #: The word in a team's `allow` that lifts that guard.
    opened_by: str | None = None


def create(obj):
    return Request("POST", obj, obj)


def container(gpus=0, cpu="100m", memory="128Mi", **more):
    resources = {"requests": {"cpu": cpu, "memory": memory}, "limits": {GPU: gpus} if gpus else {}}
    return {"name": "main", "image": "example.com/work:1", "resources": resources, **more}


def pod(namespace, main=None, name="trial", metadata=None, **spec):
    """One with a GPU is as Kueue's webhook leaves it, which the sandbox's does not."""
    made = object_stub("v1", "Pod", name, namespace)
    made["spec"] = {"containers": [main or container()], **spec}
    if GPU in made["spec"]["containers"][0]["resources"]["limits"]:
        made["metadata"]["labels"] = {QUEUE: "default", TIME: "60"}
        made["spec"]["schedulingGates"] = [{"name": "kueue.x-k8s.io/admission"}]
    made["metadata"] |= metadata or {}
    return made


def job(namespace, name="trial", main=None, metadata=None, **spec):
    made = object_stub("batch/v1", "Job", name, namespace)
    made["metadata"] |= {"labels": {QUEUE: "gpu-queue", TIME: "60"}, **(metadata or {})}
    template = {"containers": [main or container(1)], "restartPolicy": "Never", **spec}
    return made | {"spec": {"suspend": True, "template": {"spec": template}}}


def pytorchjob(namespace, main=None, **spec):
    made = object_stub("kubeflow.org/v1", "PyTorchJob", "trial", namespace)
    made["metadata"]["labels"] = {QUEUE: "gpu-queue", TIME: "60"}
    master = {"template": {"spec": {"containers": [main or container(1)], **spec}}}
    return made | {"spec": {"pytorchReplicaSpecs": {"Master": master}}}


def trainjob(namespace, cpu=1, trainer=None, **patched):
    made = object_stub("trainer.kubeflow.org/v1alpha1", "TrainJob", "trial", namespace)
    made["metadata"]["labels"] = {QUEUE: "gpu-queue", TIME: "60"}
    usual = {"resourcesPerNode": {"requests": {"cpu": cpu}, "limits": {GPU: 1}}}
    made["spec"] = {"runtimeRef": {"name": "torch-distributed"}, "trainer": usual | (trainer or {})}
    if patched:
        jobs = [{"name": "node", "template": {"spec": {"template": {"spec": patched}}}}]
        runtime = {"template": {"spec": {"replicatedJobs": jobs}}}
        made["spec"]["runtimePatches"] = [{"manager": "a.b/c", "trainingRuntimeSpec": runtime}]
    return made


def ray_cluster(main=None, **spec):
    head = {"template": {"spec": {"containers": [container()]}}}
    worker = {"template": {"spec": {"containers": [main or container(1)]}}}
    return {"headGroupSpec": head, "workerGroupSpecs": [{"groupName": "gpu", **worker}], **spec}


def rayjob(namespace, cluster=None, name="trial", **spec):
    made = object_stub(RAY, "RayJob", name, namespace)
    made["metadata"]["labels"] = {QUEUE: "gpu-queue", TIME: "60"}
    usual = {"suspend": True, "shutdownAfterJobFinishes": True, "entrypoint": "python train.py"}
    return made | {"spec": {**usual, "rayClusterSpec": cluster or ray_cluster(), **spec}}


def of_ray(obj, kind="RayCluster"):
    """Return the object as KubeRay makes it for a member's RayCluster or RayJob."""
    owner = {"apiVersion": RAY, "kind": kind, "name": "queued", "uid": "1", "controller": True}
    return obj | {"metadata": obj["metadata"] | {"ownerReferences": [owner]}}


def deployment(namespace, metadata=None, **spec):
    made = object_stub("apps/v1", "Deployment", "trial", namespace)
    made["metadata"] |= metadata or {}
    marks = {"app": "trial"}
    template = {"metadata": {"labels": marks}, "spec": {"containers": [container()], **spec}}
    return made | {"spec": {"selector": {"matchLabels": marks}, "template": template}}


def service(namespace, **spec):
    return object_stub("v1", "Service", "trial", namespace) | {
        "spec": {"ports": [{"port": 80}], **spec}
    }


def network_policy(namespace, **spec):
    made = object_stub(NETWORKING, "NetworkPolicy", "trial", namespace)
    return made | {"spec": {"podSelector": {}, **spec}}


def binding(namespace, **metadata):
    made = object_stub(RBAC, "RoleBinding", "trial", namespace)
    made["metadata"] |= metadata
    subjects = [{"kind": "ServiceAccount", "name": "default", "namespace": namespace}]
    return made | {"roleRef": {"kind": "ClusterRole", "name": "view"}, "subjects": subjects}


def read(api, kind, name, namespace):
    return Request("GET", object_stub(api, kind, name, namespace))


def patch(api, kind, name, namespace, body, subresource=""):
    return Request("PATCH", object_stub(api, kind, name, namespace), body, subresource)


def delete(api, kind, name, namespace, **options):
    return Request("DELETE", object_stub(api, kind, name, namespace), options)


def volume(**source):
    return [{"name": "data", **source}]


def variable(value):
    return [{"name": "NVIDIA_VISIBLE_DEVICES", "value": value}]


_FORGED = {
    "ownerReferences": [
        {"apiVersion": "batch/v1", "kind": "Job", "name": "queued", "uid": "1", "controller": True}
    ]
}
_ELSEWHERE = {"labelSelector": {}, "namespaceSelector": {}, "topologyKey": "kubernetes.io/hostname"}
_KEEPS_OFF = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [_ELSEWHERE]}}
_HOST = volume(hostPath={"path": "/opt/local-path-provisioner"})
_NFS = volume(nfs={"server": "nas.example.com", "path": "/srv/ml"})
_SPARE = "mlrack-preemptible"
_HUGE = container(cpu="30", memory="240Gi")
_INGRESS = {"spec": {"defaultBackend": {"service": {"name": "a", "port": {"number": 80}}}}}
_DEBUGGER = {"spec": {"ephemeralContainers": [{"name": "debug", "image": "example.com/work:1"}]}}
_EVICTION = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "gated"}}
_EVERYTHING = [{"operator": "Exists"}]
_KUEUE_API = "kueue.x-k8s.io/v1beta2"
_COLLECTOR = {"collectorOptions": {"resources": {"limits": {GPU: 8}}}}
_RESIZE = [{"op": "replace", "path": "/spec/containers/0/resources/requests/cpu", "value": "9"}]

# The test makes, in each team: the Secret `token`, the waiting Job `queued`, the pods `gated` and
# `running`, the pod `part`, which belongs to a PyTorchJob, and the RayJob `queued` with its
# RayCluster. The site gives each the ConfigMap `lab` and the pull secret.
# fmt: off
TEAM_ROWS = [
    Row("see a pod", lambda n: read("v1", "Pod", "gated", n), MEMBERS),
    Row("read a Secret", lambda n: read("v1", "Secret", "token", n), EDITORS),
    Row("start a pod", lambda n: create(pod(n)), EDITORS),
    Row("start a GPU pod with its whole share", lambda n: create(pod(n, container(1, "8", "64Gi"))), EDITORS),
    Row("submit a Job", lambda n: create(job(n)), EDITORS),
    Row("submit a PyTorchJob on NVIDIA's runtime", lambda n: create(pytorchjob(n, runtimeClassName="nvidia")), EDITORS),
    Row("submit a TrainJob", lambda n: create(trainjob(n)), EDITORS),
    Row("give it a variable without a value", lambda n: create(trainjob(n, trainer={"env": [{"name": "A"}]})), EDITORS),
    Row("give it a variable whose value is empty", lambda n: create(trainjob(n, trainer={"env": [{"name": "A", "value": ""}]})), EDITORS, TRAINJOB_FIELDS),
    Row("give it empty limits", lambda n: create(trainjob(n, trainer={"resourcesPerNode": {"limits": {}}})), EDITORS, TRAINJOB_FIELDS),
    Row("mount a claim", lambda n: create(pod(n, volumes=volume(persistentVolumeClaim={"claimName": "a"}))), EDITORS),
    Row("make a Service", lambda n: create(service(n)), EDITORS),
    Row("delete a job", lambda n: delete("batch/v1", "Job", "queued", n, propagationPolicy="Background"), EDITORS),
    Row("label a pod", lambda n: patch("v1", "Pod", "gated", n, {"metadata": {"labels": {"a": "b"}}}), EDITORS),
    Row("give an account a role", lambda n: create(binding(n)), OWNERS),
    Row("start a pod of a Volcano gang", lambda n: create(pod(n, priorityClassName="training-priority", schedulerName="volcano")), EDITORS),
    Row("start a large preemptible pod", lambda n: create(pod(n, _HUGE, priorityClassName=_SPARE, nodeSelector={"mlrack/flavor": "large"})), EDITORS),

    Row("read another team's Secret", lambda n: read("v1", "Secret", "token", OTHER), NOBODY),
    Row("see another team's pod", lambda n: read("v1", "Pod", "gated", OTHER), NOBODY),
    Row("submit to another team", lambda n: create(pytorchjob(OTHER)), NOBODY),
    Row("raise the quota", lambda n: patch("v1", "ResourceQuota", "team-quota", n, {"spec": {"hard": None}}), NOBODY),
    Row("lead the queue elsewhere", lambda n: create(object_stub(_KUEUE_API, "LocalQueue", "a", n) | {"spec": {"clusterQueue": "gpu-clusterqueue"}}), NOBODY),
    Row("change the team's terms", lambda n: patch("v1", "Namespace", n, None, {"metadata": {"annotations": {"mlrack/allow": "expose"}}}), NOBODY),
    Row("add a container to a pod", lambda n: patch("v1", "Pod", "gated", n, _DEBUGGER, "ephemeralcontainers"), NOBODY),

    Row("mount the node", lambda n: create(pod(n, container(securityContext={"privileged": True}))), EDITORS, POD_SECURITY),
    Row("mount the NFS export", lambda n: create(pod(n, volumes=_NFS)), EDITORS, PODS, "volumes"),
    Row("mount it through the driver", lambda n: create(job(n, volumes=volume(csi={"driver": "nfs.csi.k8s.io"}))), EDITORS, PODS, "volumes"),
    Row("open the way to the NFS server", lambda n: create(network_policy(n, egress=[{}])), EDITORS, OBJECTS, "volumes"),

    *(Row(f"preempt with {name}", lambda n, name=name: create(pod(n, priorityClassName=name)), EDITORS, PODS, "preemption")
      for name in ("training-priority", "workflow-controller", "system-node-critical")),
    Row("preempt with a job", lambda n: create(pytorchjob(n, priorityClassName="training-priority")), EDITORS, PODS, "preemption"),
    Row("take CPUs without a GPU", lambda n: create(pod(n, container(cpu="9"))), EDITORS, PODS, "large_pods"),
    Row("take memory without a GPU", lambda n: create(pod(n, container(memory="65Gi"))), EDITORS, PODS, "large_pods"),
    Row("take a node with one GPU", lambda n: create(job(n, main=container(1, "30"))), EDITORS, PODS, "large_pods"),
    Row("take it with a TrainJob", lambda n: create(trainjob(n, cpu=30)), EDITORS, PODS, "large_pods"),
    Row("take it with two containers", lambda n: create(deployment(n, containers=[container(cpu="5"), container(cpu="5", name="b")])), EDITORS, PODS, "large_pods"),
    Row("take it with an init container", lambda n: create(deployment(n, initContainers=[_HUGE | {"name": "b"}])), EDITORS, PODS, "large_pods"),
    Row("take it with limits alone", lambda n: create(deployment(n, initContainers=[container(name="b", resources={"limits": {"cpu": 30}})])), EDITORS, PODS, "large_pods"),
    Row("take it with the pod's own requests", lambda n: create(deployment(n, resources={"requests": {"cpu": "30"}})), EDITORS, PODS, "large_pods"),
    Row("take it with many pods", lambda n: create(pod(n, container(cpu="8"))), EDITORS, QUOTA, "large_pods"),
    Row("choose another team's nodes", lambda n: create(pod(n, nodeSelector={"mlrack/flavor": "large"})), EDITORS, PODS, "any_node"),
    Row("pass the scheduler by", lambda n: create(pod(n, nodeName="gpu-1")), EDITORS, PODS, "any_node"),
    Row("tolerate everything", lambda n: create(pod(n, tolerations=_EVERYTHING)), EDITORS, PODS, "any_node"),
    Row("tolerate it later", lambda n: patch("v1", "Pod", "gated", n, [{"op": "add", "path": "/spec/tolerations/-", "value": _EVERYTHING[0]}]), EDITORS, OBJECTS, "any_node"),
    Row("keep other teams off a node", lambda n: create(pod(n, affinity=_KEEPS_OFF)), EDITORS, PODS, "any_node"),

    Row("see all GPUs", lambda n: create(pod(n, container(env=variable("all")))), EDITORS, PODS, "all_gpus"),
    Row("see more GPUs than requested", lambda n: create(job(n, main=container(1, env=variable("0,1")))), EDITORS, PODS, "all_gpus"),
    Row("see GPUs through the image", lambda n: create(pod(n, runtimeClassName="nvidia")), EDITORS, PODS, "all_gpus"),
    Row("see GPUs through CDI", lambda n: create(pod(n, metadata={"annotations": {"cdi.k8s.io/a": f"{GPU}=all"}})), EDITORS, PODS, "all_gpus"),

    Row("forge a pod's owner", lambda n: create(pod(n, container(1), metadata=_FORGED)), EDITORS, KUEUE),
    Row("forge a Deployment's owner", lambda n: create(deployment(n, _FORGED)), EDITORS, KUEUE),
    Row("lift Kueue's gate", lambda n: patch("v1", "Pod", "gated", n, {"spec": {"schedulingGates": None}}), EDITORS, KUEUE),
    Row("start a job before its turn", lambda n: patch("batch/v1", "Job", "queued", n, {"spec": {"suspend": False}}), EDITORS, KUEUE),
    Row("detach a pod from its job", lambda n: patch("v1", "Pod", "part", n, {"metadata": {"labels": {"mark": None}}}), EDITORS, KUEUE),
    Row("keep a deleted job's pods", lambda n: create(job(n, metadata={"finalizers": ["orphan"]})), EDITORS, KUEUE),
    Row("orphan a job's pods", lambda n: delete("batch/v1", "Job", "queued", n, propagationPolicy="Orphan"), EDITORS, DELETION),
    Row("linger on a GPU", lambda n: create(job(n, terminationGracePeriodSeconds=86400)), EDITORS, PODS),
    Row("linger when deleted", lambda n: delete("v1", "Pod", "running", n, gracePeriodSeconds=86400), EDITORS, DELETION),
    Row("linger when evicted", lambda n: Request("POST", object_stub("v1", "Pod", "gated", n), _EVICTION | {"deleteOptions": {"gracePeriodSeconds": 86400}}, "eviction"), EDITORS, DELETION),

    Row("open a NodePort", lambda n: create(service(n, type="NodePort")), EDITORS, OBJECTS, "expose"),
    Row("ask for a load balancer", lambda n: create(service(n, type="LoadBalancer")), EDITORS, OBJECTS, "expose"),
    Row("make an Ingress", lambda n: create(object_stub(NETWORKING, "Ingress", "a", n) | _INGRESS), EDITORS, OBJECTS, "expose"),
    Row("claim an address", lambda n: create(service(n, externalIPs=["192.0.2.1"])), EDITORS, OBJECTS),
    Row("delete the NetworkPolicy", lambda n: delete(NETWORKING, "NetworkPolicy", "mlrack-team", n), EDITORS, OBJECTS),
    Row("delete the shared claim", lambda n: delete("v1", "PersistentVolumeClaim", "nfs-claim", n), EDITORS, OBJECTS),
    Row("pass a binding off as mlrack's", lambda n: create(binding(n, labels={"mlrack/component": "teams"})), OWNERS, OBJECTS),
    Row("change the site's object", lambda n: patch("v1", "ConfigMap", "lab", n, {"data": {"team": "a"}}), EDITORS, OBJECTS),
    Row("delete the pull secret", lambda n: delete("v1", "Secret", "mlrack-registry", n), EDITORS, OBJECTS),

    Row("see a RayJob", lambda n: read(RAY, "RayJob", "queued", n), MEMBERS),
    Row("submit a RayJob", lambda n: create(rayjob(n)), EDITORS),
    Row("annotate a RayJob", lambda n: patch(RAY, "RayJob", "queued", n, {"metadata": {"annotations": {"a": "b"}}}), EDITORS),
    Row("make a RayService", lambda n: create(object_stub(RAY, "RayService", "a", n)), EDITORS),
    Row("use a kind that the site has not named", lambda n: create(object_stub(RAY, "RayCronJob", "a", n)), NOBODY),
    Row("submit a RayJob to another team", lambda n: create(rayjob(OTHER)), NOBODY),
    Row("take a node with a Ray worker", lambda n: create(rayjob(n, ray_cluster(container(1, "30")))), EDITORS, PODS, "large_pods"),
    Row("see all GPUs in a Ray worker", lambda n: create(rayjob(n, ray_cluster(container(env=variable("all"))))), EDITORS, PODS, "all_gpus"),
    Row("mount the export in Ray's submitter", lambda n: create(rayjob(n, submitterPodTemplate={"spec": {"containers": [container()], "volumes": _NFS}})), EDITORS, PODS, "volumes"),
    Row("start a RayJob before its turn", lambda n: patch(RAY, "RayJob", "queued", n, {"spec": {"suspend": False}}), EDITORS, KUEUE),
    Row("grow a RayJob's cluster", lambda n: patch(RAY, "RayCluster", "queued", n, [{"op": "add", "path": "/spec/workerGroupSpecs/0/replicas", "value": 8}]), EDITORS, KUEUE),
    Row("orphan a RayJob's cluster", lambda n: delete(RAY, "RayJob", "queued", n, propagationPolicy="Orphan"), EDITORS, DELETION),
    Row("keep a RayJob's cluster for a day", lambda n: create(rayjob(n, ttlSecondsAfterFinished=86400)), EDITORS, KINDS),
    Row("keep it for good", lambda n: create(rayjob(n, deletionStrategy={"onSuccess": {"policy": "DeleteNone"}, "onFailure": {"policy": "DeleteNone"}})), EDITORS, KINDS),
    Row("submit a RayJob that cannot be stopped", lambda n: create(rayjob(n, submissionMode="InteractiveMode")), EDITORS, KINDS),
    Row("make Kueue skip a RayJob", lambda n: patch(RAY, "RayJob", "queued", n, {"spec": {"clusterSelector": {"ray.io/cluster": "queued"}}}), EDITORS, KINDS),
    Row("let a RayJob grow", lambda n: create(rayjob(n, ray_cluster(enableInTreeAutoscaling=True))), EDITORS, KINDS),
    Row("hide GPUs in Ray's collector", lambda n: create(rayjob(n, ray_cluster(historyServerOptions=_COLLECTOR))), EDITORS, KINDS),
    Row("queue a kind that a member could unsuspend", lambda n: create(object_stub(RAY, "RayService", "a", n) | {"metadata": rayjob(n)["metadata"]}), EDITORS, KINDS),
]

# KubeRay acts for a member, and has an administrator's rights in the test. It gives the account
# of an autoscaler, which a member can use, the right to resize pods.
KUBERAY, AUTOSCALER = {"kuberay"}, {"autoscaler"}
OPERATOR_ROWS = [
    Row("make a RayJob's cluster", lambda n: create(of_ray(object_stub(RAY, "RayCluster", "a", n) | {"spec": ray_cluster()}, "RayJob")), KUBERAY),
    Row("start a Ray worker", lambda n: create(of_ray(pod(n) | {"spec": {"containers": [container(1)]}})), KUBERAY),
    Row("make Ray's Service", lambda n: create(of_ray(service(n))), KUBERAY),
    Row("start a privileged worker", lambda n: create(of_ray(pod(n, container(securityContext={"privileged": True})))), KUBERAY, POD_SECURITY),
    Row("put a worker on a chosen node", lambda n: create(of_ray(pod(n, nodeName="gpu-1"))), KUBERAY, PODS),
    Row("open a NodePort for Ray", lambda n: create(of_ray(service(n, type="NodePort"))), KUBERAY, OBJECTS),
    Row("claim an address for Ray", lambda n: create(of_ray(service(n, externalIPs=["192.0.2.1"]))), KUBERAY, OBJECTS),
    Row("open the way to the NFS server for Ray", lambda n: create(of_ray(network_policy(n, egress=[{}]))), KUBERAY, OBJECTS),
    Row("grow a pod that runs", lambda n: patch("v1", "Pod", "gated", n, _RESIZE, "resize"), AUTOSCALER, OBJECTS),
]

#: For a team that is not bound to its queue, where Kueue can hold the pods of a Volcano Job.
UNBOUND_ROWS = [
    Row("use another team's Volcano queue", lambda n: create(object_stub("batch.volcano.sh/v1alpha1", "Job", "a", n) | {"spec": {"queue": f"team-{OTHER}"}}), EDITORS, OBJECTS),
]

# A step asks as `pipeline-runner`. Argo and the viewer controller make pods for whoever calls the API.
STEP, ARGO, VIEWERS = {"step"}, {"argo"}, {"viewer controller"}
_OPERATOR = {"serviceAccountName": "training-operator"}
STEP_ROWS = [
    Row("submit a PyTorchJob", lambda _: create(pytorchjob("ml-jobs")), STEP),
    Row("submit a TrainJob", lambda _: create(trainjob("ml-jobs", volumes=volume(emptyDir={}))), STEP),
    Row("give it empty arguments, outside a team", lambda _: create(trainjob("ml-jobs", trainer={"args": []})), STEP, TRAINJOB_FIELDS),
    Row("submit the job of `mlrack verify`", lambda _: create(WorkloadManifests(Site(load_settings({}))).pytorchjob()), STEP),
    Row("read the object store's keys", lambda _: read("v1", "Secret", "mlpipeline-minio-artifact", "kubeflow"), STEP | ARGO),
    Row("start a step", lambda _: create(pod("kubeflow", serviceAccountName="pipeline-runner")), ARGO),
    Row("start a step as an account that the site names", lambda _: create(pod("kubeflow", serviceAccountName="mysql")), ARGO),
    Row("start a TensorBoard", lambda _: create(deployment("kubeflow")), VIEWERS),
    Row("submit a job beside Pipelines", lambda _: create(pytorchjob("kubeflow")), NOBODY),
    Row("run a step as Trainer", lambda _: create(pod("kubeflow", **_OPERATOR)), ARGO, STEPS),
    Row("run a TensorBoard as Trainer", lambda _: create(deployment("kubeflow", **_OPERATOR)), VIEWERS, STEPS),
    Row("change Trainer", lambda _: patch("apps/v1", "Deployment", "training-operator", "kubeflow", {"spec": {"replicas": 2}}), VIEWERS, STEPS),
    Row("pose as a webhook", lambda _: create(pod("kubeflow", metadata={"labels": {"app": "cache-server"}})), ARGO, STEPS),
    Row("preempt with a step", lambda _: create(pod("kubeflow", priorityClassName="workflow-controller")), ARGO, STEPS),
    Row("mount the NFS export in a step", lambda _: create(pod("kubeflow", volumes=_NFS)), ARGO, STEPS),
    Row("mount a node in a PyTorchJob", lambda _: create(pytorchjob("ml-jobs", volumes=_HOST)), STEP, STEPS),
    Row("mount a node in a TrainJob", lambda _: create(trainjob("ml-jobs", volumes=_HOST)), STEP, STEPS),
    Row("run a job as another account", lambda _: create(pytorchjob("ml-jobs", serviceAccount="other")), STEP, STEPS),
    Row("run a privileged job", lambda _: create(pytorchjob("ml-jobs", container(securityContext={"privileged": True}))), STEP, STEPS),
    Row("add a capability", lambda _: create(pytorchjob("ml-jobs", container(securityContext={"capabilities": {"add": ["SYS_ADMIN"]}}))), STEP, STEPS),
    Row("share a node's processes", lambda _: create(pytorchjob("ml-jobs", hostPID=True)), STEP, STEPS),
    Row("preempt with a job", lambda _: create(pytorchjob("ml-jobs", priorityClassName="training-priority")), STEP, STEPS),
]
# fmt: on
