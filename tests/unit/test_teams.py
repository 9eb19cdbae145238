"""The settings of teams, logins and storage, and what is rendered from them."""

import bcrypt
import pytest
import yaml

from mlrack.errors import MlrackError, ProblemsError
from mlrack.kube.objects import containers, of_kind, pod_specs
from mlrack.settings import load_settings
from mlrack.settings.teams import Login
from mlrack.site import Site
from mlrack.stack.order import remaining_steps
from mlrack.stack.render import ComponentStack
from mlrack.tasks import logins, pipelines, shared_storage, teams
from mlrack.tasks.logins.dex_config import config_text_with_users, parse_config
from mlrack.tasks.logins.passwords import password_hash
from tests.support.network import OUTSIDE, Endpoint, Network
from tests.support.users import team

HASH = "$2y$12$" + "x" * 53
NFS = {"kind": "nfs", "server": "nas.example.com"}


def login(email="a@example.com", **more):
    return {"email": email, **(more or {"password_hash": HASH})}


def rendered(component, **data):
    return ComponentStack(Site(load_settings(data)), [component]).objects()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ({"teams": [team("a"), team("Vision")]}, "teams[1].name: 'Vision' is not a valid name"),
        ({"teams": [team("x" * 64)]}, "teams[0].name"),
        ({"teams": [team("kube-system")]}, "'kube-system' is the name of a system namespace"),
        ({"teams": [team("kubeflow")]}, "system namespace"),
        ({"teams": [team("ml-jobs")]}, "teams[0] (ml-jobs): That namespace is `queue_namespace`"),
        ({"teams": [team("a"), team("a")]}, "a is listed twice"),
        ({"teams": [team("a", owner="nobody")]}, "teams[0].owner: It is not an email"),
        ({"teams": [team("a", contributors=["*@example.com"])]}, "teams[0].contributors[0]"),
        ({"teams": [team("a", contributors=["A@example.com"])]}, "a@example.com is listed twice"),
        ({"teams": [team("a", contributors=["b@x", "b@x"])]}, "(a): b@x is listed twice"),
        ({"teams": [team("a", contributors=[{"email": "b@x", "role": "boss"}])]}, "'edit' or"),
        ({"teams": [team("a", contributors=["group:system:masters"])]}, "are Kubernetes' own"),
        ({"teams": [team("a", contributors=[{"user": "system:admin"}])]}, "are Kubernetes' own"),
        ({"teams": [team("a", contributors=[{"user": "b", "group": "c"}])]}, "is not a key here"),
        ({"teams": [team("a", owner="group:staff")]}, "with the role `admin`"),
        ({"teams": [team("a", max_run_time=12)]}, "'12' is not a length of time"),
        ({"teams": [team("a", fair_share=1)]}, "it may borrow none"),
        ({"teams": [team("a", priorities=["high"])]}, "not in the site's `priorities`"),
        ({"teams": [team("a", enforce_queue=True)], "kueue_enabled": False}, "needs Kueue"),
        ({"teams": [team("monitoring")], "monitoring_enabled": True}, "is Prometheus's"),
        ({"teams": [team("a")], "logins": [login("A@example.com")]}, "in team a is A@example.com"),
        ({"teams": [team("a", gpu=0.5)]}, "teams[0].quota.gpu"),
        ({"teams": [team("a", quota={"gpus": 1})]}, "Did you mean 'gpu'?"),
        ({"teams": [team("a", quota={"memory": 10})]}, "less than a mebibyte"),
        ({"teams": [team("a", flavor="h100")]}, "'h100' is not in `flavors`"),
        ({"teams": [team("a", borrow_gpus=1)], "kueue_enabled": False}, "needs Kueue"),
        ({"teams": [team("a", shared_claim=True)]}, "needs `shared_storage`"),
        (
            {"teams": [team("a", shared_claim=True, quota={"claims": 0})], "shared_storage": NFS},
            "no room for the shared claim",
        ),
        ({"logins": [login(), login("A@example.com")]}, "a@example.com is listed twice"),
        ({"logins": [login(username="a")]}, "logins[0]: Give one of"),
        ({"logins": [login(password=HASH)]}, "'password' is not a key here"),
        ({"logins": [login(password_hash=HASH.replace("12", "04"))]}, "cost from 10 to 16"),
        ({"logins": [login(HASH)]}, "logins[0].email"),
        ({"shared_storage": {"kind": "nfs"}}, "NFS needs `server`"),
        ({"shared_storage": {**NFS, "server": "nas:/srv"}}, "the export goes in `path`"),
        ({"shared_storage": {"kind": "efs"}}, "EFS needs either"),
    ],
)
def test_a_wrong_entry_is_named_and_no_hash_is_shown(data, words):
    with pytest.raises(ProblemsError) as caught:
        load_settings(data)
    assert words in str(caught.value)
    assert "x" * 53 not in str(caught.value).replace("x" * 64, "")


