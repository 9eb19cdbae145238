"""Run doctor's rules, and reduce their findings to the root causes."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from mlrack.doctor.finding import RULES, Finding, Rule
from mlrack.doctor.snapshot import ClusterSnapshot
from mlrack.errors import MlrackError, as_message, short_list
from mlrack.kube.api.transport import ApiServerUnreachable
from mlrack.kube.display import as_printable_line
from mlrack.kube.objects import Obj

FORMAT = 1
_CONSEQUENCES_SHOWN = 5


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]
    #: The findings that are worth knowing but are not faults.
    notes: list[Finding]
    #: The checks that could not be made, each with the reason.
    unchecked: list[str]

    @property
    def exit_status(self) -> int:
        """The exit status: 2 for a fault, otherwise 1 if some checks could not be made, else 0."""
        return 2 if self.findings else 1 if self.unchecked else 0

    def as_json_document(self, error: str | None = None) -> Obj:
        return {
            "format": FORMAT,
            "healthy": not (self.exit_status or error),
            "error": error,
            "findings": list(map(_finding_as_json, self.findings)),
            "notes": list(map(_finding_as_json, self.notes)),
            "unchecked": self.unchecked,
        }


def examine_cluster(cluster: ClusterSnapshot) -> Diagnosis:
    return report_root_causes(cluster, run_rules(cluster))


def run_rules(cluster: ClusterSnapshot, rules: Iterable[Rule] | None = None) -> list[Finding]:
    """Run the rules, and return every finding, including those that are only consequences.

    A rule that fails does not stop the other rules.
    """
    found = []
    for rule in rules or [
        each for each in RULES if each.for_members or cluster.can_read_whole_platform
    ]:
        if rule.component and not cluster.enabled(rule.component):
            continue
        try:
            for finding in rule.check(cluster):
                found.append(replace(finding, rule=rule.name))
        except ApiServerUnreachable:
            raise
        except MlrackError as error:
            cluster.note_skipped_check(error.cause)
        except Exception as error:
            cluster.note_skipped_check(
                f"Rule {rule.name} failed, which is a bug in mlrack: {error!r}"
            )
    return found


def report_root_causes(
    cluster: ClusterSnapshot,
    symptoms: list[Finding],
    include: Callable[[Finding], bool] = lambda _: True,
) -> Diagnosis:
    """Return a diagnosis with the root causes of those of doctor's findings that `include` accepts.

    The causes that explain other findings come first.
    """
    # After a failed deploy, the objects that it had yet to create are expected to be missing, so
    # those findings and their consequences are dropped.
    roots = [
        root
        for root in _root_cause_findings(symptoms, include)
        if not (root.absence and cluster.deploying)
    ]
    merged = sorted(_merge_findings_by_cause(roots), key=lambda finding: not finding.consequences)
    faults, notes = ([each for each in merged if each.normal == normal] for normal in (False, True))
    return Diagnosis(faults, notes, list(map(as_printable_line, cluster.unchecked)))


def format_finding(finding: Finding) -> str:
    causes: dict[str, str] = {}
    for each in finding.consequences:  # The rules' order puts the most useful cause first.
        causes.setdefault(short_list([each.subject, *each.also]), each.cause)
    follows = [f"{subjects}: {cause}" for subjects, cause in causes.items()]
    if (more := len(follows) - _CONSEQUENCES_SHOWN) > 0:
        follows[_CONSEQUENCES_SHOWN:] = [f"and {more} more"]
    rows = [
        ("cause", finding.cause),
        *(("" if index else "evidence", line) for index, line in enumerate(finding.evidence)),
        ("remedy", finding.remedy),
        ("next", finding.command),
        *(("" if index else "effects", line) for index, line in enumerate(follows)),
    ]
    lines = (f"  {label + ':' if label else '':10}{text}" for label, text in rows if text)
    return "\n".join([f"{short_list([finding.subject, *finding.also])} [{finding.rule}]", *lines])


def _root_cause_findings(
    symptoms: list[Finding], include: Callable[[Finding], bool]
) -> list[Finding]:
    dependents: dict[str, list[int]] = defaultdict(list)
    for index, symptom in enumerate(symptoms):
        for name in symptom.needs:
            dependents[name].append(index)

    def consequences(start: int) -> set[int]:
        reached, followed, todo = {start}, set[str](), [start]
        while todo:
            symptom = symptoms[todo.pop()]
            for name in {symptom.subject, *symptom.breaks} - followed:
                followed.add(name)
                new = [
                    index
                    for index in dependents.get(name, ())
                    # A note, such as a normal wait, is never the cause of a fault.
                    if index not in reached and (symptoms[index].normal or not symptom.normal)
                ]
                reached.update(new)
                todo += new
        return reached

    # Among faults that cause each other, the first reaches the others, and so becomes the root.
    roots: dict[int, set[int]] = {}
    explained: set[int] = set()
    for index in range(len(symptoms)):
        if index not in explained:
            reached = consequences(index)
            for earlier in reached & roots.keys():
                del roots[earlier]
            roots[index] = reached
            explained |= reached

    def folded(root: int, reached: set[int]) -> Finding:
        # Another rule's finding about the same subject adds nothing.
        others = (symptoms[index] for index in sorted(reached))
        own = symptoms[root].subject
        return replace(symptoms[root], consequences=[s for s in others if s.subject != own])

    chosen = {index for index, symptom in enumerate(symptoms) if include(symptom)}
    return [folded(index, reached) for index, reached in roots.items() if reached & chosen]


def _merge_findings_by_cause(findings: list[Finding]) -> list[Finding]:
    groups: dict[tuple[str, str], list[Finding]] = defaultdict(list)
    for finding in findings:
        groups[finding.rule, finding.cause].append(finding)
    merged = []
    for group in groups.values():
        first = group[0]
        subject, *also = dict.fromkeys(as_printable_line(finding.subject) for finding in group)
        merged.append(
            replace(
                first,
                subject=subject,
                also=tuple(also),
                cause=as_printable_line(first.cause),
                evidence=tuple(filter(None, map(as_printable_line, first.evidence))),
                remedy=as_message(as_printable_line(first.remedy)),
                consequences=_merge_findings_by_cause(
                    [each for found in group for each in found.consequences]
                ),
            )
        )
    return merged


def _finding_as_json(finding: Finding) -> Obj:
    return {
        "rule": finding.rule,
        "subjects": [finding.subject, *finding.also],
        "cause": finding.cause,
        "evidence": list(finding.evidence),
        "remedy": finding.remedy,
        "command": finding.command,
        "consequences": [
            {"rule": each.rule, "subjects": [each.subject, *each.also], "cause": each.cause}
            for each in finding.consequences
        ],
    }
