"""Load a site's inventory and deploy file, and report their errors without showing a secret."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from traceback import walk_tb
from typing import Any

import click
from pyinfra import logger
from pyinfra.api.exceptions import PyinfraError
from pyinfra.api.inventory import Inventory
from pyinfra.api.state import State
from pyinfra.context import ctx_state

from mlrack import pyinfra_internals
from mlrack.errors import MlrackError
from mlrack.interpreter import tune_interpreter
from mlrack.masking import mask_text, register_secrets_in
from mlrack.suggestions import remember_inventory, remember_site_folder

_ANSIBLE_SUFFIXES = (".ini", ".yml", ".yaml")
_REMEDIES = {
    SyntaxError: "Check the quotes, brackets and commas there.",
    NameError: "Put text in quotes, and write True, False and None with a capital.",
    UnicodeError: "Save the file as UTF-8.",
    Exception: "Correct it. The line and Python's message may hold a secret, and are not shown.",
}


#: The inventory that this process was given. pyinfra does not keep it.
inventory_path = Path("inventory/hosts.py")
_hidden_statuses: set[str] = set()


def make_inventory(name: str, **options: Any) -> Inventory:
    """Load an inventory with pyinfra. A folder's name means the hosts.py in that folder.

    Errors never quote the site's files, which may hold secrets.
    """
    global inventory_path
    path = inventory_path = Path(name) / "hosts.py" if Path(name).is_dir() else Path(name)
    remember_inventory(name, options.get("override_data") or {})
    if command_line := click.get_current_context(silent=True):
        remember_site_folder(command_line.params.get("chdir"))  # This is pyinfra's own option.
    # pyinfra would take the name of a missing file for a host's name.
    if path.suffix in (".py", *_ANSIBLE_SUFFIXES) and not path.is_file():
        beside = Path(name).glob("*") if Path(name).is_dir() else ()
        for other in sorted(beside):
            if other.suffix in _ANSIBLE_SUFFIXES or other.name == "hosts":
                raise _inventory_not_python_error(other)
        raise MlrackError(
            f"There is no {path}. Name an inventory file, or a folder with a hosts.py."
        )
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return pyinfra_internals.read_inventory(
                str(path) if path.is_file() else name, **options
            )
    except MlrackError as error:
        raise MlrackError(str(error)) from None
    except Exception as error:
        if (
            path.suffix != ".py"
            and path.is_file()
            and _error_file_and_line(error)[0] in (None, str(path))
        ):
            raise _inventory_not_python_error(path) from None
        raise error_without_file_content(error, path) from None


def error_without_file_content(error: Exception, path: Path) -> MlrackError:
    """Convert an error in one of the site's files to an MlrackError with the file and line.

    The message never quotes the file's content, which may hold a secret.
    """
    if isinstance(inner := pyinfra_internals.unwrap_pyinfra_error(error), MlrackError):
        return inner
    file, line = _error_file_and_line(error)
    where = f"{file or path}, line {line}" if line else file or path
    remedy = next(text for kind, text in _REMEDIES.items() if isinstance(inner, kind))
    remedy = remedy if file else "Make each group a list of hosts, as in inventory/example.py."
    return MlrackError(f"{where}: {type(inner).__name__}.", remedy)


@contextmanager
def explain_deploy_file_errors(state: State, file: str) -> Iterator[None]:
    """Turn an exception in a deploy file, or in what it imports, into an MlrackError.

    The error has the exception's masked message and its place. It never quotes a line of the file.
    An exception that has passed through none of the site's files is left as it is.
    """
    try:
        yield
    except (PyinfraError, MlrackError):
        raise
    except Exception as outer:
        error = pyinfra_internals.unwrap_pyinfra_error(outer)
        place = _place_in_site(error, file) or pyinfra_internals.file_being_executed(outer)
        if not place or logger.isEnabledFor(logging.DEBUG):
            raise
        if isinstance(error, MlrackError):
            raise error from None
        for host in state.inventory:  # The file may have failed before the settings were read.
            register_secrets_in(host.data.dict())
        message = error.msg if isinstance(error, SyntaxError) else str(error)
        raise MlrackError(
            f"{place}: {type(error).__name__}: {message}".rstrip(": "),
            "Correct it. `mlrack deploy --dry --debug` shows the traceback, and masks no secret.",
        ) from None


def _place_in_site(error: Exception, deploy_file: str) -> str | None:
    """Return the innermost line of the site's own files that has led to the exception."""
    places = [(frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        places.append((error.filename, error.lineno))
    site, installed = Path.cwd(), (Path(sys.prefix), Path(__file__).parent)
    for name, line in reversed(places):
        if name == deploy_file:
            return f"{name}, line {line}"
        path = site / name
        if path.is_relative_to(site) and path.is_file() and set(installed).isdisjoint(path.parents):
            return f"{path.relative_to(site)}, line {line}"
    return None


def _load_deploy_file(state: State, file: str) -> None:
    try:
        with explain_deploy_file_errors(state, file):
            pyinfra_internals.load_deploy_file(state, file)
    except MlrackError as error:
        log_fatal_error(str(error))
        raise MlrackError(f"{file} could not be loaded, and nothing was changed.") from None


def log_fatal_error(text: str) -> None:
    """Log an error that ends the run, so that the run's report and summary give it as the cause."""
    logger.error("%s", mask_text(text), extra={"is_fatal": True})


def hide_host_statuses(*statuses: str) -> None:
    """Leave out of pyinfra's log the lines that give a host one of these statuses, unless -v."""
    _hidden_statuses.update(statuses)
    for handler in logger.handlers:
        handler.addFilter(_is_worth_logging)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    is_verbose = ctx_state.isset() and ctx_state.get().print_noop_info
    return is_verbose or pyinfra_internals.host_status_in_log_record(record) not in _hidden_statuses


def _error_file_and_line(outer: Exception) -> tuple[str | None, int | None]:
    """Return the file and line that pyinfra was reading at the error, with None if unknown."""
    inner = pyinfra_internals.unwrap_pyinfra_error(outer)
    if isinstance(inner, SyntaxError) and Path(inner.filename or "").is_file():
        return inner.filename, inner.lineno
    frames = [*walk_tb(outer.__traceback__), *walk_tb(inner.__traceback__)]
    file = pyinfra_internals.file_being_executed(outer)
    lines = [line for frame, line in frames if frame.f_code.co_filename == file]
    return file, lines[-1] if lines else None


def _inventory_not_python_error(path: Path) -> MlrackError:
    return MlrackError(
        f"{path} is not Python, and Ansible's inventories are not read: list its hosts in a "
        "hosts.py, as inventory/example.py does. `mlrack init DIR --from FILE` writes one from the "
        "output of `ansible-inventory --list`."
    )


def _show_warning(*details: Any, **_: Any) -> None:
    """Print a warning without the source line, which Python's default handler would show."""
    category, file, line = details[1:4]
    print(f"{file}, line {line}: {category.__name__}.", file=sys.stderr)


def prepare_pyinfra() -> None:
    """Install mlrack's file loaders and speed-ups into pyinfra.

    Call this from config.py, which pyinfra runs before it loads the inventory.
    """
    pyinfra_internals.replace_file_loaders(make_inventory, _load_deploy_file)
    hide_host_statuses("Connected")
    pyinfra_internals.patch_pyinfra_for_speed()
    tune_interpreter()
