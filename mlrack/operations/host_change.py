"""Describe the changes that are due on a host, and turn them into a pyinfra command."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from weakref import WeakKeyDictionary

from gevent.lock import Semaphore
from pyinfra.api.command import PyinfraCommand
from pyinfra.api.host import Host
from pyinfra.api.operation import operation
from pyinfra.api.state import State
from pyinfra.context import ctx_host

from mlrack.errors import MlrackError
from mlrack.facts import HostFacts, read_facts
from mlrack.kube.changes import Change
from mlrack.operations.cluster import PythonCallCommand, command_that_raises
from mlrack.run import Run
from mlrack.run.survey import UpdatesHostFacts

Commands = Generator[PyinfraCommand, None, None]


@dataclass(frozen=True)
class HostChange:
    #: The changes. Each subject is a path or a name on the host, without the host's own name.
    changes: list[Change]
    apply: Callable[[Host], None]
    #: The host's facts once `apply` has succeeded. With None, the host is surveyed again. A change
    #: whose effects cannot all be foreseen, such as a restart or a new package, must leave it so.
    facts_after: HostFacts | None = None

    def __bool__(self) -> bool:
        return bool(self.changes)


HostPlanner = Callable[[HostFacts], HostChange | None]


def commands_for_host_plan(plan: HostPlanner, folders_to_survey: Iterable[str] = ()) -> Commands:
    """Yield the command that applies a host's planned changes, or no command if nothing is due.

    This is the body of a host operation. In an mlrack run, it uses the run's host facts, adds its
    changes to the run's plan, and takes the run's lock.
    """
    host: Host = ctx_host.get()
    run = Run.of_pyinfra_state(host.state)
    try:
        due = plan(
            run.survey.facts(host, folders_to_survey)
            if run
            else read_facts(host, folders_to_survey)
        )
    except MlrackError as error:
        yield command_that_raises(error)
        return
    if due and run:
        run.add_planned_changes(
            "hosts", [replace(c, subject=f"{host.name}:{c.subject}") for c in due.changes]
        )
        if any(change.action != "held" for change in due.changes):
            yield _HostChangeCommand(partial(_apply_change_under_lock, run, host, due))
    elif due:
        yield PythonCallCommand(partial(due.apply, host))


class _HostChangeCommand(PythonCallCommand, UpdatesHostFacts):
    """A command that applies a HostChange in an mlrack run."""


def _apply_change_under_lock(run: Run, host: Host, change: HostChange) -> None:
    run.lock()
    with run.survey.changing(host, change.facts_after):
        change.apply(host)
    run.expire_cached_state()


@operation()
def apply_host_plan(plan: HostPlanner) -> Commands:
    """Yield the command for a host's planned changes that reach beyond the host.

    Such changes, as to its Node, have no pyinfra operation of their own.
    """
    yield from commands_for_host_plan(plan)


@dataclass
class _OneHostAtATimeState:
    lock: Semaphore = field(default_factory=Semaphore)
    failed: str = ""


_sequences: WeakKeyDictionary[State, _OneHostAtATimeState] = WeakKeyDictionary()


@contextmanager
def one_host_at_a_time(host: Host) -> Iterator[None]:
    """Run a block that can take a node down on one host at a time, and stop after a failure.

    Once the block has failed on one host, no other node is risked in this run. pyinfra's `_serial`
    is not enough: it goes on after a failure, and --no-wait ignores it.
    """
    sequence = _sequences.setdefault(host.state, _OneHostAtATimeState())
    with sequence.lock:
        if sequence.failed:
            raise MlrackError(
                f"{host.name} was left as it is, because {sequence.failed} failed before it.",
                f"Fix {sequence.failed}, or leave it out with --limit, then run again.",
            )
        sequence.failed = host.name
        yield
        sequence.failed = ""
