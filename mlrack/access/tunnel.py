"""Reach the API server that a host's kubeconfig names, directly or through the host's SSH."""

import logging
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from ipaddress import ip_address
from urllib.parse import urlsplit

from paramiko import Channel, ChannelException, SSHException, Transport
from paramiko.common import OPEN_FAILED_ADMINISTRATIVELY_PROHIBITED
from pyinfra.api.exceptions import ConnectError
from pyinfra.api.host import Host
from pyinfra.connectors.local import LocalConnector
from pyinfra.connectors.ssh import SSHConnector

from mlrack.errors import MlrackError
from mlrack.kube.api.connection import ConnectionConfig, Dialer
from mlrack.kube.client import Client
from mlrack.pyinfra_internals import send_without_delay, ssh_transport

Address = tuple[str, int]

#: How long a firewall that drops packets may delay a run before SSH is tried.
_FIRST_TRY_SECONDS = 1.0
_CONNECT_SECONDS = 10.0
_CHUNK = 1 << 16

# paramiko both raises and logs, with a traceback, errors such as a refused channel or a handshake
# cut short by a reboot or Ctrl-C. The caller retries or reports them, so the log lines are dropped.
logging.getLogger("paramiko.transport").addFilter(lambda line: line.levelno < logging.ERROR)


def ensure_connected(host: Host) -> None:
    """Connect to the host, even if it is outside --limit.

    A host that has already failed is not tried again, which saves a second timeout.
    """
    if host in host.state.failed_hosts:
        raise MlrackError(f"{host.name} is unreachable.")
    try:
        host.connect(reason="to reach the cluster", show_errors=False, raise_exceptions=True)
    except ConnectError as error:
        raise MlrackError(f"{host.name} is unreachable: {error}.") from None


def reconnect_lock(host: Host) -> threading.Lock:
    """Return the lock for reconnecting to the host, since each attempt replaces its SSH client."""
    lock: threading.Lock = host.connector_data.setdefault("mlrack-reconnecting", threading.Lock())
    return lock


def client_on_first_working_route(
    connection: ConnectionConfig, host: Host, control_plane: Sequence[Host]
) -> Client:
    """Return an API client on the first route, direct or over SSH, that reaches the server.

    All routes verify the same certificate.
    """
    reasons = []
    for route, dial in _routes_to_api_server(connection.server, host, control_plane):
        client = Client(connection, dial=dial)
        try:
            client.transport.request("GET", "/version", retry_seconds=0)
        except MlrackError as error:
            reason = error.cause.partition(f"{connection.server}: ")[2]
            reasons.append(f"{route}: {reason or error}")
        else:
            return client
    tried = "; ".join(reasons) or "that is the host's own loopback, and the host has no SSH"
    raise MlrackError(
        f"The kubeconfig on {host.name} names {connection.server}, which does not answer ({tried})."
    )


def _routes_to_api_server(
    server: str, host: Host, control_plane: Sequence[Host]
) -> Iterator[tuple[str, Dialer]]:
    url = urlsplit(server)
    named = (url.hostname or "", url.port or 443)
    if isinstance(host.connector, LocalConnector):
        yield "directly", _DirectDialer(named, loopback=True)
        return
    if not _is_loopback(named[0]):
        yield "directly", _DirectDialer(named, timeout=_FIRST_TRY_SECONDS)
    if isinstance(host.connector, SSHConnector):
        others = [other for other in control_plane if other is not host]
        yield "through SSH", _SshTunnelDialer(host, others, named)
        if not _is_loopback(named[0]):
            # The name may be that of a load balancer, or of the one host that is down.
            yield "on its loopback", _SshTunnelDialer(host, others, ("127.0.0.1", named[1]))


def _is_loopback(name: str) -> bool:
    try:
        address = ip_address(name)
    except ValueError:
        return name.rstrip(".").rpartition(".")[2] == "localhost"
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


