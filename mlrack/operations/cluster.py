"""Provide pyinfra operations on the cluster. They run on the machine that runs pyinfra."""

from collections.abc import Callable, Generator, Sequence
from functools import partial

from pyinfra import logger
from pyinfra.api.arguments import ConnectorArguments
from pyinfra.api.command import PyinfraCommand
from pyinfra.api.exceptions import PyinfraError
from pyinfra.api.host import Host
from pyinfra.api.operation import operation
from pyinfra.api.state import State
from pyinfra.context import ctx_host

from mlrack.component import Step
from mlrack.errors import MlrackError
from mlrack.kube.wait import is_quoted_log_line
from mlrack.pyinfra_internals import current_operation_hash, host_operation_hashes, operation_meta
from mlrack.run import Run


class PythonCallCommand(PyinfraCommand):
    """A pyinfra command that calls a function. An MlrackError fails it without a traceback."""

    def __init__(self, function: Callable[[], object]) -> None:
        super().__init__()
        self._function = function

    def __repr__(self) -> str:
        return f"Call({getattr(self._function, '__name__', 'function')})"

    def execute(self, state: State, host: Host, connector_arguments: ConnectorArguments) -> bool:
        run = Run.of_pyinfra_state(state)
        try:
            self._function()
        except MlrackError as error:
            findings = ""
            if run and current_operation_hash(host) in run.cluster_operations:
                run.record_cluster_failure(error)
                if host is run.cluster_operations_host:
                    findings = _doctor_findings_text(run)
            elif run:
                run.failures.setdefault(host.name, error)
            own = [(line, is_quoted_log_line(line)) for line in str(error).rstrip().splitlines()]
            for line, is_detail in [*own, *((line, True) for line in findings.splitlines())]:
                # Notifications ignore detail lines when they decide whether a failure is new.
                logger.error("%s", f"{host.print_prefix}{line}", extra={"is_detail": is_detail})
            return False
        if run:
            run.plan.unfinished.pop(host, None)
        return True


def command_that_raises(error: MlrackError) -> PythonCallCommand:
    def fail() -> None:
        raise error

    return PythonCallCommand(fail)


def register_converge_operation(
    run: Run, name: str, steps: Sequence[Step], *, on_all_hosts: bool = False, component: str = ""
) -> None:
    """Register the steps as one pyinfra operation, listed under one host (the leader).

    pyinfra keeps the order of two operations only if some host has both. With `on_all_hosts`, every
    host therefore gets the operation, and it fails on the other hosts if the leader has failed.

    An operation that stands for a `component` counts as a change also where only an earlier
    operation has changed that component. pyinfra's tables would otherwise say "No Change" of it.
    """
    host = ctx_host.get()
    if run.cluster_operations_host and (on_all_hosts or host is run.cluster_operations_host):
        _converge_steps(run=run, steps=steps, component=component, name=name)
        run.cluster_operations.add(host_operation_hashes(host)[-1])


@operation()
def _converge_steps(
    run: Run, steps: Sequence[Step], component: str
) -> Generator[PyinfraCommand, None, None]:
    if ctx_host.get() is not run.cluster_operations_host:
        if (host := run.cluster_operations_host) in run.state.failed_hosts:
            cause = f"The cluster is left as it is, since the run has failed on {host}."
            yield command_that_raises(MlrackError(cause))
    elif run.state.is_executing:
        try:
            _require_hosts_caught_up(run)
            run.survey.refresh(run.hosts)
            # pyinfra runs each command as it is yielded, so each step is planned after the earlier
            # steps have run.
            for step in steps:
                if _plan_step_and_check_if_due(run, step):
                    yield PythonCallCommand(partial(_execute_step_under_lock, run, step))
                elif run.cluster_lock.held and not step.writes:
                    # A wait may have seen a newer state than the cached reads show.
                    run.expire_cached_state()
        except MlrackError as error:
            yield command_that_raises(error)
    else:
        try:
            due = [step for step in steps if _plan_step_and_check_if_due(run, step)]
        except MlrackError as error:
            raise PyinfraError(str(error)) from None
        yield from (PythonCallCommand(partial(_execute_step_under_lock, run, step)) for step in due)
    if component and run.plan.has_changes_of(component):
        yield PythonCallCommand(lambda: None)


def _plan_step_and_check_if_due(run: Run, step: Step) -> bool:
    changes = step.plan()
    run.add_planned_changes(step.component or "cluster", changes)
    return any(change.action != "held" for change in changes)


def _execute_step_under_lock(run: Run, step: Step) -> None:
    if step.writes:
        run.lock()
    step.execute()


def _doctor_findings_text(run: Run) -> str:
    from mlrack.doctor import explain_failure

    return explain_failure(run, deploying=True).rstrip()


def _require_hosts_caught_up(run: Run) -> None:
    """Raise an error if another host has not finished the operations before this cluster operation.

    That can happen with pyinfra's --serial or --no-wait.
    """
    state, leader = run.state, run.cluster_operations_host
    assert leader is not None
    done = _operation_hashes(leader, complete=True) - run.cluster_operations
    for host in state.active_hosts - {leader}:
        if done & _operation_hashes(host, complete=False):
            raise MlrackError(
                f"The cluster's steps would run before {host.name} is prepared.",
                "Leave out --serial and --no-wait. Restarts go one node at a time without them.",
            )


def _operation_hashes(host: Host, *, complete: bool) -> set[str]:
    """Return the hashes of the host's operations that are complete, or of those that are not."""
    metas = ((key, operation_meta(host, key)) for key in host_operation_hashes(host))
    return {key for key, meta in metas if meta and meta.is_complete() == complete}
