"""The job checks on real CRDs and real pods, with stand-ins for operators and frameworks."""

import json
import shlex
import sys

import pytest

from mlrack import sources
from mlrack.kube.gates import CrdsServedGate
from mlrack.kube.objects import is_condition_true, of_kind
from mlrack.kube.wait import Waiter
from mlrack.settings import load_settings
from mlrack.site import Site
from mlrack.tasks.pipelines.isolation import step_pod_admission_policy
from mlrack.templating import render_objects
from tests.support.clusters import eventually
from tests.support.images import BUSYBOX
from tests.support.job_operators import JobOperators, job_crds
from tests.support.kfp_sdk import kfp_python
from tests.support.node import FILES, PAUSE
from tests.support.stage import conditions
from tests.support.verifying import ROOT, leftovers, verify_on

IMAGE = "example.com/frameworks:1"
PYTHON = '#!/bin/sh\n[ "$ROLE" = PS ] && exec sleep 9999\necho Test PASSED'
ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
RUNS = "http://127.0.0.1:8888/apis/v2beta1/runs"
KUEUE = "kueue.x-k8s.io/v1beta2"
CHECKS = {
    "pytorchjob_on_a_gpu",
    "trainjob_on_a_gpu",
    "job_over_quota_waits",
    "trainjob_as_a_gang",
    "tfjob_writes_to_a_claim",
    "tfjob_with_a_parameter_server",
    "pipeline_submits_a_job",
}
DATA = {
    **{f"{name}_enabled": "true" for name in ("kueue", "trainer_v1", "trainer_v2", "volcano")},
    "gpu_operator_enabled": "false",
    "pipelines_enabled": "true",
    "local_path_enabled": "true",
    **{f"verify_{name}_image": IMAGE for name in ("shell", "torch", "tensorflow")},
    "queue_namespace": "research",
    "local_queues": json.dumps([{"name": "renamed"}]),
}


def named(api, kind, name, namespace=None, **body):
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": api, "kind": kind, "metadata": metadata, **body}


def install_crds(client, upstream):
    settings = load_settings({})
    crds = [
        crd
        for name in ("kueue", "trainer_v1", "trainer_v2", "volcano")
        for crd in job_crds(
            sources.load_objects(
                [name.replace("_", "-")], settings.version_of(name), mirror=upstream
            )
        )
    ]
    for crd in crds:
        client.apply(crd)
    Waiter(client, 240).wait([CrdsServedGate(crds)])


def install_queue(client):
    amounts = {"cpu": "2", "memory": "8Gi", "nvidia.com/gpu": "1"}
    flavor = {
        "name": "gpu",
        "resources": [{"name": k, "nominalQuota": v} for k, v in amounts.items()],
    }
    groups = [{"coveredResources": list(amounts), "flavors": [flavor]}]
    client.apply(named(KUEUE, "ClusterQueue", "all", spec={"resourceGroups": groups}))
    client.apply(named(KUEUE, "LocalQueue", "renamed", "research", spec={"clusterQueue": "all"}))


def install_pipelines(node, client):
    """The API's stand-in, behind the Service, with the account and rights of a real step."""
    client.apply(named("v1", "ServiceAccount", "pipeline-runner", "kubeflow"))
    for obj in render_objects("pipelines/runner.yaml.j2", namespaces=["research"], home="kubeflow"):
        client.apply(obj)
    for obj in step_pod_admission_policy(Site(load_settings({}), client)):
        client.apply(obj)
    path = "/api/v1/namespaces/kubeflow/serviceaccounts/pipeline-runner/token"
    token = client.transport.request("POST", path, {"spec": {}}).json()["status"]["token"]
    node.run("mkdir", "-p", ACCOUNT)
    node.run("tee", f"{ACCOUNT}/token", input=token.encode())
    node.run("cp", node.folder / "admin.crt", f"{ACCOUNT}/ca.crt")
    server = shlex.join([sys.executable, str(FILES / "pipelines_api.py")])
    node.run("sh", "-c", f"{server} </dev/null >/run/pipelines.log 2>&1 &")
    spec = {"hostNetwork": True, "serviceAccountName": "pipeline-runner"}
    spec["containers"] = [{"name": "pause", "image": PAUSE}]
    pod = named("v1", "Pod", "ml-pipeline", "kubeflow", spec=spec)
    pod["metadata"]["labels"] = {"app": "ml-pipeline"}
    client.apply(pod)
    spec = {"selector": {"app": "ml-pipeline"}, "ports": [{"port": 8888}]}
    client.apply(named("v1", "Service", "ml-pipeline", "kubeflow", spec=spec))
    eventually(
        lambda: is_condition_true(client.get("v1", "Pod", "ml-pipeline", "kubeflow"), "Ready")
    )
    eventually(lambda: runs(node) == [])


