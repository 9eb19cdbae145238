"""Define `mlrack bundle`, which gathers what a site without internet needs, and pushes images."""

import re
from collections.abc import Iterator
from pathlib import Path

import click

from mlrack import pins, sources
from mlrack.cli.images import site_images
from mlrack.cli.site_command import SiteCommand
from mlrack.component import Component
from mlrack.deploy import catalog
from mlrack.deploy.session import open_run
from mlrack.errors import MlrackError, Problem, ProblemsError
from mlrack.operations.scripts import edit_files
from mlrack.registry import access
from mlrack.registry.crane import Registry
from mlrack.registry.pulling import pull_images
from mlrack.registry.pushing import push_images
from mlrack.registry.store import ImageStore
from mlrack.run import Run
from mlrack.settings.registry import MIRROR_PATTERN
from mlrack.sources.mirror import write_mirror
from mlrack.sources.tools import ensure_program
from mlrack.tasks.kubeadm.bundling import bundle_programs, may_use_cluster_py, write_package_list
from mlrack.tasks.kubeadm.downloads import ARCHITECTURES
from mlrack.tasks.kubeadm.layout import PUSHED_BUNDLE

# These drivers are always bundled: they are small, and an offline site needs them as soon as it
# adds shared storage.
_STORAGE_DRIVERS = ("csi-nfs", "csi-efs")


@click.command("bundle", cls=SiteCommand)
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option("--images", is_flag=True, help="Also pull every image into DIR.")
@click.option("--push", is_flag=True, help="Push DIR's images to the site's registry.")
@click.option(
    "--cluster/--no-cluster",
    default=None,
    help="Whether to add what cluster.py needs, such as the hosts' programs. --images adds it, "
    "unless the cluster is known to come from another tool.",
)
@click.option(
    "--arch",
    multiple=True,
    type=click.Choice(ARCHITECTURES),
    help="An architecture of the nodes. May be given twice. The default is amd64, or what the "
    "cluster's nodes have if it can be reached.",
)
@click.option(
    "--from",
    "source",
    metavar="REGISTRY",
    help="Pull through this mirror, in which each image has its whole name as its path.",
)
def command(
    inventory: str,
    folder: Path,
    data: tuple[str, ...],
    images: bool,
    push: bool,
    cluster: bool | None,
    arch: tuple[str, ...],
    source: str | None,
) -> None:
    """Write into DIR the manifests, and if asked the images and programs, that the site needs.

    With --push alone, nothing is written and no internet is needed.
    """
    if source is not None and not (images and re.fullmatch(MIRROR_PATTERN, source)):
        raise click.UsageError("--from goes with --images, and takes HOST[:PORT][/PATH].")
    with open_run(inventory, data, connect_hosts=False, need_cluster=False) as run:
        site, settings, store = run.site, run.settings, ImageStore(folder)
        site.progress = lambda text: click.echo(text, err=True)
        if images or not push:
            with_cluster = images and may_use_cluster_py(site) if cluster is None else cluster
            known = {*(arch or access.node_architectures(site)), *store.architectures}
            architectures = sorted(known or ["amd64"])
            _write_manifests(run, folder, with_cluster, with_images=images)
            if with_cluster:
                for path in bundle_programs(site, folder, architectures):
                    click.echo(path)
            if with_cluster or images:
                click.echo(write_package_list(settings, folder))
            if images:
                _pull_images(run, store, with_cluster, architectures, source)
            site.progress(f"To deploy from it, set `mirror` or MLRACK_MIRROR to {folder}.")
        if push:
            _push_images(run, store)


def _write_manifests(run: Run, folder: Path, with_cluster: bool, with_images: bool) -> None:
    """Write the manifests, and the programs that mlrack itself runs at the site."""
    site, rendered, problems = run.site, {}, []
    # The settings may name the very mirror that is about to be written.
    mirror = site.mirror_folder
    if mirror and (mirror.resolve() == folder.resolve() or not mirror.is_dir()):
        mirror = None
    of_cluster = catalog.all_components("cluster.py") if with_cluster else []
    for needed in _sources_to_bundle(run, of_cluster):
        wanted = needed.archive or needed  # A site's own chart is rendered for its cluster.
        try:
            rendered[wanted.key] = (wanted, sources.load_cached_or_fetch(wanted, mirror, site.warn))
        except MlrackError as error:
            problems.append(Problem(wanted.name, error.cause, error.remedy))
    if problems:
        raise ProblemsError(problems)
    programs = ["crane"] if with_images or access.checked_setting(site) else []
    for name in write_mirror(folder, rendered.values(), programs):
        click.echo(folder / name)


def _pull_images(
    run: Run, store: ImageStore, with_cluster: bool, architectures: list[str], source: str | None
) -> None:
    site, settings = run.site, run.settings
    # A bundle has each image under its own name, and a push adds the registry's.
    site.settings = settings.model_copy(update={"image_registry": None})
    images = site_images(run, with_cluster)
    site.settings = settings
    access.require_mirrored(settings, images)
    crane, logins = ensure_program("crane"), access.administrator_logins(settings)
    origin = access.registry_at(crane, source, logins) if source else Registry(crane, logins=logins)
    pull_images(site, origin, store, images, architectures)
    site.progress(f"{store.folder} has {len(store.images)} images for {', '.join(architectures)}.")


def _push_images(run: Run, store: ImageStore) -> None:
    if not store.images:
        remedy = "Name the folder that `mlrack bundle DIR --images` has written."
        raise MlrackError(f"{store.folder.parent} holds no images.", remedy)
    access.require_node_architectures(run.site, store)
    with access.open_for_push(run, store.folder.parent) as registry:
        count = push_images(run.site, store, registry)
    if run.settings.registry_host:  # Or the next cluster.py would have a push to report.
        edit_files(access.registry_host(run), {PUSHED_BUNDLE: store.digest})
    click.echo(f"Pushed {count} of {len(store.images)} images. All are in {registry.title}.")


def _sources_to_bundle(
    run: Run, extra_components: list[Component]
) -> Iterator[sources.ManifestSourceRequest]:
    site = run.site
    released = {version for release in pins.RELEASES.values() for version in release.values()}
    for component in [*run.components(), *extra_components]:
        if not component.enabled(site.settings):
            continue
        own, values = component.manifest_source_and_chart_values(site.settings)
        pinned = component.pinned_sources(site.settings)
        if own or pinned:
            yield from sources.resolve_source_requests(
                pinned, component.version(site.settings), own, values
            )
        if not own and pinned:
            # A pin that no release names is one that an upgrade must pass through.
            for version in pins.pinned_versions(pinned[0]):
                if version not in released:
                    yield from sources.resolve_source_requests(pinned, version, None, values)
    for name in _STORAGE_DRIVERS:
        yield from sources.resolve_source_requests([name], None)
