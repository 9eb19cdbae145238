"""From a class list to a member's own commands. The tests share one cluster, in order.

The API server judges by our policies here. The sandbox's Kueue admits nothing.
"""

import base64
import json
import stat
import subprocess
from datetime import UTC, datetime, timedelta

import pytest

from mlrack.kube.api.kubeconfig import read_kubeconfig
from mlrack.kube.api.transport import ApiError
from mlrack.kube.client import Client
from mlrack.kube.objects import dig, labels, object_stub, pod_specs
from mlrack.members.kubeconfigs import ClientCertificate
from mlrack.sources.tools import ensure_program
from mlrack.yamlfile import dump_documents, read_documents
from tests.support import wall_table
from tests.support.clusters import CHECKOUT, eventually, mlrack_writes, succeeds
from tests.support.deploying import BIN, converge, environment, mlrack, plan
from tests.support.kfp_sdk import python_with
from tests.support.lab import KUEUE, running_pod
from tests.support.stage import conditions, owned_by
from tests.support.users import await_quota, pod

GPU, RBAC = "nvidia.com/gpu", "rbac.authorization.k8s.io/v1"
EXAMPLES = CHECKOUT / "examples" / "jobs"
EXAMPLE = EXAMPLES / "trainjob.yaml"
QUEUE, TIME, PRIORITY = (
    f"kueue.x-k8s.io/{name}" for name in ("queue-name", "max-exec-time-seconds", "priority-class")
)
STUDENTS = [f"student-{number}@example.com" for number in range(10)]
FIRST, LEAD = STUDENTS[0], "lead@example.com"
ROSTER = ["team,email,role", *(f"course,{email}," for email in STUDENTS)]
ROSTER += [
    f"course,{LEAD},owner",
    f"vision,{LEAD},",
    "vision,user:jdoe,view",
    "vision,group:staff,",
]
TERMS = {"quota": {"gpu": 1}, "borrow_gpus": 1, "fair_share": 2, "max_run_time": "2h"}


@pytest.fixture(scope="module")
def lab(clone_deployed, new_module_sandbox, upstream, tmp_path_factory):
    lab = clone_deployed(new_module_sandbox, "upstream", mirror=upstream)
    lab.files = tmp_path_factory.mktemp("members")
    (lab.files / "class.csv").write_text("\n".join(ROSTER))
    lab.data |= {
        "roster": lab.files / "class.csv",
        "roster_defaults": {**TERMS, "priorities": ["spare"]},
        "teams": [{"name": "vision", "quota": {"gpu": 1}}],
        "priorities": {"spare": -1, "urgent": 1},
    }
    converge(lab)
    await_quota(lab.client(), "vision")
    lab.issued = issue(lab, "--all", "--expires=30d")
    return lab


def issue(lab, *arguments, **data):
    return mlrack(lab, "kubeconfig", "inventory", "-o", lab.files / "out", *arguments, **data)


def file_of(lab, user):
    return lab.files / "out" / f"{user}.kubeconfig"


def client_of(lab, user=FIRST):
    return Client.from_kubeconfig(file_of(lab, user), user_agent="member")


def run_as(lab, kubeconfig, *arguments):
    """Outside any site."""
    variables = environment(lab) | {"KUBECONFIG": str(kubeconfig)}
    command = [BIN / "mlrack", *arguments]
    return subprocess.run(command, env=variables, cwd=lab.files, capture_output=True, text=True)


def example(namespace="course", **labels):
    [job] = read_documents(EXAMPLE)
    job["metadata"]["namespace"] = namespace
    job["metadata"]["labels"] = {k: v for k, v in (job["metadata"]["labels"] | labels).items() if v}
    return job


def gated_pod(**spec):
    made = pod("course", **{GPU: 1})
    made["metadata"]["labels"] = {QUEUE: "default", TIME: "60", "kueue.x-k8s.io/managed": "true"}
    made["spec"] |= {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}], **spec}
    return made


