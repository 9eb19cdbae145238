"""What members and pipelines may do, asked of the real API server. The tests share one cluster."""

import base64
import json
import re
from contextlib import contextmanager

import pytest

from mlrack.kube.api.transport import ApiError
from mlrack.kube.objects import dig, labels, name_of, namespace_of, object_stub
from mlrack.settings.core import PULL_SECRET
from tests.support import ray
from tests.support import wall_table as table
from tests.support.clusters import eventually, mlrack_writes
from tests.support.deploying import converge, deploy
from tests.support.lab import running_pod
from tests.support.network import OUTSIDE, Endpoint, Network
from tests.support.stage import owned_by
from tests.support.users import RUNNER, await_quota, can_train
from tests.support.wall_table import OTHER, RBAC, ROLES, container, job, pod

UNBOUND, BOUND, OPEN = "vision", "course", "trusted"
WALLS = ["all_gpus", "any_node", "expose", "large_pods", "other_teams", "preemption", "volumes"]
POLICIES = "admissionregistration.k8s.io/v1"
ACCOUNTS = {
    "step": RUNNER,
    "argo": "system:serviceaccount:kubeflow:argo",
    "viewer controller": "system:serviceaccount:kubeflow:ml-pipeline-viewer-crd-service-account",
}
#: Who is asked each row, by the team that is given to it.
ASKED = dict.fromkeys((UNBOUND, BOUND), ("owner", "editor", "viewer", "step"))
ASKED[None] = tuple(ACCOUNTS)
KUBERAY = "system:serviceaccount:ray-system:kuberay"
PASSWORD = "s3cr3t-Pull-t0ken"
ROWS = {
    UNBOUND: table.TEAM_ROWS + table.UNBOUND_ROWS,
    BOUND: table.TEAM_ROWS,
    None: table.STEP_ROWS,
}


def team(name, flavor="small", **terms):
    members = [f"editor@{name}.example.com", {"email": user("viewer", name), "role": "view"}]
    quota = {"gpu": {flavor: 1}}
    return {
        "name": name,
        "owner": user("owner", name),
        "contributors": members,
        "quota": quota,
        "borrow_gpus": 2,
        "shared_claim": True,
    } | terms


def user(who, team):
    of_ray = {"kuberay": KUBERAY, "autoscaler": f"system:serviceaccount:{team}:autoscaler"}
    return (ACCOUNTS | of_ray).get(who, f"{who}@{team}.example.com")


def install_ray(client):
    """Define Ray's kinds, and give its accounts their rights."""
    ray.define_kinds(client)
    rules = [{"apiGroups": [""], "resources": ["pods/resize"], "verbs": ["patch"]}]
    client.create(object_stub(RBAC, "ClusterRole", "resize") | {"rules": rules})
    for role, name in (("cluster-admin", KUBERAY), ("resize", user("autoscaler", BOUND))):
        grant = {"roleRef": {"kind": "ClusterRole", "name": role}}
        grant["subjects"] = [{"kind": "User", "name": name}]
        client.create(object_stub(RBAC, "ClusterRoleBinding", f"ray-{role}") | grant)


def save_login(file, password):
    login = {"username": "robot", "password": password}
    file.write_text(json.dumps({"auths": {"registry.example.com": login}}))


@pytest.fixture(scope="module")
def lab(clone_deployed, new_module_sandbox, upstream, tmp_path_factory):
    lab = clone_deployed(new_module_sandbox, "upstream", mirror=upstream)
    site = tmp_path_factory.mktemp("site")
    save_login(site / "login.json", PASSWORD)
    (site / "lab.yaml.j2").write_text(
        "{apiVersion: v1, kind: ConfigMap, metadata: {name: lab}, data: {team: {{ team }} }}"
    )
    install_ray(lab.client())
    second = {"kubernetes.io/hostname": "gpu-2"}
    lab.data |= {
        "teams": [
            team(UNBOUND),
            team(BOUND, max_run_time="2h"),
            team(OPEN, allow=[*WALLS, "pipelines"]),
            team(OTHER, "large"),
        ],
        "flavors": [
            {"name": "small", "group": "gpu_nodes", "node_labels": second},
            {"name": "large", "group": "gpu_nodes"},
        ],
        "shared_storage": {
            "kind": "nfs",
            "server": "nas.example.com",
            "path": "/srv/ml",
            "mount_options": ["port=20490"],
        },
        "pipelines_accounts": ["mysql"],
        "team_kinds": ["rayjobs.ray.io", "rayclusters.ray.io", "rayservices.ray.io"],
        "team_objects": [site / "lab.yaml.j2"],
        "image_pull_secret_file": site / "login.json",
    }
    converge(lab)
    client = lab.client()
    client.discovery.clear_cache()
    for name in (UNBOUND, BOUND, OPEN, OTHER):
        await_quota(client, name)
        client.create(object_stub("v1", "Secret", "token", name))
        client.create(pod(name, container(1), "gated"))
        running_pod(client, "running", name)
        client.create(job(name, "queued"))
        owner = table.pytorchjob(name)
        owner["metadata"]["name"] = "whole"
        owned = {"ownerReferences": owned_by(client.create(owner)), "labels": {"mark": "whole"}}
        client.create(pod(name, container(1), "part", owned))
        cluster = object_stub(table.RAY, "RayCluster", "queued", name) | {
            "spec": table.ray_cluster()
        }
        owner = client.create(table.rayjob(name, name="queued"))
        cluster["metadata"]["ownerReferences"] = owned_by(owner)
        client.create(cluster)
    return lab


