"""Hold the state that the hosts share while they run deploy.py concurrently."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import FrameType
from typing import NoReturn
from weakref import WeakKeyDictionary

import click
from pyinfra import logger
from pyinfra.api.exceptions import PyinfraError
from pyinfra.api.host import Host
from pyinfra.api.state import BaseStateCallback, State
from pyinfra.context import ctx_host, ctx_state

from mlrack.deploy import catalog
from mlrack.errors import MlrackError, Problem, ProblemsError, as_message
from mlrack.interrupts import exit_from_main_greenlet, set_termination_handler
from mlrack.masking import mask_registered_secrets
from mlrack.paths import TASKS
from mlrack.preflight.checks import (
    check_only_names_known_components,
    new_host_problems,
    site_problems,
)
from mlrack.preflight.cluster import format_problem_table
from mlrack.pyinfra_internals import patch_pyinfra_for_speed
from mlrack.reporting.log import shorten_pyinfra_log
from mlrack.reporting.logbook import RunHistoryWriter
from mlrack.reporting.report import RunReport, report_on_exit
from mlrack.reporting.verdict import print_run_summary
from mlrack.run import Run
from mlrack.site import Machine, Site


def _mask_log_record(record: logging.LogRecord) -> bool:
    """Hide the registered secrets in pyinfra's log, which quotes the output of failed commands."""
    if (masked := mask_registered_secrets(message := record.getMessage())) != message:
        record.msg, record.args = masked, ()
    return True


logger.addFilter(_mask_log_record)


@dataclass
class DeployLoadState(BaseStateCallback):
    """The state that all hosts share while pyinfra loads deploy.py."""

    #: A list that collects the tasks' names, if a command only asks what deploy.py lists.
    names_only: list[str] | None = None
    #: For each host that is inside a block, the components that it has named there.
    blocks: dict[Host, list[str]] = field(default_factory=dict)
    #: The components that any host has named.
    named: set[str] = field(default_factory=set)
    #: The blocks that preflight has passed.
    checked: set[tuple[str, ...]] = field(default_factory=set)
    #: The node that `mlrack node return` is about to bring back.
    returning: str = ""
    #: What the report calls this run: when it executes, and when it only plans.
    commands: tuple[str, str] = ("deploy", "plan")
    #: A function that opens the run, for a deploy file that needs another kind than deploy.py's.
    open_run: Callable[[State], Run] | None = None
    concluded: bool = False
    error: str = ""
    #: Whether one of mlrack's commands is loading the file. A command writes its own report.
    by_command: bool = False
    #: The report of a deploy that pyinfra's own command runs.
    report: RunReport | None = None
    #: The lock that gives the run to one host at a time.
    mutex: AbstractContextManager[bool] = field(default_factory=threading.RLock)

    def note_failure(self, text: str) -> None:
        if self.report:
            self.report.note_failure(text)

    def operation_start(self, state: State, op_hash: str) -> None:  # type: ignore[override]
        if not self.concluded:
            self.concluded = True
            run_final_preflight_checks()


_loadings: WeakKeyDictionary[State, DeployLoadState] = WeakKeyDictionary()


def current_load_state() -> DeployLoadState:
    return _loadings.setdefault(ctx_state.get(), DeployLoadState())


@contextmanager
def shared_run_under_mutex() -> Iterator[Run]:
    """Yield the deploy's shared Run object to one host at a time.

    The first host to ask opens the run. An error on one host stops every host.
    """
    state, shared = ctx_state.get(), current_load_state()
    with shared.mutex:
        if shared.error:
            raise PyinfraError(shared.error)
        try:
            yield Run.of_pyinfra_state(state) or _open_deploy_run(state)
            return
        except ProblemsError as error:
            rows = format_problem_table(error.problems)
            shared.error = f"Preflight found problems, and nothing was changed.\n\n{rows}"
        except MlrackError as error:
            shared.error = f"Nothing was changed. {error}"
        except PyinfraError as error:
            shared.error = str(error)
        shared.note_failure(shared.error)
        raise PyinfraError(shared.error)


def abort_deploy(reason: str) -> NoReturn:
    """Abort the deploy with a PyinfraError, in a way that still gives a summary and a report."""
    with shared_run_under_mutex() if current_load_state().names_only is None else nullcontext():
        raise PyinfraError(reason)


