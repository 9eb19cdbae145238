"""Make the cluster on its first host, and join the other hosts to it.

Nothing here resets a host. kubeadm keeps what an earlier attempt has made, so an attempt that did
not end is simply made again.
"""

import base64
import hashlib
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

import yaml

from mlrack.errors import MlrackError
from mlrack.kube.changes import Change
from mlrack.kube.client import Client
from mlrack.kube.objects import dig, object_stub
from mlrack.masking import register_secret

from .cluster_host import ClusterHost
from .cluster_run import ClusterRun
from .config import KubeadmConfig
from .gates import STATIC_PODS, ControlPlaneReadyGate
from .phases import PlannedWork, call_as_commands
from .restoring import plan_recovery_end, recovering_host, restore_etcd

# A control plane pulls its images between the start of a join and its last use of the token.
_TOKEN_SECONDS = 3600
#: The checks of kubeadm that fail on what an unfinished attempt has left.
_LEFTOVERS = ",".join(
    [
        *(f"FileAvailable--etc-kubernetes-manifests-{name}.yaml" for name in STATIC_PODS),
        *(f"FileAvailable--etc-kubernetes-{name}" for name in ("kubelet.conf", "pki-ca.crt")),
        "FileAvailable--etc-kubernetes-bootstrap-kubelet.conf",
        *("DirAvailable--var-lib-etcd", "DirAvailable--etc-kubernetes-manifests"),
        *(f"Port-{port}" for port in (2379, 2380, 6443, 10250, 10257, 10259)),
    ]
)
# Arguments: init or join, its configuration, the leftovers, and the arguments of `joined`.
_KUBEADM = """
    action=$1 options=
    hold_secret "$2"
    [ ! -e $state/joining ] || options=--ignore-preflight-errors=$3
    [ $action = join ] || options="$options --skip-token-print"
    shift 3
    note version "$1"
    note joining $action
    kubeadm $action --config $secret_config $options
    joined "$@"
"""
_UPLOAD = """
    hold_secret "$1"
    kubeadm init phase upload-certs --upload-certs --skip-certificate-key-print \\
        --config $secret_config
"""


def plan_init(run: ClusterRun) -> Iterator[PlannedWork]:
    if founder := run.kubeadm_init_host:
        origin = ", from the backup's snapshot of etcd" if recovering_host(run) else ""
        note = f"Kubernetes {run.version}{origin}"
        change = Change("create", f"the cluster on {founder.name}", note=note)
        yield PlannedWork([change], call_as_commands(_init_cluster, run, founder))
    yield from plan_recovery_end(run)


def plan_control_plane_joins(run: ClusterRun) -> Iterator[PlannedWork]:
    """Yield the joins of control planes. They run one at a time, as etcd takes in its members."""
    for node in run.active_nodes:
        if node.is_control_plane and not node.facts.is_member and node is not run.kubeadm_init_host:
            change = Change("create", f"Node/{node.name}", note="join as a control plane")
            yield PlannedWork([change], call_as_commands(_join_control_plane, run, node))


def plan_worker_join(run: ClusterRun, node: ClusterHost) -> Iterator[PlannedWork]:
    if not node.is_control_plane and not node.facts.is_member:
        yield PlannedWork(
            [Change("create", f"Node/{node.name}", note="join")],
            call_as_commands(_join_worker, run, node),
        )


def _init_cluster(run: ClusterRun, node: ClusterHost) -> None:
    if node not in run.active_nodes:
        raise MlrackError(f"The cluster is not made, since {node.host.name} is not ready for it.")
    config = run.config(node, run.version)
    node.run("check kubeadm's configuration", 'configure "$1"', config.for_init())
    restore_etcd(node)
    # kubeadm insists on making a token. This one is never used.
    text = config.for_init(bootstrapTokens=[{"token": _new_token(), "ttl": "1m"}])
    node.run(
        "make the cluster",
        _KUBEADM,
        "init",
        text,
        _LEFTOVERS,
        *_record_join_arguments(run, node, config),
    )
    run.refresh_facts(node)
    run.connect()