class _DirectDialer:
    """A dialer that opens TCP connections to the API server.

    It skips loopback addresses unless `loopback` is true.
    """

    def __init__(
        self, address: Address, *, timeout: float = _CONNECT_SECONDS, loopback: bool = False
    ) -> None:
        self._address = address
        self._timeout = timeout
        self._loopback = loopback

    def __call__(self) -> socket.socket:
        failure = OSError("on this machine, that name resolves to a loopback address")
        for *_, found in socket.getaddrinfo(*self._address, type=socket.SOCK_STREAM):
            if _is_loopback(str(found[0])) and not self._loopback:
                continue
            try:
                address = (str(found[0]), self._address[1])
                connection = socket.create_connection(address, self._timeout)
            except OSError as error:
                failure = error
            else:
                self._timeout = _CONNECT_SECONDS
                connection.settimeout(_CONNECT_SECONDS)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                return connection
        raise failure


class _SshTunnelDialer:
    """A dialer that opens connections to the API server through a host's SSH.

    After the first success it can fall back on other control-plane hosts, since a run may reboot
    the host that carries the tunnel.
    """

    def __init__(self, host: Host, spares: list[Host], address: Address) -> None:
        self._hosts = [host]
        self._spares = spares
        self._address = address

    def __call__(self) -> socket.socket:
        failures = []
        for host in self._hosts:
            try:
                channel = _open_ssh_channel(host, self._address)
            except OSError as error:
                failures.append(error)
            else:
                others = [other for other in self._hosts + self._spares if other is not host]
                self._hosts, self._spares = [host, *others], []
                return _socket_for_channel(channel)
        raise failures[0]


def _open_ssh_channel(host: Host, address: Address) -> Channel:
    try:
        channels = partial(_active_ssh_transport(host).open_channel, timeout=_CONNECT_SECONDS)
        return channels("direct-tcpip", address, ("127.0.0.1", 0))
    except ChannelException as error:
        if error.code == OPEN_FAILED_ADMINISTRATIVELY_PROHIBITED:
            raise OSError("sshd forbids it; set `AllowTcpForwarding local` there") from None
        raise OSError("nothing answers there") from None
    except (SSHException, EOFError, ConnectError) as error:
        raise OSError(f"the SSH connection to {host.name} broke: {error}") from None


def _active_ssh_transport(host: Host) -> Transport:
    connector = host.connector
    if not isinstance(connector, SSHConnector):
        raise OSError(f"{host.name} has no SSH")
    with reconnect_lock(host):
        transport = ssh_transport(connector)
        if not (transport and transport.is_active() and transport.is_authenticated()):
            connector.connect()
            transport = ssh_transport(connector)
    if not isinstance(transport, Transport):
        raise OSError(f"{host.name} is unreachable")
    send_without_delay(host)
    return transport


def _socket_for_channel(channel: Channel) -> socket.socket:
    """Return a real socket for the SSH channel, as TLS needs one.

    A socket pair is used because no other local user can connect to it.
    """
    near, far = socket.socketpair()
    _relay(channel, far)
    near.settimeout(_CONNECT_SECONDS)
    return near


@contextmanager
def forwarded_port(host: Host, address: Address) -> Iterator[Address]:
    """Yield an address at which programs here reach what the host reaches, as `ssh -L` does."""
    if isinstance(host.connector, LocalConnector):
        yield address
        return
    try:
        _open_ssh_channel(host, address).close()
    except OSError as error:
        raise MlrackError(f"Cannot reach port {address[1]} of {host.name}: {error}.") from None

    def connect(client: socket.socket) -> None:
        try:
            _relay(_open_ssh_channel(host, address), client)
        except OSError:
            client.close()

    def accept() -> None:
        with suppress(OSError):  # The listener has been shut down.
            while True:
                threading.Thread(target=connect, args=[listener.accept()[0]], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield listener.getsockname()


def _relay(channel: Channel, far: socket.socket) -> None:
    """Copy between an SSH channel and a socket in the background, and close both at the end."""

    def copy(receive: Callable[[int], bytes], send: Callable[[bytes], None]) -> None:
        with suppress(OSError, EOFError, SSHException):
            while data := receive(_CHUNK):
                send(data)

    def outward() -> None:
        copy(far.recv, channel.sendall)
        with suppress(OSError, EOFError, SSHException):
            channel.close()

    def inward() -> None:
        sender = threading.Thread(target=outward, daemon=True)
        sender.start()
        copy(channel.recv, far.sendall)
        with suppress(OSError):
            far.shutdown(socket.SHUT_RDWR)
        sender.join()
        far.close()

    # Under pyinfra these threads are greenlets, as paramiko's own are.
    threading.Thread(target=inward, daemon=True).start()