def refuser(client, who, team, row):
    """The guard that refuses the row's request; None where it is accepted."""
    request = row.request(team)
    obj, body = request.obj, request.body
    path = client.resource(obj["apiVersion"], obj["kind"]).path(namespace_of(obj))
    if request.method != "POST" or request.subresource:
        path += f"/{name_of(obj)}/{request.subresource}".rstrip("/")
    headers = {"Impersonate-User": user(who, team)}
    if request.method == "PATCH":
        form = "json-patch" if isinstance(body, list) else "merge-patch"
        headers["Content-Type"] = f"application/{form}+json"
    if request.method == "DELETE":  # Its options are read from the body alone.
        body = {**body, "dryRun": ["All"]}
    try:
        query = {} if request.method == "GET" else {"dryRun": "All"}
        client.transport.request(request.method, path, body, query=query, headers=headers)
    except ApiError as error:
        if "resulted in error" in error.message:
            return error.message[-200:]
        if policy := re.search(r"ValidatingAdmissionPolicy '([\w-]+)'", error.message):
            return policy[1]
        words = {
            " cannot ": ROLES,
            "PodSecurity": table.POD_SECURITY,
            "exceeded quota": table.QUOTA,
        }
        return next((words[each] for each in words if each in error.message), error.message)
    return None


@contextmanager
def spent_share(client, row, team):
    """For the quota's row, fills the team's 25 CPUs with pods that the other guards accept."""
    count = 3 if row.guard == table.QUOTA else 0
    made = [client.create(pod(team, container(cpu="8"), f"filler-{n}")) for n in range(count)]
    yield
    for each in made:
        client.delete(each, gracePeriodSeconds=0)
    if made:
        eventually(lambda: refuser(client, "owner", team, row) is None)


def differences(client, team, rows, expected):
    """`expected` has a guard or None for a row's name and a user. Gives what came out otherwise."""
    found = {}
    for row in rows:
        with spent_share(client, row, team):
            asked = (key for key in expected if key[0] == row.what)
            found |= {key: refuser(client, key[1], team, row) for key in asked}
    return {key: found[key] for key in expected if found[key] != expected[key]}


def await_outcomes(*arguments):
    """The API server takes a moment to notice a change to a guard."""

    def check():
        assert differences(*arguments) == {}
        return True

    eventually(check, 30)


@pytest.mark.parametrize("team", ROWS, ids=["unbound", "bound", "pipelines"])
def test_the_table(lab, team):
    expected = {
        (row.what, who): row.guard if who in row.askers else ROLES
        for row in ROWS[team]
        for who in ASKED[team]
    }
    assert differences(lab.client(), team, ROWS[team], expected) == {}


def operator_outcomes(rows):
    return {(row.what, who): row.guard for row in rows for who in row.askers}


def test_an_operator_is_no_way_round_a_wall(lab):
    rows = table.OPERATOR_ROWS
    assert differences(lab.client(), BOUND, rows, operator_outcomes(rows)) == {}


def test_a_site_opens_each_wall_by_its_word_and_no_other(lab):
    client = lab.client()
    rows = [row for row in table.TEAM_ROWS if row.guard and row.guard != table.QUOTA]
    expected = {(row.what, "owner"): None if row.opened_by else row.guard for row in rows}
    assert differences(client, OPEN, rows, expected) == {}
    assert client.get("v1", "ResourceQuota", "team-share", OPEN) is None
    assert can_train(client, RUNNER, OPEN)

    namespace = client.get("v1", "Namespace", OPEN)
    for word in WALLS:
        client.patch(namespace, {"metadata": {"annotations": {"mlrack/allow": word}}})
        wanted = {(r.what, "owner"): None if r.opened_by == word else r.guard for r in rows}
        await_outcomes(client, OPEN, rows, wanted)


