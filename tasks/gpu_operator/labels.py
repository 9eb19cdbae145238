"""The node labels that steer the operator. Nodes are patched, and never enter the record."""

import json
from collections.abc import Iterator

from mlrack.component import Step
from mlrack.errors import Problem
from mlrack.kube.changes import Change, FieldChange
from mlrack.kube.objects import Obj, annotations
from mlrack.preflight import slips
from mlrack.run import guard
from mlrack.site import Site

from .keys import MIG_CAPABLE, MIG_CONFIG, MIG_OFF, MIG_STATE, NOTE, NOTE_FORMAT
from .nodes import GpuNode, all_nodes
from .setup import OPT_OUT, GpuSetup
from .sharing import sharing_groups, sharing_labels
from .work import LAYOUT, held_layouts


class NodeLabels(Step):
    """Sets the labels that the settings call for, and takes back those that they no longer do."""

    name = "GPU Operator: node labels"
    component = "gpu_operator"

    def __init__(self, site: Site, *, remove: bool = False) -> None:
        """With `remove`, all our labels go, as when the operator does."""
        self._site = site
        self._remove = remove

    def plan(self) -> list[Change]:
        site, due = self._site, self._patches()
        held = {} if self._remove else held_layouts(site)
        return [
            *(
                guard.held(f"Node/{name}", "its new GPU layout", pods)
                for name, pods in held.items()
            ),
            *(Change("change", f"Node/{node.name}", _fields(node, patch)) for node, patch in due),
        ]

    def execute(self) -> None:
        for node, patch in self._patches():
            # One request for the labels and the note, so that no kill can part them.
            self._site.cluster.patch(node.obj, {"metadata": patch})

    def _patches(self) -> list[tuple[GpuNode, Obj]]:
        site = self._site
        wanted, held = ({}, {}) if self._remove else (_wanted(site), held_layouts(site))
        patches = []
        for node in all_nodes(site):
            groups = sharing_groups(site, node) if node.name in wanted else []
            kept = LAYOUT.keys() if node.name in held else ()
            if node.obj and (patch := _patch(node, wanted.get(node.name, {}), groups, set(kept))):
                patches.append((node, patch))
        return patches


def lost_layouts(site: Site) -> Iterator[Problem]:
    divided = (node for node in all_nodes(site) if LAYOUT.keys() & node.noted("labels"))
    losses = (f"the GPU layout of {node.name}" for node in divided)
    return slips.missing(site.settings, "gpu_sharing", losses)


def _wanted(site: Site) -> dict[str, dict[str, str]]:
    setup = GpuSetup(site)
    return {
        node.name: sharing_labels(site, node)
        | {
            label: "false"
            for part, label in OPT_OUT.items()
            if setup.mode(part) == "auto" and setup.from_host(part, node)
        }
        for node in setup.nodes
    }


def _patch(node: GpuNode, wanted: dict[str, str], groups: list[str], kept: set[str]) -> Obj:
    """The `kept` labels stay as they are, and stay ours."""
    noted = node.noted("labels")
    labels = {key: wanted.get(key) for key in (*noted, *wanted) if key not in kept}
    ours = sorted((wanted.keys() - kept) | kept.intersection(noted))
    if MIG_CONFIG in labels:
        # Without the label the GPUs would stay divided.
        if MIG_CONFIG not in wanted and node.labels.get(MIG_CAPABLE) == "true":
            labels[MIG_CONFIG] = MIG_OFF
        # The state of the previous layout must not be taken for that of the new one.
        if labels[MIG_CONFIG] != node.labels.get(MIG_CONFIG):
            awaited = labels[MIG_CONFIG] not in (None, MIG_OFF) or (
                labels[MIG_CONFIG] and node.labels.get(MIG_CAPABLE) == "true"
            )
            labels[MIG_STATE] = "pending" if awaited else None
    patch: Obj = {}
    if changed := {key: value for key, value in labels.items() if node.labels.get(key) != value}:
        patch["labels"] = changed
    content = {"format": NOTE_FORMAT, "labels": ours, "groups": groups}
    note = json.dumps(content) if ours or groups else None
    if note != annotations(node.obj).get(NOTE):
        patch["annotations"] = {NOTE: note}
    return patch


def _fields(node: GpuNode, patch: Obj) -> tuple[FieldChange, ...]:
    section = "labels" if "labels" in patch else "annotations"
    before = node.obj["metadata"].get(section) or {}
    return tuple(
        FieldChange(f"metadata.{section}.{key}", before.get(key), value)
        for key, value in patch[section].items()
    )
