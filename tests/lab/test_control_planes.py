"""Three control planes are made by runs that are killed, lose a host, and are upgraded."""

import json

import pytest

from tests.support.lab_checks import (
    STATE,
    assert_converged,
    assert_no_secret_is_left,
    assert_traffic,
    kill_after,
    ready_nodes,
    words,
)
from tests.support.lab_hosts import SPARE_ADDRESS
from tests.support.lab_images import BUSYBOX, NEWER, OLDER
from tests.support.lab_site import until

pytestmark = pytest.mark.slow

HEADS, HOSTS = ["h1", "h2", "h3"], ["h1", "h2", "h3", "h4", "h5"]
API_SERVER = "/etc/kubernetes/manifests/kube-apiserver.yaml"


@pytest.fixture(scope="module")
def site(new_lab_site):
    groups = {"control_plane": HEADS, "workers": ["h4"]}
    return new_lab_site(5, versions=(OLDER, NEWER), api_address=SPARE_ADDRESS, **groups)


def test_a_kill_at_each_step_is_finished_by_the_next_run(site):
    outputs = [
        kill_after(site, *point)
        for point in (
            ("h4:package curl", 2),
            ("the download of kubelet", 0.2),
            ("run h1:containerd", 1),
            ("/usr/local/bin/kubelet", 0.5),
            ("/etc/keepalived/keepalived.conf", 0.2),
            ("the cluster on h1", ("h1", "test -e /var/lib/etcd/member"), "h1"),
            ("Starting operation: Calico", 1),
            ("Node/h2", ("h2", f"test -e {STATE}/joining")),
            ("Node/h3", ("h3", f"test -e {API_SERVER}"), "h3"),
            ("Node/h4", ("h4", f"test -e {STATE}/joining")),
        )
    ]
    outputs.append(site.cluster().stdout)

    assert ready_nodes(site) == dict.fromkeys(HOSTS[:4], OLDER)
    assert site.get("node", "h2")["spec"]["taints"][0]["effect"] == "NoSchedule"
    dns = site.get("pods", "-nkube-system", "-lk8s-app=kube-dns")["items"]
    assert len({pod["spec"]["nodeName"] for pod in dns}) == 2
    assert_no_secret_is_left(site, outputs, HOSTS[:4])
    assert_converged(site, HOSTS[:4])


def assert_neighbours_unlearn_a_wrong_mac(lab):
    """The bridge sends nothing to the address, so only its holder's announcement can correct it."""
    wrong, entry = "02:00:00:00:00:01", [SPARE_ADDRESS, "dev", "br0"]
    for _ in range(3):  # keepalived announces twice in any case, when it takes the address.
        lab.run(["ip", "neighbour", "replace", *entry, "lladdr", wrong, "nud", "stale"], check=True)
        until(lambda: wrong not in lab.run(["ip", "neighbour", "show", *entry]).stdout)


def test_a_node_joins_after_the_loss_of_the_host_that_holds_the_address(site):
    lab = site.lab
    [holder] = [host for host in HEADS if SPARE_ADDRESS in lab.sh(host, "ip address")]
    other = next(host for host in HEADS if host != holder)
    lab.cut(holder)
    write = ("label", "namespace/default", "written=yes", "--overwrite", "--request-timeout=10s")
    until(lambda: site.kubectl(*write, on=other, check=False))

    site.write(workers=["h4", "h5"])
    done = site.cluster(check=False)
    assert (done.returncode, f"{holder} cannot be reached" in done.stdout) == (1, True)
    assert "h5" in ready_nodes(site, on=other)
    refused = site.cluster("--data", f"kubernetes_version={NEWER}", check=False)
    assert "needs every control plane" in words(refused)

    lab.mend(holder)
    until(lambda: SPARE_ADDRESS not in lab.sh(holder, "ip address"))
    assert_neighbours_unlearn_a_wrong_mac(lab)
    until(lambda: list(ready_nodes(site, on=other)) == HOSTS)
    until(lambda: site.kubectl(*write, on=holder, check=False))
    assert_traffic(site, "h4", ["h5"])


def add_pod_that_may_not_be_evicted(site, node):
    site.kubectl(
        "create", "deployment", "lone", f"--image={BUSYBOX}", "--replicas=0", "--", "sleep", "1d"
    )
    pod = {"nodeSelector": {"kubernetes.io/hostname": node}, "terminationGracePeriodSeconds": 0}
    patch = {"spec": {"replicas": 1, "template": {"spec": pod}}}
    site.kubectl("patch", "deployment/lone", "--patch", json.dumps(patch))
    site.kubectl("create", "pdb", "lone", "--selector=app=lone", "--min-available=1")
    site.kubectl("rollout", "status", "deployment/lone", "--timeout=300s")


def test_an_upgrade_outlasts_kills_and_waits_for_a_job_and_a_disruption_budget(site):
    lab = site.lab
    site.run_pod("job", "h4", "until [ -e /tmp/end ]; do sleep 1; done")
    add_pod_that_may_not_be_evicted(site, "h5")
    skipping = site.cluster("--data", "kubernetes_version=1.35", check=False)
    assert "an upgrade goes one minor version at a time" in words(skipping)

    site.write(kubernetes_version=NEWER)
    # The power goes when kubeadm has replaced the first of the three manifests.
    kill_after(site, "the control plane on h1", ("h1", f"grep -q :v{NEWER} {API_SERVER}"), "h1")
    kill_after(site, "the control plane on h2", ("h2", f"test -e {STATE}/upgrading"))
    kill_after(site, "restart Node/h2", 3)
    said = words(site.cluster())

    assert f"Node/h4: its upgrade from {OLDER} to {NEWER} waits for Pod/default/job" in said
    assert f"Node/h5: its upgrade from {OLDER} to {NEWER} waits for Pod/default/lone-" in said
    assert ready_nodes(site) == dict.fromkeys(HEADS, NEWER) | {"h4": OLDER, "h5": OLDER}
    assert not any(node["spec"].get("unschedulable") for node in site.get("nodes")["items"])
    servers = site.get("pods", "-nkube-system", "-lcomponent=kube-apiserver")["items"]
    assert [pod["spec"]["containers"][0]["image"].split(":v")[1] for pod in servers] == [NEWER] * 3
    assert lab.sh("h1", f"stat -c %a {STATE}/snapshots/before-{NEWER}.db") == "600"
    assert "Nothing was changed." in site.cluster().stdout

    site.kubectl("delete", "pdb/lone")
    site.kubectl("exec", "job", "--", "touch", "/tmp/end")
    site.kubectl("wait", "pod/job", "--for=jsonpath={.status.phase}=Succeeded", "--timeout=120s")
    site.cluster()

    assert ready_nodes(site) == dict.fromkeys(HOSTS, NEWER)
    assert not any(node["spec"].get("unschedulable") for node in site.get("nodes")["items"])
    assert_traffic(site, "h4", ["h5"])
    assert_converged(site, HOSTS)
