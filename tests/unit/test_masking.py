"""Secrets are hidden in whatever shape, and ordinary values are not."""

import base64
import json
import random

import pytest

from mlrack.errors import MlrackError, Problem, ProblemsError
from mlrack.kube.masking import (
    LAST_APPLIED,
    mask_message,
    mask_object,
    mask_text,
    masked_differences,
)
from mlrack.kube.paths import format_path
from mlrack.settings.loading import load_settings
from mlrack.yamlfile import read_documents
from tests.support.planting import TEXTS, Planter

DIGEST = "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08"


def test_no_text_keeps_its_secret():
    planter = Planter(random.Random(1))
    texts = [planter.text(shape) for shape in TEXTS for _ in range(25)]
    texts += [f"refused {planter.token()} twice" for _ in range(100)]
    assert len(planter.found_in("".join(texts))) == len(texts)
    for around in ("{}", "first line\n{}\nlast line"):
        masked = [mask_text(around.format(text)) for text in texts]
        assert sorted(set(planter.found_in("".join(masked)))) == []


def workload(planter):
    return {
        "kind": "ConfigMap",
        "metadata": {"annotations": planter.annotations()},
        "data": planter.files(planter.chance.sample(TEXTS, 5)),
        "spec": {"containers": [{"name": "main", **planter.container()}]},
    }


@pytest.mark.parametrize("seed", range(20))
def test_no_object_and_no_difference_keeps_a_secret(seed):
    planter = Planter(random.Random(seed))
    one, other = workload(planter), workload(planter)
    shown = [mask_object(one)]
    for before, after in ((one, other), ({"kind": "ConfigMap"}, one), (one, {"kind": "ConfigMap"})):
        found = list(masked_differences(before, after))
        assert found and all(old != new for _, old, new in found)
        shown.append(found)
    assert planter.found_in(json.dumps(shown)) == []


def changes(before, after):
    return {format_path(path): (old, new) for path, old, new in masked_differences(before, after)}


def test_a_hidden_value_is_said_to_have_changed():
    def of(token, password, port=1):
        return {"args": ["--token", token], "ini": f"port = {port}\npassword = {password}\n"}

    assert changes(of("one", "two"), of("three", "two", port=2)) == {
        "args[1]": ("***", "*** (new)"),
        "ini": ("port = 1\npassword = ***\n", "port = 2\npassword = ***\n"),
    }
    swapped = changes(of("one", "two"), of("two", "one"))
    assert swapped["ini"] == ("port = 1\npassword = ***\n", "port = 1\npassword = *** (new)\n")


def test_a_secret_stays_one_when_it_loses_its_flag():
    assert "hunter2" not in str(changes({"a": ["--token", "hunter2"]}, {"a": ["hunter2"]}))


def test_a_secret_is_hidden_whatever_it_holds():
    secret = {
        "kind": "Secret",
        "metadata": {"name": "a", "annotations": {LAST_APPLIED: "x"}},
        "data": {"name": "true"},
    }
    assert mask_object(secret) == {
        "kind": "Secret",
        "metadata": {"name": "a", "annotations": {LAST_APPLIED: "***"}},
        "data": {"name": "***"},
    }


def test_a_message_does_not_repeat_a_secret_of_its_object():
    encoded = base64.b64encode(b'a "b"\nc').decode()
    secret = {"kind": "Secret", "data": {"a": encoded}, "stringData": {"b": "abc"}}
    said = f'bad: a \\"b\\"\\nc, {encoded}, "abc"'
    assert mask_message(said, secret) == "bad: ***, ***, ***"
    variable = {"env": [{"name": "DB_PASS", "value": 123456}, {"name": "A", "value": "debug"}]}
    assert mask_message("got {123456}, debug", variable) == "got {***}, debug"


