"""Inspect pods, and explain why one is not running in the kubelet's or the scheduler's words."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress

from mlrack.errors import MlrackError
from mlrack.kube.client import Client
from mlrack.kube.names import WORKLOADS
from mlrack.kube.objects import (
    Obj,
    Ref,
    condition,
    containers,
    creation_timestamp,
    dig,
    is_condition_true,
    is_deleted,
    name_of,
    namespace_of,
    owner_refs,
)
from mlrack.kube.restarts import configs_read_by_pod_spec
from mlrack.kube.wait import PendingReason
from mlrack.masking import mask_message, mask_text, with_only_confidential_values

#: The field selector for the pods that hold their resources.
UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"

_NEVER_STARTS = frozenset({"InvalidImageName", "ErrImageNeverPull"})
_REFUSED_PULLS = {"ImageInspectError", "RegistryUnavailable", "SignatureValidationFailed"}
PULL_FAILURES = _NEVER_STARTS | _REFUSED_PULLS | {"ErrImagePull", "ImagePullBackOff"}
_DUMP_LINES = 2000
_GO_DUMP = re.compile(
    r"^\n?goroutine \d.*:\n(.+\n\t.+\n)+"  # The runtime prints each goroutine's stack.
    r"|^(r\w+|[cfg]s) +0x\w+\n"  # It prints the registers too.
    r'|,"stacktrace":"([^"\\\n]|\\.)*"',  # A JSON logger adds a stack to each error's line.
    re.MULTILINE,
)
# Any other pull failure may be a temporary network fault.
_NO_SUCH_IMAGE = re.compile(
    r"not found|manifest unknown|unauthorized|access denied|does not exist|short.name", re.I
)


def pods_of(client: Client, workload: Obj) -> list[Obj]:
    """Return the workload's pods that are not terminating, newest first."""
    selector = dig(workload, "spec", "selector", "matchLabels", default={})
    if not selector:
        return []
    wanted = ",".join(f"{key}={value}" for key, value in selector.items())
    pods = client.list("v1", "Pod", workload["metadata"]["namespace"], labels=wanted)
    present = [pod for pod in pods if not is_deleted(pod)]
    return sorted(present, key=creation_timestamp, reverse=True)


def deployment_restart_function(
    client: Client, namespace: str, deployment: str
) -> Callable[[], None]:
    """Return a function that restarts the Deployment by deleting its pods.

    Unlike a rollout restart, deleting the pods leaves the Deployment as it was declared.
    """

    def restart() -> None:
        live = client.get("apps/v1", "Deployment", deployment, namespace)
        for pod in pods_of(client, live) if live else []:
            client.delete(pod)

    return restart


def has_ended(pod: Obj) -> bool:
    return dig(pod, "status", "phase") in ("Succeeded", "Failed")


def images_of(pod_or_template: Obj) -> list[str]:
    return [container.get("image", "") for container in containers(pod_or_template["spec"])]


def required_secrets_and_config_maps(
    spec: Obj, *, in_volumes: bool | None = None
) -> Iterator[tuple[str, str, str]]:
    """Yield (kind, name, key) for each Secret and ConfigMap that a pod needs in order to start.

    The key is None if the pod uses the whole object. `mounted=True` covers only volumes, and
    `mounted=False` only environment variables.
    """
    volumes = spec.get("volumes") or []
    files = [*volumes, *(s for v in volumes for s in dig(v, "projected", "sources", default=[]))]
    variables = [source for each in containers(spec) for source in each.get("envFrom") or []]
    variables += [v.get("valueFrom") for each in containers(spec) for v in each.get("env") or []]
    for source in {True: files, False: variables, None: files + variables}[in_volumes]:
        for kind, word in (("Secret", "secret"), ("ConfigMap", "configMap")):
            for found in filter(None, (dig(source, word + end) for end in ("", "Ref", "KeyRef"))):
                if not found.get("optional"):
                    yield kind, found.get("name") or found.get("secretName"), found.get("key")


def container_statuses(pod: Obj) -> list[Obj]:
    keys = ("initContainerStatuses", "containerStatuses")
    return [status for key in keys for status in dig(pod, "status", key, default=[])]


def terminated_container_states(pod: Obj) -> list[Obj]:
    """Return the `terminated` state of each of the pod's main containers that has ended."""
    statuses = dig(pod, "status", "containerStatuses", default=[])
    return [end for status in statuses if (end := dig(status, "state", "terminated"))]


