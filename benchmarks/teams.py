"""The first deploy of a roster: 50 and 500 teams of ten members."""

import json
from collections.abc import Iterator
from statistics import median

from benchmarks.results import Row, growth, timing
from benchmarks.rig import Sample, rig

_FEW, _MANY, _MEMBERS = 50, 500, 10


def measure(runs: int) -> Iterator[Row]:
    samples = {teams: [_first_deploy(teams) for _ in range(runs)] for teams in (_FEW, _MANY)}
    for teams, found in samples.items():
        work = f"First deploy of {teams} teams and {teams * _MEMBERS} members"
        yield timing(work, [sample.seconds for sample in found])
    each = median(sample.requests / sample.writes for sample in samples[_MANY])
    yield Row("&emsp;requests for each write", f"{each:.2f}")
    yield from growth(samples[_FEW], samples[_MANY])


def _first_deploy(teams: int) -> Sample:
    with rig() as bench:
        bench.deploy(changes=True)
        rows = (f"team-{n // _MEMBERS},member-{n}@example.com" for n in range(teams * _MEMBERS))
        (roster := bench.home / "roster.csv").write_text("\n".join(["team,email", *rows]))
        terms = json.dumps({"borrow_gpus": 1})
        data = ("--data", f"roster={roster}", "--data", f"roster_defaults={terms}")
        return bench.deploy(*data, changes=True)
