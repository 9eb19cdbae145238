"""What is wrong with the objects of a job's file, which are `cluster.documents`."""

import copy
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mlrack.doctor.finding import Finding, rule
from mlrack.doctor.jobs import JOB_KINDS, kind_of, runtime_of
from mlrack.doctor.layout import QUEUE_LABEL
from mlrack.doctor.quota import can_borrow, demand, excess, nominal
from mlrack.doctor.rules.admission import webhook_in
from mlrack.doctor.rules.queueing import queue_missing
from mlrack.doctor.rules.queues import INTEGRATIONS
from mlrack.doctor.runtimes import runtime_faults, runtime_missing, uses_volcano
from mlrack.doctor.snapshot import ClusterSnapshot, subject
from mlrack.kube.objects import Obj, condition, dig, labels, name_of, namespace_of, pod_specs
from mlrack.kube.transport import ApiError

_NO_SIDECAR = '"sidecar.istio.io/inject": "false"'


def _mend(train_job: Obj) -> Iterator[tuple[str, str, str]]:
    """Corrects the usual slips in place, and gives the cause, evidence and remedy of each."""
    trainer = dig(train_job, "spec", "trainer")
    processes = dig(trainer, "numProcPerNode")
    if isinstance(processes, str) and processes.isascii() and processes.isdigit():
        trainer["numProcPerNode"] = int(processes)
        evidence = f'spec.trainer.numProcPerNode is "{processes}"'
        yield "numProcPerNode must be an integer.", evidence, "Write it without quotes."
    resources = dig(trainer, "resourcesPerNode")
    known = {"requests", "limits", "claims"}
    if isinstance(resources, dict) and (stray := resources.keys() - known):
        trainer["resourcesPerNode"] = {k: v for k, v in resources.items() if k not in stray}
        evidence = f"spec.trainer.resourcesPerNode has {', '.join(sorted(stray))}"
        cause = "Amounts in resourcesPerNode belong under requests or limits."
        yield cause, evidence, "Put cpu and memory under requests, and GPUs under limits."
    if dig(train_job, "spec", "model") is not None:
        del train_job["spec"]["model"]
        remedy = "Remove it. A model to download goes in spec.initializer.model."
        yield "A TrainJob has no field spec.model.", "spec.model is set", remedy


def _refusal(cluster: ClusterSnapshot, obj: Obj) -> ApiError | None:
    """Of the object without its slips, so that one run shows whatever else is wrong."""

    def attempt() -> list[ApiError]:
        mended = copy.deepcopy(obj)
        if kind_of(obj) == "TrainJob":
            list(_mend(mended))
        try:
            cluster.client.create(mended, dry_run=True)
        except ApiError as error:
            return [error]
        return []

    served = cluster.client.resource(obj["apiVersion"], obj["kind"])
    return next(iter(cluster.once(("dry run", id(obj)), attempt)), None) if served else None


def _jobs(cluster: ClusterSnapshot, kind: str = "") -> Iterator[Obj]:
    """Those that the API server could read: the fields of others may be of any type."""
    for obj in cluster.documents:
        if kind_of(obj) and kind in ("", kind_of(obj)) and cluster.serves(kind_of(obj)):
            error = _refusal(cluster, obj)
            message = error.message if error else ""
            if "cannot be handled" not in message or "unknown field" in message:
                yield obj


def _in_file(cluster: ClusterSnapshot, name: str) -> bool:
    return name in map(subject, cluster.documents)


