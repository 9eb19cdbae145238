"""Reboot nodes for `mlrack node reboot`: one at a time, each after its jobs have ended."""

from collections.abc import Iterator, Sequence

from pyinfra.api.host import Host

from mlrack.deploy.loading import current_load_state
from mlrack.errors import MlrackError, Problem, warning_problem
from mlrack.facts import read_facts
from mlrack.facts.shell import run_as_root
from mlrack.kube.changes import Change
from mlrack.kube.nodes import DRAINED, DRAINING, REBOOTING, RETURNING, drain_state
from mlrack.kube.objects import annotations, dig, is_condition_true, name_of
from mlrack.operations.drain import NodeReadyAfterBootGate, PodsEvictedGate, evict, pods_to_evict
from mlrack.operations.reboot import is_this_machine, reboot
from mlrack.operations.scripts import read_packaged_script
from mlrack.run import Run
from mlrack.site import Site, SiteNode
from mlrack.tasks.hosts import etcd

from . import departure, draining, service
from .controllers import check_controllers_can_move, pods_that_fit_elsewhere
from .draining import NodeJobsEndedGate, find_node
from .marking import label_and_taint_patches

# Training takes far longer than the waits that the default of `wait_timeout` is meant for.
_JOBS_SECONDS = 7 * 86400
_COMMAND_SECONDS = 2 * 3600
_LOG = "/var/log/mlrack-reboot.log"
# The output goes to a file, or a package manager would die with the connection of a killed run.
_RUN = """
    take_turn
    (umask 077 && : >"$2") || exit
    DEBIAN_FRONTEND=noninteractive sh -c "$1" >"$2" 2>&1 9<&- && return
    status=$?
    sed -n '$p' "$2" >&2
    fail "(exit status $status)"
"""


def has_unfinished_reboot(node: SiteNode) -> bool:
    """Return whether a reboot has taken the node out of service, and not brought it back."""
    return bool(drain_state(node.obj)) and REBOOTING in annotations(node.obj)


def choose_nodes(run: Run, names: Sequence[str]) -> tuple[list[str], list[Problem]]:
    """Return the nodes to reboot, and what prevents that. Without names, take all that can be."""
    site = run.site
    asked = [find_node(site, name) for name in names] or site.nodes_with_settings()
    chosen, problems = list[str](), list[Problem]()
    for node in asked:
        obstacle = _reboot_obstacle(run, node)
        if obstacle and not names and not has_unfinished_reboot(node):
            problems.append(warning_problem(node.name, f"{obstacle.cause} It is left out.", ""))
        elif obstacle:
            problems.append(obstacle)
        elif node.name not in chosen:
            chosen.append(node.name)
            problems += [
                *etcd.check_quorum_survives_reboot(_host_of_node(run, node)),
                *_outage_warnings(site, node),
            ]
    for node in filter(has_unfinished_reboot, site.nodes_with_settings()):
        if node.name not in {each.name for each in asked}:
            cause = "An earlier reboot has left it out of service, so no other node is taken out."
            remedy = "Reboot it too, or return it. To go on without it, drain it."
            problems.append(Problem(node.name, cause, remedy))
    if not chosen and not names:
        problems.append(Problem("--all", "No node can be rebooted.", "See the warnings."))
    return chosen, problems


def next_node_name(site: Site, names: Sequence[str]) -> str:
    """Return the node to reboot next: one that is out of service already, or else an idle one."""
    nodes = [find_node(site, name) for name in names]
    if unfinished := next(filter(has_unfinished_reboot, nodes), None):
        return unfinished.name
    return next(
        (node for node in nodes if not service.jobs_blocking_drain(site, node)), nodes[0]
    ).name


def take_out_of_service(run: Run, name: str) -> bool:
    """Close the node to new jobs, and wait for its running ones. Return whether this run can go on.

    Otherwise a new run must be opened, with the node as `returning`. After a wait for jobs, the
    settings and the connections may be days old. And a run has no facts of a drained host.
    """
    site = run.site
    run.lock()
    run.expire_cached_state()
    node = find_node(site, name)
    others = (
        each
        for each in site.nodes_with_settings()
        if each.name != name and has_unfinished_reboot(each)
    )
    if other := next(others, None):  # Another run took it out while this one had no lock.
        raise MlrackError(f"{name} was not rebooted, since {other.name} is out for its own reboot.")
    if obstacle := _reboot_obstacle(run, node):
        raise MlrackError(f"{name} was not rebooted. {obstacle.cause}", obstacle.remedy)
    if not (node.machine and node.machine.facts):
        if current_load_state().returning == name:
            raise MlrackError(f"{name} was not rebooted: its host cannot be read.", "Run again.")
        return False
    etcd.require_quorum_during_reboot(_host_of_node(run, node))
    site.cluster.patch(node.obj, {"metadata": {"annotations": {REBOOTING: "1"}}})
    draining.close_to_new_jobs(run, node)
    if not (jobs := NodeJobsEndedGate(site, name)).check(site.cluster):
        return True
    is_limited = "wait_timeout" in site.settings.model_fields_set
    draining.await_jobs(run, jobs, site.settings.wait_timeout if is_limited else _JOBS_SECONDS)
    return False


