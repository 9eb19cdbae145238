"""Members go on submitting while a rebuild or an uninstall runs, or after one was killed."""

import math
import random
import time

import pytest

from mlrack.kube.api.transport import ApiError
from mlrack.kube.objects import is_deleted, object_stub
from mlrack.settings import load_settings
from mlrack.site import Site
from mlrack.stack import intake
from tests.support.clusters import eventually
from tests.support.deploying import BIN, DEPLOY, converge, deploy, finish, plan, start
from tests.support.sampling import sampled
from tests.support.states import kill_after, start_until, work
from tests.support.submitting import Submitter, Watch, gpus_held, guards, job
from tests.support.users import team

REBUILD = (BIN / "mlrack", "rebuild", "inventory", "-y")
UNINSTALL = (BIN / "mlrack", "uninstall", "inventory", "-y")
TRAINER_V1 = ("training-operator", "kubeflow")
TRAINER_V2 = ("kubeflow-trainer-controller-manager", "kubeflow-system")
LIMITS = {"vision": 2, "lab-1": 1}
TEAMS = [team("vision", gpu=2), team("lab-1", gpu=1, enforce_queue=True)]
KUEUE = ("apps/v1", "Deployment", "kueue-controller-manager", "kueue-system")
INTAKE = ("admissionregistration.k8s.io/v1", "ValidatingAdmissionPolicy", intake.NAME)


@pytest.fixture(scope="module")
def lab(module_deployed, tmp_path_factory):
    """The team vision is held by its quota, and lab-1 by its queue. A roster adds 12 members."""
    roster = tmp_path_factory.mktemp("roster") / "roster.csv"
    rows = (f"class,student-{number}@example.com\n" for number in range(12))
    roster.write_text("".join(["team,email\n", *rows]))
    module_deployed.data |= {"teams": TEAMS, "roster": roster}
    module_deployed.data["roster_defaults"] = {"quota": {"gpu": 0}}
    converge(module_deployed)
    return module_deployed


def deletions(writes):
    return [write for write in writes if write.startswith("delete")]


def run_while_submitting(lab, command, submitter, rng, *, kill_at=None):
    """From the command's first deletion on, submit at random. Return its outcome, or None."""
    before = len(work(lab))
    reached = deletions if command is REBUILD else bool
    process = start_until(lab, command, reached)
    for name in LIMITS:
        submitter.submit("sweep", name)
    while process.poll() is None:
        if kill_at and len(work(lab)) - before >= kill_at:
            process.kill()
            finish(process)
            return None
        kind = rng.choice([*Submitter.KINDS, *Submitter.KINDS, "sweep"])
        submitter.submit(kind, rng.choice([*LIMITS, "ml-jobs"] if kind != "sweep" else [*LIMITS]))
        time.sleep(rng.uniform(0, 0.1 if kill_at else 0.6))
    return finish(process)


@pytest.mark.parametrize("seed", sampled(range(1, 5), in_ci=[1]))
def test_no_accepted_job_is_lost_and_no_team_exceeds_its_limit(lab, seed):
    rng, client = random.Random(seed), lab.client()
    submitter, before = Submitter(client), guards(client)
    accepted, lost, breaches = 0, [], set()
    # A rebuild makes about 25 writes to take the stand-ins down, and as many to bring them back.
    for kill_at in (rng.randint(5, 25), rng.randint(26, 50), None):
        kueue = client.get(*KUEUE)["metadata"]["uid"]
        with Watch(lab.client(), LIMITS) as watch:
            done = run_while_submitting(lab, REBUILD, submitter, rng, kill_at=kill_at)
            assert (done is None) == bool(kill_at)
            if kill_at:
                for kind in (*Submitter.KINDS, "sweep"):
                    submitter.submit(kind, rng.choice([*LIMITS]))
                done = run_while_submitting(lab, DEPLOY, submitter, rng)
            for name in LIMITS:  # The earlier ones back off, since their pods were refused.
                submitter.submit("sweep", name)
            eventually(lambda: gpus_held(client)["vision"] >= LIMITS["vision"])

        lost += submitter.lost()
        breaches |= watch.breaches
        assert done.returncode == 0, done.output
        assert kill_at or client.get(*KUEUE)["metadata"]["uid"] != kueue
        accepted += sum(obj["kind"] != "Deployment" for obj in submitter.accepted)
        submitter.clear()
        # A pod that waits for its queue would also call off the next rebuild.
        eventually(lambda: not any(client.list("v1", "Pod", name) for name in LIMITS))
    assert (lost, breaches) == ([], set())
    assert guards(client) == before
    assert accepted and any("mlrack is rebuilding" in reason for reason in submitter.refusals)


