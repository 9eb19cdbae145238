"""A deploy and a rebuild ask the site's real registry for images. The tests run in this order."""

import pytest

from mlrack.images import list_images
from mlrack.registry.store import ImageStore
from tests.support.clusters import mlrack_writes
from tests.support.deploying import converge, deploy, kubectl, mlrack
from tests.support.registries import running_registry

ONLY = "local_path,trainer_v1"
PROVISIONER = ("apps/v1", "Deployment", "local-path-provisioner", "local-path-storage")
OPERATOR = ("apps/v1", "Deployment", "training-operator", "kubeflow")


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry")) as registry:
        yield registry


@pytest.fixture(scope="module")
def lab(module_deployed, registry):
    module_deployed.data |= {
        "registry_mirror": f"http://{registry.reader.address}/ml",
        "mirrored_registries": "registry.example.com",  # The stand-ins' images name it.
        "only": ONLY,
    }
    return module_deployed


def image_of(lab, deployment):
    [image] = list_images([lab.client().get(*deployment)])
    return image


def words(done):
    return " ".join(done.output.split())


def test_a_converged_deploy_asks_nothing(lab, registry):
    assert converge(lab).changed == []
    assert registry.reader.requests() == []


def test_preflight_names_a_missing_image_before_any_write(lab, registry):
    image = image_of(lab, PROVISIONER)
    registry.add(f"ml/{image}", b"layer", platforms=["linux/arm64"])
    kubectl(lab, "delete", "deployment", PROVISIONER[2], "--namespace", PROVISIONER[3])
    writes = mlrack_writes(lab)

    refused = deploy(lab)

    assert refused.returncode == 1
    assert f"The registry lacks these images: {image} ->" in words(refused)
    assert mlrack_writes(lab) == writes
    registry.add(f"ml/{image}", b"layer", platforms=["linux/arm64", "linux/amd64"])
    assert converge(lab).changed


def test_a_bundle_for_other_nodes_is_not_pushed(lab, tmp_path):
    store = ImageStore(tmp_path)
    store.add_image("ghcr.io/a/b:1", store.add_manifest(b'{"schemaVersion": 2}'), ["arm64"])

    done = mlrack(lab, "bundle", "inventory", tmp_path, "--push")

    assert done.returncode == 1
    assert "The cluster has amd64 nodes, and the bundle has no images for them" in done.stderr


def uids(lab):
    return [lab.client().get(*each)["metadata"]["uid"] for each in (PROVISIONER, OPERATOR)]


def test_a_rebuild_takes_down_only_what_can_be_pulled_again(lab):
    before = uids(lab)

    done = mlrack(lab, "rebuild", "inventory", "-y")

    assert done.returncode == 3, done.output
    lacking = image_of(lab, OPERATOR)
    assert f"trainer_v1 was not reinstalled, since the registry lacks {lacking}." in done.stdout
    assert [old == new for old, new in zip(before, uids(lab), strict=True)] == [False, True]


def test_a_rebuild_takes_nothing_down_while_the_registry_is_down(lab, registry):
    before = uids(lab)
    registry.reader.stop()

    done = mlrack(lab, "rebuild", "inventory", "-y")

    assert done.returncode == 3, done.output
    assert "connection refused" in done.stdout
    assert uids(lab) == before
