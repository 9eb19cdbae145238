"""Doctor on upstream's real CRDs. tests/node has it read a real kubelet's statuses and logs."""

import base64
import copy
import json
import shlex
import tarfile
from datetime import timedelta

import pytest
from cryptography.x509 import load_pem_x509_certificate

from mlrack.doctor.finding import FILE_RULES, RULES
from mlrack.doctor.job_file import examine_file
from mlrack.doctor.one_job import examine_job
from mlrack.doctor.report import examine_cluster, format_finding, run_rules
from mlrack.errors import MlrackError
from mlrack.kube.objects import object_stub, of_kind
from mlrack.preflight.cluster import check_cluster as check_cluster
from mlrack.preflight.pod_network import check_pod_network
from mlrack.settings import load_settings
from mlrack.site import Site
from mlrack.yamlfile import read_documents
from tests.support.clusters import CHECKOUT, MIRROR, eventually, mlrack_writes
from tests.support.deploying import mlrack
from tests.support.faults import FAULTS, machines, platform, work
from tests.support.faults.job_files import FILES, asking, borrowing, change, spec_of, tainted
from tests.support.faults.machines import GPU
from tests.support.faults.work import QUEUE
from tests.support.kubeflow import EXISTING
from tests.support.stage import POD, Stage, crashing, frozen
from tests.support.users import claim

EXAMPLES = CHECKOUT / "examples" / "jobs"
ON_A_REAL_NODE = {"gpu-check-silent"}


@pytest.fixture(scope="module")
def still(clone_deployed, new_module_sandbox, upstream):
    sandbox = clone_deployed(new_module_sandbox, "upstream", mirror=upstream)
    client = sandbox.client()
    profiles = read_documents(EXISTING / "kubeflow-26.03-profiles.yaml")
    client.create(of_kind(profiles, "CustomResourceDefinition")[0])
    client.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "auth"}})
    eventually(lambda: client.get("v1", "ServiceAccount", "default", "auth"))
    eventually(lambda: not reported(examine_cluster(Stage(sandbox, None).scene())))
    with frozen(sandbox):
        yield sandbox


@pytest.fixture
def stage(still, tmp_path):
    stage = Stage(still, tmp_path)
    yield stage
    stage.strike()


def reported(report):
    # What Kueue does not convert, no rule can look at.
    assert [reason for reason in report.unchecked if "conversion webhook" not in reason] == []
    return [*report.findings, *report.notes]


def assert_only(look, rule, words):
    """The API server's caches may lag behind what was staged."""

    def holds():
        found = reported(look())
        text = "\n".join(map(format_finding, found))
        assert {finding.rule for finding in found} == set(rule.split()) and words in text, text
        return found

    for finding in eventually(holds, timeout=20):
        assert finding.cause and finding.evidence and shlex.split(finding.command)


def test_every_rule_has_a_fault_and_a_place_in_the_manual():
    staged = {fault.rule for fault in FAULTS.values()} | {case[0].split()[0] for case in FILES}
    names = [rule.name for rule in (*RULES, *FILE_RULES)]
    assert sorted(names) == sorted(staged | ON_A_REAL_NODE)
    page = (CHECKOUT / "docs" / "troubleshooting.md").read_text()
    assert [name for name in names if f"`{name}`" not in page] == []


def test_a_healthy_cluster_has_no_finding_and_is_not_written_to(stage):
    before = mlrack_writes(stage.sandbox)
    done = mlrack(stage.sandbox, "doctor", "inventory")
    assert (done.returncode, done.stdout) == (0, "Healthy: no finding.\n"), done.output
    assert mlrack_writes(stage.sandbox) == before


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_without_its_consequences(stage, name):
    FAULTS[name].stage(stage)
    assert_only(lambda: examine_cluster(stage.scene()), *FAULTS[name][:2])


def test_separate_faults_come_most_basic_first_as_json(stage):
    work.taint(stage)
    platform.closed(stage)
    machines.disk_full(stage)
    done = mlrack(stage.sandbox, "doctor", "inventory", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["healthy"], report["format"]) == (2, False, 1)
    rules = [finding["rule"] for finding in report["findings"]]
    assert rules == ["node-pressure", "volcano-queue-closed", "pod-unschedulable"]


