"""Keep the control planes as the settings describe them, and renew their certificates.

A changed file, a changed setting and a certificate near its end all have one remedy: kubeadm writes
the host's certificates and manifests again, and its static pods restart.
"""

import re
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress

from mlrack.errors import MlrackError
from mlrack.kube.changes import Change
from mlrack.kube.wait import PATIENCE
from mlrack.operations.etcd import UnrecognisedEtcdSetup, local_members

from .cluster_host import ClusterHost
from .cluster_run import ClusterRun
from .config import KubeadmConfig
from .gates import WRITTEN, ControlPlaneReadyGate
from .layout import STATE
from .phases import PlannedWork, call_as_commands

_PKI = "/etc/kubernetes/pki"
#: The files that kubeadm can make again, without the suffix of a certificate or its key.
_REPLACEABLE = re.compile(r"(?!.*[/-](ca|sa)\.)(.*)\.(crt|key)|.*\.conf")
# Arguments: the configuration, the pods' patch, and the files to make anew.
_REWRITE = """
    # kubeadm would replace a lost authority with a new one, and lost data with a new cluster.
    for path in $pki/ca.crt $pki/ca.key $pki/sa.key $pki/front-proxy-ca.crt \\
        $pki/front-proxy-ca.key $pki/etcd/ca.crt $pki/etcd/ca.key /var/lib/etcd/member; do
        [ -s $path ] || fail "$path is gone. Restore it, or retire this node and join it again"
    done
    mkdir -p $state/patches || exit
    for name in etcd kube-apiserver kube-controller-manager kube-scheduler; do
        echo "$2" >$state/patches/$name+merge.json || exit
    done
    configure "$1"
    shift 2
    set_aside /etc/kubernetes/manifests "$@"
    rm -f -- "$@"
    kubeadm init phase certs all --config $config
    for name in admin controller-manager scheduler; do
        kubeadm init phase kubeconfig $name --config $config
    done
    kubeadm certs renew all --config $config
    kubeadm init phase etcd local --config $config
    kubeadm init phase control-plane all --config $config
"""
_SHARE = """
    configure "$1"
    kubeadm init phase upload-config all --config $config
    kubeadm init phase addon kube-proxy --config $config
    receipt shared-config "$2"
"""


def plan_control_plane_repairs(run: ClusterRun) -> Iterator[PlannedWork]:
    due = {
        node.name: changes
        for node in _repairable_control_planes(run)
        if (changes := list(_control_plane_changes(run, node)))
    }
    if due:
        nodes = [node for node in _repairable_control_planes(run) if node.name in due]
        yield PlannedWork(
            [change for each in due.values() for change in each],
            call_as_commands(_rewrite_control_planes, run, nodes),
        )
    if run.control_planes and not run.site.has_cluster:
        yield PlannedWork([Change("wait", "the API server")], call_as_commands(run.connect))
    for node in _repairable_control_planes(run):
        config = _config_for_running_version(run, node)
        # In the middle of an upgrade, this host's version would replace the cluster's.
        is_shared = node.facts.receipt("shared-config").inputs == config.cluster_config_digest
        if not is_shared and len(set(run.running_versions)) == 1:
            change = Change("change", f"the cluster's copy of the configuration of {node.name}")
            yield PlannedWork([change], call_as_commands(_upload_configuration, run, node, config))


def require_etcd_quorum_without(node: ClusterHost) -> None:
    """Raise if a restart of the host's etcd member would cost a healthy etcd its quorum.

    Another member gets time to come back, since this run may just have restarted it.
    """
    deadline = time.monotonic() + PATIENCE
    while ill := _ill_members_that_quorum_needs(node):
        if time.monotonic() > deadline:
            raise MlrackError(
                f"The control plane on {node.name} is left as it is: etcd would lose its "
                f"quorum during the restart, since it is not healthy on {', '.join(ill)}.",
                "Bring that member back, or retire its node. Then run again.",
            )
        time.sleep(2)


