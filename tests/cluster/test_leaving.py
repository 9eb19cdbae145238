"""People and teams that leave. Each test has teams of its own on one cluster."""

import base64
from dataclasses import replace

import pytest

from mlrack.kube.api.transport import ApiError
from mlrack.kube.names import TEAM
from mlrack.kube.objects import annotations, dig, is_deleted, labels, name_of, object_stub
from mlrack.settings.roster.groups import team_name_of_group
from mlrack.tasks.teams.accounts import recreatable_copy
from mlrack.tasks.teams.people import PEOPLE, MembershipHistory
from tests.support.clusters import eventually, mlrack_writes
from tests.support.deploying import converge, deploy, mlrack, plan
from tests.support.lab import KUEUE, is_running, running_pod
from tests.support.users import await_quota, can_list, can_train, claim, pod, team

RBAC, GPU = "rbac.authorization.k8s.io/v1", "nvidia.com/gpu"
NETWORK = "networking.k8s.io/v1"
STAYS, GOES, LOWERED = (f"{name}@example.com" for name in ("stays", "goes", "lowered"))


@pytest.fixture(scope="module")
def module_lab(clone_lab, new_module_sandbox):
    return clone_lab(new_module_sandbox)


@pytest.fixture
def lab(module_lab):
    """Only the components that concern teams are looked at, which keeps each deploy short."""
    module_lab.data |= {"only": "teams,kueue,shared_storage", "roster": None}
    return module_lab


@pytest.fixture
def client(lab):
    return lab.client()


def bind(client, namespace, name, *subjects):
    kind = "RoleBinding" if namespace else "ClusterRoleBinding"
    binding = object_stub(RBAC, kind, name, namespace)
    binding["roleRef"] = {"kind": "ClusterRole", "name": "edit"}
    binding["subjects"] = [{"kind": kind, "name": name} for kind, name in subjects]
    return client.create(binding, manager="kubectl-create")


def robot(client, namespace):
    """An account that may edit, and a token of it for a year."""
    account = object_stub("v1", "ServiceAccount", "robot", namespace)
    client.create({**account, "imagePullSecrets": [{"name": "registry"}]}, manager="kubectl-create")
    bind(client, namespace, "robot", ("ServiceAccount", "robot"))
    path = f"/api/v1/namespaces/{namespace}/serviceaccounts/robot/token"
    asked = {"spec": {"expirationSeconds": 365 * 86400}}
    return account, client.transport.request("POST", path, asked).json()["status"]["token"]


def token_in_a_secret(client, namespace):
    secret = object_stub("v1", "Secret", "robot-token", namespace)
    secret["metadata"]["annotations"] = {"kubernetes.io/service-account.name": "robot"}
    client.create({**secret, "type": "kubernetes.io/service-account-token"})
    token = eventually(lambda: dig(client.reread(secret), "data", "token"))
    return base64.b64decode(token).decode()


