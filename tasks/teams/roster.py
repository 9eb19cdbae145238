"""A class list that was saved empty or cut short, or is no longer named, takes no access away."""

from collections.abc import Iterator

from mlrack.errors import Problem, some
from mlrack.kube.objects import annotations
from mlrack.preflight import slips
from mlrack.settings.members import Subject, subject_of
from mlrack.settings.roster import read_roster
from mlrack.site import Site

from .roles import FROM_ROSTER, memberships, subjects

_LARGE = 10
_REMEDY = "Bring the whole list back. If this is meant, run once with `--data drop_members=true`."


def roster_slips(site: Site) -> Iterator[Problem]:
    settings, live = site.settings, memberships(site)
    before = {team: subjects(b) for team, b in live.items() if FROM_ROSTER in annotations(b)}
    after = {team.name: set(map(subject_of, team.emails)) for team in settings.teams}
    if settings.roster is None:
        lost = (f"members of {team}" for team in before if before[team] - after.get(team, set()))
        yield from slips.missing(settings, "roster", lost)
    elif settings.drop_members:
        return
    elif not read_roster(settings.roster):
        remedy = f"{_REMEDY} To do without a roster, write `roster = None`."
        yield Problem("roster", f"{settings.roster} lists nobody.", remedy)
    else:
        all_had, all_has = (set[Subject]().union(*each.values()) for each in (before, after))
        teams = [(team, before[team], after.get(team, set())) for team in before]
        for name, had, has in [("its teams", all_had, all_has), *teams]:
            if len(had) >= _LARGE and len(gone := had - has) > len(had) / 2:
                who = some(sorted(each.name for each in gone))
                cause = f"It would drop {len(gone)} of the {len(had)} members of {name}: {who}."
                yield Problem("roster", cause, _REMEDY)
                return
