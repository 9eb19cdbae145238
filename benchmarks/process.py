"""The measuring of one process."""

import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlrack.errors import MlrackError

ROOT = Path(__file__).parents[1]
# Linux counts a child's peak memory from its parent's, so a small process stands in between.
_LAUNCHER = """
import os, sys, time
figures, *command = sys.argv[1:]
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(command[0], command, os.environ), 0)
with open(figures, "w") as file:
    print(time.perf_counter() - start, usage.ru_maxrss / 1024, file=file)
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass(frozen=True)
class Measurement:
    seconds: float
    megabytes: float
    stdout: str
    stderr: str


def measure_process(command: Sequence[str | Path], environment: Mapping[str, str]) -> Measurement:
    """The whole process, from its start to its end. A failure is an error."""
    with tempfile.NamedTemporaryFile("r") as figures:
        done = subprocess.run(
            [sys.executable, "-S", "-c", _LAUNCHER, figures.name, *command],
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            output = done.stdout + done.stderr
            raise MlrackError(f"{Path(command[0]).name} failed: {output[-2000:]}")
        seconds, megabytes = map(float, figures.read().split())
    return Measurement(seconds, megabytes, done.stdout, done.stderr)