def reboot_and_return(run: Run, name: str, command: str | None) -> None:
    """Empty a node that has no job left, run the user's command on it, reboot it, and check it."""
    site, host = run.site, _host_of_node(run, node := find_node(run.site, name))
    try:
        _evict_pods(run, node)
        if command:
            site.progress(f"running the command on {name}")
            _run_command(host, command)
        etcd.require_quorum_during_reboot(host)  # etcd may have changed during a long command.
        site.progress(f"rebooting {name}")
        timeout = (node.settings or site.settings).reboot_timeout
        reboot(host, read_facts(host).boot_id, timeout)
        run.plan.changes.setdefault("nodes", []).append(Change("restart", f"Node/{name}"))
        site.waiter.wait(
            [
                etcd.EtcdMemberHealthyGate(host),
                NodeReadyAfterBootGate(name, read_facts(host).boot_id),
            ]
        )
        _return_to_service(run, name, host)
    except MlrackError as error:
        raise MlrackError(
            f"{error.cause}\n{name} is out of service, and no further node was rebooted.",
            f"Fix that and reboot it again, or run `mlrack node return {name}`. To go "
            "on without it, drain it.",
        ) from None
    draining.resize_quotas(run)


def _host_of_node(run: Run, node: SiteNode) -> Host:
    assert node.machine
    return run.state.inventory.get_host(node.machine.name)


def _reboot_obstacle(run: Run, node: SiteNode) -> Problem | None:
    def problem(cause: str, remedy: str) -> Problem:
        return Problem(node.name, cause, remedy)

    if not node.machine:
        return problem("No host of the inventory is this node.", "List it, with SSH and sudo.")
    if not has_unfinished_reboot(node):
        if drain_state(node.obj) or dig(node.obj, "spec", "unschedulable"):
            return problem("It is drained or cordoned.", "Return or uncordon it first.")
        if not is_condition_true(node.obj, "Ready"):
            return problem("It is not Ready.", "Repair it, or drain it and reboot it yourself.")
    # The survey leaves out the host of a drained node.
    host = _host_of_node(run, node)
    facts = node.machine.facts
    if not facts and drain_state(node.obj) and host in run.state.active_hosts:
        facts = read_facts(host)
    if not facts:
        return problem("Its host cannot be reached or read.", "Check that SSH and sudo work.")
    if is_this_machine(facts):
        return problem("mlrack runs on it.", "Drain it, reboot it yourself, and return it.")
    return None


def _outage_warnings(site: Site, node: SiteNode) -> Iterator[Problem]:
    yield from (each for each in departure.drain_problems(site, node) if each.warning)
    if any(check_controllers_can_move(site, node)):
        yield warning_problem(
            node.name, "The platform has no other node, so it is down meanwhile.", ""
        )


def _evict_pods(run: Run, node: SiteNode) -> None:
    site = run.site
    if drain_state(node.obj) == DRAINED:
        return
    node = draining.recheck_node(run, node.name, lambda *_: (), DRAINING)
    if not any(check_controllers_can_move(site, node)):
        draining.await_evicted_controllers(
            run, node.name, service.evict_pods_and_mark_drained(site, node)
        )
        draining.resize_quotas(run)
        return
    # A pod that has no other node stays, so that it runs again for the node's GPU check.
    pods = pods_to_evict(site.cluster, node.name)
    moving = pods_that_fit_elsewhere(site, node, pods)
    for pod in (pod for pod in pods if pod not in moving):
        if refusal := evict(site.cluster, pod, dry_run=True):
            raise MlrackError(refusal)
    site.waiter.wait([PodsEvictedGate(node.name, moving)])


def _run_command(host: Host, command: str) -> None:
    script = f"{read_packaged_script('prelude.sh')}\n{_RUN}"
    output = run_as_root(host, script, command, _LOG, timeout=_COMMAND_SECONDS)
    if not output.ok:
        raise MlrackError(
            f"The command failed on {host.name}: {output.stderr_summary}. {_LOG} there has its "
            "output."
        )


def _return_to_service(run: Run, name: str, host: Host) -> None:
    site = run.site
    run.expire_cached_state([host])
    run.survey.refresh([host])
    draining.set_drain_state(run, find_node(site, name), RETURNING)
    # This lifts a taint that a deploy has set while the node was off.
    for node, patch in list(label_and_taint_patches(site)) if "nodes" in run.listed else ():
        if name_of(node) == name and "spec" in patch:
            site.cluster.patch(node, patch)
    service.ReturnNodesToServiceStep(site).execute()
    if drain_state(find_node(site, name).obj):
        raise MlrackError(f"{name} went down again after its reboot.")
