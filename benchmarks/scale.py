"""A first deploy and a converged run on many hosts, each of them a node."""

from collections.abc import Iterator
from statistics import median

from benchmarks.results import Row, amount, ratio, timing
from benchmarks.rig import rig

_FEW, _MANY = 3, 1000


def measure(runs: int) -> Iterator[Row]:
    """Yield the times of first deploys on 3 and 1,000 hosts, and of converged runs on 1,000.

    A first deploy needs a new sandbox, so each is timed only once.
    """
    with rig(gpu_nodes=_FEW - 1) as bench:
        first_of_few = bench.deploy(changes=True).seconds
    yield timing(f"First deploy, {_FEW} hosts", [first_of_few])
    with rig(gpu_nodes=_MANY - 1) as bench:
        trivial = bench.trivial().seconds
        first = bench.deploy(changes=True).seconds
        converged = [bench.deploy(changes=False) for _ in range(runs)]
    seconds = [sample.seconds for sample in converged]
    yield timing(f"pyinfra's trivial run, {_MANY:,} hosts", [trivial])
    yield timing(f"mlrack, converged, {_MANY:,} hosts", seconds)
    yield amount("peak memory, MB", (sample.megabytes for sample in converged))
    yield timing(f"First deploy, {_MANY:,} hosts", [first])
    baseline = 4 * median(seconds) + first_of_few
    yield ratio(f"four converged runs and the first deploy of {_FEW}", [first], [baseline])
