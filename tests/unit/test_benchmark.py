"""What the benchmark measures is the command's own."""

import os
import sys

import pytest

from benchmarks.process import measure_process
from mlrack.errors import MlrackError


def python(code):
    return measure_process([sys.executable, "-c", code], os.environ)


def test_peak_memory_leaves_out_that_of_the_benchmark():
    ballast = b"x" * 200 * 2**20
    small, large = python("print('hello')"), python("b'x' * 100 * 2**20")
    assert small.megabytes < 100 < large.megabytes < len(ballast) / 2**20
    assert small.stdout == "hello\n"


@pytest.mark.parametrize("end", ["raise SystemExit(3)", "import os; os.kill(os.getpid(), 9)"])
def test_a_command_that_fails_gives_no_figure(end):
    with pytest.raises(MlrackError, match="failed: last words"):
        python(f"print('last words', flush=True); {end}")
