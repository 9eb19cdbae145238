"""The engine's plan and apply, on a real API server, with objects of the tests' own."""

import base64
import copy
import json
from concurrent.futures import wait

import pytest

from mlrack.errors import MlrackError
from mlrack.kube.apply import apply
from mlrack.kube.names import COMPONENT, CREATE_ONLY
from mlrack.kube.objects import annotations, dig, ensure_dict
from mlrack.kube.wait import Waiter
from tests.support.bench import Bench
from tests.support.clusters import eventually, mlrack_writes


@pytest.fixture
def bench(module_sandbox, tmp_path):
    return Bench(module_sandbox, tmp_path / "memo.json")


def container(live):
    return live["spec"]["template"]["spec"]["containers"][0]


def test_defaults_and_quantity_formats_are_no_difference(bench):
    app = bench.deployment(resources={"limits": {"cpu": 0.5, "memory": "1024Mi"}})
    bench.apply(app)
    before = mlrack_writes(bench.sandbox)
    bench.memo.unlink()
    bench.apply(app)
    assert mlrack_writes(bench.sandbox) == before


@pytest.mark.parametrize(
    ("command", "path", "manager"),
    [
        ("scale deploy app --replicas 0", "spec.replicas", "a scale command"),
        ("scale deploy app --replicas 2", "spec.replicas", "kubectl"),
        ("set image deploy app main=example.com/b:2", "[name=main].image", "kubectl-set"),
        ("set env deploy app EXTRA=1", "[name=main].env[name=EXTRA]", "kubectl-set"),
        ("label deploy app example.com/x=y", 'labels["example.com/x"]', "kubectl-label"),
        ('patch deploy app -p {"spec":{"paused":true}}', "spec.paused", "kubectl-patch"),
        ('patch deploy app -p {"spec":{"revisionHistoryLimit":1}}', "Limit", "kubectl-patch"),
    ],
)
def test_drift_is_shown_with_its_author_and_undone(bench, command, path, manager):
    app = bench.deployment()
    bench.apply(app)
    before = bench.live(app)
    bench.kubectl(*command.split())
    [verdict] = bench.due(app)
    [field] = verdict.fields
    assert (field.path.endswith(path), field.manager) == (True, manager), field
    bench.apply(app)
    after = bench.live(app)
    assert (after["spec"], after["metadata"]["labels"]) == (
        before["spec"],
        before["metadata"]["labels"],
    )


def test_a_hand_edit_that_excludes_our_field_is_undone(bench):
    variable = {"name": "WHERE", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}
    app = bench.deployment(env=[variable])
    bench.apply(app)
    bench.kubectl("set", "env", "deploy", "app", "WHERE=here")
    bench.apply(app)
    assert set(container(bench.live(app))["env"][0]) == {"name", "valueFrom"}


def test_rollout_restart_is_not_drift_and_survives_a_repair(bench):
    app = bench.deployment()
    bench.apply(app)
    bench.kubectl("rollout", "restart", "deploy", "app")
    assert bench.due(app) == []
    bench.kubectl("set", "env", "deploy", "app", "EXTRA=1")
    bench.apply(app)
    assert "kubectl.kubernetes.io/restartedAt" in annotations(bench.live(app)["spec"]["template"])


def test_ignored_fields_survive_the_repair_of_others(bench):
    bench.ignored = ["spec.replicas", "spec.template.spec.containers[name=main].env[name=MINE]"]
    app = bench.deployment()
    bench.apply(app)
    bench.kubectl("scale", "deploy", "app", "--replicas", "3")
    bench.kubectl("set", "env", "deploy", "app", "MINE=1")
    assert bench.due(app) == []
    bench.kubectl("set", "env", "deploy", "app", "OTHER=1")
    bench.apply(app)
    live = bench.live(app)
    assert (live["spec"]["replicas"], container(live)["env"]) == (
        3,
        [{"name": "MINE", "value": "1"}],
    )


def test_a_field_that_another_controller_holds_is_reported_and_left(bench):
    app = bench.deployment()
    bench.apply(app)
    bench.client.patch(app, {"spec": {"replicas": 4}}, manager="argocd-controller")
    [verdict] = bench.planner().plan([app])
    assert verdict.action is None
    assert "spec.replicas is held by argocd-controller" in verdict.warnings[0]


VARIABLE = {"containers": [{"name": "main", "env": [{"name": "EXTRA", "value": "hunter2"}]}]}


