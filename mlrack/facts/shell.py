"""Run a script as root on a host, and keep both the script and its output out of the logs."""

import shlex
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mlrack.errors import MlrackError

if TYPE_CHECKING:
    from pyinfra.api.host import Host

_NEEDS_PASSWORD = "mlrack-cannot-become-root"
# This takes one round trip for root and for sudo without a password, which covers most hosts.
_BECOME_ROOT = (
    '[ "$(id -u)" = 0 ] && exec sh -s; '
    "sudo -n sh -c : </dev/null 2>/dev/null && exec sudo -n -H sh -s; "
    f"cat >/dev/null; echo {_NEEDS_PASSWORD}"
)
_STARTED = "mlrack-script-started"
# sudo's secure_path leaves out /usr/local on RHEL, where k3s and containerd are installed.
_PRELUDE = f"""echo {_STARTED}
export LC_ALL=C PATH="$PATH:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
umask 022
"""
_ESCALATIONS = ("_sudo", "_doas", "_dzdo", "_su_user")


@dataclass(frozen=True)
class ScriptOutput:
    ok: bool
    lines: list[str]
    errors: list[str]

    @property
    def stderr_summary(self) -> str:
        return " ".join(line.strip() for line in self.errors[-3:]) or "it gave no reason"


def run_as_root(host: "Host", script: str, *arguments: str, timeout: int = 120) -> ScriptOutput:
    """Run POSIX shell text with `arguments` as "$1", "$2", ..., where they stay text.

    Raises MlrackError where the host cannot be reached or the user cannot become root.
    """
    # A function is parsed whole before it runs, so a cut connection never runs half a script.
    text = f"{_PRELUDE}main() {{\n{script}\n}}\nmain {shlex.join(arguments)} </dev/null\n"
    output = None
    if not host.connector_data.get(_NEEDS_PASSWORD) and not _has_sudo_password(host):
        output = _run_command_with_stdin(host, _BECOME_ROOT, text, timeout)
    if output is None or output.lines[-1:] == [_NEEDS_PASSWORD]:
        host.connector_data[_NEEDS_PASSWORD] = True
        output = _run_command_with_stdin(
            host, "sh -s", text, timeout, **_become_root_arguments(host)
        )
    if _STARTED not in output.lines:
        raise _cannot_become_root_error(host, output.stderr_summary)
    return ScriptOutput(output.ok, output.lines[output.lines.index(_STARTED) + 1 :], output.errors)


def _has_sudo_password(host: "Host") -> bool:
    """Return whether a sudo password is set for an SSH user other than root.

    Trying sudo without the password would then only cost a round trip.
    """
    return "_sudo_password" in _become_root_arguments(host) and host.data.get("ssh_user") not in (
        None,
        "root",
    )


def _become_root_arguments(host: "Host") -> dict[str, Any]:
    """Return pyinfra's arguments for becoming root, from its options and host data, else sudo."""
    from mlrack.pyinfra_internals import privilege_arguments

    chosen = privilege_arguments(host)
    return chosen if any(key in chosen for key in _ESCALATIONS) else {**chosen, "_sudo": True}


def _run_command_with_stdin(
    host: "Host", command: str, text: str, timeout: int, **options: Any
) -> ScriptOutput:
    from paramiko import SSHException
    from pyinfra.api.command import StringCommand

    from mlrack.pyinfra_internals import send_without_delay

    send_without_delay(host)
    try:
        quiet = {"print_output": False, "print_input": False, **options}
        ok, output = host.run_shell_command(
            StringCommand(command), _stdin=text, _timeout=timeout, **quiet
        )
    except TimeoutError:
        raise MlrackError(
            f"{host.name} did not finish a command within {timeout} s.",
            "Look for a hung process or mount on the host, then run again.",
        ) from None
    except (OSError, EOFError, SSHException) as error:
        if options and isinstance(error, EOFError):
            raise _cannot_become_root_error(
                host, "sudo wants a password, and none was given"
            ) from None
        raise MlrackError(
            f"The connection to {host.name} broke: {error or type(error).__name__}.",
            "Check that the host is up and reachable, then run again.",
        ) from None
    return ScriptOutput(ok, output.stdout_lines, output.stderr_lines)


def _cannot_become_root_error(host: "Host", reason: str) -> MlrackError:
    return MlrackError(
        f"Cannot become root on {host.name}: {reason.rstrip('.')}.",
        "Connect as root, or give the user sudo. For sudo with a password, run from a terminal "
        "or set `_sudo_password` in the host's data.",
    )
