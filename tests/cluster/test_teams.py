"""Teams on a cluster without Kubeflow. Each test converges from whatever the last one left."""

import pytest

from mlrack.kube.api.transport import ApiError
from mlrack.kube.objects import dig, object_stub
from tests.support.clusters import eventually, mlrack_requests, mlrack_writes
from tests.support.deploying import STANDINS, converge, deploy
from tests.support.users import RUNNER, await_quota, can_list, can_train, claim, pod, team

KUEUE = "kueue.x-k8s.io/v1beta2"
RBAC = "rbac.authorization.k8s.io/v1"
GPU = "nvidia.com/gpu"
EDITOR, VIEWER = "second@example.com", "Reader@example.com"
VISION = {
    "name": "vision",
    "owner": "owner@example.com",
    "contributors": [EDITOR, {"email": VIEWER, "role": "view"}],
    "quota": {"cpu": 5, "memory": "10Gi", "gpu": 1, "claims": 5, "storage": "40Gi"},
}
SPEECH = team("speech", gpu=2, borrow_gpus=3, volcano_queue=True)
TEAMS = [VISION, SPEECH]


@pytest.fixture(scope="module")
def lab(module_deployed):
    module_deployed.data["teams"] = TEAMS
    converge(module_deployed)
    for name in ("vision", "speech"):
        await_quota(module_deployed.client(), name)
    return module_deployed


@pytest.fixture
def client(lab):
    return lab.client()


def gpu_quotas(client):
    """Queue -> its cohort, its GPUs and the most that it may borrow."""
    return {
        queue["metadata"]["name"]: (
            queue["spec"].get("cohortName"),
            int(resource["nominalQuota"]),
            int(resource.get("borrowingLimit", -1)),
        )
        for queue in client.list(KUEUE, "ClusterQueue")
        for resource in queue["spec"]["resourceGroups"][0]["flavors"][0]["resources"]
        if resource["name"] == GPU
    }


def test_a_pod_over_the_gpu_quota_is_refused(client):
    client.create(pod("vision", **{GPU: 1}), dry_run=True)
    with pytest.raises(ApiError, match=r"exceeded quota.*nvidia\.com/gpu"):
        client.create(pod("vision", **{GPU: 2}), dry_run=True)


def test_a_pod_that_names_no_request_gets_one(client):
    made = client.create(pod("vision"), dry_run=True)
    assert made["spec"]["containers"][0]["resources"]["requests"].keys() == {"cpu", "memory"}


def test_the_hard_quota_has_room_for_exactly_what_may_be_borrowed(client):
    assert gpu_quotas(client)["team-speech"] == ("teams", 2, 3)
    client.create(pod("speech", **{GPU: 5}), dry_run=True)
    with pytest.raises(ApiError, match="exceeded quota"):
        client.create(pod("speech", **{GPU: 6}), dry_run=True)
    volcano = client.get("scheduling.volcano.sh/v1beta1", "Queue", "team-speech")
    assert volcano["spec"]["capability"] == {GPU: "5"}


def test_a_team_cannot_mount_a_node(client):
    escape = pod("vision")
    escape["spec"]["volumes"] = [{"name": "root", "hostPath": {"path": "/"}}]
    with pytest.raises(ApiError, match="PodSecurity"):
        client.create(escape, dry_run=True)


def test_members_train_in_their_own_team_only_and_viewers_only_look(client):
    assert can_train(client, "owner@example.com", "vision")
    assert can_train(client, EDITOR, "vision")
    assert not can_train(client, EDITOR, "speech")
    assert not can_train(client, VIEWER, "vision")
    assert can_list(client, VIEWER, "vision", "trainjobs", "apis/trainer.kubeflow.org/v1alpha1")
    assert can_list(client, VIEWER, "vision", "pods")
    assert not can_list(client, VIEWER, "vision", "secrets")


def test_pipelines_have_no_rights_in_a_team(client):
    assert not can_train(client, RUNNER, "vision")
    assert not can_list(client, RUNNER, "vision", "secrets")


def test_a_second_run_writes_nothing(lab):
    converge(lab)
    before = len(mlrack_writes(lab))
    assert converge(lab).changed == []
    assert mlrack_writes(lab)[before:] == []


def test_a_new_team_takes_its_gpus_from_the_default_queue_and_touches_no_other(lab, client):
    before = len(mlrack_writes(lab))
    converge(lab, teams=[team("robots", gpu=4), *TEAMS])
    writes = mlrack_writes(lab)[before:]
    assert any("robots" in write for write in writes)
    assert [write for write in writes if "vision" in write or "speech" in write] == []
    assert gpu_quotas(client) == {
        "gpu-clusterqueue": ("teams", 1, 0),
        "team-robots": ("teams", 4, 0),
        "team-speech": ("teams", 2, 3),
        "team-vision": ("teams", 1, 0),
    }
    local = client.get(KUEUE, "LocalQueue", "gpu-queue", "robots")
    assert local["spec"]["clusterQueue"] == "team-robots"

    converge(lab)
    assert client.get("v1", "Namespace", "robots") is None
    assert gpu_quotas(client)["gpu-clusterqueue"] == ("teams", 5, 0)