@pytest.mark.parametrize(
    ("manager", "patch", "path"),
    [
        ("Terraform", {"spec": {"template": {"spec": VARIABLE}}}, "env[name=EXTRA]"),
        ("our-script", {"spec": {"template": {"spec": {"hostNetwork": True}}}}, "hostNetwork"),
        ("argocd-controller", {"spec": {"paused": True}}, "spec.paused"),
        ("our-script", {"metadata": {"labels": {"a": "b"}}}, "metadata.labels.a"),
        ("pulumi-kubernetes", {"metadata": {"annotations": {"a": "b"}}}, "annotations.a"),
        ("a-controller", {"metadata": {"annotations": {"a": "b"}}}, None),
    ],
)
def test_what_another_field_manager_adds_is_named_on_every_run(bench, manager, patch, path):
    app = bench.deployment()
    bench.apply(app)
    eventually(lambda: annotations(bench.live(app)))
    bench.kubectl("patch", "deploy", "app", f"--field-manager={manager}", "-p", json.dumps(patch))
    for _ in range(2):
        [verdict] = bench.planner().plan([app])
        assert (verdict.action, len(verdict.warnings)) == (None, bool(path))
    for warning in verdict.warnings:
        assert f"{manager} has added" in warning and "hunter2" not in warning
        named = warning.partition("has added ")[2].partition(",")[0]
        assert path.startswith(named.rpartition(".")[2]) or named.endswith(path)
        bench.ignored = [named]
        assert bench.planner().plan([app])[0].warnings == ()


@pytest.mark.parametrize("kind", ["ConfigMap", "Secret"])
@pytest.mark.parametrize("more", [{}, {"data": {"a": "Yg=="}}])
def test_one_run_replaces_what_was_made_immutable_by_hand(bench, kind, more):
    config = bench.make("v1", kind, "config", data={"a": "YQ=="})
    bench.apply(config)
    bench.kubectl("patch", kind, "config", "-p", json.dumps({"immutable": True, **more}))
    [verdict] = bench.due(config)
    assert (verdict.action, verdict.fields[-1].path) == ("replace", "immutable")
    bench.apply(config)
    assert (bench.live(config).get("immutable"), bench.live(config)["data"]) == (
        None,
        config["data"],
    )


def test_an_immutable_secret_with_data_of_others_stays_and_the_rest_is_repaired(bench):
    secret = bench.make("v1", "Secret", "filled")
    bench.apply(secret)
    bench.kubectl("patch", "secret", "filled", "-p", '{"immutable": true, "data": {"a": "YQ=="}}')
    bench.kubectl("label", "secret", "filled", "stray=1")
    bench.apply(secret)
    live, [verdict] = bench.live(secret), bench.planner().plan([secret])
    assert (live["data"], "stray" in live["metadata"]["labels"]) == ({"a": "YQ=="}, False)
    assert "immutable was added by hand, and stays" in verdict.warnings[0]


def test_what_a_controller_adds_stays(bench):
    secret = bench.make("v1", "Secret", "cert", data={"tls.crt": ""})
    bench.apply(secret)
    bench.client.patch(secret, {"data": {"tls.crt": "Y2VydA=="}}, manager="cert-rotator")
    bench.kubectl("label", "secret", "cert", "stray=1")
    bench.apply(secret)
    assert bench.live(secret)["data"] == {"tls.crt": "Y2VydA=="}


