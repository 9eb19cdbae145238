"""Taking over what helm and kubectl installed, and the upgrade that follows."""

import base64
import json
import re

import pytest

from mlrack.kube.names import COMPONENT
from mlrack.kube.objects import Ref, annotations, labels, of_kind
from mlrack.pins import RELEASES
from mlrack.stack.programs import main_image_name_and_tag
from mlrack.yamlfile import read_documents
from tests.support import by_hand
from tests.support.by_hand import GPU_RELEASE, apply, deployment, helm, helm_install, renamed
from tests.support.clusters import eventually
from tests.support.deploying import DEPLOY, STANDINS, converge, deploy, kubectl, mlrack, plan
from tests.support.sampling import sampled
from tests.support.states import (
    assert_same_state,
    claims,
    kill_after,
    state,
    work,
    wreckage,
)

CRD = ("apiextensions.k8s.io/v1", "CustomResourceDefinition")
# The sandbox runs no MySQL, so it can make no backup before the migration of Pipelines.
ADOPTION = {**STANDINS, "adopt": True, "backup_folder": None}


def words(text):
    return " ".join(text.split())


def standin(name):
    return list(read_documents(STANDINS[f"{name}_source"]))


def identities(sandbox):
    client = sandbox.client()
    lasting = [*client.list(*CRD, metadata_only=True), *client.list("nvidia.com/", "ClusterPolicy")]
    return {Ref.of(obj): obj["metadata"]["uid"] for obj in lasting}


def releases(sandbox):
    listed = json.loads(helm(sandbox, "list", "-A", "-o", "json"))
    return sorted(release["name"] for release in listed)


def position(writes, pattern):
    return next(index for index, write in enumerate(writes) if re.search(pattern, write))


@pytest.fixture(scope="module")
def recipe(upstream_by_hand, new_module_sandbox, upstream):
    """Upstream's manifests by hand, refused, adopted, and upgraded. It notes what it sees."""
    sandbox = seen = new_module_sandbox(snapshot=upstream_by_hand)
    sandbox.data = {"mirror": upstream, "stack_release": "2026.03", "backup_folder": None}
    seen.claims, seen.identities = claims(sandbox), identities(sandbox)
    seen.refusal, seen.refusal_writes = deploy(sandbox), work(sandbox)
    seen.plan = json.loads(mlrack(sandbox, "plan", "inventory", "--json", adopt=True).stdout)
    seen.adoption = converge(sandbox, adopt=True)
    seen.writes, seen.adopted = work(sandbox), state(sandbox)
    seen.after = {"identities": identities(sandbox), "plan": plan(sandbox)}
    sandbox.data["stack_release"] = "2026.08"
    seen.upgrade = converge(sandbox)
    yield seen
    sandbox.down()


def test_without_adopt_it_stops_and_lists_what_it_found(recipe):
    said = words(recipe.refusal.output)
    assert recipe.refusal.returncode == 1
    assert recipe.refusal_writes == []
    for found in (
        f"Helm release gpu-operator/{GPU_RELEASE}",
        "Helm release volcano-system/volcano",
        "Deployment/kubeflow-trainer/kubeflow-trainer-controller-manager",
        "Deployment/kueue-system/kueue-controller-manager",
        "Deployment/kubeflow/proxy-agent",
        'driver.version="580.105.08"',
        'driver.licensingConfig.token="***"',
        "adopt = True",
    ):
        assert found in said
    assert "hunter2" not in said


def test_the_plan_shows_all_that_adoption_deletes(recipe):
    planned = {
        change["subject"].rpartition("/")[2]
        for change in recipe.plan["changes"]
        if change["action"] in ("delete", "replace")
    }
    deleted = {write.rpartition("/")[2] for write in recipe.writes if write.startswith("delete")}
    assert {"proxy-agent", "runner-is-admin", "sh.helm.release.v1.volcano.v1"} <= planned
    restarted = {c["subject"] for c in recipe.plan["changes"] if c["action"] == "restart"}
    deleted -= {subject.rpartition("/")[2] for subject in restarted}
    assert "the GPU Operator's pods on gpu-1" in restarted
    deleted = {name for name in deleted if not name.startswith(("nvidia-", "cuda-vectoradd"))}
    assert planned == deleted - {"pods"}
    assert by_hand.PASSWORD not in json.dumps(recipe.plan) + recipe.adoption.output


def test_each_controller_runs_once_and_no_release_is_left(recipe):
    deployments = [obj for name, obj in recipe.adopted.items() if name.startswith("Deployment/")]
    assert len(deployments) > 20
    assert [Ref.of(obj) for obj in deployments if COMPONENT not in labels(obj)] == []
    assert [name for name in recipe.adopted if GPU_RELEASE in name] == []
    assert ":master" not in json.dumps(deployments)
    assert "meta.helm.sh" not in json.dumps(recipe.adopted)
    assert releases(recipe) == []
    assert recipe.after["plan"] == []


