"""A converged run on many hosts, each of them a node, against pyinfra's own trivial run."""

import re
from collections import Counter
from collections.abc import Iterator

from benchmarks.results import Row, growth, ratio, timing
from benchmarks.rig import Sample, rig

_FEW, _COMPARED, _MANY = 100, 200, 1000


def measure(runs: int) -> Iterator[Row]:
    samples: dict[int, list[Sample]] = {}
    for hosts in (_FEW, _COMPARED, _MANY):
        samples[hosts], trivial, survey = [], [], []
        with rig(gpu_nodes=hosts - 1) as bench:
            first = bench.deploy(changes=True).seconds
            logged = bench.deploy("--debug", changes=False).stderr
            for _ in range(runs):
                trivial.append(bench.trivial().seconds)
                survey.append(bench.survey().seconds)
                samples[hosts].append(bench.deploy(changes=False))
        seconds = [sample.seconds for sample in samples[hosts]]
        yield timing(f"First deploy, {hosts} hosts", [first])
        yield timing(f"pyinfra's trivial run, {hosts} hosts", trivial)
        yield timing(f"The survey alone, {hosts} hosts", survey)
        yield timing(f"mlrack, converged, {hosts} hosts", seconds)
        if hosts == _COMPARED:
            yield ratio("the trivial run", seconds, trivial, 2)
    yield from growth(samples[_FEW], samples[_MANY], _MANY / _FEW)
    commands = Counter(re.findall(r"Running command on (@sandbox/\S+):", logged))
    most = max(commands.values(), default=0)
    yield Row(
        "&emsp;commands on a host", str(most), "at most 3", len(commands) == _MANY and most <= 3
    )
