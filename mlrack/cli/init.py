"""Define `mlrack init`, which writes the files of a new site."""

import shlex
from pathlib import Path

import click

from mlrack.cli.timers import systemd_unit_files
from mlrack.errors import MlrackError, explain_os_errors

# This folder has copies of a checkout's top-level files, not links, since people edit those files.
# Only its examples/ is a link.
_FILES = Path(__file__).parent.parent / "new_site"
_PATTERNS = ("*.py", "*/*.py", *(f"examples/**/*.{end}" for end in ("csv", "j2", "py", "yaml")))

_NEW_SITE = """\
Made a site. Try it on the sandbox, a simulated cluster on this machine:

    cd {site}
    mlrack deploy inventory/sandbox.py

For your own cluster, copy inventory/example.py over inventory/hosts.py and edit it. Then
`mlrack deploy` shows what it would change, and asks before it changes anything.
If the machines have no Kubernetes yet, run `pyinfra inventory cluster.py` first.

The folder examples/jobs/ has jobs to try, and to hand to the members of your teams.
"""
_IMPORTED = """\
Made a site for the machines of {source}:

{remarks}

Read inventory/hosts.py. Then this shows what a deploy would change on their cluster:

    cd {site}
    mlrack plan

If they have no Kubernetes yet, `pyinfra inventory cluster.py` installs it.
"""
_ABOUT_TIMERS = """\
The folder systemd/ has timers for a drift check, a backup and a nightly rebuild. None runs until
you enable it. `mlrack init --timers {site}` says what each one does, and how to enable it."""
_TIMERS = """\
The folder systemd/ has three timers. None runs until you enable it. They work on the cluster of
inventory/hosts.py, ask no questions, and wait for each other. Install them:

    sudo cp {units}/* /etc/systemd/system/
    sudo systemctl daemon-reload

The drift check runs `mlrack plan` every hour, and changes nothing:

    sudo systemctl enable --now mlrack-drift.timer

The backup runs at 22:30. Set `backup_folder` in group_data/all.py first, or it fails:

    sudo systemctl enable --now mlrack-backup.timer

The rebuild runs at 02:30, and proves that the platform can be installed again:

  - It makes a backup, if `backup_folder` is set. Then it removes the platform's controllers and
    services, installs them again, and verifies the result. That takes a few minutes.
  - Meanwhile new training jobs and pipeline runs are refused, and must be submitted again. The
    pages of Pipelines and Grafana are down. No job that the cluster has accepted is lost.
  - Data, quotas, policies, queues, members' access and your own components stay in place.
  - While any job is unfinished, it removes nothing and only deploys. It also goes on to the
    deploy when the backup or the removal fails.
  - Like any deploy, it applies whatever you have edited in the site, finished or not.

Try `mlrack rebuild` by hand, which asks first. To have it done every night:

    sudo systemctl enable --now mlrack-rebuild.timer"""


@click.command("init")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option(
    "--timers",
    is_flag=True,
    help="For an existing site: write and explain the timers, and complete .gitignore.",
)
@click.option(
    "--from",
    "source",
    metavar="FILE",
    type=click.Path(path_type=Path),
    help="Take the machines from what `ansible-inventory --list` prints for Kubespray or DeepOps.",
)
def command(folder: Path, timers: bool, source: Path | None) -> None:
    """Make a site: an inventory, settings, deploy.py, timers and examples."""
    if timers and source:
        raise click.UsageError("--from makes a new site, and --timers is for an existing one.")
    files, site = systemd_unit_files(folder), shlex.quote(str(folder))
    greeting = _NEW_SITE.format(site=site)
    if timers and not (folder / "inventory").is_dir():
        raise MlrackError(f"{folder} is not a site: it has no inventory/.", "Leave out --timers.")
    if not timers:
        shipped = (path for pattern in _PATTERNS for path in _FILES.glob(pattern))
        files |= {path.relative_to(_FILES): path.read_text("utf-8") for path in shipped}
        if taken := sorted(str(folder / name) for name in files if (folder / name).exists()):
            raise MlrackError(f"Nothing was written: {taken[0]} exists.", "Name a new folder.")
    if source:
        from mlrack.cli.ansible_import import ImportedSite  # The settings are slow to import.

        imported = ImportedSite(source)
        files[Path("inventory/hosts.py")] = imported.hosts_file_text()
        files[Path("group_data/all.py")] += imported.settings_lines()
        remarks = "\n".join(f"  {remark}" for remark in imported.summary_lines())
        greeting = _IMPORTED.format(source=source, remarks=remarks, site=site)
    for name, text in files.items():
        with explain_os_errors(
            f"Cannot write {folder / name}", "Name a folder that you can write to."
        ):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, "utf-8")
    with explain_os_errors(
        f"Cannot write {folder / '.gitignore'}", "Make it writable, and give --timers."
    ):
        _add_missing_gitignore_rules(folder / ".gitignore")
    if timers:
        click.echo(_TIMERS.format(units=shlex.quote(str(folder.absolute() / "systemd"))))
    else:
        click.echo(f"{greeting}\n{_ABOUT_TIMERS.format(site=site)}")


def _add_missing_gitignore_rules(path: Path) -> None:
    """Add the packaged rules that the site's .gitignore lacks.

    They go first, so that a `!` rule of the site's own still wins.
    """
    own = path.read_bytes() if path.exists() else b""
    wanted = (_FILES / "gitignore").read_bytes().splitlines()
    if missing := [line for line in wanted if line not in own.splitlines()]:
        path.write_bytes(b"\n".join([*missing, own]))
