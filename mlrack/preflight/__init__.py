"""Tasks register their checks here. All run before the first write, and report in one table."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from pyinfra.api.state import State
from pyinfra.context import ctx_state

from mlrack.component import listing
from mlrack.errors import Problem
from mlrack.facts import HostFacts
from mlrack.site import Machine

__all__ = ["check", "check_hosts"]

#: It yields problems, or raises MlrackError for one.
HostCheck = Callable[[Machine, HostFacts], Iterable[Problem] | None]
#: Each check, and whether it has been made.
host_checks: WeakKeyDictionary[State, dict[HostCheck, bool]] = WeakKeyDictionary()


def check(problems: Callable[..., Iterable[Problem] | None], *arguments: Any) -> None:
    """In a component's body: `problems(*arguments)` gives its rows of the table."""
    listing().checks.append(partial(problems, *arguments))


def check_hosts(problems: HostCheck) -> None:
    """In a host task. It is called for every host that the survey has read."""
    host_checks.setdefault(ctx_state.get(), {}).setdefault(problems, False)
