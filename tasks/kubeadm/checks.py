"""Check the hosts against each other and against the cluster, before any change."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from mlrack.errors import Problem, short_list, warning_problem
from mlrack.facts.shell import run_as_root
from mlrack.kube.objects import dig, is_condition_true, labels, name_of

from . import host_checks
from .cluster_host import ClusterHost
from .cluster_run import ClusterRun
from .network import CONTROL_PLANE
from .restoring import recovering_host
from .upgrade import outdated_control_planes
from .versions import version_problems

_SKEW_SECONDS = 10
# kubeadm dates its certificates five minutes back, and this machine must accept them.
_OWN_SKEW_SECONDS = 240
# A datagram makes the kernel ask who has the address. Any machine answers that, firewall or not.
_WHO_HAS = """
    ip neighbour flush to "$1"
    bash -c 'echo >"/dev/udp/$0/9"' "$1"
    sleep 0.3
    ip neighbour show to "$1"
"""


def preflight_problems(run: ClusterRun) -> Iterator[Problem]:
    """Yield every problem that cluster.py's preflight finds in the hosts and the cluster."""
    sound = []
    for node in run.nodes:
        owner = host_checks.ownership_problem(node)
        found = [owner] if owner else list(host_checks.system_problems(node))
        yield from found
        sound += [] if found else [node]
    yield from _duplicate_host_problems(sound)
    yield from _clock_problems(sound)
    yield from (missing := list(_control_plane_problems(run)))
    if missing or any(node.is_control_plane and node not in sound for node in run.nodes):
        return  # The other checks need the cluster's address and version.
    for node in sound:
        yield from host_checks.host_problems(run, node)
    yield from (refused := list(_upgrade_problems(run)))
    for node in sound if not refused else ():
        yield from host_checks.program_problems(run, node)
    yield from _address_problems(run)
    yield from _node_problems(run)


def _duplicate_host_problems(nodes: list[ClusterHost]) -> Iterator[Problem]:
    cloned = "On all but one, empty /etc/machine-id and reboot. If they are one host, list it once."
    keys: tuple[tuple[str, Callable[[ClusterHost], str], str], ...] = (
        ("hostname", lambda node: node.name, "Give each its own hostname, or its own `node_name`."),
        ("machine id", lambda node: node.facts.machine_id, cloned),
        ("address", lambda node: node.node_ip, "Give each its own, or set `node_ip`."),
    )
    for what, key, remedy in keys:
        groups = defaultdict(list)
        for node in nodes:
            groups[key(node)].append(node.host.name)
        for value, names in groups.items():
            if names[1:]:
                yield Problem(", ".join(names), f"They have the same {what}, {value}.", remedy)


def _clock_problems(nodes: list[ClusterHost]) -> Iterator[Problem]:
    """Report the hosts whose clocks differ for certain. For a joined host, that is a warning."""
    if not (first := min(nodes, key=lambda node: not node.is_control_plane, default=None)):
        return
    low, high = first.facts.clock_offset_bounds
    remedy = "Set the clocks, and keep them right with chrony or systemd-timesyncd."
    if (skew := max(low, -high)) > _OWN_SKEW_SECONDS:
        cause = f"Its clock differs by {skew:.0f} s from this machine's."
        yield Problem(first.host.name, cause, remedy, warning=first.facts.is_member)
    for node in nodes:
        least, most = node.facts.clock_offset_bounds
        if (skew := max(least - high, low - most)) > _SKEW_SECONDS:
            cause = f"Its clock differs by {skew:.0f} s from that of {first.host.name}."
            yield Problem(node.host.name, cause, remedy, warning=node.facts.is_member)


