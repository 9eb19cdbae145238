"""An uninstall and a rebuild."""

from collections.abc import Iterator

from benchmarks.results import Row, amount, timing
from benchmarks.rig import rig


def measure(runs: int) -> Iterator[Row]:
    removed, rebuilt = [], []
    with rig() as bench:
        for _ in range(runs):
            bench.deploy(changes=True)
            rebuilt.append(bench.mlrack("rebuild", "-y"))
            removed.append(bench.mlrack("uninstall", "-y"))
    yield timing("`mlrack uninstall`", [sample.seconds for sample in removed])
    yield amount("API requests", (sample.requests for sample in removed))
    yield timing("`mlrack rebuild`, with its verification", [each.seconds for each in rebuilt])
