"""Identify and read Kubernetes objects, which are held as plain dicts."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

Obj = dict[str, Any]


class Ref(NamedTuple):
    """An object's identity. It omits the API version, which can change for the same object."""

    group: str
    kind: str
    namespace: str
    name: str

    @classmethod
    def of(cls, obj: Obj) -> "Ref":
        metadata = obj["metadata"]
        group = obj["apiVersion"].rpartition("/")[0]
        return cls(group, obj["kind"], metadata.get("namespace") or "", metadata["name"])

    @classmethod
    def parse(cls, key: str) -> "Ref":
        return cls(*key.split("/", 3))

    @property
    def key(self) -> str:
        """Return `group/kind/namespace/name`, as mlrack's record of installed objects has it."""
        return "/".join(self)

    def __str__(self) -> str:
        return "/".join(filter(None, (self.kind, self.namespace, self.name)))


def dig(value: Any, *keys: str, default: Any = None) -> Any:
    """Return the value under nested keys, or the default if a key is missing or null."""
    for key in keys:
        if not isinstance(value, dict) or (value := value.get(key)) is None:
            return default
    return value


def ensure_dict(obj: Obj, *keys: str) -> Obj:
    """Return the dict under nested keys, creating each level that is missing or null."""
    for key in keys:
        if obj.get(key) is None:
            obj[key] = {}
        obj = obj[key]
    return obj


def object_stub(api_version: str, kind: str, name: str, namespace: str = "") -> Obj:
    """Return a stub object that has only an API version, a kind, a name and any namespace."""
    metadata = {"name": name, "namespace": namespace} if namespace else {"name": name}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata}


def name_of(obj: Obj) -> str:
    return str(obj["metadata"]["name"])


def namespace_of(obj: Obj) -> str:
    return str(obj["metadata"].get("namespace", ""))


def creation_timestamp(obj: Obj) -> str:
    """Return when the object was created, in a form whose order as text is its order in time."""
    return str(obj["metadata"]["creationTimestamp"])


def owner_refs(obj: Obj | None) -> list[Obj]:
    return list(dig(obj, "metadata", "ownerReferences", default=[]))


def is_deleted(obj: Obj | None) -> bool:
    """Return whether the object is terminating, which means that it has a deletionTimestamp."""
    return bool(dig(obj, "metadata", "deletionTimestamp"))


def labels(obj: Obj | None) -> dict[str, str]:
    found: dict[str, str] = dig(obj, "metadata", "labels", default={})
    return found


def annotations(obj: Obj | None) -> dict[str, str]:
    found: dict[str, str] = dig(obj, "metadata", "annotations", default={})
    return found


def condition(obj: Obj | None, name: str) -> Obj:
    """Return the status condition whose type is `name`, or an empty dict."""
    conditions = dig(obj, "status", "conditions", default=[])
    return next((found for found in conditions if found.get("type") == name), {})


def is_condition_true(obj: Obj | None, name: str) -> bool:
    return condition(obj, name).get("status") == "True"


def of_kind(objects: Iterable[Obj], kind: str, name: str | None = None) -> list[Obj]:
    return [obj for obj in objects if obj["kind"] == kind and name in (None, name_of(obj))]


def service_selects(service: Obj, workload: Obj) -> bool:
    """Return whether the Service selects the given pod, or the given workload's pods."""
    selector = dig(service, "spec", "selector")
    marks = labels(dig(workload, "spec", "template", default=workload))
    here = namespace_of(service) == namespace_of(workload)
    return bool(here and selector and selector.items() <= marks.items())


def containers(pod_spec: Obj) -> list[Obj]:
    return [*(pod_spec.get("initContainers") or []), *(pod_spec.get("containers") or [])]


def pod_specs(obj: Obj) -> Iterator[Obj]:
    """Yield every pod spec in the object, however deeply it is nested."""

    def walk(value: Any) -> Iterator[Obj]:
        if isinstance(value, dict):
            if isinstance(value.get("containers"), list):
                yield value
            else:
                for child in value.values():
                    yield from walk(child)
        elif isinstance(value, list):
            for child in value:
                yield from walk(child)

    if obj["kind"] != "CustomResourceDefinition":
        yield from walk(obj.get("spec"))


def json_digest(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), check_circular=False)
    return hashlib.sha256(text.encode()).hexdigest()