def test_each_user_gets_a_private_file_that_expires_and_names_no_group(lab):
    assert lab.issued.returncode == 0 and "cannot be revoked" in lab.issued.stderr
    files = sorted((lab.files / "out").glob("*.kubeconfig"))
    assert [file.stem for file in files] == sorted([*STUDENTS, LEAD, "jdoe"])
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}
    connection = read_kubeconfig(file_of(lab, FIRST))
    certificate = ClientCertificate(*connection.login.credentials().key_pair)
    assert connection.namespace == "course"
    assert base64.b64encode(certificate.key).decode() not in lab.issued.output
    left = certificate.expires - datetime.now(UTC)
    assert timedelta(days=29) < left <= timedelta(days=30)
    review = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
    who = client_of(lab).create(review)["status"]["userInfo"]
    assert (who["username"], who["groups"]) == (FIRST, ["system:authenticated"])
    assert lab.client().list("certificates.k8s.io/v1", "CertificateSigningRequest") == []


def test_a_file_has_the_members_address_and_the_chosen_team(lab):
    port = lab.client().transport.server.rpartition(":")[2]
    options = ("--team=vision", f"--server=https://localhost:{port}", "-o", "out")
    assert run_as(lab, lab.kubeconfig, "kubeconfig", LEAD.upper(), *options).returncode == 0
    assert read_kubeconfig(file_of(lab, LEAD)).namespace == "vision"
    assert read_kubeconfig(file_of(lab, LEAD), "course").server.endswith(f"host:{port}")
    assert client_of(lab, LEAD).list("v1", "Pod", "vision") == []


def test_no_stranger_and_no_privileged_name_gets_one(lab):
    client = lab.client()
    binding = client.get(RBAC, "RoleBinding", "mlrack-edit", "course")
    smuggled = [*binding["subjects"], {"kind": "User", "name": "sandbox-admin"}]
    client.patch(binding, {"subjects": smuggled})
    rights = {"roleRef": {"kind": "ClusterRole", "name": "cluster-admin"}}
    rights["subjects"] = [{"kind": "User", "name": "jdoe"}]
    wide = client.create(object_stub(RBAC, "ClusterRoleBinding", "by-hand") | rights)

    stranger, privileged = (issue(lab, name) for name in ("sandbox-admin", "jdoe"))

    client.delete(wide)
    assert (stranger.returncode, privileged.returncode) == (1, 1)
    assert "is no member" in stranger.output and "ClusterRoleBinding by-hand" in privileged.output
    assert privileged.stdout == "" and not file_of(lab, "sandbox-admin").exists()


def test_a_member_submits_the_example_and_can_do_nothing_in_another_team(lab):
    client = client_of(lab)
    client.create(example(), dry_run=True)
    runtimes = client.list("trainer.kubeflow.org/", "ClusterTrainingRuntime")
    shared = {"name": "mlrack-shm", "emptyDir": {"medium": "Memory"}}
    assert runtimes and all(
        any(shared in s.get("volumes", []) for s in pod_specs(r)) for r in runtimes
    )
    for attempt in (
        lambda: client.create(example("vision"), dry_run=True),
        lambda: client.list("v1", "Pod", "vision"),
        lambda: client.list(KUEUE, "Workload"),
        lambda: client.patch(client.get(KUEUE, "ClusterQueue", "team-course"), {"spec": {}}),
    ):
        with pytest.raises(ApiError, match=" cannot "):
            attempt()


def test_every_example_runs_in_a_team_as_it_stands(lab):
    objects = [obj for path in sorted(EXAMPLES.glob("*.yaml")) for obj in read_documents(path)]
    (lab.files / "all.yaml").write_text(dump_documents(objects))
    create = [ensure_program("kubectl"), "--kubeconfig", file_of(lab, LEAD), "create", "-f"]
    create += [EXAMPLES, "--dry-run=server", "--output=name"]

    bound, unbound = (
        subprocess.run([*create, "--context", team], capture_output=True, text=True)
        for team in ("course", "vision")
    )
    judged = run_as(lab, file_of(lab, FIRST), "doctor", "--file", "all.yaml")

    for done in (bound, unbound):
        assert (done.returncode, len(done.stdout.split())) == (0, len(objects)), done.stderr
    assert "stays SchedulingGated" in bound.stderr and "SchedulingGated" not in unbound.stderr
    assert (judged.returncode, judged.stdout) == (0, "No finding.\n"), judged.stdout


