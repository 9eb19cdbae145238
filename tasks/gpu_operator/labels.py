"""Set the node labels that control the GPU Operator."""

import json
from collections.abc import Iterator

from mlrack.errors import Problem
from mlrack.kube.client import Client
from mlrack.kube.objects import Obj, annotations
from mlrack.kube.wait import Gate, PendingReason
from mlrack.preflight import omissions
from mlrack.site import Site
from mlrack.tasks.common.gpus import is_labelled_by_nfd
from mlrack.tasks.common.node_patches import PatchNodesStep, metadata_patch, node_and_label_patch

from .cordon import uncordon_patch
from .drivers import driver_labels
from .keys import (
    MIG_CAPABLE,
    MIG_CONFIG,
    MIG_OFF,
    MIG_STATE,
    NOTE,
    NOTE_FORMAT,
    ROLLOUT_CORDON,
)
from .nodes import (
    AWAITS_REBOOT,
    GpuNode,
    all_nodes,
    names_of,
    reasons_not_to_wait,
    why_node_is_skipped,
)
from .operands import DRIVER, TOOLKIT, operand_name
from .setup import OPT_OUT, GpuSetup
from .sharing import inventory_groups_with_sharing, sharing_labels
from .work import (
    LAYOUT,
    gpu_pods_on,
    is_gpu_layout_changing,
    operand_pods_on,
    pods_blocking_layout_change,
)


class GpuNodeLabelsStep(PatchNodesStep):
    """A step that sets the GPU Operator's node labels from the settings, and removes stale ones.

    A label whose change would restart a pod on the node is left to the node-by-node rollout.
    """

    def __init__(self, site: Site, *, remove: bool = False) -> None:
        """Create the step that labels GPU nodes. With `remove`, it deletes mlrack's GPU labels."""
        patches = _label_removal_patches if remove else _immediate_label_patches
        super().__init__(site, "gpu_operator", "GPU Operator: node labels", patches)


class NfdLabelledNodesGate(Gate):
    """A gate that passes once Node Feature Discovery has labelled the nodes that need an opt-out.

    The GPU Operator deletes an opt-out label from a node on which no GPU has been discovered yet.
    """

    subject = "Node Feature Discovery"

    def __init__(self, site: Site) -> None:
        self._site = site

    def check(self, client: Client) -> PendingReason | None:
        setup, wanted = GpuSetup(self._site), _wanted_labels_by_node(self._site)
        excused = reasons_not_to_wait(setup.nodes, setup.spec)
        # A node is labelled whichever driver has its GPUs, and must have its opt-out by its reboot.
        unseen = (
            node
            for node in setup.nodes
            if excused.get(node.name) in (None, AWAITS_REBOOT) and not is_labelled_by_nfd(node)
        )
        if late := [node for node in unseen if wanted[node.name].keys() & OPT_OUT.values()]:
            return PendingReason(f"it has not labelled {names_of(late)} yet")
        return None


def check_gpu_sharing_not_omitted(site: Site) -> Iterator[Problem]:
    """Refuse to undo a node's GPU sharing merely because `gpu_sharing` is not set."""
    for node in all_nodes(site):
        if node.settings and LAYOUT.keys() & node.list_from_mlrack_annotation("labels"):
            yield from omissions.check_unset_setting_loses_nothing(
                node.settings, "gpu_sharing", [f"the GPU layout of {node.name}"]
            )


def label_patches_for_rollout(site: Site) -> dict[str, Obj]:
    """Return, by node, the GPU label patch that restarts pods, and so must wait for a cordon."""

    def compute() -> dict[str, Obj]:
        wanted = _wanted_labels_by_node(site)
        return {
            node.name: _node_label_patch(
                node, wanted[node.name], inventory_groups_with_sharing(node), set()
            )
            for node in all_nodes(site)
            if node.settings
            and node.name in wanted
            and _label_keys_that_restart_pods(site, node, wanted[node.name])
        }

    return site.live.compute_once(("deferred labels",), compute)


