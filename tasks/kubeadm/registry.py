"""Run the site's registry and its caches on `registry_host`, and fill it from the bundle."""

from collections.abc import Iterator
from functools import partial
from urllib.parse import SplitResult, urlsplit

from mlrack.errors import MlrackError, Problem, short_list
from mlrack.images.names import repository_in_registry
from mlrack.kube.changes import Change
from mlrack.operations.cluster import PythonCallCommand
from mlrack.operations.scripts import edit_files
from mlrack.preflight.images import images_of, images_of_changed_objects, missing_image_problems
from mlrack.registry import access, hosted
from mlrack.registry.room import require_room_for_push
from mlrack.registry.store import ImageStore
from mlrack.settings import Settings
from mlrack.settings.registry import PUBLIC_REGISTRIES
from mlrack.sources.mirror import bundled_program

from .cluster_host import ClusterHost
from .cluster_run import ClusterRun
from .files import render_host_file, service_work
from .layout import CACHE_SERVICES, HEADER, PUSHED_BUNDLE, REGISTRY_FILES, REGISTRY_SERVICE
from .phases import Commands, PlannedWork, call_as_commands
from .system import install_packages

_PACKAGE = "docker-registry"
_CACHE_PORTS = {name: hosted.PORT + number for number, name in enumerate(PUBLIC_REGISTRIES, 1)}
_STOP = 'systemctl --quiet disable --now "$1" && shift && rm -f -- "$@" && systemctl daemon-reload'


def mirrors_by_registry(settings: Settings, host_address: str) -> dict[str, list[SplitResult]]:
    """Return the URLs that a runtime tries, in order, before it asks each registry itself."""
    mirror = f"http://{host_address}:{hosted.PORT}" if host_address else settings.registry_mirror
    if not mirror:
        return {}
    url = urlsplit(mirror if "://" in mirror else f"https://{mirror}")
    found = {}
    for name in access.mirrored_registries(settings):
        location = repository_in_registry(name, url.netloc + url.path)
        found[name] = [urlsplit(f"{url.scheme}://{location}")]
        if name in settings.registry_caches:
            found[name].append(urlsplit(f"http://{host_address}:{_CACHE_PORTS[name]}"))
    return found


def registry_address(run: ClusterRun) -> str:
    """Return the address of `registry_host`, even if that is down, or "" without that setting."""
    if not run.settings.registry_host:
        return ""
    node = run.node_of(access.registry_host(run))
    return node.node_ip if node and node.candidate_addresses else access.registry_node_address(run)


def plan_services(run: ClusterRun, node: ClusterHost) -> Iterator[PlannedWork]:
    """Yield the changes that give a host the registry's services, or take them from it."""
    wanted = _services_of(node)
    for service, paths in REGISTRY_FILES.items():
        if service not in wanted and (node.facts.file_text(paths[0]) or "").startswith(HEADER):
            stop = call_as_commands(node.run, f"stop {service}", _STOP, service, *paths)
            yield PlannedWork([Change("delete", paths[0], note=f"stop {service}")], stop)
    if wanted and not node.facts.survey.has_record("program", _PACKAGE):
        yield PlannedWork([Change("create", f"package {_PACKAGE}")], partial(_install, node))
    for service, (port, folder, upstream) in wanted.items():
        (unit, config), address = REGISTRY_FILES[service], f"{node.node_ip}:{port}"
        files = {
            unit: render_host_file("registry.service", config=config),
            config: f"{HEADER}\n{hosted.registry_config(address, folder, upstream=upstream)}",
        }
        check = partial(hosted.wait_for_service, node.host, service, address)
        yield from service_work(node, service, files, check=check)


def plan_push(run: ClusterRun) -> Iterator[PlannedWork]:
    """Yield the push of the bundle's images, unless the registry has had this very set."""
    name = run.settings.registry_host
    if not (node := _active_registry_node(run)):
        if run.kubeadm_init_host:  # kubeadm would wait for its images in vain.
            raise MlrackError(
                f"A new cluster needs the registry on {name}, which is not part of this run.",
                "Fix that host, leave out --limit, and run again.",
            )
    elif store := _store_to_push(run, node):
        change = Change("run", f"the push of {len(store.images)} images to {name}")
        yield PlannedWork([change], call_as_commands(_push, run, node, store))