def runs(node):
    return json.loads(node.run(BUSYBOX, "wget", "-qO-", "-Yoff", RUNS).stdout)["runs"]


@pytest.fixture(scope="module")
def cluster(node, upstream):
    client = node.client()
    for name in ("research", "kubeflow"):
        client.apply(named("v1", "Namespace", name))
    install_crds(client, upstream)
    install_queue(client)
    node.add_image(IMAGE, {"/usr/bin/python": PYTHON, "/usr/bin/torchrun": PYTHON})
    node.set_gpus(1)
    install_pipelines(node, client)
    for name in "abcdef":  # A claim binds to one of these, and releases it for good.
        spec = {"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"]}
        spec["hostPath"] = {"path": f"/opt/volume-{name}", "type": "DirectoryOrCreate"}
        client.apply(named("v1", "PersistentVolume", name, spec=spec))
    return client


@pytest.fixture
def verify(node, upstream):
    return lambda *checks: verify_on(node, *checks, mirror=upstream, **DATA)


@pytest.fixture
def operators(node, cluster):
    operators = JobOperators(node)
    operators.start()
    yield operators
    operators.stop()
    node.run("rm", "-f", "/run/skip-steps")
    assert leftovers(cluster) == []
    assert runs(node) == []


@pytest.mark.slow
def test_every_job_check_passes_when_all_is_well(verify, operators):
    report = verify(*CHECKS)
    assert set(report.having("passed")) == CHECKS, report


@pytest.mark.slow
def test_every_job_check_fails_when_its_subject_is_broken(node, verify, operators):
    operators.faults = {
        "pytorchjob": "no workload",
        "trainjob": "crash",
        "over-quota": "no quota check",
        "gang": "gang of one",
        "writer": "lost data",
        "tfjob": "no server",
    }
    node.run("touch", "/run/skip-steps")
    report = verify(*CHECKS)
    expected = {
        "pytorchjob_on_a_gpu": "without a Workload that Kueue admitted",
        "trainjob_on_a_gpu": "exited with 3",
        "job_over_quota_waits": "more GPUs than all quotas have",
        "trainjob_as_a_gang": "minMember 1, not 2",
        "tfjob_writes_to_a_claim": "mlrack-verify-reader",
        "tfjob_with_a_parameter_server": "it had 2 pods",
        "pipeline_submits_a_job": "succeeded without creating it",
    }
    failed = report.having("failed")
    assert set(failed) == CHECKS, report
    for check, words in expected.items():
        assert words in failed[check]
    assert "out of memory" in report.results["trainjob_on_a_gpu"]["details"]


@pytest.mark.slow
def test_a_gang_on_the_wrong_scheduler_and_a_failed_pipeline_job_fail(verify, operators):
    operators.faults = {"gang": "default scheduler", "pipeline": "crash"}
    failed = verify("gang", "pipeline_submits").having("failed")
    assert "default-scheduler placed its pods" in failed["trainjob_as_a_gang"]
    assert "exited with 3" in failed["pipeline_submits_a_job"]