def _immediate_label_patches(site: Site) -> Iterator[tuple[Obj, Obj]]:
    wanted = _wanted_labels_by_node(site)
    for node in (node for node in all_nodes(site) if node.settings):
        groups = inventory_groups_with_sharing(node) if node.name in wanted else []
        kept = (
            _label_keys_that_restart_pods(site, node, wanted[node.name])
            if node.name in wanted
            else set()
        )
        yield node.obj, _node_label_patch(node, wanted.get(node.name, {}), groups, kept)


def _label_keys_that_restart_pods(
    site: Site, node: GpuNode, wanted_labels: dict[str, str]
) -> set[str]:
    """Return the labels whose change would start, stop or restart a pod on a working node."""
    keys = set(LAYOUT if is_gpu_layout_changing(site, node) else ())
    for key, app in ((OPT_OUT["driver"], DRIVER), (OPT_OUT["toolkit"], TOOLKIT)):
        is_off = node.labels.get(key) == "false"
        starts = (
            is_off
            and key not in wanted_labels
            and key in node.list_from_mlrack_annotation("labels")
        )
        stops = (
            not is_off
            and key in wanted_labels
            and app in map(operand_name, operand_pods_on(site, node))
        )
        keys.update([key] if starts or stops else ())
    if not keys or node.name in pods_blocking_layout_change(site):
        return keys
    if why_node_is_skipped(node) or not operand_pods_on(site, node):
        return keys if gpu_pods_on(site, [node]) and not site.settings.disrupt_jobs else set()
    return keys


def _label_removal_patches(site: Site) -> Iterator[tuple[Obj, Obj]]:
    for node in all_nodes(site):
        yield node.obj, _node_label_patch(node, {}, [], set())
        yield node_and_label_patch(node.obj, driver_labels(None))
        yield node.obj, uncordon_patch(node.obj) if ROLLOUT_CORDON in annotations(node.obj) else {}


def _wanted_labels_by_node(site: Site) -> dict[str, dict[str, str]]:
    setup = GpuSetup(site)
    offered = {part for part in OPT_OUT if setup.provider_settings_of_nodes(part) != {"host"}}
    return {
        node.name: sharing_labels(site, node)
        | {
            label: "false"
            for part, label in OPT_OUT.items()
            # An existing opt-out label stays, since the operator may still run that part.
            if (part in offered or label in node.list_from_mlrack_annotation("labels"))
            and setup.is_provided_by_host(part, node)
        }
        for node in setup.nodes
    }


def _node_label_patch(
    node: GpuNode,
    wanted_labels: dict[str, str],
    inventory_groups: list[str],
    unchanged_keys: set[str],
) -> Obj:
    """Return the patch that sets a node's GPU labels and lists them in mlrack's annotation.

    The labels in `unchanged_keys` keep their values, and mlrack keeps those of them that it owns.
    """
    noted = node.list_from_mlrack_annotation("labels")
    labels = {
        key: wanted_labels.get(key) for key in (*noted, *wanted_labels) if key not in unchanged_keys
    }
    ours = sorted((wanted_labels.keys() - unchanged_keys) | unchanged_keys.intersection(noted))
    if MIG_CONFIG in labels:
        # Removing the label would leave the GPUs divided, so MIG is turned off explicitly.
        if MIG_CONFIG not in wanted_labels and node.labels.get(MIG_CAPABLE) == "true":
            labels[MIG_CONFIG] = MIG_OFF
        # The state of the previous layout must not be taken for that of the new one.
        if labels[MIG_CONFIG] != node.labels.get(MIG_CONFIG):
            awaited = labels[MIG_CONFIG] not in (None, MIG_OFF) or (
                labels[MIG_CONFIG] and node.labels.get(MIG_CAPABLE) == "true"
            )
            labels[MIG_STATE] = "pending" if awaited else None
    content = {"format": NOTE_FORMAT, "labels": ours, "groups": inventory_groups}
    note = {NOTE: json.dumps(content) if ours or inventory_groups else None}
    # One request writes the labels and the annotation, so a killed run cannot leave them at odds.
    return metadata_patch(node.obj, labels, note)
