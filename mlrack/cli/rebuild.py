"""Define `mlrack rebuild`, which backs up, takes down, deploys and verifies the platform."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import click

from mlrack.backup.applications import COMPONENTS
from mlrack.backup.preconditions import require_writable_backup_folder
from mlrack.backup.saving import make_backup_and_delete_expired
from mlrack.cli import verify
from mlrack.cli.options import confirm, yes_option
from mlrack.cli.site_command import SiteCommand
from mlrack.deploy import catalog
from mlrack.deploy.session import begin_executing, open_run, run_operations
from mlrack.errors import MlrackError, short_list
from mlrack.kube.objects import Obj
from mlrack.preflight.images import reasons_images_cannot_be_pulled
from mlrack.reporting.report import RunReport, report_command_outcome
from mlrack.reporting.verdict import format_change_summary, format_failure_summary
from mlrack.run import Run
from mlrack.stack import intake
from mlrack.stack.closed_queues import closed_queue_predicate
from mlrack.stack.guard import job_names
from mlrack.stack.pull_check import reasons_nodes_cannot_pull
from mlrack.stack.rebuild import (
    RemoveWorkloadsStep,
    has_deployment_or_stateful_set,
    plan_shows_unready_workload,
    reasons_not_to_rebuild,
)
from mlrack.stack.stranded import why_data_is_unreachable
from mlrack.stack.uninstall import UninstallStep
from mlrack.verify.results import FAILED
from mlrack.verify.suite import Suite

_LEFT_UNDONE = 3


@click.command("rebuild", cls=SiteCommand)
@yes_option
def command(inventory: str, data: tuple[str, ...], yes: bool) -> None:
    """Back up, remove the platform's controllers and services, deploy and verify, under one lock.

    Data, jobs, queues, quotas, policies, members' access, your own components and the hosts stay.
    Whatever fails before the deploy, the deploy follows.

    Exits with 0 when rebuilt and verified, and with 1 on a failure. Exits with 3 when it left
    something undone on purpose, as when jobs run or a change is held.
    """
    # The deploy is loaded and checked first, and that very deploy is what runs afterwards.
    with report_command_outcome("rebuild") as report, open_run(inventory, data, plan=True) as run:
        if not run.state.active_hosts:
            raise MlrackError("No host can be reached.", "Check that SSH to them works.")
        rebuild = _Rebuild(run, report)
        if not yes:
            confirm(f"Remove and install again: {', '.join(rebuild.going) or 'nothing'}?")
        begin_executing(run, report)
        run.lock()
        rebuild.carry_out()
    click.secho(" ".join(rebuild.left_undone) or "Rebuilt and verified.", bold=True)
    sys.exit(_LEFT_UNDONE if rebuild.left_undone else 0)


class _Rebuild:
    def __init__(self, run: Run, report: RunReport) -> None:
        self._run, self._site, self._report = run, run.site, report
        self._plan = dict(run.plan.changes)
        # A restart on a node can take long, and would come before the deploy has brought the
        # controllers back.
        on_nodes = (*self._plan.get("hosts", ()), *self._plan.get("gpu_operator", ()))
        self._restarts_nodes = any(change.action == "restart" for change in on_nodes)
        self._failures: list[MlrackError] = []
        self.left_undone: list[str] = []
        self.going = [
            part.component.name
            for part in run.stack.selected_components
            if has_deployment_or_stateful_set(part)
        ]
        self._exclude_components_that_must_stay()

    def carry_out(self) -> None:
        run = self._run
        # After a killed rebuild the databases are down, and only the deploy brings them back.
        backs_up_later = any(
            plan_shows_unready_workload(self._plan.get(name, [])) for name in COMPONENTS
        )
        if run.settings.backup_folder and (backs_up_later or not self._back_up()):
            for name in COMPONENTS:
                self._spare_component(name, "its data has not been backed up")
        deployed = False
        with self._record_failure_and_continue(), ExitStack() as afterwards:
            with self._record_failure_and_continue("The removal has failed."):
                self._take_down_components(afterwards)
            if deployed := run_operations(run):
                click.echo(f"\n{format_change_summary(run)}\n", err=True)
            else:
                cause = format_failure_summary(run.state, run, self._report).removeprefix(
                    "Failed: "
                )
                self._failures.append(MlrackError(cause))
        if deployed:
            if run.settings.backup_folder and backs_up_later:
                self._back_up()
            with self._record_failure_and_continue():
                self._verify()
        if self._failures:
            causes = "\n".join(error.cause for error in self._failures)
            raise MlrackError(causes, " ".join(filter(None, (e.remedy for e in self._failures))))
        if run.plan.held_changes:
            self.left_undone.append(
                f"Held back: {short_list(each.subject for each in run.plan.held_changes)}."
            )

    @contextmanager
    def _record_failure_and_continue(self, preface: str = "") -> Iterator[None]:
        """Record a failure and report it at the end, so that the later steps still run."""
        try:
            yield
        except Exception as error:  # A bug must not leave the platform down either.
            known = error if isinstance(error, MlrackError) else MlrackError(repr(error))
            self._failures.append(MlrackError(f"{preface} {known.cause}".strip(), known.remedy))

    def _exclude_components_that_must_stay(self) -> None:
        run = self._run
        for part in run.all_components_stack.with_only_components(self.going).selected_components:
            name = part.component.name
            if name not in catalog.built_in_component_names() and not part.component.rebuild:
                self._spare_component(name, "it is your own component, without `rebuild=True`")
            elif reason := next(
                reasons_not_to_rebuild(run.stack, part, self._plan.get(name, [])), ""
            ):
                self._spare_component(name, reason)
            elif run.state.failed_hosts:
                self._spare_component(name, "a host cannot be reached")
            elif self._restarts_nodes:
                self._spare_component(name, "the deploy has to restart something on a node first")
        self._exclude_components_without_images(partial(reasons_images_cannot_be_pulled, run))
        for component in run.all_components_stack.components:
            if component.name not in self.going and self._is_installed(component.name):
                self._exclude_dependencies_of(component.name)

    def _exclude_components_without_images(
        self, find_reasons: Callable[[dict[str, list[Obj]]], dict[str, str]]
    ) -> None:
        going = self._run.all_components_stack.with_only_components(self.going)
        workloads = {
            part.component.name: [
                obj for obj in part.objects() if obj["kind"] in ("Deployment", "StatefulSet")
            ]
            for part in going.selected_components
        }
        for name, reason in find_reasons(workloads).items():
            self._spare_component(name, reason)
            self.left_undone.append(f"{name} was not reinstalled, since {reason}.")

    def _is_installed(self, name: str) -> bool:
        """Return whether the component is installed, and so needs the components it requires.

        A packaged component counts only if it has workloads.
        """
        record = self._site.record
        is_own = name not in catalog.built_in_component_names()
        return name in record.components if is_own else record.has_workloads(name)

    def _spare_component(self, name: str, reason: str) -> None:
        """Exclude a component, and those that it requires, from the removal phase of a rebuild."""
        if name in self.going:
            self.going.remove(name)
            [title] = (
                each.title
                for each in self._run.all_components_stack.components
                if each.name == name
            )
            self._site.warn(f"{title} is not reinstalled: {reason}.")
            self._exclude_dependencies_of(name)

    def _exclude_dependencies_of(self, name: str) -> None:
        [component] = (
            each for each in self._run.all_components_stack.components if each.name == name
        )
        for required in component.required_components(self._run.settings):
            self._spare_component(required, f"{name} stays, and requires it")

    def _back_up(self) -> bool:
        """Try to make a backup, and return whether one was made."""
        failures = len(self._failures)
        with self._record_failure_and_continue("No backup was made."):
            self._run.expire_cached_state()
            for reason in filter(
                None, (why_data_is_unreachable(self._site, n) for n in COMPONENTS)
            ):
                self._site.warn(undone := f"No backup was made: {reason}.")
                self.left_undone.append(undone)
                return False
            self._report.begin_step("Back up")
            require_writable_backup_folder(self._run.settings)
            make_backup_and_delete_expired(self._site)
        return len(self._failures) == failures

    def _take_down_components(self, cleanups: ExitStack) -> None:
        """Remove the workloads of the components that are being rebuilt, unless jobs are running.

        `cleanups` receives the cleanup that must follow even a failed or interrupted deploy.
        """
        run = self._run
        # During the question or the backup, a job may start or a node be cordoned.
        run.expire_cached_state()
        self._exclude_components_that_must_stay()
        if not (work := self._jobs_blocking_take_down()) and self.going:
            # This check makes pods, so it waits until the rebuild has been confirmed.
            self._exclude_components_without_images(partial(reasons_nodes_cannot_pull, self._site))
            with ExitStack() as closing:
                closing.enter_context(intake.refuse_jobs_during_rebuild(run.all_components_stack))
                # Check again now that new jobs are refused: no job can start after this check.
                if not (work := self._jobs_blocking_take_down()):
                    cleanups.push(closing.pop_all())
        if work:
            self._site.warn(f"Nothing is removed, since these jobs run: {job_names(work)}.")
            self.left_undone.append(f"Nothing was reinstalled, since these run: {job_names(work)}.")
            return
        if self._restarts_nodes:
            self.left_undone.append("Nothing was reinstalled, since a node had a restart due.")
        step = RemoveWorkloadsStep(run.all_components_stack.with_only_components(self.going))
        if changes := step.plan():
            self._report.begin_step(step.name)
            self._site.progress(f"Taking down {', '.join(self.going)}")
            run.plan.changes["uninstall"] = changes
            cleanups.callback(step.recreate_removed_objects)
            step.execute()

    def _jobs_blocking_take_down(self) -> list[Obj]:
        stack = self._run.all_components_stack.with_only_components(
            self._run.listed, with_held_upgrades=True
        )
        is_waiting = closed_queue_predicate(stack)
        found = (
            job for each in UninstallStep(stack).unwanted_objects_in_use() for job in each.work
        )
        return [job for job in found if not is_waiting(job)]

    def _verify(self) -> None:
        run = self._run
        self._report.begin_step("Verify")
        run.lock()
        run.survey.refresh(run.hosts)
        suite = Suite(run)
        verify.run_suite(suite)
        verify.print_results(suite.results)
        if suite.signal:
            sys.exit(128 + suite.signal)
        if failed := [each for each in suite.results.checks if each.outcome == FAILED]:
            lines = (f"{each.check} {each.subject}: {each.reason}" for each in failed)
            cause = "\n".join(["It is deployed, but these checks fail:", *lines])
            raise MlrackError(cause, "`mlrack doctor` looks for the cause.")
