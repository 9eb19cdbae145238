"""Take a snapshot of etcd on a control-plane host that kubeadm has set up."""

from pyinfra.api.host import Host

from mlrack.operations.scripts import run_script_or_raise

# Only etcd's image has etcdctl, and its pod can write only to the folder of etcd's data.
_SAVE = """
    umask 077
    flag() { sed -n "s/^ *- --$1=//p" /etc/kubernetes/manifests/etcd.yaml; }
    etcdctl() {
        keys=/etc/kubernetes/pki/etcd
        kubectl --kubeconfig /etc/kubernetes/admin.conf -n kube-system exec "etcd-$(flag name)" \\
            -- etcdctl --endpoints https://127.0.0.1:2379 --cacert "$keys/ca.crt" \\
            --cert "$keys/healthcheck-client.crt" --key "$keys/healthcheck-client.key" "$@"
    }
    taken=$(flag data-dir)/mlrack-snapshot.db
    trap 'rm -f -- "$taken" "$taken.part"' EXIT
    # A member that is cut off from the others would give an old state without complaint.
    # A kubelet runs no command for up to a minute after its connection to the API has broken.
    deadline=$(($(date +%s) + 90))
    until etcdctl endpoint health --command-timeout 30s; do
        [ "$(date +%s)" -lt $deadline ] && sleep 3 || exit
    done
    etcdctl snapshot save "$taken" || exit
    # etcd ends a snapshot with the SHA-256 of all that comes before.
    ending=$(tail -c 32 -- "$taken" | od -An -v -tx1 | tr -d ' \\n')
    [ "$(head -c -32 -- "$taken" | sha256sum)" = "$ending  -" ] || fail "the snapshot is damaged"
    temporary=$1.part
    mkdir -p -- "${1%/*}" && chmod 600 -- "$taken" && mv -f -- "$taken" "$temporary" && settle "$1"
"""


def save_snapshot(host: Host, path: str) -> None:
    """Write a verified etcd snapshot to `path` on the host, readable by its owner only."""
    run_script_or_raise(host, "take a snapshot of etcd", _SAVE, path)
