"""cluster.py on the tests' bare hosts, against its own longest chain and pyinfra's trivial run."""

import io
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.results import Row, ratio, timing

_PYINFRA = Path(sys.executable).with_name("pyinfra")
_WORKERS = ["h2", "h3", "h4", "h5"]
_INSTALL = (
    "Packages, kernel settings and swap",
    "Download the programs",
    "Container runtime",
    "Kubelet",
)
_INIT, _JOIN = ("Make the cluster",), ("Join the workers",)
_NETWORK = ("Calico", "Wait for the nodes, the network and DNS")


class _TimedRun(NamedTuple):
    """The seconds of a whole process of cluster.py, and of each step in its report."""

    seconds: float
    #: How long the average core was busy. The hosts share the cores, so no run can be shorter.
    busy_seconds: float
    steps: dict[str, float]

    def seconds_of(self, *names: str) -> float:
        return sum(self.steps[name] for name in names)


def measure(runs: int) -> Iterator[Row]:
    chain, first, added, own, ready, converged, trivial = (list[float]() for _ in range(7))
    first_busy, converged_busy = list[float](), list[float]()
    for _ in range(runs):
        # Each link of the chain is timed while no other host works.
        with _bare_hosts(2) as site:
            alone = _time_cluster_run(site)
            join = _time_cluster_run(site, workers=["h2"]).seconds_of(*_JOIN)
            chain.append(alone.seconds_of(*_INSTALL, *_INIT, *_NETWORK) + join)
        with _bare_hosts(6) as site:
            five = _time_cluster_run(site, workers=_WORKERS)
            first.append(five.seconds)
            first_busy.append(five.busy_seconds)
            _time_cluster_run(site)  # This fills the cache of converged objects.
            for _ in range(3):
                trivial.append(_time_command(site, _PYINFRA, "inventory", "exec", "--", "true"))
                again = _time_cluster_run(site)
                converged.append(again.seconds)
                converged_busy.append(again.busy_seconds)
            sixth = _time_cluster_run(site, workers=[*_WORKERS, "h6"])
            added.append(sixth.seconds)
            own.append(sixth.seconds_of(*_INSTALL, *_JOIN))
            ready.append(own[-1] + sixth.seconds_of(*_NETWORK))
    yield timing("The longest chain: one install, init, one join and the network", chain)
    yield timing("cluster.py, five bare hosts", first)
    yield timing("&emsp;of which the average core was busy for", first_busy)
    yield ratio("the longest chain", first, chain)
    yield timing("pyinfra's trivial run on those hosts", trivial)
    yield timing("cluster.py, converged", converged)
    yield timing("&emsp;of which the average core was busy for", converged_busy)
    yield ratio("the trivial run", converged, trivial)
    yield timing("A sixth host's own install and join", own)
    yield timing("The same, until its node and its network are ready", ready)
    yield timing("cluster.py, adding that host", added)
    yield ratio("its install and join", added, own)


@contextmanager
def _bare_hosts(count: int) -> Iterator[Any]:
    """Yield a site whose inventory has the first of some new hosts as its control plane."""
    from tests.support.lab_hosts import LabHosts
    from tests.support.lab_site import LabSite

    with tempfile.TemporaryDirectory() as folder, LabHosts(f"bench-{os.getpid()}", count) as lab:
        site = LabSite(lab, Path(folder), control_plane=["h1"], report_file="report.json")
        with closing(site):
            yield site


def _time_command(site: Any, *command: str | Path) -> float:
    start = time.perf_counter()
    with redirect_stdout(io.StringIO()):
        site.finish(site.start(*command))
    return time.perf_counter() - start


def _idle_seconds_per_core() -> float:
    """Return how long the machine's average core has been idle, or waiting for a disk."""
    idle, iowait = map(int, Path("/proc/stat").read_text().split()[4:6])
    return (idle + iowait) / os.sysconf("SC_CLK_TCK") / os.sysconf("SC_NPROCESSORS_ONLN")


def _time_cluster_run(site: Any, **groups: list[str]) -> _TimedRun:
    site.write(**groups)
    idle_before = _idle_seconds_per_core()
    seconds = _time_command(site, _PYINFRA, "-y", "inventory", "cluster.py")
    busy = seconds - (_idle_seconds_per_core() - idle_before)
    steps = json.loads((site.folder / "report.json").read_text())["steps"]
    return _TimedRun(seconds, busy, {step["name"]: step["seconds"] for step in steps})