def is_valid(client, token):
    review = {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview"}
    return dig(client.create({**review, "spec": {"token": token}}), "status", "authenticated")


def whole_export(client, namespace):
    """A claim and its volume as version 0.2.0 made them."""
    stored = claim(namespace, "export")
    stored["spec"] |= {"storageClassName": "nfs-csi", "volumeName": "export"}
    place = {"server": "nas.example.com", "share": "/srv/ml"}
    volume = object_stub("v1", "PersistentVolume", "export")
    volume["metadata"]["labels"] = {"mlrack/component": "shared_storage"}
    volume["spec"] = {
        "storageClassName": "nfs-csi",
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": "1Gi"},
        "claimRef": {"namespace": namespace, "name": "export"},
        "csi": {"driver": "nfs.csi.k8s.io", "volumeHandle": "export", "volumeAttributes": place},
    }
    client.create(volume)
    client.create(stored)
    eventually(lambda: dig(client.reread(stored), "status", "phase") == "Bound")


def failure(done):
    assert done.returncode == 1, done.output
    return " ".join(done.output.split())


def purge(lab, name, *options, **data):
    return mlrack(lab, "team", "purge", "inventory", name, *options, **data)


def test_a_member_who_is_taken_off_or_lowered_keeps_nothing_of_what_an_owner_gave(lab, client):
    converge(lab, teams=[team("parting", contributors=[STAYS, GOES, LOWERED])])
    people = [("User", name) for name in (GOES, LOWERED, "guest@example.com")]
    friends = bind(client, "parting", "friends", *people)
    client.patch(friends, {"metadata": {"labels": {"mlrack/component": "teams"}}})
    account, token = robot(client, "parting")
    tokens = [token, token_in_a_secret(client, "parting")]
    assert all(is_valid(client, each) for each in tokens)
    server = running_pod(client, "server", "parting", serviceAccountName="robot")
    teams = [team("parting", contributors=[STAYS, {"email": LOWERED, "role": "view"}])]

    converge(lab, teams=teams)

    assert not can_list(client, GOES, "parting", "pods")
    assert can_list(client, LOWERED, "parting", "pods")
    assert not can_list(client, LOWERED, "parting", "secrets")
    assert can_list(client, "guest@example.com", "parting", "secrets")
    eventually(lambda: not any(is_valid(client, each) for each in tokens), timeout=30)
    assert client.reread(account)["imagePullSecrets"] == [{"name": "registry"}]
    assert is_running(client, server)
    writes = mlrack_writes(lab)
    assert converge(lab, teams=teams).changed == [] and mlrack_writes(lab) == writes


def test_the_run_ends_by_naming_what_it_cannot_take_away(lab, client):
    converge(lab, teams=[team("doubt", contributors=[GOES])])
    bind(client, "doubt", "staff", ("Group", "staff"))
    everywhere = bind(client, "", "helper", ("User", GOES))
    _, token = robot(client, "doubt")
    lab.set_faults(pods={"job": "Running"})
    job = running_pod(client, "job", "doubt", serviceAccountName="robot", restartPolicy="Never")
    teams = [team("doubt"), team("later", shared_claim=True)]

    said = failure(deploy(lab, teams=teams))

    assert "RoleBinding/doubt/staff (group:staff)" in said
    assert f"ClusterRoleBinding/helper ({GOES})" in said
    assert client.get("v1", "PersistentVolumeClaim", "nfs-claim", "later")

    client.delete(everywhere)
    data = {"teams": teams, "keep_access": "group:staff"}
    assert "ServiceAccount/doubt/robot, which Pod/doubt/job" in failure(deploy(lab, **data))
    assert is_running(client, job) and is_valid(client, token)

    client.delete(job, gracePeriodSeconds=0)
    converge(lab, **data)
    eventually(lambda: not is_valid(client, token), timeout=30)
    client.delete(object_stub(RBAC, "RoleBinding", "staff", "doubt"))


def test_removed_teams_keep_their_limits_until_they_are_purged(lab, client):
    limits = {"free": 2, "bound": 3, "earlier": 0}
    teams = [team("free", gpu=2), team("bound", borrow_gpus=2, max_run_time="1h"), team("earlier")]
    converge(lab, teams=teams)
    await_quota(client, "free")
    for name in limits:
        client.create(claim(name))
    # Version 0.2.0 left a removed team neither its guards nor a note of its people.
    bare = {"labels": {TEAM: None}, "annotations": {PEOPLE: None}}
    client.patch(object_stub("v1", "Namespace", "earlier"), {"metadata": bare})
    client.delete(object_stub(RBAC, "ClusterRoleBinding", "mlrack-team-earlier"))
    client.delete(object_stub(KUEUE, "ClusterQueue", "team-earlier"))
    for api, kind in ((NETWORK, "NetworkPolicy"), ("v1", "ResourceQuota")):
        for guard in client.list(api, kind, "earlier"):
            client.delete(guard)

    converge(lab, teams=[])

    for name, most in limits.items():
        assert not can_train(client, f"{name}@example.com", name)
        quota = client.get("v1", "ResourceQuota", "team-quota", name)
        assert quota["spec"]["hard"][f"requests.{GPU}"] == str(most)
        assert labels(client.get("v1", "Namespace", name))[TEAM] == name
        assert client.list(NETWORK, "NetworkPolicy", name)
        jumping = pod(name)
        jumping["spec"]["priorityClassName"] = "system-node-critical"
        with pytest.raises(ApiError, match="ValidatingAdmissionPolicy"):
            client.create(jumping, dry_run=True)
    with pytest.raises(ApiError, match=r"exceeded quota|ValidatingAdmissionPolicy"):
        client.create(pod("free", **{GPU: 3}), dry_run=True)

    said = failure(deploy(lab, teams=[team("earlier"), team("free", owner="next@example.com")]))
    assert "free (it holds PersistentVolumeClaim/free/results)" in said and "earlier (" in said

    # The first word may be a mistyped inventory, so the team after it must not be purged.
    assert "no team 'stagin'" in failure(purge(lab, "stagin", "bound", "-y", teams=[]))
    done = purge(lab, "bound", "[ef]*", "-y", teams=[team("free")])
    assert done.returncode == 0 and "in use, and stay: free." in done.output, done.output
    assert [name for name in limits if client.get("v1", "Namespace", name)] == ["free"]
    assert plan(lab, teams=[]) == []


def test_a_new_class_gets_nothing_of_the_last_one_unless_the_site_says_so(lab, client, tmp_path):
    def roster(*rows):
        (file := tmp_path / "roster.csv").write_text("\n".join(["team,user", *rows]))
        return {"teams": [], "roster": file, "roster_defaults": {"shared_claim": True}}

    def folder(name):
        shared = client.get("v1", "PersistentVolumeClaim", "nfs-claim", name)
        return shared["spec"]["volumeName"]

    tutors = ("lab-1,tutor", "lab-2,tutor")
    old = roster("lab-1,al", "lab-1,bo", "lab-2,cy", "lab-2,di", *tutors)
    converge(lab, **old)
    folders = {name: folder(name) for name in ("lab-1", "lab-2")}
    secret = {**object_stub("v1", "Secret", "wandb", "lab-1"), "stringData": {"key": "hunter2"}}
    client.create(secret)
    client.create(claim("lab-1"))
    whole_export(client, "lab-1")
    work = running_pod(client, "work", "lab-1")
    assert "lab-1 is in use" in failure(purge(lab, "lab-1", "-y", **old))
    assert "no team 'kubeflow'" in failure(purge(lab, "kubeflow", "-y", **old))

    new = roster("lab-1,ed", "lab-2,flo", *tutors)
    writes = mlrack_writes(lab)
    assert "--data hand_over=lab-1,lab-2" in failure(deploy(lab, **new))
    assert "Pod/lab-1/work" in failure(purge(lab, "lab-1", "-y", **new))
    unanswered = failure(purge(lab, "lab-1", "--delete-jobs", **new))
    for words in (
        "Secret/lab-1/wandb",
        "PersistentVolumeClaim/lab-1/results",
        "lab-1/nfs-claim (its files are erased)",
        "lab-1/export (its files stay, on nas.example.com:/srv/ml)",
    ):
        assert words in unanswered
    assert "hunter2" not in unanswered
    assert mlrack_writes(lab) == writes and is_running(client, work)

    volume = object_stub("v1", "PersistentVolume", folders["lab-1"])
    client.patch(volume, {"spec": {"mountOptions": ["nfsvers=3", "nolock"]}})
    # The NFS driver reads this Secret when it erases the folder. The finalizer keeps it in sight.
    options = object_stub("v1", "Secret", f"mlrack-{folders['lab-1']}", "kube-system")
    options["metadata"]["finalizers"] = ["example.com/test"]
    client.create(options)

    done = purge(lab, "lab-1", "--delete-jobs", "-y", **new)
    assert done.returncode == 0, done.output
    assert base64.b64decode(client.reread(options)["data"]["mountOptions"]) == b"nfsvers=3,nolock"
    eventually(lambda: is_deleted(client.reread(options)))
    assert "delete /api/v1/persistentvolumes/export" in mlrack_writes(lab)
    converge(lab, hand_over="lab-2", **new)

    assert can_train(client, "ed", "lab-1") and not can_train(client, "al", "lab-1")
    assert client.reread(secret) is None and client.reread(claim("lab-1")) is None
    volumes = set(map(name_of, client.list("v1", "PersistentVolume")))
    assert folders["lab-1"] not in {*volumes, folder("lab-1")}
    assert folder("lab-2") == folders["lab-2"]


def test_an_account_that_a_killed_run_had_deleted_comes_back(lab, client):
    converge(lab, teams=[team("killed")])
    account = client.reread(robot(client, "killed")[0])
    home = client.get("v1", "Namespace", "killed")
    people = replace(
        MembershipHistory.from_annotation(annotations(home)[PEOPLE]),
        replacing=[recreatable_copy(account)],
    )
    client.patch(home, {"metadata": {"annotations": {PEOPLE: people.to_annotation()}}})
    client.delete(account)

    converge(lab, teams=[team("killed")])

    assert client.reread(account)["imagePullSecrets"] == account["imagePullSecrets"]
    assert plan(lab, teams=[team("killed")]) == []


def test_the_rosters_guard_and_the_limits_outlast_an_uninstall(lab, client, tmp_path):
    file, rows = tmp_path / "roster.csv", [f"course,student-{n}" for n in range(12)]
    file.write_text("\n".join(["team,user", *rows]))
    data = {"teams": [], "roster": file, "roster_defaults": {}}
    converge(lab, **data)
    client.create(claim("course"))
    done = mlrack(lab, "uninstall", "inventory", "-y", **data, only="teams")
    assert done.returncode == 0, done.output
    assert client.get("v1", "ResourceQuota", "team-quota", "course")

    file.write_text("\n".join(["team,user", *rows[:2]]))
    assert "drop 10 of the 12 members" in failure(deploy(lab, **data))


def test_each_of_two_rosters_is_guarded_and_a_tutor_hands_nothing_over(lab, client, tmp_path):
    def course(name, group, students, **keys):
        rows = [f"Student,{student}@example.com,{group}" for student in students]
        (file := tmp_path / f"{name}.csv").write_text("\n".join(["Role,E-Mail,Groups", *rows]))
        return {"file": str(file), "prefix": name, **keys}

    def courses(ml_students, cv_students, cv_group="비전팀"):
        ml = course("ml", "Lab 1", ml_students, tutors=["tutor@example.com"])
        cv = course("cv", cv_group, cv_students)
        return {"teams": [], "roster": [ml, cv], "roster_defaults": {}}

    students, vision = [f"student-{n}" for n in range(10)], team_name_of_group("비전팀", "cv")
    converge(lab, **courses(students, students), drop_members=True)
    client.create(claim("ml-lab-1"))
    assert can_train(client, "tutor@example.com", "ml-lab-1")
    assert not can_train(client, "tutor@example.com", vision)
    assert can_train(client, "student-9@example.com", vision)

    # The end of one course is meant, and the other's file is cut short by accident.
    said = failure(deploy(lab, **courses(["next"], students[:2]), drop_members="ml.csv"))
    assert "drop 8 of the 10 members of cv.csv" in said and "members of ml.csv" not in said
    assert "--data drop_members=cv.csv" in said and "--data hand_over=ml-lab-1" in said

    said = failure(deploy(lab, **courses([], students, cv_group="Vision")))
    assert "ml.csv lists nobody" in said and f"{vision} to cv-vision" in said


def test_under_kubeflow_a_purged_name_is_not_handed_over_with_its_runs(deployed_kubeflow):
    lab, client = deployed_kubeflow, deployed_kubeflow.client()
    data = {"teams": [team("vision")], "only": "teams,kueue"}
    converge(lab, **data)
    quota = client.get("v1", "ResourceQuota", "team-quota", "speech")
    assert quota["spec"]["hard"][f"requests.{GPU}"] == "1"
    assert not can_train(client, "second@example.com", "vision")

    done = purge(lab, "speech", "-y", **data)

    assert done.returncode == 0 and "stay in Pipelines" in done.output, done.output
    assert client.get("v1", "Namespace", "speech") is None and plan(lab, **data) == []
    data["teams"].append(team("speech", owner="next@example.com"))
    assert "speech (Pipelines may have runs" in failure(deploy(lab, **data))
