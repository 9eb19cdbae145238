"""Which nodes are behind with their driver. The operator replaces no driver pod that runs."""

from collections import defaultdict
from functools import cached_property

from mlrack.kube.objects import Obj, annotations, dig, is_deleted, labels, owners
from mlrack.site import Site

from .keys import DRIVER_VERSION, TURN
from .nodes import NAMESPACE, GpuNode
from .operands import DRIVER, operand
from .setup import GpuSetup, is_paused

_HASH = "controller-revision-hash"


class DriverPods:
    """One look at them. Make a new one after a write or a wait."""

    def __init__(self, site: Site, setup: GpuSetup) -> None:
        self._site, self._setup = site, setup

    def on(self, node: GpuNode) -> list[Obj]:
        return self._by_node[node.name]

    def behind(self) -> list[GpuNode]:
        """Also one whose turn has begun and not ended. That comes first."""
        if not is_paused(self._setup.live_spec) or not self._setup.rolls_by_turns:
            return []
        begun = [node for node in self._setup.nodes if TURN in annotations(node.obj)]
        rest = (node for node in self._setup.nodes if TURN not in annotations(node.obj))
        return begun + [node for node in rest if self.outdated(node) or self._is_to_move(node)]

    def outdated(self, node: GpuNode) -> list[Obj]:
        if not self._setup.installs_driver_on(node):
            return []
        return [pod for pod in self.on(node) if not self.is_current(node, pod)]

    def is_current(self, node: GpuNode, pod: Obj) -> bool:
        """A pod from before the switch to several drivers has no owner."""
        wanted = self._setup.version_for(node) if self._setup.per_group else None
        return dig(pod, "spec", "nodeSelector", DRIVER_VERSION) == wanted and any(
            self._newest.get(owner["uid"]) == labels(pod).get(_HASH) for owner in owners(pod)
        )

    def _is_to_move(self, node: GpuNode) -> bool:
        return node.labels.get(DRIVER_VERSION) not in (None, self._setup.version_for(node))

    @cached_property
    def _by_node(self) -> dict[str, list[Obj]]:
        found = defaultdict(list)
        for pod in self._site.live.list("v1", "Pod", NAMESPACE):
            if operand(pod) == DRIVER and not is_deleted(pod):
                found[pod["spec"].get("nodeName", "")].append(pod)
        return found

    @cached_property
    def _newest(self) -> dict[str, str]:
        """By DaemonSet. Going back to an earlier template brings back its hash."""
        revisions = self._site.live.list("apps/v1", "ControllerRevision", NAMESPACE)
        return {
            owner["uid"]: labels(revision).get(_HASH, "")
            for revision in sorted(revisions, key=lambda each: each["revision"])
            for owner in owners(revision)
        }
