"""Read the cluster for doctor's rules.

Each kind is listed once, however many nodes and pods there are.
"""

import os
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, TypeVar, cast

from mlrack.component import Component, ComponentLocation
from mlrack.doctor.kinds import known_kinds
from mlrack.doctor.registry import import_built_in_rules, import_rules_of
from mlrack.errors import MlrackError
from mlrack.kube.api.transport import ApiError
from mlrack.kube.client import Client
from mlrack.kube.nodes import drain_state
from mlrack.kube.objects import Obj, Ref, dig, name_of
from mlrack.kube.pods import event_last_seen_time, log_tail, pod_and_its_secrets
from mlrack.kube.record import InstallRecord, read_record
from mlrack.kube.rights import sees_all_namespaces
from mlrack.masking import mask_message
from mlrack.run import Run
from mlrack.settings import Settings
from mlrack.site import Machine
from mlrack.suggestions import complete_command

T = TypeVar("T")

_FIELDS = {"Event": "type=Warning"}
_LOG_TAILS = 10


class ClusterSnapshot:
    """A snapshot is the cached view of the cluster that all rules share.

    Never change an object that the snapshot returns, because other rules get the same object.
    """

    def __init__(
        self,
        client: Client,
        settings: Settings,
        machines: Iterable[Machine] = (),
        *,
        has_site: bool = True,
        data_options: Iterable[str] = (),
        namespace: str | None = None,
        deploying: bool = False,
        components: Iterable[Component],
    ) -> None:
        """Start an empty snapshot.

        `data_options` are the KEY=VALUE settings that suggested commands repeat. `namespace` is the
        one to read if the caller may not list all namespaces.
        """
        self.client, self.settings, self.machines = client, settings, list(machines)
        self.deploying = deploying
        #: The components to check, which are those that deploy.py lists.
        self.components = {component.name: component for component in components}
        #: The subjects that the user asked about. They are checked in any namespace and at any age.
        self.focus: set[str] = set()
        #: The objects of the file that the user asked about.
        self.documents: list[Obj] = []
        #: The reason why each unreadable host could not be read, by host name.
        self.host_errors: dict[str, str] = {}
        self.unchecked: list[str] = []
        self.now = datetime.now(UTC)
        self._has_site, self.namespace = has_site, namespace
        self._options = [word for item in data_options for word in ("--data", item)]
        self._answers: dict[Any, Any] = {}
        self._read = cache(client.read)
        self._logs: dict[str, str | None] = {}
        client.discovery.clear_cache()
        import_built_in_rules()
        for component in self.components.values():
            try:
                import_rules_of(component)
            except Exception as error:  # A site's broken rules must not stop the other rules.
                self.note_skipped_check(f"The rules of {component.title} did not load: {error!r}")

    @classmethod
    def of(cls, run: Run, **options: Any) -> "ClusterSnapshot":
        listed = (component for component in run.components() if component.name in run.listed)
        return cls(run.site.cluster, run.settings, run.site.machines, components=listed, **options)

    @cached_property
    def is_limited_to_one_namespace(self) -> bool:
        """Return whether the caller sees only its own namespace, as a team member does."""
        return bool(self.namespace) and not sees_all_namespaces(self.client)

    @property
    def can_read_whole_platform(self) -> bool:
        """Return whether the caller has the site's inventory and can read all namespaces.

        Without both, the platform's rules would report whatever they cannot see as missing.
        """
        return self._has_site and not self.is_limited_to_one_namespace

    def enabled(self, component: str) -> bool:
        chosen = not self.settings.only or component in self.settings.only
        listed = self.components.get(component)
        return chosen and listed is not None and listed.enabled(self.settings)

    @property
    def component_locations(self) -> dict[str, ComponentLocation]:
        """Return each enabled component's namespace, controllers and kinds, by component name."""
        found = ((name, each.location) for name, each in self.components.items())
        return {name: location for name, location in found if location and self.enabled(name)}

    def note_skipped_check(self, reason: str) -> None:
        if reason not in self.unchecked:
            self.unchecked.append(reason)

    def compute_once(self, key: Any, compute: Callable[[], T]) -> T:
        """Return the result of `compute`, cached under `key`. An MlrackError is cached too."""
        if key not in self._answers:
            try:
                self._answers[key] = compute()
            except MlrackError as error:
                self._answers[key] = error
        if isinstance(answer := self._answers[key], MlrackError):
            raise answer
        return cast(T, answer)

    @property
    def record(self) -> InstallRecord:
        return self.compute_once("record", lambda: read_record(self.client))

    def serves(self, kind: str) -> bool:
        return self.client.resource(*known_kinds()[kind]) is not None

    def all(self, kind: str) -> list[Obj]:
        """Return all objects of the kind.

        Raise if the objects cannot be read, so that no rule takes a refusal for absence.
        """
        return self.compute_once(("all", kind), lambda: self._list_from_api_server(kind))

    def list_or_empty_if_refused(self, kind: str) -> list[Obj]:
        """Return all objects of the kind, or note the refusal and return none.

        Use this for objects that a rule can do without.
        """
        try:
            return self.all(kind)
        except ApiError as error:
            # A broken webhook has its own rule, and a team member is not meant to list Namespaces.
            if not error.is_webhook_down and not (
                self.is_limited_to_one_namespace and kind == "Namespace"
            ):
                self.note_skipped_check(error.cause)
            return []

    def find(self, kind: str, name: str, namespace: str = "") -> Obj | None:
        index = self.compute_once(
            ("index", kind), lambda: {Ref.of(o)[2:]: o for o in self.all(kind)}
        )
        return index.get((namespace, name))

    def is_drained(self, node: str | None) -> bool:
        """Return whether the node is drained. Rules skip such a node, as it is in maintenance."""
        return node in self._drained_node_names

    def get(self, kind: str, name: str, namespace: str) -> Obj | None:
        """Fetch one object with its own request, as for a ConfigMap or Secret of known name."""
        key = ("get", kind, name, namespace)
        return self.compute_once(
            key, lambda: self.client.get(*known_kinds()[kind], name, namespace)
        )

    def events(self, obj: Obj) -> list[Obj]:
        """Return the object's Warning events, newest first."""
        return self._events_by_object_uid.get(obj["metadata"]["uid"], [])

    def age(self, timestamp: str | None) -> float:
        """Return the seconds since the timestamp, or 0 if the timestamp is not set."""
        return (self.now - datetime.fromisoformat(timestamp)).total_seconds() if timestamp else 0

    def log(self, pod: Obj, container: str, *, cache_key: str = "") -> str | None:
        """Return the masked tail of a container's log, or None if it is not available.

        Pods with the same `cache_key` share one request. At most `_LOG_TAILS` logs are fetched.
        """
        key = f"{cache_key or Ref.of(pod)} {container}"
        if key not in self._logs and len(self._logs) < _LOG_TAILS:
            try:
                self._logs[key] = self.mask_pod_secrets(
                    log_tail(self.client, pod, container, 60), pod
                )
            except ApiError:
                self._logs[key] = None
        return self._logs.get(key)

    def mask_pod_secrets(self, text: str, pod: Obj) -> str:
        """Return text that the pod wrote, with the secrets that the pod was given masked."""
        return text and mask_message(text, pod_and_its_secrets(pod, self._read))

    def kubectl(self, *arguments: str, on: Obj | None = None) -> str:
        """Return a kubectl command line for this cluster.

        The object `on`, if given, is named after the first argument.
        """
        if on:
            group, kind, namespace, name = Ref.of(on)
            plain = group in ("", "apps", "batch") or group.endswith(".k8s.io")
            target = kind.lower() + ("" if plain and ".x-" not in group else f".{group}")
            where = ("-n", namespace) if namespace else ()
            arguments = (*where, arguments[0], f"{target}/{name}", *arguments[1:])
        file, context = self.settings.kubeconfig, self.settings.kube_context
        options = ["--context", context] if context else []
        if file and file != (os.environ.get("KUBECONFIG") or "~/.kube/config"):
            if os.pathsep in file:  # The flag takes one file only.
                return shlex.join(["env", f"KUBECONFIG={file}", "kubectl", *arguments, *options])
            options += ["--kubeconfig", str(Path(file).expanduser())]
        return shlex.join(["kubectl", *arguments, *options])

    def deployment_logs_command(self, namespace: str, deployment: str, *options: str) -> str:
        logs = self.kubectl("-n", namespace, "logs", f"deployment/{deployment}", *options)
        return self._for_administrator(logs)

    def ssh_command(self, node: str, *command: str) -> str:
        names = (m.name for m in self.machines if node in (m.node, m.name) and "@" not in m.name)
        return shlex.join(["ssh", next(names, node), shlex.join(command)])

    def deploy_command(self) -> str:
        return self.mlrack_command("deploy")

    def mlrack_command(self, *words: str) -> str:
        """Return an mlrack command line with this run's inventory and settings."""
        command = complete_command(shlex.join(["mlrack", *words, *self._options]))
        return self._for_administrator(command)

    def _for_administrator(self, command: str) -> str:
        """Return a command that members may not run, with a comment if the caller is a member."""
        note = "  # Ask your administrator to run this." if self.is_limited_to_one_namespace else ""
        return command + note

    def _list_from_api_server(self, kind: str) -> list[Obj]:
        fields = _FIELDS.get(kind, "")
        # Only metadata is listed: CRDs are megabytes of schema, and Secrets and ConfigMaps may hold
        # secrets.
        brief = kind in ("CustomResourceDefinition", "Secret", "ConfigMap")
        listing = partial(
            self.client.list, *known_kinds()[kind], fields=fields, metadata_only=brief
        )
        try:
            return listing()
        except ApiError as error:
            if error.status != 403 or not self.namespace:
                raise
            if not self.is_limited_to_one_namespace:
                self.note_skipped_check(error.cause)
            return listing(self.namespace)

    @cached_property
    def _drained_node_names(self) -> set[str]:
        return {
            name_of(node) for node in self.list_or_empty_if_refused("Node") if drain_state(node)
        }

    @cached_property
    def _events_by_object_uid(self) -> dict[str, list[Obj]]:
        by_uid = defaultdict(list)
        for event in sorted(
            self.list_or_empty_if_refused("Event"), key=event_last_seen_time, reverse=True
        ):
            by_uid[dig(event, "involvedObject", "uid")].append(event)
        return by_uid


def qualified_name(obj: Obj) -> str:
    """Return the name by which findings refer to the object: `Kind/namespace/name`."""
    return str(Ref.of(obj))
