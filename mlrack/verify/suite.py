"""Hold the state that the checks of one verify run share, and record their results."""

import secrets
import signal
from collections.abc import Generator, Sequence
from types import FrameType
from typing import Any

import click
import pytest

from mlrack.deploy import catalog
from mlrack.errors import MlrackError
from mlrack.interrupts import raise_in_main_greenlet, set_termination_handler
from mlrack.run import Run
from mlrack.stack.stranded import why_data_is_unreachable
from mlrack.verify.results import FAILED, NOT_EXECUTED, PASSED, SKIPPED, CheckResult, VerifyResults
from mlrack.verify.runner import WorkloadRunner
from mlrack.verify.workloads import WorkloadManifests


class Suite:
    """The pytest plugin that selects the checks, records their results and cleans up."""

    def __init__(self, run: Run, *, quick: bool = False, checks: Sequence[str] = ()) -> None:
        self.run, self.results = run, VerifyResults()
        self.parts = run.stack.selected_components
        #: The signal that ended the run; 0 for none.
        self.signal = 0
        #: The entries of `checks` that match no check's name.
        self.unmatched = list(checks)
        self._quick, self._checks = quick, checks
        self._runner: WorkloadRunner | None = None
        self._closing = False
        self._seconds = 0.0
        self._handlers: dict[int, Any] = {}

    def why_component_is_skipped(self, component: str) -> str:
        """Return why a deploy with these settings omits the component, or "" if it does not."""
        if not any(part.component.name == component for part in self.run.stack.parts):
            return f"{catalog.declared[component].task_name} is switched off"
        if held := self.run.stack.held.get(component):
            return f"{component} is held: {held.note}"
        by = "`only`" if component in self.run.listed else "deploy.py"
        return "" if self.run.stack.is_selected(component) else f"{by} leaves out {component}"

    def includes_component(self, component: str) -> bool:
        return not self.why_component_is_skipped(component)

    def open_runner(self) -> WorkloadRunner:
        """Create the test workload runner, and take the lock that allows one verify at a time.

        Only the first check that runs a workload calls this, so a quick run writes nothing.
        """
        site = self.run.site
        workloads = WorkloadManifests(
            site, secrets.token_hex(3), without_kueue=not self.includes_component("kueue")
        )
        self._runner = WorkloadRunner(site, workloads, _print_progress, self._diagnose)
        self._runner.open()
        return self._runner

    def catch_signals(self) -> None:
        """Make termination signals end the run as Ctrl-C does, with the workloads removed."""
        self._handlers = set_termination_handler(self._handle_termination_signal)

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        # The quick checks run before those with workloads, which take minutes.
        items.sort(key=_does_check_run_workload)
        items[:] = [item for item in items if not (self._quick and _does_check_run_workload(item))]
        if self._checks:
            names = {item: item.name.removeprefix("test_") for item in items}
            self.unmatched = [c for c in self._checks if not any(c in n for n in names.values())]
            chosen = [item for item in items if any(c in names[item] for c in self._checks)]
            items[:] = [] if self.unmatched else chosen

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        for marker in item.iter_markers("needs"):
            for component in marker.args:
                if reason := self.why_component_is_skipped(component):
                    pytest.skip(reason)
        needed = [name for marker in item.iter_markers("needs") for name in marker.args]
        part = item.callspec.params.get("part") if hasattr(item, "callspec") else None
        for component in [*needed, *([part.component.name] if part else [])]:
            if reason := why_data_is_unreachable(self.run.site, component):
                pytest.skip(f"{component} is down until its node returns: {reason}")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        error = call.excinfo.value if call.excinfo else None
        if isinstance(error, AssertionError | MlrackError) and str(error):
            report.longrepr = str(error)
        # A check's fixtures may do all its work, so their time counts as well.
        self._seconds = report.duration + (self._seconds if call.when == "call" else 0)
        if error or call.when == "call":
            self._record_check_result(item, report)
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._closing = True
        try:
            if self._runner:
                self._runner.close()
        except MlrackError as error:
            failure = CheckResult("cleanup", "", FAILED, error.cause, error.remedy, True, 0)
            self.results.checks.append(failure)
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        finally:
            for number, handler in self._handlers.items():
                signal.signal(number, handler)
        if self.results.counts_by_outcome()[FAILED] and not self.signal:
            self._diagnose()

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for paragraph in (*self.results.diagnosis, self.results.summary()):
            terminalreporter.write_line(f"\n{paragraph}")

    def _handle_termination_signal(self, number: int, frame: FrameType | None) -> None:
        again, self.signal = self.signal, number
        self.results.interrupted = True
        if again or not self._closing:
            raise_in_main_greenlet(KeyboardInterrupt())

    def _diagnose(self) -> None:
        if not self.signal:
            from mlrack.doctor import explain_failure

            paragraphs = explain_failure(self.run).strip().split("\n\n")
            known = set(map(_heading_and_cause, self.results.diagnosis))
            new = [text for text in paragraphs if text and _heading_and_cause(text) not in known]
            self.results.diagnosis += new

    def _record_check_result(self, item: pytest.Item, report: pytest.TestReport) -> None:
        measured = str(dict(report.user_properties).get("measured", ""))
        outcome, text = (PASSED, measured) if report.passed else (FAILED, report.longreprtext)
        if isinstance(report.longrepr, tuple):
            text = report.longrepr[2].removeprefix("Skipped: ")
            outcome = NOT_EXECUTED if text.startswith(f"{NOT_EXECUTED}: ") else SKIPPED
            text = text.removeprefix(f"{NOT_EXECUTED}: ")
        check, _, subject = item.name.removeprefix("test_").removesuffix("]").partition("[")
        if report.when == "teardown":
            check, subject = "cleanup", check
        reason, _, details = text.strip().partition("\n")
        seconds = round(self._seconds, 2)
        result = CheckResult(
            check, subject, outcome, reason, details, _does_check_run_workload(item), seconds
        )
        self.results.checks.append(result)


def _heading_and_cause(paragraph: str) -> str:
    """Return a doctor finding's heading and cause, which stay the same during a run."""
    return "\n".join(paragraph.splitlines()[:2])


def _does_check_run_workload(item: pytest.Item) -> bool:
    """Return whether a pytest check runs a workload on the cluster.

    Its use of the workload runner's fixture decides, so a user's own check has no marker to forget.
    """
    return "open_runner" in getattr(item, "fixturenames", ())


def _print_progress(text: str) -> None:
    click.echo(text, err=True)
