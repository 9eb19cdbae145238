"""Hold the state of one run of cluster.py, which may begin before there is a cluster."""

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

import gevent.pool
from pyinfra.api.host import Host

from mlrack.access.tunnel import ensure_connected
from mlrack.errors import MlrackError, Problem
from mlrack.run import Run
from mlrack.run.connection import ClusterConnection, site_logging_to_pyinfra
from mlrack.run.settings import InventorySettings
from mlrack.run.survey import HostSurvey

from .cluster_host import API_PORT, ClusterHost
from .config import KubeadmConfig
from .facts import read_node_facts
from .host_lock import HostLock
from .layout import STATE
from .versions import wanted_version

# An API server whose files are right answers well within this many seconds.
_API_SECONDS = 300


class _EmptyHostSurvey(HostSurvey):
    """A survey that reads no host, since cluster.py has no use for a deploy's facts."""

    def _read_host_facts(self, host: Host) -> None:
        return None


class ClusterRun(Run):
    """A run of cluster.py, which has no Kubernetes client until an API server answers."""

    def _open_site(
        self, settings: InventorySettings, need_cluster: bool, returning_node: str
    ) -> None:
        # The only cluster that this run may change is the one that its hosts lead to.
        own = {"kubeconfig": None, "kube_context": None}
        self.settings = settings.cluster_wide.model_copy(update=own)
        self.survey = _EmptyHostSurvey(self.state, settings)
        #: Preflight, which is repeated once the run has the lock.
        self.check_again: Callable[[], None] = lambda: None
        #: Why no API server answered at the last try.
        self.why_no_cluster: MlrackError | None = None
        self._host_settings = settings.by_host
        self._surveyed: dict[Host, ClusterHost] = {}
        self._host_lock: HostLock | None = None
        self._refusal: MlrackError | None = None
        self._locking = threading.RLock()
        self._use_site(site_logging_to_pyinfra(self.settings, None))
        self._read_all_host_facts(wait=False)

    @property
    def nodes(self) -> list[ClusterHost]:
        """The hosts whose facts were read, in the inventory's order, except retired ones."""
        read = (self._surveyed.get(host) for host in self.survey.hosts)
        return [node for node in read if node and node.host.name not in self.site.retired]

    @property
    def active_nodes(self) -> list[ClusterHost]:
        """The hosts that this run may change: those within --limit that have not failed."""
        return [node for node in self.nodes if node.host in self.state.active_hosts]

    @property
    def control_planes(self) -> list[ClusterHost]:
        """The control-plane hosts that are members of the cluster."""
        return [node for node in self.nodes if node.is_control_plane and node.facts.is_member]

    @property
    def kubeadm_init_host(self) -> ClusterHost | None:
        """The host on which `kubeadm init` is due, or None if the cluster exists."""
        heads = [node for node in self.nodes if node.is_control_plane]
        begun = (
            node for node in heads if node.facts.unfinished_kubeadm_command not in (None, "join")
        )
        return None if self.control_planes else next(begun, heads[0] if heads else None)

    @property
    def endpoint(self) -> str:
        """The address and port at which all nodes reach the API server."""
        if address := self.settings.api_address:
            return f"{address}:{API_PORT}"
        first = self.kubeadm_init_host or self.control_planes[0]
        return f"{first.node_ip}:{API_PORT}"

    @property
    def running_versions(self) -> list[str]:
        """The Kubernetes versions that the control planes have, or have begun to upgrade to."""
        facts = [node.facts for node in self.control_planes]
        found = (
            v for f in facts for v in (f.control_plane_version, f.state_file_text("upgrading"))
        )
        return [version for version in found if version]

    @property
    def version(self) -> str:
        """The version of Kubernetes that the cluster should have after this run."""
        founder = self.kubeadm_init_host
        if founder and founder.facts.exists(f"{STATE}/recovery") and founder.facts.version:
            return founder.facts.version  # A snapshot is restored by the version that wrote it.
        return wanted_version(self.settings, self.running_versions)

    def node_of(self, host: Host) -> ClusterHost | None:
        return None if host.name in self.site.retired else self._surveyed.get(host)

    def kubelet_version(self, node: ClusterHost) -> str:
        """Return the version for the host's kubelet and runtime, which only an upgrade changes."""
        return (node.facts.is_member and node.facts.version) or self.version

    def is_tainted(self, node: ClusterHost) -> bool:
        """Return whether the host takes no jobs. If no host is listed for jobs, all do."""
        has_workers = any({"gpu_nodes", "workers"} & {*host.groups} for host in self.survey.hosts)
        return has_workers and not node.is_worker

    def config(self, node: ClusterHost, version: str) -> KubeadmConfig:
        return KubeadmConfig(node, self.endpoint, version, tainted=self.is_tainted(node))

    def refresh_facts(self, node: ClusterHost) -> None:
        """Read the facts of a host that has changed."""
        node.facts = read_node_facts(node.host)

    def expire_cached_state(self, hosts: Iterable[Host] = ()) -> None:
        if self.site.has_cluster:
            self.site.cluster.expire_cached_reads()

    def try_to_connect(self) -> None:
        """Connect to the cluster, if mlrack has set up its control planes and one answers."""
        heads = [node for node in self.nodes if node.is_control_plane]
        if (
            self.site.has_cluster
            or not self.control_planes
            or any(n.facts.sign_of_foreign_cluster for n in heads)
        ):
            return
        names = {node.host.name: node.name for node in self.nodes}
        self.survey.set_machines(
            replace(m, settings=m.settings.model_copy(update={"node_name": names[m.name]}))
            if m.name in names
            else m
            for m in self.survey.machines
        )
        try:
            self.connection = ClusterConnection(
                self.settings, self.survey, need_cluster=True, returning_node=""
            )
        except MlrackError as error:
            self.why_no_cluster = error
        else:
            self.connection.site.warnings[:0] = self.site.warnings
            self._use_site(self.connection.site)
            vars(self).pop("all_components_stack", None)
            if self.site.retired:
                self.site.warn(
                    "To join a retired host again, deploy once without it in the inventory. "
                    "Then list it again, and run cluster.py."
                )

    def connect(self) -> None:
        """Wait until an API server answers, and take the cluster's lock."""
        deadline = time.monotonic() + min(self.settings.wait_timeout, _API_SECONDS)
        self.try_to_connect()
        while not self.site.has_cluster:
            if time.monotonic() > deadline:
                raise MlrackError(
                    self.why_no_cluster.cause if self.why_no_cluster else "No API server answers.",
                    "`journalctl -u kubelet` and /var/log/pods on those hosts should say why.",
                )
            time.sleep(1)
            self.try_to_connect()
        self.lock()

    def lock(self) -> None:
        """Take the lock on the control-plane hosts, and the cluster's own once that answers."""
        with self._locking:
            if self._refusal:  # The other hosts' operations must not write either.
                raise self._refusal
            try:
                if not self._host_lock:
                    self._lock_hosts()
                elif self._host_lock.is_lost:
                    raise MlrackError(
                        "This run has lost its lock, since its SSH connections broke.", "Run again."
                    )
                if self.site.has_cluster:
                    super().lock()
            except MlrackError as error:
                self._refusal = error
                raise

    def close(self, error: str = "") -> None:
        if not self.site.has_cluster:
            self.logbook = None
        super().close(error)

    def _lock_hosts(self) -> None:
        heads = sorted(self.nodes, key=lambda node: node.facts.machine_id)
        self._host_lock = HostLock(node.host for node in heads if node.is_control_plane)
        timeout = self.settings.lock_timeout or self.settings.wait_timeout
        self._host_lock.acquire(timeout, self.site.progress)
        # Another run may have done any part of the work since the first survey.
        self._read_all_host_facts(wait=True)
        self.expire_cached_state()
        self.check_again()

    def _read_all_host_facts(self, *, wait: bool) -> None:
        def survey(host: Host) -> None:
            try:
                facts = read_node_facts(host, wait=wait)
            except MlrackError as error:
                self._surveyed.pop(host, None)
                self.survey.problems.append(Problem(host.name, error.cause, error.remedy))
            else:
                fresh = ClusterHost(host, self._host_settings[host.name], facts)
                self._surveyed.setdefault(host, fresh).facts = facts

        for host in self.survey.hosts:
            # A control plane outside --limit is read all the same, since it has the cluster.
            if "control_plane" in host.groups and not host.connected:
                with suppress(MlrackError):
                    ensure_connected(host)
        reachable = [
            h for h in self.survey.hosts if h.connected and h not in self.state.failed_hosts
        ]
        self.survey.problems.clear()
        gevent.pool.Pool(self.state.config.PARALLEL).map(survey, reachable)
        self.try_to_connect()
