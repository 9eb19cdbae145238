"""A command that a message suggests works on the cluster of the run that printed it."""

import subprocess

import pytest

from mlrack.errors import MlrackError, Problem
from mlrack.suggestions import complete_command, remember_inventory, remember_site_folder
from tests.support.clusters import CHECKOUT
from tests.support.deploying import BIN

STAGING = "mlrack node drain 'my racks/staging.py' --chdir /srv/site --context 1 gpu-1"


def choose_staging():
    remember_site_folder("/srv/site")
    remember_inventory("my racks/staging.py", {"kube_context": "1", "only": "kueue"})


@pytest.mark.parametrize("name", ["inventory", "inventory/", "./inventory/hosts.py"])
def test_the_sites_own_inventory_is_left_out(name):
    remember_inventory(name, {"kubeconfig": None})
    for command in ("mlrack doctor", "pyinfra inventory cluster.py"):
        assert complete_command(command) == command


def test_errors_and_problems_name_the_cluster_once():
    choose_staging()
    remedy = "Set `only`, or run `mlrack node drain gpu-1`, `mlrack sandbox down` or `kubectl top`."
    expected = remedy.replace("mlrack node drain gpu-1", STAGING)
    assert Problem("gpu-1", "It is off.", remedy).remedy == expected
    assert str(MlrackError(str(MlrackError(remedy)))) == expected


@pytest.mark.parametrize("inventory", ["inventory", "inventory/lab.py"])
def test_pyinfra_gets_only_the_options_that_it_has(inventory):
    remember_site_folder("site")
    remember_inventory(inventory, {"kubeconfig": "lab.conf"})
    completed = complete_command("pyinfra inventory cluster.py")
    assert (
        completed == complete_command(completed) == f"pyinfra {inventory} --chdir site cluster.py"
    )


@pytest.mark.parametrize(
    "program", [("mlrack", "deploy", "lab.py"), ("pyinfra", "lab.py", "deploy.py")]
)
def test_both_programs_suggest_the_inventory_and_the_folder(tmp_path, program):
    (site := tmp_path / "site").mkdir()
    (site / "config.py").write_text((CHECKOUT / "config.py").read_text())
    (site / "lab.py").write_text('hosts = ["@local"]\n')
    (site / "deploy.py").write_text("1 / 0\n")
    options = ("--chdir", "site", "--data", "kube_context=lab")
    command = [BIN / program[0], *program[1:], *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "`mlrack deploy lab.py --chdir site --context lab --dry --debug`" in done.stderr
