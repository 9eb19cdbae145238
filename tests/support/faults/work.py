"""Faults of users' pods and jobs."""

from tests.support.faults import fault
from tests.support.faults.platform import refuse_pods
from tests.support.stage import (
    POD,
    conditions,
    crashing,
    failed,
    owned_by,
    unschedulable,
    waiting,
)

QUEUE = "kueue.x-k8s.io/queue-name"
UNPLACED = {"nodeName": None}
RUNNING = {"phase": "Running", **conditions("Ready", True)}
GANG = "torch-distributed-volcano"


def pytorchjob(stage, queue="gpu-queue", suspend=True, **options):
    template = {"spec": {"containers": [{"name": "pytorch", "image": "example.com/work:1"}]}}
    spec = {"pytorchReplicaSpecs": {"Master": {"template": template}}}
    spec["runPolicy"] = {"suspend": suspend}
    labels = {QUEUE: queue} if queue else None
    return stage.add("PyTorchJob", "train", "ml-jobs", labels=labels, spec=spec, **options)


def workload(stage, status, gpus=1):
    limits = {"resources": {"limits": {"nvidia.com/gpu": gpus}}}
    template = {"spec": {"containers": [POD["containers"][0] | limits]}}
    spec = {"queueName": "gpu-queue", "podSets": [{"name": "a", "count": 1, "template": template}]}
    owner = {"ownerReferences": owned_by(pytorchjob(stage))}
    stage.add("Workload", "pytorchjob-train", "ml-jobs", meta=owner, spec=spec, status=status)


def pending(message):
    return conditions("QuotaReserved", False, "Pending", message)


def trainjob(stage, runtime):
    return stage.add("TrainJob", "train", "ml-jobs", spec={"runtimeRef": {"name": runtime}})


def member(stage, job, name="train-0", scheduler="volcano", status=RUNNING, **spec):
    meta = {"ownerReferences": owned_by(job)}
    meta["annotations"] = {"scheduling.k8s.io/group-name": "train"}
    stage.pod(name, meta=meta, spec={"schedulerName": scheduler, **spec}, status=status)


def gang(stage, pods=2, status=None, **spec):
    job = trainjob(stage, GANG)
    owner = {"ownerReferences": owned_by(job)}
    stage.add(
        "PodGroup", "train", "ml-jobs", meta=owner, spec={"minMember": 2, **spec}, status=status
    )
    for number in range(pods):
        member(stage, job, f"train-{number}", status=unschedulable("not ready"), **UNPLACED)


@fault("runtime-class-missing", "RuntimeClass gone")
def pods_refused_for_it(stage):
    refuse_pods(stage, 'pods "work" is forbidden: pod rejected: RuntimeClass "gone" not found')


@fault("runtime-handler-missing", "lacks the handler")
def unknown_to_the_runtime(stage):
    pod = stage.pod(spec={"runtimeClassName": "nvidia"}, status=waiting("ContainerCreating"))
    stage.event(pod, "FailedCreatePodSandBox", 'no runtime for "nvidia" is configured')


@fault("cdi-unresolvable", "/var/run/cdi")
def no_description(stage):
    stage.pod(status=waiting("CreateContainerError", "unresolvable CDI devices nvidia.com/gpu=0"))


@fault("cuda-failed", "nvidia-smi")
def driver_too_old(stage):
    stage.pod(gpus=1, status=failed("CUDA driver version is insufficient for CUDA runtime version"))


@fault("no-gpu", "no node has more than 4")
def too_many(stage):
    stage.pod(gpus=5, spec=UNPLACED, status=unschedulable("2 Insufficient nvidia.com/gpu."))


@fault("gpus-busy", "Pod/ml-jobs/holder holds GPUs on gpu-1")
def held(stage):
    stage.pod("holder", gpus=4, status=RUNNING)
    stage.pod(gpus=4, spec=UNPLACED, status=unschedulable("2 Insufficient nvidia.com/gpu."))


@fault("image-short-name", "no registry")
def on_crio(stage):
    stage.pod(status=waiting("ImageInspectError", "short name mode is enforcing"))


@fault("image-pull", "cannot reach the registry")
def no_route(stage):
    stage.pod(status=waiting("ErrImagePull", "dial tcp: lookup example.com: no such host"))


@fault("run-as-root-refused", "Argo's executor")
def pipeline_step(stage):
    said = "container has runAsNonRoot and image will run as root"
    stage.pod(status=waiting("CreateContainerConfigError", said, container="init"))


@fault("config-missing", "Secret keys")
def no_secret(stage):
    stage.pod(status=waiting("CreateContainerConfigError", 'secret "keys" not found'))


@fault("python-missing", "base_image")
def plain_image(stage):
    stage.pod(status=failed("sh: 1: python3: not found"))


@fault("api-unreachable-from-pod", "kube-proxy")
def no_dns(stage):
    stage.pod(status=failed("Temporary failure in name resolution"))


@fault("inotify-exhausted", "sysctl fs.inotify")
def without_ssh(stage):
    stage.pod(status=crashing("failed to create watcher: too many open files"))


