"""The guides, followed as written on a sandbox.

Each line of an `sh` block is run in a shell, and must exit with 0, or with what its comment says.
A `python` block is added to the site's settings, and a `csv` or `yaml` block is saved as a file.
A block whose first line is a comment with only a path is saved under that path instead.
"""

import os
import re
import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest

from mlrack.kube.objects import name_of
from mlrack.sandbox.inventory import Node
from mlrack.sources.tools import ensure_program
from tests.support.deploying import BIN, ROOT, STANDINS, environment, finish, new_site

#: One site goes through these in turn. The uninstall is in the last.
STORY = ("install", "teams", "members", "term", "troubleshooting", "backup", "upgrade")
#: By how the command starts, with the reason.
LEFT_OUT = {
    "python3 -m venv": "The tests' own environment is used.",
    ". ~/.venvs/": "Likewise.",
    "pip ": "It needs a package index. test_packaging.py installs the wheel.",
    "kubectl -n monitoring port-forward": "It needs a running Grafana, and never ends.",
    "mlrack usage": "It needs a running Prometheus.",
    "sudo ": "It would install timers in this machine's systemd.",
    "kubectl exec": "The sandbox runs no container.",
    "kubectl cp": "Likewise.",
    "kubectl wait --for=condition=Ready pod/": "Likewise.",
    "kubectl logs -f jupyter": "Likewise.",
    "kubectl port-forward jupyter": "Likewise.",
    "sdk/bin/python": "It needs Kubeflow's SDK. test_members.py runs it.",
    "mlrack backup": "It needs a real MySQL and SeaweedFS. tests/node/test_backup.py has them.",
    "mlrack restore": "Likewise.",
    "mlrack cluster recover": "It needs hosts that cluster.py has set up. tests/lab has them.",
    "pyinfra inventory cluster.py": "It needs bare hosts. tests/lab has them.",
    "ssh ": "It needs a real host.",
    "(umask 077; ssh ": "Likewise.",
    "export KUBECONFIG=$PWD/admin.conf": "That file comes from a real host.",
}
#: These files are not saved, because the hosts that they name need SSH.
UNSAVED = ("inventory/hosts.py", "~/.ssh/config")
#: Where the sandbox differs from a real cluster.
STATUSES = {
    "mlrack doctor --job first": (0, 2),  # The TrainJob gets no pods, which in time is a finding.
}
#: These guides need machines or software that the sandbox lacks. Other tests cover their steps.
TESTED_ELSEWHERE = {
    "cluster": "tests/lab",
    "offline": "tests/lab and test_bundle_images.py",
    "migrating": "test_adoption.py and test_init_from.py",
}
FILES = {"csv": "roster.csv", "yaml": "job.yaml"}


def steps(guide):
    """(language, text) of each block, and of each line of an `sh` block.

    "PAGE#Heading" stands for the part of that page from the heading to the next one.
    """
    name, _, heading = guide.partition("#")
    page = (ROOT / "docs" / f"{name}.md").read_text()
    if heading:
        page = page.split(f"\n## {heading}\n")[1].partition("\n##")[0]
    for language, block in re.findall(r"^ *```(\w*)\n(.*?)^ *```", page, re.M | re.S):
        text = textwrap.dedent(block)
        if language == "sh":
            yield from ((language, line) for line in text.splitlines())
        elif language not in ("", "text") or named_file(text):
            yield language, text


def named_file(text):
    """The path that a block's first line gives as a comment, if any."""
    found = re.match(r"# (\S*[./]\S*\w)\n", text)
    return found and found[1]