def _join_worker(run: ClusterRun, node: ClusterHost) -> None:
    config = run.config(node, run.version)
    if node.facts.exists("/etc/kubernetes/kubelet.conf") and run.site.node(node.name):
        # The kubelet has its credentials, which is all that a worker's join does.
        node.run("finish its join", 'joined "$@"', *_record_join_arguments(run, node, config))
    else:
        _run_kubeadm_join(run, node, config, None)


def _join_control_plane(run: ClusterRun, node: ClusterHost) -> None:
    client, source = run.site.cluster, run.control_planes[0]
    # kubeadm refuses a name that is taken. Preflight has seen that this Node is the host's own.
    if stale := client.get("v1", "Node", node.name):
        client.delete(stale)
    register_secret(key := secrets.token_hex(32))
    try:
        upload = run.config(source, run.version).for_init(certificateKey=key)
        source.run("share the cluster's keys", _UPLOAD, upload)
        _run_kubeadm_join(run, node, run.config(node, run.version), key)
    finally:
        with suppress(MlrackError):  # They expire after two hours in any case.
            _delete_kubeadm_certs_secret(client)
    run.refresh_facts(node)
    run.site.waiter.wait([ControlPlaneReadyGate(node.name)])


def _run_kubeadm_join(
    run: ClusterRun, node: ClusterHost, config: KubeadmConfig, certificate_key: str | None
) -> None:
    with _bootstrap_token(run) as token:
        text = config.for_join(token, _ca_key_hash(run.site.cluster), certificate_key)
        node.run(
            "join the cluster",
            _KUBEADM,
            "join",
            text,
            _LEFTOVERS,
            *_record_join_arguments(run, node, config),
        )


def _record_join_arguments(run: ClusterRun, node: ClusterHost, config: KubeadmConfig) -> list[str]:
    """Return the arguments of the shell function `joined`, which records a finished join."""
    own = (
        [config.control_plane_inputs_digest, config.cluster_config_digest]
        if node.is_control_plane
        else []
    )
    return [run.version, config.kubelet_inputs_digest, *own]


def _new_token() -> str:
    secret = secrets.token_hex(8)
    register_secret(secret)
    return f"{secrets.token_hex(3)}.{secret}"


@contextmanager
def _bootstrap_token(run: ClusterRun) -> Iterator[str]:
    """Yield a bootstrap token for one join, then delete it. If the run is killed, it expires."""
    token = _new_token()
    name, secret = token.split(".")
    now = time.time() + run.control_planes[0].facts.clock_offset_bounds[0]
    end = datetime.fromtimestamp(now + _TOKEN_SECONDS, UTC)
    obj = object_stub("v1", "Secret", f"bootstrap-token-{name}", "kube-system")
    fields = {
        "token-id": name,
        "token-secret": secret,
        "expiration": f"{end:%Y-%m-%dT%H:%M:%SZ}",
        "usage-bootstrap-authentication": "true",
        "usage-bootstrap-signing": "true",
        "auth-extra-groups": "system:bootstrappers:kubeadm:default-node-token",
    }
    run.site.cluster.create({**obj, "type": "bootstrap.kubernetes.io/token", "stringData": fields})
    try:
        yield token
    finally:
        with suppress(MlrackError):
            run.site.cluster.delete(obj)


def _delete_kubeadm_certs_secret(client: Client) -> None:
    if uploaded := client.get("v1", "Secret", "kubeadm-certs", "kube-system"):
        client.delete(uploaded)
        for owner in dig(uploaded, "metadata", "ownerReferences", default=[]):
            client.delete(object_stub("v1", "Secret", owner["name"], "kube-system"))


def _ca_key_hash(client: Client) -> str:
    """Return the hash of the CA's public key, by which a joining host knows the cluster."""
    from cryptography import x509  # Imported here because it is slow to import.
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

    info = client.get("v1", "ConfigMap", "cluster-info", "kube-public")
    if not (text := dig(info, "data", "kubeconfig")):
        remedy = "Run `kubeadm init phase bootstrap-token` on a control plane."
        raise MlrackError("The ConfigMap kube-public/cluster-info is gone.", remedy)
    pem = yaml.safe_load(text)["clusters"][0]["cluster"]["certificate-authority-data"]
    key = x509.load_pem_x509_certificate(base64.b64decode(pem)).public_key()
    public = key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    return f"sha256:{hashlib.sha256(public).hexdigest()}"
