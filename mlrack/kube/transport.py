"""HTTP to the API server, with bounded retries of what may pass and never of a denial."""

import json
import socket
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode, urlsplit

import urllib3

from mlrack import __version__
from mlrack.errors import MlrackError
from mlrack.kube.credentials import Credentials
from mlrack.kube.login import Proof, basic
from mlrack.kube.masking import mask_message
from mlrack.kube.objects import Obj, dig
from mlrack.kube.proxies import PORTS, Proxy, proxy_for

if TYPE_CHECKING:
    from websocket import WebSocket

USER_AGENT = f"mlrack/{__version__}"
#: Long enough to ride out a restart of the API server.
RETRY_SECONDS = 60.0
#: Requests under way at once. The default flow control gives an administrator dozens of seats.
CONNECTIONS = 8
_CONNECT_SECONDS, _READ_SECONDS = 10, 70
_JSON = "application/json"

Dial = Callable[[], socket.socket]


class ApiError(MlrackError):
    """The API server's refusal. Its message repeats no secret of what was `sent`."""

    def __init__(self, status: int, body: bytes, sent: Any = None) -> None:
        try:
            parsed = json.loads(body)
        except ValueError:
            parsed = None
        answer: Obj = parsed if isinstance(parsed, dict) else {}
        self.status = status
        self.reason: str = answer.get("reason", "")
        self.causes: list[Obj] = dig(answer, "details", "causes", default=[])
        said = answer.get("message") or body[:200].decode(errors="replace")
        self.message = mask_message(str(said), sent)
        if self.reason == "Unauthorized":
            cause = "The API server does not accept the kubeconfig's credentials (Unauthorized)."
            super().__init__(cause, "They may have expired, or be another cluster's. Renew them.")
        else:
            super().__init__(self.message or f"HTTP {status}")

    @property
    def webhook_down(self) -> bool:
        """A webhook gave no answer, as opposed to answering no."""
        said = "failed calling webhook" in self.message or "conversion webhook" in self.message
        return self.status >= 500 and said

    @property
    def may_pass(self) -> bool:
        denied = "denied the request" in self.message
        return (self.status == 429 or self.status >= 500) and not denied and not self.is_schema

    @property
    def is_schema(self) -> bool:
        """Server-side apply reports a field that does not fit the schema as a 500."""
        return "failed to create typed" in self.message


class Unreachable(MlrackError):
    """No answer came from the API server."""


