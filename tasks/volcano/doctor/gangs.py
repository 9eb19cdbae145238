"""Explain why Volcano does not start a job's gang of pods."""

from collections.abc import Iterator
from dataclasses import replace

from mlrack.doctor.closed_queues import is_closed_on_purpose, job_in_closed_queue_finding
from mlrack.doctor.finding import Finding, file_rule, rule
from mlrack.doctor.job_kinds import training_runtime_of
from mlrack.doctor.jobs import JUST_CREATED, unfinished_jobs
from mlrack.doctor.pod_sets import total_job_requests
from mlrack.doctor.quota import describe_requests_over_limit
from mlrack.doctor.snapshot import ClusterSnapshot, qualified_name
from mlrack.doctor.trials import is_object_in_job_file, jobs_in_file
from mlrack.kube.amounts import parse_resource_amounts
from mlrack.kube.jobs import is_suspended
from mlrack.kube.objects import (
    Obj,
    annotations,
    condition,
    creation_timestamp,
    dig,
    name_of,
    namespace_of,
    owner_refs,
)
from mlrack.kube.pods import has_ended
from mlrack.tasks.common.apis import POD_GROUP
from mlrack.tasks.common.gangs import uses_volcano, volcano_queue_of


@rule("default-scheduler", "volcano", rank=1510, for_members=True)
def gang_uses_default_scheduler(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for job in unfinished_jobs(cluster, "TrainJob"):
        pods = [
            p for p in job.descendants_of_kind("Pod") if p["spec"].get("schedulerName") != "volcano"
        ]
        if pods and (
            job.descendants_of_kind("PodGroup")
            or uses_volcano(training_runtime_of(cluster, job.obj)[1])
        ):
            yield Finding(
                job.subject,
                "Its pods go to the default scheduler, which does no gang scheduling.",
                [
                    f"{qualified_name(pods[0])} says schedulerName: "
                    f"{pods[0]['spec'].get('schedulerName')}"
                ],
                "The runtime's pod must say schedulerName: volcano. Then submit the job again.",
                cluster.kubectl("get", "-o", "yaml", on=pods[0]),
                needs=[job.subject],
            )


@rule("podgroup-missing", "volcano", rank=1515, for_members=True)
def podgroup_missing(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for job in unfinished_jobs(cluster, "TrainJob"):
        if (
            job.is_new
            or is_suspended(job.obj)
            or not uses_volcano(training_runtime_of(cluster, job.obj)[1])
        ):
            continue
        if not cluster.find("PodGroup", name_of(job.obj), namespace_of(job.obj)):
            warnings = [event.get("message", "") for event in cluster.events(job.obj)]
            yield Finding(
                job.subject,
                "Trainer has made no PodGroup for it, so Volcano does not schedule its pods.",
                ["its runtime has podGroupPolicy.volcano", *warnings[:1]],
                "If Volcano came after Trainer, restart Trainer. Otherwise read its log.",
                cluster.deployment_logs_command(
                    "kubeflow-system", "kubeflow-trainer-controller-manager"
                ),
                breaks=job.job_and_descendant_names,
                needs=["trainer_v2", "volcano"],
            )


def _pending_pod_groups(cluster: ClusterSnapshot) -> Iterator[tuple[Obj, list[Obj]]]:
    """Yield each PodGroup that does not run yet, with its pods."""
    members: dict[tuple[str, str], list[Obj]] = {}
    for pod in cluster.all("Pod"):
        group_name = annotations(pod).get(POD_GROUP, "")
        members.setdefault((namespace_of(pod), group_name), []).append(pod)
    released = (job for job in unfinished_jobs(cluster) if not is_suspended(job.obj))
    wanted = {name for job in released for name in job.job_and_descendant_names}
    for group in cluster.all("PodGroup"):
        pods = members.get((namespace_of(group), name_of(group)), [])
        waits = dig(group, "status", "phase") not in ("Running", "Completed")
        # A job that is suspended or over keeps its PodGroup, without pods.
        lone = not owner_refs(group)
        if waits and (lone or qualified_name(group) in wanted or not all(map(has_ended, pods))):
            yield group, pods


def _pod_group_finding(
    cluster: ClusterSnapshot,
    group: Obj,
    pods: list[Obj],
    cause: str,
    evidence: list[str],
    remedy: str,
) -> Finding:
    return Finding(
        qualified_name(group),
        cause,
        evidence,
        remedy,
        cluster.kubectl("describe", on=group),
        breaks=[
            *(f"scheduling {qualified_name(pod)}" for pod in pods),
            *(f"pods of {o['kind']}/{namespace_of(group)}/{o['name']}" for o in owner_refs(group)),
        ],
        needs=["volcano", f"Queue/{_pod_group_queue_name(group)}"],
    )


def _pod_group_queue_name(group: Obj) -> str:
    return str(dig(group, "spec", "queue") or "default")


@rule("podgroup-queue", "volcano", rank=1520, for_members=True)
def podgroup_blocked_by_queue(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for group, pods in _pending_pod_groups(cluster):
        name = _pod_group_queue_name(group)
        queue = cluster.find("Queue", name)
        asked = parse_resource_amounts(dig(group, "spec", "minResources"))
        if dig(queue, "status", "state") != "Open":
            state = f"is {dig(queue, 'status', 'state')}" if queue else "does not exist"
            cause = f"Its Volcano queue {name} is not there to take it."
            remedy = "Name another queue, or add this one to volcano_queues."
            yield _pod_group_finding(cluster, group, pods, cause, [f"Queue {name} {state}"], remedy)
        elif queue and is_closed_on_purpose(cluster, queue):
            found = job_in_closed_queue_finding(cluster, group, queue)
            yield replace(
                found, breaks=[*found.breaks, *(f"scheduling {qualified_name(p)}" for p in pods)]
            )
        elif over := describe_requests_over_limit(
            asked, parse_resource_amounts(dig(queue, "spec", "capability"))
        ):
            cause = f"The gang is larger than the capability of the Volcano queue {name}."
            remedy = "Ask for less, or raise the capability in volcano_queues."
            yield _pod_group_finding(cluster, group, pods, cause, over, remedy)


@rule("gang-waiting", "volcano", rank=1525, for_members=True)
def gang_waiting(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for group, pods in _pending_pod_groups(cluster):
        if is_closed_on_purpose(cluster, cluster.find("Queue", _pod_group_queue_name(group))):
            continue
        least = dig(group, "spec", "minMember", default=0)
        said = condition(group, "Unschedulable").get("message", "")
        evidence = [f"minMember is {least}, and it has {len(pods)} pods", said]
        old = cluster.age(creation_timestamp(group)) > JUST_CREATED
        # Volcano's own jobs get their pods only once the queue has room.
        early = not pods and dig(group, "status", "phase") == "Pending"
        if len(pods) < least and (old or said) and not early:
            cause = "The gang has fewer pods than its minMember, so none of them starts."
            remedy = "Find out why the others were not created, or lower minMember."
            needs = [f"new pods in {namespace_of(group)}"]
        elif said or old:
            cause = "There is no room for the whole gang at once, so none of its pods starts."
            remedy = "Wait for other jobs to end, or ask for less."
            needs = ["GPUs", *(f"GPUs for {qualified_name(pod)}" for pod in pods)]
        else:
            continue
        found = _pod_group_finding(cluster, group, pods, cause, evidence, remedy)
        yield replace(found, needs=[*found.needs, qualified_name(group), *needs])


@file_rule("file-gang", "volcano", rank=1710)
def job_file_volcano_queue_problems(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for obj in jobs_in_file(cluster):
        if (name := volcano_queue_of(cluster, obj)) and not is_object_in_job_file(
            cluster, f"Queue/{name}"
        ):
            queue = cluster.find("Queue", name)
            state = dig(queue, "status", "state", default="missing")
            over = describe_requests_over_limit(
                total_job_requests(cluster, obj),
                parse_resource_amounts(dig(queue, "spec", "capability")),
            )
            if queue and is_closed_on_purpose(cluster, queue):
                yield job_in_closed_queue_finding(cluster, obj, queue)
            elif over or state != "Open":
                yield Finding(
                    qualified_name(obj),
                    f"The Volcano queue {name} would never take it.",
                    over or [f"that queue is {state}"],
                    "Ask for less." if over else "Name another queue.",
                    cluster.kubectl("get", "queues.scheduling.volcano.sh"),
                    needs=[f"Queue/{name}"],
                )