def host_problems(run: ClusterRun) -> Iterator[Problem]:
    """Yield the reasons why `registry_host` cannot run the registry, or take the bundle."""
    node = _active_registry_node(run)
    try:
        registry_address(run)
        if node and (store := _store_to_push(run, node)):
            access.require_node_architectures(run.site, store)
            require_room_for_push(node.host, run.settings, store)
    except MlrackError as error:
        yield Problem("registry_host", error.cause, error.remedy)
    else:
        if node:
            ports = (port for s, (port, *_) in _services_of(node).items() if not _runs(node, s))
            if taken := [port for port in ports if f":{port} " in node.facts.output("ports")]:
                cause = f"Another program listens on port {short_list(taken)}."
                yield Problem(node.host.name, cause, "Stop it, or choose another `registry_host`.")


def image_problems(run: ClusterRun) -> Iterator[Problem]:
    """Yield a problem if the site's registry lacks an image of a join, an upgrade or a change."""
    if not access.checked_setting(run.site):
        return
    nodes = run.active_nodes
    due = [node for node in nodes if not node.facts.is_member or node.facts.version != run.version]

    def find_missing() -> list[str]:
        if due:
            images = _images_of_new_node(run)
        else:
            images = images_of_changed_objects(run.stack) if run.site.has_cluster else []
        needed = access.images_from_site_registry(run.settings, images)
        architectures = {node.facts.arch for node in due or nodes}
        return sorted({i for arch in architectures for i in _missing_images(run, needed, arch)})

    yield from missing_image_problems(run, find_missing)


def _images_of_new_node(run: ClusterRun) -> list[str]:
    # A converged run is spared these slow imports.
    from .bundling import kubeadm_for_this_machine
    from .images import kubernetes_images

    images = images_of(run.stack, run.stack.objects())
    if kubeadm_for_this_machine(run.settings, run.version):
        return [*images, *kubernetes_images(run.site, run.version)]
    run.site.warn("kubeadm does not run on this machine, so Kubernetes' images are not checked.")
    return images


def _missing_images(run: ClusterRun, images: list[str], arch: str) -> list[str]:
    """Return the images that the registry lacks, and will not get from the bundle in this run."""
    if node := _active_registry_node(run):
        is_running, bundle = _runs(node, REGISTRY_SERVICE), run.site.mirror_folder
        if bundle and (_store_to_push(run, node) or not is_running):
            store = ImageStore(bundle)
            images = [image for image in images if not store.has(image, [arch])]
        if not is_running:
            return images
    return access.missing_images(run, images, [arch], registry_address(run))


def _services_of(node: ClusterHost) -> dict[str, tuple[int, str, str]]:
    """Return the port, the data folder and any upstream URL of each registry that a host runs."""
    if node.host.name != node.settings.registry_host:
        return {}
    services = {REGISTRY_SERVICE: (hosted.PORT, hosted.IMAGES_FOLDER, "")}
    for name in node.settings.registry_caches:
        upstream = f"https://{'registry-1.docker.io' if name == 'docker.io' else name}"
        services[CACHE_SERVICES[name]] = (_CACHE_PORTS[name], f"{hosted.FOLDER}/{name}", upstream)
    return services


def _runs(node: ClusterHost, service: str) -> bool:
    return node.facts.service(service).get("ActiveState") == "active"


def _active_registry_node(run: ClusterRun) -> ClusterHost | None:
    return next((n for n in run.active_nodes if n.host.name == run.settings.registry_host), None)


def _store_to_push(run: ClusterRun, node: ClusterHost) -> ImageStore | None:
    if not (bundle := run.site.mirror_folder) or not (store := ImageStore(bundle)).images:
        return None
    return None if node.facts.file_text(PUSHED_BUNDLE) == store.digest else store


def _install(node: ClusterHost) -> Commands:
    # The package would start a registry of its own, on all addresses.
    mask = f"systemctl --quiet mask {_PACKAGE}"
    yield PythonCallCommand(partial(node.run, f"mask {_PACKAGE}", mask))
    yield from install_packages(node, [_PACKAGE])


def _push(run: ClusterRun, node: ClusterHost, store: ImageStore) -> None:
    from mlrack.registry.pushing import push_images  # Its progress bar is slow to import.

    with hosted.writing(bundled_program("crane", run.site.mirror_folder), node.host) as registry:
        push_images(run.site, store, registry)
    edit_files(node.host, {PUSHED_BUNDLE: store.digest})
    run.refresh_facts(node)
