"""Prepare the operating system: mlrack's ownership file, packages, kernel settings and swap."""

import json
import re
from collections.abc import Iterator
from functools import partial

from pyinfra import operations

from mlrack.kube.changes import Change
from mlrack.operations.cluster import PythonCallCommand

from . import layout
from .cluster_host import ClusterHost
from .cluster_run import ClusterRun
from .files import file_changes, file_edits, write_files
from .phases import Commands, PlannedWork, call_as_commands

_FILES = {
    layout.MODULES: "overlay\nbr_netfilter\n",
    layout.SYSCTLS: "net.ipv4.ip_forward = 1\nnet.bridge.bridge-nf-call-iptables = 1\n",
}
_UNMANAGED = "[keyfile]\nunmanaged-devices+=interface-name:cali*;interface-name:vxlan.calico\n"
# A module may be built into the kernel, so the sysctl tells whether it is there.
_LOAD = 'modprobe -aq overlay br_netfilter; sysctl -q -p "$1"'
_FSTAB_SWAP = r"^\s*[^#[:space:]]\S*\s+\S+\s+swap\s"
_SWAP_OFF = """
    sed -i -E "/$1/s/^/#mlrack /" /etc/fstab || exit
    # systemd also finds swap on its own: on zram, and in a partition of that type.
    systemctl --quiet mask swap.target || exit
    [ -z "$2" ] || swapoff --all
"""
# apt does not wait for the lock on its lists, which Ubuntu's own update holds after a boot. It also
# fails if any one source is broken, and only the installation tells whether that source matters.
APT_UPDATE = """
    for try in $(seq 300); do
        case $(apt-get update 2>&1 9<&-) in *"Could not get lock"*) sleep 2 ;; *) break ;; esac
    done
"""


def plan_system(run: ClusterRun, node: ClusterHost) -> Iterator[PlannedWork]:
    marker = node.join_choices(run.endpoint)
    if node.facts.join_choices != marker:
        change = Change("change" if node.facts.is_set_up_by_mlrack else "create", layout.MARKER)
        write = call_as_commands(
            node.run, "mark it as mlrack's", 'note host.json "$1"', json.dumps(marker)
        )
        yield PlannedWork([change], write)
    if packages := _missing_packages(node):
        changes = [Change("create", f"package {name}") for name in packages]
        yield PlannedWork(changes, partial(install_packages, node, packages))
    yield _plan_kernel_settings(node)
    yield from _plan_swap_off(node)


def _missing_packages(node: ClusterHost) -> list[str]:
    programs = ["curl", "iptables", *(["keepalived"] if node.shares_api_address else [])]
    missing = [name for name in programs if not node.facts.survey.has_record("program", name)]
    has_authorities = node.facts.exists("/etc/ssl/certs/ca-certificates.crt")
    return missing if has_authorities else [*missing, "ca-certificates"]


def install_packages(node: ClusterHost, packages: list[str]) -> Commands:
    # A killed run can leave dpkg halfway, and apt then refuses to go on.
    finish = '[ -z "$(ls /var/lib/dpkg/updates)" ] || dpkg --force-confold --configure -a 9<&-; :'
    yield PythonCallCommand(partial(node.run, "finish dpkg's work", finish))
    yield PythonCallCommand(partial(node.run, "update apt's lists", APT_UPDATE))
    yield from operations.apt.packages._inner(
        packages, no_recommends=True, extra_install_args="-o DPkg::Lock::Timeout=600"
    )


def _plan_kernel_settings(node: ClusterHost) -> PlannedWork:
    wanted = dict(_FILES)
    if node.facts.exists("/etc/NetworkManager"):
        wanted[layout.NETWORK_MANAGER] = _UNMANAGED
    edits = file_edits(node, {path: f"{layout.HEADER}\n{text}" for path, text in wanted.items()})
    changes = file_changes(node, edits)
    if re.findall(r"(?m):(\d+)$", node.facts.output("sysctls")) != ["1", "1"]:
        changes.append(Change("change", "the kernel's forwarding of packets"))

    def commands() -> Commands:
        yield from write_files(node, edits)
        yield PythonCallCommand(partial(node.run, "set up the kernel", _LOAD, layout.SYSCTLS))
        if layout.NETWORK_MANAGER in edits:
            yield "systemctl try-reload-or-restart NetworkManager || true"

    return PlannedWork(changes, commands)


def _plan_swap_off(node: ClusterHost) -> Iterator[PlannedWork]:
    """Yield the changes that turn swap off for good, unless the kubelet may run with it."""
    if node.settings.kubeadm_config.get("KubeletConfiguration", {}).get("failSwapOn") is False:
        return
    survey = node.facts.survey
    in_use = "".join(survey.record_text("file", "/proc/swaps").splitlines()[1:])
    entries = (line.split() for line in survey.record_text("file", "/etc/fstab").splitlines())
    in_fstab = any(entry[2:3] == ["swap"] and not entry[0].startswith("#") for entry in entries)
    if in_use or in_fstab:
        turn_off = call_as_commands(node.run, "turn swap off", _SWAP_OFF, _FSTAB_SWAP, in_use)
        yield PlannedWork(
            [Change("change", "swap", note="turn it off, in /etc/fstab too")], turn_off
        )
