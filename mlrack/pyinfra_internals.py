"""Wrap all that mlrack uses of pyinfra beyond its API. No other module may use such things.

That means the package `pyinfra_cli`, private names, the tables in which pyinfra keeps operations,
and the insides of its connectors. tests/unit/test_pyinfra_internals.py tests each function against
the installed pyinfra, so run it first when you raise pyinfra's version.

`pyinfra_cli` is imported only inside functions, since importing it makes gevent patch the standard
library.
"""

import inspect
import logging
import os
import re
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from traceback import walk_stack, walk_tb
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import click
import pyinfra
from pyinfra.api import connectors, util
from pyinfra.api.arguments import auth_argument_meta
from pyinfra.api.command import PyinfraCommand
from pyinfra.api.config import Config
from pyinfra.api.exceptions import PyinfraError
from pyinfra.api.host import Host
from pyinfra.api.inventory import Inventory
from pyinfra.api.operation import OperationMeta
from pyinfra.api.output import set_echo, set_formatter
from pyinfra.api.state import BaseStateCallback, State
from pyinfra.connectors.util import clear_askpass_cache
from pyinfra.context import ctx_config, ctx_host, ctx_state

from mlrack.errors import MlrackError

if TYPE_CHECKING:
    from paramiko import Transport
    from pyinfra.connectors.ssh import SSHConnector

Handler = TypeVar("Handler", bound=BaseStateCallback)


# The start-up of pyinfra's command, which mlrack's commands repeat.


def set_up_pyinfra_like_its_cli(*, check_for_changes: bool) -> tuple[State, Config]:
    """Set up pyinfra as its command does before it reads config.py. Only warnings are logged."""
    from pyinfra_cli.log import setup_logging

    os.environ.setdefault("PYINFRA_PROGRESS", "off")
    set_formatter(click.style)
    set_echo(click.echo)
    if not pyinfra.logger.handlers:
        setup_logging(logging.WARNING)
    # Otherwise pyinfra pairs the hosts' operations by position, and the leader has more of them.
    pyinfra.is_cli = True
    state, config = State(check_for_changes=check_for_changes), Config()
    state.cwd = str(Path.cwd())
    if state.cwd not in sys.path:
        sys.path.append(state.cwd)
    ctx_state.set(state)
    ctx_config.set(config)
    return state, config


def pyinfra_command_options() -> list[click.Option]:
    """Return the options of pyinfra's command, except those such as --version that end it."""
    from pyinfra_cli.cli import cli

    return [each for each in cli.params if isinstance(each, click.Option) and not each.is_eager]


def run_pyinfra_command(arguments: list[str]) -> None:
    """Run pyinfra's command in this process. It ends by raising SystemExit."""
    from pyinfra_cli.main import main

    sys.argv = ["pyinfra", *arguments]
    main()


def parse_data_value(text: str) -> Any:
    """Return the value that pyinfra gives to the text after the `=` of a --data option."""
    from pyinfra_cli.util import parse_cli_arg

    return parse_cli_arg(text)


def execute_file(file: str) -> None:
    from pyinfra_cli.util import exec_file

    exec_file(file)


def load_deploy_file(state: State, file: str) -> None:
    """Run the deploy file for each active host, which registers its operations."""
    from pyinfra_cli.util import load_deploy_file

    load_deploy_file(state, file)


def load_deploy_function(state: State, function: Callable[[], None]) -> None:
    """Call the function for each active host, which registers its operations."""
    from pyinfra_cli.util import load_func

    load_func(state, function)


def run_file_discarding_operations(host: Host, file: str) -> None:
    """Run the deploy file for one host, and then discard all registered operations."""
    state = host.state
    state.current_deploy_filename = file
    with ctx_host.use(host):
        execute_file(file)
    for registered in (state.op_meta, state.ops[host], host.op_hash_order):
        registered.clear()


def set_executing(state: State) -> None:
    """Mark the state as executing, which pyinfra itself does only when it runs the operations."""
    state.is_executing = True


# The inventory, and errors in a site's files.


def read_inventory(name: str, **options: Any) -> Inventory:
    """Load an inventory as pyinfra's command does. Its refusals become MlrackError."""
    from pyinfra_cli.exceptions import CliError
    from pyinfra_cli.inventory import make_inventory

    try:
        inventory: Inventory = make_inventory(name, **options)
    except (PyinfraError, CliError) as error:
        raise MlrackError(str(error)) from None
    return inventory


