"""Define `mlrack restore`, which restores a backup into a deployed cluster."""

from pathlib import Path

import click

from mlrack.backup.restoring import choose_backup, restore
from mlrack.backup.saving import NOT_IN_IT
from mlrack.cli.backup import folder_argument, open_site_and_backup_folder
from mlrack.cli.site_command import SiteCommand


@click.command("restore", cls=SiteCommand)
@folder_argument
@click.option("--overwrite", is_flag=True, help="Replace the data that is there now.")
@click.option(
    "--credentials-only",
    is_flag=True,
    help="Put back missing credentials and mlrack's record of what it installed, and no data.",
)
def command(
    inventory: str,
    folder: Path | None,
    data: tuple[str, ...],
    overwrite: bool,
    credentials_only: bool,
) -> None:
    """Restore a backup into a deployed cluster. If it is cut short, run it again.

    DIR is a backup, or a folder of backups, of which the newest is used unless it seems to be from
    after a loss of data. The default is `backup_folder`.

    With `--data only=NAME`, only that component's data is restored.
    """
    with open_site_and_backup_folder("restore", inventory, data, folder) as (site, place):
        backup = choose_backup(site, place, with_data=not credentials_only)
        restore(site, backup, overwrite=overwrite, with_data=not credentials_only)
    what = "the credentials and the record of " if credentials_only else ""
    click.echo(f"Restored {what}{backup.path}.\n{NOT_IN_IT}")
