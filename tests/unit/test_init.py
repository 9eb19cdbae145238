"""What `mlrack init` writes and prints."""

import configparser
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.deploying import BIN, ROOT
from tests.support.needs import require

SKELETON = ROOT / "mlrack" / "new_site"
TIMERS = ("drift", "backup", "rebuild")


def init(*arguments, **options):
    command = [sys.executable, BIN / "mlrack", "init", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


def python_files(folder):
    patterns = ("*.py", "inventory/*.py", "group_data/*.py")
    found = (path for pattern in patterns for path in folder.glob(pattern))
    return {path.relative_to(folder): path.read_text() for path in found}


def unit(site, name):
    parser = configparser.ConfigParser(strict=False)
    parser.read(site / "systemd" / name)
    return parser


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    site = tmp_path_factory.mktemp("sites") / "our site"
    return site, init(site)


def test_the_skeleton_is_a_copy_of_the_top_level_files():
    assert python_files(SKELETON) == python_files(ROOT), "Copy the change to mlrack/new_site/."
    assert (ROOT / ".gitignore").read_text().endswith((SKELETON / "gitignore").read_text())


def test_a_checkout_that_is_a_real_site_hands_nothing_of_it_on(tmp_path):
    clone = tmp_path / "clone"
    for name in ("mlrack", "inventory", "group_data", "tasks"):
        shutil.copytree(ROOT / name, clone / name, symlinks=True)
    for name in python_files(ROOT):
        (clone / name).write_text("secret = 'of the real site'\n")
    environment = {**os.environ, "PYTHONPATH": str(clone)}
    where = [sys.executable, "-P", "-c", "import mlrack; print(mlrack.__file__)"]
    assert subprocess.check_output(where, env=environment, text=True).startswith(str(clone))

    init(tmp_path / "site", env=environment)

    assert python_files(tmp_path / "site") == python_files(ROOT)


def test_a_site_has_every_example(made):
    def examples(folder):
        found = (path for path in (folder / "examples").rglob("*") if path.is_file())
        return {p.relative_to(folder): p.read_bytes() for p in found if p.suffix != ".pyc"}

    assert examples(made[0]) == examples(ROOT) != {}


def test_no_printed_command_deploys_without_a_question(made):
    site, greeting = made
    output = greeting + init("--timers", site)
    commands = re.findall(r"(?:pyinfra|mlrack) [^`\n]*", output)
    assert "mlrack deploy inventory/sandbox.py" in commands
    assert [command for command in commands if {"-y", "--yes"} & set(command.split())] == []
    # Each timer is enabled by a command of its own, and the rebuild's follows its description.
    assert re.findall(r"enable --now (.*)", output) == [f"mlrack-{name}.timer" for name in TIMERS]
    assert output.index("removes the platform's") < output.index("mlrack-rebuild.timer")


def test_git_stages_the_site_and_no_credentials_or_reports(tmp_path):
    git = ["git", "-C", tmp_path]
    subprocess.run([*git, "init", "--quiet"], check=True)
    (tmp_path / ".gitignore").write_text("*.swp\n!public.key")
    init(tmp_path)
    whole = (tmp_path / ".gitignore").read_text()
    private = "backups/a/cluster.json kubeconfigs/a reports/drift.json support.tar.gz a.swp tls.key"
    for name in (*private.split(), "admin.kubeconfig", "bundle/a.json", "roster.csv", "public.key"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    init("--timers", tmp_path)

    subprocess.run([*git, "add", "-A"], check=True)

    staged = subprocess.check_output([*git, "ls-files"], text=True).split()
    others = {name for name in staged if not name.endswith((".py", ".service", ".timer"))}
    others = {name for name in others if not name.startswith("examples/")}
    assert others == {".gitignore", "roster.csv", "public.key"}
    assert (tmp_path / ".gitignore").read_text() == whole


def test_each_timer_waits_for_the_lock_for_less_time_than_systemd_gives_it(made):
    waits, limits = {}, {}
    for name in TIMERS:
        service = unit(made[0], f"mlrack-{name}.service")["Service"]
        waits[name] = int(re.search(r"lock_timeout=(\d+)", service["ExecStart"])[1])
        limits[name] = int(service["TimeoutStartSec"].removesuffix("h")) * 3600
        assert waits[name] < limits[name]
    assert min(waits["drift"], waits["backup"]) > limits["rebuild"]


@pytest.mark.slow
def test_systemd_accepts_the_units(made):
    require(shutil.which("systemd-analyze"), "this needs systemd-analyze")
    units = sorted((made[0] / "systemd").iterdir())
    assert len(units) == 2 * len(TIMERS)
    done = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert done.returncode == 0 and "mlrack-" not in done.stderr, done.stderr
