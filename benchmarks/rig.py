"""A sandbox to measure on."""

import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.process import ROOT, Measurement, measure_process
from mlrack.errors import MlrackError
from mlrack.kube.names import COMPONENT
from mlrack.kube.objects import Obj, labels
from mlrack.paths import cache_dir
from mlrack.sandbox import Sandbox
from mlrack.sources.manifests import parse_objects
from mlrack.sources.tools import ensure_program
from mlrack.yamlfile import dump_documents

_BIN = Path(sys.executable).parent
_WRITE = re.compile(r'"verb":"(create|update|patch|delete)')
_NO_WRITE = re.compile(r"dryRun=|accessreviews")
_TRIVIAL = "from pyinfra.operations import server\nserver.shell(commands=['true'])\n"


@dataclass(frozen=True)
class Sample(Measurement):
    #: Those that mlrack made, by the API server's audit log.
    requests: int
    #: Those of them that stored something.
    writes: int


class Rig:
    def __init__(self, sandbox: Sandbox, mirror: Path) -> None:
        self.sandbox = sandbox
        self.home = sandbox.home
        self._environment = {
            **os.environ,
            "KUBECONFIG": str(sandbox.kubeconfig),
            "KUBECACHEDIR": str(self.home / "kubectl"),
            "ANSIBLE_HOME": str(self.home / "ansible"),
            "MLRACK_HOME": str(self.home),
            "MLRACK_MIRROR": str(mirror),
            "PYINFRA_PROGRESS": "off",
            "NO_COLOR": "1",
        }

    def run(self, *command: str | Path) -> Sample:
        with self.sandbox.audit_log.open() as audit:
            audit.seek(0, os.SEEK_END)
            measured = measure_process(command, self._environment)
            ours = [line for line in audit if '"userAgent":"mlrack/' in line]
        writes = sum(bool(_WRITE.search(line)) and not _NO_WRITE.search(line) for line in ours)
        return Sample(**vars(measured), requests=len(ours), writes=writes)

    def mlrack(self, command: str, *args: str) -> Sample:
        return self.run(_BIN / "mlrack", command, "inventory/sandbox.py", *args)

    def trivial(self) -> Sample:
        """The limit of any deploy: pyinfra starts, and runs one command on each host."""
        (file := self.home / "limit.py").write_text(_TRIVIAL)
        return self.run(_BIN / "pyinfra", "-y", "--json", "inventory/sandbox.py", file)

    def kubectl(self, *args: str | Path) -> Sample:
        return self.run(ensure_program("kubectl"), *args)

    def deploy(self, *args: str, changes: bool | None = None) -> Sample:
        """With `changes`, it is an error if the run did not do as that says."""
        sample = self.run(
            _BIN / "pyinfra", "-y", "--json", *args, "inventory/sandbox.py", "deploy.py"
        )
        operations = json.loads(sample.stdout)["results"]["operations"]
        changed = [operation["name"] for operation in operations if operation["success"]]
        if changes not in (None, bool(changed)):
            raise MlrackError(f"The run is not what was to be measured: it changed {changed}.")
        return sample

    def final_objects(self, *args: str) -> dict[str, list[Obj]]:
        """By component, in the order of the deploy."""
        text = self.mlrack("render", *args).stdout
        grouped: dict[str, list[Obj]] = {}
        for obj in parse_objects(text.encode(), "mlrack render"):
            grouped.setdefault(labels(obj)[COMPONENT], []).append(obj)
        return grouped

    def write(self, name: str, objects: Sequence[Obj]) -> Path:
        path = self.home / f"{name}.yaml"
        path.write_text(dump_documents(list(objects)))
        return path


@contextmanager
def rig(gpu_nodes: int = 2, pod_start: float = 0) -> Iterator[Rig]:
    """A new sandbox, with an empty cache."""
    mirror = Path(os.environ.get("MLRACK_MIRROR") or ROOT.parent / "shared" / "upstream")
    if not mirror.is_dir():
        raise MlrackError(
            "The benchmark needs a mirror of upstream's manifests.",
            "Write one with `mlrack bundle inventory DIR`, and set MLRACK_MIRROR=DIR.",
        )
    with tempfile.TemporaryDirectory(prefix="mlrack-bench-") as folder:
        sandbox = Sandbox(Path(folder) / "sandbox")
        try:
            sandbox.up(gpu_nodes, pod_start, mixed_runtimes=True, end_with_caller=True)
            (sandbox.home / "cache").mkdir()
            (sandbox.home / "cache" / "tools").symlink_to(cache_dir() / "tools")
            yield Rig(sandbox, mirror.absolute())
        finally:
            sandbox.down()
