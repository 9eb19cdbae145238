"""Check that a control plane is lost, and stage a backup from which cluster.py makes it anew."""

import json
from collections.abc import Iterator
from hashlib import sha256

from mlrack.backup.layout import CONTROL_PLANE, ETCD, Backup
from mlrack.errors import MlrackError, Problem, warning_problem
from mlrack.masking import register_secret
from mlrack.operations.etcd import local_members
from mlrack.operations.scripts import flatten_keys_and_values
from mlrack.operations.transfer import private_folder, upload_file
from mlrack.run import Run

from . import host_checks
from .cluster_host import API_PORT, ClusterHost
from .layout import RECOVERY
from .reset import begin_reset, reset_host
from .teardown import foreign_host_problems, read_reachable_hosts, run_on_hosts

# `joining` comes last, since with it cluster.py makes the cluster on this host.
# Arguments: the marker, the version, the folder, the snapshot, then each key's name and text.
_STAGE = """
    note host.json "$1"
    note version "$2"
    folder=$3
    rm -rf "$folder" && mkdir -m 700 "$folder" && mkdir -p "$folder/pki/etcd" || exit
    cp "$4" "$folder/etcd.db.gz" || exit
    shift 4
    while [ $# -gt 0 ]; do
        printf '%s' "$2" >"$folder/pki/$1" || exit
        case $1 in *.key) chmod 600 "$folder/pki/$1" ;; esac
        shift 2
    done
    sync -f "$folder"
    note joining recovery
"""
_FINISH = "If a recovery was cut short, `pyinfra inventory cluster.py` finishes it."


class ControlPlaneRecovery:
    """A recovery of the control plane from a backup, as things stand when it is created."""

    def __init__(self, run: Run, backup: Backup, *, delete_jobs: bool) -> None:
        if not backup.has_file(CONTROL_PLANE):
            raise MlrackError(
                f"{backup.path} has no snapshot of etcd.",
                "Name a backup that has etcd.db.gz. Or make a new cluster, and restore into that.",
            )
        self._run, self._backup = run, backup
        self._delete_jobs = delete_jobs or run.settings.disrupt_jobs
        self.saved = backup.control_plane()
        register_secret(*(text for name, text in self.saved.keys.items() if name.endswith(".key")))
        self._facts = read_reachable_hosts(run)
        #: The control-plane hosts that answer. The cluster is restored on the first.
        self.heads = [
            ClusterHost(host, machine.settings, facts)
            for host, facts in self._facts.items()
            if "control_plane" in host.groups and (machine := run.survey.machine(host))
        ]

    def problems(self) -> Iterator[Problem]:
        if self._run.site.has_cluster:
            yield Problem("cluster", "It answers, so there is nothing to recover.", _FINISH)
            return
        for host in self._run.survey.hosts:
            if host not in self._facts and "control_plane" in host.groups:
                cause = "It cannot be reached, and could come back as a second control plane."
                remedy = "If it is gone for good, take it out of the inventory."
                yield Problem(host.name, cause, remedy)
        yield from foreign_host_problems(
            self._facts, sha256(self.saved.keys["ca.crt"].encode()).hexdigest()
        )
        for node in (node for node in self.heads if node.facts.is_set_up_by_mlrack):
            yield from self._surviving_host_problems(node)
        if not self.heads:
            yield Problem(
                "inventory",
                "No control plane answers.",
                "List a reachable host in `control_plane`.",
            )
        elif unfit := list(host_checks.system_problems(self.heads[0])):
            yield from unfit
        else:
            yield from self._changed_setting_problems(self.heads[0])

    def stage_backup(self) -> None:
        """Reset the control-plane hosts, and put the backup on the first of them."""
        run, first = self._run, self.heads[0]
        survivors = [node.host for node in self.heads if node.facts.is_set_up_by_mlrack]
        run_on_hosts(run, survivors, lambda host: begin_reset(host, keep_etcd=True))
        run_on_hosts(run, survivors, reset_host)
        run.site.progress(f"copying the snapshot to {first.host.name}")
        marker = json.dumps(first.join_choices(self.saved.endpoint))
        with private_folder(first.host) as folder, self._backup.read(ETCD) as snapshot:
            upload_file(first.host, snapshot, path := f"{folder}/{ETCD}")
            staged = (marker, self.saved.kubernetes_version, RECOVERY, path)
            first.run(
                "stage the backup", _STAGE, *staged, *flatten_keys_and_values(self.saved.keys)
            )

    def _surviving_host_problems(self, node: ClusterHost) -> Iterator[Problem]:
        name = node.host.name
        if any(not member.why_unhealthy() for member in local_members(node.host)):
            cause = "Its etcd has a quorum, and a later state than any backup."
            yield Problem(name, cause, f"Fix the API server or its address instead. {_FINISH}")
            return
        yield warning_problem(
            name, "It is reset. etcd's data is moved aside, and its volumes stay.", ""
        )
        has_workers = any({"gpu_nodes", "workers"} & {*h.groups} for h in self._run.survey.hosts)
        if node.facts.is_member and (node.is_worker or not has_workers):
            remedy = "" if self._delete_jobs else "Give --delete-jobs once they have ended."
            cause = "It takes jobs, and any that still run there are ended."
            yield Problem(name, cause, remedy, warning=self._delete_jobs)

    def _changed_setting_problems(self, first: ClusterHost) -> Iterator[Problem]:
        settings, saved = self._run.settings, self.saved
        if f"{settings.api_address or first.node_ip}:{API_PORT}" != saved.endpoint:
            address = saved.endpoint.rpartition(":")[0]
            cause = f"The cluster's nodes look for the API server at {address}."
            remedy = f'Set api_address = "{address}", or give the first control plane that address.'
            yield Problem("api_address", cause, remedy)
        for name in ("pod_cidr", "service_cidr"):
            if getattr(settings, name) != (had := getattr(saved, name)):
                yield Problem(name, f"The cluster had {had}.", "Set it to that range.")
