"""Removes what is no longer wanted, and never data unless told to."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby

from mlrack.kube.apply import wave
from mlrack.kube.changes import Change
from mlrack.kube.client import Client
from mlrack.kube.gates import Gone
from mlrack.kube.names import INTERCEPTORS, KEEP
from mlrack.kube.normalise import is_custom
from mlrack.kube.objects import Obj, Ref, annotations, dig, name_of, owners
from mlrack.kube.ownership import is_ours
from mlrack.kube.parallel import each
from mlrack.kube.transport import ApiError
from mlrack.kube.wait import Waiter
from mlrack.paths import cache_dir, write_atomic

DATA = frozenset({"PersistentVolume", "PersistentVolumeClaim", "Profile"})
# What Kubernetes and controllers put into any namespace by themselves.
_LITTER_KINDS = frozenset({"EndpointSlice", "Endpoints", "Event", "Lease"})
_LITTER = {
    "ServiceAccount": ["default"],
    "ConfigMap": ["kube-root-ca.crt", "istio-ca-root-cert", "istio-ca-crl"],
}
_SYSTEM_NAMESPACES = frozenset({"default", "kube-node-lease", "kube-public", "kube-system"})


@dataclass
class Removal:
    #: Live objects, in the order of deleting. Each group is gone before the next is begun.
    groups: list[list[Obj]] = field(default_factory=list)
    #: What stays, and why.
    kept: dict[Ref, str] = field(default_factory=dict)

    @property
    def changes(self) -> list[Change]:
        return [Change("delete", str(Ref.of(obj))) for group in self.groups for obj in group]


def plan_removal(
    client: Client,
    components: Sequence[Sequence[Ref]],
    *,
    byproducts: Iterable[Ref] = (),
    delete_data: bool = False,
) -> Removal:
    """Plan to remove objects, given for each component, both in the order of installing.

    `byproducts` are those among them that the components' controllers made, not we.
    """
    made = set(byproducts)
    refs = list(dict.fromkeys(ref for component in components for ref in component))
    found = zip(refs, each(client.read, refs), strict=True)
    live = {ref: obj for ref, obj in found if obj and (is_ours(obj) or ref in made)}
    system = (Ref("", "Namespace", "", name) for name in sorted(_SYSTEM_NAMESPACES))
    kept = {ref: "it belongs to Kubernetes" for ref in system if ref in live}
    if not delete_data:
        kept.update(_data(client, live))
    doomed = {ref: obj for ref, obj in live.items() if ref not in kept}
    groups = [[doomed[ref] for ref in group] for group in _in_order(components, doomed, made)]
    return Removal([group for group in groups if group], kept)


def remove(client: Client, removal: Removal, waiter: Waiter) -> None:
    namespaces = []
    for group in removal.groups:
        volumes = [volume for obj in group if (volume := _volume_to_reclaim(client, obj))]
        each(client.delete, group)
        # A namespace takes seconds to go, and nothing but the end depends on it.
        if group[0]["kind"] == "Namespace":
            namespaces += group
        else:
            waiter.wait([Gone(group), Gone(volumes)])
    waiter.wait([Gone(namespaces)])
    client.discovery.forget()


def _in_order(
    components: Sequence[Sequence[Ref]], doomed: Mapping[Ref, Obj], made: set[Ref]
) -> Iterator[list[Ref]]:
    """Custom resources while their controllers run, then what intercepts calls, then the rest."""
    # An object that components share goes with the one that was installed first.
    place: dict[Ref, int] = {}
    for index, component in enumerate(components):
        for ref in filter(doomed.__contains__, component):
            place.setdefault(ref, index)
    backwards = list(reversed(place))
    resources = [ref for ref in backwards if is_custom(ref) and ref not in made]
    for _, group in groupby(resources, lambda ref: ref.kind):
        yield list(group)
    interceptors = [ref for ref in backwards if ref.kind in INTERCEPTORS]
    yield [ref for ref in interceptors if ref not in made]

    def rank(ref: Ref) -> tuple[bool, int, float]:
        # A byproduct goes once its maker is gone, which would otherwise make it again.
        step = wave(Ref("", "Service", "", "")) + 0.5 if ref in made else wave(ref)
        # Before the roles that it gathers, whose going would have Kubernetes make it again.
        step += 0.5 * ("aggregationRule" in doomed[ref])
        return ref.kind == "Namespace", -place[ref], -step

    done = {*resources, *interceptors} - made
    for _, group in groupby(sorted((ref for ref in backwards if ref not in done), key=rank), rank):
        yield list(group)


def _data(client: Client, live: Mapping[Ref, Obj]) -> dict[Ref, str]:
    kept = {
        ref: "it holds data" if ref.kind in DATA else "kept data needs it"
        for ref, obj in live.items()
        if ref.kind in DATA or annotations(obj).get(KEEP) == "true"
    }
    going = {ref: obj["metadata"]["uid"] for ref, obj in live.items() if ref not in kept}
    for ref, obj in live.items():
        if ref not in kept and ref.kind in ("Namespace", "CustomResourceDefinition"):
            inside = next((k for k in kept if _home(k) == ref.name), None)
            if reason := f"it holds {inside}" if inside else _occupant(client, obj, going):
                kept[ref] = reason
    return kept


def _home(ref: Ref) -> str:
    return ref.name if ref.kind == "Profile" else ref.namespace


def _occupant(client: Client, container: Obj, going: Mapping[Ref, str]) -> str | None:
    """Something that would be lost with the namespace or the CRD."""
    in_namespace = container["kind"] == "Namespace"
    namespace = name_of(container) if in_namespace else None
    if in_namespace:
        kinds = [
            (resource.api_version, resource.kind)
            for resource in client.discovery.resources()
            if resource.namespaced
            and "delete" in resource.verbs
            and resource.kind not in _LITTER_KINDS
        ]
    else:
        spec = container["spec"]
        stored = next(version["name"] for version in spec["versions"] if version["storage"])
        kinds = [(f"{spec['group']}/{stored}", spec["names"]["kind"])]
    uids = set(going.values())
    # What kept it last time most likely still does, and then one list is enough.
    hint = cache_dir() / "occupants" / container["metadata"]["uid"]
    with suppress(OSError):
        last = hint.read_bytes()
        kinds.sort(key=lambda each: each[1].encode() != last)
    for api, kind in kinds:
        try:
            found = client.list(api, kind, namespace, metadata_only=True)
        except ApiError as error:
            return f"its {kind} objects could not be listed: {error.message}"
        for obj in found:
            ref = Ref.of(obj)
            # In a namespace an owned object is judged by its owner, which is listed as well.
            follows = any(in_namespace or owner["uid"] in uids for owner in owners(obj))
            if ref in going or ref.name in _LITTER.get(kind, ()) or (follows and kind not in DATA):
                continue
            with suppress(OSError):
                write_atomic(hint, kind.encode())
            return f"it holds {ref}"
    return None


def _volume_to_reclaim(client: Client, obj: Obj) -> Obj | None:
    """A claim's volume, if its provisioner must still run to delete it."""
    name = dig(obj, "spec", "volumeName") if obj["kind"] == "PersistentVolumeClaim" else None
    volume = client.get("v1", "PersistentVolume", name) if name else None
    return volume if volume and will_be_reclaimed(client, volume) else None


def will_be_reclaimed(client: Client, volume: Obj) -> bool:
    """Not if an earlier uninstall has removed its class, and with that its provisioner."""
    name = volume["spec"].get("storageClassName")
    deletes = volume["spec"].get("persistentVolumeReclaimPolicy") == "Delete"
    return bool(deletes and name and client.get("storage.k8s.io/v1", "StorageClass", name))
