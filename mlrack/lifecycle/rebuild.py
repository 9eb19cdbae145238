"""What a rebuild may take down: only what it has seen running as the deploy will make it."""

from collections.abc import Iterator

from mlrack.component import unfinished_pods
from mlrack.kube.changes import Change
from mlrack.kube.names import WORKLOADS
from mlrack.kube.objects import Ref, dig, is_true, name_of
from mlrack.kube.pods import workload_of
from mlrack.kube.prune import Removal
from mlrack.kube.record import Record
from mlrack.lifecycle.uninstall import Uninstall
from mlrack.stack import RenderedComponent, Stack


def is_unready(due: list[Change]) -> bool:
    """By a component's part of the plan. So it is after a run that was killed."""
    kinds = {change.subject.partition("/")[0] for change in due if change.action == "create"}
    return bool(kinds & WORKLOADS) or any(change.action == "wait" for change in due)


def reasons_to_stay(stack: Stack, part: RenderedComponent, due: list[Change]) -> Iterator[str]:
    site, refs = stack.site, set(map(Ref.of, part.objects()))
    yield from part.component.rules.reasons_to_stay(site)
    if is_unready(due):
        yield "it is not whole and ready"
    if any(field.path.endswith(".image") for change in due for field in change.fields):
        yield "it gets images that have not run here yet"
    if any(any(stack.ignored_fields(ref)) for ref in refs):
        yield "what `ignore_fields` names would be lost"
    ready = (node for node in site.nodes if is_true(node, "Ready"))
    takes_pods = {name_of(node) for node in ready if not dig(node, "spec", "unschedulable")}
    for pod in unfinished_pods(site):
        workload, node = workload_of(pod), pod["spec"].get("nodeName")
        if (
            workload
            and workload in refs
            and workload.kind != "DaemonSet"
            and node not in takes_pods
        ):
            yield f"{workload} runs on {node}, which takes no new pods"


class TakeDown(Uninstall):
    """Namespaces stay, with what people added to them. What is not wanted is left to prune."""

    def _stale(self) -> dict[str, list[Ref]]:
        returning = {Ref.of(obj) for obj in self._stack.objects() if obj["kind"] != "Namespace"}
        stale = super()._stale().items()
        return {name: [ref for ref in refs if ref in returning] for name, refs in stale}

    def _record_after(self, removal: Removal) -> Record:
        return self._site.record
