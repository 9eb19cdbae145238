"""Define `mlrack backup`, which saves users' data, credentials and the installed-object list."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from mlrack.backup.saving import make_backup_and_delete_expired, write_backup
from mlrack.cli.site_command import SiteCommand
from mlrack.deploy.loading import exit_on_signals
from mlrack.deploy.session import open_run
from mlrack.errors import MlrackError
from mlrack.reporting import report
from mlrack.settings import Settings
from mlrack.site import Site

folder_argument = click.argument(
    "folder", metavar="[DIR]", required=False, type=click.Path(file_okay=False, path_type=Path)
)


@click.command("backup", cls=SiteCommand)
@folder_argument
def command(inventory: str, folder: Path | None, data: tuple[str, ...]) -> None:
    """Back up what Pipelines, Katib and Notebooks store, the credentials and the record.

    Of a cluster that cluster.py has made, it also holds a snapshot of etcd and the cluster's keys.

    The backup is a new folder in DIR, whose path is printed. Without DIR it goes into
    `backup_folder`, where expired backups are deleted. Users' own claims are not in it.
    """
    with open_site_and_backup_folder("backup", inventory, data, folder) as (site, place):
        site.before_write()  # This takes the lock, so no upgrade or restore runs meanwhile.
        click.echo(
            write_backup(site, place).path if folder else make_backup_and_delete_expired(site)
        )


def chosen_backup_folder(folder: Path | None, settings: Settings) -> Path:
    if not (place := folder or settings.backup_folder):
        raise MlrackError("No folder is named.", "Give DIR, or set `backup_folder`.")
    return place


@contextmanager
def open_site_and_backup_folder(
    command_name: str, inventory: str, data_options: tuple[str, ...], folder: Path | None
) -> Iterator[tuple[Site, Path]]:
    with (
        report.report_command_outcome(command_name),
        open_run(inventory, data_options, connect_hosts=False) as run,
    ):
        place = chosen_backup_folder(folder, run.settings)
        run.site.progress = lambda text: click.echo(text, err=True)
        exit_on_signals()
        yield run.site, place
