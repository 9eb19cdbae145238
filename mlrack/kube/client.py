"""Read and write Kubernetes objects as plain dicts.

Kinds are named by `api` and `kind`. `api` is an apiVersion ("v1", "apps/v1"), or a group and a
slash ("kueue.x-k8s.io/") for whichever version the server prefers.
"""

import builtins
import json
import re
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from mlrack.errors import MlrackError
from mlrack.kube.api.connection import ConnectionConfig, Dialer
from mlrack.kube.api.transport import USER_AGENT, ApiError, Transport
from mlrack.kube.discovery import ApiDiscovery, ApiResource
from mlrack.kube.names import MANAGER
from mlrack.kube.objects import Obj, Ref, dig, is_deleted
from mlrack.masking import register_secret_data

_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
_SECRETS_PATH = re.compile(r"/api/v1(/namespaces/[^/]+)?/secrets(/|$)")
HEAD = {"Accept": "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json"}


class KindNotServed(MlrackError):
    """The cluster has no such kind."""


class ListQuery(NamedTuple):
    """The path and the selectors with which a list or a watch asks for objects of one kind."""

    path: str
    labels: str = ""
    fields: str = ""

    @property
    def query(self) -> dict[str, str]:
        selectors = {"labelSelector": self.labels, "fieldSelector": self.fields}
        return {key: value for key, value in selectors.items() if value}


def name_selector(name: str) -> str:
    return "metadata.name=" + re.sub(r"[\\,=]", r"\\\g<0>", name)


