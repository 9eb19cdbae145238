"""Raise the inotify limits to minimums, now and after a boot. No limit is ever lowered."""

import shlex
from collections.abc import Mapping
from dataclasses import replace

from pyinfra.api.host import Host
from pyinfra.api.operation import operation

from mlrack.errors import MlrackError
from mlrack.facts import HostFacts
from mlrack.facts.system import INOTIFY_INSTANCES, INOTIFY_WATCHES, drop_in_sort_key
from mlrack.kube.changes import Change, FieldChange
from mlrack.operations import scripts
from mlrack.operations.host_change import Commands, HostChange, commands_for_host_plan

_SUFFIX = "-mlrack-inotify.conf"
_RAISE_LIMIT = """
    raise_limit() {
        now=$(cat "/proc/sys/fs/inotify/${1##*.}") || return
        [ "$now" -ge "$2" ] || sysctl -w "$1=$2"
    }
"""


@operation()
def minimums(instances: int = 1280, watches: int = 655360) -> Commands:
    """Raise the inotify limits to at least these values, and keep them across boots."""
    yield from commands_for_host_plan(lambda facts: plan_minimum_limits(facts, instances, watches))


def plan_minimum_limits(facts: HostFacts, instances: int, watches: int) -> HostChange | None:
    least = {INOTIFY_INSTANCES: instances, INOTIFY_WATCHES: watches}
    least = {name: value for name, value in least.items() if value}
    for path, reason in facts.unreadable.items():
        if least and ("/sysctl.d/" in path or "/inotify/" in path) and "No such" not in reason:
            raise MlrackError(
                f"Cannot read {path} ({reason}), so an inotify limit might be lowered.",
                "Make it readable for root, or set `prepare_hosts` to False for this host.",
            )
    present = _mlrack_sysctl_drop_ins(facts)
    values, wanted = _wanted_limits_and_drop_in(facts, least)
    edits = scripts.file_edits(present, wanted)
    low = {name: value for name, value in least.items() if facts.inotify.get(name, 0) < value}
    at_boot = _effective_sysctl_values(facts.inotify_files)
    fields = (FieldChange(name, at_boot.get(name), value) for name, value in values.items())
    changes = scripts.file_changes(present, edits, *fields) + [
        Change("change", name, (FieldChange("value", facts.inotify.get(name), value),))
        for name, value in low.items()
    ]

    def apply(host: Host) -> None:
        commands = [
            *scripts.file_edit_commands(edits),
            *(shlex.join(["raise_limit", name, str(value)]) for name, value in low.items()),
        ]
        script = _RAISE_LIMIT + " && ".join(commands)
        scripts.run_script_or_raise(host, "raise the inotify limits", script)

    files = {path: limits for path, limits in facts.inotify_files.items() if path not in present}
    files |= dict.fromkeys(wanted, values)
    after = replace(
        facts,
        inotify={**facts.inotify, **low},
        inotify_files={path: files[path] for path in sorted(files, key=drop_in_sort_key)},
        own_files={p: text for p, text in facts.own_files.items() if p not in present} | wanted,
    )
    return HostChange(changes, apply, after)


def plan_sysctl_drop_in_removal(facts: HostFacts) -> HostChange | None:
    """Plan to remove mlrack's sysctl drop-in. The live limits stay until the next boot."""
    edits = scripts.file_edits(_mlrack_sysctl_drop_ins(facts), {})
    return HostChange(scripts.file_changes({}, edits), lambda host: scripts.edit_files(host, edits))


def _mlrack_sysctl_drop_ins(facts: HostFacts) -> dict[str, str]:
    return {path: text for path, text in facts.own_files.items() if path.endswith(_SUFFIX)}


def _effective_sysctl_values(files: Mapping[str, Mapping[str, int]]) -> dict[str, int]:
    return {name: value for values in files.values() for name, value in values.items()}


def _wanted_limits_and_drop_in(
    facts: HostFacts, minimum_limits: dict[str, int]
) -> tuple[dict[str, int], dict[str, str]]:
    """Return the limits that mlrack's sysctl drop-in must set, and the drop-in's text by path."""
    own = _mlrack_sysctl_drop_ins(facts)
    others = {path: values for path, values in facts.inotify_files.items() if path not in own}
    theirs = _effective_sysctl_values(others)
    ours = _effective_sysctl_values({path: facts.inotify_files.get(path, {}) for path in own})
    values = {}
    for name in (INOTIFY_INSTANCES, INOTIFY_WATCHES):
        value = max(minimum_limits.get(name, 0), ours.get(name, 0))
        if value > theirs.get(name, 0):
            # The kernel's own default grows with the memory, and may be above mlrack's minimum.
            fresh = value > ours.get(name, 0)
            values[name] = max(value, facts.inotify.get(name, 0)) if fresh else value
    if not values:
        return {}, {}
    rivals = [path.rpartition("/")[2] for path in others if others[path].keys() & values.keys()]
    path = (
        f"/etc/sysctl.d/{scripts.drop_in_name_sorting_after(rivals[-1] if rivals else '', _SUFFIX)}"
    )
    lines = "".join(f"{name} = {value}\n" for name, value in values.items())
    return values, {path: f"# Written by mlrack. A higher value in another file is kept.\n{lines}"}