def replace_file_loaders(
    inventory: Callable[..., Inventory], deploy_file: Callable[[State, str], None]
) -> None:
    """Make pyinfra's command load its files with these functions, which may raise MlrackError."""
    import pyinfra_cli.cli
    from pyinfra_cli.exceptions import CliError

    def call(load: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        try:
            return load(*arguments, **options)
        except MlrackError as error:
            raise CliError(str(error)) from None

    vars(pyinfra_cli.cli).update(
        make_inventory=partial(call, inventory), load_deploy_file=partial(call, deploy_file)
    )


def unwrap_pyinfra_error(error: Exception) -> Exception:
    """Return the exception that a site's file raised, if pyinfra has wrapped it, else `error`."""
    from pyinfra_cli.exceptions import UnexpectedExternalError

    return error.exception if isinstance(error, UnexpectedExternalError) else error


def file_being_executed(error: Exception) -> str | None:
    """Return the innermost of the site's files that pyinfra was executing at the error, if any."""
    frames = [*walk_tb(error.__traceback__), *walk_tb(unwrap_pyinfra_error(error).__traceback__)]
    files = [f.f_locals["filename"] for f, _ in frames if f.f_code.co_name == "exec_file"]
    return files[-1] if files else None


# The progress of pyinfra's command, for which it has no callbacks.


def is_dry_run() -> bool:
    """Return whether pyinfra's command was given --dry, which its state does not record."""
    return "--dry" in sys.argv


def host_status_in_log_record(record: logging.LogRecord) -> str | None:
    """Return the status, if this line of pyinfra's log only says that all is well with a host.

    "Ready" means that the host has finished the deploy file.
    """
    status = r"\[\S+\] +(Connected|Skipped|No changes|Success|Ready(?=: ))(: .*)?"
    match = re.fullmatch(status, click.unstyle(str(record.msg)))
    return match[1] if match else None


# The state and its operations. An operation is known by its hash.


def find_callback_handler(state: State, handler_class: type[Handler]) -> Handler | None:
    """Return the callback handler of this class that is registered on pyinfra's State, if any."""
    handlers = state.callback_handlers if state.initialised else []
    return next((handler for handler in handlers if isinstance(handler, handler_class)), None)


def clear_host_failures(state: State, hosts: set[Host]) -> None:
    """Keep these hosts' failures out of pyinfra's exit status. The hosts stay inactive."""
    state.failed_hosts -= hosts


def never_ask_to_go_on(state: State) -> None:
    """Remove the question that pyinfra asks without -y when a host fails, so that it stops."""
    state.should_raise_failed_hosts = None


def host_operation_hashes(host: Host) -> list[str]:
    """Return the operations that the host has registered so far, in their order."""
    return host.op_hash_order


def current_operation_hash(host: Host) -> str | None:
    """Return the operation whose body or command is now running for the host, if any."""
    return host.current_op_hash


def operation_name(state: State, op_hash: str) -> str:
    return ", ".join(sorted(state.op_meta[op_hash].names))


def operation_meta(host: Host, op_hash: str) -> OperationMeta | None:
    """Return pyinfra's result object for an operation, or None if the host does not run it."""
    operation = host.state.ops[host].get(op_hash)
    return operation.operation_meta if operation else None


def commands_run(host: Host, op_hash: str) -> list[PyinfraCommand]:
    """Return the commands that a finished operation has run on the host, or tried to."""
    meta = operation_meta(host, op_hash)
    return (meta and meta._commands) or []


def has_detected_changes(meta: OperationMeta) -> bool:
    """Return whether change detection found work. Unlike `will_change`, this never runs it."""
    return bool(meta._maybe_is_change)


def is_idempotent(host: Host, op_hash: str) -> bool:
    """Return False if the host's operation runs every time, or on a condition (`_if`)."""
    operation = host.state.ops[host][op_hash]
    # pyinfra keeps `is_idempotent` on the operation's function, which only this closure holds.
    function = inspect.getclosurevars(operation.command_generator).nonlocals["func"]
    return function.is_idempotent and not operation.global_arguments["_if"]


# Connections to hosts.


def privilege_arguments(host: Host) -> dict[str, Any]:
    """Return the arguments, such as `_sudo`, that the host's data or pyinfra's options set."""
    data, config = host.data.dict(), host.state.config
    given = {key: data.get(key) or meta.default(config) for key, meta in auth_argument_meta.items()}
    return {key: value for key, value in given.items() if value}


def ssh_transport(connector: "SSHConnector") -> "Transport | None":
    return connector.client.get_transport() if connector.client else None


def send_without_delay(host: Host) -> None:
    """Turn off Nagle's algorithm on the host's SSH connection, if that is a TCP socket.

    It holds a small packet back until the one before is acknowledged, which costs 40 ms for each
    command that has an input, and for each request through a tunnel.
    """
    with suppress(AttributeError, OSError):
        transport = host.connector.client.get_transport()  # type: ignore[attr-defined]
        transport.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def drop_connection(host: Host) -> None:
    """Close the connection to a host that reboots, without running a command over it."""
    if client := getattr(host.connector, "client", None):
        client.close()
    host.connector.disconnect()
    clear_askpass_cache(host)  # A boot empties /tmp.


# Speed. Each patch saves over 5% of the processor time of a converged run on 16 hosts.


@cache
def patch_pyinfra_for_speed() -> None:
    """Patch pyinfra to avoid work that it repeats for each operation and host."""
    # pyinfra reads the metadata of all installed packages again for each host.
    vars(connectors)["entry_points"] = cache(vars(connectors)["entry_points"])
    # pyinfra needs only each frame's file and line, and `inspect` would also read the source.
    vars(util).update(stack=_caller_stack_frames, getframeinfo=_SourceLine.of)


class _SourceLine(NamedTuple):
    filename: str
    lineno: int

    @classmethod
    def of(cls, frame: FrameType) -> "_SourceLine":
        return cls(frame.f_code.co_filename, frame.f_lineno)


def _caller_stack_frames() -> list[tuple[FrameType, int]]:
    return list(walk_stack(sys._getframe(1)))
