"""Build the test workloads. Each ends by itself and downloads nothing but its image."""

import json
import re
from pathlib import Path
from typing import Any

from mlrack.images import fully_qualified_image
from mlrack.kube.nodes import taints
from mlrack.kube.objects import Obj, name_of, pod_specs
from mlrack.settings.queues import GPU
from mlrack.settings.rdma import RDMA
from mlrack.site import Site
from mlrack.tasks.common.apis import KUEUE_API, QUEUE_LABEL
from mlrack.tasks.common.gpus import gpu_resources
from mlrack.tasks.common.marks import taints_to_tolerate, with_missing_tolerations
from mlrack.tasks.gpu_operator.nodes import gpu_nodes
from mlrack.tasks.gpu_operator.support import pytorch_cuda_version_for

#: The prefix of every test object's name.
PREFIX = "mlrack-verify"
#: The label on every object that the suite creates. The cleanup deletes whatever has it.
LABEL = "mlrack/verify"
PASSED = "Test PASSED"
TORCH_RUNTIME, GANG_RUNTIME = "torch-distributed", "torch-distributed-volcano"

_SCRIPTS = Path(__file__).parents[1] / "templates" / "workloads"
_REQUESTS = {"cpu": "100m", "memory": "512Mi"}


class WorkloadManifests:
    def __init__(self, site: Site, token: str = "0", *, without_kueue: bool = False) -> None:
        """Choose the test workloads' namespace, queue and image. `token` makes names unique."""
        self._site, self._settings, self._token = site, site.settings, token
        settings = self._settings
        first = next(iter(settings.local_queues), None) if site.is_enabled("kueue") else None
        self.namespace = (first and first.namespace) or settings.queue_namespace
        self.queue = first.name if first else None
        # If this run leaves Kueue out, its LocalQueue may not exist. If the queue does exist, the
        # jobs still go through it.
        doubted = first.name if first and without_kueue else None
        if doubted and not site.live.get(KUEUE_API, "LocalQueue", doubted, self.namespace):
            self.queue = None
        if not self.queue and not site.live.get("v1", "Namespace", self.namespace):
            self.namespace = "default"
        self._taints = taints_to_tolerate(site.nodes_with_settings())
        cuda, named = (
            pytorch_cuda_version_for(gpu_nodes(site)),
            "verify_torch_image" in settings.model_fields_set,
        )
        #: Whether the PyTorch image is taken to suit all GPUs. It is false if the site names no
        #: image and no single default image supports all its GPU generations.
        self.torch_fits = named or cuda is not None
        self._torch_image = settings.verify_torch_image
        if cuda and not named:
            self._torch_image = re.sub(r"cuda[\d.]+", f"cuda{cuda}", self._torch_image)

    def priority_class(self) -> Obj:
        template = "workloads/priority-class.yaml.j2"
        return self._site.render(template, name=PREFIX, labels={LABEL: "true"})[0]

    def minimal_pod(self) -> Obj:
        image = self._settings.verify_shell_image
        return self._render_test_object("shell", "pod", image=image, command=["echo", PASSED])

    def vectoradd_pod(self, node: Obj, purpose: str) -> Obj:
        keys = sorted({taint["key"] for taint in taints(node) if taint["effect"] == "NoSchedule"})
        return self._render_test_object(
            "cuda-vectoradd",
            purpose,
            gpu=True,
            image=self._settings.gpu_check_image,
            node=name_of(node),
            resource=next(iter(gpu_resources(node)), GPU),
            tolerations=[
                {"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in keys
            ],
        )

    def nvidia_smi_pod(self, node: Obj) -> Obj:
        pod = self.vectoradd_pod(node, "nvidia-smi")
        pod["spec"]["containers"][0].update(name="nvidia-smi", command=["nvidia-smi", "-L"])
        return pod

    def network_probe(self, node: Obj, index: int) -> Obj:
        pod = self._render_test_object(
            "network-probe",
            f"network-{index}",
            image=self._settings.verify_shell_image,
            command=network_probe_command("serve"),
            node=name_of(node),
        )
        # The tests begin only when the slowest node's pod has started or timed out.
        pod["spec"]["activeDeadlineSeconds"] += 3600
        return pod

    def network_policy(self, open_ports: list[int]) -> Obj:
        return self._render_test_object("network-policy", "network", ports=open_ports)

    def pytorchjob(self, purpose: str = "pytorchjob", gpus: int = 1) -> Obj:
        device = "cuda" if gpus else "cpu"
        return self._render_test_object(
            "pytorchjob",
            purpose,
            queued=True,
            gpu=bool(gpus),
            image=self._torch_image,
            command=["python", "-c", _read_workload_script("train_torch"), device, "1"],
            resources={"requests": _REQUESTS, **({"limits": {GPU: gpus}} if gpus else {})},
        )

    def trainjob(self, purpose: str = "trainjob", gpus: int = 1) -> Obj:
        resources = {"requests": _REQUESTS, "limits": {GPU: gpus}}
        return self._render_trainjob(purpose, TORCH_RUNTIME, "cuda", 1, resources, queued=True)

    def gang_scheduled_trainjob(self, *, on_gpus: bool = False) -> Obj:
        """Return a two-node TrainJob that Volcano gang-schedules.

        Its ranks communicate through gloo, which unlike NCCL lets two ranks share a GPU.
        """
        resources = {"requests": _REQUESTS, **({"limits": {GPU: 1}} if on_gpus else {})}
        device = "cuda" if on_gpus else "cpu"
        return self._render_trainjob("gang", GANG_RUNTIME, device, 2, resources, queued=False)

    def all_reduce_trainjob(self, backend: str) -> Obj:
        """Return a TrainJob that names a runtime of its own. The backend is "nccl" or "gloo"."""
        gpus = self._settings.verify_all_reduce_gpus if backend == "nccl" else 0
        limits = {GPU: str(gpus), **({RDMA: "1"} if self._settings.rdma_enabled else {})}
        program = ["python", "-c", _read_workload_script("all_reduce"), backend]
        job = self._render_test_object(
            "trainjob",
            "all-reduce",
            queued=True,
            runtime="",
            image=self._torch_image,
            command=["torchrun", "--no-python", *program],
            nodes=self._settings.verify_all_reduce_nodes,
            # Kueue's update would drop an empty map, and Trainer refuses any change to this field.
            resources={"requests": _REQUESTS, **({"limits": limits} if gpus else {})},
        )
        job["spec"]["runtimeRef"] = {"kind": "TrainingRuntime", "name": name_of(job)}
        job["spec"]["trainer"]["numProcPerNode"] = gpus or 1
        return job

    def volume_claim(self) -> Obj:
        return self._render_test_object("claim", "claim")

    def tfjob_writing_to_claim(self, claim: str) -> Obj:
        script = 'python -c "$0" >"$1" && cat "$1" || { cat "$1"; rm -f "$1"; exit 1; }'
        command = [
            "sh",
            "-c",
            script,
            _read_workload_script("train_tensorflow"),
            self._log_path_on_claim,
        ]
        return _with_claim_mounted(self._render_tfjob("writer", {"Worker": 1}, command), claim)

    def pod_writing_to_claim(self, claim: str) -> Obj:
        command = ["sh", "-c", 'echo "$1" >"$0" && cat "$0"', self._log_path_on_claim, PASSED]
        image = self._settings.verify_shell_image
        pod = self._render_test_object("shell", "pod-writer", image=image, command=command)
        return _with_claim_mounted(pod, claim)

    def pod_reading_from_claim(self, claim: str, node_to_avoid: str) -> Obj:
        """Return a pod that prints and removes the file that a test workload wrote to the claim.

        The pod runs on a node other than `node_to_avoid` if the claim allows that.
        """
        command = ["sh", "-c", 'cat "$0" && rm "$0"', self._log_path_on_claim]
        image = self._settings.verify_shell_image
        pod = _with_claim_mounted(
            self._render_test_object("shell", "reader", image=image, command=command), claim
        )
        elsewhere = {"key": "metadata.name", "operator": "NotIn", "values": [node_to_avoid]}
        wish = {"weight": 100, "preference": {"matchFields": [elsewhere]}}
        preferred = "preferredDuringSchedulingIgnoredDuringExecution"
        pod["spec"]["affinity"] = {"nodeAffinity": {preferred: [wish]}}
        return pod

    def distributed_tfjob(self) -> Obj:
        command = ["python", "-c", _read_workload_script("train_tensorflow")]
        return self._render_tfjob("tfjob", {"PS": 1, "Worker": 2}, command)

    def pipeline_spec(self, job: Obj | None) -> Obj:
        """Return a pipeline of one step, which submits the job, if any, and waits for it."""
        spec = self._site.render(
            "workloads/pipeline.yaml.j2",
            name=PREFIX,
            image=fully_qualified_image(
                self._settings.verify_python_image, self._settings.image_registry
            ),
            script=f"print({PASSED!r})" if job is None else _read_workload_script("submit_job"),
            job=json.dumps(job),
        )
        return spec[0]

    @property
    def _log_path_on_claim(self) -> str:
        return f"/data/{PREFIX}-{self._token}.log"

    def _render_trainjob(
        self, purpose: str, runtime: str, device: str, nodes: int, resources: Obj, *, queued: bool
    ) -> Obj:
        train = ["python", "-c", _read_workload_script("train_torch"), device, str(nodes)]
        return self._render_test_object(
            "trainjob",
            purpose,
            queued=queued,
            runtime=runtime,
            image=self._torch_image,
            command=["torchrun", "--no-python", *train],
            nodes=nodes,
            resources=resources,
        )

    def _render_tfjob(self, purpose: str, replicas: dict[str, int], command: list[str]) -> Obj:
        values = {"replicas": replicas, "command": command, "resources": {"requests": _REQUESTS}}
        image = self._settings.verify_tensorflow_image
        return self._render_test_object(
            "tfjob", purpose, queued=True, gpu=False, image=image, **values
        )

    def _render_test_object(
        self, template: str, purpose: str, *, queued: bool = False, gpu: bool = False, **values: Any
    ) -> Obj:
        [obj] = self._site.render(
            f"workloads/{template}.yaml.j2",
            name=f"{PREFIX}-{purpose}-{self._token}",
            namespace=self.namespace,
            labels={LABEL: "true", **({QUEUE_LABEL: self.queue} if queued and self.queue else {})},
            **values,
        )
        for spec in pod_specs(obj):
            self.adjust_test_pod(spec, gpu=gpu)
        self._site.adjust_images([obj])
        return obj

    def adjust_test_pod(self, spec: Obj, *, gpu: bool) -> None:
        """Give a pod spec the priority, deadline and tolerations of a test workload."""
        # The pod's deadline frees its resources if this run is killed. It is later than
        # `verify_timeout`, so the check times out first.
        deadline = self._settings.verify_timeout + 60
        spec.update(priorityClassName=PREFIX, activeDeadlineSeconds=deadline)
        spec["tolerations"] = with_missing_tolerations(self._taints, spec.get("tolerations") or [])
        if gpu and self._settings.verify_runtime_class:
            spec["runtimeClassName"] = self._settings.verify_runtime_class


def workloads_for_image_list(site: Site) -> list[Obj]:
    """Return objects that name every image which the suite may pull with these settings."""
    workloads = WorkloadManifests(site)
    objects = [
        workloads.minimal_pod(),
        workloads.vectoradd_pod({"metadata": {"name": "any"}}, "vectoradd"),
    ]
    if site.is_enabled("trainer_v1"):
        objects += [workloads.pytorchjob(), workloads.distributed_tfjob()]
    if site.is_enabled("trainer_v2"):
        objects.append(workloads.trainjob())
    if site.is_enabled("pipelines") and (
        site.is_enabled("trainer_v1") or site.is_enabled("kubeflow")
    ):
        step = workloads.pipeline_spec({})["deploymentSpec"]["executors"]["exec-submit"][
            "container"
        ]
        objects.append({**workloads.minimal_pod(), "spec": {"containers": [step]}})
    return objects


def network_probe_command(*arguments: str) -> list[str]:
    """Return the command that calls a function of network_probe.sh."""
    return ["sh", "-c", (_SCRIPTS / "network_probe.sh").read_text(), "probe", *arguments]


def _read_workload_script(name: str) -> str:
    return (_SCRIPTS / f"{name}.py").read_text()


def _with_claim_mounted(obj: Obj, claim: str) -> Obj:
    for spec in pod_specs(obj):
        spec["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]
        spec["containers"][0]["volumeMounts"] = [{"name": "data", "mountPath": "/data"}]
    return obj
