"""Where the platform's own pods run: off the GPU nodes, where other nodes take them."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from mlrack.kube.names import COMPONENT, WORKLOADS
from mlrack.kube.nodes import barring
from mlrack.kube.objects import Obj, dig, ensure, labels
from mlrack.site import Member, Site
from mlrack.tasks.gpu_operator.nodes import GpuNode, all_nodes, has_gpu, is_surveyed

from .marks import coming, tolerations_for

#: Our label on the nodes that the platform's pods prefer.
PLATFORM = "mlrack/platform"
# Only a preference, so that a pod can follow its claim, and can start while those nodes are down.
_PREFERENCE = {
    "weight": 100,
    "preference": {"matchExpressions": [{"key": PLATFORM, "operator": "Exists"}]},
}
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"

_decided: WeakKeyDictionary[Site, bool] = WeakKeyDictionary()


def placed(site: Site, objects: list[Obj]) -> list[Obj]:
    """Gives their workloads that preference, and the tolerations that they need."""
    nodes = site.members()
    all_tainted = not any(map(_is_open, nodes))
    for obj in (obj for obj in objects if obj["kind"] in (*WORKLOADS, "Job")):
        spec = obj["spec"]["template"]["spec"]
        if all_tainted or obj["kind"] == "DaemonSet":
            add_tolerations(nodes, spec)
        if obj["kind"] in ("Deployment", "StatefulSet") and keeps_off_gpus(site):
            affinity = ensure(spec, "affinity", "nodeAffinity")
            affinity[_PREFERRED] = [*(affinity.get(_PREFERRED) or []), _PREFERENCE]
    return objects


def add_tolerations(nodes: Iterable[Member], spec: Obj) -> None:
    if tolerations := tolerations_for(nodes, spec.get("tolerations") or []):
        spec["tolerations"] = tolerations


def keeps_off_gpus(site: Site) -> bool:
    """Decided once for a run, since the run itself makes a new site an existing one."""
    if site not in _decided:
        said = site.settings.keep_off_gpu_nodes
        _decided[site] = _by_default(site) if said is None else said
    return _decided[site]


def suits_platform(node: GpuNode) -> bool:
    looked_at = is_surveyed(node) or bool(node.machine)
    return looked_at and not has_gpu(node) and _is_open(node)


def _by_default(site: Site) -> bool:
    """Pods that run are not restarted for this, one way or the other."""
    ours = [o for o in site.live.list("apps/v1", "Deployment") if COMPONENT in labels(o)]
    if ours or site.settings.adopt:
        affinities = (dig(o, "spec", "template", "spec", "affinity", "nodeAffinity") for o in ours)
        return any(_PREFERENCE in dig(each, _PREFERRED, default=[]) for each in affinities)
    return any(suits_platform(node) for node in all_nodes(site) if node.obj)


def _is_open(node: Member) -> bool:
    return not barring(coming(node).taints)
