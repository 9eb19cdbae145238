"""The teams' hard quotas and queues, which together promise no more GPUs than exist."""

import math
from collections.abc import Iterator
from decimal import Decimal

from mlrack.component import Step
from mlrack.errors import Problem, ProblemsError
from mlrack.kube.changes import Change
from mlrack.kube.objects import Obj
from mlrack.kube.quantity import format_quantity, parse_quantity
from mlrack.settings.queues import GPU
from mlrack.settings.teams import Team
from mlrack.site import Site
from mlrack.tasks.common.capacity import as_quantities
from mlrack.tasks.gpu_operator.devices import gpu_resources
from mlrack.tasks.gpu_operator.nodes import all_nodes, gpu_nodes, is_surveyed
from mlrack.tasks.kueue.queues import TEAMS_COHORT, capacity_by_flavor, flavor_of, team_gpus


def hard_limits(team: Team) -> dict[str, str]:
    """The `hard` of its ResourceQuota."""
    limits = {**_cpu_and_memory(team), f"requests.{GPU}": str(team.gpu_limit)}
    if team.quota.claims is not None:
        limits["persistentvolumeclaims"] = str(team.quota.claims)
    if team.quota.storage is not None:
        limits["requests.storage"] = _canonical(team.quota.storage)
    return limits


def team_queues(site: Site) -> list[Obj]:
    """No amount depends on another team's, so that a new team changes none of theirs."""
    settings, objects = site.settings, []
    if site.enabled("kueue"):
        available = {name: as_quantities(all_) for name, all_ in capacity_by_flavor(site).items()}
        queues = []
        for team in settings.teams:
            flavor = flavor_of(settings, team)
            queues.append((team, flavor, available[flavor] | _cpu_and_memory(team)))
        objects += site.render("teams/queues.yaml.j2", queues=queues, cohort=TEAMS_COHORT)
    capabilities = {
        team.queue_name: {**_cpu_and_memory(team), GPU: str(team.gpu_limit)}
        for team in settings.teams
        if team.volcano_queue
    }
    return objects + site.render("teams/volcano-queues.yaml.j2", capabilities=capabilities)


def check_promises(site: Site) -> Iterator[Problem]:
    """Before the first write, only what no outcome of this run could cover is refused."""
    if site.enabled("kueue"):
        yield from _shortfalls(site, _gpus_to_come(site))


class GpuPromises(Step):
    """The exact check, once the GPU Operator has made the GPUs visible."""

    name = "Teams: check the GPU quotas"
    component = "teams"
    writes = False

    def __init__(self, site: Site) -> None:
        self._site = site

    def plan(self) -> list[Change]:
        due = any(_shortfalls(self._site, 0))
        return [Change("run", "the check of the teams' GPUs against the nodes'")] if due else []

    def execute(self) -> None:
        if problems := list(_shortfalls(self._site, 0)):
            raise ProblemsError(problems)


def _shortfalls(site: Site, to_come: float) -> Iterator[Problem]:
    settings = site.settings
    for flavor, totals in capacity_by_flavor(site).items():
        teams = team_gpus(settings, flavor)
        fixed = [(queue.quota or {}).get(flavor, {}).get(GPU) for queue in settings.cluster_queues]
        others = sum(map(parse_quantity, filter(None, fixed)), Decimal())
        existing = int(totals[GPU]) + to_come
        if teams and teams + others > existing:
            besides = f" and `cluster_queues` {others}" if others else ""
            yield Problem(
                "teams",
                f"The teams are promised {teams} GPUs of the flavor {flavor!r}{besides}, but the "
                f"nodes have {existing}.",
                "Lower `quota.gpu`. With `borrow_gpus`, a team can use more while GPUs are idle.",
            )


def _gpus_to_come(site: Site) -> float:
    """The most GPUs that this run may yet make visible."""
    if not site.enabled("gpu_operator"):
        return 0
    if site.settings.gpu_sharing:
        return math.inf
    count, expected = 0, {node.name for node in gpu_nodes(site)}
    for node in all_nodes(site):
        if gpu_resources(node.obj, "capacity"):
            continue
        if node.facts and node.facts.gpus is not None:
            count += len(node.facts.gpus)
        elif node.name in expected or not is_surveyed(node):
            return math.inf
    return count


def _cpu_and_memory(team: Team) -> dict[str, str]:
    amounts = {"cpu": team.quota.cpu, "memory": team.quota.memory}
    return {name: _canonical(amount) for name, amount in amounts.items() if amount is not None}


def _canonical(amount: str) -> str:
    """Controllers write `0.5` back as `500m`, which in a custom resource would look like drift."""
    if "." not in amount and not amount.endswith(("m", "i")):
        return amount
    return format_quantity(parse_quantity(amount), binary=amount.endswith("i"))
