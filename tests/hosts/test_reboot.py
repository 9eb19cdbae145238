from contextlib import ExitStack
from functools import partial

import pytest

from mlrack.kube.objects import annotations, dig, is_condition_true
from mlrack.sandbox.hosts import simulate_gpu_toolkit_start
from tests.support.clusters import eventually, mlrack_writes
from tests.support.deploying import finish
from tests.support.etcd import Etcd
from tests.support.host_runs import load_nouveau, replace_program
from tests.support.racks import Rack
from tests.support.sshd import SshHosts

REBOOT = "systemctl reboot"
GPU_NODES = ("--limit", "gpu_nodes")
THREE_MEMBERS = {"gpu-1": "kubeadm", "gpu-2": "kubespray", "gpu-3": "k3s"}
BUDGET = {"minAvailable": 1, "selector": {"matchLabels": {"app": "job"}}}
POD = {"nodeName": "gpu-1", "containers": [{"name": "job", "image": "example.com/job:1"}]}


def cordoned(rack):
    nodes = rack.client.list("v1", "Node")
    return [node["metadata"]["name"] for node in nodes if dig(node, "spec", "unschedulable")]


def rebooted(rack):
    return [name for name, host in rack.hosts.items() if REBOOT in host.logged_commands()]


def said(done):
    return " ".join(done.output.split())


def read_until(process, text):
    assert any(text in line for line in process.stderr), f"it ended without saying {text!r}"


def hold_reboot(host):
    """Its `systemctl reboot` then only makes the file that this gives."""
    host.install("real", "systemctl")
    replace_program(host, "systemctl", '[ "$1" = reboot ] && : >/tmp/going-down || real "$@"')
    return host.path("/tmp/going-down")


def report_boot(rack, name, boot_id):
    node = rack.client.get("v1", "Node", name)
    rack.client.patch(node, {"status": {"nodeInfo": {"bootID": boot_id}}}, subresource="status")


@pytest.fixture
def create(rack_sandbox):
    """Creates objects in `default`, and removes them and every cordon afterwards."""
    client, made = rack_sandbox.client(), []

    def make(api, kind, spec):
        metadata = {"generateName": "job-", "namespace": "default"}
        obj = {"apiVersion": api, "kind": kind, "metadata": metadata, "spec": spec}
        made.append(client.create(obj))
        return made[-1]

    yield make
    for obj in made:
        client.delete(obj)
    for node in client.list("v1", "Node"):
        lifted = {"annotations": {"mlrack/cordoned": None}}
        client.patch(node, {"metadata": lifted, "spec": {"unschedulable": None}})
        client.patch(node, {"status": {"nodeInfo": {"bootID": ""}}}, subresource="status")
    eventually(lambda: not client.list("v1", "Pod", "default"))


@pytest.fixture
def with_etcd(rack_sandbox, create, tmp_path):
    """Makes a rack and its etcd, from host name -> installer. Those hosts are due a reboot."""
    with ExitStack() as stack:

        def make(installers):
            etcd = stack.enter_context(Etcd(tmp_path / "etcd", installers))
            ssh_hosts = stack.enter_context(SshHosts(tmp_path / "ssh"))
            ssh_hosts.add = partial(ssh_hosts.add, relay=etcd.relay)
            rack = Rack(rack_sandbox, ssh_hosts)
            for name, installer in installers.items():
                etcd.place(rack[name], installer)
                simulate_gpu_toolkit_start(rack[name])
                load_nouveau(rack[name])
            etcd.until("endpoint", "health")
            return rack, etcd

        yield make


def start_job(rack, create, **spec):
    spec |= {**POD, "nodeName": None, "nodeSelector": {"kubernetes.io/hostname": "gpu-1"}}
    template = {"metadata": {"labels": {"app": "job"}}, "spec": spec}
    create(
        "apps/v1", "ReplicaSet", {"selector": {"matchLabels": {"app": "job"}}, "template": template}
    )
    eventually(
        lambda: any(
            is_condition_true(pod, "Ready") for pod in rack.client.list("v1", "Pod", "default")
        )
    )
    return rack.pods("job")["gpu-1"]


def test_a_reboot_is_only_reported_unless_it_is_allowed(rack):
    load_nouveau(rack["gpu-1"])
    before, _, after = said(rack.converge(*GPU_NODES)).partition("Held back:")
    assert "A reboot is due" in before
    assert after.startswith(" gpu-1:the GPUs: they wait for a reboot") and "node reboot" in after
    assert rebooted(rack) == cordoned(rack) == []


