"""Retries, against a loopback server that answers as a struggling API server would."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from mlrack.errors import MlrackError
from mlrack.kube.api.connection import ConnectionConfig
from mlrack.kube.api.kubeconfig import parse_kubeconfig
from mlrack.kube.api.transport import ApiError, ApiServerUnreachable, Transport
from mlrack.kube.client import Client
from mlrack.operations.drain import evict

DROP = None
DENIED = (403, 'pods "dns" is forbidden: User "admin" cannot create resource "pods/eviction"')
#: The answers to a request for the version, before and after a server has read its roles.
STARTING, STARTED = (403, 'forbidden: User "admin" cannot get path "/version"'), (200, "1.34")


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            answer = httpd.answers.pop(0)
            if answer is not DROP:
                self.send_response(answer[0])
                for header in answer[2:]:
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(json.dumps({"message": answer[1]}).encode())

        do_POST = do_GET

        def log_message(self, *args):
            pass

    httpd = HTTPServer(("127.0.0.1", 0), Handler)
    address = f"http://127.0.0.1:{httpd.server_port}"
    httpd.transport = Transport(ConnectionConfig(address))
    threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
    yield httpd
    httpd.shutdown()
    httpd.server_close()


def test_a_transient_failure_is_tried_again(server):
    server.answers = [(429, "slow down"), DROP, (503, "starting"), (200, "fine")]
    assert server.transport.request("GET", "/").json() == {"message": "fine"}


def test_an_eviction_that_meets_a_restarting_server_is_refused_only_for_now(server):
    server.answers = [DROP, (201, "evicted"), DENIED, STARTING]
    client = Client(server.transport.connection)
    pod = {"apiVersion": "v1", "kind": "Pod"}
    pod["metadata"] = {"name": "dns", "namespace": "kube-system", "uid": "1"}

    assert evict(client, pod).startswith("Pod/kube-system/dns: Cannot reach the API server")
    assert evict(client, pod) == ""
    assert "as it does while starting" in evict(client, pod)


@pytest.mark.parametrize(
    "answer",
    [
        (403, "forbidden"),
        (422, "invalid"),
        (500, 'admission webhook "a" denied the request'),
        (500, "failed to create typed patch object"),
    ],
)
def test_a_denial_is_never_tried_again(server, answer):
    server.answers = [answer, (200, "fine")]
    with pytest.raises(ApiError, match=answer[1]):
        server.transport.request("GET", "/")


@pytest.mark.parametrize("version", [STARTING, STARTED, DROP])
def test_a_denial_counts_only_if_the_server_had_read_its_roles_before_it(server, version):
    server.answers = [(200, "before"), DENIED, version, (201, "evicted"), DENIED, STARTED, DENIED]
    server.transport.request("GET", "/")

    assert server.transport.request("POST", "/").json() == {"message": "evicted"}
    with pytest.raises(ApiError, match="cannot create"):
        server.transport.request("POST", "/")


def test_an_answer_that_is_cut_short_is_asked_for_again(server):
    server.answers = [(200, "first"), (200, "cut", ("Content-Length", "999")), (200, "whole")]
    server.transport.request("GET", "/")
    assert server.transport.request("GET", "/").json() == {"message": "whole"}


def test_a_redirect_is_not_followed(server):
    server.answers = [(307, "moved", ("Location", "/elsewhere")), (200, "fine")]
    with pytest.raises(ApiError, match="moved"):
        server.transport.request("GET", "/")


def test_a_name_of_two_dots_does_not_reach_the_namespace(server):
    server.answers = [(200, "the namespace")]
    with pytest.raises(MlrackError, match="not the path of an object"):
        server.transport.request("GET", "/api/v1/namespaces/a/pods/..")


def test_retries_are_bounded(server):
    server.answers = [(503, "down")] * 50
    with pytest.raises(ApiError, match="down"):
        server.transport.request("GET", "/", retry_seconds=0.5)
    assert server.answers


def test_a_server_that_never_answered_is_named_at_once(server):
    server.answers = [DROP, (200, "fine")]
    with pytest.raises(
        ApiServerUnreachable, match=r"Cannot reach the API server at http://127\.0\.0\.1"
    ):
        server.transport.request("GET", "/")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("users:\n- token: hunter2: x", "is not a kubeconfig"),
        ("users: [{user: {token: hunter2}}, {name: [hunter2]}]", "has no current context"),
        ("contexts: [{name: a}]", r"has no current context \(it has: a\)"),
    ],
)
def test_a_bad_kubeconfig_is_explained_and_not_quoted(text, message):
    with pytest.raises(MlrackError, match=message) as raised:
        parse_kubeconfig(text, "admin.conf")
    assert "hunter2" not in str(raised.value)


def test_a_refusal_of_pipelines_api_is_read_though_its_details_are_a_list():
    error = ApiError(403, b'{"code": 7, "message": "not yours", "details": [{"code": 7}]}')
    assert (error.message, error.causes) == ("not yours", [])
