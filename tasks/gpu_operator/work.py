"""The pods that stand on the driver, and on each node's GPU layout."""

from collections import defaultdict
from collections.abc import Iterable
from weakref import WeakKeyDictionary

from mlrack.component import unfinished_pods
from mlrack.kube.objects import Obj, containers, dig, namespace_of
from mlrack.site import Member, Site

from .devices import GPU, MIG_PREFIX
from .keys import LOADED_DRIVER, MIG_CONFIG, MIG_OFF, PLUGIN_CONFIG
from .nodes import NAMESPACE, GpuNode, admits_driver, all_nodes, gpu_nodes
from .setup import live_policy
from .sharing import UNSHARED, mig_strategy, sharing_labels

#: The labels that divide a node's GPUs, and what their absence means.
LAYOUT = {MIG_CONFIG: MIG_OFF, PLUGIN_CONFIG: UNSHARED}

_held: WeakKeyDictionary[Site, dict[str, list[Obj]]] = WeakKeyDictionary()


def gpu_pods(site: Site) -> list[Obj]:
    def asks(pod: Obj) -> bool:
        limits = (dig(each, "resources", "limits", default={}) for each in containers(pod["spec"]))
        amounts = (item for each in limits for item in each.items())
        return any(name.startswith((GPU, MIG_PREFIX)) and n != "0" for name, n in amounts)

    return [pod for pod in unfinished_pods(site) if asks(pod) and namespace_of(pod) != NAMESPACE]


def driver_users(site: Site, unless_loaded: str | None = None) -> list[Obj]:
    """The pods on the operator's own driver, but for those where it has that version."""
    if dig(live_policy(site), "spec", "driver", "enabled") is False:
        return []
    nodes = (node for node in all_nodes(site) if admits_driver(node.obj))
    return pods_on(site, [n for n in nodes if n.labels.get(LOADED_DRIVER, "") != unless_loaded])


def mig_users(site: Site) -> list[Obj]:
    return pods_on(
        site, [n for n in all_nodes(site) if n.labels.get(MIG_CONFIG, MIG_OFF) != MIG_OFF]
    )


def held_layouts(site: Site) -> dict[str, list[Obj]]:
    """The nodes that keep their layout, and the pods that this is for.

    A node stays held for the whole run, since its labels and the plugin's config must agree.
    """
    held = _held.setdefault(site, {})
    if not site.settings.disrupt_jobs:
        site.live.once(("held layouts",), lambda: _hold_busy_nodes(site, held))
    return held


def _hold_busy_nodes(site: Site, held: dict[str, list[Obj]]) -> None:
    nodes = (node for node in gpu_nodes(site) if node.settings and node.name not in held)
    if not (changing := [node for node in nodes if gets_new_layout(site, node)]):
        return
    # A new layout may rest on a new strategy, which is one for all nodes.
    strategy = dig(live_policy(site), "spec", "mig", "strategy")
    others = mig_users(site) if strategy != mig_strategy(site) else []
    for node in changing:
        if pods := pods_on(site, [node]) or others:
            held[node.name] = pods


def gets_new_layout(site: Site, node: GpuNode) -> bool:
    wanted = sharing_labels(site, node)
    ours = LAYOUT.keys() & {*wanted, *node.noted("labels")}
    return any(node.labels.get(key, LAYOUT[key]) != wanted.get(key, LAYOUT[key]) for key in ours)


def pods_on(site: Site, nodes: Iterable[Member]) -> list[Obj]:
    def index() -> dict[str, list[Obj]]:
        by_node = defaultdict(list)
        for pod in gpu_pods(site):
            by_node[pod["spec"].get("nodeName")].append(pod)
        return by_node

    return [pod for node in nodes for pod in site.live.once(("gpu pods",), index)[node.name]]