def test_allowed_reboots_follow_a_drain_one_node_at_a_time(rack, create):
    job = start_job(rack, create)
    for name in ("gpu-1", "gpu-2"):
        load_nouveau(rack[name])
    seen = len(mlrack_writes(rack.sandbox))
    rack.converge(*GPU_NODES, allow_reboot=True)
    assert rebooted(rack) == ["gpu-1", "gpu-2"] and cordoned(rack) == []
    assert "nouveau" not in rack["gpu-1"].read("/proc/modules")
    assert job not in rack.pods("job").values()
    writes = mlrack_writes(rack.sandbox)[seen:]
    nodes = [write.rpartition("/")[2] for write in writes if "/nodes/" in write]
    assert sorted(nodes) == ["gpu-1", "gpu-1", "gpu-2", "gpu-2"] and nodes[0] == nodes[1]
    assert not [write for write in writes if write.startswith("delete") and "/pods/" in write]


def test_a_pod_that_tolerates_the_cordon_is_evicted_once(rack, create):
    job = start_job(rack, create, tolerations=[{"operator": "Exists"}])
    load_nouveau(rack["gpu-1"])
    seen = len(mlrack_writes(rack.sandbox))
    with rack.sandbox.paused():  # So that the successor is there before the first has stopped.
        process = rack.start_deploy("--limit", "gpu-1", allow_reboot=True)
        successor = eventually(lambda: (uid := rack.pods("job").get("gpu-1")) != job and uid)
    done = finish(process)
    assert done.returncode == 0, done.output
    assert rebooted(rack) == ["gpu-1"] and rack.pods("job") == {"gpu-1": successor}
    assert sum("/default/pods/" in write for write in mlrack_writes(rack.sandbox)[seen:]) == 1


def test_a_disruption_budget_holds_off_the_reboot(rack, create):
    job = start_job(rack, create)
    create("policy/v1", "PodDisruptionBudget", BUDGET)
    load_nouveau(rack["gpu-1"])
    done = rack.deploy("--limit", "gpu-1", allow_reboot=True, wait_timeout=1)
    assert done.returncode != 0 and "disruption budget" in done.output
    assert rebooted(rack) == cordoned(rack) == [] and rack.pods("job") == {"gpu-1": job}


def test_a_pod_that_nothing_would_restart_is_never_evicted(rack, create):
    pod = create("v1", "Pod", POD)
    load_nouveau(rack["gpu-1"])
    done = rack.deploy("--limit", "gpu-1", allow_reboot=True)
    assert (
        done.returncode != 0 and f"would lose Pod/default/{pod['metadata']['name']}" in done.output
    )
    assert rebooted(rack) == cordoned(rack) == []


def test_a_running_job_holds_off_the_reboot(rack, create):
    rack.sandbox.set_faults(pods={"job-": "Running"})
    create("batch/v1", "Job", {"template": {"spec": {**POD, "restartPolicy": "Never"}}})
    [pod] = eventually(lambda: rack.client.list("v1", "Pod", "default"))
    load_nouveau(rack["gpu-1"])
    done = rack.deploy("--limit", "gpu-1", allow_reboot=True)
    assert done.returncode != 0 and "belongs to a running job" in done.output
    assert rebooted(rack) == cordoned(rack) == [] and rack.client.reread(pod)
    rack.sandbox.set_faults()


def test_the_run_after_an_interrupted_reboot_lifts_only_our_cordon(rack, create):
    host = rack["gpu-1"]
    rack.client.patch(rack.client.get("v1", "Node", "gpu-2"), {"spec": {"unschedulable": True}})
    load_nouveau(host)
    going_down = hold_reboot(host)
    process = rack.start_deploy("--limit", "gpu-1", allow_reboot=True)
    eventually(going_down.exists)
    process.terminate()
    finish(process)
    assert cordoned(rack) == ["gpu-1", "gpu-2"]

    host.write("/proc/modules", "")
    load_nouveau(rack["gpu-2"])
    # A node stays Ready for most of a minute after its kubelet has gone.
    report_boot(rack, "gpu-1", "the-old-boot")
    process = rack.start_deploy(*GPU_NODES, allow_reboot=True)
    read_until(process, "its kubelet has not reported since the reboot")
    assert cordoned(rack) == ["gpu-1", "gpu-2"] and rebooted(rack) == []
    report_boot(rack, "gpu-1", "boot-of-gpu-1")
    assert finish(process).returncode == 0
    assert rebooted(rack) == cordoned(rack) == ["gpu-2"]
    assert "mlrack/cordoned" not in annotations(rack.client.get("v1", "Node", "gpu-1"))


