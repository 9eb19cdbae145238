"""Manage the nodes' labels and taints, and finish the drains and returns that are under way."""

from collections.abc import Iterator

from mlrack import preflight
from mlrack.component import LifecycleRules, Step, Upgrade
from mlrack.deploy import component
from mlrack.errors import Problem, warning_problem
from mlrack.kube.nodes import DRAINED, drain_state
from mlrack.kube.objects import Obj
from mlrack.operations import kubernetes
from mlrack.run import RETIRED
from mlrack.site import Site
from mlrack.stack import kubelet_folder
from mlrack.tasks.common.marks import labels_and_taints_after_run
from mlrack.tasks.common.node_patches import PatchNodesStep

from .marking import label_and_taint_patches, label_and_taint_removal_patches
from .service import FinishDrainsStep, ReturnNodesToServiceStep


class _NodesLifecycleRules(LifecycleRules):
    notes = (RETIRED, kubelet_folder.NOTE)
    node_label_prefixes = ("mlrack/",)

    def planned_nodes(self, site: Site, nodes: list[Obj]) -> list[Obj]:
        planned = []
        for node in site.nodes_with_settings(nodes):
            after = labels_and_taints_after_run(node)
            metadata = {**node.obj["metadata"], "labels": after.labels}
            spec = {**node.obj["spec"], "taints": after.taints}
            planned.append({**node.obj, "metadata": metadata, "spec": spec})
        return planned

    def steps_before_upgrade(self, site: Site, upgrade: Upgrade) -> list[Step]:
        """Set the labels and taints early, so that they are there when the first pod starts."""
        return [PatchNodesStep(site, "nodes", "Nodes: labels and taints", label_and_taint_patches)]

    def steps_after_removal(self, site: Site) -> list[Step]:
        return [
            PatchNodesStep(
                site, "nodes", "Nodes: labels and taints", label_and_taint_removal_patches
            )
        ]


@component("nodes", "Nodes", rules=_NodesLifecycleRules())
def install(site: Site) -> None:
    preflight.check(_warn_of_drained_or_unlisted_nodes, site)
    # A retired host is forgotten once it has joined again or has left the inventory.
    if site.machines:
        site.set_persistent_note(RETIRED, sorted(site.retired) or None)
    kubernetes.after("gpu_operator")  # A returning node needs its driver.
    kubernetes.run(FinishDrainsStep(site))
    kubernetes.run(ReturnNodesToServiceStep(site))


def _warn_of_drained_or_unlisted_nodes(site: Site) -> Iterator[Problem]:
    for node in site.nodes_with_settings():
        if drain_state(node.obj) == DRAINED:
            cause = "It is drained, and the run goes on without it."
            yield warning_problem(
                node.name, cause, f"`mlrack node return {node.name}` brings it back."
            )
        elif site.machines and not node.settings:
            yield warning_problem(
                node.name,
                "It is in the cluster and not in the inventory, so it is left as it is.",
                "List it in control_plane, gpu_nodes or workers, or take it out of the cluster.",
            )
