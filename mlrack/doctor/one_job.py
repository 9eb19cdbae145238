"""Explain why one job is not running."""

from dataclasses import replace

from mlrack.doctor.finding import Finding
from mlrack.doctor.job_kinds import JOB_KINDS
from mlrack.doctor.jobs import Job
from mlrack.doctor.report import Diagnosis, report_root_causes, run_rules
from mlrack.doctor.snapshot import ClusterSnapshot
from mlrack.errors import MlrackError
from mlrack.kube.jobs import is_finished, is_suspended
from mlrack.kube.objects import dig, name_of, namespace_of, owner_refs
from mlrack.kube.pods import has_ended, why_pod_is_not_ready
from mlrack.settings.types import did_you_mean


def examine_job(cluster: ClusterSnapshot, name: str, namespace: str | None) -> Diagnosis:
    job = _find_job_by_name(cluster, name, namespace)
    cluster.focus = set(job.job_and_descendant_names)
    report = report_root_causes(
        cluster, run_rules(cluster), lambda found: found.subject in cluster.focus
    )
    if report.findings:
        return report
    state, settled = _describe_job_state(job)
    if report.notes and not settled:
        return report
    note = Finding(
        job.subject,
        state,
        [
            trouble.reason
            for trouble in map(why_pod_is_not_ready, job.descendants_of_kind("Pod")[:3])
            if trouble
        ],
        "",
        cluster.kubectl("describe", on=job.obj),
        normal=True,
        rule="job-state",
    )
    # The checks that could not be made matter only while there is something to explain.
    notes = [*report.notes, *report_root_causes(cluster, [note]).notes]
    return replace(report, notes=notes, unchecked=[] if settled else report.unchecked)


def _describe_job_state(job: Job) -> tuple[str, bool]:
    """Return the job's state in words, and whether the job is running or has finished."""
    if is_finished(job.obj) or has_ended(job.obj):
        return "It has finished.", True
    if is_suspended(job.obj):
        return "It is suspended, which is normal until its queue has admitted it.", False
    if dig(job.obj, "spec", "schedulingGates"):
        return (
            "It waits behind a scheduling gate, which is normal until its queue admits it.",
            False,
        )
    phases = [dig(pod, "status", "phase") for pod in job.descendants_of_kind("Pod")]
    running = phases.count("Running")
    if running and "Pending" not in phases:
        return f"It is running, in {running} of {len(phases)} pods.", True
    return "It is starting, and nothing is in its way. A large image takes minutes to pull.", False


def _find_job_by_name(cluster: ClusterSnapshot, text: str, namespace: str | None) -> Job:
    word, _, name = text.rpartition("/")
    words = {each.name.lower(): each.name for each in JOB_KINDS}
    words |= {each.alias: each.name for each in JOB_KINDS if each.alias} | {"pod": "Pod"}
    kind = words.get(word.lower().removesuffix("s"))
    if word and not kind:
        raise MlrackError(f"{word!r} is not a kind of job.", f"Use one of {', '.join(words)}.")
    kinds = [kind] if kind else list(dict.fromkeys(words.values()))
    listed = ((each, obj) for each in kinds for obj in cluster.list_or_empty_if_refused(each))
    known = [(each, obj) for each, obj in listed if namespace in (None, namespace_of(obj))]
    named = [(each, obj) for each, obj in known if name_of(obj) == name]
    # A job may own another job of the same name.
    uids = {obj["metadata"]["uid"] for _, obj in named}
    named = [
        (each, obj) for each, obj in named if not any(o["uid"] in uids for o in owner_refs(obj))
    ]
    named = [(each, obj) for each, obj in named if each != "Pod"] or named
    if len(named) > 1:
        choices = (f"{each.lower()}/{name} -n {namespace_of(obj)}" for each, obj in named)
        raise MlrackError(f"Several jobs are named {name}.", f"Say which: {', '.join(choices)}.")
    if not named:
        searched = cluster.namespace if cluster.is_limited_to_one_namespace else namespace
        where = f"in {searched}" if searched else "in any namespace"
        if cluster.unchecked:
            raise MlrackError(
                f"Could not look for the job {name!r} {where}: {cluster.unchecked[0]}",
                "If it is in another team, add -n TEAM. If not, ask your administrator for access.",
            )
        names = sorted({name_of(obj) for _, obj in known})[:200]
        remedy = did_you_mean(name, names) if names else ""
        raise MlrackError(f"There is no job {name!r} {where}.", remedy)
    return Job(cluster, named[0][1])