def _ill_members_that_quorum_needs(node: ClusterHost) -> list[str]:
    """Return the unhealthy members of etcd, if it has no quorum without them and this host.

    With one or two members, any restart interrupts the API for some seconds, and is allowed.
    """
    with suppress(UnrecognisedEtcdSetup):
        for local in (each for each in local_members(node.host) if not each.why_unhealthy()):
            own_id, members = local.own_id_and_members()
            others = [member for member in members if member.votes and member.id != own_id]
            ill = [member.name for member in others if local.why_unhealthy(member)]
            if len(others) > 1 and len(others) - len(ill) <= (len(others) + 1) // 2:
                return ill
    return []


def _repairable_control_planes(run: ClusterRun) -> list[ClusterHost]:
    """Return the run's control planes, except one whose files an upgrade is replacing."""
    return [
        n
        for n in run.control_planes
        if n in run.active_nodes and not n.facts.state_file_text("upgrading")
    ]


def _config_for_running_version(run: ClusterRun, node: ClusterHost) -> KubeadmConfig:
    return run.config(node, node.facts.control_plane_version or run.version)


def _control_plane_changes(run: ClusterRun, node: ClusterHost) -> Iterator[Change]:
    receipt, name = node.facts.receipt("control-plane"), node.host.name
    yield from (Change("change", f"{name}:{path}") for path in receipt.changed)
    if receipt.inputs != _config_for_running_version(run, node).control_plane_inputs_digest:
        yield Change("change", f"{name}:the control plane's configuration")
    if ends := node.facts.certificates_to_renew.values():
        note = f"renew them, since one expires on {min(ends):%Y-%m-%d}"
        yield Change("replace", f"{name}:the certificates", note=note)


def _rewrite_control_planes(run: ClusterRun, nodes: list[ClusterHost]) -> None:
    """Write the control planes' manifests and certificates again, waiting for each in turn.

    If no API server answers, all hosts go first, since each may need the others for its quorum.
    """
    written, unproven = secrets.token_hex(4), []
    patch = f'{{"metadata": {{"annotations": {{"{WRITTEN}": "at-{written}"}}}}}}'
    # A host with a damaged file may be down, and the others cannot restart without it.
    nodes = sorted(nodes, key=lambda node: not node.facts.receipt("control-plane").changed)
    for node in nodes:
        require_etcd_quorum_without(node)
        text = _config_for_running_version(run, node).for_init(
            patches={"directory": f"{STATE}/patches"}
        )
        node.run(
            "write the control plane's files", _REWRITE, text, patch, *_files_to_recreate(run, node)
        )
        unproven.append(node)
        if run.site.has_cluster or node is nodes[-1]:
            run.connect()
            while unproven:
                _record_files_once_ready(run, unproven.pop(), f"at-{written}")


def _record_files_once_ready(run: ClusterRun, node: ClusterHost, manifest_annotation: str) -> None:
    """Record a control plane's files once its pods are ready, so no run skips a broken host."""
    run.site.waiter.wait([ControlPlaneReadyGate(node.name, manifest_annotation)])
    inputs = _config_for_running_version(run, node).control_plane_inputs_digest
    node.run("record its files", 'control_plane_receipt "$1"', inputs)
    run.refresh_facts(node)


def _files_to_recreate(run: ClusterRun, node: ClusterHost) -> Iterator[str]:
    """Yield the control plane's files that a certificate renewal would not put right."""
    receipt = node.facts.receipt("control-plane")
    is_reconfigured = (
        receipt.inputs != _config_for_running_version(run, node).control_plane_inputs_digest
    )
    for path in [*receipt.changed, *([f"{_PKI}/apiserver.crt"] if is_reconfigured else [])]:
        if match := _REPLACEABLE.fullmatch(path):
            yield from [f"{match[2]}.crt", f"{match[2]}.key"] if match[2] else [path]


def _upload_configuration(run: ClusterRun, node: ClusterHost, config: KubeadmConfig) -> None:
    node.run("upload its configuration", _SHARE, config.for_init(), config.cluster_config_digest)
    run.refresh_facts(node)
