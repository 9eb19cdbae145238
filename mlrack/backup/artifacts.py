"""Copy the object store's buckets to and from a tar file. A key never becomes a local path."""

import base64
import json
import tarfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO, cast

from minio import Minio, S3Error
from minio.commonconfig import Tags
from minio.error import MinioException
from urllib3 import BaseHTTPResponse, PoolManager, Retry
from urllib3.exceptions import HTTPError

from mlrack.backup import filer
from mlrack.backup.layout import CHUNK
from mlrack.backup.pipelines import MINIO
from mlrack.backup.stores import DatabaseOrObjectStore, SecretData
from mlrack.errors import MlrackError, short_list
from mlrack.kube import forward
from mlrack.kube.display import as_printable_line
from mlrack.progress import ProgressReportingReader, show_progress
from mlrack.site import Site

#: An object's bucket and key.
BucketAndKey = tuple[str, str]
_KEPT_HEADERS = (
    *("cache-control", "content-disposition", "content-encoding", "content-language"),
    *("content-type", "x-amz-meta-"),
)
_RETRY = Retry(4, redirect=False, backoff_factor=0.5, status_forcelist=(500, 502, 503, 504))


@contextmanager
def connect_to_object_store(
    site: Site, store: DatabaseOrObjectStore, logins: Sequence[SecretData]
) -> Iterator["ObjectStoreSession"]:
    pod = store.ready_pod(site)
    with (
        forward.port_forward_pool(site.cluster, pod, store.port, _RETRY) as pool,
        forward.port_forward_pool(site.cluster, pod, filer.PORT, _RETRY) as to_filer,
    ):
        with _explain_object_store_errors(f"list its buckets with the keys of {store.secret}"):
            s3, buckets = _log_in_and_list_buckets(store, logins, pool)
        yield ObjectStoreSession(site, s3, buckets, None if store is MINIO else to_filer)


def _log_in_and_list_buckets(
    store: DatabaseOrObjectStore, logins: Sequence[SecretData], pool: PoolManager
) -> tuple[Minio, list[str]]:
    access, secret = (base64.b64decode(logins[0].get(key, "")).decode() for key, _ in store.public)
    # Given keys, a region and a pool, the client consults no environment variable, file or other
    # address.
    address = f"localhost:{store.port}"
    s3 = Minio(address, access, secret, secure=False, region="us-east-1", http_client=pool)
    try:
        return s3, [bucket.name for bucket in s3.list_buckets()]
    except S3Error:
        if len(logins) == 1:
            raise
        return _log_in_and_list_buckets(store, logins[1:], pool)


