"""The literal pyinfra command against real sshd hosts, as a user with sudo."""

import json

from mlrack.kube.objects import is_condition_true
from tests.support.clusters import eventually, mlrack_writes
from tests.support.crio_configs import RUN, STOCK, hooks_dir_of
from tests.support.deploying import BIN, finish
from tests.support.host_runs import files_of
from tests.support.lab import running_pod
from tests.support.nodes import cordoned

RESTART = "systemctl restart crio"
HAND_EDIT = f'[crio.runtime]\nhooks_dir = ["{RUN}"]\n'
TOOLKIT, VALIDATOR = "nvidia-container-toolkit-daemonset", "nvidia-operator-validator"
FOLDER = "/opt/local-path-provisioner"
AGAIN = """
from pyinfra.operations import server
from mlrack.operations import inotify
from mlrack.tasks import hosts

hosts.inotify()
inotify.minimums(name="The same again")
server.shell(name="Undo", commands="rm /etc/sysctl.d/*", _sudo=True)
inotify.minimums(name="After the undoing")
"""


def is_prepared(host):
    raised = host.read("/proc/sys/fs/inotify/max_user_instances") == "1280\n"
    return raised and host.path(FOLDER).is_dir()


def test_a_mixed_inventory_converges_and_a_second_run_changes_nothing(rack):
    rack["gpu-1"].write("/etc/crio/crio.conf", HAND_EDIT)
    rack.converge()
    assert all(map(is_prepared, rack.hosts.values()))
    assert hooks_dir_of(rack["gpu-1"]) == [RUN, STOCK]
    assert hooks_dir_of(rack["gpu-3"]) == [STOCK, RUN]
    assert rack["worker-1"].path(f"{FOLDER}/.labelled").exists()
    for name, host in rack.hosts.items():
        restarts = [command for command in host.logged_commands() if "systemctl" in command]
        assert restarts == [RESTART] * (name in ("gpu-1", "gpu-3"))
        assert host.path("/boot/initramfs").exists() == name.startswith("gpu-")
    # One survey, and one command for each change. cri-o's restart takes two, and a survey before
    # it and after it.
    trips = {name: host.round_trips() for name, host in rack.hosts.items()}
    assert trips == {"cp-1": 3, "worker-1": 3, "gpu-1": 8, "gpu-2": 4, "gpu-3": 8}

    files, writes = rack.files(), mlrack_writes(rack.sandbox)
    assert rack.converge().changed == []
    assert (rack.files(), mlrack_writes(rack.sandbox)) == (files, writes)
    assert {host.round_trips() - trips[name] for name, host in rack.hosts.items()} == {1}


def test_an_operation_sees_what_earlier_ones_have_done_to_the_host(rack, tmp_path):
    (file := tmp_path / "again.py").write_text(AGAIN)
    rack.deploy_file = file
    changed = rack.converge("--limit", "gpu-2").changed
    assert changed == ["inotify | Raise the limits", "Undo", "After the undoing"]
    assert rack["gpu-2"].path("/etc/sysctl.d/99-mlrack-inotify.conf").exists()


def test_a_dry_run_shows_the_diff_and_no_password_and_changes_nothing(rack):
    rack["gpu-1"].write("/etc/crio/crio.conf", f'{HAND_EDIT}default_env = ["KEY=hunter2"]\n')
    config = rack["gpu-2"].read("/etc/containerd/config.toml")
    rack["gpu-2"].write("/etc/containerd/config.toml", f'{config}password = "hunter2"\n')
    files, writes = rack.files(), mlrack_writes(rack.sandbox)
    command = (BIN / "pyinfra", rack.inventory, "deploy.py", "--dry", "--diff", "-vvv", "--debug")
    done = finish(rack.start(*command))
    assert done.returncode == 0, done.output
    assert "gpu-1:/etc/crio/crio.conf.d/99-mlrack-hooks.conf" in done.output
    assert f"hooks_dir: {json.dumps([RUN])} -> {json.dumps([RUN, STOCK])}" in done.output
    for secret in ("hunter2", b"hunter2".hex(" ")):
        assert secret not in done.output
    assert (rack.files(), mlrack_writes(rack.sandbox)) == (files, writes)


