"""Define the settings for local and shared storage."""

import re
from pathlib import PurePosixPath
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, model_validator

from mlrack.settings.sources import Patches
from mlrack.settings.types import CommaSeparated, DottedName, Name, SettingsModel, pattern_validator

_SEGMENT = r"/(?!\.\.?(/|$))[^/\x00]+"
Folder = Annotated[str, pattern_validator(f"({_SEGMENT})+", "an absolute folder such as '/data'")]
_Export = Annotated[
    str,
    pattern_validator(f"/|({_SEGMENT})+/?", "an absolute path such as '/srv/ml'"),
    AfterValidator(lambda path: path.rstrip("/") or "/"),
]
_HOST = r"[a-zA-Z0-9]([a-zA-Z0-9.-]*[a-zA-Z0-9])?|[0-9a-fA-F]*(:[0-9a-fA-F]*){2,7}"
_Server = Annotated[
    str, pattern_validator(_HOST, "a host name or an address; the export goes in `path`")
]
_FileSystem = Annotated[
    str, pattern_validator(r"fs-[0-9a-f]{8,40}", "an EFS id such as 'fs-0123456789abcdef0'")
]
_Option = Annotated[str, pattern_validator(r"\w[^\s,]*", "one mount option")]


class NfsFolder(NamedTuple):
    """A folder on an NFS server or in an EFS file system."""

    host: str
    path: PurePosixPath

    def contains(self, other: "NfsFolder") -> bool:
        return self.host.lower() == other.host.lower() and other.path.is_relative_to(self.path)

    def overlaps(self, other: "NfsFolder") -> bool:
        return self.contains(other) or other.contains(self)

    def __str__(self) -> str:
        return f"{self.host}:{self.path}"


class Dataset(SettingsModel):
    name: Name
    """The name of the data set's PersistentVolumeClaim in each namespace."""
    path: _Export
    """The data set's folder, as the server exports it. The folder must exist already."""
    server: _Server | None = None
    """The data set's NFS server. The default is `shared_storage.server`."""
    file_system_id: _FileSystem | None = None
    """The data set's EFS file system. The default is `shared_storage.file_system_id`."""
    mount_options: Annotated[list[_Option], CommaSeparated] | None = None
    """The data set's mount options, to which `ro` is always added. The default is
    `shared_storage.mount_options`."""


class SharedStorage(SettingsModel):
    kind: Literal["nfs", "efs"]
    """Whether the storage is an NFS export or an EFS file system. mlrack creates neither."""
    server: _Server | None = None
    """The NFS server's name or address. For EFS from outside AWS, give a mount target's address,
    which is mounted as plain NFS."""
    path: _Export = "/"
    """The path of the NFS export, or a folder in the EFS file system."""
    file_system_id: _FileSystem | None = None
    """The id of the EFS file system, for a cluster on AWS."""
    mount_options: Annotated[list[_Option], CommaSeparated] = Field(default_factory=list)
    """The mount options, such as `["nfsvers=4.1"]`."""
    claim: DottedName | None = None
    """The name of the shared PersistentVolumeClaim in each namespace. The default is `nfs-claim` or
    `efs-claim`."""
    storage_class: DottedName | None = None
    """The name of the StorageClass that mlrack creates. The default is `nfs-csi` or `efs-sc`."""
    namespaces: Annotated[list[Name], CommaSeparated] | None = None
    """The namespaces that get the shared claim, besides the teams that have `shared_claim`. The
    default is `queue_namespace`."""
    claims_path: _Export | None = None
    """Another export of the same server, or another folder of the same file system, in which new
    claims get their folders. The default is `path`."""
    whole_export: Annotated[list[Name], CommaSeparated] = Field(default_factory=list)
    """The namespaces whose shared claim can read and write all of `path`, including the teams'
    folders and the data sets. Every other namespace gets a folder of its own."""
    datasets: list[Dataset] = Field(default_factory=list)
    """[Data sets](storage.md#data-sets): existing folders that every team gets as read-only
    claims."""

    @model_validator(mode="after")
    def _require_server_or_file_system(self) -> Self:
        if self.kind == "nfs" and (self.file_system_id or not self.server):
            raise ValueError("NFS needs `server`, and has no `file_system_id`")
        if bool(self.file_system_id) == bool(self.server):
            raise ValueError("EFS needs either `file_system_id` (on AWS) or `server` (elsewhere)")
        return self

    @model_validator(mode="after")
    def _reject_conflicting_datasets(self) -> Self:
        taken = {self.claim_name}
        for each in self.datasets:
            if each.name in taken:
                raise ValueError(f"two claims would be named {each.name!r}. Rename the data set")
            taken.add(each.name)
            if each.file_system_id if self.server else each.server:
                key = "server" if self.server else "file_system_id"
                raise ValueError(f"the data set {each.name!r} can only name another `{key}`")
            if self.dataset_folder(each).overlaps(self.volumes_folder):
                raise ValueError(
                    f"the data set {each.name!r} would show every team what is in "
                    f"{self.volumes_folder}, "
                    "where the teams' own folders are. Give it a folder beside that one, or "
                    "set `claims_path`"
                )
        return self

    @property
    def exported_folder(self) -> NfsFolder:
        return NfsFolder(self.server or self.file_system_id or "", PurePosixPath(self.path))

    @property
    def volumes_folder(self) -> NfsFolder:
        """Return the folder in which the StorageClass creates a subfolder for each claim."""
        return NfsFolder(
            self.exported_folder.host, PurePosixPath(self.claims_path or self.path, "volumes")
        )

    def dataset_folder(self, dataset: Dataset) -> NfsFolder:
        host = dataset.server or dataset.file_system_id or self.exported_folder.host
        return NfsFolder(host, PurePosixPath(dataset.path))

    @property
    def nfs_ports(self) -> set[int]:
        """Return NFS's standard port, and each port that a mount option names."""
        options = [*self.mount_options]
        options += (option for each in self.datasets for option in each.mount_options or ())
        named = (re.fullmatch(r"port=(\d{1,5})", option) for option in options)
        return {2049, *(int(match[1]) for match in named if match)}

    @property
    def claim_name(self) -> str:
        return self.claim or f"{self.kind}-claim"

    @property
    def class_name(self) -> str:
        return self.storage_class or ("efs-sc" if self.kind == "efs" else "nfs-csi")


class StorageSettings(SettingsModel):
    manual_heading: ClassVar[str] = "Storage"

    local_path_folder: Folder = "/opt/local-path-provisioner"
    """The folder on each node in which local-path creates new volumes."""

    shared_storage: SharedStorage | None = None
    """[Storage](storage.md) that all nodes can mount, such as
    `{"kind": "nfs", "server": "nas.example.com", "path": "/srv/ml"}`."""

    shared_classes: Annotated[list[DottedName], CommaSeparated] = Field(default_factory=list)
    """StorageClasses that teams may use even though such a class can give two teams the [same
    folder](storage.md#your-own-classes-and-volumes)."""

    shared_storage_patches: Patches | None = None
    """[Patches](components.md#patches) to apply to shared storage's CSI driver, StorageClass,
    volumes and claims."""
