"""Find the registry that the site's nodes pull from, and ask it which images it lacks."""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from pyinfra.api.host import Host

from mlrack.errors import MlrackError
from mlrack.images import fully_qualified_image
from mlrack.images.names import registry_of
from mlrack.kube.nodes import internal_ip
from mlrack.kube.objects import labels
from mlrack.kube.parallel import parallel_map
from mlrack.run import Run
from mlrack.settings import Settings
from mlrack.settings.registry import PUBLIC_REGISTRIES
from mlrack.settings.types import did_you_mean
from mlrack.site import Site
from mlrack.sources.mirror import bundled_program
from mlrack.stack.architecture import ARCHITECTURE
from mlrack.stack.pull_secret import logins_by_registry

from . import hosted
from .crane import Logins, Registry, is_refusal, parse_manifest
from .room import require_room_for_push
from .store import ImageStore, runs_on_any

_LOGIN_REMEDY = (
    "A mirror must allow pulls without a login. For `image_registry`, set `image_pull_secret_file`."
)


def mirrored_registries(settings: Settings) -> list[str]:
    """Return the registries whose images the nodes ask the mirror for, if the site has one."""
    of_images = (registry_of(fully_qualified_image(image)) for image in settings.extra_images)
    return sorted({*PUBLIC_REGISTRIES, *settings.mirrored_registries, *of_images})


def without_excluded(settings: Settings, images: Iterable[str]) -> list[str]:
    """Return the images that `excluded_images` does not match, sorted and without duplicates."""
    patterns = [
        each
        for text in settings.excluded_images
        for pattern in (text, f"docker.io/{text}", f"docker.io/library/{text}")
        for each in (pattern, f"{pattern}[:@]*")
    ]
    prefix = f"{settings.image_registry}/"
    return sorted(
        image
        for image in set(images)
        if not any(fnmatchcase(image.removeprefix(prefix), pattern) for pattern in patterns)
    )


def require_mirrored(settings: Settings, images: Iterable[str]) -> None:
    """Raise if the nodes would not ask the site's mirror for one of the images."""
    mirror = (settings.registry_mirror or "").rpartition("://")[2]
    if settings.registry_host or (mirror and not settings.image_registry):
        served = {*mirrored_registries(settings), registry_of(mirror)}
        if others := sorted(set(map(registry_of, images)) - served):
            raise MlrackError(
                f"The nodes would not ask the mirror for the images of {', '.join(others)}.",
                f"Add {json.dumps(others)} to `mirrored_registries`, which cluster.py applies.",
            )


def node_architectures(site: Site) -> set[str]:
    return {labels(node)[ARCHITECTURE] for node in site.nodes if ARCHITECTURE in labels(node)}


def require_node_architectures(site: Site, store: ImageStore) -> None:
    """Raise if a push of the bundle would replace some nodes' images with others' images."""
    if lacking := sorted(node_architectures(site) - {*store.architectures}):
        raise MlrackError(
            f"The cluster has {lacking[0]} nodes, and the bundle has no images for them.",
            f"Add them with `mlrack bundle DIR --images --arch {lacking[0]}`.",
        )


def registry_host(run: Run) -> Host:
    """Return the host that the setting `registry_host` names."""
    hosts = {host.name: host for host in run.survey.hosts}
    if (name := run.settings.registry_host or "") not in hosts:
        cause = f"`registry_host` is {name!r}, which is no node of the inventory."
        raise MlrackError(cause, did_you_mean(name, hosts))
    return hosts[name]


def registry_node_address(run: Run) -> str:
    """Return the address that the cluster has on record for the node of `registry_host`."""
    name = registry_host(run).name
    nodes = (
        each.obj
        for each in run.site.nodes_with_settings()
        if each.machine and each.machine.name == name
    )
    if not (address := internal_ip(next(nodes, {}))):
        raise MlrackError(f"{name}, the `registry_host`, has not joined.", "Run cluster.py on it.")
    return address


