"""Wait for conditions on the cluster, report progress, and give up early on permanent faults."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from time import monotonic, sleep
from typing import NamedTuple

from mlrack.errors import MlrackError
from mlrack.kube.client import Client, ListQuery
from mlrack.kube.display import as_printable_line
from mlrack.kube.watch import ChangeWatcher
from mlrack.masking import mask_text

#: Seconds that a faulty state may last before it counts as permanent.
PATIENCE = 90
#: Seconds that exceed the kubelet's longest back-off, so that a crashed container has been retried.
LONG_PATIENCE = 330

_REMIND_SECONDS = 15
# Watches start only after this time, because most waits end before a watch could be set up.
_WATCH_AFTER_SECONDS = 2
# The wait polls this often even without events, for changes that come with time or on a host.
_QUIET_SECONDS = 5
# A controller gets this long to recover by itself before it is restarted.
_CURE_AFTER_SECONDS = 10
_INDENT = " " * 4
_REMEDY = "`mlrack doctor` looks for the cause. A new run goes on from here."


@dataclass(frozen=True)
class Fault:
    """A faulty state of the cluster that fails a wait if it lasts. Slowness alone is no fault."""

    #: The fault's identity. The fault ages for as long as every check reports this key.
    key: Hashable
    reason: str
    remedy: str = ""
    #: A function that gives lines for the error, such as a log's end. It runs only on failure.
    evidence: Callable[[], Iterable[str]] = tuple
    patience: float = PATIENCE
    #: The number of attempts so far. Until it rises, the cause may have been fixed unnoticed.
    attempts: int | None = None
    #: Whether another attempt is under way. The fault still ages, but does not fail the wait yet.
    trying: bool = False
    #: A write that triggers another attempt. It is tried once, if the fault lasts.
    retry: Callable[[], object] | None = None


@dataclass(frozen=True)
class PendingReason:
    """The reason why an awaited condition does not hold yet. `hopeless` fails the wait at once."""

    reason: str
    hopeless: bool = False
    #: A write that may help. It is tried once, if the reason lasts.
    cure: Callable[[], object] | None = None
    faults: Sequence[Fault] = ()
    #: Whether the applied objects no longer suit the cluster's state, and must be rendered again.
    outdated: bool = False
    #: A write without which the gate cannot hold. It is made at once, each time it is reported.
    next_write: Callable[[], object] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "reason", mask_text(self.reason))


class Gate(ABC):
    """A condition on the cluster that a run can wait for."""

    subject: str

    @abstractmethod
    def check(self, client: Client) -> PendingReason | None:
        """Return None if the condition holds, or else why it does not. A check must not write."""


class WaitFailed(MlrackError):
    pass


def first_unmet_gate(client: Client, gates: Iterable[Gate]) -> tuple[Gate, PendingReason] | None:
    """Return the first wait condition (gate) that does not hold and the reason, or else None.

    Later gates depend on earlier ones, so they are not checked until the earlier ones hold.
    """
    return next(((gate, found) for gate in gates if (found := gate.check(client))), None)


class FaultDurationTracker:
    """A timer that tracks how long each reported fault has lasted, and when it is permanent."""

    def __init__(self) -> None:
        self._first_seen: dict[Hashable, tuple[float, int | None]] = {}

    def record_current_faults(self, faults: Iterable[Fault]) -> None:
        now = monotonic()
        self._first_seen = {f.key: self._first_seen.get(f.key, (now, f.attempts)) for f in faults}

    def age(self, fault: Fault) -> float:
        return monotonic() - self._first_seen[fault.key][0]

    def is_permanent(self, fault: Fault) -> bool:
        at_first = self._first_seen[fault.key][1]
        untried = fault.attempts is not None and fault.attempts == at_first
        patience = max(fault.patience, LONG_PATIENCE) if untried else fault.patience
        return not fault.trying and self.age(fault) >= patience


class _UnmetGateCheck(NamedTuple):
    gate: Gate
    pending: PendingReason
    reads: set[ListQuery | None]
    seconds: float


@dataclass(frozen=True)
class Waiter:
    client: Client
    timeout: float
    progress: Callable[[str], None] = lambda text: None
    #: Called before the wait writes to the cluster, such as to restart a controller.
    before_write: Callable[[], None] = lambda: None

    def wait(self, gates: Iterable[Gate], apply_again: Callable[[], None] | None = None) -> None:
        """Wait until all the conditions (gates) hold, under one deadline.

        `apply_again` is called at most once, when a gate reports that the applied objects are
        outdated.
        """
        watches = ChangeWatcher(self.client.transport)
        try:
            self._poll_until_gates_hold(list(gates), apply_again, watches)
        finally:
            watches.watch_queries(())

    def _poll_until_gates_hold(
        self, gates: list[Gate], apply_again: Callable[[], None] | None, watches: ChangeWatcher
    ) -> None:
        start, clock = monotonic(), FaultDurationTracker()
        remaining, tried = gates, set[Hashable]()
        last, since = "", start
        said, said_at = "", start
        while found := self._check_gates_once(remaining, watches):
            gate, pending, reads, cost = found
            remaining = remaining[remaining.index(gate) :]
            text, now = f"{gate.subject}: {pending.reason}", monotonic()
            clock.record_current_faults(pending.faults)
            if pending.hopeless:
                raise _wait_failed_error(f"Gave up on {text}", pending.faults)
            if permanent := list(filter(clock.is_permanent, pending.faults)):
                raise _wait_failed_error(
                    f"Gave up on {gate.subject}: {permanent[0].reason}", permanent
                )
            if now - start >= self.timeout:
                cause = f"Timed out after {self.timeout:g} s (wait_timeout) on {text}"
                raise _wait_failed_error(cause, pending.faults)
            if text != last:
                last, since = text, now
            if now - said_at >= (_REMIND_SECONDS if text == said else 2):
                said, said_at = text, now
                elapsed = f"{now - start:.0f} of at most {self.timeout:g} s"
                self.progress(f"waiting ({elapsed}) for {text}")
            if pending.cure and gate not in tried and now - since >= _CURE_AFTER_SECONDS:
                tried.add(gate)
                self._run_corrective_write(
                    f"restarting the controller behind {gate.subject}", pending.cure
                )
                remaining = gates
            if pending.next_write:
                self._run_corrective_write(f"helping on {text}", pending.next_write)
            if pending.outdated and apply_again:
                self._run_corrective_write(
                    f"adjusting {gate.subject} to what the nodes have shown", apply_again
                )
                apply_again, clock = None, FaultDurationTracker()
                continue
            for fault in pending.faults:
                due = not fault.trying and clock.age(fault) >= _CURE_AFTER_SECONDS
                if fault.retry and due and fault.key not in tried:
                    tried.add(fault.key)
                    self._run_corrective_write(
                        f"trying once more, since {fault.reason}", fault.retry
                    )
            if now - start >= _WATCH_AFTER_SECONDS and watches.watch_queries(reads):
                # Pause, so that a flood of events (a large rollout) causes no flood of checks.
                # A check reads more in a larger cluster, so the pause grows with its cost.
                sleep(min(0.2 + 4 * cost, 1 + cost, _QUIET_SECONDS))
                until = min(now + _QUIET_SECONDS, start + self.timeout)
                while not watches.changed and monotonic() < until:
                    sleep(0.05)
            else:
                sleep(min(0.1 + (now - start) / 20, 1.0))

    def _check_gates_once(
        self, gates: list[Gate], watches: ChangeWatcher
    ) -> _UnmetGateCheck | None:
        self.client.expire_cached_reads()
        watches.changed, began = False, monotonic()
        with self.client.recording_reads() as reads:
            found = first_unmet_gate(self.client, gates)
        return found and _UnmetGateCheck(*found, reads, monotonic() - began)

    def _run_corrective_write(self, description: str, write: Callable[[], object]) -> None:
        self.progress(description)
        self.before_write()
        write()


def is_quoted_log_line(line: str) -> bool:
    """Return whether a line of an error message is quoted output, such as from a pod's log."""
    return line.startswith(_INDENT) and not line.startswith(f"{_INDENT} ")


def _wait_failed_error(cause: str, faults: Sequence[Fault]) -> WaitFailed:
    if not faults:
        return WaitFailed(cause, _REMEDY)
    evidence = [_INDENT + as_printable_line(line) for line in faults[0].evidence()]
    return WaitFailed("\n".join([cause, *evidence]), f"{faults[0].remedy} {_REMEDY}".lstrip())
