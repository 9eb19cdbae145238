"""Which states end a wait early, and what it then says. The waits' clock runs fast here."""

import time

import pytest

from mlrack.kube import wait
from mlrack.kube.gates import WorkloadReadyGate
from mlrack.kube.objects import dig, is_condition_true
from mlrack.kube.wait import LONG_PATIENCE, Waiter, WaitFailed
from mlrack.sandbox.nodes import PRODUCT, now_timestamp
from mlrack.tasks.gpu_operator.gates import GpusReadyGate
from mlrack.tasks.gpu_operator.operands import DRIVER, PLUGIN, TOOLKIT, VALIDATOR
from mlrack.tasks.gpu_operator.upgrades import UPGRADE_SKIP, UPGRADE_STATE
from mlrack.tasks.gpu_operator.workarounds import NO_CUDA_TEST
from tests.support.clusters import eventually
from tests.support.gpu_sites import BARE, converge_here, set_labels, site_of
from tests.support.stage import Stage, crashing, validating, waiting

HOSTS = {"gpu-1": BARE, "gpu-2": BARE}
TIMEOUT = 900
# As the validator logs it: one line, with its advice at the end.
ADVICE = (
    'level=info msg="token=hunter2"\n'
    f'level=error msg="{"Failed to create symlinks. " * 40}\\n\\nTo disable the symlink creation:'
    '\\n    - name: DISABLE_DEV_CHAR_SYMLINK_CREATION\\n      value: \\"true\\""\n'
)


@pytest.fixture
def sandbox(module_sandbox):
    """With the operator converged, whatever the previous test left."""
    module_sandbox.set_faults()
    client = module_sandbox.client()
    set_labels(client, "gpu-1", {UPGRADE_STATE: None, UPGRADE_SKIP: None})
    converge_here(site_of(HOSTS, client))
    return module_sandbox


@pytest.fixture
def outcome(sandbox, monkeypatch):
    """Waits, with 15 s passing at each look. Gives the seconds it took, and its error."""

    def run(gate, each_look=lambda seconds: None):
        clock = [0]

        def sleep(_):
            clock[0] += 15
            each_look(clock[0])

        with monkeypatch.context() as patch, pytest.raises(WaitFailed) as raised:
            patch.setattr(wait, "monotonic", lambda: clock[0])
            patch.setattr(wait, "sleep", sleep)
            Waiter(sandbox.client(), TIMEOUT).wait([gate])
        return clock[0], str(raised.value)

    return run


def gpus(sandbox):
    return GpusReadyGate(site_of(HOSTS, sandbox.client()), "cluster-policy")


def operands(client, app):
    return client.list("v1", "Pod", "gpu-operator", labels=f"app={app}")


def break_pods(sandbox, faults, **more):
    """Returns once those pods, and the policy, show it."""
    sandbox.set_faults(pods=faults, **more)
    client = sandbox.client()

    def shown():
        pods = [pod for app in faults for pod in operands(client, app)]
        unready = [
            p
            for p in pods
            if dig(p, "status", "containerStatuses") and not is_condition_true(p, "Ready")
        ]
        present = [pod for pod in unready if "deletionTimestamp" not in pod["metadata"]]
        policy = client.get("nvidia.com/v1", "ClusterPolicy", "cluster-policy")
        return len(present) == len(HOSTS) * len(faults) and not is_condition_true(policy, "Ready")

    eventually(shown)


@pytest.mark.parametrize(
    ("faults", "words"),
    [
        ({VALIDATOR: "Init:Error"}, f"pod {VALIDATOR}-"),
        ({VALIDATOR: "Init", PLUGIN: "ContainerCreating"}, f"driver-validation of pod {VALIDATOR}"),
        ({TOOLKIT: "Init", VALIDATOR: "Init"}, f"driver-validation of pod {TOOLKIT}"),
    ],
)
def test_a_validation_that_fails_ends_the_wait_with_its_log(sandbox, outcome, faults, words):
    logs = {"nvidia-": ADVICE}
    break_pods(sandbox, faults, logs=logs)

    seconds, error = outcome(gpus(sandbox), lambda _: break_pods(sandbox, faults, logs=logs))

    assert seconds <= 120 and error.startswith("Gave up") and words in error.splitlines()[0]
    assert '| - name: DISABLE_DEV_CHAR_SYMLINK_CREATION\n    | value: "true"' in error
    assert "hunter2" not in error