@rule("trainjob-slip")
def trainjob_slip(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for obj in cluster.documents:
        slips = _mend(copy.deepcopy(obj)) if kind_of(obj) == "TrainJob" else ()
        for cause, evidence, remedy in slips:
            field = "trainjob.spec" + (".trainer" if "spec.trainer" in evidence else "")
            command = cluster.kubectl("explain", field)
            yield Finding(subject(obj), cause, [evidence], remedy, command)


@rule("file-refused")
def file_refused(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for obj in cluster.documents:
        if not cluster.client.resource(obj["apiVersion"], obj["kind"]):
            yield Finding(
                subject(obj),
                f"The cluster has no {obj['kind']} in {obj['apiVersion']}.",
                ["the API server does not list it"],
                "Correct apiVersion and kind, or install the component.",
                cluster.kubectl("api-resources"),
                needs=[JOB_KINDS.get(kind_of(obj), "")],
            )
        elif error := _refusal(cluster, obj):
            exists = error.reason == "AlreadyExists"
            unborn = error.status == 404 and _in_file(cluster, f"Namespace/{namespace_of(obj)}")
            if unborn or (error.status == 403 and "cannot create resource" in error.message):
                cluster.could_not_check(f"No dry run of {subject(obj)}: {error.message}")
            elif not exists or kind_of(obj):
                # Trainer's webhook refuses a missing runtime too, in more words.
                lacking = "must be created" in error.message
                runtime = [f"runtime of {subject(obj)}"] if lacking else []
                if not (runtime and _in_file(cluster, runtime_of(cluster, obj)[0])):
                    yield Finding(
                        subject(obj),
                        "A job of that name exists." if exists else "The API server refuses it.",
                        [error.message],
                        "Delete that one, or rename this." if exists else "Correct what it names.",
                        cluster.kubectl("get", on=obj)
                        if exists
                        else cluster.kubectl(
                            "explain", obj["kind"], f"--api-version={obj['apiVersion']}"
                        ),
                        needs=[*filter(None, [webhook_in(error.message)]), *runtime],
                    )


@rule("file-runtime")
def file_runtime(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for obj in _jobs(cluster, "TrainJob"):
        if not _in_file(cluster, runtime_of(cluster, obj)[0]):
            for found in runtime_missing(cluster, obj):
                yield replace(found, breaks=[f"runtime of {subject(obj)}"])
            yield from runtime_faults(cluster, obj)
    for obj in cluster.documents:
        for name in {str(spec.get("runtimeClassName") or "") for spec in pod_specs(obj)} - {""}:
            if obj["kind"] != "Pod" and not cluster.find("RuntimeClass", name):
                yield Finding(
                    subject(obj),
                    f"The RuntimeClass {name} does not exist, so its pods would be refused.",
                    [f"a pod says runtimeClassName: {name}"],
                    "With CDI, GPU pods need no runtimeClassName.",
                    cluster.kubectl("get", "runtimeclass"),
                )


@rule("file-queue", "kueue")
def file_queue(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for obj in _jobs(cluster):
        queue, namespace = dig(obj, "metadata", "labels", QUEUE_LABEL), namespace_of(obj)
        if kind_of(obj) not in INTEGRATIONS or _in_file(cluster, f"LocalQueue/{namespace}/{queue}"):
            continue
        if not queue:
            yield from _unlabelled(cluster, obj)
        elif missing := queue_missing(cluster, obj, str(queue)):
            yield missing
        else:
            yield from _unfit(cluster, obj, cluster.find("LocalQueue", queue, namespace) or {})


def _unlabelled(cluster: ClusterSnapshot, obj: Obj) -> Iterator[Finding]:
    here = [name_of(q) for q in cluster.all("LocalQueue") if namespace_of(q) == namespace_of(obj)]
    misplaced = QUEUE_LABEL in json.dumps(obj)
    # Volcano has a queue of its own.
    gang = any(spec.get("schedulerName") == "volcano" for spec in pod_specs(obj)) or (
        kind_of(obj) == "TrainJob" and uses_volcano(runtime_of(cluster, obj)[1])
    )
    if misplaced or not gang:
        yield Finding(
            subject(obj),
            "It names no queue, so it would bypass Kueue and its quota.",
            [
                f"metadata.labels lacks {QUEUE_LABEL}"
                + (", which is elsewhere" if misplaced else "")
            ],
            f"Give the job itself the label {QUEUE_LABEL}: {here[0] if here else 'QUEUE'}.",
            cluster.kubectl("get", "localqueues.kueue.x-k8s.io", "-A"),
        )


def _unfit(cluster: ClusterSnapshot, obj: Obj, local: Obj) -> Iterator[Finding]:
    if (active := condition(local, "Active")).get("status") == "False":
        yield Finding(
            subject(obj),
            f"Its queue {name_of(local)} is not Active.",
            [active.get("message", "")],
            "See why the queue is not.",
            cluster.kubectl("describe", on=local),
            needs=[subject(local)],
        )
    wanted = dig(local, "spec", "clusterQueue")
    queue = next((q for q in cluster.readable("ClusterQueue") if name_of(q) == wanted), None)
    error = _refusal(cluster, obj)
    if not queue or can_borrow(queue) or (error and error.reason != "AlreadyExists"):
        return
    try:
        over = excess(demand(_pod_sets(obj)), nominal(queue))
    except ValueError as fault:  # The CRDs of jobs take any text for an amount.
        over = [str(fault)]
    if over:
        yield Finding(
            subject(obj),
            "It asks for more than its queue's whole quota, so it would never be admitted.",
            over,
            "Ask for less, or raise the quota in cluster_queues.",
            cluster.kubectl("describe", on=queue),
            needs=[subject(queue)],
        )


def _pod_sets(obj: Obj) -> Iterator[tuple[int, Obj]]:
    spec: Any = obj.get("spec") or {}
    if trainer := spec.get("trainer"):
        container = {"resources": trainer.get("resourcesPerNode")}
        yield trainer.get("numNodes") or 1, {"containers": [container]}
    for replicas in (spec.get("pytorchReplicaSpecs") or spec.get("tfReplicaSpecs") or {}).values():
        yield dig(replicas, "replicas", default=1), dig(replicas, "template", "spec", default={})
    for job in spec.get("replicatedJobs") or []:
        for count, pod in _pod_sets(job.get("template") or {}):
            yield count * dig(job, "replicas", default=1), pod
    if pod := dig(spec, "template", "spec"):
        yield dig(spec, "parallelism", default=1), pod


@rule("file-sidecar")
def file_sidecar(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for obj in _jobs(cluster):
        found = labels(cluster.get("Namespace", namespace_of(obj), ""))
        injection = found.get("istio-injection", "enabled" if "istio.io/rev" in found else "")
        if injection != "enabled":
            continue
        # On the job itself the annotation does nothing: it must be on each pod template.
        opted_out = [_NO_SIDECAR in json.dumps(m) for m in _template_metadata(obj.get("spec"))]
        if kind_of(obj) == "TrainJob":
            opted_out = [_NO_SIDECAR in json.dumps([obj.get("spec"), runtime_of(cluster, obj)[1]])]
        if not all(opted_out):
            yield Finding(
                subject(obj),
                "Istio would give its pods a sidecar, which can keep the job Running for ever.",
                [f"{namespace_of(obj)} has injection on, and a pod template does not opt out"],
                'Give each pod template the annotation sidecar.istio.io/inject: "false".',
                cluster.kubectl("get", "namespace", namespace_of(obj), "--show-labels"),
            )


def _template_metadata(value: Any) -> Iterator[Any]:
    if dig(value, "spec", "containers") is not None:
        yield value.get("metadata")
    elif isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _template_metadata(child)