def test_an_error_is_masked_as_it_is_made():
    url = "https://me:hunter2@example.com"
    assert "hunter2" not in f"{MlrackError(url, url)} {Problem(url, url, url)}"
    with pytest.raises(ProblemsError) as raised:
        load_settings({"queue_namespace": url, "image_registry": "me:hunter2@example.com"})
    assert "https://***@example.com" in str(raised.value) and "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    "text",
    [
        f"registry.k8s.io/kueue/kueue:v0.19.2@sha256:{DIGEST}",
        f"example.com:5000/oauth-token:v1.2 example.com/a:{DIGEST[:40]} vault-token:1.2",
        f"containerd://{DIGEST}, oci://example.com/chart@sha256:{DIGEST}, commit {DIGEST[:40]}",
        "https://example.com/config/webhook/manifests.yaml?ref=v1 ssh://git@example.com/a.git",
        "Pod/kueue-system/kueue-controller-manager-5d8f7c9b6d-x2x4z",
        "Secret/volcano-system/volcano-admission-secret: It is missing.",
        "GPU-0b9a0c51-7c4e-4f0a-9d2b-3a1f5e6d7c8b NVIDIA-A100-SXM4-40GB-MIG-1g.5gb 580.105.08",
        "--feature-gates=IPv6DualStack=true,TopologyAwareScheduling=false --zap-log-level=2",
        "--secret-name=cert --token-file /a --password=$(DB_PASSWORD) --use-token --max-tokens 512",
        "--tls-private-key=/etc/tls/tls.key --authorization-mode=RBAC --token-ttl=1h",
        "secret:\n  secretName: cert\n  items:\n  - key: tls.key\n    path: a\nreplicas: 2\n",
        "tolerations:\n- key: nvidia.com/gpu\n  value: present\ntopologyKey: kubernetes.io/zone",
        'secret "registry-login" not found; failed to get token: connection refused',
        "system:serviceaccount:kubeflow:pipeline-runner, a@example.com, 2026-01-01T10:00:00Z",
        "meta-llama/Llama-3.1-8B-Instruct TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256 mkdir -p /a",
        "logins[0].password_hash: It is not a bcrypt hash.",
        "-----BEGIN CERTIFICATE-----\nMIIDdzCCAl+gAwIBAgIEAgAAuTANBg\n-----END CERTIFICATE-----",
    ],
)
def test_ordinary_text_stays(text):
    assert mask_text(text) == text


def test_ordinary_fields_stay():
    container = {
        "name": "token-refresher",
        "image": f"example.com/secret:v1@sha256:{DIGEST}",
        "args": ["--token", "--v", "2", "-p", "8080", "--secret", "volcano-admission-secret"],
        "env": [
            {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hf", "key": "TOKEN2"}}},
            {"name": "TOKENIZERS_PARALLELISM", "value": "auto"},
            {"name": "WEBHOOK_SECRET_NAME", "value": "webhook-server-cert"},
            {"name": "NCCL_SOCKET_IFNAME", "value": "ens1f0np0"},
            {"name": "MODEL", "value": "Llama-3.1-8B-Instruct"},
            {"name": "GIT_COMMIT", "value": DIGEST[:40]},
        ],
    }
    volume = {"secretName": "cert", "defaultMode": 420, "items": [{"key": "a1", "path": "b"}]}
    spec = {
        "replicas": 3,
        "automountServiceAccountToken": False,
        "imagePullSecrets": [{"name": "registry-login"}],
        "containers": [container],
        "volumes": [{"name": "cert", "secret": volume}],
        "tolerations": [{"key": "A100", "value": "present"}],
    }
    obj = {"metadata": {"annotations": {"checksum/config": DIGEST}}, "spec": spec}
    assert mask_object(obj) == obj


@pytest.mark.parametrize("name", ["gpu-operator", "kueue", "pipelines", "volcano"])
def test_upstreams_objects_stay_as_they_are_but_for_secrets(upstream, name):
    newest = max((upstream / name).glob("*.yaml"))
    objects = [obj for obj in read_documents(newest) if obj["kind"] != "Secret"]
    assert objects and list(map(mask_object, objects)) == objects
