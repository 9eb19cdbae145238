"""The check that a push fits on the registry's disk. Its script runs on this machine."""

import json
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from mlrack.errors import MlrackError
from mlrack.facts.shell import ScriptOutput
from mlrack.registry import room
from mlrack.registry.store import ImageStore
from mlrack.settings import load_settings

LAYER = "a" * 64
HOST = SimpleNamespace(name="h1")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The registry's folder, which does not exist yet, and shares its disk with the kubelet's."""

    def run_script(_, script, *arguments):
        script = script.replace("/var/lib/kubelet", str(tmp_path / "kubelet"))
        done = subprocess.run(["sh", "-c", script, "", *arguments], capture_output=True, text=True)
        return ScriptOutput(not done.returncode, done.stdout.splitlines(), [done.stderr])

    monkeypatch.setattr(room, "run_script", run_script)
    monkeypatch.setattr(room, "FOLDER", str(tmp_path / "registry"))
    return tmp_path / "registry"


def bundle_with_a_layer(folder, size):
    """Return a bundle whose two images share one layer of that size."""
    store, layer = ImageStore(folder), {"digest": f"sha256:{LAYER}", "size": size}
    for name in "bc":
        config = {"digest": f"sha256:{name * 64}", "size": 2}
        manifest = {"schemaVersion": 2, "config": config, "layers": [layer]}
        store.add_image(
            f"ghcr.io/a/{name}:1", store.add_manifest(json.dumps(manifest).encode()), []
        )
    return store


def with_limits(limits):
    return load_settings({"kubeadm_config": {"KubeletConfiguration": {"evictionHard": limits}}})


def test_only_the_layers_that_the_registry_lacks_need_room_and_each_only_once(tmp_path, folder):
    store = bundle_with_a_layer(tmp_path, 3 * 10**18)
    settings = with_limits({"nodefs.available": "0%"})

    with pytest.raises(MlrackError, match=r"need 3\.0 EB in .* on h1, which has .* free\.\n"):
        room.require_room_for_push(HOST, settings, store)

    (held := folder / "images/docker/registry/v2/blobs/sha256/aa" / LAYER).mkdir(parents=True)
    (held / "data").touch()
    room.require_room_for_push(HOST, settings, store)


def test_a_push_that_fits_but_would_get_pods_evicted_is_refused(tmp_path):
    settings = with_limits({"nodefs.available": str(shutil.disk_usage(tmp_path).total)})

    with pytest.raises(MlrackError, match="the node evicts its pods"):
        room.require_room_for_push(HOST, settings, bundle_with_a_layer(tmp_path, 1))


@pytest.mark.parametrize(
    ("limits", "threshold"),
    [
        (None, 1500),
        ({"nodefs.available": "2Ki", "imagefs.available": "7.5%"}, 2048),
        ({"nodefs.available": "100%", "memory.available": "1Gi"}, 0),
    ],
)
def test_the_threshold_is_the_kubelets(limits, threshold):
    assert room._eviction_threshold(with_limits(limits), 10_000) == threshold