def test_a_crashed_validator_gets_a_new_try_before_it_is_given_up(sandbox, outcome):
    break_pods(sandbox, {VALIDATOR: "Init:Error"})
    before = {pod["metadata"]["uid"] for pod in operands(sandbox.client(), VALIDATOR)}

    outcome(gpus(sandbox), lambda _: break_pods(sandbox, {VALIDATOR: "Init:Error"}))

    assert not before & {pod["metadata"]["uid"] for pod in operands(sandbox.client(), VALIDATOR)}


@pytest.mark.parametrize("slow", [DRIVER, TOOLKIT])
def test_all_may_fail_for_as_long_as_the_driver_or_the_toolkit_takes(sandbox, outcome, slow):
    break_pods(
        sandbox, {slow: "ContainerCreating", VALIDATOR: "Init:Error", PLUGIN: "CrashLoopBackOff"}
    )

    assert outcome(gpus(sandbox))[1].startswith(f"Timed out after {TIMEOUT} s")


def test_a_driver_image_that_cannot_be_pulled_ends_the_wait(sandbox, outcome):
    break_pods(sandbox, {DRIVER: "ImagePullBackOff", VALIDATOR: "Init"})

    seconds, error = outcome(gpus(sandbox))

    assert seconds <= 120 and "Back-off pulling image" in error and "driver:580" in error


def test_a_policy_that_cannot_be_reconciled_ends_the_wait(sandbox, outcome):
    break_pods(sandbox, {}, policy_error="no such RuntimeClass", logs={"gpu-operator": "its log"})

    seconds, error = outcome(gpus(sandbox))

    assert seconds <= 120 and "ReconcileFailed: no such RuntimeClass" in error
    assert "| its log" in error


def test_a_go_programs_last_words_are_not_lost_behind_its_stack_dump(sandbox, outcome):
    stack = "\ngoroutine 1 gp=0xc0 m=6 [running]:\n" + "main.main()\n\tmain.go:236 +0x8e5\n" * 9
    log = "F1227 main.go:236] Failed to load samples\n" + stack * 20 + "rip    0x41158e\n" * 21
    break_pods(sandbox, {}, policy_error="down", logs={"gpu-operator": log})

    assert "| F1227 main.go:236] Failed to load samples" in outcome(gpus(sandbox))[1]


def test_a_json_logs_error_is_not_lost_behind_its_stack_trace(sandbox, outcome):
    stack = r"main.main\n\tmain.go:412\n" * 20
    log = f'{{"level":"error","error":"leader election lost","stacktrace":"{stack}"}}\n'
    break_pods(sandbox, {}, policy_error="down", logs={"gpu-operator": log})

    assert '| {"level":"error","error":"leader election lost"}' in outcome(gpus(sandbox))[1]


def test_failures_that_pass_do_not_add_up(sandbox, outcome):
    break_pods(sandbox, {DRIVER: "ContainerCreating"})
    client, gate = sandbox.client(), gpus(sandbox)

    def flicker(seconds):
        if seconds % 60 == 0:
            error = "conflict" * (seconds % 120 == 0)
            sandbox.set_faults(pods={DRIVER: "ContainerCreating"}, policy_error=error)
            eventually(lambda: bool(gate.check(client).faults) == bool(error))

    assert outcome(gate, flicker)[1].startswith("Timed out")


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        ({UPGRADE_STATE: "upgrade-failed"}, f"{UPGRADE_STATE}=upgrade-required --overwrite"),
        ({UPGRADE_STATE: "upgrade-required", UPGRADE_SKIP: "true"}, f"gpu-1 {UPGRADE_SKIP}-"),
    ],
)
def test_a_driver_change_that_has_stopped_ends_the_wait(sandbox, outcome, labels, words):
    set_labels(sandbox.client(), "gpu-1", labels)

    seconds, error = outcome(gpus(sandbox))

    assert seconds <= 15 and f"gpu-1 is in {labels[UPGRADE_STATE]}" in error and words in error


@pytest.mark.parametrize(
    ("state", "faults"),
    [("wait-for-jobs-required", {}), ("upgrade-failed", {DRIVER: "ContainerCreating"})],
)
def test_a_driver_change_that_may_yet_end_is_waited_for(sandbox, outcome, state, faults):
    if faults:
        break_pods(sandbox, faults)
    set_labels(sandbox.client(), "gpu-1", {UPGRADE_STATE: state})

    assert outcome(gpus(sandbox))[1].startswith("Timed out")


