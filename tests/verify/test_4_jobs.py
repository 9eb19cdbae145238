"""Training jobs, through the queues."""

import pytest

from mlrack.errors import short_list
from mlrack.kube.jobs import is_suspended
from mlrack.kube.names import DEFAULT_CLASS
from mlrack.kube.objects import annotations, condition, dig, name_of, of_kind
from mlrack.settings.queues import GPU
from mlrack.settings.rdma import RDMA
from mlrack.tasks.common.apis import KUEUE_API
from mlrack.tasks.common.cluster_queues import nominal_quotas
from mlrack.tasks.common.gpus import gpu_resources
from mlrack.verify.all_reduce import start_all_reduce, wait_for_result
from mlrack.verify.capacity import FreeCapacity
from mlrack.verify.outcomes import fail
from mlrack.verify.submitted import SubmittedJob


@pytest.fixture
def whole_gpus(site, suite, open_runner):
    """Jobs ask for nvidia.com/gpu. Where the operator should offer it and does not, they fail."""
    offered = {name for node in site.nodes for name in gpu_resources(node)}
    if GPU not in offered and (offered or not suite.includes_component("gpu_operator")):
        pytest.skip(f"no node offers {GPU}")
    if not open_runner.workloads.torch_fits:
        pytest.skip("no one PyTorch image runs on all these GPUs: name one in verify_torch_image")


def assert_admitted(runner, submitted):
    if runner.workloads.queue:
        submitted.fail_unless(submitted.admitted, "it ran without a Workload that Kueue admitted")


@pytest.mark.needs("trainer_v1")
def test_pytorchjob_on_a_gpu(runner, whole_gpus):
    submitted = runner.start(runner.workloads.pytorchjob())
    submitted.wait_for_success()
    assert_admitted(runner, submitted)


@pytest.mark.needs("trainer_v2")
def test_trainjob_on_a_gpu(runner, whole_gpus):
    submitted = runner.start(runner.workloads.trainjob())
    submitted.wait_for_success()
    assert_admitted(runner, submitted)


@pytest.mark.needs("kueue")
def test_job_over_quota_waits(suite, cluster, runner):
    if not runner.workloads.queue:
        pytest.skip("the settings ask for no LocalQueue")
    if not (suite.includes_component("trainer_v1") or suite.includes_component("trainer_v2")):
        pytest.skip("both Trainers are switched off, or left out by `only`")
    # More than all queues have together: no borrowing and no preemption could admit it.
    owners = [*cluster.list(KUEUE_API, "ClusterQueue"), *cluster.list(KUEUE_API, "Cohort")]
    gpus = sum(
        n for owner in owners for (_, name), n in nominal_quotas(owner).items() if name == GPU
    )
    make = (
        runner.workloads.pytorchjob
        if suite.includes_component("trainer_v1")
        else runner.workloads.trainjob
    )
    job, capacity = make("over-quota", int(gpus) + 1), FreeCapacity(cluster)
    if dig(capacity.cluster_queue(job), "spec", "queueingStrategy") == "StrictFIFO":
        pytest.skip("in a StrictFIFO queue it would hold up other jobs")
    submitted = runner.start(job)

    def undecided():
        reason = condition(submitted.workload, "QuotaReserved").get("reason", "PendingEvaluation")
        return (
            "Kueue has no verdict" if reason == "PendingEvaluation" and not submitted.pods else ""
        )

    submitted.wait(undecided)
    verdict = condition(submitted.workload, "QuotaReserved")
    submitted.fail_unless(
        verdict.get("status") != "True", "Kueue gave it more GPUs than all quotas have"
    )
    submitted.fail_unless(
        is_suspended(submitted.job) and not submitted.pods, "it started without being admitted"
    )
    submitted.fail_unless(
        GPU in verdict["message"], f"it waits for another reason: {verdict['message']}"
    )


@pytest.mark.needs("trainer_v2", "volcano")
def test_trainjob_as_a_gang(cluster, runner):
    on_gpus = runner.workloads.gang_scheduled_trainjob(on_gpus=True)
    # Else on CPUs, so that a cluster with one GPU, or a busy one, still tests the gang.
    fits = runner.workloads.torch_fits and FreeCapacity(cluster).has_room_now(on_gpus)
    submitted = runner.start(on_gpus if fits else runner.workloads.gang_scheduled_trainjob())
    submitted.wait_for_success(pods=2)
    submitted.fail_unless(submitted.pod_group, "it ran without a PodGroup")
    members = dig(submitted.pod_group, "spec", "minMember")
    submitted.fail_unless(members == 2, f"its PodGroup has minMember {members}, not 2")
    for pod in submitted.pods:
        scheduler = pod["spec"]["schedulerName"]
        submitted.fail_unless(scheduler == "volcano", f"{scheduler} placed its pods, not volcano")
        group = annotations(pod).get("scheduling.k8s.io/group-name")
        submitted.fail_unless(
            group == submitted.name, f"its pods are in the PodGroup {group}, not its own"
        )


