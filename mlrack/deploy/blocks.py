"""Register components as pyinfra operations.

pyinfra has no hook for the end of a deploy file, so the operations are registered at the end of
each block.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from pyinfra.api.exceptions import PyinfraError
from pyinfra.context import ctx_host

from mlrack import sources
from mlrack.charts.loading import SourceLoader
from mlrack.component import Component, Step, current_component_steps
from mlrack.deploy import catalog
from mlrack.deploy.loading import (
    abort_deploy,
    current_load_state,
    enforce_preflight,
    refuse_to_run_a_task_file,
    shared_run_under_mutex,
)
from mlrack.kube.objects import Obj
from mlrack.operations.cluster import register_converge_operation
from mlrack.preflight.checks import cluster_problems
from mlrack.pyinfra_internals import host_operation_hashes
from mlrack.run import Run
from mlrack.site import Site
from mlrack.stack import order
from mlrack.stack.adoption import adoption_steps
from mlrack.stack.closed_queues import open_or_close_queue_steps
from mlrack.stack.guard import HeldChangeStep
from mlrack.stack.intake import AcceptJobsAgainStep
from mlrack.stack.pruning import PruneStep, SaveRecordNotesStep
from mlrack.stack.render import ComponentStack
from mlrack.stack.steps import RepairWebhooksStep
from mlrack.stack.upgrade import hold_back_blocked_upgrades, pre_upgrade_steps, upgrade_steps

TaskFunction = Callable[[Site], None]


class Task(Component):
    """A component that deploy.py can call. Calling the task installs the component."""

    def __call__(self) -> None:
        _add_task_to_deploy(self.name)


def _add_task_to_deploy(name: str) -> None:
    if (block := current_load_state().blocks.get(ctx_host.get())) is None:
        install_components([name])
    else:
        block.append(name)


def component(name: str, title: str, **attributes: Any) -> Callable[[TaskFunction], Task]:
    """Return a decorator that makes a task of a function that lists steps.

    The keywords override members of `Component`.
    """
    refuse_to_run_a_task_file()
    if unknown := [key for key in attributes if not hasattr(Component, key)]:
        raise TypeError(f"component() takes no argument {unknown[0]!r}")

    def declare(body: TaskFunction) -> Task:
        # Each host runs deploy.py, and so declares anew a task that is written there.
        other = catalog.declared.get(name)
        if other and other.body.__code__ != body.__code__:
            raise PyinfraError(f"The component name {name!r} is taken. Rename yours.")
        task = catalog.declared[name] = Task(body, {"name": name, "title": title, **attributes})
        return task

    return declare


def component_group(
    name: str, find_components: Callable[[Site], list[Component]]
) -> Callable[[], None]:
    """Return a task that installs components which depend on the site's settings.

    `find_components` gives them, each with `name` as its `part_of`.
    """
    catalog.groups[name] = find_components

    def install() -> None:
        _add_task_to_deploy(name)

    return install


def manifests(site: Site) -> list[Obj]:
    """Return the Kubernetes objects rendered from the current component's upstream manifests.

    Call this in a component's task function, which may change the objects.
    """
    listed, settings = current_component_steps(), site.settings
    task, client = listed.component, site.cluster if site.has_cluster else None
    wanted = sources.resolve_source_requests(
        task.pinned_sources(settings),
        task.version(settings),
        *task.manifest_source_and_chart_values(settings),
    )
    loader = SourceLoader(client, site.mirror_folder, site.warn, settings.adopt)
    objects, listed.charts = loader.load(wanted, task.name, listed.earlier, listed.charts)
    return objects


@contextmanager
def together() -> Iterator[None]:
    """Group components into a block, whose controllers all start before any is waited for."""
    host, blocks = ctx_host.get(), current_load_state().blocks
    if host in blocks:
        abort_deploy("A `together()` block cannot hold another. Put it after the first.")
    names, operations = blocks.setdefault(host, []), len(host_operation_hashes(host))
    try:
        yield
    finally:
        del blocks[host]
    if len(host_operation_hashes(host)) > operations:
        abort_deploy(
            "A `together()` block holds components only, since their steps are interleaved. "
            "Put other operations before it, after it, or between two blocks."
        )
    install_components(names)


def install_components(names: Sequence[str]) -> None:
    if names and (block := ComponentBlock.create_after_preflight(names)):
        block.register_first_steps()
        block.register_remaining_steps()


def prune() -> None:
    """Delete the objects that mlrack installed for deploy.py's components and no longer wants."""
    register_cluster_operation("Remove what is no longer wanted", _prune_steps)


