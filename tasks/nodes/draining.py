"""Drain a node for one of the `mlrack node` commands, which wait for its jobs."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from mlrack.errors import MlrackError, Problem, ProblemsError
from mlrack.kube.changes import Change
from mlrack.kube.client import Client
from mlrack.kube.nodes import DRAINED, DRAINING, REBOOTING, drain_state
from mlrack.kube.objects import annotations, is_condition_true
from mlrack.kube.wait import Gate, PendingReason, WaitFailed, first_unmet_gate
from mlrack.preflight.cluster import format_problem_table
from mlrack.run import Run
from mlrack.settings.types import did_you_mean
from mlrack.site import Site, SiteNode
from mlrack.stack.guard import job_names

from . import departure, service
from .controllers import ControllersRescheduledGate

NodeCheck = Callable[[Site, SiteNode], Iterable[Problem]]


def find_node(site: Site, name: str) -> SiteNode:
    """Return the node that has this name in the cluster or in the inventory."""
    members = [member for member in site.nodes_with_settings() if member.obj]
    by_host = {member.machine.name: member for member in members if member.machine}
    if found := (by_host | {member.name: member for member in members}).get(name):
        return found
    remedy = did_you_mean(name, (member.name for member in members))
    raise MlrackError(f"The cluster has no node {name!r}.", remedy)


def recheck_node(run: Run, name: str, check: NodeCheck, drain_state: str = "") -> SiteNode:
    """Repeat a node's checks under the cluster's lock, since a prompt or a wait may take long.

    `drain_state` is the state that this command has put the node in, or "" if it has not begun.
    """
    member = find_node(run.site, name)
    if drain_state:
        _require_draining_or_drained(member)
    if not (errors := [problem for problem in check(run.site, member) if not problem.warning]):
        return member
    if not drain_state:
        raise ProblemsError(errors)
    raise MlrackError(
        f"{name} stays {drain_state}, since the cluster has changed meanwhile.\n\n"
        f"{format_problem_table(errors)}",
        f"Fix that and run again, or cancel the drain with `mlrack node return {name}`.",
    )


def _require_draining_or_drained(node: SiteNode) -> None:
    if drain_state(node.obj) not in (DRAINING, DRAINED):
        raise MlrackError(f"{node.name} was returned meanwhile, so its drain is called off.")


def set_drain_state(run: Run, node: SiteNode, state: str, *, cordon: bool = True) -> None:
    """Put the node in a drain state under the lock, and note that as a change of this run."""
    if drain_state(find_node(run.site, node.name).obj) != state:
        run.lock()
        service.set_drain_state(run.site, node, state, cordon=cordon)
        run.plan.changes.setdefault("nodes", []).append(Change("change", f"Node/{node.name}"))


def drain_node(run: Run, name: str, check: NodeCheck) -> None:
    """Cordon a node, wait for its jobs and evict its pods, repeating `check` before each stage."""
    site = run.site
    run.expire_cached_state()
    if REBOOTING in annotations(node := find_node(site, name).obj):
        run.lock()  # The drain takes the node over, so that no reboot returns it.
        site.cluster.patch(node, {"metadata": {"annotations": {REBOOTING: None}}})
    if drain_state(node) != DRAINED:
        run.lock()
        close_to_new_jobs(run, recheck_node(run, name, check))
        if (jobs := NodeJobsEndedGate(site, name)).check(site.cluster):
            await_jobs(run, jobs, site.settings.wait_timeout)
        member = recheck_node(run, name, check, DRAINING)
        await_evicted_controllers(run, name, service.evict_pods_and_mark_drained(site, member))
    resize_quotas(run)


def close_to_new_jobs(run: Run, node: SiteNode) -> None:
    """Take the node out of Kueue's quotas, and only then cordon it.

    In the other order, Kueue would admit a job for each one that ends on the node in between.
    """
    site = run.site
    if drain_state(node.obj) == DRAINED:  # Another drain has finished while this one waited.
        return
    set_drain_state(run, node, DRAINING, cordon=False)
    try:
        # A controller that does not answer admits no job, and may itself be waiting for this drain.
        if not first_unmet_gate(site.cluster, departure.queue_webhook_probes(run.stack)):
            resize_quotas(run)
    finally:
        service.set_drain_state(site, node, DRAINING)


def await_jobs(run: Run, jobs_ended: Gate, timeout: float) -> None:
    run.cluster_lock.release()  # The jobs may take days, and deploys must be possible meanwhile.
    try:
        replace(run.site.waiter, timeout=timeout).wait([jobs_ended])
    except WaitFailed as error:
        raise MlrackError(
            f"{error.cause}. The node takes no new pods meanwhile.",
            "The first deploy or drain after they have ended finishes it. "
            "`--data disrupt_jobs=true` evicts them now.",
        ) from None
    run.lock()


def await_evicted_controllers(
    run: Run, node_name: str, controllers: ControllersRescheduledGate
) -> None:
    try:
        run.site.waiter.wait([controllers])
    except WaitFailed as error:
        raise MlrackError(
            f"{node_name} is empty, but the platform does not run without it. {error.cause}",
            "Make room on another node and drain it again, or bring it back with "
            f"`mlrack node return {node_name}`. `mlrack doctor` looks for the cause.",
        ) from None


def resize_quotas(run: Run) -> None:
    site = run.site
    try:
        for step in departure.quota_resize_steps(run.stack):
            if changes := [change for change in step.plan() if change.action != "held"]:
                run.lock()
                site.waiter.wait(departure.queue_webhook_probes(run.stack))
                step.execute()
                run.plan.changes.setdefault(step.component, []).extend(changes)
    except ProblemsError as error:
        site.warn(f"The quotas are not updated until the next deploy. {error.problems[0]}")


class NodeJobsEndedGate(Gate):
    """A gate that holds once a node that is being drained runs no job."""

    def __init__(self, site: Site, name: str) -> None:
        self.subject, self._site, self._name = f"Node/{name}", site, name

    def check(self, client: Client) -> PendingReason | None:
        node = find_node(self._site, self._name)
        _require_draining_or_drained(node)
        if not (work := service.jobs_blocking_drain(self._site, node)):
            return None
        if is_condition_true(node.obj, "Ready"):
            return PendingReason(f"these still run: {job_names(work)}")
        return PendingReason(f"it is not Ready, and these may still run: {job_names(work)}")
