"""Push a bundle's images to a registry. A second push sends only what the registry lacks."""

from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256

from mlrack.errors import MlrackError, explain_os_errors
from mlrack.images.names import repository_of
from mlrack.kube.objects import Obj
from mlrack.progress import show_progress
from mlrack.site import Site

from .crane import Registry, is_refusal
from .store import DAMAGE_REMEDY, ImageStore


def push_images(site: Site, store: ImageStore, target: Registry) -> int:
    """Push the images that the registry lacks or has in another form, and return their number.

    An image with a damaged file is not pushed, and is raised after all the others have been.
    """
    with _explaining_failure(f"Cannot read {target.title}"):
        due = {name: each for name, each in store.images.items() if not _holds(target, name, each)}
    damaged, sizes = [], {}
    with explain_os_errors(f"Cannot read {store.folder}", "Check its owner and permissions."):
        for image, descriptor in due.items():
            try:
                sizes[image] = _size_after_check(store, descriptor)
            except MlrackError as error:
                damaged.append(f"{image}: {error.cause}")
    if sizes:
        with show_progress(site, "Pushing", sum(sizes.values())) as advance:
            for number, (image, size) in enumerate(sizes.items(), 1):
                site.progress(f"{number}/{len(sizes)} {image}")
                with _explaining_failure(f"Cannot push {image} to {target.title}"):
                    _push_image(store, target, image, due[image])
                advance(size)
    if damaged:
        cause = "\n".join(["The bundle is damaged, so these images were not pushed.", *damaged])
        raise MlrackError(cause, DAMAGE_REMEDY)
    return len(sizes)


def _holds(target: Registry, image: str, descriptor: Obj) -> bool:
    content = target.manifest(image)
    return content is not None and descriptor["digest"] == f"sha256:{sha256(content).hexdigest()}"


def _size_after_check(store: ImageStore, descriptor: Obj) -> int:
    """Return the size of an image's files. Raise if one of them is damaged."""
    blobs = {blob["digest"]: blob for blob in store.blobs(descriptor)}
    for blob in blobs.values():
        store.require_sound(blob)
    return sum(blob["size"] for blob in blobs.values())


def _push_image(store: ImageStore, target: Registry, image: str, descriptor: Obj) -> None:
    # A runtime ignores the tag of a name that has a digest too, and another image may have it.
    name = f"{repository_of(image)}@{descriptor['digest']}" if "@" in image else image
    with store.layout_of(descriptor) as layout:
        target.push(layout, name)
    if not _holds(target, name, descriptor):
        raise MlrackError("The registry has changed the image's digest.")


@contextmanager
def _explaining_failure(failure: str) -> Iterator[None]:
    try:
        yield
    except MlrackError as error:
        remedy = "Log in to it with `docker login`." if is_refusal(error) else "Check the registry."
        raise MlrackError(
            f"{failure}: {error.cause}", f"{remedy} A new run sends only what is missing."
        ) from None
