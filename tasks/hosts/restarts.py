"""Restart a node's container runtime under a cordon, once no GPU job runs on the node."""

from collections.abc import Callable

from pyinfra.api.host import Host

from mlrack.kube.changes import Change
from mlrack.operations.host_change import HostChange, one_host_at_a_time
from mlrack.site import Machine, Site, SiteNode
from mlrack.stack.guard import change_held_for_jobs, job_names
from mlrack.tasks.gpu_operator import cordon
from mlrack.tasks.gpu_operator.work import gpu_pods_blocking_update


def plan_restart_when_idle(
    site: Site,
    machine: Machine,
    changes: list[Change],
    description: str,
    restart: Callable[[Host], None],
) -> HostChange:
    """Plan changes that `restart` makes under a cordon, or hold them back for the node's GPU jobs.

    `description` is the subject of the sentence which says what a held change waits for.
    """
    name = machine.node or ""
    node = SiteNode(name, site.node(name) or {}, machine, machine.settings)

    def apply(host: Host) -> None:
        with one_host_at_a_time(host), cordon.cordoned_temporarily(site, name):
            if jobs := gpu_pods_blocking_update(site, node):
                site.warn(f"{name}: {description} waits for {job_names(jobs)}.")
            else:
                restart(host)

    if jobs := gpu_pods_blocking_update(site, node):
        changes = [change_held_for_jobs(changes[0].subject, description, jobs)]
    return HostChange(changes, apply)
