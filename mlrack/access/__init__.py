"""Connect to the cluster that the `kubeconfig` setting or a control-plane host names."""

from collections.abc import Sequence

from pyinfra.api.host import Host

from mlrack.access.matching import match_nodes
from mlrack.errors import MlrackError
from mlrack.kube.client import Client
from mlrack.settings import Settings

__all__ = ["connect", "match_nodes"]

_RANCHER = ("/etc/rancher/k3s/k3s.yaml", "/etc/rancher/rke2/rke2.yaml")
#: Where kubeadm, k3s and RKE2 keep the administrator's kubeconfig.
ADMIN_KUBECONFIGS = ("/etc/kubernetes/admin.conf", *_RANCHER)
_SEPARATOR = "#mlrack-file "
_READ = f"""
for file; do
    [ -e "$file" ] || continue
    echo "{_SEPARATOR}$file"
    cat "$file" || return
    echo
done
"""


def connect(settings: Settings, control_plane_hosts: Sequence[Host]) -> Client:
    if settings.kubeconfig:
        return Client.from_kubeconfig(settings.kubeconfig, settings.kube_context)
    if not control_plane_hosts:
        raise MlrackError(
            "The inventory does not say which cluster to use.",
            "List a host in the group `control_plane`, or set `kubeconfig`. "
            "inventory/local.py uses the kubeconfig that kubectl would.",
        )
    from mlrack.access import tunnel
    from mlrack.kube.api.kubeconfig import parse_kubeconfig

    # Hosts that are already connected come first, since they cannot cost a connection timeout.
    hosts = sorted(control_plane_hosts, key=lambda host: not host.connected)
    reasons = []
    for host in hosts:
        try:
            tunnel.ensure_connected(host)
            found = _read_admin_kubeconfigs(host)
        except MlrackError as error:
            reasons.append(f"{error.cause} {error.remedy}".strip())
            continue
        # A kubeconfig left by an earlier distribution does not answer, so each one is tried.
        for path, text in found.items():
            try:
                connection = parse_kubeconfig(text, f"{host.name}:{path}", settings.kube_context)
                return tunnel.client_on_first_working_route(connection, host, hosts)
            except MlrackError as error:
                reasons.append(error.cause)
    raise MlrackError(
        "The cluster cannot be reached through any control-plane host:\n"
        + "\n".join(f"  {r}" for r in reasons),
        "Fix one of these, or set `kubeconfig` to a file that works from this machine. If "
        "cluster.py made the cluster and etcd's data is lost, run `mlrack cluster recover`.",
    )


def _read_admin_kubeconfigs(host: Host) -> dict[str, str]:
    from mlrack.facts.shell import run_as_root

    output = run_as_root(host, _READ, *ADMIN_KUBECONFIGS)
    if not output.ok:
        raise MlrackError(f"Cannot read the kubeconfig on {host.name}: {output.stderr_summary}")
    parts = "\n".join(output.lines).split(_SEPARATOR)[1:]
    if not parts:
        raise MlrackError(f"{host.name} has none of {', '.join(ADMIN_KUBECONFIGS)}.")
    return {path: text for path, _, text in (part.partition("\n") for part in parts)}