def connections():
    """Each is a source, a target, a port, and the policy that forbids it, if any does."""
    ours, theirs, trusted = Endpoint(UNBOUND), Endpoint(BOUND), Endpoint(OPEN)
    step = Endpoint("kubeflow", {"workflows.argoproj.io/workflow": "run"})
    api, ui, mysql, store, cache = (
        Endpoint("kubeflow", {"app": name})
        for name in ("ml-pipeline", "ml-pipeline-ui", "mysql", "seaweedfs", "cache-server")
    )
    metadata = Endpoint("kubeflow", {"component": "metadata-grpc-server"})
    trainer = Endpoint("kubeflow", {"control-plane": "kubeflow-training-operator"})
    teams, pipelines = "mlrack-team", "mlrack-no-teams"
    return [
        (ours, ours, 29500, None),
        (ours, ours, 2049, None),
        (ours, Endpoint("kube-system"), 53, None),
        (ours, OUTSIDE, 443, None),
        (Endpoint("kube-system"), ours, 8080, None),
        (ours, theirs, 8888, teams),
        (theirs, ours, 8888, teams),
        (trusted, ours, 8888, teams),
        (ours, trusted, 8888, None),
        (step, ours, 8888, teams),
        (Endpoint("ml-jobs"), theirs, 8888, teams),
        (ours, OUTSIDE, 2049, teams),
        (ours, OUTSIDE, 20490, teams),
        (trusted, OUTSIDE, 2049, None),
        *((each, api, 8888, pipelines) for each in (ours, theirs)),
        (ours, ui, 3000, pipelines),
        (ours, mysql, 3306, pipelines),
        (ours, metadata, 8080, pipelines),
        (ours, step, 8080, pipelines),
        (ours, store, 8333, "seaweedfs"),
        (Endpoint("ml-jobs"), store, 8888, "seaweedfs"),
        (trusted, api, 8888, None),
        (trusted, ui, 3000, None),
        (trusted, mysql, 3306, pipelines),
        (Endpoint("ml-jobs"), api, 8888, None),
        (step, api, 8887, None),
        (step, metadata, 8080, None),
        (step, store, 8333, None),
        (api, mysql, 3306, None),
        (OUTSIDE, trainer, 9443, None),
        (OUTSIDE, cache, 8443, None),
    ]


def test_the_network_policies(lab):
    client = lab.client()
    objects = client.list("v1", "Namespace") + client.list(table.NETWORKING, "NetworkPolicy")
    network = Network(objects)
    for *connection, policy in connections():
        assert network.connects(*connection) == (policy is None), connection
        if policy:
            unguarded = Network(objects, without=[policy, "mlrack-allowed-teams"])
            assert unguarded.connects(*connection), connection


def test_the_labels_that_the_network_policies_name_are_those_of_the_real_pods(lab):
    pods = [labels(each) for each in lab.client().list("v1", "Pod", "kubeflow")]
    for _, target, *_ in connections():
        if target.namespace == "kubeflow" and "workflows.argoproj.io/workflow" not in target.labels:
            assert any(target.labels.items() <= each.items() for each in pods), target


def pull_secrets(client):
    """Return the user and password in each namespace's copy of the pull secret."""
    found = {}
    for secret in client.list("v1", "Secret", fields=f"metadata.name={PULL_SECRET}"):
        [login] = json.loads(base64.b64decode(secret["data"][".dockerconfigjson"]))[
            "auths"
        ].values()
        found[namespace_of(secret)] = base64.b64decode(login["auth"]).decode()
    return found


def test_what_the_site_says_once_is_wherever_it_is_needed(lab):
    client, teams = lab.client(), (UNBOUND, BOUND, OPEN, OTHER)
    homes = set(map(namespace_of, client.list("v1", "Pod"))) - {"kube-system"}
    assert homes > {*teams, "gpu-operator", "kubeflow", "kueue-system"}
    copies = pull_secrets(client)
    assert copies.keys() >= {*homes, "ml-jobs", "kube-system"}
    assert set(copies.values()) == {f"robot:{PASSWORD}"}
    for name in (*teams, "ml-jobs"):
        started = client.create(pod(name), dry_run=True)
        assert started["spec"]["imagePullSecrets"] == [{"name": PULL_SECRET}]
    for name in teams:
        assert client.get("v1", "ConfigMap", "lab", name)["data"] == {"team": name}


def take_away(client, guard):
    if guard == ROLES:
        rules = [{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}]
        client.create(object_stub(RBAC, "ClusterRole", "everything") | {"rules": rules})
        people = [user(who, team) for team in ASKED for who in ASKED[team]]
        subjects = [{"kind": "User", "name": name} for name in people]
        grant = {"roleRef": {"kind": "ClusterRole", "name": "everything"}, "subjects": subjects}
        client.create(object_stub(RBAC, "ClusterRoleBinding", "everything") | grant)
    for team in (UNBOUND, BOUND):
        if guard == table.POD_SECURITY:
            lifted = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": None}}}
            client.patch(object_stub("v1", "Namespace", team), lifted)
        if guard == table.QUOTA:
            client.delete(object_stub("v1", "ResourceQuota", "team-share", team))
    if guard.startswith("mlrack-"):
        client.delete(client.get(POLICIES, "ValidatingAdmissionPolicyBinding", guard))


