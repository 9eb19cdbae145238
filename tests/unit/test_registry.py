"""Images on their way into a bundle and into a registry, with real crane and real registries."""

import json
import re
import subprocess
import tomllib
from types import SimpleNamespace

import pytest

from mlrack.errors import MlrackError, ProblemsError
from mlrack.registry import access
from mlrack.registry.crane import Registry
from mlrack.registry.pulling import pull_images
from mlrack.registry.pushing import push_images
from mlrack.registry.store import ImageStore
from mlrack.settings import load_settings
from mlrack.site import Site
from mlrack.sources.mirror import bundled_program, write_mirror
from mlrack.sources.tools import ensure_program
from mlrack.tasks.kubeadm.bundling import fetch_program
from mlrack.tasks.kubeadm.downloads import ProgramDownload
from mlrack.tasks.kubeadm.files import render_host_file
from mlrack.tasks.kubeadm.registry import host_problems, mirrors_by_registry
from tests.support.clusters import eventually
from tests.support.registries import (
    DOCKER,
    LOGIN,
    PASSWORD,
    RegistryProcess,
    digest_of,
    running_registry,
)
from tests.support.upstreams import serving

SHARED = b"a layer that every image has"
PLATFORMS = ("linux/amd64", "linux/arm64", "windows/amd64")
SINGLE, MULTI, LIST = "ghcr.io/a/single:1", "quay.io/b/multi:1", "docker.io/library/list:1"


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("origin")) as registry:
        registry.digests = {
            SINGLE: registry.add(SINGLE, SHARED, b"single", types=DOCKER),
            MULTI: registry.add(MULTI, SHARED, platforms=PLATFORMS),
            LIST: registry.add(LIST, SHARED, platforms=PLATFORMS[:1], types=DOCKER),
        }
        yield registry


@pytest.fixture
def target(tmp_path):
    with running_registry(tmp_path / "target") as registry:
        yield registry


@pytest.fixture(autouse=True)
def no_login_of_the_user(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))


def at(address, login_file=None):
    logins = access.administrator_logins(load_settings({"image_pull_secret_file": login_file}))
    return access.registry_at(ensure_program("crane"), address, logins)


def pull(source, bundle, *images, architectures=("amd64",)):
    bundle.mkdir(exist_ok=True)
    registry = source if isinstance(source, Registry) else at(source.reader.address)
    pull_images(Site(load_settings({})), registry, ImageStore(bundle), images, architectures)


def push(bundle, target):
    registry = at(f"{target.writer.address}/ml", target.login_file)
    return push_images(Site(load_settings({})), ImageStore(bundle), registry)


def blob(bundle, content):
    return bundle / "images/blobs/sha256" / digest_of(content)[7:]


def test_digests_are_kept_and_only_the_wanted_architectures_travel(origin, target, tmp_path):
    pull(origin, tmp_path, SINGLE, MULTI, LIST)

    assert [blob(tmp_path, text.encode()).exists() for text in PLATFORMS] == [True, False, False]
    files = [path.read_bytes() for path in tmp_path.glob("images/blobs/sha256/*")]
    assert files.count(SHARED) == 1
    assert push(tmp_path, target) == 3
    for image in (SINGLE, LIST):
        assert digest_of(target.manifest(f"ml/{image}")) == origin.digests[image]
    upstream = json.loads(origin.manifest(MULTI))["manifests"]
    assert json.loads(target.manifest(f"ml/{MULTI}"))["manifests"] == upstream[:1]
    assert push(tmp_path, target) == 0

    pull(origin, tmp_path, MULTI, architectures=("amd64", "arm64"))

    assert push(tmp_path, target) == 1
    assert json.loads(target.manifest(f"ml/{MULTI}"))["manifests"] == upstream[:2]
    assert ImageStore(tmp_path).architectures == ["amd64", "arm64"]


def test_a_name_with_a_digest_keeps_its_whole_index_beside_the_tag(origin, target, tmp_path):
    pinned = f"{MULTI}@{origin.digests[MULTI]}"
    pull(origin, tmp_path, MULTI, pinned)
    push(tmp_path, target)

    assert target.manifest(f"ml/{pinned}") == origin.manifest(MULTI)
    assert len(json.loads(target.manifest(f"ml/{MULTI}"))["manifests"]) == 1
    assert push(tmp_path, target) == 0


@pytest.mark.parametrize("part", ["layer", "manifest"])
def test_a_damaged_file_is_never_pushed_and_is_pulled_again(origin, target, tmp_path, part):
    pull(origin, tmp_path, SINGLE, LIST)
    damaged = blob(tmp_path, b"single" if part == "layer" else origin.manifest(SINGLE))
    damaged.write_bytes(damaged.read_bytes().swapcase())

    with pytest.raises(MlrackError, match=f"{SINGLE}: {damaged} is missing, or does not match"):
        push(tmp_path, target)

    assert (target.manifest(f"ml/{SINGLE}"), bool(target.manifest(f"ml/{LIST}"))) == (None, True)
    pull(origin, tmp_path, SINGLE, LIST)
    assert push(tmp_path, target) == 1


