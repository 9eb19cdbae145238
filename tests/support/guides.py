"""A reader who follows the guides as they are written.

Each line of an `sh` block is run in a shell, and must exit with 0, or with what its comment says.
A `python` block is added to the site's settings, and a `csv` or `yaml` block is saved as a file.
A block whose first line is a comment with only a path is saved under that path instead.
"""

import re
import subprocess
import textwrap
from pathlib import Path

from tests.support.deploying import ROOT, finish

#: The commands that no reader runs, by how they start, with the reason.
NEVER_RUN = {
    "python3 -m venv": "The tests' own environment is used.",
    ". ~/.venvs/": "Likewise.",
    "pip ": "It needs a package index. test_packaging.py installs the wheel.",
    "ansible-inventory ": "It needs Ansible. The test writes such a list.",
}
#: These files are not saved, because they name hosts that the tests do not have.
UNSAVED = ("inventory/hosts.py", "~/.ssh/config")
FILES = {"csv": "roster.csv", "yaml": "job.yaml"}


def steps(guide):
    """Yield the language and text of each block, and of each line of an `sh` block.

    "PAGE#Heading" stands for the part of that page from the heading to the next one.
    """
    name, _, heading = guide.partition("#")
    page = (ROOT / "docs" / f"{name}.md").read_text()
    if heading:
        page = page.split(f"## {heading}\n")[1].partition("\n##")[0]
    for language, block in re.findall(r"^ *```(\w*)\n(.*?)^ *```", page, re.M | re.S):
        text = textwrap.dedent(block)
        if language == "sh":
            yield from ((language, line) for line in text.splitlines())
        elif language not in ("", "text") or _named_file(text):
            yield language, text


def _named_file(text):
    """Return the path that a block's first line gives as a comment, if any."""
    found = re.match(r"# (\S*[./]\S*\w)\n", text)
    return found and found[1]


class Reader:
    """Someone at a shell, whose folder and variables last from one command to the next."""

    def __init__(self, home, login, shell=("bash",)):
        self.home = self.folder = home
        self.login, self.shell = login | {"HOME": str(home)}, shell
        #: The commands that this reader skips, by how they start.
        self.left_out = dict(NEVER_RUN)
        #: The exit statuses of commands that end otherwise here than the guide says.
        self.statuses = {}
        #: The reader's own names, by the guide's example names that they replace.
        self.own_names = {}

    def follow(self, guide, **files):
        """Follow a guide. Keywords name the file for a language's blocks, in place of FILES."""
        self.variables = self.login
        for language, text in steps(guide):
            for example, own in self.own_names.items():
                text = text.replace(example, own)
            if name := language != "sh" and _named_file(text):
                if name not in UNSAVED:
                    (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (self.folder / name).write_text(text)
            elif language == "python":
                self.add_settings(text)
            elif language != "sh":
                (self.folder / (FILES | files)[language]).write_text(text)
            elif not text.startswith(tuple(self.left_out)):
                self.run(guide, text)

    def add_settings(self, text):
        with (self.folder / "group_data/all.py").open("a") as file:
            file.write(text)

    def enter_new_site(self):
        """Fit the site that the guide has just made to the test's cluster."""

    def run(self, guide, line):
        command, _, comment = (part.strip() for part in line.partition("  # "))
        answer, state = self.home / "answer", self.home / "variables"
        answer.write_text("\n" if command.startswith(("pyinfra", "mlrack deploy")) else "y\n")
        script = f'set -o pipefail\n{line}\nstatus=$?\nenv -0 > "$0"\nexit $status'
        with answer.open() as stdin:
            shell = subprocess.Popen(
                [*self.shell, "-c", script, state],
                cwd=self.folder,
                env=self.variables,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            done = finish(shell)
        stated = re.match(r"Exits with (\d+)", comment)
        expected = self.statuses.get(command, (int(stated[1]) if stated else 0,))
        assert done.returncode in expected, f"docs/{guide}: {command}\n{done.output}"
        self.variables = dict(pair.split("=", 1) for pair in state.read_text().split("\0")[:-1])
        self.folder = Path(self.variables["PWD"])
        if command.endswith("cd site"):
            self.enter_new_site()
