"""Carry the TrainJobs that wait in a queue across the upgrade to Trainer 2.2 or later.

Trainer 2.2 replaces `podTemplateOverrides` with `runtimePatches`. Kueue adds an entry to that field
when a TrainJob is created, and never starts a TrainJob that lacks the entry.
"""

from collections.abc import Iterator

from mlrack.component import JobKind, Step, Upgrade
from mlrack.kube.changes import Change
from mlrack.kube.jobs import is_suspended
from mlrack.kube.objects import Obj, Ref, dig, labels, owner_refs
from mlrack.pins import major_minor
from mlrack.site import Site
from mlrack.tasks.common.apis import JOBSET_API, KUEUE_GROUP, QUEUE_LABEL, TRAINER_API

TRAIN_JOBS = JobKind(TRAINER_API, "TrainJob")
#: The key of a note that stays in the record from the start of the upgrade until the TrainJobs are
#: carried over. Under `except`, it lists the UIDs of the TrainJobs that lose a field and so must
#: not start.
NOTE = "carry_over_trainjobs"
_KUEUE = f"{KUEUE_GROUP}/manager"
_DROPPED_FIELDS = ("podTemplateOverrides", "labels", "annotations")


def introduces_runtime_patches_field(upgrade: Upgrade) -> bool:
    return () < major_minor(upgrade.running) < (2, 2) <= major_minor(upgrade.wanted)


def can_migrate_queued_trainjob(job: Obj) -> bool:
    """Return whether the TrainJob waits in a queue and loses nothing under the new CRD.

    The new CRD drops some fields, and accepts only a number for `numProcPerNode`.
    """
    processes = dig(job, "spec", "trainer", "numProcPerNode", default=1)
    is_whole = isinstance(processes, int) and not any(map(job["spec"].get, _DROPPED_FIELDS))
    return is_whole and _is_waiting_in_queue(job)


def _is_waiting_in_queue(job: Obj) -> bool:
    return QUEUE_LABEL in labels(job) and is_suspended(job)


class BeginTrainJobMigrationStep(Step):
    """A step that notes in the cluster that queued TrainJobs must migrate, before Trainer upgrades.

    If the run is killed, the next run finds the note and finishes the migration.
    """

    name = "Trainer v2: prepare the upgrade"
    component = "trainer_v2"

    def __init__(self, site: Site) -> None:
        self._site = site

    def plan(self) -> list[Change]:
        if self._site.get_persistent_note(NOTE):
            return []
        # Such jobs get this far only with `upgrade_with_jobs` or `disrupt_jobs`.
        for job in self._unmigratable_trainjobs():
            self._site.warn(f"{Ref.of(job)} will not start after the upgrade. Submit it again.")
        return [Change("run", "the migration of the TrainJobs that wait in a queue")]

    def execute(self) -> None:
        uids = [job["metadata"]["uid"] for job in self._unmigratable_trainjobs()]
        self._site.set_persistent_note(NOTE, {"except": uids})
        self._site.save_record(self._site.record)

    def _unmigratable_trainjobs(self) -> list[Obj]:
        jobs = filter(_is_waiting_in_queue, TRAIN_JOBS.unfinished_jobs(self._site))
        return [job for job in jobs if not can_migrate_queued_trainjob(job)]


class MigrateQueuedTrainJobsStep(Step):
    """A step that adds Kueue's entry to the `runtimePatches` of each waiting TrainJob."""

    name = "Trainer v2: carry over the waiting TrainJobs"
    component = "trainer_v2"

    def __init__(self, site: Site) -> None:
        self._site = site

    def plan(self) -> list[Change]:
        if not self._site.get_persistent_note(NOTE):
            return []
        note = "it gets the entry without which the new Kueue cannot start it"
        changes = [
            Change("change", str(Ref.of(job)), note=note) for job in self._trainjobs_to_migrate()
        ]
        return changes or [Change("change", "the record", note="no TrainJob is left to carry over")]

    def execute(self) -> None:
        client = self._site.cluster
        for job in list(self._trainjobs_to_migrate()):
            ref, uid = Ref.of(job), job["metadata"]["uid"]
            # Most of a JobSet is immutable, so the new Trainer has to recreate it. The JobSet of a
            # waiting job has no pods to lose.
            jobset = client.get(JOBSET_API, "JobSet", ref.name, ref.namespace)
            if jobset and any(owner["uid"] == uid for owner in owner_refs(jobset)):
                client.delete(jobset)
            entry = {"manager": _KUEUE, "trainingRuntimeSpec": {"template": {"spec": {}}}}
            patches = [*dig(job, "spec", "runtimePatches", default=[]), entry]
            client.patch(job, {"spec": {"runtimePatches": patches}})
        self._site.set_persistent_note(NOTE, None)
        self._site.save_record(self._site.record)

    def _trainjobs_to_migrate(self) -> Iterator[Obj]:
        left_behind = set(dig(self._site.get_persistent_note(NOTE), "except", default=[]))
        for job in filter(_is_waiting_in_queue, TRAIN_JOBS.unfinished_jobs(self._site)):
            managers = [each["manager"] for each in dig(job, "spec", "runtimePatches", default=[])]
            if _KUEUE not in managers and job["metadata"]["uid"] not in left_behind:
                yield job
