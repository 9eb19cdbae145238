"""Find faults in the Istio service mesh of a full Kubeflow install."""

import json
from collections.abc import Iterator
from typing import Any

from mlrack.doctor.finding import Finding, file_rule, rule
from mlrack.doctor.job_kinds import job_kind_name, training_runtime_of
from mlrack.doctor.layout import concerns_platform
from mlrack.doctor.snapshot import ClusterSnapshot, qualified_name
from mlrack.doctor.trials import jobs_in_file
from mlrack.kube.names import COMPONENT
from mlrack.kube.objects import annotations, dig, labels, namespace_of
from mlrack.tasks.common.mesh import lacks_sidecar

SIDECAR = "istio-proxy"
_NO_SIDECAR = '"sidecar.istio.io/inject": "false"'


@rule("sidecar-missing", rank=1000)
def sidecar_missing(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for pod in filter(lacks_sidecar, cluster.list_or_empty_if_refused("Pod")):
        yield Finding(
            qualified_name(pod),
            "It runs without Istio's sidecar, and so accepts any user name without checking it.",
            ["it started while the injector was missing"],
            "A deploy brings the injector back, and restarts the pod.",
            cluster.deploy_command(),
        )


@rule("sidecar-keeps-job", rank=1530, for_members=True)
def sidecar_keeps_job_running(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for pod in cluster.all("Pod"):
        statuses = dig(pod, "status", "containerStatuses") or []
        states = {status["name"]: status.get("state", {}) for status in statuses}
        proxy = states.pop(SIDECAR, {})
        done = states and all("terminated" in state for state in states.values())
        once = pod["spec"].get("restartPolicy") != "Always"
        if "running" in proxy and done and once and concerns_platform(cluster, pod):
            yield Finding(
                qualified_name(pod),
                "Its work is done, but Istio's sidecar keeps the pod, and so the job, Running.",
                [f"{', '.join(states)} ended, and {SIDECAR} runs"],
                'Give the pod template the annotation sidecar.istio.io/inject: "false".',
                cluster.kubectl("logs", "-c", next(iter(states)), on=pod),
            )


@file_rule("file-sidecar", rank=1620)
def job_file_would_get_sidecar(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for obj in filter(job_kind_name, jobs_in_file(cluster)):
        found = labels(namespace := cluster.get("Namespace", namespace_of(obj), ""))
        injection = found.get("istio-injection", "enabled" if "istio.io/rev" in found else "")
        # Such a team belongs to mlrack's own Kubeflow, whose Istio leaves the pods of jobs alone.
        is_exempt = found.get(COMPONENT) == "teams" and "owner" in annotations(namespace)
        if injection != "enabled" or is_exempt:
            continue
        # The opt-out annotation does nothing on the job itself. Each pod template must have it.
        opted_out = [_NO_SIDECAR in json.dumps(m) for m in _pod_template_metadata(obj.get("spec"))]
        if job_kind_name(obj) == "TrainJob":
            opted_out = [
                _NO_SIDECAR in json.dumps([obj.get("spec"), training_runtime_of(cluster, obj)[1]])
            ]
        if not all(opted_out):
            yield Finding(
                qualified_name(obj),
                "Istio would give its pods a sidecar, which can keep the job Running for ever.",
                [f"{namespace_of(obj)} has injection on, and a pod template does not opt out"],
                'Give each pod template the annotation sidecar.istio.io/inject: "false".',
                cluster.kubectl("get", "namespace", namespace_of(obj), "--show-labels"),
            )


def _pod_template_metadata(value: Any) -> Iterator[Any]:
    if dig(value, "spec", "containers") is not None:
        yield value.get("metadata")
    elif isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _pod_template_metadata(child)
