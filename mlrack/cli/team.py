"""Define `mlrack team`, which lists the teams and deletes what a removed team has left."""

from fnmatch import fnmatchcase
from pathlib import Path

import click

from mlrack.backup.pipelines import is_multi_user
from mlrack.cli.options import confirm, yes_option
from mlrack.cli.site_command import SiteCommand
from mlrack.deploy.session import begin_executing, open_run
from mlrack.errors import MlrackError, short_list
from mlrack.kube.changes import Change
from mlrack.preflight import omissions
from mlrack.reporting.report import report_command_outcome
from mlrack.settings.roster.merging import roster_problems
from mlrack.settings.roster_model import origin_of
from mlrack.settings.teams import Team
from mlrack.site import Site
from mlrack.stack.guard import job_names
from mlrack.stack.render import ComponentStack
from mlrack.tasks.teams.handover import teams_with_all_new_members
from mlrack.tasks.teams.people import deployed_teams, recorded_membership, removed_teams
from mlrack.tasks.teams.purge import TeamPurge


@click.group("team")
def command() -> None:
    """List the teams, or delete what a removed team has left in the cluster."""


@command.command("list", cls=SiteCommand)
@click.argument("pattern", default="*")
@click.option("--roster", metavar="FILE", help="Show only the teams that this class list names.")
@click.option("--names", is_flag=True, help="Print only the teams' names.")
def list_teams(
    inventory: str, pattern: str, data: tuple[str, ...], roster: str | None, names: bool
) -> None:
    """Show the teams and members that the settings and rosters give, deployed or not.

    PATTERN selects teams by name, as 'lab-*' does.
    """
    with open_run(inventory, data, connect_hosts=False, need_cluster=False) as run:
        settings = run.site.settings
    for problem in roster_problems(settings):
        click.echo(f"{'Warning' if problem.warning else 'Error'}: {problem}", err=True)
    teams = [team for team in settings.teams if fnmatchcase(team.name, pattern)]
    if roster is not None:
        meant = {name for name, each in settings.rosters if Path(roster) in (Path(name), each.file)}
        teams = [team for team in teams if origin_of(team).roster in meant]
    for team in teams:
        click.echo(team.name if names else _describe_team(team))
    if not teams:
        click.echo("The settings give no such team.", err=True)


def _describe_team(team: Team) -> str:
    origin = origin_of(team)
    source = f"{origin.group!r} in {origin.roster}" if origin.group else origin.roster
    lines = [f"{team.name}  ({source})" if source else team.name]
    lines += sorted(f"  {role:5}  {member}" for member, role in team.roles.items())
    return "\n".join(lines)


@command.command("purge", cls=SiteCommand)
@click.argument("teams", metavar="TEAM...", nargs=-1, required=True)
@yes_option
@click.option(
    "--delete-jobs", is_flag=True, help="Delete unfinished jobs, instead of refusing to go on."
)
@click.option(
    "--in-use", is_flag=True, help="Go ahead although the settings still list a team's members."
)
def purge(
    inventory: str,
    teams: tuple[str, ...],
    data: tuple[str, ...],
    yes: bool,
    delete_jobs: bool,
    in_use: bool,
) -> None:
    """Delete teams' namespaces with their claims and Secrets. It names each of them first.

    Each team has been removed from the settings, or has new people there. A pattern, such as
    'lab-*', stands for all such teams whose names match it.
    """
    with report_command_outcome("team") as report, open_run(inventory, data) as run:
        site = run.site
        if not (chosen := _teams_to_purge(site, teams, in_use=in_use)):
            click.echo("Nothing was deleted.")
            return
        purging = TeamPurge(ComponentStack(site, run.components(), render=False), chosen)
        names = short_list(chosen)

        def due() -> list[Change]:
            if not in_use:
                _refuse_teams_in_use(site, chosen)
            if not delete_jobs and (work := purging.unfinished_jobs_and_pods()):
                raise MlrackError(
                    f"Jobs are unfinished, so nothing was deleted: {job_names(work)}.",
                    "Wait for them, or give --delete-jobs.",
                )
            return purging.plan()

        shown = due()
        for change in shown:
            click.echo(f"delete  {change.subject}" + (f"  ({change.note})" if change.note else ""))
        if not yes:
            confirm(f"Delete all of {names} for good?")
        begin_executing(run, report)
        run.lock()
        if not set(changes := due()) <= set(shown):
            raise MlrackError("A team has changed meanwhile. Nothing was deleted.", "Run again.")
        run.plan.changes["teams"] = changes
        purging.execute()
        if is_multi_user(site):
            click.echo("Runs and artifacts stay in Pipelines, so give new teams other names.")
    click.secho(f"Purged {names}.", bold=True)


def _teams_to_purge(site: Site, arguments: tuple[str, ...], *, in_use: bool) -> list[str]:
    """Return the teams that the arguments name. A pattern leaves out the teams that are in use."""
    deployed, chosen = deployed_teams(site), list[str]()
    free = deployed if in_use else {*removed_teams(site), *teams_with_all_new_members(site)}
    for word in arguments:
        if not set(word) & set("*?["):
            chosen.append(word)
            continue
        matching = sorted(name for name in deployed if fnmatchcase(name, word))
        chosen += (name for name in matching if name in free)
        if used := [name for name in matching if name not in free]:
            click.echo(f"These teams are in use, and stay: {short_list(used, 8)}.", err=True)
        elif not matching:
            click.echo(f"No deployed team matches {word!r}.", err=True)
    return list(dict.fromkeys(chosen))


def _refuse_teams_in_use(site: Site, names: list[str]) -> None:
    """Raise MlrackError if a team still has members, and the settings do not remove them.

    Until a deploy has removed a team, it counts as removed only if a setting says so explicitly. A
    setting that is merely missing is not enough.
    """
    settings, handed_on = site.settings, teams_with_all_new_members(site)
    for name in names:
        people = recorded_membership(site, name)
        if not people or not people.members or name in handed_on:
            continue
        if any(team.name == name and team.emails for team in settings.teams):
            raise MlrackError(
                f"{name} is in use: the settings still list people who have been in it.",
                "Remove the team, or list its new people. To delete its data anyway, give "
                "--in-use.",
            )
        for problem in omissions.check_unset_setting_loses_nothing(
            settings, "roster" if people.from_roster else "teams", [name]
        ):
            raise MlrackError(f"{problem.subject}: {problem.cause}", problem.remedy)