def test_aggregated_rules_are_left_to_the_controller(bench):
    api, rules = (
        "rbac.authorization.k8s.io/v1",
        [{"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}],
    )
    selectors = {"clusterRoleSelectors": [{"matchLabels": {"part-of": bench.name}}]}
    whole = bench.make(api, "ClusterRole", bench.name, False, aggregationRule=selectors, rules=[])
    part = bench.make(api, "ClusterRole", f"{bench.name}-part", False, rules=rules)
    part["metadata"]["labels"]["part-of"] = bench.name
    bench.apply(whole, part)
    eventually(lambda: bench.live(whole).get("rules") == rules)
    assert bench.due(whole, part) == []


def test_a_workload_restarts_when_its_configuration_changes_and_only_then(bench):
    app = bench.deployment(envFrom=[{"configMapRef": {"name": "config"}}])
    config = bench.make("v1", "ConfigMap", "config", data={"a": "1"})
    other = bench.make("v1", "ConfigMap", "other", data={"a": "1"})

    def restarts_after(change):
        before = bench.live(app)["spec"]["template"]
        change()
        bench.apply(app, config, other)
        return bench.live(app)["spec"]["template"] != before

    bench.apply(app, config, other)
    assert not restarts_after(lambda: other["data"].update(a="2"))
    assert not restarts_after(lambda: bench.kubectl("label", "configmap", "config", "x=y"))
    assert restarts_after(lambda: config["data"].update(a="2"))
    assert restarts_after(
        lambda: bench.kubectl("patch", "cm", "config", "-p", '{"data":{"b":"1"}}')
    )


def test_a_run_cut_off_after_repairing_the_configuration_still_restarts_next_time(bench):
    app = bench.deployment(envFrom=[{"configMapRef": {"name": "config"}}])
    config = bench.make("v1", "ConfigMap", "config", data={"a": "1"})
    bench.apply(app, config)
    bench.kubectl("patch", "cm", "config", "-p", '{"data":{"a":"2"}}')
    bench.client.apply(bench.due(config, app)[0].desired)
    assert [verdict.ref.kind for verdict in bench.due(config, app)] == ["Deployment"]


def test_an_immutable_change_replaces_a_stateless_object(bench):
    bench.apply(bench.deployment())
    relabelled = bench.deployment("renamed")
    [verdict] = bench.due(relabelled)
    assert (verdict.action, verdict.note) == ("replace", "spec.selector cannot be changed in place")
    bench.apply(relabelled)
    assert bench.live(relabelled)["spec"]["selector"] == {"matchLabels": {"app": "renamed"}}


def test_nothing_is_deleted_for_a_replacement_that_is_invalid(bench):
    app = bench.deployment()
    bench.apply(app)
    uid = bench.live(app)["metadata"]["uid"]
    with pytest.raises(MlrackError, match=r"Deployment/.*/app was refused.*imagePullPolicy"):
        bench.apply(bench.deployment("renamed", imagePullPolicy="Sometimes"))
    assert bench.live(app)["metadata"]["uid"] == uid


def test_a_claim_is_never_replaced_or_shrunk(bench):
    bench.apply(bench.claim("2Gi", storageClassName="old"))
    assert bench.due(bench.claim("1Gi", storageClassName="new")) == []
    [verdict] = bench.planner().plan([bench.claim("3Gi")])
    assert "stays at 2Gi, not 3Gi" in verdict.warnings[0]


def test_a_create_only_secret_keeps_its_first_value(bench):
    def secret(value):
        obj = bench.make("v1", "Secret", "keys", stringData={"key": value})
        ensure_dict(obj, "metadata", "annotations")[CREATE_ONLY] = "true"
        return obj

    bench.apply(secret("first"))
    bench.kubectl("label", "secret", "keys", f"{COMPONENT}-")
    bench.apply(secret("second"))
    assert base64.b64decode(bench.live(secret(""))["data"]["key"]) == b"first"


def test_a_secrets_difference_shows_but_its_values_do_not(bench):
    secret = bench.make("v1", "Secret", "login", stringData={"word": "ours-1234"})
    bench.apply(secret)
    edited = (
        "{apiVersion: v1, kind: Secret, metadata: {name: login}, stringData: {word: theirs-1234}}"
    )
    bench.kubectl("apply", "-f", "-", stdin=edited)
    [field] = bench.due(secret)[0].change.fields
    assert (field.path, field.before, field.after) == ("data.word", "***", "*** (new)")


def test_a_misspelt_field_is_found_before_its_namespace_exists(bench):
    app = bench.deployment(imagePullPolcy="Never")
    app["metadata"]["namespace"] = "still-to-come"
    [verdict] = bench.due(app)
    assert verdict.is_invalid
    assert "imagePullPolcy" in verdict.note


def test_a_resource_is_planned_before_its_crd_exists(bench):
    [verdict] = bench.due(bench.make(f"{bench.name}.example.com/v1", "Thing", "one"))
    assert (verdict.action, verdict.is_invalid) == ("create", False)


def test_an_object_that_is_being_deleted_is_not_converged(bench):
    config = bench.make("v1", "ConfigMap", "held")
    bench.apply(config)
    bench.client.patch(config, {"metadata": {"finalizers": ["example.com/hold"]}}, manager="other")
    bench.client.delete(config)
    with pytest.raises(MlrackError, match=r"ConfigMap/.*/held.*held by example.com/hold"):
        apply(bench.planner(), [config], Waiter(bench.client, 0))


def test_discovery_survives_a_broken_api_group(bench):
    spec = {"group": "broken.example.com", "version": "v1", "insecureSkipTLSVerify": True}
    spec |= {"groupPriorityMinimum": 100, "versionPriority": 100}
    spec["service"] = {"name": "nothing", "namespace": bench.name}
    broken = bench.make(
        "apiregistration.k8s.io/v1", "APIService", "v1.broken.example.com", False, spec=spec
    )
    bench.apply(broken)
    try:
        eventually(lambda: dig(bench.live(broken), "status", "conditions"))
        bench.client.discovery.clear_cache()
        bench.apply(bench.deployment())
        assert bench.client.resource("broken.example.com/v1", "Anything") is None
    finally:
        bench.client.delete(broken)


def test_what_is_remembered_does_not_outlive_the_object(bench):
    config = bench.make("v1", "ConfigMap", "config", data={"a": "1"})
    bench.apply(config)
    bench.client.delete(config)
    bench.client.apply({**copy.deepcopy(config), "data": {"a": "2"}})
    assert [verdict.action for verdict in bench.due(config)] == ["change"]


def test_a_list_that_is_read_ahead_is_used_once_and_never_after_a_write(bench, module_sandbox):
    other, wanted = module_sandbox.client(), {"labels": f"test={bench.name}", "metadata_only": True}
    first, second = (bench.make("v1", "ConfigMap", name) for name in ("first", "second"))
    for config in (first, second):
        config["metadata"]["labels"] = {"test": bench.name}

    def count_after_reading_ahead(meanwhile):
        bench.client.list_ahead("v1", "ConfigMap", **wanted)
        wait(bench.client._lists_ahead.values())
        meanwhile()
        return len(bench.client.list("v1", "ConfigMap", **wanted))

    assert count_after_reading_ahead(lambda: other.apply(first)) == 0
    assert len(bench.client.list("v1", "ConfigMap", **wanted)) == 1
    assert count_after_reading_ahead(lambda: bench.client.apply(second)) == 2