def test_a_job_that_slips_in_before_the_refusal_begins_calls_off_the_take_down(lab):
    client = lab.client()
    submitter, kueue = Submitter(client), client.get(*KUEUE)["metadata"]["uid"]
    process = start_until(lab, REBUILD, bool)  # Its first write follows its first look for jobs.
    submitter.submit("Workflow", "kubeflow")

    done = finish(process)

    stayed = client.get(*KUEUE)["metadata"]["uid"] == kueue
    assert (done.returncode, stayed) == ((3, True) if submitter.accepted else (0, False))
    assert not submitter.lost() and not client.get(*INTAKE)
    submitter.clear()


def test_a_killed_rebuild_leaves_the_roster_guarded_and_kueue_closed_to_new_jobs(lab, tmp_path):
    client = lab.client()
    kill_after(lab, REBUILD, "/services/kueue-webhook-service")
    # On a busy machine, the kill can come after the rebuild has put Kueue back.
    lab.set_faults(webhook_delay={"kueue": math.inf})
    short = tmp_path / "roster.csv"
    short.write_text("team,email\nclass,student-1@example.com\n")

    refused = deploy(lab, roster=short)

    assert refused.returncode == 1 and "drop_members" in refused.output
    with pytest.raises(ApiError, match="failed calling webhook"):
        client.create(job("Job", "unqueued", "lab-1"))
    assert client.get(*INTAKE)
    lab.set_faults()
    converge(lab)
    client.delete(client.create(job("PyTorchJob", "afterwards", "vision")))
    assert not client.get(*INTAKE) and plan(lab) == []


def test_the_refusal_of_new_jobs_ends_by_itself(lab):
    client = lab.client()
    site, late = Site(load_settings({}), client), object_stub("v1", "ConfigMap", "late", "ml-jobs")

    def is_accepted():
        try:
            return client.create(late)
        except ApiError as error:
            assert "mlrack is testing" in error.message
            return None

    with intake._refuse_new_objects(site, "testing", ["*/ml-jobs"], 20):
        assert not is_accepted()
        eventually(is_accepted)


@pytest.mark.parametrize(
    ("command", "data", "kind", "deployment"),
    [
        pytest.param(DEPLOY, {"trainer_v1_enabled": False}, "PyTorchJob", TRAINER_V1, id="prune"),
        pytest.param(UNINSTALL, {}, "TrainJob", TRAINER_V2, id="uninstall"),
    ],
)
def test_a_job_that_arrives_after_a_removal_has_begun_is_refused(
    lab, command, data, kind, deployment
):
    """These come last, since they remove what the other tests need."""
    client = lab.client()
    on_a_gpu, unrelated = (job("Job", "late", "default", gpus=n, queued=False) for n in (1, 0))
    # The removal waits at this controller until the test lets it go.
    controller = client.get("apps/v1", "Deployment", *deployment)
    client.patch(controller, {"metadata": {"finalizers": ["example.com/test"]}})
    process = start(lab, *command, **data)
    try:
        eventually(lambda: is_deleted(client.reread(controller)))
        for obj in (job(kind, "late", "ml-jobs"), on_a_gpu):
            with pytest.raises(ApiError, match="mlrack is removing"):
                client.create(obj)
        client.delete(client.create(unrelated))
    finally:
        client.patch(controller, {"metadata": {"finalizers": None}})
        done = finish(process)
    assert done.returncode == 0 and not client.get(*INTAKE), done.output