class Transport:
    def __init__(
        self, credentials: Credentials, dial: Dial | None = None, user_agent: str = USER_AGENT
    ) -> None:
        self.server = credentials.server
        self.credentials = credentials
        self._user_agent = user_agent
        self._prefix = urlsplit(self.server).path
        self.dial = dial
        self._proxy = None if dial else proxy_for(self.server, credentials.proxy)
        self._pools: dict[tuple[bytes, bytes] | None, urllib3.HTTPConnectionPool] = {}
        self._answered = False
        #: Dry runs and refused ones too.
        self.write_attempts = 0

    def request(
        self,
        method: str,
        path: str,
        body: Any = None,
        *,
        query: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        retry_seconds: float = RETRY_SECONDS,
        stream: bool = False,
    ) -> urllib3.BaseHTTPResponse:
        url = self._prefix + path + (f"?{urlencode(query)}" if query else "")
        payload = None if body is None else json.dumps(body, separators=(",", ":")).encode()
        self.write_attempts += method != "GET"
        deadline, pause = time.monotonic() + retry_seconds, 0.1
        while True:
            try:
                response = self._send(method, url, payload, headers or {}, stream)
            except (urllib3.exceptions.HTTPError, OSError) as error:
                # A server that never answered is more likely misnamed than restarting.
                if not self._answered or _untrusted(error) or time.monotonic() + pause > deadline:
                    raise self._unreachable(error) from None
            else:
                if response.status < 300:
                    return response
                refusal = ApiError(response.status, response.data, body)
                asked = response.headers.get("Retry-After", "")
                pause = max(pause, float(asked)) if asked.isdigit() else pause
                # A dead webhook is for the caller to wait for or to heal: it knows which.
                if refusal.webhook_down or not refusal.may_pass:
                    raise refusal
                if time.monotonic() + pause > deadline:
                    raise refusal
            time.sleep(pause)
            pause = min(pause * 2, 2.0)

    @contextmanager
    def websocket(self, path: str, protocol: str) -> Iterator["WebSocket"]:
        """On the route of every request, be that a proxy or `dial`. It is not retried."""
        import websocket  # Only here: few commands need it.

        url = f"ws://{urlsplit(self.server).netloc}{self._prefix}{path}"  # TLS is the pool's.
        proof = self.credentials.login.proof()
        pool, headers = self._pool(proof), [": ".join(each) for each in self._headers(proof)]
        with closing(pool._new_conn()) as connection:
            try:
                connection.timeout = _CONNECT_SECONDS
                if pool.proxy and pool.scheme == "https":
                    pool._prepare_proxy(connection)
                else:
                    connection.connect()
                stream = connection.sock  # type: ignore[attr-defined]
                stream.settimeout(_READ_SECONDS)
                opened = websocket.create_connection(
                    url, socket=stream, header=headers, subprotocols=[protocol], redirect_limit=0
                )
            except websocket.WebSocketBadStatusException as refusal:
                raise ApiError(refusal.status_code, refusal.resp_body or b"") from None
            except (urllib3.exceptions.HTTPError, websocket.WebSocketException, OSError) as error:
                raise self._unreachable(error) from None
            yield opened

    def _unreachable(self, error: BaseException) -> Unreachable:
        proxy = self._proxy
        route = f"through {proxy}, from {proxy.origin}: " if proxy else ""
        return Unreachable(
            f"Cannot reach the API server at {self.server}: {route}{_reason(error)}",
            "Check that it runs, and that the kubeconfig is this cluster's."
            + (" Check the proxy and its login too." if proxy else ""),
        )

    def _headers(self, proof: Proof) -> list[tuple[str, str]]:
        login = [("Authorization", proof.authorization)] if proof.authorization else []
        return [("User-Agent", self._user_agent), *login, *self.credentials.impersonation]

    def _pool(self, proof: Proof) -> urllib3.HTTPConnectionPool:
        """A connection keeps the certificate that it began with, so a new one needs new ones."""
        if not (pool := self._pools.get(proof.pair)):
            pool = _new_pool(self.credentials, proof, self._proxy, self.dial)
            self._pools = {proof.pair: pool}
        return pool

    def _send(
        self, method: str, url: str, payload: bytes | None, headers: Mapping[str, str], stream: bool
    ) -> urllib3.BaseHTTPResponse:
        def send(proof: Proof) -> urllib3.BaseHTTPResponse:
            fields = urllib3.HTTPHeaderDict({"Accept": _JSON, "Content-Type": _JSON})
            for name, value in self._headers(proof):
                fields.add(name, value.encode().decode("latin-1"))  # So that it is sent as UTF-8.
            fields.update(headers)
            pool = self._pool(proof)
            forwarded = pool.proxy and self.server.startswith("http:")
            return pool.urlopen(
                method,
                f"http://{urlsplit(self.server).netloc}{url}" if forwarded else url,
                body=payload,
                headers=fields,
                retries=False,
                redirect=False,
                assert_same_host=False,
                preload_content=not stream,
                timeout=urllib3.Timeout(
                    connect=_CONNECT_SECONDS, read=None if stream else _READ_SECONDS
                ),
            )

        login = self.credentials.login
        response = send(proof := login.proof())
        self._answered = True
        if response.status == 401:  # It may have been revoked, or have expired on the way.
            renewed = login.proof(refused=proof)
            if (renewed.authorization, renewed.pair) != (proof.authorization, proof.pair):
                response.drain_conn()
                return send(renewed)
        return response


def _untrusted(error: BaseException) -> bool:
    return any(isinstance(cause, ssl.SSLCertVerificationError) for cause in error.args)


def _reason(error: BaseException) -> str:
    return str(error.__cause__ or error)


def _new_pool(
    credentials: Credentials, proof: Proof, proxy: Proxy | None, dial: Dial | None
) -> urllib3.HTTPConnectionPool:
    address = urlsplit(credentials.server)
    options: Obj = {"maxsize": CONNECTIONS}
    if address.scheme == "https":
        tls = credentials.tls(proof)
        options.update(ssl_context=tls, cert_reqs=tls.verify_mode)
        options.update(server_hostname=credentials.server_name)
    if credentials.insecure:  # The kubeconfig asks for it.
        urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)
    manager = urllib3.PoolManager(**options)
    if proxy and proxy.scheme.startswith("socks"):
        port = address.port or PORTS[address.scheme]
        dial = partial(proxy.socks_to, address.hostname or "", port, _CONNECT_SECONDS)
    elif proxy:
        if proxy.scheme == "https":  # kubectl trusts the cluster's authority for it.
            options["proxy_ssl_context"] = credentials.tls(proof)
            options["proxy_ssl_context"].load_default_certs()
        login = {"Proxy-Authorization": basic(*proxy.login)} if proxy.login else None
        manager = urllib3.ProxyManager(str(proxy), proxy_headers=login, **options)
    pool = manager.connection_from_url(credentials.server)
    if connect := dial:
        pool.ConnectionCls = type(
            "Dialled", (pool.ConnectionCls,), {"_new_conn": lambda _: connect()}
        )
    return pool
