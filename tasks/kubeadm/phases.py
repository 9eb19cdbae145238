"""Register each phase of cluster.py as one pyinfra operation, which yields nothing if converged."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pyinfra.api.command import PyinfraCommand
from pyinfra.api.exceptions import PyinfraError
from pyinfra.api.operation import operation
from pyinfra.context import ctx_host

from mlrack.deploy.loading import shared_run_under_mutex
from mlrack.errors import MlrackError
from mlrack.kube.changes import Change
from mlrack.operations.cluster import PythonCallCommand, command_that_raises

from .cluster_host import ClusterHost
from .cluster_run import ClusterRun

Commands = Iterable[PyinfraCommand | str]


@dataclass(frozen=True)
class PlannedWork:
    """Changes that are due, with a function that yields the commands that make them."""

    changes: list[Change]
    commands: Callable[[], Commands] = tuple
    #: The heading under which the plan shows the changes.
    heading: str = "cluster"
    #: Whether the commands need the lock. A wait does not.
    writes: bool = True

    @property
    def is_due(self) -> bool:
        return any(change.action != "held" for change in self.changes)


def call_as_commands(function: Callable[..., object], *arguments: object) -> Callable[[], Commands]:
    """Wrap a function call as a list of pyinfra commands, which is built when it is needed."""
    return lambda: [PythonCallCommand(partial(function, *arguments))]


def current_run() -> ClusterRun:
    with shared_run_under_mutex() as run:
        if not isinstance(run, ClusterRun):
            raise MlrackError("cluster.py must begin with `kubeadm.preflight()`.", "Put it back.")
        return run


def register_host_phase(
    name: str, plan: Callable[[ClusterRun, ClusterHost], Iterable[PlannedWork]]
) -> None:
    """Register a phase of cluster.py for all hosts at once. A host that fails drops out."""
    run, host = current_run(), ctx_host.get()
    node = run.node_of(host)

    def works() -> Iterable[PlannedWork]:
        for work in plan(run, node) if node and run.node_of(host) else ():
            named = [replace(c, subject=f"{host.name}:{c.subject}") for c in work.changes]
            yield replace(work, changes=named, heading="hosts")

    sudo: dict[str, Any] = {"_sudo": True} if node and node.facts.uses_sudo else {}
    _phase_operation(run=run, works=works, node=node, name=name, **sudo)


def register_cluster_phase(name: str, plan: Callable[[ClusterRun], Iterable[PlannedWork]]) -> None:
    """Register a phase of cluster.py that runs once per cluster. If it fails, the run ends."""
    run, host = current_run(), ctx_host.get()

    def works() -> Iterable[PlannedWork]:
        heads_first = sorted(run.active_nodes, key=lambda node: not node.is_control_plane)
        return plan(run) if heads_first and host is heads_first[0].host else ()

    _phase_operation(run=run, works=works, node=None, name=name)


@operation()
def _phase_operation(
    run: ClusterRun, works: Callable[[], Iterable[PlannedWork]], node: ClusterHost | None
) -> Generator[PyinfraCommand | str, None, None]:
    """Yield the commands of a phase of cluster.py. `node` is its host, or None for the cluster."""
    host = ctx_host.get()
    if not run.state.is_executing:
        try:
            planned = list(works())
        except MlrackError as error:
            raise PyinfraError(str(error)) from None
        for work in planned:
            run.add_planned_changes(work.heading, work.changes)
        yield from (PythonCallCommand(run.lock) for work in planned if work.is_due)
        return
    has_changed = has_ended = False
    try:
        planned = list(works())
        if any(work.is_due and work.writes for work in planned):
            run.lock()  # This reads the hosts again, so the work is planned anew below.
        # pyinfra runs each command as it is yielded, so each work is planned after the one before.
        for work in works() if any(work.is_due for work in planned) else planned:
            run.add_planned_changes(work.heading, work.changes)
            if work.is_due:
                has_changed = True
                if work.writes:
                    run.lock()
                yield from work.commands()
                run.expire_cached_state()
        if node and has_changed:
            run.refresh_facts(node)
        has_ended = True
    except MlrackError as error:
        yield command_that_raises(error)
    finally:
        if not (node or has_ended):
            cause = run.failures.get(host.name) or MlrackError("A phase has failed.")
            run.record_cluster_failure(cause)
