"""Find the jobs that have failed, or that have got no pods."""

from collections.abc import Iterator

from mlrack.doctor.finding import Finding, rule
from mlrack.doctor.job_kinds import job_kind
from mlrack.doctor.jobs import JUST_CREATED, Job, top_level_jobs, unfinished_jobs
from mlrack.doctor.snapshot import ClusterSnapshot
from mlrack.doctor.troubled_pods import RECENT
from mlrack.kube.jobs import is_suspended
from mlrack.kube.objects import condition, creation_timestamp, dig, is_condition_true


@rule("job-failed", rank=1535, for_members=True)
def find_failed_jobs(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for job in top_level_jobs(cluster):
        state = dig(job.obj, "status", "state", default={})
        if is_condition_true(job.obj, "Failed"):
            failure = condition(job.obj, "Failed")
        elif isinstance(state, dict) and state.get("phase") in ("Failed", "Aborted"):
            failure = state
        else:
            continue
        if cluster.age(failure.get("lastTransitionTime")) < RECENT or job.subject in cluster.focus:
            yield Finding(
                job.subject,
                "The job has failed.",
                [f"{failure.get('reason', 'Failed')}: {failure.get('message', 'no message')}"],
                "Correct what the message names, and submit it again.",
                cluster.kubectl("describe", on=job.obj),
                needs=job.job_and_descendant_names,
            )


@rule("job-without-pods", rank=1545, for_members=True)
def find_jobs_without_pods(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for job in unfinished_jobs(cluster):
        if not (is_suspended(job.obj) or _has_just_started(job) or job.descendants_of_kind("Pod")):
            warnings = [
                e.get("message", "")
                for each in job.job_and_descendants
                for e in cluster.events(each)
            ]
            yield Finding(
                job.subject,
                "Its controller has made no pod for it.",
                warnings[:2] or [f"created at {creation_timestamp(job.obj)}"],
                "Its events, or its controller's log, should say why.",
                cluster.kubectl("describe", on=job.obj),
                needs=[
                    *job.job_and_descendant_names,
                    f"pods of {job.subject}",
                    job_kind(job.obj).component,
                ],
            )


def _has_just_started(job: Job) -> bool:
    changes = (c.get("lastTransitionTime") for c in dig(job.obj, "status", "conditions") or [])
    return job.is_new or any(job.cluster.age(at) < JUST_CREATED for at in filter(None, changes))
