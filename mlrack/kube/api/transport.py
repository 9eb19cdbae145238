"""Sends requests to the API server through the official client, as plain JSON.

The retries are mlrack's own, since the client retries only reads. A denial is retried only if it
may come from a server that is still starting.
"""

import json
import re
import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

import urllib3

from mlrack import __version__
from mlrack.errors import MlrackError
from mlrack.kube.api.connection import ConnectionConfig, Dialer
from mlrack.kube.api.login import Credentials
from mlrack.kube.api.proxies import proxy_for
from mlrack.kube.objects import Obj, dig
from mlrack.masking import mask_message

if TYPE_CHECKING:
    from kubernetes.client import ApiClient
    from websocket import WebSocket

USER_AGENT = f"mlrack/{__version__}"
#: How long a request is retried by default. It outlasts a restart of the API server.
RETRY_SECONDS = 60.0
_CONNECT_SECONDS, _READ_SECONDS = 10, 70
_JSON = "application/json"


class ApiError(MlrackError):
    """The API server refused a request. The message repeats no secret of the body `sent`."""

    def __init__(self, status: int, body: bytes, sent: Any = None) -> None:
        try:
            parsed = json.loads(body)
        except ValueError:
            parsed = None
        answer: Obj = parsed if isinstance(parsed, dict) else {}
        self.status = status
        self.reason: str = answer.get("reason", "")
        self.causes: list[Obj] = dig(answer, "details", "causes", default=[])
        message = answer.get("message") or body[:200].decode(errors="replace")
        self.message = mask_message(str(message), sent)
        if self.reason == "Unauthorized":
            cause = "The API server does not accept the kubeconfig's credentials (Unauthorized)."
            super().__init__(cause, "They may have expired, or be another cluster's. Renew them.")
        else:
            super().__init__(self.message or f"HTTP {status}")

    @property
    def is_webhook_down(self) -> bool:
        """Whether a webhook gave no answer, as opposed to denying the request."""
        failed = "failed calling webhook" in self.message or "conversion webhook" in self.message
        return self.status >= 500 and failed

    @property
    def is_lack_of_rights(self) -> bool:
        """Whether the caller's roles do not allow the request, unlike a quota or a policy."""
        return self.status == 403 and bool(re.search(r'User ".*" cannot ', self.message))

    @property
    def is_transient(self) -> bool:
        """Whether the same request may succeed later."""
        denied = "denied the request" in self.message
        return (
            (self.status == 429 or self.status >= 500) and not denied and not self.is_schema_error
        )

    @property
    def is_schema_error(self) -> bool:
        """Whether a field does not fit the schema, which server-side apply reports as a 500."""
        return "failed to create typed" in self.message


class ApiServerUnreachable(MlrackError):
    """No answer came from the API server."""


