"""An uninstall, against that of the first release, and a rebuild."""

import subprocess
from collections.abc import Iterator

from benchmarks.process import ROOT
from benchmarks.results import Row, amount, ratio, timing
from benchmarks.rig import Rig, rig
from mlrack.errors import MlrackError

_RELEASE = "a91547b"


def measure(runs: int) -> Iterator[Row]:
    ours, released, rebuilt = [], [], []
    with rig() as bench:
        first_release = _checked_out(bench)
        for _ in range(runs):
            bench.deploy(changes=True)
            released.append(bench.mlrack("uninstall", "-y", package=first_release))
            bench.deploy(changes=True)
            rebuilt.append(bench.mlrack("rebuild", "-y"))
            ours.append(bench.mlrack("uninstall", "-y"))
    seconds, before = ([sample.seconds for sample in samples] for samples in (ours, released))
    yield timing(f"`mlrack uninstall` of release 0.1.0, {released[0].requests} requests", before)
    yield timing("`mlrack uninstall`", seconds)
    yield ratio("release 0.1.0", seconds, before, 0.5)
    yield amount("API requests", (sample.requests for sample in ours), 1000)
    yield timing("`mlrack rebuild`, with its verification", [each.seconds for each in rebuilt])


def _checked_out(bench: Rig) -> str:
    archive = subprocess.run(["git", "archive", _RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise MlrackError("This needs the repository's history.", "Run `git fetch --unshallow`.")
    (folder := bench.home / _RELEASE).mkdir()
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return str(folder)
