"""Tie together the parts of a run: settings, host facts, connection, lock, plan and history."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Protocol

import click
from pyinfra.api.host import Host
from pyinfra.api.state import BaseStateCallback, State

from mlrack.component import Component
from mlrack.errors import MlrackError
from mlrack.kube.changes import Change
from mlrack.pyinfra_internals import commands_run, find_callback_handler, never_ask_to_go_on
from mlrack.run.connection import ClusterConnection
from mlrack.run.lock import RunLock
from mlrack.run.plan import RunPlan
from mlrack.run.settings import InventorySettings, read_settings
from mlrack.run.survey import HostSurvey, UpdatesHostFacts
from mlrack.settings import Settings
from mlrack.site import Site
from mlrack.stack.render import ComponentStack


class HistoryWriter(Protocol):
    """An object that keeps a run's entry in the cluster's history up to date."""

    def write(
        self, site: Site, changes: Mapping[str, list[Change]], success: bool | None, error: str = ""
    ) -> None: ...


class Run(BaseStateCallback):
    """The state that all hosts and operations share in one run of pyinfra or of a command."""

    def __init__(
        self,
        state: State,
        model: type[Settings],
        components: Callable[[Site], list[Component]],
        logbook: HistoryWriter,
        *,
        need_cluster: bool = True,
        returning_node: str = "",
    ) -> None:
        """Load the settings, read the hosts' facts and connect to the cluster.

        `returning_node` names a drained node, or its host, that is read and prepared anyway.
        """
        self.state, self._components = state, components
        self.hosts: list[Host] = list(state.inventory)
        #: The writer of the run's entry in the history, or None if the run must leave no entry.
        self.logbook: HistoryWriter | None = logbook
        #: The components that deploy.py has listed so far, in its order.
        self.listed: list[str] = []
        #: Functions that return lines for the end of a deploy, such as an address known only then.
        self.notes: list[Callable[[], Iterable[str]]] = []
        #: Whether the run includes the prune, and so leaves no drift.
        self.pruned = False
        #: The hashes of the operations that work on the cluster.
        self.cluster_operations: set[str] = set()
        #: The first error of an mlrack operation, by host name, or under "" for the cluster.
        self.failures: dict[str, MlrackError] = {}

        self.plan = RunPlan(state)
        self._open_site(read_settings(state.inventory, model), need_cluster, returning_node)
        state.add_callback_handler(self)

    def _open_site(
        self, settings: InventorySettings, need_cluster: bool, returning_node: str
    ) -> None:
        self.settings = settings.cluster_wide
        self.survey = HostSurvey(self.state, settings)
        self.connection = ClusterConnection(
            self.settings, self.survey, need_cluster=need_cluster, returning_node=returning_node
        )
        self._use_site(self.connection.site)

    def _use_site(self, site: Site) -> None:
        self.site = site
        self.site.before_write = self.lock
        if only := self.settings.only:
            # The name of a task stands for all of its components.
            parts = [each.name for each in self.components() if each.part_of in only]
            self.settings = self.settings.model_copy(update={"only": [*only, *parts]})
            self.site.settings = self.settings
        self.cluster_lock = RunLock(
            self.site, lambda: self.expire_cached_state(self.hosts), self._on_locked
        )

    @classmethod
    def of_pyinfra_state(cls, state: State) -> "Run | None":
        """Return the run of this pyinfra state, or None if none has been opened."""
        return find_callback_handler(state, cls)

    def components(self) -> list[Component]:
        """Return the components that are known so far. deploy.py may still declare more."""
        return self._components(self.site)

    @cached_property
    def all_components_stack(self) -> ComponentStack:
        """The rendered objects of all components, whether or not deploy.py lists them."""
        return ComponentStack(self.site, self.components())

    @property
    def stack(self) -> ComponentStack:
        """The rendered objects of the components that deploy.py has listed so far."""
        return self.all_components_stack.with_only_components(self.listed)

    @cached_property
    def cluster_operations_host(self) -> Host | None:
        """The host that pyinfra lists cluster operations under, although they run locally.

        It is None if --limit leaves out the control plane.
        """
        nodes = set(self.survey.hosts)
        heads = [host for host in self.hosts if "control_plane" in host.groups or host not in nodes]
        in_limit = self.state.is_host_in_limit
        in_scope = any(map(in_limit, heads)) or all(map(in_limit, self.hosts))
        active = (host for host in [*heads, *self.hosts] if host in self.state.active_hosts)
        return next(active, None) if in_scope else None

    def expire_cached_state(self, hosts: Iterable[Host] = ()) -> None:
        """Mark the cached reads of the cluster, and the facts of these hosts, as stale."""
        self.survey.expire(hosts)
        self.site.cluster.expire_cached_reads()

    def lock(self) -> None:
        """Take the cluster's lock. Call this before any write, to the cluster or to a host."""
        self.cluster_lock.acquire()

    def add_planned_changes(self, heading: str, changes: list[Change]) -> None:
        """Show what an operation is about to do or, with --dry, would do."""
        self.begin_executing()
        self.plan.add(heading, changes)

    def begin_executing(self) -> None:
        """Switch from planning to executing, if pyinfra has done so since the last call."""
        if self.state.is_executing and not self.plan.is_executing:
            self.plan.begin_executing()
            # The confirmation prompt may have been open for a long time.
            if self.state.check_for_changes:
                self.expire_cached_state()
                context = click.get_current_context(silent=True)
                self.cluster_lock.has_paused |= not (context and context.params.get("yes"))

    def record_cluster_failure(self, error: MlrackError) -> None:
        """Record that an operation on the cluster has failed, which ends the run on every host."""
        self.failures.setdefault("", error)
        never_ask_to_go_on(self.state)

    def close(self, error: str = "") -> None:
        """Record the run's outcome in the history, and release the lock.

        A run that was refused before it began has written nothing, and gets no entry.
        """
        has_begun = self.plan.is_executing
        try:
            if self.logbook and (self.cluster_lock.held or (error and has_begun)):
                changes = self.plan.changes if has_begun else {}
                self.logbook.write(self.site, changes, not error, error)
        finally:
            self.logbook = None
            self.cluster_lock.release()

    def operation_start(self, state: State, op_hash: str) -> None:  # type: ignore[override]
        self.begin_executing()

    def operation_end(self, state: State, op_hash: str) -> None:  # type: ignore[override]
        if "" in self.failures:
            # Otherwise the other hosts would carry on after a cluster operation has failed.
            state.fail_hosts(set(state.active_hosts))
        ran = [(host, each) for host in state.active_hosts for each in commands_run(host, op_hash)]
        if ran and op_hash not in self.cluster_operations:
            unknown = {host for host, command in ran if not isinstance(command, UpdatesHostFacts)}
            self.expire_cached_state(unknown)
            # A serial operation that comes next would survey these hosts one after another.
            self.survey.refresh({host for host, _ in ran} - unknown)

    def _on_locked(self) -> None:
        if self.logbook:
            self.logbook.write(self.site, {}, None)
        self.site.cluster.discovery.clear_cache()  # Another run may have written meanwhile.
        self.expire_cached_state()