def write_and_read_back(runner, make_writer, claim, needs=None):
    runner.skip_unless_nodes_run_containers(make_writer(claim), prerequisite=needs)
    writer = runner.start(make_writer(claim), prerequisite=needs)
    writer.related += filter(None, [needs])
    writer.wait_for_success()
    runner.start(
        runner.workloads.pod_reading_from_claim(claim, writer.pods[0]["spec"]["nodeName"])
    ).wait_for_success()


@pytest.mark.needs("trainer_v2")
def test_all_reduce_across_nodes(request, site, settings, runner):
    cards = (dig(node, "status", "allocatable", RDMA, default="0") for node in site.nodes)
    if settings.rdma_enabled and set(cards) <= {"0"} and runner.nodes_run_containers:
        fail(f"rdma_enabled is set, but no node offers {RDMA}")
    submitted, backend = start_all_reduce(runner)
    result = wait_for_result(runner, submitted)
    assert_admitted(runner, submitted)
    nodes = sorted({pod["spec"]["nodeName"] for pod in submitted.pods})
    measured = (
        f"{result.bus_gb_per_second:.3g} GB/s of bus bandwidth, with {backend} over "
        f"{' and '.join(result.transports) or 'a transport that its log does not name'}, "
        f"{result.ranks} ranks on {short_list(nodes, 8)}"
    )
    request.node.user_properties.append(("measured", measured))
    least = settings.verify_min_bus_bandwidth
    if least and result.bus_gb_per_second < least:
        fail(f"{measured}: less than verify_min_bus_bandwidth ({least:g})")


@pytest.fixture
def new_claim(suite, settings, cluster, runner):
    reason = suite.why_component_is_skipped("local_path")
    classes = cluster.list("storage.k8s.io/v1", "StorageClass")
    # With local-path switched off, the cluster's own default storage is the platform's.
    has_default = any(annotations(each).get(DEFAULT_CLASS) == "true" for each in classes)
    if reason and (settings.only or not has_default):
        pytest.skip(reason)
    return runner.workloads.volume_claim()


@pytest.fixture
def shared_claim(suite, runner):
    claims = [
        claim["metadata"]["name"]
        for part in suite.parts
        for claim in of_kind(part.objects(), "PersistentVolumeClaim")
        if claim["metadata"]["namespace"] == runner.workloads.namespace
        and "ReadWriteMany" in claim["spec"]["accessModes"]
    ]
    if not claims:
        pytest.skip(f"the settings ask for no shared claim in {runner.workloads.namespace}")
    return claims[0]


def test_pod_writes_to_a_claim(runner, new_claim):
    write_and_read_back(
        runner, runner.workloads.pod_writing_to_claim, name_of(new_claim), new_claim
    )


def test_pod_writes_to_shared_storage(runner, shared_claim):
    write_and_read_back(runner, runner.workloads.pod_writing_to_claim, shared_claim)


@pytest.mark.needs("trainer_v1")
def test_tfjob_writes_to_a_claim(runner, new_claim):
    make_writer = runner.workloads.tfjob_writing_to_claim
    write_and_read_back(runner, make_writer, name_of(new_claim), new_claim)


@pytest.mark.needs("trainer_v1")
def test_tfjob_writes_to_shared_storage(runner, shared_claim):
    write_and_read_back(runner, runner.workloads.tfjob_writing_to_claim, shared_claim)


@pytest.mark.needs("trainer_v1")
def test_tfjob_with_a_parameter_server(runner):
    submitted = runner.start(runner.workloads.distributed_tfjob())
    submitted.wait_for_success(pods=2)
    submitted.fail_unless(
        len(submitted.pods) == 3, f"it had {len(submitted.pods)} pods, not a server and 2 workers"
    )
    assert_admitted(runner, submitted)


@pytest.mark.needs("pipelines", "trainer_v1")
def test_pipeline_submits_a_job(settings, cluster, runner):
    if settings.kubeflow_enabled:
        pytest.skip("pipelines run as a team: see pipeline_runs_as_a_team")
    job = runner.workloads.pytorchjob("pipeline")
    if not (runner.workloads.torch_fits and FreeCapacity(cluster).has_room_now(job)):
        # This way Pipelines is tested on a cluster that has no free GPU, too.
        job = runner.workloads.pytorchjob("pipeline", gpus=0)
    runner.skip_unless_job_can_run(job)
    submitted = SubmittedJob(runner, job, exists=False)
    run = runner.pipelines.submit(submitted.name, runner.workloads.pipeline_spec(job))

    def unfinished():
        state, message = runner.pipelines.run_state_and_error(run)
        submitted.related = runner.pipelines.pods_of_run(run)
        if state == "SUCCEEDED":
            return ""
        job_state = submitted.why_unfinished()  # Its failure says more than the run's.
        ended = state in ("FAILED", "CANCELED", "SKIPPED")
        submitted.fail_unless(not ended, f"its pipeline run is {state} {message}".strip())
        return f"its pipeline run is {state}, and {job_state or 'it has succeeded'}"

    submitted.wait(unfinished)
    submitted.refresh_from_cluster()
    submitted.fail_unless(submitted.job, "its pipeline run succeeded without creating it")
    submitted.fail_unless(
        not submitted.why_unfinished(), "its pipeline run succeeded without waiting for it"
    )
    submitted.wait_for_success()
    assert_admitted(runner, submitted)