def was_really_run(pod: Obj) -> bool:
    """Return False if a simulated node ended the pod without running it, and so left no log."""
    return all(end.get("reason") != "NotExecuted" for end in terminated_container_states(pod))


def why_waiting(container_status: Obj) -> str:
    """Return the reason why the container is waiting, or "" if it is running or has ended."""
    return str(dig(container_status, "state", "waiting", "reason", default=""))


def why_pod_is_not_ready(pod: Obj) -> PendingReason | None:
    """Return why the pod is not ready, or None if it is ready or has succeeded."""
    name, status = f"pod {name_of(pod)}", pod.get("status", {})
    if status.get("phase") == "Succeeded" or is_condition_true(pod, "Ready"):
        return None
    for container in container_statuses(pod):
        waiting = dig(container, "state", "waiting", default={})
        ended = dig(container, "state", "terminated", default={})
        reason, message = waiting.get("reason"), waiting.get("message", "")
        if reason and reason != "PodInitializing":
            absent = reason in PULL_FAILURES and bool(_NO_SUCH_IMAGE.search(message))
            hopeless = absent or reason in _NEVER_STARTS
            return PendingReason(
                _with_masked_detail(pod, f"{name} is in {reason}", message), hopeless
            )
        if ended.get("exitCode"):
            text = f"{name} exited with {ended['exitCode']} ({ended.get('reason', 'Error')})"
            return PendingReason(_with_masked_detail(pod, text, ended.get("message", "")))
    for container in dig(pod, "status", "initContainerStatuses", default=[]):
        if "running" in container["state"] and not is_condition_true(pod, "Initialized"):
            return PendingReason(f"{name} is at its init container {container['name']}")
    scheduled = condition(pod, "PodScheduled")
    if scheduled.get("status") == "False":
        text = f"{name} is {scheduled.get('reason')}"
        return PendingReason(_with_masked_detail(pod, text, scheduled.get("message")))
    phase = status.get("reason") or status.get("phase", "Pending")
    return PendingReason(
        _with_masked_detail(pod, f"{name} is {phase}, not ready", status.get("message"))
    )


def pod_and_its_secrets(pod: Obj, read: Callable[[Ref], Obj | None]) -> list[Obj]:
    """Return the pod and its readable Secrets, whose values must be masked in the pod's output."""
    found = [pod]
    for ref in configs_read_by_pod_spec(pod["spec"], namespace_of(pod)):
        with suppress(MlrackError):
            found += (
                [with_only_confidential_values(read(ref) or {})] if ref.kind == "Secret" else []
            )
    return found


def log_tail(client: Client, pod: Obj, container: str, lines: int) -> str:
    """Return the last lines of the container's log, without Go's stack dumps.

    A dump has hundreds of lines, which would push out the error that comes before it.
    """
    text = client.logs(name_of(pod), namespace_of(pod), container=container, tail=_DUMP_LINES)
    return "".join(_GO_DUMP.sub("", text).splitlines(keepends=True)[-lines:])


def has_unfinished_wait_init_container(pod: Obj) -> bool:
    """Return whether the pod has an unfinished init container that only waits for a service.

    The services of Kubeflow Pipelines wait for each other in such `wait-` containers.
    """
    starting = dig(pod, "status", "initContainerStatuses", default=[])
    return any(each["name"].startswith("wait-") and not each["ready"] for each in starting)


def log_lines(text: str) -> list[str]:
    """Split a log into its non-blank lines, with secrets masked.

    Escaped newlines are expanded, because Go's loggers write a multi-line message as one line.
    """
    lines = mask_text(text).replace("\\n", "\n").replace('\\"', '"').splitlines()
    return [line for line in lines if line.strip()]


def event_last_seen_time(event: Obj) -> str:
    times = (dig(event, "series", "lastObservedTime"), event.get("lastTimestamp"))
    return str(next(filter(None, times), creation_timestamp(event)))


def _with_masked_detail(pod: Obj, text: str, detail: str | None) -> str:
    return f"{text}: {mask_message(detail, pod)}" if detail else text


def workload_of(pod: Obj) -> Ref | None:
    """Return the Deployment, StatefulSet or DaemonSet that controls the pod, if any."""
    for owner in owner_refs(pod):
        if owner["kind"] == "ReplicaSet":
            return Ref("apps", "Deployment", namespace_of(pod), owner["name"].rpartition("-")[0])
        if owner["kind"] in WORKLOADS:
            return Ref("apps", owner["kind"], namespace_of(pod), owner["name"])
    return None