class Reader:
    """Someone at a shell, whose folder and variables last from one command to the next."""

    def __init__(self, sandbox, mirror, home):
        self.home = self.folder = home
        path = [BIN, Path(ensure_program("kubectl")).parent, os.environ["PATH"]]
        self.login = environment(sandbox) | {
            "HOME": str(home),
            "PATH": os.pathsep.join(map(str, path)),
            "KUBECONFIG": str(sandbox.kubeconfig),
            "MLRACK_MIRROR": str(mirror),
        }

    def follow(self, guide, **files):
        """Keywords name the file for a language's blocks, where the guide's text has another."""
        self.variables = self.login
        for language, text in steps(guide):
            if name := language != "sh" and named_file(text):
                if name not in UNSAVED:
                    (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (self.folder / name).write_text(text)
            elif language == "python":
                self.add_settings(text)
            elif language != "sh":
                (self.folder / (FILES | files)[language]).write_text(text)
            elif not text.startswith(tuple(LEFT_OUT)):
                self.run(guide, text)

    def add_settings(self, text):
        with (self.folder / "group_data/all.py").open("a") as file:
            file.write(text)

    def use_standins(self, **data):
        """They are quicker. Also a short wait, so that a test which hangs says why."""
        data |= {**STANDINS, "wait_timeout": 180}
        self.add_settings("".join(f"{key} = {value!r}\n" for key, value in data.items()))

    def run(self, guide, line):
        command, _, comment = (part.strip() for part in line.partition("  # "))
        answer, state = self.home / "answer", self.home / "variables"
        answer.write_text("\n" if command.startswith(("pyinfra", "mlrack deploy")) else "y\n")
        script = f'set -o pipefail\n{line}\nstatus=$?\nenv -0 > "$0"\nexit $status'
        with answer.open() as stdin:
            shell = subprocess.Popen(
                ["bash", "-c", script, state],
                cwd=self.folder,
                env=self.variables,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            done = finish(shell)
        stated = re.match(r"Exits with (\d+)", comment)
        expected = STATUSES.get(command, (int(stated[1]) if stated else 0,))
        assert done.returncode in expected, f"docs/{guide}.md: {command}\n{done.output}"
        self.variables = dict(pair.split("=", 1) for pair in state.read_text().split("\0")[:-1])
        self.folder = Path(self.variables["PWD"])
        if command == "cd site":
            self.use_standins(stack_release="2026.03")  # So that there is an upgrade to follow.


def member_of(administrator, sandbox, mirror):
    """A reader who has only their kubeconfig and the examples, and not the site's inventory."""
    site, home = administrator.folder, administrator.home / "member"
    shutil.copytree(site / "examples", home / "examples")
    shutil.copy(site / "kubeconfigs/you@example.com.kubeconfig", home)
    return Reader(sandbox, mirror, home)


@pytest.mark.quick
def test_every_guide_is_followed():
    table = (ROOT / "README.md").read_text().partition("| Guide |")[2].partition("\n\n")[0]
    guides = re.findall(r"^\| \[.*?\]\(docs/(\S+)\.md\)", table, re.M)
    assert set(guides) - set(TESTED_ELSEWHERE) == {"sandbox", *STORY}


@pytest.mark.slow
def test_every_exception_is_used():
    lines = [text for guide in STORY for language, text in steps(guide) if language == "sh"]
    for start in (*LEFT_OUT, *STATUSES):
        assert any(line.startswith(start) for line in lines), start


@pytest.mark.slow
def test_trying_it(new_sandbox, upstream, tmp_path):
    sandbox = new_sandbox()
    reader = Reader(sandbox, upstream, tmp_path)
    del reader.login["KUBECONFIG"]  # The guide sets it.
    reader.folder = new_site(tmp_path)
    reader.use_standins()
    reader.follow("sandbox")
    assert not sandbox.running


@pytest.fixture
def administrator(deployed, upstream, tmp_path):
    """A reader in a site whose platform is installed."""
    reader = Reader(deployed, upstream, tmp_path)
    reader.folder = new_site(tmp_path)
    reader.use_standins()
    return reader


@pytest.mark.slow
def test_a_class_from_its_list_to_the_end_of_its_term(administrator, deployed):
    def teams():
        names = map(name_of, deployed.client().list("v1", "Namespace"))
        return [name for name in names if name.startswith("ml-") and name != "ml-jobs"]

    administrator.follow("class-lists#Onboard a class", csv="ml.csv")
    assert len(teams()) == 3
    assert len(list(administrator.folder.glob("kubeconfigs/*.kubeconfig"))) == 4
    administrator.run("class-lists", "kubectl -n ml-lab-1 create secret generic wandb")

    administrator.add_settings("roster = None\n")
    administrator.follow("leaving#A new class")
    assert teams() == []


@pytest.mark.slow
@pytest.mark.parametrize("example", ["storage#Shared storage", "nodes#Sharing"])
def test_a_reference_pages_first_example(administrator, example):
    administrator.follow(example)
    administrator.run(example, "mlrack plan")  # It exits with 0 only if the deploy has converged.


@pytest.mark.slow
def test_from_the_install_to_the_uninstall(sandbox, upstream, tmp_path):
    sandbox.add_node("worker-1", Node())  # It takes the claims, so that gpu-2 can be retired.
    reader = Reader(sandbox, upstream, tmp_path)
    for guide in STORY:
        if guide == "members":
            member_of(reader, sandbox, upstream).follow(guide)
        else:
            reader.follow(guide)