@pytest.mark.slow
def test_an_old_gpu_that_only_the_cluster_knows_of_gets_ready_in_one_run(new_sandbox):
    client = new_sandbox(gpu_nodes=1).client()
    old = {"metadata": {"annotations": {PRODUCT: "NVIDIA-GeForce-GTX-980"}}}
    client.patch(client.get("v1", "Node", "gpu-1"), old)

    converge_here(site_of({}, client))

    policy = client.get("nvidia.com/v1", "ClusterPolicy", "cluster-policy")
    assert (
        is_condition_true(policy, "Ready")
        and NO_CUDA_TEST.value_in_policy_spec(policy["spec"]) == "false"
    )
    assert converge_here(site_of({}, client)) == []


class Workloads:
    """A database and its client, whose pods' statuses the test writes as a kubelet would."""

    def __init__(self, sandbox):
        self.stage = Stage(sandbox, None)
        self.objects = [self._add(name) for name in ("database", "client")]
        for obj in self.objects:
            eventually(lambda obj=obj: WorkloadReadyGate(obj).check(self.stage.client) is None)

    def _add(self, name):
        own = {"matchLabels": {"app": name}}
        pod = {"containers": [{"name": "main", "image": "example.com/work:1"}]}
        template = {"metadata": {"labels": own["matchLabels"]}, "spec": pod}
        return self.stage.add(
            "Deployment", name, "default", spec={"selector": own, "template": template}
        )

    def pod(self, name):
        return self.stage.all("Pod", "default", labels=f"app={name}")[0]

    def report(self, name, status, restarts=0):
        status["containerStatuses"][0]["restartCount"] = restarts
        self.stage.client.patch(self.pod(name), {"status": status}, subresource="status")
        ready = is_condition_true({"status": status}, "Ready")
        live = lambda: self.stage.get("Deployment", name, "default")  # noqa: E731
        eventually(lambda: bool(dig(live(), "status", "availableReplicas")) == ready)

    def crash(self, seconds=0):
        self.report("client", crashing(), restarts=seconds // 30)

    def event(self, reason, kind):
        pod = self.pod("client")["metadata"]
        involved = {"kind": "Pod", **{key: pod[key] for key in ("name", "namespace", "uid")}}
        body = {
            "type": kind,
            "reason": reason,
            "lastTimestamp": now_timestamp(),
            "involvedObject": involved,
        }
        self.stage.add(
            "Event", reason.lower(), "default", message="Failed to pull: timeout", **body
        )


@pytest.fixture
def workloads(sandbox):
    made = Workloads(sandbox)
    with sandbox.paused():
        yield made
    made.stage.strike()
    eventually(lambda: not made.stage.all("Pod", "default"))


def test_a_controller_that_crashes_alone_ends_the_wait(workloads, outcome):
    workloads.crash()

    seconds, error = outcome(WorkloadReadyGate(workloads.objects[1]), workloads.crash)

    assert seconds <= 120 and "CrashLoopBackOff" in error and "The log of main in client-" in error


def test_a_crash_from_before_the_run_has_its_back_off_waited_out(workloads, outcome):
    workloads.crash()

    assert outcome(WorkloadReadyGate(workloads.objects[1]))[0] == LONG_PATIENCE


def test_crashes_count_only_from_when_the_last_workload_turned_ready(workloads, outcome):
    ready = workloads.pod("database")["status"]
    workloads.report("database", waiting("ContainerCreating"))
    workloads.crash()

    def look(seconds):
        workloads.crash(seconds)
        if seconds == 450:
            workloads.report("database", ready)

    assert outcome(WorkloadReadyGate(workloads.objects), look)[0] == 450 + LONG_PATIENCE


def test_a_pod_that_only_waits_for_the_crashing_one_does_not_hide_it(workloads, outcome):
    workloads.report("database", validating("wait-for-client"))
    workloads.crash()

    seconds, error = outcome(WorkloadReadyGate(workloads.objects), workloads.crash)

    assert seconds <= 120 and "Gave up on Deployment/default/client" in error


def test_a_slow_start_that_the_component_knows_of_is_never_given_up(workloads, outcome):
    workloads.crash()

    _, error = outcome(WorkloadReadyGate(workloads.objects, lambda: "MySQL is starting"))

    assert error.startswith("Timed out") and "MySQL is starting" in error


def test_a_failed_pull_ends_the_wait_unless_the_next_is_under_way(workloads, outcome):
    workloads.report("client", waiting("ImagePullBackOff", "Back-off pulling image"))
    workloads.event("Failed", "Warning")
    gate = WorkloadReadyGate(workloads.objects)

    seconds, error = outcome(gate)
    assert seconds <= 120 and "Failed to pull: timeout" in error

    time.sleep(1)  # An event's time has no finer unit.
    workloads.event("Pulling", "Normal")
    assert outcome(gate)[1].startswith("Timed out")