def test_a_limit_to_one_gpu_node_touches_no_other_host_and_no_component(rack):
    files = rack.files()
    done = rack.converge("--limit", "gpu-1", kueue_enabled=True)
    assert hooks_dir_of(rack["gpu-1"]) == [STOCK, RUN]
    assert [name for name, now in rack.files().items() if now != files[name]] == ["gpu-1"]
    assert rack["gpu-2"].round_trips() == 0
    assert "only host steps run" in done.output
    assert rack.client.get("v1", "Namespace", "kueue-system") is None


def test_a_limit_with_a_control_plane_host_runs_the_cluster_steps(rack):
    rack.client.delete(rack.client.get("storage.k8s.io/v1", "StorageClass", "local-path"))
    rack.converge("--limit", "control_plane")
    assert rack.client.get("storage.k8s.io/v1", "StorageClass", "local-path")
    assert [name for name, host in rack.hosts.items() if is_prepared(host)] == ["cp-1"]


def test_an_unreachable_worker_is_reported_and_the_rest_converge(rack):
    rack["worker-1"].stop()
    rack.client.delete(rack.client.get("storage.k8s.io/v1", "StorageClass", "local-path"))
    done = rack.deploy()
    assert done.returncode != 0
    assert "[worker-1] Could not connect" in done.output
    assert [name for name, host in rack.hosts.items() if not is_prepared(host)] == ["worker-1"]
    assert rack.client.get("storage.k8s.io/v1", "StorageClass", "local-path")


def test_all_problems_of_the_hosts_stop_the_run_before_any_change(rack):
    rack["gpu-1"].write("/etc/crio/crio.conf", "[crio.runtime")
    rack["worker-1"].allow_sudo(False)
    rack["gpu-2"].allow_sudo(password="never given")
    files = rack.files()
    done = rack.deploy()
    text = " ".join(done.output.split())
    assert done.returncode != 0
    for expected in ("/etc/crio/crio.conf", "root on worker-1", "root on gpu-2"):
        assert expected in text
    assert rack.files() == files


def test_a_sudo_password_and_awkward_text_stay_text(rack):
    folder, password = "/srv/a 'b' \"c\" $(: >ran)\nd", "it's $(: >ran)"
    host = rack["worker-1"]
    host.allow_sudo(password=password)
    host.data["_sudo_password"] = password
    storage = {"kind": "nfs", "server": "nfs.example.com", "path": "/export"}
    done = rack.converge(
        "--limit", "worker-1", "-vvv", local_path_folder=folder, shared_storage=storage
    )
    assert host.path(f"{folder}/.labelled").exists() and host.path("/usr/bin/mount.nfs").exists()
    assert not list(host.root.rglob("ran")) and "it's" not in done.output


def test_the_switches_keep_mlrack_off_a_host(rack):
    rack["gpu-1"].data.update(prepare_hosts=False, configure_runtime=False)
    before = files_of(rack["gpu-1"])
    rack.converge("--limit", "gpu_nodes")
    assert files_of(rack["gpu-1"]) == before and is_prepared(rack["gpu-3"])


def test_only_a_stuck_validator_on_a_restarted_node_is_restarted(rack):
    before = rack.pods(VALIDATOR)
    pods = rack.client.list("v1", "Pod", labels=f"app={VALIDATOR}")
    stuck = [pod for pod in pods if pod["spec"]["nodeName"] != "gpu-3"]
    rack.sandbox.set_faults(pods={pod["metadata"]["name"]: "CrashLoopBackOff" for pod in stuck})
    try:
        for pod in stuck:
            name = pod["metadata"]["name"], pod["metadata"]["namespace"]
            eventually(
                lambda name=name: (
                    not is_condition_true(rack.client.get("v1", "Pod", *name), "Ready")
                )
            )
        rack.converge("--limit", "gpu_nodes")
    finally:
        rack.sandbox.set_faults()
    after = rack.pods(VALIDATOR)
    assert [node for node in before if after.get(node) != before[node]] == ["gpu-1"]