def new_platform_run(state: State, *, need_cluster: bool = True, returning_node: str = "") -> Run:
    """Return a run with all of the site's components, which writes to the cluster's history."""
    return Run(
        state,
        catalog.settings_model(),
        catalog.site_components,
        RunHistoryWriter(),
        need_cluster=need_cluster,
        returning_node=returning_node,
    )


def _open_deploy_run(state: State) -> Run:
    patch_pyinfra_for_speed()
    shorten_pyinfra_log()
    shared = current_load_state()
    if not (shared.by_command or shared.report):
        shared.report = report_on_exit(state, partial(print_run_summary, state), *shared.commands)
    exit_on_signals()
    if shared.open_run:
        run = shared.open_run(state)
    else:
        run = new_platform_run(state, returning_node=shared.returning)
    state.add_callback_handler(shared)
    if run.cluster_operations_host is None:
        logger.warning("--limit leaves out the control plane, so only host steps run.")
    return run


def current_machine(
    applies_to: Callable[[Machine], bool] = lambda _: True, runtime: str | None = None
) -> Machine | None:
    """Return the machine that a host task is running on, or None if the task should skip it.

    The host must be a node whose facts have been read, and must match `applies_to` and `runtime`.
    """
    if current_load_state().names_only is not None:
        return None
    with shared_run_under_mutex() as run:
        machine = run.survey.machine(ctx_host.get())
    if (
        machine
        and machine.facts
        and runtime in (None, machine.facts.runtime)
        and applies_to(machine)
    ):
        return machine
    return None


def current_site() -> Site:
    with shared_run_under_mutex() as run:
        return run.site


def enforce_preflight(run: Run, problems: Iterable[Problem] = ()) -> None:
    """Raise ProblemsError if preflight has found an error, and otherwise log its new warnings.

    Problems of the site's configuration and of the hosts count along with `problems`.
    """
    found = dict.fromkeys([*site_problems(run), *new_host_problems(run), *problems])
    if not all(problem.warning for problem in found):
        raise ProblemsError(found)
    if new := [problem for problem in found if str(problem) not in run.site.warnings]:
        logger.warning("%s", f"Preflight has warnings.\n\n{format_problem_table(new)}\n")
        run.site.warnings += map(str, new)


def run_final_preflight_checks() -> None:
    """Run the preflight checks that must wait until the end of deploy.py.

    They include the problems of host tasks that no block follows.
    """
    with shared_run_under_mutex() as run:
        host = run.cluster_operations_host
        cause = f"deploy.py lists it for some hosts, but not for {host}, which does its work."
        strays = (
            sorted(current_load_state().named.difference(run.listed))
            if run.cluster_operations_host
            else []
        )
        problems = [Problem(name, cause, "Take it out of its `if`.") for name in strays]
        enforce_preflight(run, [*problems, *check_only_names_known_components(run)])


def refuse_to_run_a_task_file() -> None:
    """Raise PyinfraError if a task's module was given to pyinfra as the deploy file.

    Run that way, the module would only define the task, and pyinfra would exit with 0.
    """
    state = ctx_state.get() if ctx_state.isset() else None
    path = Path((state and state.current_deploy_filename) or ".").resolve()
    if path.is_relative_to(TASKS.resolve()):
        module = f"mlrack.tasks.{path.parent.name}"
    elif path.name == "main.py" and path.parent.parent.name == "tasks":
        module = f"tasks.{path.parent.name}"
    else:
        return
    task = "TASK" if path.parent.name == "hosts" else "install"
    command = f"pyinfra inventory {module}.{task}"
    raise PyinfraError(as_message(f"{path} is not a deploy file. Run `{command}`."))


def exit_on_signals() -> None:
    set_termination_handler(_handle_interrupt)


def _handle_interrupt(number: int, frame: FrameType | None) -> None:
    """Handle a signal by exiting with 128 plus its number, which also frees the lock.

    pyinfra's own handler exits with 0, which would look like success.
    """
    click.echo("Interrupted. A new run goes on from here.", err=True)
    if ctx_state.get():  # A signal may come before the inventory is loaded.
        current_load_state().note_failure("It was interrupted.")
    exit_from_main_greenlet(128 + number)