@fault("out-of-memory", "memory limit")
def killed(stage):
    stage.pod(status=crashing(reason="OOMKilled"))


@fault("shared-memory", "/dev/shm")
def data_loader(stage):
    stage.pod(status=failed("DataLoader worker (pid 41) is killed by signal: Bus error."))


@fault("pod-failed", "exited with 1")
def and_so_its_job(stage):
    job = pytorchjob(stage, queue=None, suspend=False, status=conditions("Failed", True))
    member(stage, job, status=failed())


@fault("pod-unschedulable", "untolerated taint")
def taint(stage):
    stage.pod(spec=UNPLACED, status=unschedulable("3 node(s) had untolerated taint"))


@fault("pod-stuck", "nobody does not schedule it")
def unknown_scheduler(stage):
    stage.pod(spec={**UNPLACED, "schedulerName": "nobody"})
    stage.later = 600


@fault("job-queue-missing", "the queue gpu-qeue")
def misspelt(stage):
    pytorchjob(stage, "gpu-qeue")


@fault("job-not-queued", "stays suspended")
def no_workload(stage):
    pytorchjob(stage)
    stage.later = 600


@fault("resource-not-in-queue", "ephemeral-storage")
def not_covered(stage):
    workload(stage, pending("resource ephemeral-storage unavailable in ClusterQueue"))


@fault("job-too-large", "asks for 9 of nvidia.com/gpu; the queue has 8")
def over_the_quota(stage):
    workload(stage, pending("insufficient quota for nvidia.com/gpu"), gpus=9)


@fault("waiting-for-quota", "waits in the queue")
def queue_full(stage):
    workload(stage, pending("insufficient unused quota for nvidia.com/gpu, 1 more needed"))


@fault("workload-not-admitted", "doesn't match ClusterQueue selector")
def wrong_namespace(stage):
    workload(stage, pending("Workload namespace doesn't match ClusterQueue selector"))


@fault("workload-not-admitted", "run for its 60 seconds")
def past_its_run_time(stage):
    workload(stage, conditions("Evicted", True, "DeactivatedDueToMaximumExecutionTimeExceeded"))
    spec = {"active": False, "maximumExecutionTimeSeconds": 60}
    stage.client.patch(stage.get("Workload", "pytorchjob-train", "ml-jobs"), {"spec": spec})


@fault("admitted-but-suspended", "cannot start it")
def never_resumed(stage):
    both = [conditions(name, True)["conditions"][0] for name in ("QuotaReserved", "Admitted")]
    workload(stage, {"conditions": both})
    stage.later = 600


@fault("runtime-missing", "ClusterTrainingRuntime/torch")
def misspelt_runtime(stage):
    trainjob(stage, "torch")


@fault("runtime-wrong", "no pod says schedulerName: volcano")
def as_the_hand_recipe_has_it(stage):
    spec = stage.get("ClusterTrainingRuntime", "torch-distributed")["spec"]
    stage.add("ClusterTrainingRuntime", "mine", spec=spec | {"podGroupPolicy": {"volcano": {}}})
    member(stage, trainjob(stage, "mine"), scheduler="default-scheduler")


@fault("default-scheduler", "does no gang scheduling")
def made_before_the_runtime_was_mended(stage):
    member(stage, trainjob(stage, GANG), scheduler="default-scheduler")


@fault("podgroup-missing", "restart Trainer")
def none_made(stage):
    member(stage, trainjob(stage, GANG), status=None, **UNPLACED)
    stage.later = 600


@fault("podgroup-queue", "Queue gone does not exist")
def unknown_queue(stage):
    gang(stage, queue="gone")


@fault("podgroup-queue", "capability")
def over_capability(stage):
    stage.change(stage.get("Queue", "default"), {"spec": {"capability": {"cpu": 1}}})
    gang(stage, minResources={"cpu": 2})


@fault("gang-waiting", "minMember is 2, and it has 1")
def short_of_members(stage):
    gang(stage, pods=1)
    stage.later = 120


@fault("gang-waiting", "no room for the whole gang")
def no_room(stage):
    gang(stage, status=conditions("Unschedulable", True, message="1/2 tasks in gang unschedulable"))


@fault("sidecar-keeps-job", "sidecar.istio.io/inject")
def istio(stage):
    status = failed() | {"phase": "Running"}
    (done,) = status["containerStatuses"]
    done["state"]["terminated"]["exitCode"] = 0
    status["containerStatuses"].append(done | {"name": "istio-proxy", "state": {"running": {}}})
    stage.pod(spec={"restartPolicy": "Never"}, status=status)


@fault("job-failed", "deadline")
def with_its_pods_gone(stage):
    pytorchjob(stage, status=conditions("Failed", True, message="it passed its deadline"))


@fault("job-suspended", '"runPolicy":{"suspend":false}')
def in_no_queue(stage):
    pytorchjob(stage, queue=None)


@fault("job-without-pods", "made no pod")
def controller_idle(stage):
    pytorchjob(stage, queue=None, suspend=False)
    stage.later = 600
