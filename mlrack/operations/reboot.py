"""Reboot a host and reconnect to it."""

import time
from contextlib import suppress
from pathlib import Path

from pyinfra.api.exceptions import PyinfraError
from pyinfra.api.host import Host

from mlrack.access.tunnel import reconnect_lock
from mlrack.errors import MlrackError
from mlrack.facts import HostFacts
from mlrack.facts.shell import run_as_root
from mlrack.pyinfra_internals import drop_connection
from mlrack.site import Machine

_BOOT_ID = "/proc/sys/kernel/random/boot_id"


def is_this_machine(facts: HostFacts) -> bool:
    with suppress(OSError):
        return Path(_BOOT_ID).read_text().strip() == facts.boot_id
    return False


def manual_reboot_advice(machine: Machine, facts: HostFacts) -> str:
    """Return how to unload nouveau if a deploy will not reboot the host, or "" if it will."""
    if not machine.settings.prepare_hosts:
        names = facts.blocking_module_names
        return f"Blacklist {names}, rebuild the initramfs, reboot it, and deploy again."
    if is_this_machine(facts):
        return "mlrack runs on it, so reboot it yourself after the deploy, and deploy again."
    if not machine.node or not facts.boot_id:
        return (
            "After the deploy, drain and reboot it yourself, and deploy again. Even with "
            "`allow_reboot` mlrack would not, since it cannot find its node or read its boot ID."
        )
    if not machine.settings.allow_reboot:
        return (
            "After the deploy, run `mlrack node reboot NODE...`, and deploy again. Or deploy with "
            "`--data allow_reboot=true`."
        )
    return ""


def reboot(host: Host, boot_id: str, timeout: float) -> None:
    """Reboot the host, and return once it answers with a boot ID other than `boot_id`."""
    refusal = ""
    with suppress(MlrackError):  # The connection may well end before the command does.
        output = run_as_root(host, "systemctl reboot || echo refused", timeout=30)
        refusal = output.stderr_summary if "refused" in output.lines else ""
    if refusal:
        raise MlrackError(
            f"{host.name} refused to reboot: {refusal.rstrip('.')}.",
            "Reboot it yourself, then run again: that uncordons it.",
        )
    deadline = time.monotonic() + timeout
    pause = 0.25
    while _reconnect_and_read_boot_id(host) in ("", boot_id):
        if time.monotonic() > deadline:
            raise MlrackError(
                f"{host.name} did not come back within {timeout:g} s (reboot_timeout).",
                "Look at its console. Once it is up, run again: that uncordons it.",
            )
        time.sleep(pause)
        pause = min(pause * 2, 5)


def _reconnect_and_read_boot_id(host: Host) -> str:
    """Return the host's boot ID, or "" while the host is unreachable.

    The ID is read over a new connection, since the old connection may hang.
    """
    with reconnect_lock(host):  # The tunnel to the API may be waiting for this host too.
        drop_connection(host)
        try:
            host.connector.connect()
            return "".join(run_as_root(host, f"cat {_BOOT_ID}", timeout=20).lines)
        except (MlrackError, PyinfraError):
            return ""
