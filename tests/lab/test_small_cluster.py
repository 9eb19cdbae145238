"""cluster.py on two bare hosts, from a bundle and a wheel. The tests share them, in this order."""

import gzip
import shutil

import pytest

from mlrack.backup.layout import ETCD, open_newest_backup
from mlrack.tasks.kubeadm.layout import PUSHED_BUNDLE
from tests.support.lab_checks import (
    CONVERGED,
    SECRET,
    STATE,
    assert_converged,
    assert_no_secret_is_left,
    assert_traffic,
    fingerprint,
    ready_nodes,
    words,
)
from tests.support.lab_images import NEWER
from tests.support.lab_site import CLUSTER, SERVER
from tests.support.lab_upkeep import FOLDER, SHARED, add_volumes, assert_bare
from tests.support.wheels import variables_to_run_from_a_wheel

#: No package has these components' programs.
WITHOUT_PROGRAMS = (
    *("gpu_operator", "local_path", "volcano", "trainer_v1", "trainer_v2", "kueue", "pipelines"),
)
OFFLINE = {
    "registry_host": "h1",
    "registry_mirror": None,
    "allow_missing_images": None,
    "excluded_images": ["nvcr.io/*"],
    **{f"{name}_enabled": False for name in WITHOUT_PROGRAMS},
}


@pytest.fixture(scope="module")
def bare_site(new_lab_site):
    return new_lab_site(2, control_plane=["h1"], workers=["h1", "h2"], **OFFLINE)


def go_offline_with_a_bundle(site):
    """Write a bundle, and then take away the server that it came from, and mlrack's cache."""
    site.share_the_tests_programs("crane")
    # The bundle gets local-path's manifest, and not its image.
    data = ("--data=local_path_enabled=true", "--data=excluded_images=nvcr.io/*,rancher/*")
    site.mlrack("bundle", "inventory", "bundle", "--images", f"--from={SERVER}", *data)
    site.write(mirror="bundle")
    site.close()
    shutil.rmtree(site.cache)


@pytest.fixture(scope="module")
def site(bare_site, tmp_path_factory):
    """The site with its cluster, which two runs have made at the same time."""
    bare_site.variables = variables_to_run_from_a_wheel(tmp_path_factory.mktemp("wheel"))
    go_offline_with_a_bundle(bare_site)
    runs = [bare_site.start(*CLUSTER, "-y") for _ in range(2)]
    bare_site.first_outputs = [bare_site.finish(run).stdout for run in runs]
    return bare_site


def refusal_on_bare_hosts(site, *arguments):
    done = site.cluster(*arguments, check=False)
    assert done.returncode == 1
    assert "nothing was changed" in done.stdout
    for host in site.lab.names:
        assert site.lab.sh(host, "ls -d /var/lib/mlrack /usr/local/bin/kube*", check=False) == ""
    return words(done)


def test_preflight_lists_what_is_wrong_with_the_hosts_and_changes_nothing(bare_site):
    lab = bare_site.lab
    own_id, first_id = (lab.sh(host, "cat /etc/machine-id") for host in ("h2", "h1"))
    lab.sh(
        "h2",
        rf"""hostname h1; echo {first_id} >/etc/machine-id
        ip route add 10.244.8.0/24 via 10.77.0.1
        mkdir -p /etc/ufw; echo ENABLED=yes >/etc/ufw/ufw.conf
        printf '#!/bin/sh\nexec /usr/bin/date -d "2 minutes" "$@"\n' >/usr/local/bin/date
        chmod +x /usr/local/bin/date""",
    )
    said = refusal_on_bare_hosts(bare_site, "--data", "api_address=10.77.0.1")
    lab.sh(
        "h2",
        f"""hostname h2; echo {own_id} >/etc/machine-id
        ip route del 10.244.8.0/24; rm -r /etc/ufw /usr/local/bin/date""",
    )

    assert "the same hostname, h1" in said
    assert f"the same machine id, {first_id}" in said
    assert "pod_cidr (10.244.0.0/16) overlaps its route to 10.244.8.0/24" in said
    assert "firewall (ufw) is active" in said
    assert "s from that of h1" in said
    assert "Another machine has 10.77.0.1" in said


def test_a_host_of_another_cluster_and_one_with_two_addresses_are_refused(bare_site):
    lab = bare_site.lab
    lab.sh("h1", "ip address add 10.78.0.11/24 dev eth0")
    lab.sh("h2", "mkdir /etc/kubernetes; echo theirs >/etc/kubernetes/kubelet.conf")
    said = refusal_on_bare_hosts(bare_site)
    lab.sh("h1", "ip address del 10.78.0.11/24 dev eth0")
    lab.sh("h2", "grep -x theirs /etc/kubernetes/kubelet.conf; rm -r /etc/kubernetes")

    assert "unclear which address the node should use" in said
    assert "10.77.0.11 on eth0, 10.78.0.11 on eth0" in said
    assert "a cluster that mlrack did not make: it has /etc/kubernetes/kubelet.conf" in said


def test_images_that_the_registry_would_lack_are_named(bare_site):
    said = refusal_on_bare_hosts(bare_site)

    assert "The registry lacks these images: quay.io/calico/cni:" in said
    assert f"registry.k8s.io/kube-apiserver:v{NEWER}" in said


def test_two_runs_at_once_make_one_cluster_with_dns_and_traffic(site):
    assert ready_nodes(site) == {"h1": NEWER, "h2": NEWER}
    assert sorted(CONVERGED in output for output in site.first_outputs) == [False, True]
    assert not site.get("node", "h1")["spec"].get("taints")
    assert_traffic(site, "h1", ["h2"])
    assert assert_no_secret_is_left(site, site.first_outputs, ["h1", "h2"])[1:] == []