def test_old_controllers_and_helms_records_go_before_anything_is_applied(recipe):
    # Only what keeps the GPU nodes' pods and jobs safe comes earlier.
    first = position(recipe.writes, r"^patch (?!.*(mlrack-record|clusterpolicies|/nodes/))")
    assert position(recipe.writes, "delete .*kubeflow-trainer/deployments/jobset") < first
    assert position(recipe.writes, f"delete .*sh.helm.release.v1.{GPU_RELEASE}") < first


def test_claims_credentials_crds_and_the_policy_survive(recipe):
    assert claims(recipe) == recipe.claims
    assert len(recipe.claims) == 2
    assert recipe.identities.items() <= recipe.after["identities"].items()
    secret = recipe.client().get("v1", "Secret", "mlpipeline-minio-artifact", "kubeflow")
    assert base64.b64decode(secret["data"]["secretkey"]).decode() == by_hand.PASSWORD
    assert "ownerReferences" not in secret["metadata"]
    assert recipe.client().get("v1", "Secret", "mysql-secret", "kubeflow")["data"]["password"]


def test_leftovers_are_named(recipe):
    assert "leaves these as they are: Namespace/kubeflow-trainer" in words(recipe.adoption.output)


def test_the_upgrade_passes_the_gpu_operator_through_the_line_between(recipe):
    client = recipe.client()
    sets = client.list("apps/v1", "ReplicaSet", "gpu-operator", labels="app=gpu-operator")
    sets.sort(key=lambda each: int(annotations(each)["deployment.kubernetes.io/revision"]))
    versions = list(dict.fromkeys(main_image_name_and_tag(each)[1] for each in sets))
    assert versions == ["v25.10.1", "v26.3.3", "v26.7.0"]
    assert "580.105.08 to 595.91.07" in recipe.upgrade.output
    assert "gpu-1 takes driver 595.91.07" in recipe.upgrade.output


def test_the_upgrade_prunes_what_upstream_dropped_and_converges(recipe):
    dropped = {
        "CustomResourceDefinition/mxjobs.kubeflow.org",
        "NetworkPolicy/kubeflow/default-allow-same-namespace",
    }
    assert dropped <= recipe.adopted.keys()
    assert not dropped & state(recipe).keys()
    assert plan(recipe) == []
    assert wreckage(recipe) == []


def test_the_way_back_is_named_a_downgrade(recipe):
    back = {"stack_release": "2026.03", "pipelines_enabled": False}
    done = mlrack(recipe, "plan", "inventory", "--json", **back)
    named = re.findall(r"(\w+): This is a downgrade from (\S+) to (\S+)\. ", done.stdout)
    new, old = RELEASES["2026.08"], RELEASES["2026.03"]
    assert sorted(named) == [(c, new[c], old[c]) for c in sorted(new) if c != "pipelines"]
    assert "downgrade" not in recipe.upgrade.output


def test_the_runner_leaves_an_admin_binding_that_names_others_too(sandbox):
    apply(sandbox, standin("pipelines")[:3])
    subjects = ("--serviceaccount=kubeflow:pipeline-runner", "--user=admin@example.com")
    kubectl(
        sandbox, "create", "clusterrolebinding", "ops", "--clusterrole=cluster-admin", *subjects
    )

    converge(sandbox, **ADOPTION, only="local_path,pipelines")

    binding = sandbox.client().get("rbac.authorization.k8s.io/v1", "ClusterRoleBinding", "ops")
    assert [subject["name"] for subject in binding["subjects"]] == ["admin@example.com"]


