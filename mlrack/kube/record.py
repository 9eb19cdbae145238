"""Read and write the record of what mlrack has installed.

The record is kept in the cluster, so that any machine can run the next deploy.
"""

import base64
import json
import lzma
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from mlrack.errors import MlrackError
from mlrack.kube.api.transport import ApiError
from mlrack.kube.apply import apply_order_rank
from mlrack.kube.changes import Change
from mlrack.kube.client import Client
from mlrack.kube.discovery import ApiResource
from mlrack.kube.names import COMPONENT, WORKLOADS
from mlrack.kube.objects import Obj, Ref, creation_timestamp, dig, is_deleted, labels, object_stub
from mlrack.kube.ownership import was_applied_by_mlrack
from mlrack.kube.parallel import parallel_map

#: The latest format that can be read. Format 2 is format 1, compressed.
FORMAT = 2
# kube-system is always there and never deleted, so the record outlives all that it lists.
RECORD = Ref("", "ConfigMap", "kube-system", "mlrack-record")
RECORD_CHANGE = Change("change", str(RECORD), note="mlrack's record of what it installed")
_KEY, _COMPRESSED_KEY = "record.json", "record.json.xz"
_CONFIG_MAP_BYTES = 2**20
# Each step lists all the teams again, so the window must reach back to the step before.
_COMPRESSION = ({"id": lzma.FILTER_LZMA2, "preset": 1, "dict_size": 2**25},)


@dataclass
class InstallRecordEntry:
    #: The version that was last applied, wholly or in part.
    version: str = ""
    #: The objects, in the order of applying. Each is listed before it is written, so none is lost.
    objects: list[Ref] = field(default_factory=list)


@dataclass
class InstallRecord:
    components: dict[str, InstallRecordEntry] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)
    #: Whether the record was rebuilt from the objects' labels, and still has to be stored.
    recovered: bool = False

    def of(self, component: str) -> InstallRecordEntry:
        """Return the component's entry in mlrack's record of installed objects, or an empty one."""
        return self.components.get(component, InstallRecordEntry())

    def with_objects(self, component: str, version: str, refs: Iterable[Ref]) -> "InstallRecord":
        listed = self.of(component).objects
        entry = InstallRecordEntry(version, list(dict.fromkeys([*listed, *refs])))
        return InstallRecord({**self.components, component: entry}, self.notes)

    def has_workloads(self, component: str) -> bool:
        """Return whether mlrack has recorded a workload, such as a Deployment, for the component.

        After an uninstall, the record lists only the component's data that was kept.
        """
        return any(ref.kind in WORKLOADS for ref in self.of(component).objects)

    def refs(self) -> set[Ref]:
        return {ref for entry in self.components.values() for ref in entry.objects}


def component_note_key(component: str, subject: str) -> str:
    """Return the key of a value kept between runs, which is dropped when its component is."""
    return f"component {component} {subject}"


def read_record(client: Client) -> InstallRecord:
    holder = client.read(RECORD)
    if holder is None:
        return _rebuild_record_from_labels(client)
    try:
        stored = json.loads(dig(holder, "data", _KEY, default=""))
        if stored["format"] > FORMAT:
            raise MlrackError(
                f"{RECORD} has format {stored['format']}: a newer mlrack wrote it.",
                "Upgrade mlrack on this machine.",
            )
        if stored["format"] == 2:
            stored = json.loads(
                lzma.decompress(base64.b64decode(holder["binaryData"][_COMPRESSED_KEY]))
            )
        components = {
            name: InstallRecordEntry(entry["version"], list(map(Ref.parse, entry["objects"])))
            for name, entry in stored["components"].items()
        }
        return InstallRecord(components, dict(stored["notes"]))
    except (ValueError, KeyError, TypeError, AttributeError, lzma.LZMAError):
        raise MlrackError(
            f"{RECORD} is damaged.",
            "Delete it. The next deploy writes it again, from the labels on mlrack's objects.",
        ) from None


def _rebuild_record_from_labels(client: Client) -> InstallRecord:
    """Rebuild a missing record of installed objects from the labels on those objects.

    Without a record, nothing that was dropped from the settings in the meantime would be pruned,
    not even a person's access.
    """

    def labelled(kind: ApiResource) -> list[Obj]:
        with suppress(ApiError):
            return client.list(kind.api_version, kind.kind, labels=COMPONENT, metadata_only=True)
        return []

    kinds = [kind for kind in client.discovery.resources() if {"list", "patch"} <= {*kind.verbs}]
    # The label alone is not enough, because controllers copy labels to objects of their own.
    ours = [
        o
        for found in parallel_map(labelled, kinds)
        for o in found
        if was_applied_by_mlrack(o) and not is_deleted(o)
    ]
    components: dict[str, InstallRecordEntry] = {}
    for obj in sorted(
        ours, key=lambda obj: (apply_order_rank(Ref.of(obj)), creation_timestamp(obj))
    ):
        components.setdefault(labels(obj)[COMPONENT], InstallRecordEntry()).objects.append(
            Ref.of(obj)
        )
    return InstallRecord(components, recovered=bool(components))


def write_record(client: Client, record: InstallRecord) -> None:
    """Store the record of installed objects in its ConfigMap. An empty record deletes it."""
    holder = object_stub("v1", RECORD.kind, RECORD.name, RECORD.namespace)
    if record == InstallRecord():
        client.delete(holder)
        return
    stored = {
        "components": {
            name: {"version": entry.version, "objects": [ref.key for ref in entry.objects]}
            for name, entry in record.components.items()
        },
        "notes": record.notes,
    }
    client.apply(holder | _record_config_map_data(stored))


def _record_config_map_data(stored: Obj) -> Obj:
    """Return the ConfigMap fields for mlrack's record of installed objects, compressed if large.

    Format 1 is kept while it fits, since any mlrack can read it.
    """
    compact = json.dumps(stored, separators=(",", ":"), sort_keys=True).encode()
    if len(compact) < _CONFIG_MAP_BYTES:
        text = json.dumps({"format": 1, **stored}, indent=1, sort_keys=True)
        if len(text) <= _CONFIG_MAP_BYTES:
            return {"data": {_KEY: text}}
    # The format stays where an older mlrack looks for it, and so refuses the record.
    text, compressed = json.dumps({"format": 2}), lzma.compress(compact, filters=_COMPRESSION)
    if len(text) + len(compressed) > _CONFIG_MAP_BYTES:
        raise MlrackError(
            f"{RECORD} cannot list so many objects: even compressed, they exceed its 1 MiB.",
            "Purge the teams that were removed, or give the teams fewer objects.",
        )
    encoded = base64.b64encode(compressed).decode()
    return {"data": {_KEY: text}, "binaryData": {_COMPRESSED_KEY: encoded}}