def test_a_member_may_enter_their_own_pods_and_is_told_who_can_read_past_usage(lab):
    def may(subresource, namespace):
        wanted = {"verb": "create", "resource": "pods", "subresource": subresource}
        review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectAccessReview"}
        review["spec"] = {"resourceAttributes": wanted | {"namespace": namespace}}
        return client_of(lab).create(review)["status"]["allowed"]

    for subresource in ("exec", "portforward"):
        assert [may(subresource, name) for name in ("course", "vision", "kubeflow")] == [1, 0, 0]
    done = run_as(lab, file_of(lab, FIRST), "usage")
    assert done.returncode == 1 and "`mlrack status` shows" in " ".join(done.stderr.split())


@pytest.mark.slow
def test_kubeflows_sdk_submits_the_example_and_follows_it(lab):
    command = [python_with("kubeflow", "0.5.0"), EXAMPLES / "submit.py"]
    variables = {"KUBECONFIG": str(file_of(lab, FIRST))}
    client = lab.client()
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as sdk:
        try:
            name = sdk.stdout.readline().split()[3].rstrip(".")
            job = client.get("trainer.kubeflow.org/", "TrainJob", name, "course")
            client.patch(job, {"status": conditions("Complete", True)}, subresource="status")
            assert "The job is Complete." in sdk.communicate(timeout=60)[0]
        finally:
            sdk.kill()
    client.delete(job)


OWNER = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "other", "uid": "1"}}
MPI = object_stub("kubeflow.org/v1", "MPIJob", "a", "course") | {"spec": {"mpiReplicaSpecs": {}}}