def test_what_follows_from_a_fault_is_folded_under_it(stage):
    machines.retries_for_ever_and_no_queue_was_made(stage)
    report = examine_cluster(stage.scene())
    (found,) = report.as_json_document()["findings"]
    follows = {each["rule"]: each["subjects"] for each in found["consequences"]}
    assert follows["node-without-gpus"] == ["gpu-1"]
    assert follows["object-missing"] == ["LocalQueue/ml-jobs/never-made"]
    assert "effects:  gpu-1: The node offers no" in format_finding(report.findings[0])


def test_a_root_cause_comes_before_a_fault_that_has_done_no_harm_yet(stage):
    machines.overridden_so_the_validator_crashes(stage)
    stage.hosts["gpu-1"].write("/proc/sys/fs/inotify/max_user_instances", "128\n")
    first, second = examine_cluster(stage.scene()).findings
    assert (first.rule, second.rule) == ("crio-hooks-dir", "inotify-low")
    assert format_finding(first).count("nvidia-operator-validator") == 1


def test_without_a_pod_network_preflight_stops_and_doctor_names_that_first(stage):
    for node in stage.all("Node"):
        machines.no_pod_network(stage, node["metadata"]["name"])
    stage.host("gpu-1").write("/proc/sys/fs/inotify/max_user_instances", "128\n")
    machines.no_dns_so_a_pod_finds_no_api_server(stage)
    rules = [finding.rule for finding in examine_cluster(stage.scene()).findings]
    assert rules[0] == "pod-network-missing" and not {"node-down", "dns-down"} & {*rules}
    site = Site(load_settings({}), stage.client)
    assert "It has no pod network" in next(check_cluster(site)).cause
    calico = read_documents(next((MIRROR / "calico").glob("*.yaml")))
    assert not list(check_pod_network(site, lambda: calico))


def test_without_ssh_the_api_servers_own_certificate_is_checked(stage):
    scene = stage.scene()
    presented = load_pem_x509_certificate(scene.client.transport.server_certificate())
    scene.now = presented.not_valid_after_utc - timedelta(days=1)
    [found] = run_rules(scene, [rule for rule in RULES if rule.name == "certificate-expiring"])
    assert f"until {presented.not_valid_after_utc:%Y-%m-%d}" in found.evidence[0]


def test_a_queue_that_was_deleted_does_not_follow_from_the_gpus(stage):
    machines.on_crio_without_ssh(stage)
    platform.queue_deleted(stage)
    rules = [finding.rule for finding in examine_cluster(stage.scene()).findings]
    assert rules == ["validator-failing", "object-missing"]


def test_one_job_gets_its_own_root_cause_and_no_other(stage):
    platform.closed(stage)
    platform.queue_deleted(stage)
    work.pytorchjob(stage)
    done = mlrack(stage.sandbox, "doctor", "inventory", "--job", "pytorchjob/train")
    assert done.returncode == 2
    assert "LocalQueue/ml-jobs/gpu-queue [object-missing]" in done.stdout
    assert "1 finding." in done.stdout


def test_a_job_that_runs_or_waits_its_turn_is_no_fault(stage):
    work.member(stage, work.pytorchjob(stage, queue=None, suspend=False))
    report = examine_job(stage.scene(), "train", None)
    assert (report.exit_status, report.notes[0].cause) == (0, "It is running, in 1 of 1 pods.")
    with pytest.raises(MlrackError, match=r"no job 'trian'(?s:.*)train"):
        examine_job(stage.scene(), "trian", None)
    stage.strike()
    work.queue_full(stage)
    report = examine_job(stage.scene(), "train", "ml-jobs")
    assert (report.exit_status, report.notes[0].rule) == (0, "waiting-for-quota")


def file_report(stage, spoil=None, prepare=None):
    (job,) = read_documents(EXAMPLES / "trainjob.yaml")
    for step, subject in ((spoil, job), (prepare, stage)):
        if step:
            step(subject)
    return lambda: examine_file(stage.scene(), [job], "ml-jobs")


