"""Format changes, and text from other programs, as lines for the plan and a deploy's log."""

import difflib
import json
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import click

from mlrack.kube.changes import Action, Change, FieldChange
from mlrack.masking import mask_text
from mlrack.suggestions import complete_commands

_COLOURS: dict[Action, str] = {
    "create": "green",
    "change": "yellow",
    "replace": "magenta",
    "delete": "red",
    "restart": "magenta",
    "run": "cyan",
    "wait": "cyan",
    "held": "yellow",
}
_DECISIONS = ("held", "delete", "replace", "restart")
_WORKLOADS = ("Deployment/", "DaemonSet/", "StatefulSet/")
_FIELDS = 40
_SCHEMA_FIELDS = 5
_WIDTH = 200
# A plan with more lines than this folds each component that has over a quarter of this number.
_SMALL = 60
_UNFOLD = "`mlrack plan --full` shows"
# A long line keeps this many characters at each end, because programs put the cause first and their
# advice last.
_LINE_END = 500
_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-9;?]*[a-zA-Z]")


def plan_lines(changes: Mapping[str, list[Change]], *, full: bool) -> Iterator[str]:
    """Yield the plan: the changes that need a decision, a count per component, then the details."""
    if not (due := [change for listed in changes.values() for change in listed]):
        return
    yield from _titled_section_lines(
        "Before you deploy", change_lines(_disruptive_changes(due), diff=False)
    )
    width = max(map(len, changes))
    counts = (
        f"{name:<{width}}  {_format_action_counts(listed)}"
        for name, listed in changes.items()
        if listed
    )
    yield from _titled_section_lines("By component", counts)
    rest = {
        name: [each for each in listed if each.fields or each.action not in _DECISIONS]
        for name, listed in changes.items()
    }
    details = {name: list(change_lines(rest[name], diff=True, full=full)) for name in rest}
    large = not full and sum(map(len, details.values())) > _SMALL
    bulky = [name for name, lines in details.items() if large and len(lines) > _SMALL // 4]
    for name, lines in details.items():
        yield from _titled_section_lines(
            name, _summarised_change_lines(rest[name]) if name in bulky else lines
        )
    if bulky:
        yield complete_commands(f"This plan is shortened. {_UNFOLD} every object and field.")
    yield f"Due: {_format_action_counts(due)}."


def change_lines(changes: Iterable[Change], *, diff: bool, full: bool = False) -> Iterator[str]:
    for change in changes:
        yield _change_headline(change.action, change.subject, change.note)
        fields = shown = change.fields if diff else ()
        if not full:
            plain = tuple(field for field in fields if ".openAPIV3Schema" not in field.path)
            shown = (plain if len(fields) - len(plain) > _SCHEMA_FIELDS else fields)[:_FIELDS]
        for field in shown:
            yield from (f"          {line}" for line in _field_change_lines(field))
        if hidden := len(fields) - len(shown):
            yield complete_commands(
                f"          {hidden} folded, of {len(fields)} fields; {_UNFOLD} them"
            )


def as_printable_line(text: str) -> str:
    """Return the text as one printable line of limited length, with secrets masked.

    A pod's log must not move the terminal's cursor or fill the screen.
    """
    plain = mask_text(_ESCAPE_SEQUENCE.sub("", text))
    line = " ".join("".join(c if c.isprintable() else " " for c in plain).split())
    return line if len(line) <= 2 * _LINE_END else f"{line[:_LINE_END]} ... {line[-_LINE_END:]}"


def _change_headline(action: Action, subject: str, note: str = "") -> str:
    word = click.style(f"{action:<7}", fg=_COLOURS[action])
    return f"{word} {subject}" + (f"  ({' '.join(note.split())})" if note else "")


def _titled_section_lines(title: str, lines: Iterable[str]) -> list[str]:
    body = [f"  {line}" for line in lines]
    return [click.style(title, bold=True), *body, ""] if body else []


def _format_action_counts(changes: list[Change]) -> str:
    return ", ".join(f"{n} {word}" for word, n in Counter(c.action for c in changes).items())


def _disruptive_changes(changes: list[Change]) -> Iterator[Change]:
    # A restart with field changes comes first, because it brings something new, such as a driver.
    yield from sorted(
        (change for change in changes if change.action in _DECISIONS),
        key=lambda c: -1 if c.action == "restart" and c.fields else _DECISIONS.index(c.action),
    )
    if names := [change.subject for change in changes if _restarts_pods(change)]:
        whose = ", ".join(names) if len(names) < 3 else f"{len(names)} workloads, named below"
        yield Change("restart", f"the pods of {whose}")


def _restarts_pods(change: Change) -> bool:
    is_workload = change.action == "change" and change.subject.startswith(_WORKLOADS)
    return is_workload and any(field.path.startswith("spec.template") for field in change.fields)


def _summarised_change_lines(changes: list[Change]) -> Iterator[str]:
    """Yield the short form of a component's changes.

    A change is named if it has a note, restarts pods or reverts someone's edit. The other changes
    are counted by kind.
    """
    bulk: dict[Action, Counter[str]] = {}
    for change in (change for change in changes if change.action not in _DECISIONS):
        edits = tuple(field for field in change.fields if field.manager)
        note = change.note or (_describe_image_changes(change) if _restarts_pods(change) else "")
        if edits or (note and not note.startswith("not validated")):
            note = textwrap.shorten(note, 90, placeholder=" ...")
            yield from change_lines([replace(change, fields=edits, note=note)], diff=True)
        else:
            # Reduce the subject to the object's kind, or to what is changed on a host.
            kind = re.sub(r"^([A-Z]\w*)/.*|^[^:\s]+:", r"\1", change.subject)
            bulk.setdefault(change.action, Counter())[kind] += 1
    for action, kinds in bulk.items():
        items = [kind if n == 1 and " " in kind else f"{n} {kind}" for kind, n in kinds.items()]
        yield from (
            _change_headline(action, ", ".join(items[n : n + 5])) for n in range(0, len(items), 5)
        )


def _describe_image_changes(change: Change) -> str:
    moves = (
        " -> ".join(str(image).rpartition("/")[2] for image in (field.before, field.after))
        for field in change.fields
        if field.path.endswith(".image")
    )
    short = (re.sub(r"^(\S+:)(\S+ -> )\1", r"\2", move) for move in dict.fromkeys(moves))
    return ", ".join(short) or "its pods restart"


def _field_change_lines(field: FieldChange) -> Iterator[str]:
    by = f"  (set by {field.manager})" if field.manager else ""
    old, new = field.before or "", field.after or ""
    if isinstance(old, str) and isinstance(new, str) and "\n" in old + new:
        yield f"{field.path}:{by}"
        lines = list(difflib.unified_diff(old.splitlines(), new.splitlines(), n=1, lineterm=""))
        for line in lines[2:]:
            yield "  " + click.style(line, fg={"+": "green", "-": "red"}.get(line[0]))
    else:
        yield f"{field.path}: {_format_value(field.before)} -> {_format_value(field.after)}{by}"


def _format_value(value: Any) -> str:
    text = "(absent)" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _WIDTH else f"{text[:_WIDTH]}..."