class Client:
    def __init__(
        self,
        connection: ConnectionConfig,
        *,
        dial: Dialer | None = None,
        user_agent: str = USER_AGENT,
    ) -> None:
        """Set up a client. `dial` opens connections in place of TCP. TLS is still verified."""
        self.transport = Transport(connection, dial, user_agent)
        self.discovery = ApiDiscovery(self.transport)
        #: A counter that rises with each write. Whatever was cached at a lower value has expired.
        self.epoch = 0
        self._reads: set[ListQuery | None] | None = None
        self._lists_ahead: dict[tuple[int, ListQuery, bool], Future[builtins.list[Obj]]] = {}

    @classmethod
    def from_kubeconfig(
        cls, path: str | Path, context: str | None = None, *, user_agent: str = USER_AGENT
    ) -> "Client":
        from mlrack.kube.api.kubeconfig import read_kubeconfig  # It is slow to import.

        return cls(read_kubeconfig(path, context), user_agent=user_agent)

    def version(self) -> str:
        return str(self.transport.request("GET", "/version").json()["gitVersion"])

    def resource(self, api: str, kind: str) -> ApiResource | None:
        """Return the kind's API resource, or None if the cached API discovery does not list it."""
        group, _, version = api.rpartition("/")
        return self.discovery.find(group, kind, version)

    def get(self, api: str, kind: str, name: str, namespace: str | None = None) -> Obj | None:
        if (resource := self.resource(api, kind)) is None:
            self._record_read(None)
            return None
        self._record_read(ListQuery(resource.path(namespace), fields=name_selector(name)))
        return self._request_or_none_on_404("GET", resource.path(namespace, name))

    def read(self, ref: Ref) -> Obj | None:
        return self.get(f"{ref.group}/", ref.kind, ref.name, ref.namespace)

    def reread(self, obj: Obj) -> Obj | None:
        ref = Ref.of(obj)
        return self.get(obj["apiVersion"], ref.kind, ref.name, ref.namespace)

    def list(
        self,
        api: str,
        kind: str,
        namespace: str | None = None,
        *,
        labels: str = "",
        fields: str = "",
        metadata_only: bool = False,
    ) -> builtins.list[Obj]:
        """Return the matching objects, of all namespaces by default. An unknown kind has none."""
        if (resource := self.resource(api, kind)) is None:
            self._record_read(None)
            return []
        self._record_read(selection := ListQuery(resource.path(namespace), labels, fields))
        ahead = self._lists_ahead.pop((self.epoch, selection, metadata_only), None)
        items = ahead.result() if ahead else self._read_all_pages(selection, metadata_only)
        for item in items:
            item.update(apiVersion=resource.api_version, kind=kind)
        return items

    def list_ahead(self, api: str, kind: str, *, labels: str, metadata_only: bool) -> None:
        """Start a list that is slow on the server, so that the caller can work meanwhile.

        The next `list` with these arguments gets the answer, unless the cached reads have expired.
        """
        if resource := self.resource(api, kind):
            selection, pool = ListQuery(resource.path(), labels), ThreadPoolExecutor(1)
            answer = pool.submit(self._read_all_pages, selection, metadata_only)
            self._lists_ahead[self.epoch, selection, metadata_only] = answer
            pool.shutdown(wait=False)

    def logs(self, name: str, namespace: str, *, container: str = "", tail: int = 50) -> str:
        query = {"tailLines": str(tail), **({"container": container} if container else {})}
        path = self._require_api_resource("v1", "Pod").path(namespace, name, "log")
        answer = self.transport.request("GET", path, query=query, retry_seconds=3)
        return answer.data.decode(errors="replace")

    def expire_cached_reads(self) -> None:
        """Expire all cached reads, because the cluster may have changed."""
        self.epoch += 1

    @contextmanager
    def recording_reads(self) -> Iterator[set[ListQuery | None]]:
        """Collect the API reads made inside the `with` block, so that they can be watched.

        None stands for a request that no watch can follow.
        """
        reads = self._reads = set[ListQuery | None]()
        attempts = self.transport.write_attempts
        try:
            yield reads
        finally:
            self._reads = None
        if self.transport.write_attempts != attempts:
            reads.add(None)

    def apply(self, obj: Obj, *, dry_run: bool = False, manager: str = MANAGER) -> Obj:
        """Apply the object on the server, taking over fields that other managers hold."""
        self._expire_reads_before_write(obj, dry_run)
        query = {**_write_options(dry_run, manager), "force": "true"}
        headers = {"Content-Type": "application/apply-patch+yaml"}
        return self._request_json(
            "PATCH", self._object_url_path(obj), obj, query=query, headers=headers
        )

    def create(self, obj: Obj, *, dry_run: bool = False, manager: str = MANAGER) -> Obj:
        self._expire_reads_before_write(obj, dry_run)
        resource = self._require_api_resource(obj["apiVersion"], obj["kind"])
        path = resource.path((obj.get("metadata") or {}).get("namespace"))
        return self._request_json("POST", path, obj, query=_write_options(dry_run, manager))

    def update(
        self, obj: Obj, *, subresource: str = "", dry_run: bool = False, manager: str = MANAGER
    ) -> Obj:
        self._expire_reads_before_write(obj, dry_run)
        query = _write_options(dry_run, manager)
        return self._request_json("PUT", self._object_url_path(obj, subresource), obj, query=query)

    def patch(self, obj: Obj, patch: Any, *, subresource: str = "", manager: str = MANAGER) -> Obj:
        """Patch the object that `obj` names: a list is a JSON patch, a dict a merge patch."""
        self._expire_reads_before_write(obj)
        style = "json" if isinstance(patch, list) else "merge"
        path, query = self._object_url_path(obj, subresource), {"fieldManager": manager}
        headers = {"Content-Type": f"application/{style}-patch+json"}
        return self._request_json("PATCH", path, patch, query=query, headers=headers)

    def delete(self, obj: Obj, **options: Any) -> bool:
        """Delete the object if it exists. If `obj` has a UID, a newer namesake is left alone.

        Return whether the object is still terminating, for example because of a finalizer.
        """
        self._expire_reads_before_write(obj)
        body = {"propagationPolicy": "Background", **options}
        if uid := obj["metadata"].get("uid"):
            body.setdefault("preconditions", {"uid": uid})
        try:
            return is_deleted(
                self._request_or_none_on_404(
                    "DELETE", self._object_url_path(obj), body, headers=HEAD
                )
            )
        except KindNotServed:
            pass
        except ApiError as error:
            if "UID in" not in error.message:
                raise
        return False

    def _read_all_pages(self, selection: ListQuery, metadata_only: bool) -> builtins.list[Obj]:
        query = {**selection.query, "limit": "2000"}
        headers = {"Accept": f"{_METADATA_ONLY},application/json"} if metadata_only else {}
        items: builtins.list[Obj] = []
        while page := self._request_or_none_on_404(
            "GET", selection.path, query=query, headers=headers
        ):
            items += page.get("items") or []
            if not page["metadata"].get("continue"):
                break
            query["continue"] = page["metadata"]["continue"]
        return items

    def _record_read(self, read: ListQuery | None) -> None:
        if (reads := self._reads) is not None:
            reads.add(read)

    def _expire_reads_before_write(self, obj: Obj, dry_run: bool = False) -> None:
        # Writing mlrack's record and locks changes nothing else, and must not expire a plan.
        where = f"{dig(obj, 'metadata', 'namespace')}/{dig(obj, 'metadata', 'name')}"
        if not dry_run and not where.startswith("kube-system/mlrack-"):
            self.expire_cached_reads()

    def _require_api_resource(self, api: str, kind: str) -> ApiResource:
        if (resource := self.resource(api, kind)) is None:
            self.discovery.clear_cache()  # The kind's CRD may be newer than the cached discovery.
            resource = self.resource(api, kind)
        if resource is None:
            raise KindNotServed(
                f"The cluster does not serve {kind} in {api}.",
                "Install the component that defines it, or correct the apiVersion.",
            )
        return resource

    def _object_url_path(self, obj: Obj, subresource: str = "") -> str:
        ref = Ref.of(obj)
        return self._require_api_resource(obj["apiVersion"], ref.kind).path(
            ref.namespace, ref.name, subresource
        )

    def _request_json(self, method: str, path: str, body: Any = None, **options: Any) -> Obj:
        """Make a request. Every Secret that is sent or read here is registered for masking."""
        is_about_secrets = _SECRETS_PATH.match(path)
        if is_about_secrets and isinstance(body, dict):
            register_secret_data(body)
        answer: Obj = json.loads(self.transport.request(method, path, body, **options).data)
        for secret in (answer.get("items") or [answer]) if is_about_secrets else ():
            register_secret_data(secret)
        return answer

    def _request_or_none_on_404(
        self, method: str, path: str, body: Any = None, **options: Any
    ) -> Obj | None:
        try:
            return self._request_json(method, path, body, **options)
        except ApiError as error:
            if error.status == 404:
                return None
            raise


def _write_options(dry_run: bool, manager: str) -> dict[str, str]:
    # Validation is strict, so that a field which a stale CRD lacks is an error and not dropped.
    options = {"fieldManager": manager, "fieldValidation": "Strict"}
    return {**options, "dryRun": "All"} if dry_run else options
