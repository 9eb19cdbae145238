"""Local and shared storage."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from mlrack.settings.sources import Patches
from mlrack.settings.types import CommaSeparated, DottedName, Model, Name, matching

_SEGMENT = r"/(?!\.\.?(/|$))[^/\x00]+"
Folder = Annotated[str, matching(f"({_SEGMENT})+", "an absolute folder such as '/data'")]
_Export = Annotated[
    str,
    matching(f"/|({_SEGMENT})+/?", "an absolute path such as '/srv/ml'"),
    AfterValidator(lambda path: path.rstrip("/") or "/"),
]
_HOST = r"[a-zA-Z0-9]([a-zA-Z0-9.-]*[a-zA-Z0-9])?|[0-9a-fA-F]*(:[0-9a-fA-F]*){2,7}"
_Server = Annotated[str, matching(_HOST, "a host name or an address; the export goes in `path`")]
_FileSystem = Annotated[
    str, matching(r"fs-[0-9a-f]{8,40}", "an EFS id such as 'fs-0123456789abcdef0'")
]
_Option = Annotated[str, matching(r"\w[^\s,]*", "one mount option")]


class SharedStorage(Model):
    kind: Literal["nfs", "efs"]
    """An NFS export or an EFS file system. Either must exist already."""
    server: _Server | None = None
    """The NFS server. For EFS outside AWS: a mount target's address, mounted as plain NFS."""
    path: _Export = "/"
    """The export, or a folder of the EFS file system."""
    file_system_id: _FileSystem | None = None
    """For EFS on AWS: the file system."""
    mount_options: Annotated[list[_Option], CommaSeparated] = Field(default_factory=list)
    """Such as `["nfsvers=4.1"]`."""
    claim: DottedName | None = None
    """The claim's name. The default is `nfs-claim` or `efs-claim`."""
    storage_class: DottedName | None = None
    """The name of the class that mlrack makes. The default is `nfs-csi` or `efs-sc`."""
    namespaces: Annotated[list[Name], CommaSeparated] | None = None
    """Those that get the claim, besides teams that ask. The default is `queue_namespace`."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.kind == "nfs" and (self.file_system_id or not self.server):
            raise ValueError("NFS needs `server`, and has no `file_system_id`")
        if bool(self.file_system_id) == bool(self.server):
            raise ValueError("EFS needs either `file_system_id` (on AWS) or `server` (elsewhere)")
        return self

    @property
    def claim_name(self) -> str:
        return self.claim or f"{self.kind}-claim"

    @property
    def class_name(self) -> str:
        return self.storage_class or ("efs-sc" if self.kind == "efs" else "nfs-csi")


class StorageSettings(Model):
    local_path_folder: Folder = "/opt/local-path-provisioner"
    """Where local-path keeps new volumes on each node."""

    shared_storage: SharedStorage | None = None
    """Storage that all nodes mount, such as
    `{"kind": "nfs", "server": "nas.example.com", "path": "/srv/ml"}`."""

    shared_storage_patches: Patches | None = None
    """Patches to the CSI driver, the class, the volumes and the claims."""
