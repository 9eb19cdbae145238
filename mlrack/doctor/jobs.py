"""Find training jobs, and the objects that their controllers create for them."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from mlrack.doctor.job_kinds import JOB_KINDS, job_kind_name
from mlrack.doctor.layout import concerns_platform
from mlrack.doctor.registry import RankedRegistry
from mlrack.doctor.snapshot import ClusterSnapshot, qualified_name
from mlrack.kube.jobs import is_finished
from mlrack.kube.objects import Obj, creation_timestamp, is_deleted, owner_refs

#: Seconds in which a new job's controllers should have acted.
JUST_CREATED = 60
#: The kinds of the objects that a job may own.
JOB_PARTS = RankedRegistry[str]()
JOB_PARTS.add("Job", "Pod", rank=20)


@dataclass
class Job:
    cluster: ClusterSnapshot
    obj: Obj

    @property
    def kind(self) -> str:
        return job_kind_name(self.obj)

    @property
    def subject(self) -> str:
        return qualified_name(self.obj)

    @property
    def is_new(self) -> bool:
        return self.cluster.age(creation_timestamp(self.obj)) < JUST_CREATED

    @cached_property
    def job_and_descendants(self) -> list[Obj]:
        """The job and all the objects that it owns, directly or indirectly."""
        children = self.cluster.compute_once(
            "children", lambda: _objects_by_owner_uid(self.cluster)
        )
        members = {self.obj["metadata"]["uid"]: self.obj}
        todo = list(members)
        while todo:
            for child in children.get(todo.pop(), ()):
                if (uid := child["metadata"]["uid"]) not in members:
                    members[uid] = child
                    todo.append(uid)
        return list(members.values())

    @property
    def job_and_descendant_names(self) -> list[str]:
        return list(map(qualified_name, self.job_and_descendants))

    def descendants_of_kind(self, kind: str) -> list[Obj]:
        """Return the job's objects of one kind.

        Raise an error if the kind cannot be read, so that no rule concludes that there are none.
        """
        self.cluster.all(kind)
        return [
            member for member in self.job_and_descendants[kind != "Pod" :] if member["kind"] == kind
        ]


def top_level_jobs(cluster: ClusterSnapshot) -> list[Job]:
    """Return the top-level jobs, without those that another job owns."""

    def find() -> list[Job]:
        objects = [obj for kind in JOB_KINDS for obj in cluster.list_or_empty_if_refused(kind.name)]
        uids = {obj["metadata"]["uid"] for obj in objects}
        own = (obj for obj in objects if not any(owner["uid"] in uids for owner in owner_refs(obj)))
        return [
            Job(cluster, obj)
            for obj in own
            if not is_deleted(obj) and concerns_platform(cluster, obj)
        ]

    return cluster.compute_once("jobs", find)


def unfinished_jobs(cluster: ClusterSnapshot, kind: str = "") -> list[Job]:
    return [
        job
        for job in top_level_jobs(cluster)
        if kind in ("", job.kind) and not is_finished(job.obj)
    ]


def _objects_by_owner_uid(cluster: ClusterSnapshot) -> dict[str, list[Obj]]:
    children = defaultdict(list)
    for kind in JOB_PARTS:
        for obj in cluster.list_or_empty_if_refused(kind):
            for owner in owner_refs(obj):
                children[owner["uid"]].append(obj)
    return children
