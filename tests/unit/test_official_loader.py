"""The official client is imported without its unused parts, which a site's task can still use."""

import json
import subprocess
import sys

PROGRAM = """
import json, sys
import mlrack.kube.api.kubeconfig
early = {"requests", "websocket", "oauthlib.oauth2", "kubernetes.dynamic"} & sys.modules.keys()

import kubernetes
from kubernetes import watch
from kubernetes.config import kube_config
from kubernetes.stream import stream

used = [
    watch.Watch,
    stream.func,
    kubernetes.dynamic.DynamicClient,
    type(kube_config.OAuth2Session(client_id="made-up")),
    kube_config.oauthlib.oauth2.rfc6749.errors.InvalidClientIdError,
]
print(json.dumps([sorted(early), [each.__name__ for each in used]]))
"""


def test_unused_parts_are_imported_only_on_first_use():
    early, used = json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM]))
    assert early == []
    assert used == [
        *("Watch", "_websocket_request", "DynamicClient"),
        *("OAuth2Session", "InvalidClientIdError"),
    ]
