"""What a job asks for, and the most that a ClusterQueue could ever give."""

from collections.abc import Iterable
from decimal import Decimal

from mlrack.kube.amounts import Amounts, quotas, requests, total
from mlrack.kube.objects import Obj, dig
from mlrack.kube.quantity import format_quantity


def demand(pod_sets: Iterable[tuple[int, Obj]]) -> Amounts:
    """The sum over (count, pod spec)."""
    return total({k: count * n for k, n in requests(spec).items()} for count, spec in pod_sets)


def nominal(cluster_queue: Obj) -> Amounts:
    return dict(total({name: amount} for (_, name), amount in quotas(cluster_queue).items()))


def can_borrow(cluster_queue: Obj) -> bool:
    return bool(dig(cluster_queue, "spec", "cohortName") or dig(cluster_queue, "spec", "cohort"))


def excess(asked: Amounts, most: Amounts) -> list[str]:
    """A line for each resource of which more is asked than `most` has, where it names one."""
    return [
        f"it asks for {_shown(name, amount)} of {name}; the queue has {_shown(name, most[name])}"
        for name, amount in asked.items()
        if amount > most.get(name, amount)
    ]


def _shown(name: str, amount: Decimal) -> str:
    return format_quantity(amount, binary=name == "memory")
