"""Release 0.1.0, run from the repository's history, against today's code."""

import re
import subprocess
import sys
from itertools import zip_longest

import pytest

from mlrack.pins import RELEASES
from tests.support.clusters import CHECKOUT, mlrack_writes
from tests.support.deploying import BIN, DEPLOY, finish, start

RELEASED = "a91547b"
TEAMS = [{"name": "vision", "owner": "owner@example.com", "quota": {"gpu": 1}}]
NFS = {"kind": "nfs", "server": "nfs.example.com", "path": "/lab"}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The start of a command line that runs on that release's package."""
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "archive", RELEASED], cwd=CHECKOUT, capture_output=True)
    if archive.returncode:
        pytest.skip("this needs the repository's history, which a shallow clone lacks")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    command = ["env", f"PYTHONPATH={folder}"]
    where = [*command, sys.executable, "-P", "-c", "import mlrack; print(mlrack.__file__)"]
    assert subprocess.check_output(where, text=True).startswith(str(folder))
    return command, folder


@pytest.fixture(scope="module")
def old_site(released, module_sandbox, tmp_path_factory):
    command, checkout = released
    folder = tmp_path_factory.mktemp("old") / "site"
    subprocess.run([*command, BIN / "mlrack", "init", folder], check=True, capture_output=True)
    (folder / "components").symlink_to(checkout / "examples" / "components")

    def run(*arguments, **data):
        data = {"teams": TEAMS, "shared_storage": NFS, **data}
        data["extra_components"] = "components/notebook.py"
        done = finish(start(module_sandbox, *arguments, cwd=folder, **data))
        assert done.returncode == 0, done.output
        return done

    run.folder = folder
    return run


@pytest.mark.parametrize("release", RELEASES)
def test_render_gives_the_same_objects(released, old_site, upstream, release):
    render, data = (BIN / "mlrack", "render", "inventory"), {"stack_release": release}

    before = old_site(*released[0], *render, mirror=upstream, **data).stdout

    assert "kind: ClusterPolicy" in before
    # That release took these two switches for passwords.
    before = before.replace("--mysql-native-password=***", "--mysql-native-password=ON")
    before = re.sub(r"(MYSQL_ALLOW_EMPTY_PASSWORD\n +value: )'\*+'", r"\1'true'", before)
    after = old_site(*render, mirror=upstream, **data).stdout
    lines = zip_longest(before.splitlines(), after.splitlines())
    assert [(old, new) for old, new in lines if old != new][:5] == []


def test_its_site_and_its_cluster_deploy_with_no_write(
    released, old_site, module_sandbox, upstream
):
    old_site(*released[0], *DEPLOY, mirror=upstream)
    writes = mlrack_writes(module_sandbox)

    with_its_file = old_site(*DEPLOY, mirror=upstream).output
    (old_site.folder / "deploy.py").write_text((CHECKOUT / "deploy.py").read_text())
    with_todays = old_site(*DEPLOY, mirror=upstream).output

    assert mlrack_writes(module_sandbox) == writes
    for output in (with_its_file, with_todays):
        assert "Notebook: kubectl" in output and "Converged: nothing was changed." in output