def test_a_host_that_does_not_come_back_stays_cordoned_and_spares_the_next(rack, create):
    for name in ("gpu-1", "gpu-2"):
        load_nouveau(rack[name])
        hold_reboot(rack[name])
    done = rack.deploy(*GPU_NODES, allow_reboot=True, reboot_timeout=1)
    assert done.returncode != 0
    operations, _, verdict = done.output.partition("Failed: ")
    assert operations.count("did not come back within 1 s") == 1 and "did not come back" in verdict
    assert "was left as it is" in done.output and len(cordoned(rack)) == 1

    (away,) = cordoned(rack)
    rack[away].stop()
    done = rack.deploy(*GPU_NODES, allow_reboot=True, reboot_timeout=1)
    assert f"because {away} is still cordoned" in done.output and cordoned(rack) == [away]


def test_with_an_etcd_member_down_no_other_is_rebooted(with_etcd):
    rack, etcd = with_etcd(THREE_MEMBERS)
    etcd.stop("gpu-3")
    before = rack.files(), mlrack_writes(rack.sandbox)
    done = rack.deploy(*GPU_NODES, allow_reboot=True)
    assert done.returncode != 0
    assert "etcd needs 2 of its 3 members, and would have 1" in said(done)
    assert "gpu-3 (curl:" in said(done)
    assert "gpu-3 Cannot tell whether etcd would keep its quorum" in said(done)
    assert (rack.files(), mlrack_writes(rack.sandbox)) == before


def test_an_etcd_member_that_fails_during_the_drain_stops_the_reboot(with_etcd, create):
    rack, etcd = with_etcd(THREE_MEMBERS)
    start_job(rack, create)
    budget = create("policy/v1", "PodDisruptionBudget", BUDGET)
    process = rack.start_deploy("--limit", "gpu-1", allow_reboot=True)
    read_until(process, "draining gpu-1")
    etcd.stop("gpu-2")
    rack.client.delete(budget)
    assert "gpu-1 was not rebooted. etcd needs 2 of its 3" in finish(process).output
    assert rebooted(rack) == cordoned(rack) == []


def test_the_next_host_waits_for_the_etcd_member_of_the_last(with_etcd):
    rack, etcd = with_etcd(THREE_MEMBERS)
    going_down = {name: hold_reboot(rack[name]) for name in THREE_MEMBERS}
    process = rack.start_deploy(*GPU_NODES, allow_reboot=True)
    (first,) = eventually(lambda: [name for name, file in going_down.items() if file.exists()])
    etcd.stop(first)
    for name in THREE_MEMBERS:
        rack[name].install("systemctl", "systemctl")
    rack[first].write("/proc/modules", "")
    rack[first].write("/proc/sys/kernel/random/boot_id", "new\n")
    read_until(process, f"for etcd on {first}")
    assert cordoned(rack) == [first] and rebooted(rack) == []
    etcd.start(first)
    done = finish(process)
    assert done.returncode == 0, done.output
    assert cordoned(rack) == [] and {first, *rebooted(rack)} == set(THREE_MEMBERS)


def test_etcds_only_member_is_rebooted_with_a_warning(with_etcd):
    rack, etcd = with_etcd({"gpu-1": "rke2"})
    etcd.until("member", "add", "has-no-vote", "--learner", "--peer-urls=http://127.0.0.1:1")
    done = rack.converge("--limit", "gpu-1", allow_reboot=True)
    assert "the cluster's API is down during its reboot" in said(done)
    assert rebooted(rack) == ["gpu-1"]


def test_two_etcd_members_and_those_that_cannot_be_asked_are_refused(with_etcd):
    rack, _ = with_etcd({"gpu-1": "kubeadm", "gpu-2": "kubeadm"})
    rack["gpu-2"].path("/usr/bin/curl").unlink()
    load_nouveau(rack["gpu-3"])
    rack["gpu-3"].write("/proc/net/tcp", "   0: 0B0200C0:094C 00000000:0000 0A 00000000:00000000\n")
    done = rack.deploy(*GPU_NODES, allow_reboot=True)
    assert "gpu-1 It runs one of etcd's two members" in said(done)
    assert "curl is not installed" in said(done) and "port 2380 is open" in said(done)
    assert done.returncode != 0 and rebooted(rack) == cordoned(rack) == []
