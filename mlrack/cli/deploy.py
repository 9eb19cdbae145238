"""Define `mlrack deploy`, which runs `pyinfra INVENTORY deploy.py`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from mlrack.cli.site_command import SiteCommand
from mlrack.pyinfra_internals import pyinfra_command_options, run_pyinfra_command
from mlrack.shim import prepare_pyinfra


class _DeployCommand(SiteCommand):
    def host_options(self) -> list[click.Option]:
        """Return all of pyinfra's options, except those that every site command has."""
        return [each for each in pyinfra_command_options() if each.name not in ("data", "chdir")]


@click.command("deploy", cls=_DeployCommand)
def command(inventory: str, data: tuple[str, ...], **options: Any) -> None:
    """Install the platform, or bring it in line with the settings.

    This is `pyinfra INVENTORY deploy.py`, and takes the same options. It shows what it would
    change, and asks first.
    """
    if Path(inventory).name in ("deploy.py", "cluster.py"):
        raise click.UsageError(
            f"{inventory} is not an inventory. To run it: pyinfra inventory {inventory}"
        )
    prepare_pyinfra()
    settings = [word for item in data for word in ("--data", item)]
    run_pyinfra_command([inventory, "deploy.py", *settings, *_as_command_line(options)])


def _as_command_line(values: dict[str, Any]) -> Iterator[str]:
    """Yield the words that give pyinfra those of its options that the user has typed."""
    context = click.get_current_context()
    for option in pyinfra_command_options():
        name, flag = str(option.name), option.opts[0]
        if name in values and context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            if option.is_flag or option.count:
                yield from [flag] * values[name]
            else:
                for value in values[name] if option.multiple else [values[name]]:
                    yield from (flag, str(value))