def _control_plane_problems(run: ClusterRun) -> Iterator[Problem]:
    """Yield the reasons why the hosts would not end up in one cluster."""
    listed = [host for host in run.survey.hosts if "control_plane" in host.groups]
    listed = [host for host in listed if host.name not in run.site.retired]
    unread = [host.name for host in listed if not run.node_of(host)]
    members = [node for node in run.nodes if node.facts.is_member]
    founder = run.kubeadm_init_host
    if not listed:
        remedy = "List a host in `control_plane`, as inventory/example.py does."
        yield Problem("inventory", "It has no control plane.", remedy)
    elif unread and not run.control_planes:
        cause = "This control plane cannot be read, and may have the cluster already."
        yield Problem(", ".join(unread), cause, "Bring it up, or take it out of the inventory.")
    elif founder and members and founder.facts.unfinished_kubeadm_command in (None, "join"):
        yield Problem(
            short_list(node.host.name for node in members),
            "It is in a cluster whose control plane the inventory lacks.",
            "List that control plane. If it is lost, recover the cluster: see docs/backup.md.",
        )
    elif founder and founder.host not in run.state.active_hosts:
        yield Problem(
            founder.host.name,
            "This host must be in the run, since the cluster is created on it.",
            "Leave out --limit.",
        )
    elif listed[1:] and not run.settings.api_address:
        yield Problem(
            "api_address",
            "Several control planes need an address to share.",
            "Set it to a free address on their subnet. A cluster that was made without it keeps "
            "its one control plane.",
        )
    authority = next((node.facts.joined_ca_checksum for node in run.control_planes), None)
    for node in run.nodes if authority else ():
        if node.facts.unfinished_kubeadm_command == "init" or (
            node in members and node.facts.joined_ca_checksum != authority
        ):
            cause = f"It is in another cluster than {run.control_planes[0].host.name}."
            yield Problem(node.host.name, cause, "Take it out of this inventory, or reset it.")


def _upgrade_problems(run: ClusterRun) -> Iterator[Problem]:
    kubelets = {
        name_of(node): dig(node, "status", "nodeInfo", "kubeletVersion", default=run.version)
        for node in run.site.nodes
    }
    refused = list(version_problems(run.settings, run.version, run.running_versions, kubelets))
    yield from refused
    if not refused and outdated_control_planes(run):
        heads = {name_of(node) for node in run.site.nodes if CONTROL_PLANE in labels(node)}
        heads |= {node.name for node in run.control_planes}
        for name in sorted(heads - {node.name for node in run.active_nodes}):
            cause = f"The upgrade to {run.version} needs every control plane, and lacks this one."
            yield Problem(name, cause, "List it, bring it up and leave out --limit, or retire it.")


def _address_problems(run: ClusterRun) -> Iterator[Problem]:
    heads = [node for node in run.nodes if node.is_control_plane]
    address = heads[0].api_ip
    holders = [node for node in heads if node.shares_api_address]
    owner = next(
        (node for node in run.nodes if node.candidate_addresses and node.node_ip == str(address)),
        None,
    )
    if owner and heads != [owner]:
        cause = f"{address} is the own address of {owner.host.name}."
        yield Problem("api_address", cause, "Choose a free address on the control planes' subnet.")
    elif holders and holders != heads:
        yield Problem(
            short_list(node.host.name for node in heads if node not in holders),
            f"It is not on the subnet of {address}, so keepalived cannot move that address to it.",
            "Put the control planes on one subnet, or use a load balancer.",
        )
    elif holders and run.kubeadm_init_host and _is_api_address_taken(heads):
        yield Problem(
            "api_address",
            f"Another machine has {address}.",
            "Choose a free address. If that is a load balancer, set `api_keepalived = False`.",
        )


def _is_api_address_taken(control_planes: list[ClusterHost]) -> bool:
    """Return whether a machine other than the control planes answers for `api_address`."""
    address = control_planes[0].api_ip
    if any(
        each.interface.ip == address for node in control_planes for each in node.facts.addresses
    ):
        return False
    return "lladdr" in "".join(run_as_root(control_planes[0].host, _WHO_HAS, str(address)).lines)


def _node_problems(run: ClusterRun) -> Iterator[Problem]:
    """Yield the Nodes that the inventory lacks, and those whose name a new host would take."""
    listed = {machine.node for machine in run.site.machines}
    if strangers := [name_of(node) for node in run.site.nodes if name_of(node) not in listed]:
        yield warning_problem(
            short_list(strangers, 8),
            "The inventory lacks this node, so it is left as it is.",
            "List its host again. To take it out, list it and run `mlrack node retire NODE`.",
        )
    # A recovery deletes the Nodes of the lost control planes.
    for node in () if recovering_host(run) else run.nodes:
        obj = run.site.node(node.name)
        if not obj or node.facts.is_member or node.facts.unfinished_kubeadm_command is not None:
            continue
        if CONTROL_PLANE in labels(obj) or is_condition_true(obj, "Ready"):
            yield Problem(
                node.host.name,
                f"It has not joined, and the cluster has a node named {node.name} already.",
                f"If that was this host, run `mlrack node retire {node.name}`. Otherwise give it "
                "a `node_name`.",
            )
