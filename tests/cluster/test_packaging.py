"""The installed package, outside the checkout."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.deploying import DEPLOY, ROOT, STANDINS, finish, start
from tests.support.needs import require
from tests.support.wheels import run, wheel


def repository(folder):
    require((ROOT / ".git").exists(), "this is no git checkout")
    return f"git+file://{ROOT}"


def install(package, folder):
    """Into an environment that borrows only the dependencies, to save downloading them again."""
    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", package)
    [own] = folder.glob("lib/*/site-packages")
    # A folder that a .pth file names has its own .pth files ignored, the checkout's among them.
    (own / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    found = run(python, "-c", "import mlrack; print(mlrack.__file__)", cwd=folder)
    assert Path(found.strip()).is_relative_to(folder)
    return python


@pytest.mark.slow
@pytest.mark.parametrize("package", [wheel, repository])
def test_a_new_site_deploys_and_verifies(package, new_sandbox, tmp_path):
    python = install(package(tmp_path), tmp_path / "venv")
    mlrack, site = python.with_name("mlrack"), tmp_path / "my site"
    run(mlrack, "init", site)
    assert {path.name for path in site.iterdir()} == {
        ".gitignore",
        "cluster.py",
        "config.py",
        "deploy.py",
        "examples",
        "group_data",
        "inventory",
        "systemd",
    }
    examples = {path.name for path in (ROOT / "examples/jobs").glob("*.*")}
    assert {path.name for path in (site / "examples/jobs").iterdir()} == examples
    again = subprocess.run([mlrack, "init", site], capture_output=True, text=True)
    assert (again.returncode, "Nothing was written" in again.stderr) == (1, True)

    sandbox = new_sandbox()
    for command in ([python, "-m", "pyinfra", *DEPLOY[1:]], [mlrack, "verify", "inventory"]):
        done = finish(start(sandbox, *command, cwd=site, **STANDINS))
        assert done.returncode == 0, done.output


def test_operations_and_facts_work_in_a_deploy_of_ones_own(module_deployed, tmp_path):
    (tmp_path / "app.yaml").write_text("{apiVersion: v1, kind: ConfigMap, metadata: {name: mine}}")
    (tmp_path / "own.py").write_text(
        "from pyinfra import host\n"
        "from mlrack.facts import read_facts\n"
        "from mlrack.operations import kubernetes\n"
        "print(host.name, 'runs', read_facts(host).runtime)\n"
        "kubernetes.manifests(source='app.yaml', kubeconfig=host.data.kubeconfig, _run_once=True)\n"
    )
    command = (DEPLOY[0], "-y", ROOT / "inventory/sandbox.py", "own.py")
    first, second = (finish(start(module_deployed, *command, cwd=tmp_path)) for _ in range(2))
    assert "gpu-1 runs cri-o" in first.stdout
    assert "create  ConfigMap/default/mine" in first.output
    assert module_deployed.client().get("v1", "ConfigMap", "mine", "default")
    assert (second.returncode, "No changes" in second.output, "create" in second.output) == (
        0,
        True,
        False,
    )
