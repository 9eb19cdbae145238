"""The hosts' stage against real systemd, sshd, kubelet, containerd, initramfs-tools and nouveau."""

import pytest

from mlrack.kube.objects import annotations, dig, is_condition_true
from tests.support.clusters import eventually, mlrack_writes
from tests.support.deploying import finish
from tests.support.vm import NAME, ON_THE_VM, PATIENCE, PAUSE

BLACKLIST = "etc/modprobe.d/mlrack-nouveau.conf"
DROP_INS = "/etc/containerd/conf.d"
#: What `crio.hooks_dir` does with its drop-in, done to containerd.
RESTART_WITH = """
from pyinfra.api import operation
from mlrack.kube.changes import Change
from mlrack.operations import host_change, services

def apply(host):
    check = ["containerd", "config", "dump"]
    services.edit_files_and_restart(host, "containerd", {edits!r}, check)

@operation()
def restart():
    due = [Change("restart", "containerd")]
    yield from host_change.commands_for_host_plan(lambda host: host_change.HostChange(due, apply))

restart()
"""


def nouveau_is_loaded(vm):
    return "nouveau" in vm.run("cut -d' ' -f1 /proc/modules").split()


def is_cordoned(vm):
    return bool(dig(vm.node(), "spec", "unschedulable"))


def running_jobs(vm):
    pods = vm.client.list("v1", "Pod", "default")
    return [pod["metadata"]["uid"] for pod in pods if is_condition_true(pod, "Ready")]


def start_job(vm):
    pod = ON_THE_VM | {"containers": [{"name": "job", "image": PAUSE}]}
    labels = {"app": "job"}
    template = {"metadata": {"labels": labels}, "spec": pod}
    vm.client.create(
        {
            "apiVersion": "apps/v1",
            "kind": "ReplicaSet",
            "metadata": {"name": "job", "namespace": "default"},
            "spec": {"selector": {"matchLabels": labels}, "template": template},
        }
    )
    return eventually(lambda: running_jobs(vm), PATIENCE)


@pytest.fixture(scope="module")
def first_deploy(vm):
    """What was so before it. Every test starts from its result, since a boot takes minutes."""
    before = {
        "nouveau": nouveau_is_loaded(vm),
        "initramfs": vm.run("lsinitramfs /initrd.img").split(),
        "boot": vm.boot_id(),
        "jobs": start_job(vm),
    }
    vm.converge(allow_reboot=True)
    return before


def test_a_deploy_drains_reboots_into_a_new_initramfs_and_uncordons(vm, first_deploy):
    assert first_deploy["nouveau"] and BLACKLIST not in first_deploy["initramfs"]
    assert not nouveau_is_loaded(vm) and BLACKLIST in vm.run("lsinitramfs /initrd.img").split()
    assert first_deploy["boot"] != vm.boot_id() == vm.node()["status"]["nodeInfo"]["bootID"]
    assert vm.run("sysctl -n fs.inotify.max_user_instances") == "1280"

    writes = [
        write
        for write in mlrack_writes(vm.sandbox)
        if f"/nodes/{NAME}" in write or "/eviction" in write
    ]
    assert [write.rpartition("/")[2] for write in writes[:3]] == [NAME, "eviction", NAME]
    assert not is_cordoned(vm)
    assert eventually(lambda: running_jobs(vm), PATIENCE) != first_deploy["jobs"]


def test_a_second_deploy_changes_nothing(vm, first_deploy):
    def state():
        files = vm.run("find /etc /boot /opt /var/lib/mlrack -printf '%p %T@\\n'")
        return files, vm.boot_id(), mlrack_writes(vm.sandbox)

    before = state()
    assert vm.converge(allow_reboot=True) == []
    assert state() == before


def test_a_run_that_is_killed_during_the_reboot_is_finished_by_the_next(vm, first_deploy):
    vm.run("modprobe nouveau")  # A blacklist does not hold against a request by name.
    boot, console = vm.boot_id(), vm.console.stat().st_size
    process = vm.start_deploy(allow_reboot=True)
    eventually(lambda: b"Stopping" in vm.console.read_bytes()[console:], PATIENCE)
    process.kill()
    finish(process)
    assert is_cordoned(vm)

    vm.wait_for_boot(after=boot)
    boot = vm.boot_id()
    assert vm.converge(allow_reboot=True) == ["Reboot | Uncordon"]
    assert vm.boot_id() == boot == vm.node()["status"]["nodeInfo"]["bootID"]
    assert not is_cordoned(vm) and "mlrack/cordoned" not in annotations(vm.node())
    assert not nouveau_is_loaded(vm)


def test_a_containerd_that_refuses_the_toolkits_drop_in_is_brought_back(vm, first_deploy):
    vm.write(f"{DROP_INS}/99-nvidia.toml", "version = 3\n")
    assert vm.run("systemctl restart containerd || echo down") == "down"
    assert vm.converge() == ["containerd | Mend NVIDIA's drop-in"]
    assert vm.run("systemctl is-active containerd") == "active"


def test_a_runtime_that_does_not_start_with_our_drop_in_gets_its_old_one_back(vm, tmp_path):
    path, old = f"{DROP_INS}/99-mlrack.toml", "version = 2"
    vm.write(path, old)
    # Valid, so that only the start shows it: nothing can make that folder.
    edits = {path: f'{old}\nroot = "/proc/containerd"\n'}
    (tmp_path / "restart.py").write_text(RESTART_WITH.format(edits=edits))
    # As a unit has that has failed lately: the way back needs one more start than it may have.
    limit = "[Unit]\nStartLimitBurst=1\nStartLimitIntervalSec=1h\n"
    vm.write("/run/systemd/system/containerd.service.d/limit.conf", limit)
    vm.run("systemctl daemon-reload && systemctl reset-failed containerd")
    try:
        done = vm.deploy("--limit", NAME, file=tmp_path / "restart.py")
    finally:
        vm.run("rm -r /run/systemd/system/containerd.service.d && systemctl daemon-reload")
    assert "containerd did not come back from its restart" in done.output
    assert "The old configuration is back, and containerd runs" in done.output
    assert vm.run(f"cat {path}") == old and vm.run("ls -A /var/lib/mlrack/v1") == ""
    assert "Server:" in vm.run("ctr version") and done.returncode != 0
