"""The measuring of one process."""

import os
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlrack.errors import MlrackError

ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Measurement:
    seconds: float
    megabytes: float
    stdout: str
    stderr: str


def measure_process(command: Sequence[str | Path], environment: Mapping[str, str]) -> Measurement:
    """The whole process, from its start to its end. A failure is an error."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        start = time.perf_counter()
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, stdout=out, stderr=err
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0)
        err.seek(0)
        stdout, stderr = out.read(), err.read()
    if process.returncode:
        raise MlrackError(f"{Path(command[0]).name} failed: {(stdout + stderr)[-2000:]}")
    return Measurement(seconds, usage.ru_maxrss / 1024, stdout, stderr)