class ObjectStoreSession:
    """A session with Pipelines' object store, which lists, dumps and loads its objects."""

    def __init__(
        self, site: Site, s3: Minio, buckets: list[str], to_filer: PoolManager | None
    ) -> None:
        self._site, self._s3, self._buckets, self._to_filer = site, s3, buckets, to_filer

    def list_objects(self) -> dict[BucketAndKey, filer.BucketObject]:
        with _explain_object_store_errors("list its objects"):
            return {(b, each.key): each for b in self._buckets for each in self._objects_in(b)}

    def dump_to_tar(self, file: BinaryIO) -> int:
        """Write every bucket and object into a tar archive, and return the number of objects."""
        listed, gone = self.list_objects(), set[BucketAndKey]()
        total = sum(each.size for each in listed.values())
        with (
            show_progress(self._site, f"Saving {len(listed)} artifacts", total) as advance,
            _open_tar(file, "w") as tar,
        ):
            for bucket in self._buckets:
                entry = _tar_entry_with_metadata(bucket, {"bucket": bucket})
                entry.type, entry.mode = tarfile.DIRTYPE, 0o700
                tar.addfile(entry)
            for bucket, key in listed:
                with _explain_object_store_errors(f"give {key!r} in {bucket}"):
                    if (answer := self._download_object(bucket, key)) is None:
                        gone.add((bucket, key))
                        continue
                    about = {"bucket": bucket, "key": key, "headers": _headers_to_back_up(answer)}
                    if tags := listed[bucket, key].tags:
                        about["tags"] = dict(tags)
                    entry = _tar_entry_with_metadata(f"{bucket}/{key}", about)
                    entry.size = int(answer.headers["Content-Length"])
                    tar.addfile(
                        entry, ProgressReportingReader(_NonDecompressingReader(answer), advance)
                    )
                    # tarfile reads nothing of an empty object, and an unread answer would cost a
                    # new port-forward.
                    answer.drain_conn()
                    answer.release_conn()
                tar.members.clear()  # type: ignore[attr-defined]
        if versioned := {bucket: None for (bucket, _), each in listed.items() if each.has_versions}:
            self._site.warn(
                f"Only the newest version of each object in {short_list(versioned)} is saved."
            )
        if gone:
            self._report_unreadable_objects(gone)
        return len(listed) - len(gone)

    def _report_unreadable_objects(self, unreadable: set[BucketAndKey]) -> None:
        """Report the objects that the object store lists but did not let the backup download.

        An object that is no longer listed was deleted during the backup. One that is also a folder
        gives a warning, and any other raises MlrackError.
        """
        listed = self.list_objects()
        for bucket, key in sorted(unreadable & listed.keys()):
            cause = f"The object store lists {key!r} in {bucket}, but does not serve it"
            if not listed[bucket, key].is_folder:
                raise MlrackError(
                    f"{cause}.", "Run again. If the error persists, delete the object."
                )
            self._site.warn(
                f"{cause} to anyone, since a folder has the same name. The backup lacks it."
            )

    def load_from_tar(self, file: BinaryIO, sizes: dict[BucketAndKey, int]) -> None:
        title = f"Restoring {len(sizes)} artifacts"
        with (
            show_progress(self._site, title, sum(sizes.values())) as advance,
            _open_tar(file, "r") as tar,
        ):
            for entry, about in _tar_entries_with_metadata(tar):
                bucket, key = about["bucket"], about.get("key")
                if key is None:
                    with _explain_object_store_errors(f"make the bucket {bucket}"):
                        if bucket not in self._buckets:
                            self._s3.make_bucket(bucket)
                    continue
                headers, tags = about["headers"], Tags.new_object_tags()
                tags.update(about.get("tags", {}))
                content = ProgressReportingReader(cast(BinaryIO, tar.extractfile(entry)), advance)
                with (
                    _explain_object_store_errors(f"take {key!r} in {bucket}"),
                    self._warn_if_key_is_a_folder(bucket, key),
                ):
                    self._s3.put_object(
                        bucket,
                        _UnstrippedObjectKey(key),
                        cast(BinaryIO, content),
                        entry.size,
                        headers.pop("content-type", ""),
                        headers,
                        num_parallel_uploads=1,
                        tags=tags or None,
                    )

    @contextmanager
    def _warn_if_key_is_a_folder(self, bucket: str, key: str) -> Iterator[None]:
        """Turn a failed upload into a warning if the key is also a folder.

        SeaweedFS accepts no object under the key of an existing folder.
        """
        try:
            yield
        except (MinioException, HTTPError):  # The error differs between SeaweedFS versions.
            if not (self._to_filer and filer.is_folder(self._to_filer, bucket, key)):
                raise
            self._site.warn(
                f"{key!r} in {bucket} stays as it is, since a folder has the same name."
            )

    def _objects_in(self, bucket: str) -> Iterator[filer.BucketObject]:
        if self._to_filer:
            return filer.walk_bucket(self._to_filer, bucket)
        found = self._s3.list_objects(bucket, recursive=True)
        return (filer.BucketObject(str(each.object_name), each.size or 0) for each in found)

    def _download_object(self, bucket: str, key: str) -> BaseHTTPResponse | None:
        try:
            return self._s3.get_object(bucket, _UnstrippedObjectKey(key))
        except S3Error as error:
            if error.code == "NoSuchKey":
                return None
            raise


def object_sizes_in_tar(file: BinaryIO) -> dict[BucketAndKey, int]:
    with _open_tar(file, "r") as tar:
        return {
            (a["bucket"], a["key"]): entry.size
            for entry, a in _tar_entries_with_metadata(tar)
            if "key" in a
        }


class _UnstrippedObjectKey(str):
    """An object key that `strip` leaves unchanged.

    S3 accepts a key that is all blanks, but the minio library strips it and refuses it as empty.
    """

    def strip(self, _chars: str | None = None, /) -> str:
        return self


class _NonDecompressingReader:
    """A reader that leaves an object stored with `Content-Encoding: gzip` compressed."""

    def __init__(self, answer: BaseHTTPResponse) -> None:
        self._answer = answer

    def read(self, size: int, /) -> bytes:
        return self._answer.read(size, decode_content=False)


def _open_tar(file: BinaryIO, mode: Any) -> tarfile.TarFile:
    return tarfile.TarFile(fileobj=file, mode=mode, encoding="utf-8", copybufsize=CHUNK)


def _tar_entry_with_metadata(name: str, metadata: dict[str, Any]) -> tarfile.TarInfo:
    """Return a tar entry that has `metadata` as JSON in its PAX comment.

    A tar name cannot hold every key, so a restore reads the comment. The name is only for people.
    """
    entry = tarfile.TarInfo(name)
    entry.mode, entry.mtime = 0o600, int(time.time())
    entry.pax_headers = {"comment": json.dumps(metadata)}
    return entry


def _tar_entries_with_metadata(
    tar: tarfile.TarFile,
) -> Iterator[tuple[tarfile.TarInfo, dict[str, Any]]]:
    while entry := tar.next():
        yield entry, json.loads(entry.pax_headers["comment"])
        tar.members.clear()  # type: ignore[attr-defined]


def _headers_to_back_up(answer: BaseHTTPResponse) -> dict[str, str]:
    return {
        name.lower(): value.encode("latin-1").decode(errors="replace")
        for name, value in answer.headers.items()
        if name.lower().startswith(_KEPT_HEADERS)
    }


@contextmanager
def _explain_object_store_errors(action: str) -> Iterator[None]:
    try:
        yield
    except (MinioException, HTTPError, ValueError) as error:
        reason = f"{error.code}: {error.message}" if isinstance(error, S3Error) else repr(error)
        raise MlrackError(
            f"Pipelines' object store did not {action}: {as_printable_line(reason)}",
            "`mlrack doctor` looks for the cause. Then run again.",
        ) from None
