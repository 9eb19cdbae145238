"""The guides, followed as written on a sandbox."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from mlrack.kube.objects import name_of
from mlrack.sandbox.inventory import Node
from mlrack.sources.tools import ensure_program
from mlrack.yamlfile import read_documents
from tests.support.deploying import BIN, ROOT, STANDINS, environment, new_site
from tests.support.guides import Reader, steps

#: One site goes through these in turn. The uninstall is in the last.
STORY = ("install", "teams", "members", "term", "troubleshooting", "backup", "upgrade")
#: The commands that the sandbox cannot run, by how they start, with the reason.
LEFT_OUT = {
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
#: Where the sandbox differs from a real cluster.
STATUSES = {
    "mlrack doctor --job first": (0, 2),  # The TrainJob gets no pods, which in time is a finding.
}
#: These guides need real hosts, so tests/lab/test_guides.py follows them.
ON_REAL_HOSTS = ("cluster", "offline")


class SandboxReader(Reader):
    def __init__(self, sandbox, mirror, home):
        path = [BIN, Path(ensure_program("kubectl")).parent, os.environ["PATH"]]
        own = {"KUBECONFIG": str(sandbox.kubeconfig), "MLRACK_MIRROR": str(mirror)}
        own["PATH"] = os.pathsep.join(map(str, path))
        super().__init__(home, environment(sandbox) | own)
        self.left_out |= LEFT_OUT
        self.statuses |= STATUSES

    def use_standins(self, **data):
        """Use the tiny manifests, and a short wait, so that a test which hangs says why."""
        data |= {**STANDINS, "wait_timeout": 180}
        self.add_settings("".join(f"{key} = {value!r}\n" for key, value in data.items()))

    def enter_new_site(self):
        self.use_standins(stack_release="2026.03")  # So that there is an upgrade to follow.


def member_of(administrator, sandbox, mirror):
    """A reader who has only their kubeconfig and the examples, and not the site's inventory."""
    site, home = administrator.folder, administrator.home / "member"
    shutil.copytree(site / "examples", home / "examples")
    shutil.copy(site / "kubeconfigs/you@example.com.kubeconfig", home)
    return SandboxReader(sandbox, mirror, home)


@pytest.mark.quick
def test_every_guide_is_followed():
    table = (ROOT / "README.md").read_text().partition("| Guide |")[2].partition("\n\n")[0]
    guides = re.findall(r"^\| \[.*?\]\(docs/(\S+)\.md\)", table, re.M)
    assert set(guides) == {"sandbox", "migrating", *STORY, *ON_REAL_HOSTS}


@pytest.mark.slow
def test_every_exception_is_used():
    lines = [text for guide in STORY for language, text in steps(guide) if language == "sh"]
    for start in (*LEFT_OUT, *STATUSES):
        assert any(line.startswith(start) for line in lines), start


@pytest.mark.slow
def test_trying_it(new_sandbox, upstream, tmp_path):
    sandbox = new_sandbox()
    reader = SandboxReader(sandbox, upstream, tmp_path)
    del reader.login["KUBECONFIG"]  # The guide sets it.
    reader.folder = new_site(tmp_path)
    reader.use_standins()
    reader.follow("sandbox")
    assert not sandbox.running


@pytest.fixture
def administrator(deployed, upstream, tmp_path):
    """A reader in a site whose platform is installed."""
    reader = SandboxReader(deployed, upstream, tmp_path)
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
def test_a_site_from_ansibles_inventory(sandbox, upstream, tmp_path):
    groups = {"kube_control_plane": {"hosts": ["cp-1"]}, "kube_node": {"hosts": ["gpu-1"]}}
    (tmp_path / "ansible.json").write_text(json.dumps({"_meta": {"hostvars": {}}, **groups}))

    SandboxReader(sandbox, upstream, tmp_path).follow("migrating#Kubespray and DeepOps")

    assert "gpu-1" in (tmp_path / "site/inventory/hosts.py").read_text()
    assert not (tmp_path / "ansible.json").exists()


@pytest.mark.slow
def test_adopting_a_cluster_and_checking_an_old_job(
    upstream_by_hand, new_sandbox, upstream, tmp_path
):
    reader = SandboxReader(new_sandbox(snapshot=upstream_by_hand), upstream, tmp_path)
    reader.folder, reader.own_names = new_site(tmp_path), {'"/srv/backups"': "None"}
    (job,) = read_documents(ROOT / "examples/jobs/trainjob.yaml")
    job["metadata"]["namespace"], job["spec"]["trainer"]["numProcPerNode"] = "ml-jobs", "1"
    (reader.folder / "old-job.yaml").write_text(json.dumps(job))

    for heading in ("1. See what mlrack finds", "3. Adopt", "Old job files"):
        reader.follow(f"migrating#{heading}")

    reader.run("migrating", "mlrack plan")  # It exits with 0 only if the deploy has converged.


@pytest.mark.slow
def test_from_the_install_to_the_uninstall(sandbox, upstream, tmp_path):
    sandbox.add_node("worker-1", Node())  # It takes the claims, so that gpu-2 can be retired.
    reader = SandboxReader(sandbox, upstream, tmp_path)
    for guide in STORY:
        if guide == "members":
            member_of(reader, sandbox, upstream).follow(guide)
        else:
            reader.follow(guide)