def test_a_wiped_nvidia_runtime_is_restored_by_that_nodes_toolkit_pod(rack):
    before = rack.pods(TOOLKIT)
    rack["gpu-2"].write("/etc/containerd/config.toml", "version = 3\n")
    client = rack.sandbox.client()
    job = running_pod(client, "train", "default", gpus=1, nodeName="gpu-2")
    assert "the repair waits for Pod/default/train" in rack.converge("--limit", "gpu_nodes").output
    assert rack.pods(TOOLKIT) == before
    client.delete(job, gracePeriodSeconds=0)

    assert "NVIDIA's runtime | Restore it" in rack.converge("--limit", "gpu_nodes").changed
    after = rack.pods(TOOLKIT)
    assert [node for node in before if after.get(node) != before[node]] == ["gpu-2"]
    assert "imports" in rack["gpu-2"].read("/etc/containerd/config.toml")
    assert not cordoned(client)


def test_a_toolkit_pod_that_would_stop_containerd_is_not_restarted(rack):
    before = rack.pods(TOOLKIT)
    rack["gpu-2"].write("/etc/containerd/config.toml", "version = 2\n")
    rack["gpu-2"].write("/etc/stand-ins/containerd-dumps", "4\n")
    rack.converge("--limit", "gpu-2")
    assert rack.pods(TOOLKIT) == before


def test_rdma_needs_cards_and_restarts_no_runtime_under_a_job(rack, upstream):
    """Files stand in for the cards."""
    client, on = rack.client, {"rdma_enabled": True, "mirror": upstream, "only": "rdma"}
    card = ("/sys/class/infiniband/mlx5_0", "/dev/infiniband/uverbs0", "/sys/module/ib_ipoib")
    limit = "/etc/systemd/system/{}.service.d/mlrack-memlock.conf"
    for path in card:
        rack["gpu-1"].write(path, "")
    said = " ".join(rack.deploy(**on).output.split())
    assert "modprobe -a ib_umad rdma_ucm" in said and "shows no card" in said

    for name in ("gpu-1", "gpu-2", "gpu-3"):
        for path in (*card, "/dev/infiniband/umad0", "/dev/infiniband/rdma_cm"):
            rack[name].write(path, "")
    job = running_pod(client, "rdma-job", "default", gpus=1, nodeName="gpu-2")
    assert "waits for Pod/default/rdma-job" in " ".join(rack.converge(**on).output.split())
    assert "LimitMEMLOCK=infinity" in rack["gpu-1"].read(limit.format("crio"))
    assert f"daemon-reload\n{RESTART}" in rack["gpu-1"].read("/var/log/commands")
    assert not rack["gpu-2"].path(limit.format("containerd")).exists()
    plugins = client.list("v1", "Pod", "kube-system", labels="name=rdma-shared-dp-ds")
    assert sorted(pod["spec"]["nodeName"] for pod in plugins) == ["gpu-1", "gpu-2", "gpu-3"]

    client.delete(job, gracePeriodSeconds=0)
    assert rack.converge(**on).changed == ["RDMA | Set the limit of locked memory"]
    assert rack["gpu-2"].path(limit.format("containerd")).exists() and not cordoned(client)
    assert rack["gpu-1"].read("/var/log/commands").count(RESTART) == 1

    rack.converge(**on | {"rdma_enabled": False})
    assert not rack["gpu-1"].path(limit.format("crio")).exists()
    assert not client.get("apps/v1", "DaemonSet", "rdma-shared-dp-ds", "kube-system")
