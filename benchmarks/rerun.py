"""A run on a cluster that is converged, or nearly, against kubectl, Helmfile and Ansible."""

import json
import shutil
import subprocess
import sys
import venv
from collections.abc import Iterator
from pathlib import Path

from benchmarks import helmfile
from benchmarks.results import Row, amount, ratio, timing
from benchmarks.rig import Rig, Sample, rig
from mlrack.kube.objects import Obj
from mlrack.paths import cache_dir

# It holds kubernetes.core 6.2.0, and is the newest that runs on Python 3.11.
_ANSIBLE = ("ansible==12.3.0", "kubernetes==34.1.0")
_EVERYTHING = ("--data", "monitoring_enabled=true", "--data", "kubeflow_enabled=true")


def measure(runs: int) -> Iterator[Row]:
    playbook_program = _install_ansible()
    with rig() as bench:
        bench.deploy(changes=True)
        components = _repeatable(bench)
        files = [bench.write(*each) for each in components.items()]
        playbook = _playbook(bench, files, playbook_program)
        sync = helmfile.syncer(bench, components)
        warm, drifted, cold, kubectl, ansible, trivial = [], [], [], [], [], []
        _kubectl(bench, files)  # The first time, it records itself in every object.
        # In turns, so that a slow minute of the machine falls on all alike.
        for _ in range(runs):
            kubectl.append(_kubectl(bench, files))
            ansible.append(bench.run(playbook_program, "-i", "localhost,", playbook).seconds)
            trivial.append(bench.trivial().seconds)
            warm.append(_converged(bench))
            drifted.append(_with_drift(bench))
            cold.append(_with_empty_cache(bench))
        sync()  # Last, since its marks on the objects are drift to mlrack.
        synced = [sync() for _ in range(runs)]

    yield timing("`kubectl apply --server-side`, nothing to change", kubectl)
    yield timing("`helmfile sync`, nothing to change", synced)
    yield timing("Ansible `kubernetes.core.k8s`, nothing to change", ansible)
    yield timing("pyinfra's trivial run, 3 hosts", trivial)
    seconds = [sample.seconds for sample in warm]
    yield timing("mlrack, converged", seconds)
    yield ratio("kubectl", seconds, kubectl)
    yield ratio("Helmfile", seconds, synced)
    yield ratio("Ansible", seconds, ansible)
    yield amount("API requests", (sample.requests for sample in warm))
    yield amount("writes", [max(sample.writes for sample in warm)])
    yield amount("peak memory, MB", (sample.megabytes for sample in warm))
    for work, samples in (("one drifted object", drifted), ("empty cache", cold)):
        seconds = [sample.seconds for sample in samples]
        yield timing(f"mlrack, {work}", seconds)
        yield ratio("kubectl", seconds, kubectl)
    yield from _with_everything(runs)


def _with_everything(runs: int) -> Iterator[Row]:
    with rig() as bench:
        bench.deploy(*_EVERYTHING, changes=True)
        files = [bench.write(*each) for each in _repeatable(bench, *_EVERYTHING).items()]
        ours, kubectl = [], []
        _kubectl(bench, files)
        for _ in range(runs):
            kubectl.append(_kubectl(bench, files))
            ours.append(_converged(bench, *_EVERYTHING).seconds)
    yield timing("kubectl, with monitoring and Kubeflow", kubectl)
    yield timing("mlrack, the same", ours)
    yield ratio("kubectl", ours, kubectl)


def _repeatable(bench: Rig, *args: str) -> dict[str, list[Obj]]:
    """`render` masks Secrets, and the Job's template cannot be applied a second time."""
    found = bench.final_objects(*args)
    return {name: [o for o in found[name] if o["kind"] not in ("Secret", "Job")] for name in found}


def _converged(bench: Rig, *args: str) -> Sample:
    bench.deploy(*args)  # It takes in what the baselines have written.
    return bench.deploy(*args, changes=False)


def _kubectl(bench: Rig, files: list[Path]) -> float:
    apply = ("apply", "--server-side", "--force-conflicts", "--field-manager=baseline", "-f")
    return sum(bench.kubectl(*apply, file).seconds for file in files)


def _with_drift(bench: Rig) -> Sample:
    patch = json.dumps({"spec": {"stopPolicy": "Hold"}})
    bench.kubectl("patch", "localqueue", "gpu-queue", "-n", "ml-jobs", "--type=merge", "-p", patch)
    return bench.deploy(changes=True)


def _with_empty_cache(bench: Rig) -> Sample:
    for folder in (bench.home / "cache").iterdir():
        if not folder.is_symlink():
            shutil.rmtree(folder)
    return bench.deploy(changes=False)


def _install_ansible() -> Path:
    folder = cache_dir() / "bench" / "-".join(_ANSIBLE).replace("==", "-")
    if not (folder / "installed").exists():
        print("Installing Ansible (once).", file=sys.stderr)
        venv.create(folder, with_pip=True, clear=True)
        subprocess.run([folder / "bin/pip", "install", "-q", "--no-compile", *_ANSIBLE], check=True)
        (folder / "installed").touch()
    return folder / "bin/ansible-playbook"


def _playbook(bench: Rig, files: list[Path], playbook_program: Path) -> Path:
    options = {
        "kubeconfig": str(bench.sandbox.kubeconfig),
        "apply": True,
        "server_side_apply": {"field_manager": "baseline", "force_conflicts": True},
    }
    play = {
        "hosts": "localhost",
        "connection": "local",
        "gather_facts": False,
        "vars": {"ansible_python_interpreter": str(playbook_program.with_name("python"))},
        "tasks": [{"kubernetes.core.k8s": {**options, "src": str(file)}} for file in files],
    }
    path = bench.home / "playbook.json"
    path.write_text(json.dumps([play]))
    return path
