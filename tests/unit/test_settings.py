import pytest

from mlrack.errors import ProblemsError
from mlrack.settings import load_settings, load_site_settings


def problems(**data):
    with pytest.raises(ProblemsError) as raised:
        load_settings(data)
    return {
        problem.subject: f"{problem.cause} {problem.remedy}" for problem in raised.value.problems
    }


@pytest.mark.parametrize(
    ("data", "subject", "text"),
    [
        ({"kueue_enabld": False}, "kueue_enabld", "Did you mean `kueue_enabled`?"),
        ({"wait_timeout": "soon"}, "wait_timeout", "valid integer"),
        ({"wait_timeout": True}, "wait_timeout", "not a number"),
        ({"kueue_enabled": "maybe"}, "kueue_enabled", "valid boolean"),
        ({"stack_release": "2026.09"}, "stack_release", "Did you mean '2026.08'?"),
        ({"queue_namespace": "ML Jobs"}, "queue_namespace", "lower-case"),
        ({"image_registry": "https://r.example.com"}, "image_registry", "registry.example.com"),
        ({"cluster_queues": [{"name": "a", "cohrt": "b"}]}, "cluster_queues[0]", "mean 'cohort'?"),
        (
            {"cluster_queues": [{"name": "a", "quota": {"gpu": {"memory": "10GB"}}}]},
            "cluster_queues[0].quota.gpu.memory",
            "'10GB' is not a quantity",
        ),
        (
            {"cluster_queues": [{"name": "a", "quota": {"gpus": {"cpu": 1}}}]},
            "cluster_queues[0].quota",
            "Did you mean 'gpu'?",
        ),
        ({"volcano_queues": [{"name": "a"}, {"name": "a"}]}, "volcano_queues", "listed twice"),
        ({"local_queues": [{"name": "a", "cluster_queue": "b"}]}, "local_queues[0]", "not in"),
        (
            {"ignore_fields": [{"kind": "Service", "fields": "spec..type"}]},
            "ignore_fields[0].fields[0]",
            "not a field path",
        ),
    ],
)
def test_a_wrong_setting_is_named_with_its_remedy(data, subject, text):
    assert text in problems(**data)[subject]


def test_all_problems_are_listed_at_once():
    assert set(problems(nonsense=1, wait_timeout=0, kueue_enabled=7)) == {
        "nonsense",
        "wait_timeout",
        "kueue_enabled",
    }


@pytest.mark.parametrize(
    "data",
    [
        {"stack_release": "2026.03", "kueue_version": "v0.17.0"},
        {"trainer_v2_version": "2.1.0"},
        {"kueue_version": "v0.16.9"},
    ],
)
def test_a_version_pair_that_does_not_work_is_refused(data):
    assert "does not work with Kueue" in problems(**data)["trainer_v2_version and kueue_version"]
    assert not load_settings({**data, "trainer_v2_enabled": False}).trainer_v2_enabled


@pytest.mark.parametrize("word", [False, "false", "False", "no", "off", 0])
def test_the_ways_to_say_no_agree(word):
    assert load_settings({"kueue_enabled": word}).kueue_enabled is False


def test_values_are_read_as_the_command_line_gives_them():
    settings = load_settings(
        {"stack_release": 2026.03, "only": "kueue, volcano", "volcano_version": "1.15.1"}
    )
    assert settings.only == ["kueue", "volcano"]
    assert [settings.version_of(name) for name in ("kueue", "volcano")] == ["v0.16.9", "v1.15.1"]


def test_pyinfras_and_the_sites_own_keys_are_no_settings():
    assert load_settings({"ssh_user": "a", "_sudo": True, "site_rack": 3}) == load_settings({})


GROUPS = {"cp": ["control_plane"], "old": ["gpu_nodes"], "new": ["gpu_nodes"], "nas": ["files"]}


def site_settings(shared=None, **own):
    """As pyinfra merges them."""
    hosts = {name: {**(shared or {}), **own.get(name, {})} for name in GROUPS}
    return load_site_settings(hosts, shared or {}, groups=GROUPS)


