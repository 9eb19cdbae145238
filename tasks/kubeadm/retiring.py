"""Take a node out of the cluster for good. A host that cluster.py has set up is made bare again."""

from collections.abc import Iterator

from pyinfra.api.host import Host

from mlrack.errors import MlrackError, Problem, warning_problem
from mlrack.kube.changes import Change
from mlrack.kube.nodes import DRAINED, is_control_plane, is_made_by_mlrack
from mlrack.kube.objects import dig
from mlrack.operations.etcd import LocalEtcdMember, local_members
from mlrack.run import RETIRED, Run
from mlrack.site import Site, SiteNode
from mlrack.tasks.common import capacity
from mlrack.tasks.nodes import departure, draining

from .facts import read_node_facts
from .reset import begin_reset, ca_checksum, release_api_address, reset_host


class NodeRetirement:
    """The retirement of one node."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._is_ours = any(map(is_made_by_mlrack, run.site.nodes))

    def problems(self, site: Site, node: SiteNode) -> Iterator[Problem]:
        if is_control_plane(node.obj):
            yield from self._control_plane_problems(node)
        if node.machine and node.machine.name == site.settings.registry_host:
            cause = "It runs the registry that the other nodes pull from."
            yield Problem(node.name, cause, "Change `registry_host`, and run cluster.py first.")
        yield from departure.retirement_problems(site, node)
        yield from (each for each in departure.drain_problems(site, node) if not each.warning)

    def retire_node(self, name: str) -> None:
        """Drain the node, take it out of etcd, reset its host if that is ours, and delete it."""
        run, site = self._run, self._run.site
        draining.drain_node(run, name, self.problems)
        run.lock()
        node = draining.recheck_node(run, name, self.problems, DRAINED)
        host = node.machine.name if node.machine else None
        # A host that has been reinstalled is free to join again.
        if host and not (self._is_ours and self._is_host_bare(host)):
            site.set_persistent_note(RETIRED, sorted({*site.retired, host}))
            site.save_record(site.record)
        # This asks the API server, and the host's own will hang once its etcd is removed.
        to_reset = self.resettable_host(host) if host else None
        if is_control_plane(node.obj):
            self._remove_from_etcd(node, to_reset)
        # The Node goes last, since its kubelet would register it again, and a new run needs it.
        if to_reset:
            self.make_host_bare(to_reset)
        site.cluster.delete(node.obj)
        site.drop_note_entry(capacity.NOTE, name)
        site.save_record(site.record)
        run.plan.changes.setdefault("nodes", []).append(Change("delete", f"Node/{name}"))

    def resettable_host(self, name: str) -> Host | None:
        """Return the host if it answers, and cluster.py has joined it to this cluster."""
        if not self._is_ours or not (host := self._reachable_host(name)):
            return None
        facts = read_node_facts(host)
        is_member = facts.is_member and facts.joined_ca_checksum == ca_checksum(
            self._run.site.cluster
        )
        return host if is_member or facts.is_being_reset else None

    def make_host_bare(self, host: Host) -> None:
        self._run.lock()
        self._run.site.progress(f"resetting {host.name}")
        begin_reset(host)
        reset_host(host)
        self._run.plan.changes.setdefault("hosts", []).append(Change("run", f"{host.name}:reset"))

    def advice_for_host(self, name: str | None) -> str:
        """Return what is left to do about a retired node's host."""
        if self._is_ours and name and self._is_host_bare(name):
            return "Its host is bare. Take it out of the inventory."
        if self._is_ours and name and not self._reachable_host(name):
            return (
                "Its host cannot be reached, and its kubelet would join again at its next start. "
                "Once it is up, retire it again to reset it. Then take it out of the inventory."
            )
        return (
            "Take it out of the inventory. Its disks are as they were, and its kubelet would join "
            "again at its next start: reset it, as with `kubeadm reset`."
        )

    def _remove_from_etcd(self, node: SiteNode, host: Host | None) -> None:
        if not (peer := self._healthy_etcd_peer(node)):
            raise MlrackError(f"{node.name} stays in etcd, which does not answer.", "Run again.")
        if host:
            release_api_address(host)
        for member in (
            member for member in peer.own_id_and_members()[1] if member.name == node.name
        ):
            self._run.site.progress(f"taking {node.name} out of etcd")
            peer.remove(member)

    def _is_host_bare(self, name: str) -> bool:
        facts = read_node_facts(host) if (host := self._reachable_host(name)) else None
        return facts is not None and not (
            facts.is_set_up_by_mlrack or facts.sign_of_foreign_cluster
        )

    def _reachable_host(self, name: str) -> Host | None:
        host = self._run.state.inventory.get_host(name)
        return host if host in self._run.state.active_hosts else None

    def _healthy_etcd_peer(self, node: SiteNode) -> LocalEtcdMember | None:
        """Return a healthy member of etcd on another control plane of this cluster."""
        for other in self._run.site.nodes_with_settings():
            if other.name != node.name and other.machine and is_control_plane(other.obj):
                host = self._reachable_host(other.machine.name)
                for local in local_members(host) if host else ():
                    if not local.why_unhealthy():
                        return local
        return None

    def _control_plane_problems(self, node: SiteNode) -> Iterator[Problem]:
        if not is_made_by_mlrack(node.obj):
            cause = "It is part of the control plane of a cluster that mlrack did not make."
            yield Problem(node.name, cause, "Drain it, and remove it with the cluster's installer.")
            return
        if not (peer := self._healthy_etcd_peer(node)):
            cause = "No other control plane of the inventory has a healthy member of etcd."
            remedy = "Add or repair one first. `mlrack cluster reset` removes the whole cluster."
            yield Problem(node.name, cause, remedy)
            return
        endpoint = (read_node_facts(peer.host).join_choices or {}).get("endpoint", "")
        own = {each["address"] for each in dig(node.obj, "status", "addresses", default=[])}
        if endpoint.rpartition(":")[0] in own:
            cause = f"All nodes reach the API server at its address, {endpoint}."
            remedy = "Keep it: only a cluster that was made with `api_address` can lose this node."
            yield Problem(node.name, cause, remedy)
        try:
            staying = [m for m in peer.own_id_and_members()[1] if m.votes and m.name != node.name]
        except MlrackError as error:
            yield Problem(node.name, f"Cannot list etcd's members: {error.cause}.", "Mend etcd.")
            return
        ill = [member.name for member in staying if peer.why_unhealthy(member)]
        if 2 * len(ill) >= len(staying):
            cause = f"Without it, etcd would have no healthy majority: {', '.join(ill)} is down."
            yield Problem(node.name, cause, "Repair or retire that control plane first.")
        elif len(staying) < 3:
            cause = "The cluster will then not survive the loss of a control plane."
            yield warning_problem(node.name, cause, "Add another, so that there are three.")
