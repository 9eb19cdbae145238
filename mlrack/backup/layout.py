"""Read and write a backup's files on disk.

docs/interfaces.md describes the formats, which later releases must be able to read.
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import AwareDatetime, BaseModel

from mlrack.backup.applications import APPLICATIONS
from mlrack.errors import MlrackError, explain_os_errors, short_list
from mlrack.kube.objects import dig
from mlrack.progress import ProgressCallback

FORMAT = 3
MANIFEST, SUMS, CLUSTER = "backup.json", "SHA256SUMS", "cluster.json"
ETCD, CONTROL_PLANE = "etcd.db.gz", "control-plane.json"
#: The files in /etc/kubernetes/pki from which kubeadm can make all the others.
KEY_FILES = (
    *(f"{name}.{part}" for name in ("ca", "front-proxy-ca", "etcd/ca") for part in ("crt", "key")),
    *("sa.pub", "sa.key"),
)
#: The file that makes git ignore a backup. It has no checksum, since a copy without it is whole.
GITIGNORE = ".gitignore"
_FILES = {
    *(CLUSTER, ETCD, CONTROL_PLANE),
    *(name for each in APPLICATIONS for name in (*each.files, each.resources)),
}
CHUNK = 1 << 18
_NAME = re.compile(r"mlrack-\d{8}T\d{6}Z-[0-9a-f]{8}")
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_MOST_JSON_BYTES = 16 << 20


class BackupManifest(BaseModel):
    format: int = FORMAT
    mlrack: str
    created: AwareDatetime
    #: The cluster's id, which is the UID of the kube-system namespace.
    cluster: str
    #: The Pipelines version that wrote the data. Empty if it is unknown or there is no such data.
    pipelines: str
    #: The size in bytes of each file, except for the manifest and the checksums.
    files: dict[str, int] = {}
    #: The files of the databases and object stores that held nothing of any user's.
    without_data: list[str] = []

    @property
    def name(self) -> str:
        return f"mlrack-{self.created:%Y%m%dT%H%M%SZ}-{self.cluster[:8]}"


class SavedSecret(BaseModel):
    metadata: dict[str, Any]
    type: str
    data: dict[str, str]


class SavedComponent(BaseModel):
    version: str
    objects: list[tuple[str, str, str, str]]


class SavedSecretsAndInstallRecord(BaseModel):
    secrets: list[SavedSecret]
    components: dict[str, SavedComponent]
    notes: dict[str, Any]


class SavedControlPlane(BaseModel):
    """What it takes, beside etcd's snapshot, to make the same control plane again."""

    kubernetes_version: str
    endpoint: str
    pod_cidr: str
    service_cidr: str
    #: The text of each of KEY_FILES.
    keys: dict[str, str]


@dataclass(frozen=True)
class Backup:
    path: Path
    manifest: BackupManifest

    @classmethod
    def open(cls, path: Path) -> "Backup":
        """Open a backup, and check that all its files exist and have their recorded sizes.

        The files are compared with their checksums only by `verify`.
        """
        with _explain_read_errors(path):
            stored = json.loads(_read_size_limited_file(path / MANIFEST))
            if isinstance(number := dig(stored, "format"), int) and number > FORMAT:
                raise MlrackError(
                    f"{path} has format {number}: a newer mlrack wrote it.",
                    "Upgrade mlrack on this machine.",
                )
            backup = cls(path, BackupManifest.model_validate(stored))
            files = backup.manifest.files
            if not {CLUSTER} <= files.keys() <= _FILES:
                raise _damaged_backup_error(path, f"{MANIFEST} lists the wrong files")
            for name, size in files.items():
                if (found := (path / name).stat().st_size) != size:
                    raise _damaged_backup_error(path, f"{name} has {found} bytes of {size}")
            backup._read_checksums()
        return backup

    @property
    def size(self) -> int:
        return sum(self.manifest.files.values())

    def has_file(self, name: str) -> bool:
        return name in self.manifest.files

    def verify(self, progress: ProgressCallback) -> None:
        with _explain_read_errors(self.path):
            for name, wanted in self._read_checksums().items():
                if _sha256(self.path / name, progress) != wanted:
                    raise _damaged_backup_error(self.path, f"{name} does not match its checksum")

    def secrets_and_install_record(self) -> SavedSecretsAndInstallRecord:
        with _explain_read_errors(self.path):
            return SavedSecretsAndInstallRecord.model_validate_json(
                _read_size_limited_file(self.path / CLUSTER)
            )

    def control_plane(self) -> SavedControlPlane:
        with _explain_read_errors(self.path):
            saved = SavedControlPlane.model_validate_json(
                _read_size_limited_file(self.path / CONTROL_PLANE)
            )
        if saved.keys.keys() != set(KEY_FILES):
            raise _damaged_backup_error(self.path, f"{CONTROL_PLANE} lists the wrong keys")
        return saved

    @contextmanager
    def read(self, name: str) -> Iterator[BinaryIO]:
        with _explain_read_errors(self.path), (self.path / name).open("rb") as file:
            yield file

    def _read_checksums(self) -> dict[str, str]:
        lines = re.findall(
            r"^([0-9a-f]{64})  (.+)\n", _read_size_limited_file(self.path / SUMS).decode(), re.M
        )
        sums = {name: value for value, name in lines}
        if wrong := sums.keys() ^ {MANIFEST, *self.manifest.files}:
            raise _damaged_backup_error(
                self.path, f"{SUMS} is wrong about {short_list(sorted(wrong))}"
            )
        return sums


