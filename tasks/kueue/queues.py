"""Kueue's flavors and queues, and the quotas that are sized from the nodes."""

from decimal import Decimal

from mlrack.kube.objects import Obj, labels
from mlrack.kube.quantity import parse_quantity
from mlrack.settings import Settings
from mlrack.settings.queues import GPU
from mlrack.settings.teams import Team
from mlrack.site import Site
from mlrack.tasks.common.capacity import Totals, as_quantities, capacity

#: Amounts by flavor, then by resource.
Quota = dict[str, dict[str, str]]

TEAMS_COHORT = "teams"


def queues(site: Site) -> list[Obj]:
    settings = site.settings
    sized = quotas(settings, capacity_by_flavor(site))
    cohort = TEAMS_COHORT if settings.teams else None
    return site.render("kueue/queues.yaml.j2", settings=settings, quotas=sized, teams_cohort=cohort)


def flavor_of(settings: Settings, team: Team) -> str:
    return team.flavor or settings.flavors[0].name


def team_gpus(settings: Settings, flavor: str) -> int:
    """What the teams are promised. Their CPU and memory are only ceilings, and may overlap."""
    return sum(team.quota.gpu for team in settings.teams if flavor_of(settings, team) == flavor)


def capacity_by_flavor(site: Site) -> dict[str, Totals]:
    nodes, found = site.nodes, {}
    for flavor in site.settings.flavors:
        wanted = flavor.node_labels.items()
        found[flavor.name] = capacity(site, [n for n in nodes if wanted <= labels(n).items()])
        nodes = [node for node in nodes if not wanted <= labels(node).items()]
    return found


def quotas(settings: Settings, available: dict[str, Totals]) -> dict[str, Quota]:
    """By queue. An amount that is not set is an equal share of what no queue or team has named."""
    named: dict[str, Quota] = {
        queue.name: {flavor: {} for flavor in available} if queue.quota is None else queue.quota
        for queue in settings.cluster_queues
    }

    def share(flavor: str, resource: str) -> Decimal:
        claims = [quota[flavor].get(resource) for quota in named.values() if flavor in quota]
        promised = sum(parse_quantity(claim) for claim in claims if claim is not None)
        left = available[flavor].get(resource, Decimal()) - promised
        left -= team_gpus(settings, flavor) if resource == GPU else 0
        return max(left, Decimal()) / claims.count(None)

    def complete(quota: Quota) -> Quota:
        # Kueue wants every flavor of a queue to cover the same resources.
        covered = {name: None for f in quota for name in (*available[f], *quota[f])}
        return {
            flavor: {
                name: given.get(name) or as_quantities({name: share(flavor, name)})[name]
                for name in covered
            }
            for flavor, given in quota.items()
        }

    return {name: complete(quota) for name, quota in named.items()}