def test_every_image_that_fails_is_named_and_the_others_are_kept(origin, tmp_path):
    with pytest.raises(MlrackError) as raised:
        pull(origin, tmp_path, "ghcr.io/a/absent:1", LIST, MULTI, architectures=["arm64"])

    assert "Could not pull 2 of 3 images" in str(raised.value)
    assert f"ghcr.io/a/absent:1: {origin.reader.address} has no such image" in str(raised.value)
    assert f"{LIST}: It is not built for arm64" in str(raised.value)
    assert list(ImageStore(tmp_path).images) == [MULTI]


def test_a_registry_cannot_name_a_file_outside_the_bundle(tmp_path):
    (tmp_path / "precious").write_text("data")
    layer = {"digest": "sha256:../../../../precious", "size": 1}
    manifest = json.dumps({"schemaVersion": 2, "config": layer, "layers": []}).encode()
    routes = {"/v2/": b"", "/v2/ghcr.io/a/single/manifests/1": manifest}

    with serving(routes) as server, pytest.raises(MlrackError, match="no SHA-256"):
        pull(at(server.address), tmp_path / "bundle", SINGLE)

    assert (tmp_path / "precious").read_text() == "data"


def test_a_login_comes_from_the_setting_or_from_the_user_and_is_never_shown(
    origin, target, tmp_path, monkeypatch
):
    private = origin.writer.address
    with pytest.raises(MlrackError, match=r"(?s)UNAUTHORIZED.*docker login"):
        pull(at(private), tmp_path, SINGLE)
    pull(at(private, origin.login_file), tmp_path, SINGLE)
    wrong = tmp_path / "wrong.json"
    login = {"username": "admin", "password": "not-the-password"}
    wrong.write_text(json.dumps({"auths": {target.writer.address: login}}))
    site, registry = Site(load_settings({})), at(target.writer.address, wrong)

    with pytest.raises(MlrackError, match="Log in to it") as raised:
        push_images(site, ImageStore(tmp_path), registry)

    assert "not-the-password" not in str(raised.value)
    monkeypatch.setenv("DOCKER_CONFIG", str(target.login_file.parent))
    assert push_images(site, ImageStore(tmp_path), registry) == 1
    for path in (path for path in tmp_path.glob("images/**/*") if path.is_file()):
        assert not re.search(f"{PASSWORD}|{LOGIN}".encode(), path.read_bytes())


def test_a_login_that_a_registry_echoes_is_masked(tmp_path):
    body = json.dumps({"errors": [{"code": "UNKNOWN", "message": f"bad {PASSWORD} {LOGIN}"}]})
    with serving({"/v2/": (400, {}, body.encode())}) as server:
        (file := tmp_path / "login.json").write_text(
            json.dumps({"auths": {server.address: {"auth": LOGIN}}})
        )
        with pytest.raises(MlrackError, match="UNKNOWN: bad") as raised:
            pull(at(server.address, file), tmp_path, SINGLE)

    assert not re.search(f"{PASSWORD}|{LOGIN}", str(raised.value))


def test_nobody_can_replace_an_image_through_the_port_that_the_nodes_use(origin):
    done = origin.crane("tag", f"{origin.reader.address}/{SINGLE}", "2")

    assert done.returncode == 1
    assert b"405" in done.stderr


def test_a_cache_asks_for_each_layer_once_and_outlasts_its_upstream(target, tmp_path):
    target.add("library/python:3", b"python")
    upstream = f"http://{target.reader.address}"
    cache = RegistryProcess(tmp_path / "cache", tmp_path / "cached", upstream=upstream)
    layer = f"{cache.address}/library/python@{digest_of(b'python')}"
    try:
        first = target.crane("manifest", f"{cache.address}/library/python:3").stdout
        assert target.crane("blob", layer).stdout == b"python"
        # The cache stores a layer in the background.
        eventually(lambda: list(tmp_path.glob("cached/**/_layers/sha256/*/link")))
        target.reader.stop()

        assert target.crane("blob", layer).stdout == b"python"
        assert first == target.crane("manifest", f"{cache.address}/library/python:3").stdout != b""
        assert target.crane("tag", f"{cache.address}/library/python:3", "4").returncode == 1
    finally:
        cache.stop()


def test_both_runtimes_ask_the_registry_and_then_the_cache():
    data = {"registry_host": "h1", "registry_caches": "docker.io"}
    settings = load_settings(data | {"extra_images": ["Lab.example.com:8443/a/b:1"]})
    mirrors = mirrors_by_registry(settings, "192.0.2.11")

    crio = tomllib.loads(render_host_file("registries.conf", mirrors_by_registry=mirrors))
    located = {each["location"]: each["mirror"] for each in crio["registry"]}
    assert located["docker.io"] == [
        {"location": "192.0.2.11:5100/docker.io", "insecure": True},
        {"location": "192.0.2.11:5101", "insecure": True},
    ]
    [own] = located["Lab.example.com:8443"]
    assert own["location"] == "192.0.2.11:5100/lab.example.com-8443"
    hosts = tomllib.loads(render_host_file("containerd-mirror.toml", mirrors=mirrors["docker.io"]))
    assert list(hosts["host"]) == [
        "http://192.0.2.11:5100/v2/docker.io",
        "http://192.0.2.11:5101/v2",
    ]


