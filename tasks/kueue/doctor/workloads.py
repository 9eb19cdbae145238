"""Explain why Kueue does not admit a job."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from mlrack.doctor.closed_queues import is_closed_on_purpose, job_in_closed_queue_finding
from mlrack.doctor.finding import Finding, rule
from mlrack.doctor.job_kinds import training_runtime_of
from mlrack.doctor.jobs import JUST_CREATED, Job, unfinished_jobs
from mlrack.doctor.quota import describe_requests_over_limit, total_pod_set_requests
from mlrack.doctor.snapshot import ClusterSnapshot, qualified_name
from mlrack.kube.amounts import sum_amounts
from mlrack.kube.jobs import is_finished, is_suspended
from mlrack.kube.objects import (
    Obj,
    condition,
    creation_timestamp,
    dig,
    is_condition_true,
    labels,
    name_of,
    namespace_of,
)
from mlrack.tasks.common.apis import QUEUE_LABEL

from .queues import INTEGRATIONS
from .quota import max_usable_quota_by_flavor


@dataclass(frozen=True)
class _PendingWorkload:
    """A Workload that has no quota yet."""

    cluster: ClusterSnapshot
    workload: Obj

    @property
    def quota_condition_message(self) -> str:
        return str(condition(self.workload, "QuotaReserved").get("message", ""))

    @property
    def local_queue(self) -> str:
        return f"LocalQueue/{namespace_of(self.workload)}/{self.workload['spec'].get('queueName')}"

    @property
    def cluster_queue(self) -> Obj:
        _, namespace, name = self.local_queue.split("/", 2)
        local = self.cluster.find("LocalQueue", name, namespace)
        return self.cluster.find("ClusterQueue", dig(local, "spec", "clusterQueue") or "") or {}

    def finding(
        self, cause: str, remedy: str, *evidence: str, fallback: bool = False, normal: bool = False
    ) -> Finding:
        own, queue = qualified_name(self.workload), self.cluster_queue
        needs = [self.local_queue, f"jobs of {self.local_queue}"]
        needs += [qualified_name(queue)] if queue else []
        return Finding(
            own,
            cause,
            [
                f"Kueue says: {self.quota_condition_message}"
                if self.quota_condition_message
                else "Kueue has given no reason",
                *evidence,
            ],
            remedy,
            self.cluster.kubectl("describe", on=queue or self.workload),
            needs=[*needs, own, "kueue"] if fallback else needs,
            normal=normal,
        )


def _pending_workloads(cluster: ClusterSnapshot) -> Iterator[_PendingWorkload]:
    for workload in cluster.all("Workload"):
        if not is_condition_true(workload, "QuotaReserved") and not is_finished(workload):
            yield _PendingWorkload(cluster, workload)


@rule("job-queue-missing", "kueue", rank=1400, for_members=True)
def job_queue_missing(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for job in unfinished_jobs(cluster):
        if (queue := _queue_label_of(job)) and (
            finding := missing_local_queue_finding(cluster, job.obj, queue)
        ):
            yield finding


def missing_local_queue_finding(cluster: ClusterSnapshot, job: Obj, queue: str) -> Finding | None:
    namespace = namespace_of(job)
    if cluster.find("LocalQueue", queue, namespace):
        return None
    known = [f"{namespace_of(found)}/{name_of(found)}" for found in cluster.all("LocalQueue")]
    name = f"LocalQueue/{namespace}/{queue}"
    return Finding(
        qualified_name(job),
        f"It names the queue {queue}, which {namespace} does not have, so it is never admitted.",
        [f"the LocalQueues: {', '.join(known[:8]) or 'none'}"],
        "Correct the job's label or namespace, or add the queue to local_queues.",
        cluster.kubectl("-n", namespace, "get", "localqueues.kueue.x-k8s.io"),
        breaks=[f"jobs of {name}"],
        needs=[name, "kueue"],
    )


@rule("job-not-queued", "kueue", rank=1405, for_members=True)
def job_not_queued(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for job in unfinished_jobs(cluster):
        queue = _queue_label_of(job)
        if not queue or job.kind not in INTEGRATIONS or job.descendants_of_kind("Workload"):
            continue
        runtime = [training_runtime_of(cluster, job.obj)[0]] if job.kind == "TrainJob" else []
        yield Finding(
            job.subject,
            "It was only just created, and Kueue has not queued it yet."
            if job.is_new
            else "Kueue has made no Workload for it, so it "
            + ("stays suspended." if is_suspended(job.obj) else "bypasses the quota."),
            [f"created at {creation_timestamp(job.obj)} for the queue {queue}"],
            "Look again in a minute." if job.is_new else "Kueue's log should say why.",
            cluster.kubectl("describe", on=job.obj)
            if job.is_new
            else cluster.deployment_logs_command("kueue-system", "kueue-controller-manager"),
            needs=[
                *("kueue", INTEGRATIONS[job.kind], job.subject, *runtime),
                f"LocalQueue/{namespace_of(job.obj)}/{queue}",
            ],
            normal=job.is_new,
        )


@rule("resource-not-in-queue", "kueue", rank=1410, for_members=True)
def resource_not_in_queue(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for waiting in _pending_workloads(cluster):
        if found := re.search(
            r"resource (\S+) unavailable in ClusterQueue", waiting.quota_condition_message
        ):
            defaults = [
                f"{qualified_name(limits)} adds a request for it"
                for limits in cluster.list_or_empty_if_refused("LimitRange")
                if namespace_of(limits) == namespace_of(waiting.workload)
                and any(
                    found[1] in item.get("defaultRequest", {}) for item in limits["spec"]["limits"]
                )
            ]
            yield waiting.finding(
                f"It asks for {found[1]}, which its queue does not cover, so it waits for ever.",
                "Drop that request, or give the queue a quota of it in cluster_queues.",
                *defaults,
            )


@rule("job-too-large", "kueue", rank=1415, for_members=True)
def job_too_large(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for waiting in _pending_workloads(cluster):
        queue, pod_sets = waiting.cluster_queue, waiting.workload["spec"].get("podSets") or []
        sized = ((s.get("minCount") or s.get("count", 1), s["template"]["spec"]) for s in pod_sets)
        over = describe_requests_over_limit(
            total_pod_set_requests(sized),
            dict(sum_amounts(max_usable_quota_by_flavor(cluster, queue).values())),
        )
        # With several flavors, one may be too small and another only busy.
        if over or (
            "maximum capacity" in waiting.quota_condition_message
            and "unused quota" not in waiting.quota_condition_message
        ):
            yield waiting.finding(
                "It asks for more than its queue's whole quota, so it is never admitted.",
                "Ask for less, or raise the quota in cluster_queues.",
                *over,
            )


@rule("waiting-for-quota", "kueue", rank=1420, for_members=True)
def waiting_for_quota(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for waiting in _pending_workloads(cluster):
        if _waits_in_closed_queue(waiting):
            yield job_in_closed_queue_finding(cluster, waiting.workload, waiting.cluster_queue)
        elif _is_waiting_normally(waiting):
            queue = waiting.cluster_queue
            holders = [
                f"{qualified_name(other)} holds quota"
                for other in cluster.all("Workload")
                if queue
                and dig(other, "status", "admission", "clusterQueue") == name_of(queue)
                and not is_finished(other)
            ]
            cause = "It waits in the queue. Suspended is normal until Kueue admits it."
            yield waiting.finding(cause, "Wait.", *holders[:5], fallback=True, normal=True)


def _waits_in_closed_queue(waiting: _PendingWorkload) -> bool:
    is_active = waiting.workload["spec"].get("active") is not False
    return is_active and is_closed_on_purpose(waiting.cluster, waiting.cluster_queue)


def _is_waiting_normally(waiting: _PendingWorkload) -> bool:
    if waiting.workload["spec"].get("active") is False:
        return False
    if waiting.quota_condition_message:
        return bool(
            re.search(
                r"unused quota|[Pp]reempt|waiting for|back.?off", waiting.quota_condition_message
            )
        )
    # In a StrictFIFO queue, Kueue looks only at the first Workload.
    strict = dig(waiting.cluster_queue, "spec", "queueingStrategy") == "StrictFIFO"
    created = creation_timestamp(waiting.workload)
    return strict or waiting.cluster.age(created) < JUST_CREATED


@rule("workload-not-admitted", "kueue", rank=1425, for_members=True)
def workload_not_admitted(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for waiting in _pending_workloads(cluster):
        if _is_waiting_normally(waiting) or _waits_in_closed_queue(waiting):
            continue
        if "MaximumExecutionTime" in condition(waiting.workload, "Evicted").get("reason", ""):
            limit = waiting.workload["spec"].get("maximumExecutionTimeSeconds")
            cause = f"It was stopped when it had run for its {limit} seconds."
            remedy = "Delete it, and submit one that goes on from a checkpoint."
        elif waiting.workload["spec"].get("active") is False:
            cause, remedy = "It has been deactivated.", "Set its spec.active, or submit it again."
        else:
            cause, remedy = "Kueue does not admit it.", "Correct what Kueue names."
        yield waiting.finding(cause, remedy, fallback=True)


@rule("admitted-but-suspended", "kueue", rank=1430, for_members=True)
def admitted_but_suspended(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for job in unfinished_jobs(cluster):
        for workload in job.descendants_of_kind("Workload") if is_suspended(job.obj) else ():
            since = condition(workload, "Admitted").get("lastTransitionTime")
            if is_condition_true(workload, "Admitted") and cluster.age(since) > JUST_CREATED:
                warnings = [event.get("message", "") for event in cluster.events(job.obj)]
                yield Finding(
                    job.subject,
                    "Kueue has admitted it, but cannot start it.",
                    [f"{qualified_name(workload)} was admitted at {since}", *warnings[:1]],
                    "Submit it again. From a TrainJob, first remove any empty field, such as "
                    '`limits: {}` or `value: ""`. An upgrade of Kueue or Trainer while it was '
                    "queued can cause this too.",
                    cluster.deployment_logs_command("kueue-system", "kueue-controller-manager"),
                    needs=["kueue", *(["starting TrainJobs"] if job.kind == "TrainJob" else [])],
                )


@rule("job-suspended", rank=1540, for_members=True)
def job_suspended(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for job in unfinished_jobs(cluster):
        if is_suspended(job.obj) and not (_queue_label_of(job) and cluster.serves("Workload")):
            patch = '{"suspend":false}'
            patch = f'{{"runPolicy":{patch}}}' if "runPolicy" in job.obj["spec"] else patch
            yield Finding(
                job.subject,
                "It is suspended and in no queue, so nothing will start it.",
                ["suspend is true, and Kueue does not manage it"],
                "Resume it.",
                cluster.kubectl("patch", "--type=merge", "-p", f'{{"spec":{patch}}}', on=job.obj),
                needs=["kueue"] if _queue_label_of(job) else [],
                normal=job.subject not in cluster.focus,
            )


def _queue_label_of(job: Job) -> str:
    return labels(job.obj).get(QUEUE_LABEL, "")