def test_without_their_settings_they_add_no_object_and_no_operation():
    stack = ComponentStack(
        Site(load_settings({})), [teams.install, logins.install, shared_storage.install]
    )
    assert stack.objects() == []
    assert list(remaining_steps(stack)) == []


@pytest.mark.parametrize(
    ("share", "closed"),
    [
        ({}, {2049}),
        ({"mount_options": "hard,port=20490"}, {2049, 20490}),
        ({"mount_options": ["port=2050", "mountport=892"]}, {2049, 2050}),
        ({"mount_options": ["port=0", "port=70000"]}, {2049}),
        ({"datasets": [{"name": "a", "path": "/a", "mount_options": ["port=1"]}]}, {1, 2049}),
    ],
)
def test_a_team_reaches_every_port_but_those_of_the_nfs_servers(share, closed):
    objects = rendered(teams.install, teams=[team("vision")], shared_storage=NFS | share)
    network, ports = Network(objects), (1, 2, 892, 2048, 2049, 2050, 2051, 20489, 20490, 65535)
    assert {p for p in ports if not network.connects(Endpoint("vision"), OUTSIDE, p)} == closed


def test_emails_that_would_share_an_object_name_both_get_access_without_kubeflow():
    emails = ["a.b@example.com", "a-b@example.com", 'x":{y}#@example.com']
    objects = rendered(teams.install, teams=[team("true", contributors=emails)])
    [binding] = of_kind(objects, "RoleBinding", "mlrack-edit")
    assert [subject["name"] for subject in binding["subjects"]] == emails
    assert binding["metadata"]["namespace"] == "true"


def test_a_hash_is_kept_while_it_fits_the_password(tmp_path):
    (file := tmp_path / "password").write_bytes("pässword\r\n".encode())
    user = Login(email="a@example.com", password_file=file)
    stored = bcrypt.hashpw("pässword".encode(), bcrypt.gensalt(4)).decode()
    assert password_hash(user, stored) == stored
    for other in (bcrypt.hashpw(b"old", bcrypt.gensalt(4)).decode(), "damaged", ""):
        assert bcrypt.checkpw("pässword".encode(), password_hash(user, other).encode())


@pytest.mark.parametrize("source", ["password_env", "password_file"])
def test_a_password_given_in_place_of_its_source_is_not_repeated(source):
    with pytest.raises(MlrackError, match=source) as caught:
        password_hash(Login(email="a@example.com", **{source: "hunter2"}), "")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("password", ["", "two\nlines", "x" * 73])
def test_a_password_that_could_not_be_typed_or_hashed_is_refused(password, tmp_path):
    (file := tmp_path / "password").write_text(password)
    with pytest.raises(MlrackError, match=r"Its password is (empty|longer)"):
        password_hash(Login(email="a@example.com", password_file=file), "")


@pytest.mark.parametrize(
    "users",
    [
        "",
        "staticPasswords:\n",
        "staticPasswords: []\n",
        "staticPasswords: [{email: t@example.com, hash: h}]\n",
        "staticPasswords:\n- email: t@example.com  # theirs\n  hash: h\n",
        "staticPasswords:\n    - email: t@example.com\n      groups:\n      - a\n      - b\n",
        "staticPasswords:\n  - email: t@example.com\n    hash: |\n      h\n",
    ],
)
def test_users_are_added_to_and_taken_from_dex_with_its_comments_intact(users):
    text = f"# before\nissuer: x\n{users}# after\nexpiry: {{idTokens: 24h}}"
    config = yaml.safe_load(text)
    theirs = config.get("staticPasswords") or []
    ours = {"email": "a@example.com", "username": 'ä "b": #c', "userID": "007", "x": "no"}
    added = config_text_with_users(text, [*theirs, ours])
    assert yaml.safe_load(added) == {**config, "staticPasswords": [*theirs, ours]}
    removed = config_text_with_users(added, theirs)
    assert (yaml.safe_load(removed)["staticPasswords"] or []) == theirs
    for comment in ("# before", "# after", "# theirs"):
        assert (comment in added) == (comment in text)
        # ruamel.yaml drops the comment that follows a list with the list's last item.
        assert not theirs or (comment in removed) == (comment in text)


