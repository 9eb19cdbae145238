"""Keep nouveau and nova_core off the GPUs, because NVIDIA's driver needs them to itself."""

from dataclasses import replace

from pyinfra.api.operation import operation

from mlrack.facts import HostFacts
from mlrack.kube.changes import Change, FieldChange
from mlrack.operations.host_change import Commands, HostChange, commands_for_host_plan
from mlrack.operations.scripts import file_changes, file_edits, run_script_or_raise

_PATH = "/etc/modprobe.d/mlrack-nouveau.conf"
_TEXT = "# Written by mlrack.\nblacklist nouveau\noptions nouveau modeset=0\n"
# This is added only for a kernel that has the module, so no other host rebuilds its initramfs.
_NOVA = "blacklist nova_core\n"
# The initramfs loads nouveau long before /etc is mounted, so it needs the blacklist too.
_SCRIPT = """
    take_turn && : >"$state/initramfs" || exit
    if [ -n "$2" ]; then write "$1" "$2"; else rm -f -- "$1"; fi || exit
    if has update-initramfs; then
        update-initramfs -u -k all
    elif has dracut; then
        dracut --force --regenerate-all
    fi && rm -f -- "$state/initramfs"
"""


@operation()
def blacklist(present: bool = True) -> Commands:
    """Add or remove mlrack's nouveau blacklist and rebuild the initramfs, without rebooting."""
    yield from commands_for_host_plan(lambda facts: plan_blacklist(facts, present))


def plan_blacklist(facts: HostFacts, present: bool = True) -> HostChange | None:
    own = {path: text for path, text in facts.own_files.items() if path == _PATH}
    # If nouveau is loaded despite another blacklist, that blacklist is not in the initramfs yet.
    kept_off = facts.nouveau_blacklisted or facts.driver == "host"
    harmless = facts.nouveau_loaded is False and kept_off
    with_nova = facts.has_nova or _NOVA in own.get(_PATH, "")
    wanted = _TEXT + _NOVA if with_nova else _TEXT
    text = wanted if present and (own or not harmless) else ""
    edits = file_edits(own, {_PATH: text} if text else {})
    if not edits and "initramfs" not in facts.unfinished:
        return None
    field = FieldChange("blacklist", None, "nouveau, nova_core" if with_nova else "nouveau")
    after = replace(
        facts,
        nouveau_blacklisted=True,
        own_files={**facts.own_files, _PATH: text},
        unfinished=facts.unfinished - {"initramfs"},
    )
    return HostChange(
        [*file_changes(own, edits, field), Change("run", "initramfs", note="rebuild it")],
        lambda host: run_script_or_raise(
            host, "update the blacklist of nouveau", _SCRIPT, _PATH, text
        ),
        after if text and facts.nouveau_loaded is False else None,
    )