def test_a_second_run_changes_nothing(site):
    assert_converged(site, ["h1", "h2"])


def test_only_a_push_over_ssh_can_write_to_the_registry(site):
    ask = (
        "curl -s -o /dev/null -w '%{http_code}' -X POST http://10.77.0.11:5100/v2/a/blobs/uploads/"
    )
    site.lab.sh("h1", "rm -r /var/lib/mlrack-registry/images/docker/*/*/repositories/docker.io")
    pushed = site.lab.sh("h1", f"cat {PUSHED_BUNDLE}; rm {PUSHED_BUNDLE}")

    assert "Pushed 1 of" in site.mlrack("bundle", "inventory", "bundle", "--push").stdout

    assert site.lab.sh("h1", f"cat {PUSHED_BUNDLE}") == pushed
    assert site.lab.sh("h2", ask) == "405"
    assert site.lab.sh("h1", "pgrep -c docker-registry") == "1"


def test_the_platform_installs_from_the_registry_alone(site):
    refused = site.deploy("--data", "local_path_enabled=true", check=False)

    assert "lacks these images: docker.io/rancher/local-path-provisioner:" in words(refused)
    site.deploy()
    assert " 0 failed" in site.mlrack("verify", "inventory").stdout
    for host in site.lab.names:
        assert "trying next host" not in site.lab.sh(host, "journalctl -u containerd")


def test_a_downgrade_and_a_new_range_are_refused(site):
    options = ("--data", "kubernetes_version=1.34.1", "--data", "pod_cidr=10.200.0.0/16")
    said = words(site.cluster(*options, check=False))

    assert f"The cluster runs {NEWER}, and Kubernetes cannot be downgraded" in said
    assert "pod_cidr 10.244.0.0/16, which cannot change to 10.200.0.0/16" in said


def test_a_node_is_repaired_under_its_job_and_upgraded_only_after_it(site):
    lab = site.lab
    site.run_pod("job", "h2", "sleep 1d")
    container = site.get("pod", "job")["status"]["containerStatuses"][0]["containerID"]
    files = "/etc/containerd/config.toml /var/lib/kubelet/config.yaml /usr/local/bin/kubectl"
    sums, other = lab.sh("h2", f"cksum {files}"), fingerprint(lab, "h1")
    # With an older version on record, the node is due for an upgrade.
    lab.sh("h2", f"for f in {files}; do echo x >>$f; done; echo 1.34.2 >{STATE}/version")
    lab.sh("h2", "systemctl stop containerd kubelet")

    said = words(site.cluster())

    assert lab.sh("h2", f"cksum {files}").splitlines()[::2] == sums.splitlines()[::2]
    assert lab.sh("h2", "tail -n 1 /var/lib/kubelet/config.yaml") != "x"
    assert f"Node/h2: its upgrade from 1.34.2 to {NEWER} waits for Pod/default/job" in said
    status = site.get("pod", "job")["status"]["containerStatuses"][0]
    assert (status["containerID"], list(status["state"])) == (container, ["running"])
    assert not site.get("node", "h2")["spec"].get("unschedulable")

    site.kubectl("delete", "pod", "job")
    assert "restart Node/h2" in words(site.cluster())
    assert lab.sh("h2", f"cat {STATE}/version") == NEWER
    assert not site.get("node", "h2")["spec"].get("unschedulable")
    assert fingerprint(lab, "h1") == other


def refusal(site, *arguments):
    done = site.mlrack(*arguments, "-y", check=False)
    assert done.returncode == 1
    return words(done)


def test_a_backup_has_etcd_and_the_keys_and_never_replaces_a_sound_etcd(site):
    site.kubectl("create", "configmap", "before-the-backup")

    assert not SECRET.search(site.mlrack("backup", "inventory", "backups").stdout)

    backup = open_newest_backup(site.folder / "backups")
    assert b"/default/before-the-backup" in gzip.decompress((backup.path / ETCD).read_bytes())
    own_key = site.lab.sh("h1", "cat /etc/kubernetes/pki/sa.key")
    assert backup.control_plane().keys["sa.key"].strip() == own_key
    assert site.lab.sh("h1", "find /var/tmp /var/lib/etcd -name 'mlrack*'") == ""
    # To this run, the API server seems to be down.
    unheard = ("--data", "kube_context=absent", "--delete-jobs")
    said = refusal(site, "cluster", "recover", "inventory", "backups", *unheard)
    assert "Its etcd has a quorum" in said


def test_a_reset_refuses_jobs_and_data_and_when_told_spares_a_mounted_share(site):
    add_volumes(site, "h2")

    said = refusal(site, "cluster", "reset", "inventory")

    assert "These are unfinished: Pod/default/reader" in said
    assert "PersistentVolumeClaim/default/data Its volume holds data" in said
    assert "No other control plane" in refusal(site, "node", "retire", "inventory", "h1")
    assert site.get("pod", "reader")["status"]["phase"] == "Running"

    site.mlrack("cluster", "reset", "inventory", "-y", "--delete-data", "--delete-jobs")

    for host in site.lab.names:
        assert_bare(site.lab, host)
    assert site.lab.sh("h1", "pgrep docker-registry || ls /var/lib/mlrack-registry") == "images"
    assert site.lab.sh("h2", f"cat {SHARED}/file; ls {FOLDER}") == "precious"
