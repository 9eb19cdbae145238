"""What a run is about to do, in the words that the plan shows."""

from dataclasses import dataclass
from typing import Any, Literal

Action = Literal["create", "change", "replace", "delete", "restart", "run", "wait", "held"]


@dataclass(frozen=True)
class FieldChange:
    """One field. None stands for absent. Secret values are masked before they get here."""

    path: str
    before: Any
    after: Any
    #: The field manager that wrote the live value, where that was not mlrack.
    manager: str = ""


@dataclass(frozen=True)
class Change:
    action: Action
    #: `Kind/namespace/name`, or `host:path` on a host.
    subject: str
    fields: tuple[FieldChange, ...] = ()
    note: str = ""
