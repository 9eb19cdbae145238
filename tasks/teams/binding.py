"""The admission policies that hold a team to its queue, its run time and its priorities."""

import json

from mlrack.kube.objects import Obj
from mlrack.settings.types import seconds
from mlrack.site import Site
from mlrack.tasks.kueue.scope import ASKS_FOR_GPUS, HELD_KINDS


def policies(site: Site) -> list[Obj]:
    objects = []
    for team in (team for team in site.settings.teams if team.is_bound):
        priorities = sorted(
            site.settings.priorities if team.priorities is None else team.priorities
        )
        objects += site.render(
            "teams/policy.yaml.j2",
            team=team,
            seconds=team.max_run_time and seconds(team.max_run_time),
            priorities=priorities,
            held=HELD_KINDS,
            asks_for_gpus=ASKS_FOR_GPUS,
            cel=json.dumps,
        )
    return objects
