"""Diagnose why something does not work, without writing to the cluster or to a host."""

from mlrack.doctor.report import examine_cluster, format_finding
from mlrack.doctor.snapshot import ClusterSnapshot
from mlrack.errors import as_message
from mlrack.run import Run

_SHOWN_AFTER_FAILURE = 5


def explain_failure(run: Run, *, deploying: bool = False) -> str:
    """Return doctor's findings as text to follow the error of a deploy or a test, or "" if none."""
    try:
        findings = examine_cluster(ClusterSnapshot.of(run, deploying=deploying)).findings
    except Exception:  # A failure of doctor must never replace the error that it explains.
        return ""
    paragraphs = [f"doctor: {format_finding(found)}" for found in findings[:_SHOWN_AFTER_FAILURE]]
    if (more := len(findings) - _SHOWN_AFTER_FAILURE) > 0:
        paragraphs.append(as_message(f"doctor: `mlrack doctor` shows {more} more."))
    return "".join(f"\n{text}\n" for text in paragraphs)
