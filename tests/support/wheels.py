"""Build the checkout's wheel, for the tests that run mlrack as its users get it."""

import subprocess
import sys

from tests.support.deploying import ROOT


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    return next(folder.glob("mlrack-*.whl"))


def variables_to_run_from_a_wheel(folder):
    """Install a wheel into the folder, and return the variables that make Python prefer it."""
    target = folder / "packages"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", target, wheel(folder))
    variables = {"PYTHONPATH": str(target)}
    ask = "import mlrack; print(mlrack.__file__)"
    assert run(sys.executable, "-c", ask, cwd=folder, env=variables).startswith(str(target))
    return variables