def test_a_mirror_has_tls_unless_it_says_otherwise_and_a_site_without_one_gets_none():
    [url] = mirrors_by_registry(load_settings({"registry_mirror": "r.example.com/ml"}), "")[
        "gcr.io"
    ]

    assert url.geturl() == "https://r.example.com/ml/gcr.io"
    assert mirrors_by_registry(load_settings({}), "") == {}


@pytest.mark.parametrize(("bundled", "is_refused"), [("amd64", True), ("amd64 arm64", False)])
def test_cluster_py_pushes_no_bundle_that_would_take_a_nodes_images_away(
    tmp_path, monkeypatch, bundled, is_refused
):
    monkeypatch.setattr("mlrack.tasks.kubeadm.registry.require_room_for_push", lambda *_: None)
    store = ImageStore(tmp_path)
    store.add_image(MULTI, store.add_manifest(b'{"schemaVersion": 2}'), bundled.split())
    host, settings = SimpleNamespace(name="h1"), load_settings({"registry_host": "h1"})
    facts = SimpleNamespace(file_text=lambda _: None, service=lambda _: {}, output=lambda _: "")
    addresses = {"node_ip": "192.0.2.11", "candidate_addresses": ["192.0.2.11"]}
    node = SimpleNamespace(host=host, settings=settings, facts=facts, **addresses)
    nodes = [{"metadata": {"labels": {"kubernetes.io/arch": each}}} for each in ("amd64", "arm64")]
    run = SimpleNamespace(
        settings=settings,
        site=SimpleNamespace(mirror_folder=tmp_path, nodes=nodes),
        survey=SimpleNamespace(hosts=[host]),
        active_nodes=[node],
        node_of=lambda _: node,
    )

    causes = [problem.cause for problem in host_problems(run)]

    refusal = "The cluster has arm64 nodes, and the bundle has no images for them."
    assert causes == ([refusal] if is_refused else [])


def test_an_image_that_no_node_would_ask_the_mirror_for_is_refused():
    data, images = {"registry_host": "h1"}, [SINGLE, "mcr.example.com/a:1"]

    with pytest.raises(MlrackError, match=r'Add \["mcr.example.com"\] to `mirrored_registries`'):
        access.require_mirrored(load_settings(data), images)
    access.require_mirrored(
        load_settings(data | {"mirrored_registries": "mcr.example.com"}), images
    )


@pytest.mark.parametrize("registry", [None, "r.example.com/ml"])
@pytest.mark.parametrize(
    ("pattern", "left"),
    [
        ("list", [SINGLE, MULTI]),
        ("ghcr.io/a/single", [LIST, MULTI]),
        ("quay.io/*", [LIST, SINGLE]),
        ("ghcr.io/a/sing", [LIST, SINGLE, MULTI]),
        ("*", []),
    ],
)
def test_an_image_is_excluded_by_its_short_name_or_by_a_wildcard(registry, pattern, left):
    settings = load_settings({"excluded_images": [pattern], "image_registry": registry})
    prefix = f"{registry}/" if registry else ""

    kept = access.without_excluded(settings, [prefix + each for each in (SINGLE, MULTI, LIST)])

    assert kept == [prefix + each for each in left]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"registry_host": "h1", "registry_mirror": "r.example.com"}, "Keep only one"),
        ({"registry_host": "h1", "image_registry": "r.example.com"}, "Keep only one"),
        ({"registry_caches": ["docker.io"]}, "The caches have no host"),
        ({"extra_images": ["--insecure"]}, "is not an image"),
    ],
)
def test_settings_that_cannot_work_are_refused(data, cause):
    with pytest.raises(ProblemsError, match=cause):
        load_settings(data)


def test_the_bundled_crane_runs_even_from_a_disk_that_has_dropped_its_mode(tmp_path, monkeypatch):
    [name] = write_mirror(tmp_path, [], ["crane"])
    (tmp_path / name).chmod(0o644)
    monkeypatch.setenv("MLRACK_HOME", str(tmp_path / "home"))

    crane = bundled_program("crane", tmp_path)

    assert subprocess.run([crane, "version"], capture_output=True).returncode == 0
    assert not (tmp_path / "home/cache/tools").exists()


def test_a_bundle_that_is_its_own_mirror_replaces_only_a_damaged_program(tmp_path):
    (source := tmp_path / "kubeadm").write_bytes(b"sound")
    program = ProgramDownload("kubeadm", str(source), digest_of(b"sound")[7:])
    fetch_program(program, tmp_path, tmp_path).write_bytes(b"damaged")

    assert fetch_program(program, tmp_path, tmp_path).read_bytes() == b"sound"
    source.unlink()
    assert fetch_program(program, tmp_path, tmp_path).read_bytes() == b"sound"


def test_a_damaged_index_is_named(tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "images/index.json").write_text('{"manifests": [')

    with pytest.raises(MlrackError, match=r"index\.json is damaged"):
        ImageStore(tmp_path).has(SINGLE, ["amd64"])
