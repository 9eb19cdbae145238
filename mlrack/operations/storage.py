"""Prepare a host for volumes, with a folder that containers may write and the NFS client."""

import os
from dataclasses import replace

from pyinfra.api.operation import operation

from mlrack.errors import MlrackError
from mlrack.facts import HostFacts
from mlrack.kube.changes import Change, FieldChange
from mlrack.operations.host_change import Commands, HostChange, commands_for_host_plan
from mlrack.operations.scripts import run_script_or_raise

_TYPE = "container_file_t"
_NFS_PACKAGES = {"debian": "nfs-common", "rhel": "nfs-utils"}
_FOLDER = f"""
    mkdir -p -- "$1" || exit
    [ -n "$2" ] || exit 0
    if [ -n "$3" ]; then
        has semanage || install_package policycoreutils-python-utils || exit
        semanage fcontext -a -t {_TYPE} "$3" 2>/dev/null ||
            semanage fcontext -m -t {_TYPE} "$3" || exit
    fi
    restorecon -R "$1" || exit
    case $(stat -L -c %C -- "$1") in
        *:{_TYPE}:*) ;;
        *) fail "another SELinux rule decides its type: see semanage fcontext -l" ;;
    esac
"""


@operation()
def volume_folder(path: str) -> Commands:
    """Make a folder for local volumes. Under SELinux, label it so that a relabel keeps it."""
    yield from commands_for_host_plan(lambda facts: plan_volume_folder(facts, path), [path])


@operation()
def nfs_client() -> Commands:
    """Install the package that has mount.nfs, on the Debian and RHEL families."""
    yield from commands_for_host_plan(plan_nfs_client)


def plan_volume_folder(facts: HostFacts, path: str) -> HostChange | None:
    if not path.startswith("/"):
        raise MlrackError(f"{path!r} is not an absolute path.", "Start it with a slash.")
    if facts.selinux is None:
        raise MlrackError(
            "Cannot read whether SELinux is on, from /sys/fs/selinux/enforce.",
            "Make it readable for root, or set `prepare_hosts` to False for this host.",
        )
    labelled = facts.selinux != "disabled"
    rule = f"{_escape_path_for_selinux_regex(path.rstrip('/'))}(/.*)?"
    new_rule = rule if labelled and rule not in facts.container_file_rules else ""
    changes = [] if path in facts.folders else [Change("create", f"{path}/")]
    if labelled and (new_rule or facts.folders.get(path) != _TYPE):
        field = FieldChange("SELinux type", facts.folders.get(path), _TYPE)
        changes.append(Change("change", f"{path}/", (field,), note="label it"))
    arguments = (path, "label" if labelled else "", new_rule)
    goal = f"prepare {path}"
    after = replace(
        facts,
        folders={**facts.folders, path: _TYPE if labelled else ""},
        container_file_rules=(*facts.container_file_rules, *filter(None, [new_rule])),
    )
    return HostChange(
        changes, lambda host: run_script_or_raise(host, goal, _FOLDER, *arguments), after
    )


def plan_nfs_client(facts: HostFacts) -> HostChange | None:
    if facts.mount_nfs:
        return None
    if (package := _NFS_PACKAGES.get(facts.distribution.family)) is None:
        raise MlrackError(
            "It has no mount.nfs, and mlrack installs packages on the Debian and RHEL families "
            f"only, not on {facts.distribution.id or 'an unknown distribution'}.",
            "Install its NFS client package.",
        )
    script = 'install_package "$1" && { has mount.nfs || fail "it brought no mount.nfs"; }'
    return HostChange(
        [Change("create", package, note="install the package")],
        lambda host: run_script_or_raise(host, f"install {package}", script, package),
    )


def _escape_path_for_selinux_regex(path: str) -> str:
    """Return a regular expression that matches only this path.

    Special bytes are escaped in hex, because an SELinux file context rule may contain no space.
    """
    plain = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789/_-"
    return "".join(chr(byte) if byte in plain else f"\\x{byte:02x}" for byte in os.fsencode(path))