@pytest.mark.parametrize(
    ("obj", "words"),
    [
        (example(**{TIME: None}), 'max-exec-time-seconds: "7200"'),
        (example(**{TIME: "7201"}), "at most 2h"),
        (example(**{TIME: "9" * 30}), "at most 2h"),
        (example(**{PRIORITY: "urgent"}), "It has: spare"),
        (MPI, "Kueue cannot hold this kind"),
        (
            object_stub("batch.volcano.sh/v1alpha1", "Job", "a", "course"),
            "Kueue cannot hold this kind",
        ),
        (gated_pod(priorityClassName="system-node-critical"), "evict other teams' pods"),
        (
            {
                **gated_pod(),
                "metadata": {**gated_pod()["metadata"], "ownerReferences": owned_by(OWNER)},
            },
            "part of another object",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else value["kind"],
)
def test_a_bound_team_is_refused_with_the_reason(lab, obj, words):
    with pytest.raises(ApiError, match=words):
        client_of(lab).create(obj, dry_run=True)


def test_what_keeps_to_the_rules_passes_and_so_does_all_in_other_teams(lab):
    client = client_of(lab, LEAD)
    client.create(example(**{TIME: "7200", PRIORITY: "spare"}), dry_run=True)
    client.create(pod("course"), dry_run=True)
    unlabelled = pod("course", **{GPU: 1})
    unlabelled["metadata"]["labels"] = {TIME: "60"}
    for obj in (example(**{QUEUE: None}), unlabelled):
        assert labels(client.create(obj, dry_run=True))[QUEUE] == "default"
    client.create(example("vision", **{QUEUE: None, TIME: None}), dry_run=True)
    # More than its quota may wait.
    waiting = [gated_pod() for _ in range(3)]
    for number, each in enumerate(waiting):
        each["metadata"]["name"] = f"waiting-{number}"
        client.patch(client.create(each), {"metadata": {"labels": {"mine": "yes"}}})
    for patch in ({"spec": {"schedulingGates": None}}, {"metadata": {"labels": {TIME: "9000"}}}):
        with pytest.raises(ApiError, match="mlrack-team-queue"):
            client.patch(waiting[0], patch)
    assert dig(client.get(KUEUE, "ClusterQueue", "team-course"), "spec", "fairSharing") == {
        "weight": "2"
    }
    config = lab.client().get("v1", "ConfigMap", "kueue-manager-config", "kueue-system")
    assert "LessThanInitialShare" in str(config["data"])


def test_status_and_doctor_tell_a_member_why_a_job_waits(lab):
    client = lab.client()
    running_pod(client, "unqueued", "vision", gpus=1)
    said = "insufficient unused quota for nvidia.com/gpu in flavor gpu, 1 more needed"
    for number, priority in ((0, 0), (1, 5)):
        job = client.get("v1", "Pod", f"waiting-{number}", "course")
        workload = object_stub(KUEUE, "Workload", f"pod-{number}", "course")
        workload["metadata"]["ownerReferences"] = owned_by(job)
        sets = [{"name": "main", "template": {"spec": job["spec"]}}]
        workload["spec"] = {"queueName": "default", "priority": priority, "podSets": sets}
        status = {"status": conditions("QuotaReserved", False, message=said)}
        client.patch(client.create(workload), status, subresource="status")

    own, whole = (
        json.loads(run_as(lab, file, "status", "--json").stdout)
        for file in (file_of(lab, FIRST), lab.kubeconfig)
    )
    screen = run_as(lab, file_of(lab, FIRST), "status").stdout
    why = run_as(lab, file_of(lab, FIRST), "doctor", "--job", "waiting-0")

    places = [(job["job"], job["place"]) for job in own["waiting"]]
    assert places == [("Pod/course/waiting-1", 1), ("Pod/course/waiting-0", 2)]
    assert own["waiting"] == whole["waiting"] and own["hidden"] == []
    assert [node["used"] for node in own["nodes"]] == [None, None]
    assert [node["holders"] for node in whole["nodes"]] == [{"vision": 1}, {}]
    assert {"name": "vision", "used": 1, "promised": 1, "may_borrow": 0} in whole["teams"]
    assert "8 h100" in screen and "needs 1 more" in screen and len(screen.splitlines()) < 25
    assert why.returncode == 0 and "[waiting-for-quota]" in why.stdout, why.stdout + why.stderr


def test_status_and_doctor_say_when_a_member_has_no_rights_in_a_team(lab):
    screen = run_as(lab, file_of(lab, FIRST), "status", "-n", "vision").stdout
    refused = run_as(lab, file_of(lab, FIRST), "doctor", "--job", "unqueued", "-n", "vision")
    misspelt = run_as(lab, file_of(lab, FIRST), "doctor", "--job", "wating-0")

    assert "you may not see Pod, Workload" in screen and "No job" not in screen
    assert "Could not look for the job 'unqueued' in vision" in refused.stderr
    assert "There is no job 'wating-0' in course" in misspelt.stderr


def test_doctor_checks_a_file_with_a_members_rights(lab):
    good = run_as(lab, file_of(lab, FIRST), "doctor", "--file", EXAMPLE)
    assert (good.returncode, good.stdout) == (0, "No finding.\n"), good.stdout + good.stderr
    job = example(**{TIME: None})
    job["spec"]["trainer"] |= {"numProcPerNode": "1", "resourcesPerNode": {"limits": {GPU: 5}}}
    (lab.files / "job.yaml").write_text(json.dumps(job))

    report = json.loads(
        run_as(lab, file_of(lab, FIRST), "doctor", "-f", "job.yaml", "--json").stdout
    )

    rules = [finding["rule"] for finding in report["findings"]]
    assert rules == ["trainjob-slip", "file-refused", "file-queue", "file-nodes"]
    assert report["unchecked"] == []

    # Only a pod has its class's value, so the job itself is accepted.
    evicting = wall_table.job("course", priorityClassName="system-node-critical")
    evicting["spec"]["template"]["spec"]["containers"] = [wall_table.container()]
    (lab.files / "job.yaml").write_text(json.dumps(evicting))
    done = run_as(lab, file_of(lab, FIRST), "doctor", "-f", "job.yaml")
    assert done.returncode == 2 and "evict other teams' pods" in " ".join(done.stdout.split())


def test_doctor_tells_a_member_of_the_pods_and_jobs_that_their_team_would_refuse_later(lab):
    service = wall_table.deployment("course", containers=[wall_table.container(1)])
    job = wall_table.job("course", metadata={"labels": {QUEUE: "gpu-queue"}})
    timed = {"schedule": "@daily", "jobTemplate": {key: job[key] for key in ("metadata", "spec")}}
    cron_job = object_stub("batch/v1", "CronJob", "nightly") | {"spec": timed}
    (lab.files / "job.yaml").write_text(dump_documents([service, cron_job]))

    done = run_as(lab, file_of(lab, FIRST), "doctor", "-f", "job.yaml", "--json")

    found = {each["rule"]: str(each) for each in json.loads(done.stdout)["findings"]}
    assert found.keys() == {"file-refused", "file-pods"}, found
    assert "CronJob/course/nightly" in found["file-refused"]
    assert all("at most 2h" in text for text in found.values())


def test_kueue_is_shown_only_the_teams_gpu_pods_and_a_bound_teams_jobs(lab):
    client = client_of(lab, LEAD)
    lab.set_faults(webhook_delay={"kueue": float("inf")})

    def reaches_kueue(obj):
        path = client.resource(obj["apiVersion"], obj["kind"]).path(obj["metadata"]["namespace"])
        try:
            client.transport.request("POST", path, obj, query={"dryRun": "All"}, retry_seconds=0)
        except ApiError as error:
            return error.is_webhook_down
        return False

    eventually(lambda: reaches_kueue(example("vision")))
    unlabelled = [example(**{QUEUE: None}), pod("course", **{GPU: 1}), pod("course")]
    unlabelled += [example("vision", **{QUEUE: None}), pod("vision", **{GPU: 1}), pod("vision")]
    seen = list(map(reaches_kueue, unlabelled))
    lab.set_faults()
    assert seen == [True, True, False, False, True, False]


def test_a_runtime_keeps_its_pods_while_a_job_runs_on_it(lab):
    client = lab.client()
    job = eventually(lambda: succeeds(lambda: client.create(example("vision", **{QUEUE: None}))))
    path = "/spec/template/spec/replicatedJobs/0/template/spec/template/spec/containers/0/image"
    target = {"kind": "ClusterTrainingRuntime", "name": "torch-distributed"}
    patch = {
        "target": target,
        "operations": [{"op": "add", "path": path, "value": "example.com/a:1"}],
    }
    changes = plan(lab, trainer_v2_patches=[patch])
    client.delete(job)
    assert [each["action"] for each in changes if "Runtime" in each["subject"]] == ["held"]


def test_without_kueues_webhook_a_bound_team_can_start_nothing_outside_its_queue(lab):
    admin, client = lab.client(), client_of(lab)
    hooks = ("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration")
    admin.delete(object_stub(*hooks, "kueue-mutating-webhook-configuration"))

    def refusal(obj):
        try:
            client.create(obj, dry_run=True)
        except ApiError as error:
            return error.message
        return ""

    assert "go through its queue" in eventually(lambda: refusal(example(**{QUEUE: None})))
    assert "is Kueue's to start" in eventually(lambda: refusal(gated_pod(schedulingGates=[])))


@pytest.mark.parametrize(
    ("rows", "words"),
    [([], "lists nobody"), (ROSTER[:4] + ROSTER[-4:], "drop 7 of the 13"), (None, "roster = None")],
)
def test_a_roster_that_is_empty_cut_short_or_forgotten_changes_nothing(
    lab, monkeypatch, rows, words
):
    (lab.files / "short.csv").write_text("\n".join(rows or []))
    monkeypatch.setitem(lab.data, "roster", lab.files / "short.csv")
    if rows is None:
        del lab.data["roster"]
    done = mlrack(lab, "plan", "inventory")
    assert done.returncode == 1 and words in " ".join(done.output.split())


def test_taken_off_the_list_a_member_loses_access_and_gets_no_new_file(lab):
    (lab.files / "class.csv").write_text("\n".join(row for row in ROSTER if "student" not in row))
    assert "is no member" in issue(lab, FIRST).output

    converge(lab, drop_members=True)

    for kind, namespace in (("Pod", "course"), ("Node", None)):
        with pytest.raises(ApiError, match=" cannot "):
            client_of(lab).list("v1", kind, namespace)
    writes = mlrack_writes(lab)
    assert converge(lab).changed == [] and mlrack_writes(lab) == writes
