"""The stages that a deploy.py from before `together()` calls. They install every component."""

from mlrack.deploy import catalog, prune
from mlrack.deploy.blocks import Block
from mlrack.deploy.loading import in_turn, loading
from mlrack.preflight import check_hosts
from mlrack.run import order
from mlrack.tasks import hosts as host_tasks
from mlrack.tasks.gpu_operator import check_gpus as gpu_check

__all__ = ["controllers", "definitions", "gpu_check", "hosts", "preflight", "prune", "resources"]


def preflight() -> None:
    """Check settings, sources, cluster and hosts, and list all problems at once."""
    for check in host_tasks.CHECKS:
        check_hosts(check)
    _everything()


def hosts() -> None:
    """Prepare the operating system and the container runtime."""
    for task in host_tasks.ALL:
        task()


def definitions() -> None:
    """All namespaces and CRDs."""
    if block := _everything():
        block.begin("Namespaces and CRDs", block.definitions)


def controllers() -> None:
    """All controllers, with no wait in between."""
    if block := _everything():
        block.begin("Controllers", order.first_steps)


def resources() -> None:
    """For each component: wait until it really serves, then its runtimes, queues and teams."""
    if block := _everything():
        block.finish()


def _everything() -> Block | None:
    if loading().names_only is not None:
        return Block.checked([task.name for task in catalog.tasks()])
    with in_turn() as run:
        names = [component.name for component in run.components()]
    return Block.checked(names)
