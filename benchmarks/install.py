"""A first install with slow pods, against applying and waiting one component after another."""

import time
from collections.abc import Iterator

from benchmarks.results import Row, ratio, timing
from benchmarks.rig import Rig, rig
from mlrack.errors import MlrackError
from mlrack.kube.normalise import is_custom_resource
from mlrack.kube.objects import Obj, Ref, of_kind

POD_START = 20
_PATIENCE = 600
_GPU_POD = {
    "apiVersion": "v1",
    "kind": "Pod",
    "metadata": {"name": "cuda-vectoradd", "namespace": "default"},
    "spec": {
        "restartPolicy": "Never",
        "containers": [
            {
                "name": "test",
                "image": "registry.example.com/vectoradd:1",
                "resources": {"limits": {"nvidia.com/gpu": 1}},
            }
        ],
    },
}


def measure(runs: int) -> Iterator[Row]:
    ours, by_hand, chain = [], [], []
    for _ in range(runs):
        with rig(pod_start=POD_START) as bench:
            components = bench.final_objects()  # Both sides start with their sources rendered.
            ours.append(bench.deploy(changes=True).seconds)
        with rig(pod_start=POD_START) as bench:
            alone = [_install(bench, *each) for each in components.items()]
        by_hand.append(sum(alone))
        chain.append(max(alone))
    yield timing(f"First install by hand, pods taking {POD_START} s", by_hand)
    yield timing("Its longest chain of waits", chain)
    yield timing("mlrack, the same", ours)
    yield ratio("the longest chain", ours, chain)
    yield ratio("by hand", ours, by_hand)


def _install(bench: Rig, name: str, objects: list[Obj]) -> float:
    """Only kubectl's own time counts, and that of the tries which it takes."""
    for secret in of_kind(objects, "Secret"):  # `render` masks their values.
        secret["data"] = dict.fromkeys(secret.get("data", ()), "c2VjcmV0")
    custom = [obj for obj in objects if is_custom_resource(Ref.of(obj))]
    seconds = _apply(bench, name, [obj for obj in objects if obj not in custom])
    if deployments := of_kind(objects, "Deployment"):
        seconds += _wait(bench, deployments, "condition=Available")
    if custom:
        seconds += _apply(bench, name, custom)
    if policy := of_kind(custom, "ClusterPolicy"):
        seconds += _wait(bench, policy, "jsonpath={.status.state}=ready")
        seconds += _apply(bench, "gpu-check", [_GPU_POD])
        seconds += _wait(bench, [_GPU_POD], "jsonpath={.status.phase}=Succeeded")
    return seconds


def _apply(bench: Rig, name: str, objects: list[Obj]) -> float:
    """Again and again, as a person does while a webhook does not answer yet."""
    file, start = bench.write(name, objects), time.perf_counter()
    while True:
        try:
            bench.kubectl("apply", "--server-side", "-f", file)
        except MlrackError:
            if time.perf_counter() - start > _PATIENCE:
                raise
            time.sleep(1)
        else:
            return time.perf_counter() - start


def _wait(bench: Rig, objects: list[Obj], what: str) -> float:
    file = bench.write("awaited", objects)
    return bench.kubectl("wait", "-f", file, f"--for={what}", f"--timeout={_PATIENCE}s").seconds
