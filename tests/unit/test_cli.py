import importlib
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest

from mlrack import __version__
from mlrack.deploy.session import CONFIG_OVERRIDES
from tests.support.deploying import BIN, ROOT


def run(*command):
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize(("option", "text"), [("--help", "uninstall"), ("--version", __version__)])
def test_help_and_version_import_nothing_heavy(option, text):
    done = run(sys.executable, "-X", "importtime", BIN / "mlrack", option)
    assert text in done.stdout
    assert "pydantic" not in done.stderr and "pyinfra" not in done.stderr


@pytest.mark.parametrize("command", ["plan", "doctor"])
def test_a_usage_error_is_not_mistaken_for_an_answer(command):
    assert run(BIN / "mlrack", command, "--no-such-option").returncode == 1


def test_a_folder_without_hosts_is_explained(tmp_path):
    for command in ([BIN / "mlrack", "plan", tmp_path], [BIN / "pyinfra", tmp_path, "deploy.py"]):
        done = run(*command)
        assert done.returncode == 1
        assert f"There is no {tmp_path}/hosts.py" in done.stderr
        assert "Traceback" not in done.stderr


@pytest.fixture
def site(tmp_path, monkeypatch):
    for name in ("inventory/hosts.py", "inventory/local.py", "staging/hosts.py", "backups/old"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)
    return tmp_path


def parse(line):
    """Return click's context for a command line, without running the command."""
    name, *words = shlex.split(line)
    command = importlib.import_module(f"mlrack.cli.{name}").command
    if isinstance(command, click.Group):
        command = command.commands[words.pop(0)]
    return command.make_context(name, words)


@pytest.mark.parametrize(
    ("line", "inventory", "operands"),
    [
        ("plan", "inventory", {}),
        ("plan --limit staging", "inventory", {"limit": ("staging",)}),
        ("uninstall -y staging", "staging", {}),
        ("uninstall -y ''", "", {}),
        ("status", "inventory", {}),
        ("status --context lab", None, {}),
        ("status staging --context lab", "staging", {}),
        ("doctor --kubeconfig file", "inventory", {}),
        ("doctor --kubeconfig file --job first", None, {}),
        ("node drain gpu-1", "inventory", {"node": "gpu-1"}),
        ("node retire -y staging gpu-1", "staging", {"node": "gpu-1"}),
        ("node reboot gpu-1 gpu-2", "inventory", {"nodes": ("gpu-1", "gpu-2")}),
        ("node reboot @ssh/gpu-1 gpu-2", "inventory", {"nodes": ("@ssh/gpu-1", "gpu-2")}),
        ("node reboot staging --all", "staging", {"nodes": ()}),
        ("node reboot gone.py gpu-1", "gone.py", {"nodes": ("gpu-1",)}),
        ("team purge vision", "inventory", {"teams": ("vision",)}),
        ("team purge inventory staging", "inventory", {"teams": ("staging",)}),
        ("team purge 'lab-*' vision", "inventory", {"teams": ("lab-*", "vision")}),
        ("kubeconfig ada@example.com", "inventory", {"user": "ada@example.com"}),
        ("kubeconfig inventory/local.py --all", "inventory/local.py", {"user": None}),
        ("backup", "inventory", {"folder": None}),
        ("backup new/folder", "inventory", {"folder": Path("new/folder")}),
        ("backup invntory", "invntory", {"folder": None}),
        ("backup inventories/gone", "inventories/gone", {"folder": None}),
        ("restore backups --overwrite", "inventory", {"folder": Path("backups")}),
        ("restore staging --overwrite", "staging", {"folder": None}),
        ("restore '' --overwrite", "", {"folder": None}),
        ("cluster recover staging backups", "staging", {"folder": Path("backups")}),
        ("bundle mirror", "inventory", {"folder": Path("mirror")}),
    ],
)
def test_an_inventory_is_told_from_the_arguments_after_it(site, line, inventory, operands):
    parsed = parse(line).params
    assert parsed["inventory"] == inventory
    assert {key: parsed[key] for key in operands} == operands


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("node drain inventory", "Missing argument 'NODE'"),
        ("team purge -y staging", "Missing argument 'TEAM...'"),
        ("bundle inventory", "Missing argument 'DIR'"),
        ("node retire -y gpu-1 gpu-2", "unexpected extra argument"),
        ("restore stagin backups", "unexpected extra argument"),
        ("uninstall -y --kubeconfig ''", "is empty"),
        ("uninstall -y --chdir backups", "is not a site"),
    ],
)
def test_a_line_that_could_be_misread_is_refused(site, line, said):
    with pytest.raises(click.UsageError) as raised:
        parse(line)
    assert said in raised.value.format_message()


@pytest.mark.parametrize("line", ["status", "usage", "kubeconfig ada", "doctor --job first"])
def test_outside_a_site_some_commands_need_none(site, line):
    assert parse(f"{line} --chdir backups").params["inventory"] is None


def test_the_options_of_kubectl_and_pyinfra_become_settings_and_config(site):
    context = parse("verify --data a=1 --kubeconfig k --context 1 --ssh-port 22 --parallel 3")
    assert context.params["data"] == ("a=1", 'kubeconfig="k"', 'kube_context="1"', "ssh_port=22")
    assert context.meta[CONFIG_OVERRIDES] == {"PARALLEL": 3}
