"""Which proxy leads to the API server, by the rules that kubectl has from Go."""

import os
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import unquote, urlsplit

from mlrack.errors import MlrackError

PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}


@dataclass(frozen=True)
class Proxy:
    scheme: str
    host: str
    port: int
    #: The setting that names it.
    origin: str
    login: tuple[str, str] | None = field(default=None, repr=False)

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}"

    def socks_to(self, host: str, port: int, timeout: float) -> socket.socket:
        """The proxy resolves the name, which may be known only behind it."""
        from python_socks import ProxyError, ProxyType  # Only here: few sites need it.
        from python_socks.sync import Proxy as Socks

        user, password = self.login or (None, None)
        socks = Socks(ProxyType.SOCKS5, self.host, self.port, user, password, rdns=True)
        try:
            connection: socket.socket = socks.connect(host, port, timeout)
        except (ProxyError, ValueError) as error:
            raise OSError(str(error)) from None
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection


def proxy_for(server: str, configured: str | None = None) -> Proxy | None:
    """The kubeconfig's always counts. The environment's does unless the server is exempt."""
    if configured:
        return _parse(configured, "the kubeconfig's proxy-url")
    url = urlsplit(server)
    name = f"{url.scheme.upper()}_PROXY"
    if not (ambient := _variable(name)):
        return None
    host, port = url.hostname or "", url.port or PORTS[url.scheme]
    if host == "localhost" or ((address := parse_address(host)) and address.is_loopback):
        return None
    rules = (rule.strip().lower() for rule in _variable("NO_PROXY").split(","))
    return None if any(_exempts(rule, host, port) for rule in rules) else _parse(ambient, name)


def _variable(name: str) -> str:
    return os.environ.get(name) or os.environ.get(name.lower(), "")


def _parse(text: str, origin: str) -> Proxy:
    with suppress(ValueError):  # Its message may quote a password.
        url = urlsplit(text.strip() if "://" in text else f"http://{text.strip()}")
        whole = "@" not in url.path + url.query + url.fragment
        if url.scheme in PORTS and url.hostname and whole:
            login = unquote(url.username or ""), unquote(url.password or "")
            port = url.port or PORTS[url.scheme]
            return Proxy(url.scheme, url.hostname, port, origin, login if any(login) else None)
    raise MlrackError(
        f"The proxy in {origin} is not an http, https or socks5 URL.",
        "Write it as SCHEME://USER:PASSWORD@HOST:PORT, with signs in the login percent-encoded.",
    )


def parse_address(text: str) -> IPv4Address | IPv6Address | None:
    """None for a name. An IPv4 address in IPv6's form counts as itself."""
    try:
        address = ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _exempts(rule: str, host: str, port: int) -> bool:
    """A range or an address never matches a name, since nothing is resolved."""
    address = parse_address(host)
    if rule == "*":
        return True
    if "/" in rule:
        with suppress(ValueError):
            return address is not None and address in ip_network(rule, strict=False)
        return False
    if ":" in rule and not parse_address(rule):
        rule, _, named_port = rule.rpartition(":")
        if named_port not in ("", str(port)):
            return False
    if address:
        return address == parse_address(rule.strip("[]"))
    if rule.startswith((".", "*.")):
        return host.endswith(rule.removeprefix("*"))
    return bool(rule) and f".{host}".endswith(f".{rule}")
