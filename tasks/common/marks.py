"""The labels and taints that the settings give a node, beside those that others have set."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from mlrack.errors import MlrackError
from mlrack.kube.nodes import taints, tolerates
from mlrack.kube.objects import Obj, annotations, labels, name_of
from mlrack.settings.nodes import parse_taint
from mlrack.settings.queues import GPU
from mlrack.site import Member

#: Annotation on a Node: those of `node_labels` and `node_taints` that mlrack has put there.
NOTE = "mlrack/marks"
_FORMAT = 1


class Marks(NamedTuple):
    labels: dict[str, str]
    taints: list[Obj]

    @property
    def note(self) -> str | None:
        return json.dumps({"format": _FORMAT, **self._asdict()}) if any(self) else None


def read_note(node: Obj, key: str, *parts: str) -> Obj:
    """One of our annotations in JSON, which must have these parts. Empty where there is none."""
    if (text := annotations(node).get(key)) is None:
        return {}
    try:
        note = json.loads(text)
        if note["format"] == _FORMAT and all(isinstance(note[p], list | dict) for p in parts):
            return dict(note)
    except (ValueError, KeyError, TypeError):
        pass
    name = name_of(node)
    raise MlrackError(
        f"The annotation {key} on node {name} is damaged, or from a newer mlrack.",
        f"Upgrade mlrack, or run `kubectl annotate node {name} {key}-`.",
    )


def noted(node: Obj) -> Marks:
    note = read_note(node, NOTE, *Marks._fields)
    return Marks(note.get("labels", {}), note.get("taints", []))


def declared(node: Member) -> Marks:
    """For a node that this run leaves as it is: those that it was given before."""
    settings = node.settings
    if not settings or (settings.only and "nodes" not in settings.only):
        return noted(node.obj)
    return Marks(settings.node_labels, list(map(parse_taint, settings.node_taints)))


def with_marks(node: Obj, wanted: Marks) -> tuple[Marks, Marks]:
    """All that the node then has, and which of that is ours.

    What was there before we asked for it is not, nor what someone has since given another value.
    """
    ours = noted(node)
    their_labels = {k: v for k, v in labels(node).items() if ours.labels.get(k) != v}
    their_taints = [taint for taint in taints(node) if taint not in ours.taints]
    added = Marks(
        {key: value for key, value in wanted.labels.items() if their_labels.get(key) != value},
        [taint for taint in wanted.taints if taint not in their_taints],
    )
    replaced = [(taint["key"], taint["effect"]) for taint in added.taints]
    staying = [taint for taint in their_taints if (taint["key"], taint["effect"]) not in replaced]
    return Marks(their_labels | added.labels, staying + added.taints), added


def coming(node: Member) -> Marks:
    """All that it has once this run has marked it."""
    return with_marks(node.obj, declared(node))[0]


def tolerations_for(nodes: Iterable[Member], present: Iterable[Obj] = ()) -> list[Obj]:
    """`present`, and what else a pod needs for our taints and the usual GPU one on these nodes."""
    return tolerating(taints_to_tolerate(nodes), present)


def taints_to_tolerate(nodes: Iterable[Member]) -> list[Obj]:
    """Each of them once."""
    found: dict[tuple[str, str | None, str], Obj] = {}
    for node in nodes:
        usual = (t for t in coming(node).taints if (t["key"], t["effect"]) == (GPU, "NoSchedule"))
        for taint in (*usual, *declared(node).taints):
            found[taint["key"], taint.get("value"), taint["effect"]] = taint
    return list(found.values())


def tolerating(found: Iterable[Obj], present: Iterable[Obj]) -> list[Obj]:
    needed = {(taint["key"], taint["effect"]) for taint in found if not tolerates(present, taint)}
    added = ({"key": key, "operator": "Exists", "effect": effect} for key, effect in sorted(needed))
    return [*present, *added]


def add_tolerations(nodes: Iterable[Member], spec: Obj) -> None:
    if tolerations := tolerations_for(nodes, spec.get("tolerations") or []):
        spec["tolerations"] = tolerations
