"""Give tasks access to the settings, the cluster and the machines."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mlrack import sources
from mlrack.charts.loading import SourceLoader
from mlrack.errors import MlrackError, as_message
from mlrack.facts.model import HostFacts
from mlrack.images import CustomImageFields, adjust_images
from mlrack.kube.client import Client
from mlrack.kube.live import CachedClusterView
from mlrack.kube.nodes import HOST
from mlrack.kube.objects import Obj, annotations, name_of
from mlrack.kube.record import InstallRecord, read_record, write_record
from mlrack.kube.wait import Waiter
from mlrack.settings import Settings
from mlrack.templating import render_objects


@dataclass(frozen=True)
class Machine:
    """An inventory host that is meant to be a node."""

    name: str
    #: The name of the host's Node, or None if no node matches.
    node: str | None
    groups: frozenset[str]
    settings: Settings
    #: The host's facts, or None if the host is unreachable, drained or outside --limit.
    facts: HostFacts | None


@dataclass(frozen=True)
class SiteNode:
    """A cluster node, together with its inventory host and its settings."""

    name: str
    #: The Node object. It is empty when rendering without a cluster.
    obj: Obj
    machine: Machine | None
    #: The node's settings, or None if the inventory omits the node and mlrack leaves it alone.
    settings: Settings | None


class Site:
    def __init__(
        self,
        settings: Settings,
        cluster: Client | None = None,
        machines: list[Machine] | None = None,
    ) -> None:
        """Create the tasks' context. Without `cluster`, tasks render as for an empty cluster."""
        self.settings = settings
        self.machines = machines or []
        #: The inventory hosts whose nodes have been retired. They are not in `machines`.
        self.retired: list[str] = []
        self.live = CachedClusterView(cluster)
        self.warnings: list[str] = []
        self.on_warning: Callable[[str], None] = lambda text: None
        self.progress: Callable[[str], None] = lambda text: None
        self.before_write: Callable[[], None] = lambda: None
        self._cluster = cluster
        self._notes: dict[str, Any] = {}

    @property
    def has_cluster(self) -> bool:
        return self._cluster is not None

    @property
    def cluster(self) -> Client:
        if self._cluster is None:
            raise MlrackError("This needs the cluster.", "Make it reachable, then run again.")
        return self._cluster

    @property
    def waiter(self) -> Waiter:
        return Waiter(self.cluster, self.settings.wait_timeout, self.progress, self.before_write)

    @property
    def nodes(self) -> list[Obj]:
        return self.live.list("v1", "Node")

    def node(self, name: str) -> Obj | None:
        by_name = self.live.compute_once(
            ("nodes by name",), lambda: {name_of(n): n for n in self.nodes}
        )
        return by_name.get(name)

    @property
    def namespaces(self) -> dict[str, Obj]:
        """All the cluster's namespaces by name, read with a single request."""

        def index() -> dict[str, Obj]:
            return {name_of(obj): obj for obj in self.live.list("v1", "Namespace")}

        return self.live.compute_once(("namespaces by name",), index)

    def nodes_with_settings(self, nodes: list[Obj] | None = None) -> list[SiteNode]:
        """Return each cluster node with its host and settings, sorted by name.

        If there are no nodes, the inventory's machines stand in for them. A node outside the
        inventory gets the cluster-wide settings, unless the inventory lists the machines that run
        jobs or the node is annotated with an inventory name.
        """
        if not (nodes := self.nodes if nodes is None else nodes):
            return [SiteNode(each.name, {}, each, each.settings) for each in self.machines]
        machines = {machine.node: machine for machine in self.machines}
        lists_nodes = any(
            machine.groups & self.settings.job_node_groups for machine in self.machines
        )

        def member(node: Obj) -> SiteNode:
            if machine := machines.get(name_of(node)):
                return SiteNode(name_of(node), node, machine, machine.settings)
            left_out = lists_nodes or HOST in annotations(node)
            return SiteNode(name_of(node), node, None, None if left_out else self.settings)

        return list(map(member, sorted(nodes, key=name_of)))

    @cached_property
    def mirror_folder(self) -> Path | None:
        named = self.settings.mirror or os.environ.get("MLRACK_MIRROR")
        return Path(named).expanduser() if named else None

    def is_enabled(self, component: str) -> bool:
        return bool(getattr(self.settings, f"{component}_enabled"))

    def load_upstream_objects(
        self, pinned_sources: Sequence[str], version: str, source: Any, values: Any
    ) -> list[Obj]:
        """Return the objects of a component's pinned upstream manifests, or of `source` if given.

        `values` are a chart's values, and it is rendered as for an empty cluster. The caller may
        change the objects.
        """
        wanted = sources.resolve_source_requests(pinned_sources, version, source, values)
        return SourceLoader(None, self.mirror_folder, self.warn).load(wanted)[0]

    def render(self, template: str | Path, /, **values: Any) -> list[Obj]:
        return render_objects(template, **values)

    def adjust_images(self, objects: list[Obj], fields: Sequence[CustomImageFields] = ()) -> None:
        """Apply the settings' image registry, pull policy and pull secrets to the objects."""
        pulling = (self.settings.image_pull_policy, self.settings.image_pull_secrets)
        adjust_images(objects, self.settings.image_registry, *pulling, fields)

    def warn(self, text: str) -> None:
        if (text := as_message(text)) not in self.warnings:
            self.warnings.append(text)
            self.on_warning(text)

    @property
    def record(self) -> InstallRecord:
        """Return mlrack's record of what it has installed, as stored in the cluster."""
        if self._cluster is None:
            return InstallRecord()
        return self.live.compute_once(("record",), lambda: read_record(self.cluster))

    def get_persistent_note(self, key: str) -> Any:
        """Return the latest JSON value that mlrack keeps between runs under `key`, saved or not."""
        return self._notes[key] if key in self._notes else self.record.notes.get(key)

    def set_persistent_note(self, key: str, value: Any) -> None:
        """Keep a JSON value between runs, or delete it with None. `save_record` stores it."""
        self._notes[key] = value

    def drop_note_entry(self, key: str, name: str) -> None:
        """Drop the entry `name` from the dict that mlrack keeps between runs under `key`."""
        rest = {
            other: value
            for other, value in (self.get_persistent_note(key) or {}).items()
            if other != name
        }
        self.set_persistent_note(key, rest or None)

    def record_with_pending_notes(self, record: InstallRecord) -> InstallRecord:
        notes = {**record.notes, **self._notes}
        return InstallRecord(record.components, {k: v for k, v in notes.items() if v is not None})

    def save_record(self, record: InstallRecord) -> None:
        """Store mlrack's record of installed objects, with its notes, if it has changed.

        The caller must hold the cluster's lock.
        """
        if (record := self.record_with_pending_notes(record)) != self.record:
            write_record(self.cluster, record)
            self.live.set_cached_value(("record",), record)