def _prune_steps(run: Run) -> list[Step]:
    run.pruned = True
    for task in run.all_components_stack.components:
        if task.warn_if_unlisted and task.enabled(run.settings) and task.name not in run.listed:
            line = f"{task.task_name}.install()"
            switch = task.part_of or task.enabling_setting
            run.site.warn(f"`{switch}` needs the line `{line}` in deploy.py.")
    if run.settings.queues_closed:
        run.site.warn("The queues are closed and start no job. `queues_closed = False` opens them.")
    declared = {
        each.name
        for each in [*run.all_components_stack.components, *catalog.all_components("cluster.py")]
    }
    for name in (name for name in run.site.record.components if name not in declared):
        run.site.warn(
            f"The component {name} is installed, but deploy.py does not declare it, so it is left "
            f"as it is. `mlrack uninstall --data only={name}` removes it."
        )
    rules = [part.component.rules for part in run.stack.selected_components]
    return [
        PruneStep(run.stack),
        *(step for each in rules for step in each.steps_after_prune(run.site)),
    ]


def register_cluster_operation(name: str, steps: Callable[[Run], list[Step]]) -> None:
    """Register one pyinfra operation on the cluster, outside any `together()` block."""
    if current_load_state().names_only is None:
        with shared_run_under_mutex() as run:
            register_converge_operation(
                run,
                name,
                steps(run) if ctx_host.get() is run.cluster_operations_host else [],
                on_all_hosts=True,
            )


class ComponentBlock:
    """A group of components, as one host registers them with pyinfra.

    Only the leader's operations have steps. The leader is the host that the cluster's operations
    are listed under.
    """

    def __init__(self, run: Run, names: list[str]) -> None:
        self._run, self._names = run, names
        self._leads = ctx_host.get() is run.cluster_operations_host

    @classmethod
    def create_after_preflight(cls, names: Sequence[str]) -> "ComponentBlock | None":
        """Run preflight for the components, and return them as a group to deploy together.

        Return None if the command only collects the components' names, or if there are none.
        """
        shared, names = current_load_state(), list(dict.fromkeys(names))
        if shared.names_only is not None:
            shared.names_only += names
            return None
        with shared_run_under_mutex() as run:
            if not (names := catalog.expand_group_names(run.site, names)):
                return None
            block = cls(run, names)
            shared.named.update(names)
            if (block._leads or run.cluster_operations_host is None) and tuple(
                names
            ) not in shared.checked:
                shared.checked.add(tuple(names))
                run.listed += [name for name in names if name not in run.listed]
                enforce_preflight(
                    run,
                    cluster_problems(
                        run, cache(block._stack_of_own_components) if block._leads else None
                    ),
                )
                if block._leads:
                    hold_back_blocked_upgrades(block._stack_of_own_components())
        return block

    def _steps_up_to_first_apply(self, stack: ComponentStack) -> list[Step]:
        preparing = [*adoption_steps(stack), RepairWebhooksStep(stack), *upgrade_steps(stack)]
        held = [
            HeldChangeStep(name, change)
            for name, change in stack.held.items()
            if name in self._names
        ]
        first = [*held, AcceptJobsAgainStep(stack.site), *pre_upgrade_steps(stack)]
        return [
            *first,
            *preparing,
            *order.namespace_and_crd_steps(stack),
            *order.first_apply_steps(stack),
        ]

    def register_first_steps(self) -> None:
        with shared_run_under_mutex() as run:
            steps = (
                self._steps_up_to_first_apply(self._stack_of_own_components())
                if self._leads
                else []
            )
            register_converge_operation(
                run, "Namespaces, CRDs and controllers", steps, on_all_hosts=True
            )

    def register_remaining_steps(self) -> None:
        with shared_run_under_mutex() as run:
            last: list[Step] = []
            if self._leads:
                stack = self._stack_of_own_components()
                for title, steps in ctx_host.get().loop(list(order.remaining_steps(stack))):
                    register_converge_operation(run, title, steps, component=steps[0].component)
                last = [
                    *open_or_close_queue_steps(stack, self._names),
                    SaveRecordNotesStep(run.site),
                ]
                run.notes += [
                    partial(part.component.notes, run.site) for part in stack.selected_components
                ]
            register_converge_operation(run, "Record the results", last, on_all_hosts=True)

    def _stack_of_own_components(self) -> ComponentStack:
        run = self._run
        run.all_components_stack.add(run.components())
        return run.all_components_stack.with_only_components(self._names)