@pytest.fixture
def second_node(cluster):
    """It counts as a node with room, but takes no pod, so both ranks run on the real one."""
    room = {"cpu": "8", "memory": "8Gi", "pods": "0"}
    status = {"allocatable": room, "capacity": room, **conditions("Ready", True)}
    added = cluster.create(named("v1", "Node", "node-2", status=status))
    eventually(lambda: not cluster.reread(added)["spec"].get("taints"))
    yield
    cluster.delete(added)


@pytest.mark.slow
def test_an_all_reduce_reports_what_it_measured_and_fails_below_the_threshold(
    node, cluster, upstream, operators, second_node
):
    result = json.dumps({"ranks": 2, "bus_gb_per_second": 1.234, "transports": ["TCP"]})
    image = "example.com/all-reduce:1"
    script = f"#!/bin/sh\necho 'Result: {result}'\necho Test PASSED"
    node.add_image(image, {"/usr/bin/torchrun": script})
    version = load_settings({}).version_of("trainer_v2")
    runtimes = sources.load_objects(["trainer-v2-runtimes"], version, mirror=upstream)
    cluster.apply(*of_kind(runtimes, "ClusterTrainingRuntime", "torch-distributed"))

    def outcome(threshold):
        data = DATA | {"verify_torch_image": image, "verify_min_bus_bandwidth": threshold}
        [found] = verify_on(node, "all_reduce", mirror=upstream, **data).results.values()
        return found["outcome"], found["reason"]

    measured = "1.23 GB/s of bus bandwidth, with gloo over TCP, 2 ranks on node-1"
    assert outcome(1) == ("passed", measured)
    assert outcome(1.5) == ("failed", f"{measured}: less than verify_min_bus_bandwidth (1.5)")


def test_a_job_is_not_submitted_while_others_hold_the_quota(verify, cluster, operators):
    pod = {"spec": {"containers": [{"name": "work", "image": IMAGE}]}}
    spec = {"podSets": [{"name": "main", "count": 1, "template": pod}]}
    theirs = cluster.create(named(KUEUE, "Workload", "theirs", "research", spec=spec))
    held = {"flavors": {"nvidia.com/gpu": "gpu"}, "resourceUsage": {"nvidia.com/gpu": "1"}}
    admission = {"clusterQueue": "all", "podSetAssignments": [{"name": "main", **held}]}
    cluster.patch(theirs, {"status": {"admission": admission}}, subresource="status")
    try:
        report = verify("pytorchjob_on", "pipeline_submits")
    finally:
        cluster.delete(theirs)
    busy = "busy: other jobs hold the nvidia.com/gpu quota of all"
    assert report.having("skipped") == {"pytorchjob_on_a_gpu": busy}
    assert "pipeline_submits_a_job" in report.having("passed")  # Its job runs on a CPU.


@pytest.mark.parametrize(
    ("namespace", "fault", "error"),
    [("research", "", ""), ("research", "crash", "a pod has failed"), ("default", "", "forbidden")],
)
@pytest.mark.slow
def test_the_example_pipelines_step_ends_as_its_job_does(
    node, cluster, operators, namespace, fault, error
):
    operators.faults = {"train": fault}
    environment = ["KUBERNETES_SERVICE_HOST=10.96.0.1", "KUBERNETES_SERVICE_PORT=443"]
    done = node.run(
        "env",
        "-i",
        "-C",
        ROOT / "examples",
        *environment,
        kfp_python(),
        "-B",
        "-c",
        "import pipeline; exec(pipeline.STEP, {})",
        *(namespace, "renamed", IMAGE, "", "1", "/run/train.log"),
        check=False,
    )
    for job in cluster.list("kubeflow.org/v1", "PyTorchJob"):
        cluster.delete(job)
    assert bool(done.returncode) == bool(error), done.stderr.decode()
    assert error in done.stderr.decode()
    if not error:
        assert node.run("cat", "/run/train.log").stdout == b"Test PASSED\n"
