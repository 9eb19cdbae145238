"""What a rule says, and how a rule is declared."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mlrack.doctor.snapshot import ClusterSnapshot


@dataclass(frozen=True)
class Finding:
    """One fault. Findings of one rule with the same cause are shown as one."""

    #: `Kind/namespace/name`, or a host.
    subject: str
    cause: str
    #: What was seen, a line each.
    evidence: Sequence[str]
    remedy: str
    #: The next command, quoted for a shell.
    command: str
    #: Names of what this fault takes down, beside its subject.
    breaks: Collection[str] = ()
    #: Names of what the subject relies on. If a finding breaks one, this one is its consequence.
    needs: Collection[str] = ()
    #: It is worth knowing and no fault, such as a job that waits its turn.
    normal: bool = False
    #: It only says that something is not there, which is no news in the middle of a deploy.
    absence: bool = False
    #: The rule's name. The report fills it in.
    rule: str = ""
    #: Further subjects with the same cause.
    also: Sequence[str] = ()
    #: What follows from it, and will mend with it. The report fills it in.
    consequences: Sequence["Finding"] = ()


Check = Callable[["ClusterSnapshot"], Iterable[Finding]]


@dataclass(frozen=True)
class Rule:
    name: str
    check: Check
    #: It runs only where this component is enabled.
    component: str = ""


def rule(name: str, component: str = "") -> Callable[[Check], Rule]:
    """Makes a rule of a function in one of the modules of `mlrack.doctor.rules`."""
    return lambda check: Rule(name, check, component)
