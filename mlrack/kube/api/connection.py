"""Hold the API server's address and credentials, and build a Kubernetes client from them."""

import os
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import urllib3

from mlrack.errors import MlrackError
from mlrack.kube.api.login import Credentials, CredentialsCache
from mlrack.kube.api.proxies import Proxy
from mlrack.masking import register_secret

if TYPE_CHECKING:
    from kubernetes.client import ApiClient

KUBECONFIG_REMEDY = "Check the `kubeconfig` and `kube_context` settings."
#: How many requests may be under way at once. The API server's default flow control gives an
#: administrator dozens of seats.
CONNECTIONS = 8

#: A function that opens a socket to the API server by a route of its own, such as an SSH tunnel.
Dialer = Callable[[], socket.socket]


@dataclass(frozen=True)
class ConnectionConfig:
    """What one context of a kubeconfig says about reaching its cluster."""

    server: str
    login: CredentialsCache = field(default_factory=CredentialsCache)
    #: The authority that signed the server's certificate, as PEM. None means the system's.
    authority: bytes | None = field(default=None, repr=False)
    #: Whether the server's certificate goes unverified.
    insecure: bool = False
    #: The name that the server's certificate must have, if that is not the host in `server`.
    server_name: str | None = None
    #: The kubeconfig's `proxy-url`.
    proxy: str | None = field(default=None, repr=False)
    #: The headers that ask to act as another user.
    impersonation: tuple[tuple[str, str], ...] = ()
    #: The context's default namespace, if it has one.
    namespace: str = ""
    #: What errors call the kubeconfig.
    origin: str = "the kubeconfig"

    def api_client(
        self, credentials: Credentials, proxy: Proxy | None, dial: Dialer | None
    ) -> "ApiClient":
        """Return an official client whose sockets present the certificate in `credentials`."""
        # The import takes a tenth of a second, which commands that need no cluster are spared.
        # Never import a typed API such as CoreV1Api: each takes most of a second more.
        from kubernetes.client import ApiClient, Configuration

        configuration = Configuration(
            host=self.server,
            verify_ssl=not self.insecure,
            tls_server_name=self.server_name,
            connection_pool_maxsize=CONNECTIONS,
            retries=False,  # The transport retries. This also stops redirects being followed.
            # With None for either, the client would read the proxy variables by its own rules.
            proxy=proxy.url_for_client() if proxy else "",
            no_proxy="",
            proxy_headers=proxy.login_headers() if proxy else None,
        )
        if proxy and proxy.scheme == "https":  # kubectl trusts the cluster's authority for it too.
            configuration.proxy_ssl_context = self._tls_context(credentials)
            configuration.proxy_ssl_context.load_default_certs()
        if self.insecure:  # The kubeconfig asks for it.
            urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)
        client = ApiClient(configuration)
        pools = client.rest_client.pool_manager
        if self.server.startswith("https:"):
            # Configuration takes a client key only as a file, and no key may be written to disk.
            pools.connection_pool_kw["ssl_context"] = self._tls_context(credentials)
        if dial:
            pools.pool_classes_by_scheme = {
                scheme: _pool_class_with_dialer(dial, pool_class)
                for scheme, pool_class in pools.pool_classes_by_scheme.items()
            }
        return client

    def _tls_context(self, credentials: Credentials) -> ssl.SSLContext:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # The authority need not be a root.
        with redact_kubeconfig_errors(self.origin):
            if self.insecure:
                tls.check_hostname = False
                tls.verify_mode = ssl.CERT_NONE
            elif self.authority:
                tls.load_verify_locations(cadata=self.authority.decode("ascii", "ignore"))
            else:
                tls.load_default_certs()
            if pair := credentials.key_pair:
                register_secret(pair[1])
                with (
                    _content_as_pipe_path(pair[0]) as certificate,
                    _content_as_pipe_path(pair[1]) as key,
                ):
                    # Without a password, OpenSSL would prompt for that of an encrypted key.
                    tls.load_cert_chain(certificate, key, password="")
        return tls


@contextmanager
def redact_kubeconfig_errors(origin: str) -> Iterator[None]:
    """Turn any failure to use a kubeconfig into an error for the user that quotes none of it.

    The official client's messages can hold a whole entry of the file, with its keys.
    """
    try:
        yield
    except MlrackError:
        raise
    except Exception as error:
        # Only the system's messages are sure to quote no secret.
        reason = error if isinstance(error, OSError) else "a field is missing or malformed"
        if isinstance(error, ssl.SSLError):
            reason = "a certificate or a key is not PEM, or the two are not a pair"
        cause = f"The credentials in {origin} are unusable: {reason}."
        raise MlrackError(cause, KUBECONFIG_REMEDY) from None


def _pool_class_with_dialer(dial: Dialer, pool_class: Any) -> type:
    """Return a subclass of a urllib3 pool whose connections get their sockets from `dial`."""
    dialled = type("Dialled", (pool_class.ConnectionCls,), {"_new_conn": lambda _: dial()})
    return type(pool_class.__name__, (pool_class,), {"ConnectionCls": dialled})


@contextmanager
def _content_as_pipe_path(content: bytes) -> Iterator[str]:
    """Yield a path from which `content` can be read once. OpenSSL takes a key only by path."""
    reader, writer = os.pipe()
    try:
        os.set_blocking(writer, False)  # More than a pipe holds is then an error, and no hang.
        with os.fdopen(writer, "wb") as pipe:
            pipe.write(content)
        yield f"/dev/fd/{reader}"
    finally:
        os.close(reader)
