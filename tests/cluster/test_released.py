"""Release 0.1.0, run from the repository's history, against today's code."""

import re
import subprocess
import sys

import pytest

from mlrack.kube.objects import name_of, pod_specs, select
from mlrack.pins import RELEASES
from mlrack.yamlfile import parse_documents
from tests.support.clusters import CHECKOUT, mlrack_writes
from tests.support.deploying import BIN, DEPLOY, finish, start

RELEASED = "a91547b"
#: With the runtimes' /dev/shm, all that a site gets unasked.
FOR_MEMBERS = ("mlrack-member", "mlrack-team-vision")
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
def test_render_gives_the_same_objects_but_for_those(released, old_site, upstream, release):
    render, data = (BIN / "mlrack", "render", "inventory"), {"stack_release": release}

    before = old_site(*released[0], *render, mirror=upstream, **data).stdout

    assert "kind: ClusterPolicy" in before
    # That release took these two switches for passwords.
    before = before.replace("--mysql-native-password=***", "--mysql-native-password=ON")
    before = re.sub(r"(MYSQL_ALLOW_EMPTY_PASSWORD\n +value: )'\*+'", r"\1'true'", before)
    after = old_site(*render, mirror=upstream, **data).stdout
    new = [obj for obj in parse_documents(after, "") if not name_of(obj).startswith(FOR_MEMBERS)]
    for spec in (spec for obj in select(new, "ClusterTrainingRuntime") for spec in pod_specs(obj)):
        for holder in (spec, *spec["containers"]):
            for key in holder.keys() & {"volumes", "volumeMounts"}:
                if kept := [each for each in holder.pop(key) if each["name"] != "mlrack-shm"]:
                    holder[key] = kept
    pairs = zip(parse_documents(before, ""), new, strict=True)
    assert [name_of(old) for old, new in pairs if old != new] == []


def test_its_site_and_its_cluster_deploy_with_no_other_write(
    released, old_site, module_sandbox, upstream
):
    old_site(*released[0], *DEPLOY, mirror=upstream)
    before = len(mlrack_writes(module_sandbox))

    with_its_file = old_site(*DEPLOY, mirror=upstream).output
    writes = mlrack_writes(module_sandbox)
    (old_site.folder / "deploy.py").write_text((CHECKOUT / "deploy.py").read_text())
    with_todays = old_site(*DEPLOY, mirror=upstream).output

    assert mlrack_writes(module_sandbox) == writes
    expected = (*FOR_MEMBERS, "clustertrainingruntimes", "/leases", "kube-system/configmaps")
    assert [write for write in writes[before:] if not any(e in write for e in expected)] == []
    assert "Notebook: kubectl" in with_its_file and "Notebook: kubectl" in with_todays
    assert "Converged: nothing was changed." in with_todays
