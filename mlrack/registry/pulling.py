"""Pull images into a bundle. A run that was cut off goes on with the layers that are missing."""

import json
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from mlrack.errors import MlrackError, explain_os_errors
from mlrack.images.names import repository_of
from mlrack.kube.objects import Obj
from mlrack.progress import ProgressCallback, show_progress
from mlrack.site import Site

from .crane import Registry
from .store import ImageStore, images_for

_POLL_SECONDS = 0.5


def pull_images(
    site: Site,
    source: Registry,
    store: ImageStore,
    images: Sequence[str],
    architectures: Collection[str],
) -> None:
    """Add the images to the store. Those that fail are raised together, after all the others."""
    from filelock import FileLock

    failures = []
    unwritable = (f"Cannot write {store.folder}", "Check its permissions and its free space.")
    with explain_os_errors(*unwritable), FileLock(store.folder.parent / ".lock"):
        store.delete_partial_downloads()
        for number, image in enumerate(images, 1):
            title = f"{number}/{len(images)} {image}"
            try:
                descriptor = _pull_image(site, title, source, store, image, architectures)
                store.add_image(image, descriptor, architectures)
            except MlrackError as error:
                site.progress(f"{title}: failed")
                failures.append(f"{image}: {error.cause}")
    if failures:
        raise MlrackError(
            "\n".join([f"Could not pull {len(failures)} of {len(images)} images.", *failures]),
            "A new run pulls only what is missing. For a private image, use `docker login` first. "
            "If you do not need one, list it in `excluded_images`.",
        )


def _pull_image(
    site: Site,
    title: str,
    source: Registry,
    store: ImageStore,
    image: str,
    architectures: Collection[str],
) -> Obj:
    """Download the files of an image that the store lacks, and return the image's descriptor."""
    repository = repository_of(image)
    top = _download_manifest(source, store, image)
    parts = [top]
    # A name with a digest needs the whole index, since a shorter one would have another digest.
    if "manifests" in (index := store.manifest(top)) and "@" not in image:
        if not (parts := images_for(index, architectures)):
            raise MlrackError(f"It is not built for {' or '.join(architectures)}.")
        if parts != index["manifests"]:
            top = store.add_manifest(json.dumps(index | {"manifests": parts}).encode())

    read = partial(_stored_or_downloaded_manifest, source, store, repository)
    needed = {part["digest"]: list(store.blobs(part, read)) for part in parts}
    missing = {b["digest"]: b for blobs in needed.values() for b in blobs if not store.is_sound(b)}
    if not missing:
        site.progress(f"{title}: in the bundle already")
        return top
    for blob in missing.values():  # crane would trust a damaged file of the right size.
        store.path_of(blob).unlink(missing_ok=True)
    with (
        show_progress(site, title, sum(blob["size"] for blob in missing.values())) as advance,
        _reporting_downloads(store, missing.values(), advance),
        store.layout_of() as layout,
    ):
        for digest, blobs in needed.items():
            if any(blob["digest"] in missing for blob in blobs):
                source.pull(f"{repository}@{digest}", layout)
    for blob in missing.values():
        store.require_sound(blob)
    return top


def _download_manifest(source: Registry, store: ImageStore, image: str) -> Obj:
    if (content := source.manifest(image)) is None:
        raise MlrackError(f"{source.title or 'Its registry'} has no such image.")
    return store.add_manifest(content)


def _stored_or_downloaded_manifest(
    source: Registry, store: ImageStore, repository: str, descriptor: Obj
) -> Obj:
    if not store.is_sound(descriptor):
        _download_manifest(source, store, f"{repository}@{descriptor['digest']}")
    return store.manifest(descriptor)


@contextmanager
def _reporting_downloads(
    store: ImageStore, blobs: Collection[Obj], advance: ProgressCallback
) -> Iterator[None]:
    """Report how the blobs' files grow while the block runs, since crane prints no progress."""
    has_ended = threading.Event()

    def watch() -> None:
        reported, is_last = 0, False
        while not is_last:
            is_last = has_ended.wait(_POLL_SECONDS)
            count = store.bytes_downloaded(blobs)
            advance(count - reported)
            reported = count

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        has_ended.set()
        watcher.join()
