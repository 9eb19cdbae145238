"""Collect the events and logs that explain why a test workload failed."""

from collections.abc import Iterable, Iterator

from mlrack.errors import MlrackError
from mlrack.kube.client import Client
from mlrack.kube.objects import Obj, Ref, creation_timestamp, dig, name_of, namespace_of, of_kind
from mlrack.kube.pod_faults import CANNOT_BE_MADE
from mlrack.kube.pods import container_statuses, why_pod_is_not_ready, why_waiting
from mlrack.masking import mask_message

_EVENTS, _LOG_LINES, _PODS = 12, 15, 3
# The kubelet would retry these errors for ever, but a check can fail at the first one.
_CANNOT_START = CANNOT_BE_MADE | {"ErrImagePull", "ImagePullBackOff"}
_NO_HANDLER = ("no runtime for", "failed to find runtime handler")


def events_of(client: Client, objects: Iterable[Obj]) -> list[Obj]:
    """Return the Events about the objects, oldest first."""
    refs = {(ref.kind, ref.namespace, ref.name) for ref in map(Ref.of, objects)}
    events = [
        event
        for namespace in {namespace for _, namespace, _ in refs if namespace}
        for event in client.list("v1", "Event", namespace)
        if (event["involvedObject"].get("kind"), namespace, event["involvedObject"].get("name"))
        in refs
    ]
    return sorted(events, key=creation_timestamp)


def why_pod_cannot_start(client: Client, pod: Obj) -> str:
    """Return why the pod cannot start, or "" if it is running or may still start."""
    waiting = set(map(why_waiting, container_statuses(pod)))
    trouble = why_pod_is_not_ready(pod)
    if trouble and (trouble.hopeless or waiting & _CANNOT_START):
        return trouble.reason
    if "ContainerCreating" in waiting:
        name, namespace = name_of(pod), namespace_of(pod)
        wanted = f"involvedObject.name={name},reason=FailedCreatePodSandBox"
        for event in client.list("v1", "Event", namespace, fields=wanted):
            if any(words in event.get("message", "") for words in _NO_HANDLER):
                return f"pod {name} has a RuntimeClass that its node lacks: {event['message']}"
    return ""


def log_of(client: Client, pod: Obj, lines: int = 200) -> str:
    """Return the end of the log of the pod's main container.

    Argo names that container `main`, and all other controllers put it first.
    """
    names = [container["name"] for container in pod["spec"]["containers"]]
    container = "main" if "main" in names else names[0]
    return client.logs(name_of(pod), namespace_of(pod), container=container, tail=lines)


def describe_events_and_logs(client: Client, objects: list[Obj]) -> str:
    return mask_message("\n".join(_event_and_log_lines(client, objects)), objects)


def _event_and_log_lines(client: Client, objects: list[Obj]) -> Iterator[str]:
    events = [event for event in events_of(client, objects) if event.get("message")]
    if events:
        yield "Events:"
    for event in events[-_EVENTS:]:
        subject = f"{event['involvedObject']['kind']} {event['involvedObject']['name']}"
        yield f"  {subject}: {event.get('reason')}: {event['message']}"
    pods = of_kind(objects, "Pod")
    started = [pod for pod in pods if dig(pod, "status", "phase") not in (None, "Pending")]
    for pod in sorted(started, key=lambda pod: pod["status"]["phase"] != "Failed")[:_PODS]:
        try:
            log = log_of(client, pod, _LOG_LINES)
        except MlrackError as error:
            log = f"(cannot be read: {error.cause})"
        yield f"Log of {name_of(pod)}:"
        yield from (f"  {line}" for line in log.splitlines() or ["(empty)"])