def test_each_row_passes_once_its_guard_is_gone_and_a_deploy_brings_the_guards_back(lab):
    client = lab.client()
    guards = [table.QUOTA, table.POD_SECURITY, table.PODS, table.OBJECTS, table.KUEUE]
    guards += [table.DELETION, table.KINDS, table.STEPS, table.TRAINJOB_FIELDS]
    assert {row.guard for rows in ROWS.values() for row in rows} == {None, *guards}
    for guard in [*guards, ROLES]:
        take_away(client, guard)
        for row in (row for row in table.OPERATOR_ROWS if row.guard == guard):
            await_outcomes(client, BOUND, [row], dict.fromkeys(operator_outcomes([row])))
        for team, rows in ROWS.items():
            for row in (row for row in rows if guard in (row.guard, ROLES)):
                people = set(ASKED[team]) - row.askers if guard == ROLES else row.askers
                await_outcomes(client, team, [row], {(row.what, who): None for who in people})

    client.delete(client.get(RBAC, "ClusterRoleBinding", "everything"))
    save_login(lab.data["image_pull_secret_file"], renewed := f"{PASSWORD}-2")
    output = converge(lab, "--diff").output
    assert set(pull_secrets(client).values()) == {f"robot:{renewed}"}
    assert PASSWORD not in output and base64.b64encode(b"robot:s3cr3t").decode() not in output
    [row] = [row for row in table.TEAM_ROWS if row.what == "open a NodePort"]
    eventually(lambda: refuser(client, "owner", BOUND, row) == table.OBJECTS)
    test_the_table(lab, BOUND)
    writes = mlrack_writes(lab)
    assert converge(lab).changed == [] and mlrack_writes(lab) == writes


def test_mig_devices_count_for_a_team(lab):
    client, device = lab.client(), "nvidia.com/mig-3g.40gb"
    lab.data["gpu_sharing"] = [{"nodes": ["gpu-2"], "mig": "all-balanced"}]
    lab.data["teams"] = [each | {"quota": {"gpu": {"large": 1}}} for each in lab.data["teams"]]
    lab.data["flavors"] = [{"name": "large", "group": "gpu_nodes"}]
    for each in client.list("v1", "Pod", fields="metadata.name=part"):
        client.delete(each, gracePeriodSeconds=0)

    converge(lab)

    def start(number):
        main = container(resources={"limits": {device: 1}})
        return client.create(pod(UNBOUND, main, f"slice-{number}"))

    await_quota(client, UNBOUND)
    for number in range(3):
        start(number)
    with pytest.raises(ApiError, match="exceeded quota"):
        start(3)
    config = client.get("v1", "ConfigMap", "kueue-manager-config", "kueue-system")["data"]
    assert device in str(config)
    for name, limit in ((f"team-{BOUND}", "3"), ("gpu-clusterqueue", "20")):
        queue = client.get("kueue.x-k8s.io/v1beta2", "ClusterQueue", name)
        [flavor] = dig(queue, "spec", "resourceGroups")[0]["flavors"]
        amounts = {each["name"]: each["nominalQuota"] for each in flavor["resources"]}
        assert amounts["mlrack/any-gpu"] == limit and device in amounts
    writes = mlrack_writes(lab)
    assert converge(lab).changed == [] and mlrack_writes(lab) == writes


def test_what_every_team_gets_goes_only_when_the_site_says_so(lab):
    client, settings = lab.client(), ("image_pull_secret_file", "team_objects")
    lab.data = {key: value for key, value in lab.data.items() if key not in settings}
    lab.data |= {"only": "teams", "team_kinds": ["rayjob.ray.io"]}
    writes = mlrack_writes(lab)

    refused = " ".join(deploy(lab).output.split())
    assert "`image_pull_secret_file = None`" in refused and "`team_objects = []`" in refused
    assert mlrack_writes(lab) == writes

    done = converge(lab, image_pull_secret_file=None, team_objects=[], image_pull_secrets="regcred")
    said = " ".join(done.output.split())
    assert "There is no Secret regcred in" in said and "Did you mean 'rayjobs.ray.io'" in said
    assert UNBOUND not in pull_secrets(client) and not client.get("v1", "ConfigMap", "lab", UNBOUND)
    assert not client.get("v1", "ServiceAccount", "default", UNBOUND).get("imagePullSecrets")