@pytest.mark.parametrize("case", FILES, ids=lambda case: f"{case[0]}: {case[1]}")
def test_a_slip_in_a_file_is_named(stage, case):
    assert_only(file_report(stage, *case[2:]), *case[:2])


def test_what_a_job_may_borrow_or_tolerates_is_no_finding(stage):
    tainted(stage)
    change("ResourceFlavor", "gpu", {"spec": {"tolerations": [{"key": "lab"}]}})(stage)
    look = file_report(stage, asking(**{GPU: 3}), borrowing(2))
    eventually(lambda: reported(look()) == [], timeout=20)


def test_a_job_may_borrow_what_a_cohort_above_its_own_holds(stage):
    spec = stage.get("ClusterQueue", "gpu-clusterqueue")["spec"]
    groups = copy.deepcopy(spec["resourceGroups"])
    for resource in spec["resourceGroups"][0]["flavors"][0]["resources"]:
        if resource["name"] == GPU:
            resource["nominalQuota"] = "1"
    change("ClusterQueue", "gpu-clusterqueue", {"spec": spec | {"cohortName": "lab"}})(stage)
    stage.add("Cohort", "school", spec={"resourceGroups": groups})
    look = file_report(stage, asking(**{GPU: 3}))
    assert_only(look, "file-queue", "the queue has 1")

    stage.add("Cohort", "lab", spec={"parentName": "school"})

    eventually(lambda: reported(look()) == [], timeout=20)


@pytest.mark.parametrize("order", [("gpu", "tolerant"), ("tolerant", "gpu")])
def test_one_flavor_that_tolerates_a_nodes_taint_is_enough(stage, order):
    tainted(stage)
    stage.add("ResourceFlavor", "tolerant", spec={"tolerations": [{"key": "lab"}]})
    (group,) = stage.get("ClusterQueue", "gpu-clusterqueue")["spec"]["resourceGroups"]
    group["flavors"] = [group["flavors"][0] | {"name": name} for name in order]
    prepare = change("ClusterQueue", "gpu-clusterqueue", {"spec": {"resourceGroups": [group]}})
    look = file_report(stage, None, prepare)
    eventually(lambda: reported(look()) == [], timeout=20)


def test_the_examples_have_no_finding(stage):
    objects = [obj for path in EXAMPLES.glob("*.yaml") for obj in read_documents(path)]
    assert reported(examine_file(stage.scene(), objects, "ml-jobs")) == []


def pod_maker(kind, queue="gpu-queue", gpus=1, **pod_spec):
    """Return one of Kubernetes' own kinds that make pods, labelled where Kueue looks."""
    main = {**POD["containers"][0], "resources": {"limits": {GPU: gpus}}}
    marks, spec = {"labels": {QUEUE: queue}}, {"containers": [main], **pod_spec}
    if kind == "CronJob":
        job = {"metadata": marks, "spec": {"template": {"spec": spec | {"restartPolicy": "Never"}}}}
        timed = {"schedule": "@daily", "jobTemplate": job}
        return object_stub("batch/v1", kind, "made") | {"spec": timed}
    api = "v1" if kind == "ReplicationController" else "apps/v1"
    selector = marks["labels"] if api == "v1" else {"matchLabels": marks["labels"]}
    made = {"selector": selector, "template": {"metadata": marks, "spec": spec}}
    if kind == "StatefulSet":
        made["volumeClaimTemplates"] = [{"metadata": {"name": "own"}, "spec": claim("")["spec"]}]
        main["volumeMounts"] = [{"name": "own", "mountPath": "/own"}]
    return object_stub(api, kind, "made") | {"spec": made}


@pytest.mark.parametrize(
    "kind",
    ["CronJob", "DaemonSet", "Deployment", "ReplicaSet", "ReplicationController", "StatefulSet"],
)
def test_every_kind_of_kubernetes_that_makes_pods_is_judged(stage, kind):
    def found(obj):
        findings = reported(examine_file(stage.scene(), [obj], "ml-jobs"))
        assert all((f.subject, *f.also) == (f"{kind}/ml-jobs/made",) for f in findings)
        return [finding.rule for finding in findings]

    gone = {"volumes": [{"name": "a", "secret": {"secretName": "gone"}}]}
    mislabelled = pod_maker(kind)
    mislabelled["metadata"]["labels"] = {QUEUE: "none"}
    assert found(pod_maker(kind)) == []
    assert found(pod_maker(kind, queue="none")) == found(mislabelled) == ["file-queue"]
    broken = pod_maker(kind, gpus=9, serviceAccountName="nobody", **gone)
    assert found(broken) == ["file-queue", "file-pods", "file-missing", "file-nodes"]