class BackupWriter:
    """A context manager that writes the files of a new backup.

    Its folder is hidden, and gets its final name once all files are synced to disk.
    """

    def __init__(self, folder: Path, cluster: str) -> None:
        self.path = partial_backup_path(folder, cluster)
        self.files_without_data: list[str] = []

    def __enter__(self) -> "BackupWriter":
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        shutil.rmtree(self.path, ignore_errors=True)  # A killed run may have left its draft.
        self.path.mkdir(mode=0o700)
        _hide_from_git(self.path)
        for older in paths_named_like_backups(
            self.path.parent
        ):  # Format 1 backups had no .gitignore.
            with suppress(OSError):
                _hide_from_git(older)
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    @contextmanager
    def write(self, name: str) -> Iterator[BinaryIO]:
        with os.fdopen(os.open(self.path / name, _NEW_FILE, 0o600), "wb") as file:
            yield file
            file.flush()
            os.fsync(file)

    def file_sizes(self) -> dict[str, int]:
        files = (file for file in sorted(self.path.iterdir()) if file.name != GITIGNORE)
        return {file.name: file.stat().st_size for file in files}

    def finish_backup(self, manifest: BackupManifest, progress: ProgressCallback) -> Backup:
        found = {"files": self.file_sizes(), "without_data": self.files_without_data}
        manifest = manifest.model_copy(update=found)
        with self.write(MANIFEST) as file:
            file.write(f"{manifest.model_dump_json(indent=1)}\n".encode())
        lines = [f"{_sha256(self.path / name, progress)}  {name}\n" for name in self.file_sizes()]
        with self.write(SUMS) as file:
            file.write("".join(lines).encode())
        _fsync_folder(self.path)
        final = self.path.rename(self.path.with_name(manifest.name))
        _fsync_folder(final.parent)
        return Backup(final, manifest)


def _hide_from_git(backup: Path) -> None:
    """Write a .gitignore that ignores the whole backup.

    The file goes inside the backup, since the parent folder may hold the site's own files too.
    """
    with os.fdopen(os.open(backup / GITIGNORE, _NEW_FILE, 0o600), "wb") as file:
        file.write(b"*\n")


def partial_backup_path(folder: Path, cluster: str) -> Path:
    """Return the hidden path for a backup that is being written or deleted.

    Each cluster has its own path, which that cluster's lock guards.
    """
    return folder / f".mlrack-{cluster[:8]}.partial"


def paths_named_like_backups(folder: Path) -> list[Path]:
    """Return the paths in the folder that are named like backups, newest first."""
    with explain_os_errors(f"Cannot read {folder}", "Name a backup, or a folder of backups."):
        return sorted((p for p in folder.iterdir() if _NAME.fullmatch(p.name)), reverse=True)


def open_newest_backup(path: Path) -> Backup:
    """Open the backup at `path`, or the newest backup in that folder.

    If the newest is damaged, raise MlrackError and never fall back on an older one.
    """
    inside = paths_named_like_backups(path)
    if len({each.name.rpartition("-")[2] for each in inside}) > 1:
        names = short_list(each.name for each in inside)
        raise MlrackError(f"{path} holds backups of several clusters: {names}.", "Name one.")
    if not inside and not any((path / name).exists() for name in (MANIFEST, SUMS, CLUSTER)):
        raise MlrackError(
            f"There is no backup in {path}.", "Name a backup, or a folder of backups."
        )
    return Backup.open(inside[0] if inside else path)


def _damaged_backup_error(path: Path, how: str) -> MlrackError:
    return MlrackError(
        f"{path} is not a whole backup: {how}.", "Copy it again, or name another backup."
    )


@contextmanager
def _explain_read_errors(path: Path) -> Iterator[None]:
    with explain_os_errors(f"Cannot read {path}", "A backup is readable by its owner only."):
        try:
            yield
        except FileNotFoundError as error:
            raise _damaged_backup_error(path, f"{Path(error.filename).name} is missing") from None
        except (ValueError, RecursionError):  # These errors' text may quote a credential.
            raise _damaged_backup_error(path, "one of its files cannot be understood") from None


def _read_size_limited_file(path: Path) -> bytes:
    if path.stat().st_size > _MOST_JSON_BYTES:
        raise _damaged_backup_error(
            path.parent, f"{path.name} has more than {_MOST_JSON_BYTES >> 20} MiB"
        )
    return path.read_bytes()


def _sha256(path: Path, progress: ProgressCallback) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(CHUNK):
            digest.update(chunk)
            progress(len(chunk))
    return digest.hexdigest()


def _fsync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
