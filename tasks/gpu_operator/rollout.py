"""A new driver goes to one node at a time, and on only once that node has passed the GPU check.

The operator's own upgrades know neither that check nor people's jobs. So they are paused from
before the change until every node has had its turn. All state is on the nodes and in the policy.
"""

import time

from mlrack.component import Step
from mlrack.errors import MlrackError
from mlrack.kube.changes import Change
from mlrack.kube.nodes import DRAINED, DRAINING, drain_state
from mlrack.kube.objects import Obj, Ref, annotations, dig
from mlrack.lifecycle import upgrade
from mlrack.operations.drain import Evicted
from mlrack.run import guard
from mlrack.site import Site

from .check import GpuCheck
from .driver_pods import DriverPods
from .drivers import driver_labels
from .gates import NodeServes
from .keys import TURN
from .nodes import GpuNode, absence
from .setup import GpuSetup, is_paused, live_policy
from .upgrades import upgrade_step
from .work import pods_on

# The values of TURN: whether the cordon is ours to lift.
_CORDONED, _FOUND_CORDONED = "cordoned", "found-cordoned"
# A change that shows in no digest of ours reaches the driver's DaemonSet within this time.
_REACTION_SECONDS = 10


class PauseUpgrades(Step):
    """For a change of the driver's pod, before anything of it is written."""

    name = "GPU Operator: pause its own driver upgrades"
    component = "gpu_operator"

    def __init__(self, site: Site) -> None:
        self._site = site

    def plan(self) -> list[Change]:
        site, setup = self._site, GpuSetup(self._site)
        if is_paused(setup.live_spec):
            return []
        nodes = filter(setup.installs_driver_on, setup.nodes)
        subject, note = str(Ref.of(live_policy(site))), "pause its own driver upgrades"
        held = (_held(site, node) for node in nodes)
        return [Change("change", subject, note=note), *filter(None, held)]

    def execute(self) -> None:
        setup = GpuSetup(self._site)
        for node in setup.nodes:
            # Once paused, the operator forgets the nodes that it has cordoned.
            if upgrade_step(node.obj, setup.live_spec) not in ("", "upgrade-required"):
                theirs = any("initial-state.unschedulable" in k for k in annotations(node.obj))
                mark = {TURN: _FOUND_CORDONED if theirs else _CORDONED}
                self._site.cluster.patch(node.obj, {"metadata": {"annotations": mark}})
        _set_auto_upgrade(self._site, False)


class Rollout(Step):
    name = "GPU Operator: give the nodes their driver"
    component = "gpu_operator"

    def __init__(self, site: Site) -> None:
        self._site = site

    def plan(self) -> list[Change]:
        site, setup = self._site, GpuSetup(self._site)
        if self.component in (site.recall(upgrade.NOTE) or ()):
            return []  # On the way through several operators, the last one's driver is enough.
        changes = []
        for node in self._reachable(setup):
            note = f"{setup.version_for(node)}, one node at a time"
            restart = Change("restart", f"the GPU driver of {node.name}", note=note)
            changes.append(_held(site, node) or restart)
            if changes[-1].action == "held" and TURN in annotations(node.obj):
                break
        if self._may_resume(setup):
            note = "let it upgrade drivers again"
            changes.append(Change("change", str(Ref.of(live_policy(site))), note=note))
        return changes

    def execute(self) -> None:
        site, began, tried = self._site, time.monotonic(), set[str]()
        while True:
            site.cluster.expire()
            setup = GpuSetup(site)
            left = (n for n in self._reachable(setup) if n.name not in tried)
            # Busy nodes are passed over in one look at the cluster.
            ready = (n for n in left if TURN in annotations(n.obj) or not _held(site, n))
            if node := next(ready, None):
                tried.add(node.name)
                # One whose turn has begun has not passed, and so no other may follow.
                if not self._take_turn(setup, node) and TURN in annotations(node.obj):
                    return
            elif not self._may_resume(setup):
                return
            elif tried or time.monotonic() - began > _REACTION_SECONDS:
                _set_auto_upgrade(site, True)
                return
            else:
                time.sleep(1)

    def _reachable(self, setup: GpuSetup) -> list[GpuNode]:
        nodes = []
        for node in DriverPods(self._site, setup).behind():
            if TURN in annotations(node.obj) and drain_state(node.obj) not in (DRAINING, DRAINED):
                nodes.append(node)  # If it is down, the new driver may well be why.
            elif reason := absence(node):
                self._site.warn(f"{node.name} keeps its old driver for now, since {reason}.")
            else:
                nodes.append(node)
        return nodes

    def _may_resume(self, setup: GpuSetup) -> bool:
        paused = is_paused(setup.live_spec) and setup.rolls_by_turns and not setup.per_group
        return paused and not DriverPods(self._site, setup).behind()

    def _take_turn(self, setup: GpuSetup, node: GpuNode) -> bool:
        """False where it is busy."""
        site, client, version = self._site, self._site.cluster, setup.version_for(node)
        if _held(site, node):
            return False
        found = _FOUND_CORDONED if dig(node.obj, "spec", "unschedulable") else _CORDONED
        marking = _marking(annotations(node.obj).get(TURN, found), cordon=True)
        release = end_of_turn(client.patch(node.obj, marking))
        if _held(site, node):  # A job came just before the cordon.
            if TURN not in annotations(node.obj):
                client.patch(node.obj, release)
            return False
        site.progress(f"{node.name} takes driver {version}")
        site.waiter.wait([Evicted(node.name, pods_on(site, [node]))])
        try:
            if setup.per_group and setup.installs_driver_on(node):
                client.patch(node.obj, {"metadata": {"labels": driver_labels(version)}})
            for pod in DriverPods(site, setup).outdated(node):
                client.delete(pod)
            site.waiter.wait([NodeServes(site, node.name)])
            GpuCheck(site).require_pass(node.name)
        except MlrackError as error:
            raise MlrackError(
                f"Driver {version} failed on {node.name}, so the rollout has stopped. That node "
                f"stays cordoned, and no further one is changed.\n{error.cause}",
                "Put the earlier gpu_driver_version back and deploy. Or mend the node and run "
                f"again, or go on without it: `mlrack node drain INVENTORY {node.name}`.",
            ) from None
        client.patch(node.obj, release)
        return True


def end_of_turn(node: Obj) -> Obj:
    """The patch. Somebody else's cordon stays."""
    return _marking(None, cordon=annotations(node)[TURN] != _CORDONED or bool(drain_state(node)))


def _held(site: Site, node: GpuNode) -> Change | None:
    work = [] if site.settings.disrupt_jobs else pods_on(site, [node])
    return guard.held(f"the GPU driver of {node.name}", "its change", work) if work else None


def _marking(turn: str | None, *, cordon: bool) -> Obj:
    # One write, so that a killed run cannot leave a cordon that is not known to be ours.
    return {"metadata": {"annotations": {TURN: turn}}, "spec": {"unschedulable": cordon or None}}


def _set_auto_upgrade(site: Site, value: bool) -> None:
    patch = {"spec": {"driver": {"upgradePolicy": {"autoUpgrade": value}}}}
    site.cluster.patch(live_policy(site), patch)