def test_a_broken_dex_configuration_is_not_quoted():
    with pytest.raises(MlrackError, match="not valid YAML") as caught:
        parse_config(f"staticPasswords:\n- hash: {HASH}: [\n")
    assert "xxx" not in str(caught.value)


@pytest.mark.parametrize("release", ["2026.03", "2026.08"])
def test_mysql_and_every_client_follow_the_generated_secrets(upstream, release):
    objects = rendered(pipelines.install, mirror=upstream, stack_release=release)
    readers = {"mysql-secret": set(), "mlpipeline-minio-artifact": set()}
    for workload in of_kind(objects, "Deployment"):
        for container in (each for spec in pod_specs(workload) for each in containers(spec)):
            for name, found in readers.items():
                if name in str([container.get("env"), container.get("envFrom")]):
                    found.add(workload["metadata"]["name"])
    assert readers == {
        "mysql-secret": {"mysql", "ml-pipeline", "cache-server", "metadata-grpc-deployment"},
        "mlpipeline-minio-artifact": {"seaweedfs", "ml-pipeline", "ml-pipeline-ui"},
    }
    again = rendered(pipelines.install, mirror=upstream, stack_release=release)
    for name in readers:
        assert (
            of_kind(objects, "Secret", name)[0]["data"] != of_kind(again, "Secret", name)[0]["data"]
        )


@pytest.mark.parametrize(("release", "ports"), [("2026.03", {3000, 8888}), ("2026.08", set())])
def test_node_ports_are_let_through_only_where_a_policy_closes_them(upstream, release, ports):
    objects = rendered(
        pipelines.install, mirror=upstream, stack_release=release, pipelines_node_ports=True
    )
    opened = set()
    for policy in of_kind(objects, "NetworkPolicy"):
        if policy["metadata"]["name"].startswith("mlrack-ml-pipeline"):
            [pods] = of_kind(
                objects, "Deployment", policy["metadata"]["name"].removeprefix("mlrack-")
            )
            selector = policy["spec"]["podSelector"]["matchLabels"]
            assert selector.items() <= pods["spec"]["template"]["metadata"]["labels"].items()
            [rule] = policy["spec"]["ingress"]
            assert "from" not in rule
            opened.add(rule["ports"][0]["port"])
    assert opened == ports


@pytest.mark.parametrize(
    ("data", "mysql"),
    [
        ({"pipelines_storage_class": "nfs-csi"}, "local-path"),
        ({"pipelines_storage_class": "block"}, "block"),
        (
            {"pipelines_storage_class": "block", "pipelines_mysql_storage_class": "nfs-csi"},
            "nfs-csi",
        ),
    ],
)
def test_mysql_stays_off_nfs_unless_it_is_put_there(upstream, data, mysql):
    objects = rendered(
        pipelines.install, mirror=upstream, shared_storage=NFS, pipelines_mysql_size="5Gi", **data
    )
    claims = {
        claim["metadata"]["name"]: (spec["storageClassName"], spec["resources"]["requests"])
        for claim in of_kind(objects, "PersistentVolumeClaim")
        for spec in [claim["spec"]]
    }
    assert claims == {
        "mysql-pv-claim": (mysql, {"storage": "5Gi"}),
        "seaweedfs-pvc": (data["pipelines_storage_class"], {"storage": "20Gi"}),
    }


def test_efs_outside_aws_is_mounted_as_plain_nfs(upstream):
    share = {"kind": "efs", "server": "192.0.2.9"}
    objects = rendered(shared_storage.install, mirror=upstream, shared_storage=share)
    assert [d["metadata"]["name"] for d in of_kind(objects, "CSIDriver")] == ["nfs.csi.k8s.io"]
    [claim] = of_kind(objects, "PersistentVolumeClaim", "efs-claim")
    assert claim["spec"]["storageClassName"] == "efs-sc"