def test_too_many_gpus_a_foreign_namespace_and_logins_without_dex_stop_the_run(lab, client):
    client.apply(object_stub("v1", "Namespace", "monitoring"), manager="someone")
    before = len(mlrack_writes(lab))
    login = {"email": "owner@example.com", "password_hash": "$2y$12$" + "a" * 53}
    done = deploy(lab, teams=[*TEAMS, team("monitoring", gpu=6)], logins=[login])
    said = " ".join(done.output.split())
    assert done.returncode != 0
    for words in ("promised 9 GPUs", "teams[2] (monitoring)", "is not a team's", "has no Dex"):
        assert words in said
    assert "a" * 20 not in said
    assert mlrack_writes(lab)[before:] == []


def test_removal_revokes_access_stops_the_queue_and_deletes_no_data(lab, client):
    old = team("old", contributors=[EDITOR])
    converge(lab, teams=[{**VISION, "contributors": [EDITOR, "third@example.com"]}, SPEECH, old])
    assert can_train(client, "third@example.com", "vision")
    await_quota(client, "old")
    data = client.create(claim("old"))
    friend = object_stub(RBAC, "RoleBinding", "friend", "old")
    friend["roleRef"] = {"kind": "ClusterRole", "name": "edit"}
    friend["subjects"] = [{"kind": "User", "name": "friend@example.com"}]
    client.create(friend, manager="kubectl-create")

    before = len(mlrack_writes(lab))
    done = converge(lab)
    assert not can_train(client, "third@example.com", "vision")
    for user in (EDITOR, "old@example.com", RUNNER):
        assert not can_train(client, user, "old")
        assert not can_list(client, user, "old", "pods")
    on_queue = [write for write in mlrack_writes(lab)[before:] if write.endswith("/team-old")]
    assert [write.split()[0] for write in on_queue] == ["patch", "delete"]
    assert not can_list(client, "friend@example.com", "old", "pods")
    assert "`mlrack team purge TEAM...`" in done.output
    with pytest.raises(ApiError, match="exceeded quota"):
        client.create(pod("old", **{GPU: 2}), dry_run=True)
    kept = client.get("v1", "PersistentVolumeClaim", "results", "old")
    assert kept["metadata"]["uid"] == data["metadata"]["uid"]
    assert not dig(kept, "metadata", "deletionTimestamp")


def test_a_removed_teams_job_keeps_its_namespace_at_little_cost_to_later_runs(lab, client):
    def requests():
        converge(lab)
        start = len(mlrack_requests(lab))
        converge(lab)
        return len(mlrack_requests(lab)) - start

    usual = requests()
    converge(lab, teams=[*TEAMS, team("gone")])
    job = object_stub("kubeflow.org/v1", "PyTorchJob", "result", "gone")
    job = client.create({**job, "spec": {"pytorchReplicaSpecs": {}}})
    assert requests() <= usual + 15 and client.reread(job)


def test_the_last_team_to_go_loses_its_access_too(lab, client):
    client.create(claim("vision"))
    client.create(claim("speech"))
    converge(lab, teams=[])
    assert not can_train(client, "owner@example.com", "vision")
    assert gpu_quotas(client) == {"gpu-clusterqueue": (None, 8, -1)}
    converge(lab)
    assert can_train(client, "owner@example.com", "vision")


@pytest.mark.slow
def test_a_first_install_checks_the_promises_once_the_gpus_show(sandbox):
    off = ("volcano", "trainer_v1", "trainer_v2", "pipelines", "local_path")
    sandbox.data = {**STANDINS, **{f"{name}_enabled": False for name in off}}
    # Only the cards' memory, which no host tells, says that four of these fit and not seven.
    sandbox.data["gpu_sharing"] = [{"mig": "all-1g.20gb"}]
    done = deploy(sandbox, teams=[team("vision", gpu=33)])
    assert done.returncode != 0
    assert "promised 33 GPUs of the flavor 'gpu', but the nodes have 32" in done.output
    assert sum(gpus for _, gpus, _ in gpu_quotas(sandbox.client()).values()) <= 32


def requests_to_add(sandbox, count):
    """Requests but reads, whose number depends on how long a wait lasts; and a re-run's all."""
    teams = [team(f"lab-{n}", gpu=0, contributors=[EDITOR]) for n in range(count)]
    start = len(mlrack_requests(sandbox))
    converge(sandbox, teams=teams, wait_timeout=600)
    adding = [event for event in mlrack_requests(sandbox)[start:] if event["verb"] != "list"]
    eventually(lambda: can_train(sandbox.client(), EDITOR, f"lab-{count - 1}"))
    converge(sandbox, teams=teams)
    start = len(mlrack_requests(sandbox))
    assert converge(sandbox, teams=teams).changed == []
    return len(adding), len(mlrack_requests(sandbox)) - start


@pytest.mark.slow
@pytest.mark.parametrize("many", [12, 200])
def test_the_work_grows_no_faster_than_the_number_of_teams(deployed, many):
    few = many // 4
    first, rerun_of_few = requests_to_add(deployed, few)
    second, rerun_of_many = requests_to_add(deployed, many)
    assert second / (many - few) <= 1.1 * first / few
    assert rerun_of_many < rerun_of_few + (many - few)