def test_a_kind_that_doctor_does_not_know_is_not_passed(stage):
    workflow = object_stub("argoproj.io/v1alpha1", "Workflow", "made") | {"spec": {}}
    report = examine_file(stage.scene(), [workflow, object_stub("v1", "Secret", "a")], "ml-jobs")
    [reason] = report.unchecked
    assert report.exit_status == 1 and "any pods that Workflow/ml-jobs/made would make" in reason


def test_a_claim_that_a_runtime_makes_is_not_missed(stage):
    look = file_report(stage, spec_of(runtimeRef={"name": "torchtune-llama3.2-1b"}))
    assert reported(look()) == []


def test_mlracks_own_istio_is_known_to_leave_jobs_alone(stage):
    marks = {"istio-injection": "enabled", "mlrack/component": "teams"}
    team = {"metadata": {"labels": marks, "annotations": {"owner": "owner@example.com"}}}
    assert reported(file_report(stage, None, change("Namespace", "ml-jobs", team))()) == []


@pytest.mark.parametrize(
    ("text", "status", "words"),
    [
        ("\ufeff# ü\r\n---\r\n---\r\nJOB", 0, "No finding."),
        ("kind: A\nkind: B\n", 1, "job.yaml, line 2"),
        ("- 1\n", 1, "not a Kubernetes object"),
    ],
)
def test_a_file_is_read_as_people_save_it(stage, tmp_path, text, status, words):
    job = (EXAMPLES / "pytorchjob.yaml").read_text().replace("\n", "\r\n")
    (tmp_path / "job.yaml").write_bytes(text.replace("JOB", job).encode())
    done = mlrack(stage.sandbox, "doctor", "inventory", "--file", tmp_path / "job.yaml")
    assert done.returncode == status and words in done.output, done.output
    assert stage.all("PyTorchJob") == []


def test_a_usage_error_is_not_taken_for_a_finding(stage):
    assert mlrack(stage.sandbox, "doctor", "inventory", "--job=a", "--file=b").returncode == 1


def test_the_archive_shows_the_fault_and_no_secret(stage, tmp_path):
    secrets = ["in-a-Secret-1", "in-a-Variable-2", "in-a-Flag-3", "in-a-Config-4", "in-a-Url-5"]
    stage.add("Secret", "keys", "ml-jobs", stringData={"a": secrets[0]})
    stage.add("ConfigMap", "a", "kubeflow", data={"a.yaml": f"db:\n  password: {secrets[3]}\n"})
    container = {"env": [{"name": "A", "value": secrets[1]}], "args": ["-p", secrets[2]]}
    said = f"cannot use {secrets[0]} at mysql://me:{secrets[4]}@db"
    stage.pod(spec={"containers": [POD["containers"][0] | container]}, status=crashing(said))
    ours = stage.get("Secret", "mlpipeline-minio-artifact", "kubeflow")["data"]["secretkey"]
    secrets += [ours, base64.b64decode(ours).decode()]
    target = tmp_path / "support.tar.gz"

    done = mlrack(stage.sandbox, "doctor", "inventory", "--archive", target)

    assert done.returncode == 2 and secrets[4] not in done.output
    with tarfile.open(target) as archive:
        files = {entry.name: archive.extractfile(entry).read().decode() for entry in archive}
    assert "pod-crashing" in files["mlrack-support/report.json"]
    assert "CrashLoopBackOff" in files["mlrack-support/objects/Pod.yaml"]
    assert [(name, s) for name, text in files.items() for s in secrets if s in text] == []
    kept = target.read_bytes()
    assert mlrack(stage.sandbox, "doctor", "inventory", "--archive", target).returncode == 1
    assert target.read_bytes() == kept