class Transport:
    """Sends every request and opens every WebSocket to one API server."""

    def __init__(
        self, connection: ConnectionConfig, dial: Dialer | None = None, user_agent: str = USER_AGENT
    ) -> None:
        self.server = connection.server
        self.connection = connection
        self.dial = dial
        self._user_agent = user_agent
        self._proxy = None if dial else proxy_for(self.server, connection.proxy)
        self._clients: dict[tuple[bytes, bytes] | None, ApiClient] = {}
        self._has_answered = self._has_allowed = False
        #: How many requests were not reads. Dry runs and refused requests count too.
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
        """Return the server's successful response, or raise ApiError or Unreachable.

        With `stream`, the caller reads the body as it arrives, with no time limit.
        """
        # urllib3 resolves these, so deleting a pod named ".." would delete its namespace.
        if {".", ".."} & set(path.split("/")):
            raise MlrackError(f"{path} is not the path of an object: a name cannot be . or ..")
        url = self.server + path + (f"?{urlencode(query)}" if query else "")
        self.write_attempts += method != "GET"
        deadline, pause = time.monotonic() + retry_seconds, 0.1
        is_denial_final = not self._has_allowed
        while True:
            try:
                response = self._send_with_reauthentication(
                    method, url, body, headers or {}, stream
                )
            except (urllib3.exceptions.HTTPError, OSError) as error:
                # A server that never answered is more likely misnamed than restarting.
                is_lasting = not self._has_answered or _is_tls_verification_error(error)
                if is_lasting or time.monotonic() + pause > deadline:
                    raise self._unreachable_error(error) from None
            else:
                if response.status < 300:
                    self._has_allowed = True
                    return response
                refusal = ApiError(response.status, response.data, body)
                retry_after = response.headers.get("Retry-After", "")
                pause = max(pause, float(retry_after)) if retry_after.isdigit() else pause
                # Only the caller knows whether to wait for a dead webhook or to repair it.
                if refusal.is_webhook_down:
                    raise refusal
                is_late = time.monotonic() + pause > deadline
                if refusal.is_lack_of_rights and not is_denial_final:
                    # The server may have read its roles only since it denied the request.
                    if is_denial_final := self._has_server_read_its_roles():
                        continue
                    if is_late:
                        cause = f"it denies everything, as it does while starting ({refusal.cause})"
                        raise self._unreachable_error(OSError(cause))
                elif is_late or not refusal.is_transient:
                    raise refusal
            time.sleep(pause)
            pause = min(pause * 2, 2.0)

    def server_certificate(self) -> bytes:
        """Return the certificate that the API server presents, as PEM. It is empty without TLS."""
        response = self.request("GET", "/version", stream=True)
        tls = getattr(response.connection, "sock", None)
        presented = tls.getpeercert(binary_form=True) if isinstance(tls, ssl.SSLSocket) else None
        response.drain_conn()
        return ssl.DER_cert_to_PEM_cert(presented).encode() if presented else b""

    @contextmanager
    def websocket(self, path: str, protocol: str) -> Iterator["WebSocket"]:
        """Open a WebSocket on a connection from the official client's pool. It is not retried.

        The client's `stream()` opens a socket of its own, which can use neither the SSH tunnel
        nor a SOCKS proxy.
        """
        import websocket  # It is slow to import.

        url = f"ws://{self.server.partition('://')[2]}{path}"  # The pool's connection adds TLS.
        credentials = self.connection.login.credentials()
        pool = self._api_client_for(credentials).rest_client.pool_manager.connection_from_url(
            self.server
        )
        headers = [": ".join(header) for header in self._identity_headers(credentials)]
        with closing(pool._new_conn()) as http:
            try:
                http.timeout = _CONNECT_SECONDS
                if pool.proxy and self.server.startswith("https:"):
                    pool._prepare_proxy(http)
                else:
                    http.connect()
                http.sock.settimeout(_READ_SECONDS)
                opened = websocket.create_connection(
                    url, socket=http.sock, header=headers, subprotocols=[protocol], redirect_limit=0
                )
            except websocket.WebSocketBadStatusException as refusal:
                raise ApiError(refusal.status_code, refusal.resp_body or b"") from None
            except (urllib3.exceptions.HTTPError, websocket.WebSocketException, OSError) as error:
                raise self._unreachable_error(error) from None
            yield opened

    def _has_server_read_its_roles(self) -> bool:
        """Return whether the server, which may just have restarted, knows who may do what.

        Until it does, it denies even an administrator the version, which everyone may read.
        """
        try:
            url = f"{self.server}/version"
            return self._send_with_reauthentication("GET", url, None, {}, False).status != 403
        except (urllib3.exceptions.HTTPError, OSError):
            return False

    def _send_with_reauthentication(
        self, method: str, url: str, body: Any, headers: Mapping[str, str], stream: bool
    ) -> urllib3.BaseHTTPResponse:
        """Send a request, and send it again if a 401 leads to different credentials."""
        login = self.connection.login
        credentials = login.credentials()
        response = self._send(credentials, method, url, body, headers, stream)
        # The credentials may have been revoked, or have expired on the way.
        if response.status == 401 and (renewed := login.credentials(credentials)) != credentials:
            return self._send(renewed, method, url, body, headers, stream)
        return response

    def _send(
        self,
        credentials: Credentials,
        method: str,
        url: str,
        body: Any,
        headers: Mapping[str, str],
        stream: bool,
    ) -> urllib3.BaseHTTPResponse:
        from kubernetes.client.exceptions import ApiException  # It is slow to import.

        # The client's `param_serialize` is not used: it cannot repeat Impersonate-Group.
        fields = urllib3.HTTPHeaderDict({"Accept": _JSON, "Content-Type": _JSON})
        for name, value in self._identity_headers(credentials):
            fields.add(name, value.encode().decode("latin-1"))  # This sends it as UTF-8.
        fields.update(headers)
        timeout = (_CONNECT_SECONDS, None if stream else _READ_SECONDS)
        client = self._api_client_for(credentials)
        try:
            answer = client.call_api(method, url, fields, body, _request_timeout=timeout)
        except ApiException as error:  # The client wraps a TLS failure in this.
            failure = error.__context__ or error
            raise failure from failure.__cause__
        if not stream or answer.status >= 300:
            answer.read()  # A body that is cut short must fail here, where it is retried.
        self._has_answered = True
        response: urllib3.BaseHTTPResponse = answer.response
        return response

    def _api_client_for(self, credentials: Credentials) -> "ApiClient":
        """Return the official client. A new certificate needs new sockets, and so a new client."""
        if not (client := self._clients.get(credentials.key_pair)):
            client = self.connection.api_client(credentials, self._proxy, self.dial)
            self._clients = {credentials.key_pair: client}
        return client

    def _identity_headers(self, credentials: Credentials) -> list[tuple[str, str]]:
        headers = [("User-Agent", self._user_agent), *self.connection.impersonation]
        if credentials.authorization:
            headers.append(("Authorization", credentials.authorization))
        return headers

    def _unreachable_error(self, error: BaseException) -> ApiServerUnreachable:
        proxy = self._proxy
        route = f"through {proxy}, from {proxy.origin}: " if proxy else ""
        return ApiServerUnreachable(
            f"Cannot reach the API server at {self.server}: {route}{error.__cause__ or error}",
            "Check that it runs, and that the kubeconfig is this cluster's."
            + (" Check the proxy and its login too." if proxy else ""),
        )


def _is_tls_verification_error(error: BaseException) -> bool:
    """Return whether the server's certificate failed verification."""
    return any(isinstance(cause, ssl.SSLCertVerificationError) for cause in error.args)
