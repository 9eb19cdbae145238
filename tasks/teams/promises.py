"""Check that the GPUs guaranteed to the teams do not exceed the GPUs that exist.

A "promise" is such a guaranteed quota. A drained node's GPUs still count, since they come back.
"""

from collections.abc import Callable, Iterator

from mlrack.component import Step
from mlrack.errors import Problem, ProblemsError, warning_problem
from mlrack.kube.changes import Change
from mlrack.kube.quantity import parse_quantity
from mlrack.settings.queues import GPU
from mlrack.settings.roster_model import origin_of
from mlrack.site import Site
from mlrack.tasks.common.capacity import last_known_gpus
from mlrack.tasks.gpu_operator.nodes import GpuNode
from mlrack.tasks.gpu_operator.offers import max_allocatable_gpus
from mlrack.tasks.kueue.flavors import (
    flavors_of_hosts,
    node_pools_by_flavor,
    nodes_that_may_join_flavor,
    unknown_flavor_problems,
)
from mlrack.tasks.kueue.queues import capacity_by_flavor, total_team_gpus_by_flavor


def check_gpu_quotas_fit_nodes(site: Site) -> Iterator[Problem]:
    """Refuse, in preflight, the GPU quotas that no outcome of this run could cover.

    Warn if the quotas exceed the GPUs in service only because nodes are drained.
    """
    if not site.is_enabled("kueue"):
        return
    errors = list(unknown_flavor_problems(site).values())
    errors = errors or list(
        _check_quotas_against_gpu_counts(
            site, lambda node: max_allocatable_gpus(site, node), nodes_that_may_join_flavor
        )
    )
    yield from errors or _warn_of_drained_gpu_shortage(site)


def gpu_quota_overcommit_problems(site: Site, excluded_node: str = "") -> list[Problem]:
    """Return a problem for each flavor whose guaranteed GPUs exceed what its nodes offer now.

    The node that `excluded_node` names counts as having no GPUs. A node that awaits a reboot counts
    with those that it may offer afterwards.
    """

    def offered(node: GpuNode) -> float:
        if node.name == excluded_node:
            return 0
        if node.awaits_reboot:
            return max_allocatable_gpus(site, node)
        return int(last_known_gpus(site, node.obj).get(GPU, 0))

    def may_join(site: Site, flavor: str) -> list[GpuNode]:
        return [node for node in nodes_that_may_join_flavor(site, flavor) if node.awaits_reboot]

    return (
        list(_check_quotas_against_gpu_counts(site, offered, may_join))
        if site.is_enabled("kueue")
        else []
    )


class CheckGpuQuotasStep(Step):
    """A step that checks the teams' GPU quotas exactly, once the nodes report their GPUs."""

    name = "Teams: check the GPU quotas"
    component = "teams"
    writes = False

    def __init__(self, site: Site) -> None:
        self._site = site

    def plan(self) -> list[Change]:
        due = gpu_quota_overcommit_problems(self._site)
        return [Change("run", "the check of the teams' GPUs against the nodes'")] if due else []

    def execute(self) -> None:
        if problems := gpu_quota_overcommit_problems(self._site):
            raise ProblemsError(problems)


def _guaranteed_gpus_by_flavor(site: Site) -> dict[str, tuple[int, int]]:
    """Return, by flavor, the GPUs guaranteed to the teams and those set in `cluster_queues`.

    Flavors in which the teams are guaranteed no GPUs are left out.
    """
    found = {}
    for flavor, teams in total_team_gpus_by_flavor(site.settings).items():
        queues = site.settings.cluster_queues
        fixed = ((queue.quota or {}).get(flavor, {}).get(GPU, 0) for queue in queues)
        found[flavor] = (teams, int(sum(map(parse_quantity, fixed))))
    return {flavor: amounts for flavor, amounts in found.items() if amounts[0]}


def _check_quotas_against_gpu_counts(
    site: Site,
    count_gpus: Callable[[GpuNode], float],
    nodes_that_may_join: Callable[[Site, str], list[GpuNode]],
) -> Iterator[Problem]:
    # For each flavor checked so far: the unlabelled nodes that may join it, and its need of them.
    needs: list[tuple[set[str], float]] = []
    for flavor, (teams, others) in _guaranteed_gpus_by_flavor(site).items():
        unsorted = {node.name: node for node in nodes_that_may_join(site, flavor)}
        own = sum(
            count_gpus(node)
            for node in node_pools_by_flavor(site)[flavor].nodes
            if node.name not in unsorted
        )
        taken = sum(amount for names, amount in needs if names <= unsorted.keys())
        spare = sum(map(count_gpus, unsorted.values())) - taken
        if teams + others > own + spare:
            besides = f" and `cluster_queues` {others}" if others else ""
            remedy = (
                f"Lower `quota.gpu`{_roster_quota_hint(site)}. With `borrow_gpus`, a team can use "
                "more while GPUs are idle."
            )
            if not (node_pools_by_flavor(site)[flavor].nodes or unsorted):
                remedy = f"Name a flavor that has nodes: {', '.join(flavors_of_hosts(site)[0])}."
            yield Problem(
                "teams",
                f"The teams are promised {teams} GPUs of the flavor {flavor!r}{besides}, but the "
                f"nodes have {'at most ' if unsorted else ''}{own + spare:.0f}.",
                remedy,
            )
        else:
            needs.append((set(unsorted), max(teams + others - own, 0)))


def _roster_quota_hint(site: Site) -> str:
    count = sum(not origin_of(team).is_declared for team in site.settings.teams)
    hint = f". In `roster_defaults` or `roster`, it counts for each of the rosters' {count} teams"
    return hint if count else ""


def _warn_of_drained_gpu_shortage(site: Site) -> Iterator[Problem]:
    for flavor, (teams, others) in _guaranteed_gpus_by_flavor(site).items():
        serving = int(capacity_by_flavor(site)[flavor][GPU])
        owned = sum(
            int(last_known_gpus(site, n.obj).get(GPU, 0))
            for n in node_pools_by_flavor(site)[flavor].nodes
        )
        if serving < teams + others <= owned:
            yield warning_problem(
                "teams",
                f"{teams + others} GPUs of the flavor {flavor!r} are promised, and {serving} are "
                "in service. Meanwhile a team gets at most what it is promised, as GPUs come free.",
                "Return the drained nodes, or lower `quota.gpu`.",
            )
