"""`mlrack init`"""

import shlex
from pathlib import Path

import click

from mlrack.cli.timers import timer_files
from mlrack.errors import MlrackError, explained

# In the repository these are links to its own top-level files, so there is one copy of each.
_FILES = Path(__file__).parent.parent / "new_site"


@click.command("init")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option(
    "--timers", is_flag=True, help="Only write systemd's units anew, for an existing site."
)
def command(folder: Path, timers: bool) -> None:
    """Make a site: an inventory, settings, deploy.py and timers. The tasks stay in the package."""
    files = timer_files(folder)
    if timers and not (folder / "inventory").is_dir():
        raise MlrackError(f"{folder} is no site: it has no inventory/.", "Leave out --timers.")
    if not timers:
        shipped = (path for pattern in ("*.py", "*/*.py") for path in _FILES.glob(pattern))
        files |= {path.relative_to(_FILES): path.read_text("utf-8") for path in shipped}
        if taken := sorted(str(folder / name) for name in files if (folder / name).exists()):
            raise MlrackError(f"Nothing was written: {taken[0]} exists.", "Name a new folder.")
    for name, text in files.items():
        with explained(f"Cannot write {folder / name}", "Name a folder that you can write to."):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, "utf-8")
    if not timers:
        click.echo(
            f"Made a site. Try it on the sandbox:\n\n"
            f"    cd {shlex.quote(str(folder))}\n"
            f"    pyinfra -y inventory deploy.py\n\n"
            f"For your own cluster, copy inventory/example.py over inventory/hosts.py and edit it."
        )
    click.echo(
        f"For an hourly drift check and a nightly rebuild:\n\n"
        f"    sudo cp {shlex.quote(str(folder / 'systemd'))}/* /etc/systemd/system/\n"
        f"    sudo systemctl enable --now mlrack-drift.timer mlrack-rebuild.timer"
    )
