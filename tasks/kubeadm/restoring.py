"""Restore the snapshot that `mlrack cluster recover` has put on the cluster's first host.

etcd must have its data before an API server starts. Otherwise the other nodes would see an empty
cluster, and end their pods.
"""

from collections.abc import Iterator

import yaml

from mlrack.facts.shell import run_as_root
from mlrack.kube.changes import Change
from mlrack.kube.client import Client
from mlrack.kube.history import add_run_to_history, read_history
from mlrack.kube.nodes import is_control_plane
from mlrack.kube.objects import name_of
from mlrack.templating import render_objects
from mlrack.yamlfile import dump_documents

from .cluster_host import ClusterHost
from .cluster_run import ClusterRun
from .layout import RECOVERY
from .phases import PlannedWork, call_as_commands

# kubeadm's own manifest tells which image, name and addresses etcd will have.
_PREPARE = """
    cd "$1" || exit
    [ ! -e restored ] || return 0
    systemctl stop kubelet
    mkdir -p $pki && cp -Rp pki/. $pki || exit
    kubeadm init phase certs all --config $config
    kubeadm init phase kubeconfig all --config $config
    kubeadm init phase etcd local --config $config
    mv /etc/kubernetes/manifests/etcd.yaml .
"""
# Only etcd's image has etcdutl, and a static pod runs it with either container runtime.
# Arguments: the folder, the pod, the folder of etcd's data, and the seconds to wait.
_RESTORE = """
    cd "$1" || exit
    [ ! -e restored ] || return 0
    pod=/etc/kubernetes/manifests/mlrack-etcd-restore.yaml
    logs='/var/log/pods/kube-system_mlrack-etcd-restore-*'
    rm -rf data $logs && gzip -dc etcd.db.gz >etcd.db || exit
    # The label makes it a new pod for the kubelet, which would not run an ended one again.
    printf '%s' "$2" | sed "s/^metadata:/&\\n  labels: {attempt: a$(date +%s)}/" >$pod || exit
    kubeadm init phase kubelet-start --config $config
    deadline=$(($(date +%s) + $4))
    until [ -e $logs/done/0.log ]; do
        failure=$(grep -hsE 'Error:|panic|fatal' $logs/restore/*.log | tail -n 1)
        [ "$(date +%s)" -lt $deadline ] || failure="it has not run. See journalctl -u kubelet"
        [ -z "$failure" ] || { rm -f $pod; fail "$failure"; }
        sleep 1
    done
    rm -rf $pod etcd.db "$3/member" && mkdir -p -m 700 "$3" && mv data/member "$3" || exit
    sync -f "$3" && : >restored
"""


def restore_etcd(node: ClusterHost) -> None:
    """Give the host the cluster's keys and etcd's data, if a recovery is staged on it."""
    if not node.facts.exists(RECOVERY):
        return
    node.run("put the cluster's keys back", _PREPARE, RECOVERY)
    manifest = run_as_root(node.host, 'cat "$1/etcd.yaml"', RECOVERY).lines
    [etcd] = yaml.safe_load("\n".join(manifest))["spec"]["containers"]
    flags = dict(flag.removeprefix("--").partition("=")[::2] for flag in etcd["command"])
    template = "kubeadm/etcd-restore.yaml.j2"
    pod = dump_documents(
        render_objects(template, image=etcd["image"], flags=flags, folder=RECOVERY)
    )
    timeout = str(node.settings.wait_timeout)
    node.run("restore etcd's snapshot", _RESTORE, RECOVERY, pod, flags["data-dir"], timeout)


def recovering_host(run: ClusterRun) -> ClusterHost | None:
    """Return the host on which a recovery is staged and has not ended."""
    return next((node for node in run.nodes if node.facts.exists(RECOVERY)), None)


def plan_recovery_end(run: ClusterRun) -> Iterator[PlannedWork]:
    if node := recovering_host(run):
        note = "delete any other control plane that the backup still has"
        change = Change("change", "the list of nodes", note=note)
        yield PlannedWork([change], call_as_commands(_end_recovery, run, node))


def _end_recovery(run: ClusterRun, node: ClusterHost) -> None:
    run.connect()
    client = run.site.cluster
    for obj in client.list("v1", "Node"):
        if is_control_plane(obj) and name_of(obj) != node.name:
            client.delete(obj)
    for other in run.active_nodes:
        # It has joined since the backup, and a kubelet registers its node only when it starts.
        if other.facts.is_member and not client.get("v1", "Node", other.name):
            other.run("restart the kubelet", "systemctl restart kubelet")
    _record_that_the_backup_succeeded(client)
    node.run("delete the staged backup", 'rm -rf "$1"', RECOVERY)
    run.refresh_facts(node)


def _record_that_the_backup_succeeded(client: Client) -> None:
    """Finish the backup's entry in the history, which its own snapshot shows as still running."""
    restored = [entry for entry in read_history(client) if entry["command"] != "cluster"]
    if restored and restored[-1]["command"] == "backup":
        add_run_to_history(client, restored[-1] | {"success": True})
