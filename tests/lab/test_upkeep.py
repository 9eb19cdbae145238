"""A cluster's life on real hosts: a reboot, a retirement, a recovery, a reset and a new start."""

import json

import pytest

from tests.support.deploying import BIN
from tests.support.lab_checks import CONVERGED, SECRET, STATE, kill_after, words
from tests.support.lab_hosts import SPARE_ADDRESS
from tests.support.lab_images import BUSYBOX
from tests.support.lab_site import until
from tests.support.lab_upkeep import FOLDER, SHARED, add_volumes, assert_bare, etcd_members

pytestmark = pytest.mark.slow
SERVE = "mkdir /www; echo alive >/www/index.html; exec httpd -f -h /www"


@pytest.fixture(scope="module")
def site(new_lab_site):
    """The tests share it, and each begins where the one before has ended."""
    groups = {"control_plane": ["h1", "h2", "h3"], "workers": ["h4"]}
    made = new_lab_site(4, api_address=SPARE_ADDRESS, **groups)
    made.cluster()
    made.run_pod("train", "h4", SERVE)
    return made


def nodes(site):
    return {node["metadata"]["name"]: node for node in site.get("nodes")["items"]}


def container_of(site, pod):
    [status] = site.get("pod", pod)["status"]["containerStatuses"]
    return status["containerID"], list(status["state"])


def test_a_control_plane_is_patched_and_rebooted(site):
    before = nodes(site)["h3"]["status"]["nodeInfo"]["bootID"]

    site.mlrack("node", "reboot", "inventory", "h3", "--run", "touch /root/patched", "-y")

    after = nodes(site)["h3"]
    assert after["status"]["nodeInfo"]["bootID"] != before and "unschedulable" not in after["spec"]
    site.lab.sh("h3", "test -e /root/patched")


def test_a_retired_control_plane_leaves_etcd_and_is_bare(site):
    assert "Its host is bare" in site.mlrack("node", "retire", "inventory", "h1", "-y").stdout

    site.write(control_plane=["h2", "h3"])
    assert etcd_members(site, "h2") == ["h2", "h3"] and list(nodes(site)) == ["h2", "h3", "h4"]
    assert_bare(site.lab, "h1")
    refused = site.mlrack("node", "reboot", "inventory", "h2", "-y", check=False)
    assert refused.returncode == 1 and "two members" in words(refused)


def test_a_backup_brings_back_a_cluster_that_has_lost_every_control_plane(site):
    site.kubectl("create", "deployment", "web", f"--image={BUSYBOX}", "--", "sh", "-c", SERVE)
    site.kubectl("expose", "deployment", "web", "--port=80")
    site.kubectl("create", "secret", "generic", "before", "--from-literal=a=b")
    site.kubectl("rollout", "status", "deployment/web", "--timeout=300s")
    job = container_of(site, "train")
    site.mlrack("backup", "inventory", "backups")
    site.kubectl("create", "secret", "generic", "after", "--from-literal=a=b")
    site.lab.cut("h3")  # h2 is left without a majority, and h1 stands for a new machine.
    site.write(control_plane=["h1", "h2"])

    # One recovery is killed while it resets h2, and the next while h1 restores the snapshot.
    recover = (BIN / "mlrack", "cluster", "recover", "inventory", "backups", "-y")
    resetting, restoring = f"test -e {STATE}/resetting", f"test -e {STATE}/recovery/etcd.db"
    outputs = [
        kill_after(site, "It is reset", ("h2", resetting), command=recover),
        kill_after(site, "the cluster on h1", ("h1", restoring), "h1", command=recover),
        site.cluster().stdout,
    ]

    assert not SECRET.search("".join(outputs))
    assert "Now run `mlrack deploy`" in outputs[-1]
    assert etcd_members(site, "h1") == ["h1", "h2"] and list(nodes(site)) == ["h1", "h2", "h4"]
    assert [each["metadata"]["name"] for each in site.get("secrets")["items"]] == ["before"]
    site.lab.sh("h2", "test -s /var/lib/etcd-before-recovery-*/snap/db")
    site.kubectl("rollout", "restart", "deployment/web")
    site.kubectl("rollout", "status", "deployment/web", "--timeout=300s")
    fetch = ("exec", "train", "--", "wget", "-qO-", "-T5", "http://web.default.svc.cluster.local")
    until(lambda: site.kubectl(*fetch, check=False) == "alive")
    assert container_of(site, "train") == job
    assert CONVERGED in site.cluster().stdout
    assert "backup succeeded" in words(site.mlrack("history"))


def test_a_killed_reset_is_finished_and_spares_a_mounted_share(site):
    add_volumes(site, "h4")

    reset = ("cluster", "reset", "inventory", "-y", "--delete-data", "--delete-jobs")
    stopping = ("h4", "! systemctl is-active --quiet kubelet")
    kill_after(site, "Its volume holds data", stopping, "h4", command=(BIN / "mlrack", *reset))
    site.mlrack(*reset)

    for host in ("h1", "h2", "h4"):
        assert_bare(site.lab, host)
    assert site.lab.sh("h4", f"cat {SHARED}/file; ls {FOLDER}") == "precious"
    assert "bare already" in site.mlrack("cluster", "reset", "inventory").stdout


def test_a_new_cluster_on_those_hosts_is_told_that_it_lacks_a_pod_network(site):
    site.write(control_plane=["h2"], api_address=None)
    site.cluster("--data", "calico_enabled=false")

    assert "It has no pod network" in words(site.deploy(check=False))
    report = site.mlrack("doctor", "inventory", "--json", check=False).stdout
    assert json.loads(report[report.index("{") :])["findings"][0]["rule"] == "pod-network-missing"

    site.cluster()

    address = site.run_pod("again", "h4", SERVE)
    until(lambda: site.lab.sh("h2", f"curl -sm5 http://{address}", check=False) == "alive")
