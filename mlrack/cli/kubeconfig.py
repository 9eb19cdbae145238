"""Define `mlrack kubeconfig`, which issues kubeconfigs to the members of teams."""

from pathlib import Path
from urllib.parse import quote

import click

from mlrack.cli.options import parsing_option_callback
from mlrack.cli.site_command import SiteCommand
from mlrack.cli.sites import open_site
from mlrack.errors import MlrackError, explain_os_errors
from mlrack.kube.parallel import parallel_map
from mlrack.members import kubeconfigs
from mlrack.paths import write_atomic
from mlrack.settings.teams import validate_api_server_url
from mlrack.settings.types import duration_in_seconds
from mlrack.yamlfile import dump_documents

_SHORTEST = 600


@click.command("kubeconfig", cls=SiteCommand, needs_site=lambda _: False)
@click.argument("user", required=False)
@click.option(
    "--team",
    metavar="NAME",
    help="Write one for each member of this team. With USER, make it that user's default team.",
)
@click.option("--all", "everyone", is_flag=True, help="Write one for each member of every team.")
@click.option(
    "--expires",
    default="180d",
    show_default=True,
    metavar="TIME",
    callback=parsing_option_callback(duration_in_seconds),
)
@click.option(
    "--server",
    metavar="URL",
    callback=parsing_option_callback(validate_api_server_url),
    help="The API server's address, as members reach it.",
)
@click.option(
    "-o", "--output", "folder", default="kubeconfigs", show_default=True, type=Path, metavar="DIR"
)
def command(
    inventory: str | None,
    user: str | None,
    data: tuple[str, ...],
    team: str | None,
    everyone: bool,
    expires: int,
    server: str | None,
    folder: Path,
) -> None:
    """Write a private kubeconfig for a member, a team or everyone.

    Outside a site it uses the kubeconfig that kubectl would, which must be an administrator's.
    """
    if everyone == bool(user or team):
        raise click.UsageError("Give a USER, --team or --all.")
    if expires < _SHORTEST:
        raise click.BadParameter(
            "A certificate must be valid for at least 10m.", param_hint="--expires"
        )
    with open_site(inventory, data) as site:
        declared = kubeconfigs.teams_by_user(site, only_if_in_settings=bool(inventory))
        chosen = kubeconfigs.select_users(declared, user, team)
        unfit, client = kubeconfigs.users_denied_a_certificate(site, list(chosen)), site.cluster
        cluster = kubeconfigs.kubeconfig_cluster_entry(
            client, server or site.settings.members_server
        )
        users = [name for name in chosen if name not in unfit]

        def issue(name: str) -> kubeconfigs.ClientCertificate:
            certificate = kubeconfigs.issue_client_certificate(client, name, expires)
            if name == users[0]:
                kubeconfigs.require_certificate_can_log_in(client, certificate)
            config = kubeconfigs.build_kubeconfig(cluster, name, chosen[name], certificate)
            click.echo(_write_kubeconfig_file(folder, name, dump_documents([config])))
            return certificate

        issued = [*map(issue, users[:1]), *parallel_map(issue, users[1:])]
    if issued:
        click.echo(
            f"For {cluster['server']}, until {issued[0].expires:%Y-%m-%d %H:%M} UTC. Hand each "
            "file to its member alone.\nA certificate cannot be revoked. To end someone's access, "
            "take them off the list and deploy.",
            err=True,
        )
    if issued and kubeconfigs.is_loopback(cluster["server"]):
        remedy = "For others, set members_server or give --server."
        click.echo(f"Only this machine reaches that address. {remedy}", err=True)
    if unfit:
        lines = (f"No kubeconfig for {name}: {reason}." for name, reason in unfit.items())
        raise MlrackError("\n".join(lines), "Give them another user name in `teams` or the roster.")


def _write_kubeconfig_file(folder: Path, user: str, text: str) -> Path:
    path = folder / f"{quote(user, safe='@+')}.kubeconfig"
    with explain_os_errors(f"Cannot write {path}", "Name another folder with --output."):
        if not folder.is_dir():
            folder.mkdir(mode=0o700, parents=True)
            (folder / ".gitignore").write_text("*\n")
        write_atomic(path, text.encode(), 0o600)
    return path