def registry_at(crane: Path, address: str, logins: list[Logins]) -> Registry:
    """Return the registry at an address such as `registry_mirror` takes."""
    prefix = address.rpartition("://")[2]
    return Registry(crane, prefix, prefix, address.startswith("http://"), logins)


def administrator_logins(settings: Settings) -> list[Logins]:
    """Return the logins of `image_pull_secret_file`, if it is set, and then the user's own."""
    file = settings.image_pull_secret_file
    return [logins_by_registry(file), None] if file else [None]


@contextmanager
def open_for_push(run: Run, bundle: Path) -> Iterator[Registry]:
    """Yield the site's registry, with a login that may write to it."""
    settings, crane = run.settings, partial(bundled_program, "crane", bundle)
    if address := settings.image_registry or settings.registry_mirror:
        yield registry_at(crane(), address, administrator_logins(settings))
    elif settings.registry_host:
        require_room_for_push(registry_host(run), settings, ImageStore(bundle))
        with hosted.writing(crane(), registry_host(run)) as registry:
            yield registry
    else:
        raise MlrackError(
            "The settings name no registry to push to.",
            "Set `registry_host`, `registry_mirror` or `image_registry`: see docs/offline.md.",
        )


def has_bundled_images(site: Site) -> bool:
    """Return whether `mirror` names a bundle with images, as that of a site without internet is."""
    return bool(site.mirror_folder and ImageStore(site.mirror_folder).folder.is_dir())


def checked_setting(site: Site) -> str | None:
    """Return the setting that names the registry which must have every image, if there is one.

    A site with a cache has internet. `image_registry` counts only beside a bundle with images,
    since the machine that runs mlrack may otherwise have neither crane nor a route to it.
    """
    settings = site.settings
    if settings.registry_caches or settings.allow_missing_images:
        return None
    if settings.image_registry:
        return "image_registry" if has_bundled_images(site) else None
    return next(
        (key for key in ("registry_host", "registry_mirror") if getattr(settings, key)), None
    )


def images_from_site_registry(settings: Settings, images: Iterable[str]) -> list[str]:
    """Return those of the images that the nodes expect from the site's registry."""
    sources = (
        [settings.image_registry] if settings.image_registry else mirrored_registries(settings)
    )
    prefixes = tuple(f"{name}/" for name in sources)
    return without_excluded(settings, (image for image in images if image.startswith(prefixes)))


def missing_images(
    run: Run, images: list[str], architectures: Collection[str], host_address: str = ""
) -> list[str]:
    """Return the images that the site's registry lacks, or has for none of the architectures.

    `host_address` is that of `registry_host`, where the cluster may not have it on record yet.
    """
    if not images:
        return []
    with _open_for_lookups(run, host_address) as registry:

        def is_missing(image: str) -> bool:
            content = registry.manifest(image)
            return content is None or not runs_on_any(parse_manifest(content), architectures)

        try:
            # The first goes alone, so that a registry that is down costs only one timeout.
            answers = [is_missing(images[0]), *parallel_map(is_missing, images[1:])]
        except MlrackError as error:
            remedy = _LOGIN_REMEDY if is_refusal(error) else ""
            raise MlrackError(f"Cannot read {registry.title}: {error.cause}", remedy) from None
    return [image for image, answer in zip(images, answers, strict=True) if answer]


@contextmanager
def _open_for_lookups(run: Run, host_address: str) -> Iterator[Registry]:
    settings, crane = run.settings, bundled_program("crane", run.site.mirror_folder)
    if settings.image_registry:
        yield registry_at(crane, settings.image_registry, administrator_logins(settings))
    elif settings.registry_mirror:
        # The runtimes have no login for a mirror, so an image that needs one is of no use.
        yield registry_at(crane, settings.registry_mirror, [{}])
    else:
        address = host_address or registry_node_address(run)
        with hosted.reading(crane, registry_host(run), address) as registry:
            yield registry