@pytest.mark.parametrize(
    ("key", "usual", "own"),
    [
        ("allow_reboot", False, True),
        ("gpu_driver", "operator", "host"),
        ("gpu_driver_version", "595.91.07", "580.173.02"),
        ("gpu_sharing", [], [{"time_slicing": 2}]),
        ("node_labels", {"room": "a"}, {"room": "b"}),
        ("node_taints", [], ["old=yes:NoSchedule"]),
    ],
)
@pytest.mark.parametrize("in_all_py", [True, False])
def test_a_nodes_setting_reaches_its_hosts_only(key, usual, own, in_all_py):
    shared = {key: usual} if in_all_py else {}

    cluster, hosts = site_settings(shared, old={key: own})

    assert getattr(hosts["old"], key) == getattr(load_settings({key: own}), key)
    for settings in (cluster, hosts["new"]):
        assert getattr(settings, key) == getattr(load_settings(shared), key)
        assert (key in settings.model_fields_set) == in_all_py


@pytest.mark.parametrize(
    ("shared", "own", "words"),
    [
        ({}, {"old": {"gpu_mode": "hook"}}, "gpu_mode: .* set for old and not for new"),
        ({}, {"cp": {"gpu_mode": "hook"}}, "gpu_mode: .* set for cp and not for old, new"),
        ({"gpu_mode": "cdi"}, {"old": {"gpu_mode": "hook"}}, "gpu_mode: .* cp and old have diff"),
        ({}, {"old": {"teams": []}, "new": {"teams": []}}, "teams: .* not for cp"),
        (
            {},
            {"cp": {"wait_timeout": 5}, "nas": {"wait_timeout": 9}},
            "wait_timeout: .* cp and nas",
        ),
        ({}, {"old": {"gpu_driver_version": "new"}}, "gpu_driver_version of old: 'new' is not"),
        ({}, {"old": {"node_taint": []}}, "Did you mean `node_taints`"),
    ],
)
def test_any_other_difference_is_refused_by_name(shared, own, words):
    with pytest.raises(ProblemsError, match=words):
        site_settings(shared, **own)


def test_the_control_plane_speaks_for_the_cluster_and_the_gpu_nodes_for_its_gpus():
    hook = {"gpu_mode": "hook", "gpu_driver_version": "580.173.02"}
    cluster, _ = site_settings(cp={"wait_timeout": 5}, old=hook, new=hook)
    assert (cluster.wait_timeout, cluster.gpu_mode) == (5, "hook")
    assert cluster.gpu_driver_version == "580.173.02"


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ({"node_taints": ["gpu=yes"]}, "is not a taint such as"),
        ({"node_taints": ["gpu=yes:noschedule"]}, "is not a taint such as"),
        ({"node_taints": ["gpu=yes:NoExecute"]}, "would end running pods"),
        ({"node_taints": "a=1:NoSchedule, a=2:NoSchedule"}, "a:NoSchedule is listed twice"),
        ({"node_taints": ["node.kubernetes.io/unschedulable:NoSchedule"]}, "Kubernetes' own"),
        ({"node_labels": {"my room": "a"}}, "is not a label's key"),
        ({"node_labels": {"room": "first floor"}}, "is not a label's value"),
        ({"node_labels": {"mlrack/flavor": "h100"}}, "is set by mlrack"),
        ({"node_labels": {"nvidia.com/mig.config": "all-1g.10gb"}}, "is set by `gpu_sharing`"),
        ({"flavors_by_model": True, "flavors": [{"name": "all"}]}, "all takes every node"),
    ],
)
def test_a_wrong_label_taint_or_flavor_is_named(data, words):
    [(subject, cause)] = problems(**data).items()
    assert subject.startswith(tuple(data)) and words in cause


def test_a_labels_value_may_be_typed_as_a_number_or_a_truth():
    given = {"rack": 3, "cooled": True, "spare": ""}
    assert load_settings({"node_labels": given}).node_labels == {
        "rack": "3",
        "cooled": "true",
        "spare": "",
    }