def test_what_others_manage_is_never_taken(sandbox):
    [kueue] = [obj for obj in standin("kueue") if obj["kind"] == "Deployment"]
    kueue["metadata"]["annotations"] = {"argocd.argoproj.io/tracking-id": "kueue:apps/Deployment"}
    flux = {"kustomize.toolkit.fluxcd.io/name": "storage"}
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "kueue-system"}}
    provisioner = deployment("paths", "default", "local-path-provisioner:v1", labels=flux)
    [profiles] = renamed(standin("pipelines")[1:2])
    profiles["metadata"]["name"] = "profiles.kubeflow.org"
    profiles["spec"] |= {
        "group": "kubeflow.org",
        "names": {"kind": "Profile", "plural": "profiles"},
    }
    profiles["spec"]["versions"][0]["name"] = "v1"
    apply(sandbox, [namespace, kueue, provisioner, profiles, *standin("trainer_v1")])
    owner = sandbox.client().get("v1", "Namespace", "default")
    reference = {"apiVersion": "v1", "kind": "Namespace", "name": "default", "controller": True}
    owners = [{**reference, "uid": owner["metadata"]["uid"]}]
    apply(sandbox, [deployment("vc", "default", "volcano-scheduler:v1", ownerReferences=owners)])
    other = [of_kind(standin("volcano"), CRD[1])[0], deployment("batch", "batch", "batch:v1")]
    other[0]["metadata"]["annotations"] = {"helm.sh/resource-policy": "keep"}
    helm_install(sandbox, "batch", "batch", other, crds_in_templates=True)

    done = deploy(sandbox, adopt=True, **STANDINS)

    assert done.returncode == 1
    for manager in (
        "Argo CD: Deployment/kueue-system/kueue-controller-manager",
        "Flux: Deployment/default/paths",
        "a full Kubeflow: Deployment/kubeflow/training-operator",
        "the controller of Namespace/default: Deployment/default/vc",
        "Helm release batch/batch, which installs other software",
    ):
        assert f"managed by {manager}" in words(done.output)
    assert work(sandbox) == []


def test_adoption_spares_what_is_not_the_components(sandbox):
    """Kueue from an umbrella chart elsewhere, a JobSet of its own, and a second provisioner."""
    kueue = renamed(standin("kueue"), ("kueue-system", "platform"))
    dashboard = deployment("dashboard", "platform", "dashboard:v1")
    config = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "dashboard"}}
    fast = deployment("fast", "default", "local-path-provisioner:v1")
    fast["spec"]["template"]["spec"]["containers"][0]["args"] = ["--provisioner-name=example.com/x"]
    jobset = [obj for obj in standin("trainer_v2") if obj["metadata"]["name"].startswith("jobset")]
    apply(sandbox, [fast])
    helm_install(sandbox, "jobset", "jobs", renamed(jobset, ("kubeflow-system", "jobs")))
    helm_install(sandbox, "platform", "platform", [*kueue, dashboard, config])
    sandbox.data = {**STANDINS, "only": "kueue,trainer_v2,local_path", "volcano_enabled": False}

    kill_after(sandbox, DEPLOY, "platform/deployments/kueue", adopt=True)
    done = converge(sandbox)  # What has been agreed to and begun needs no second consent.

    names = kubectl(sandbox, "get", "deploy", "-A", "--no-headers").splitlines()
    assert sorted("/".join(line.split()[:2]) for line in names) == [
        "default/fast",
        "jobs/jobset-controller-manager",
        "kubeflow-system/kubeflow-trainer-controller-manager",
        "kueue-system/kueue-controller-manager",
        "local-path-storage/local-path-provisioner",
        "platform/dashboard",
    ]
    assert sandbox.client().get("v1", "ConfigMap", "dashboard", "platform")
    assert releases(sandbox) == ["jobset"]
    assert "adoption: " in done.stderr
    eventually(lambda: wreckage(sandbox) == [])


def test_the_recipe_is_adopted_and_upgraded_in_one_run(upstream_by_hand, new_sandbox, upstream):
    sandbox = new_sandbox(snapshot=upstream_by_hand)
    before = claims(sandbox)
    done = converge(sandbox, adopt=True, mirror=upstream, backup_folder=None)
    assert "v26.3.3: GPU Operator: operator" in done.output
    assert "CustomResourceDefinition/mxjobs.kubeflow.org" in done.output
    assert "NetworkPolicy/kubeflow/default-allow-same-namespace" not in state(sandbox)
    assert claims(sandbox) == before
    assert plan(sandbox, mirror=upstream) == []


@pytest.fixture(scope="module")
def standins_by_hand(snapshot, new_module_sandbox):
    copy = snapshot("by-hand", lambda sandbox: by_hand.follow_the_recipe(sandbox, standin))
    sandbox = new_module_sandbox(snapshot=copy)
    converge(sandbox, **ADOPTION)
    eventually(lambda: wreckage(sandbox) == [])
    undisturbed = len(work(sandbox)), state(sandbox)
    sandbox.down()
    return copy, *undisturbed


@pytest.mark.parametrize("share", sampled(range(1, 11), in_ci=[2, 4]))
def test_an_adoption_that_was_killed_ends_the_same(standins_by_hand, new_sandbox, share):
    copy, writes, expected = standins_by_hand
    sandbox = new_sandbox(snapshot=copy)
    # Most of the points lie early, where the old installation is taken apart.
    kill_after(sandbox, DEPLOY, max(1, writes * share**2 // 121), **ADOPTION)
    converge(sandbox, **ADOPTION)
    assert_same_state(sandbox, expected)
