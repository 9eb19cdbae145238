"""Have the nodes pull the images of running workloads again, to learn whether they still can.

Only a node knows its own mirrors, proxies and logins. It has the layers already, so such a pull
fetches little more than each image's manifest.
"""

from contextlib import suppress
from dataclasses import replace

from mlrack.errors import MlrackError
from mlrack.kube.client import Client
from mlrack.kube.objects import Obj, containers, dig
from mlrack.kube.pods import container_statuses, pods_of, why_waiting
from mlrack.kube.wait import Gate, PendingReason, WaitFailed
from mlrack.masking import mask_text
from mlrack.site import Site

# This allows for three tries, since a kubelet also fails the pulls that exceed its own rate limit.
_PULL_SECONDS = 90
#: The state in which a container of pull-check.yaml.j2 stays once its image has been pulled.
_PULLED = "CreateContainerConfigError"


def reasons_nodes_cannot_pull(site: Site, workloads: dict[str, list[Obj]]) -> dict[str, str]:
    """Map the name of each component whose images a node cannot pull to the reason for that."""
    client, gate, reasons = site.cluster, _ImagesPulledGate(), {}
    try:
        for name, objects in workloads.items():
            try:
                for pod in filter(None, (_check_pod_for(site, each) for each in objects)):
                    site.before_write()
                    gate.pods.append((name, client.create(pod)))
            except MlrackError as error:
                reasons[name] = f"no pod can check its images. {error.cause.rstrip('.')}"
        with suppress(WaitFailed):
            replace(site.waiter, timeout=min(site.waiter.timeout, _PULL_SECONDS)).wait([gate])
    finally:
        for _, pod in gate.pods:
            client.delete(pod, gracePeriodSeconds=0)
    return gate.reasons | reasons


def _check_pod_for(site: Site, workload: Obj) -> Obj | None:
    """Return a pod that pulls the images of a workload's pod on its node, if that has any."""
    for pod in pods_of(site.cluster, workload):
        if any(status.get("imageID") for status in container_statuses(pod)):
            return site.render(
                "workloads/pull-check.yaml.j2",
                model=pod,
                images=sorted({container["image"] for container in containers(pod["spec"])}),
                # A site that sets another policy relies on the images that its nodes have.
                policy=site.settings.image_pull_policy or "Always",
                deadline=2 * _PULL_SECONDS,
            )[0]
    return None


class _ImagesPulledGate(Gate):
    """A wait condition that the nodes have pulled every image of the check's pods."""

    subject = "the check of the images"

    def __init__(self) -> None:
        #: Each pod, after the name of its component.
        self.pods: list[tuple[str, Obj]] = []
        #: By component, the image that was not there yet at the last check.
        self.reasons: dict[str, str] = {}
        # A kubelet pulls again at each retry, and a later failure does not undo a success.
        self._pulled: set[tuple[str, str]] = set()

    def check(self, client: Client) -> PendingReason | None:
        self.reasons = {}
        for name, pod in self.pods:
            node = pod["spec"]["nodeName"]
            statuses = {each["name"]: each for each in container_statuses(client.reread(pod) or {})}
            for container in pod["spec"]["containers"]:
                status, image = statuses.get(container["name"], {}), container["image"]
                if why_waiting(status) == _PULLED:
                    self._pulled.add((node, image))
                if (node, image) not in self._pulled:
                    detail = dig(status, "state", "waiting", "message", default="no answer yet")
                    self.reasons[name] = mask_text(f"{node} has not pulled {image}: {detail}")
        return next(map(PendingReason, self.reasons.values()), None)
