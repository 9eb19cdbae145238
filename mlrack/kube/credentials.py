"""Turns a kubeconfig into an address, whom to trust there, and a login.

The official client writes embedded keys to temporary files, takes a third of a second to import,
and goes on as nobody when a login plugin fails.
"""

import base64
import os
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from mlrack.errors import MlrackError
from mlrack.kube import kubeconfig
from mlrack.kube.kubeconfig import FILE_KEYS, REMEDY, Context, pem
from mlrack.kube.login import Login, Proof, basic, bearer
from mlrack.kube.login_oidc import oidc_proof
from mlrack.kube.login_plugin import run_plugin
from mlrack.kube.objects import Obj, dig

# A token or a certificate in a file is renewed there by someone else.
_REREAD_SECONDS = 60
_TOLD_TO_PLUGINS = ("server", "tls-server-name", "insecure-skip-tls-verify", "proxy-url")


@dataclass(frozen=True)
class Credentials:
    server: str
    login: Login = field(default_factory=Login)
    #: Whom the server's certificate must come from, as PEM. Without it, one the system trusts.
    authority: bytes | None = field(default=None, repr=False)
    insecure: bool = False
    #: The name that the server's certificate must have, where it is not the address's own.
    server_name: str | None = None
    proxy: str | None = field(default=None, repr=False)
    #: The headers that ask to act as another user.
    impersonation: tuple[tuple[str, str], ...] = ()
    origin: str = "the kubeconfig"

    def tls(self, proof: Proof) -> ssl.SSLContext:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # The authority need not be a root.
        with _usable(self.origin):
            if self.insecure:
                tls.check_hostname = False
                tls.verify_mode = ssl.CERT_NONE
            elif self.authority:
                tls.load_verify_locations(cadata=self.authority.decode("ascii", "ignore"))
            else:
                tls.load_default_certs()
            if proof.pair:
                with _piped(proof.pair[0]) as certificate, _piped(proof.pair[1]) as key:
                    tls.load_cert_chain(certificate, key, password="")  # Or OpenSSL would ask.
        return tls


def read_kubeconfig(paths: str | Path, context: str | None = None) -> Credentials:
    return _credentials(kubeconfig.read_context(paths, context), str(paths))


def parse_kubeconfig(text: str, origin: str, context: str | None = None) -> Credentials:
    """Use a host's kubeconfig. Nothing of it reaches the disk."""
    config = kubeconfig.parse(text.encode(), origin)
    # These would make this machine run a program or read a file of the host's choosing, or would
    # send the administrator's credentials to a server that nobody verified.
    for key in sorted((*FILE_KEYS, "auth-provider", "exec", "insecure-skip-tls-verify")):
        used = (dig(e, of, key) for of in ("cluster", "user") for e in config.get(f"{of}s") or [])
        if any(value is not None and value is not False for value in used):
            raise MlrackError(
                f"{origin} uses `{key}`. A host's kubeconfig must hold its certificates itself, "
                "and verify the server."
            )
    credentials = _credentials(kubeconfig.context_of(config, context, origin), origin)
    if not credentials.server.startswith("https://"):
        raise MlrackError(f"{origin} names a server without TLS.")
    return credentials


@contextmanager
def _usable(origin: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        # Only the system's messages are sure to quote no secret.
        reason = error if isinstance(error, OSError) else "a field is missing or malformed"
        if isinstance(error, ssl.SSLError):
            reason = "a certificate or a key is not PEM, or the two are not a pair"
        raise MlrackError(f"The credentials in {origin} are unusable: {reason}.", REMEDY) from None


def _credentials(context: Context, origin: str) -> Credentials:
    cluster = context.cluster

    def obtain() -> Proof:
        with _usable(origin):
            proof = _proof(context, origin)
        if url.username and not proof.authorization:
            login = basic(unquote(url.username), unquote(url.password or ""))
            return replace(proof, authorization=login)
        return proof

    with _usable(origin):
        server = cluster["server"]
        url = urlsplit(server if "://" in server else f"http://{server}")
        if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
            raise MlrackError(f"The server in {origin} is not an http or https URL.", REMEDY)
        return Credentials(
            f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path.rstrip('/')}",
            # Like kubectl, it never sends the user's credentials in the clear.
            Login(obtain) if url.scheme == "https" else Login(),
            pem(cluster, "certificate-authority"),
            bool(cluster.get("insecure-skip-tls-verify")),
            str(cluster.get("tls-server-name") or "") or None,
            str(cluster.get("proxy-url") or "") or None,
            tuple(_impersonation(context.user, origin)),
            origin,
        )


def _proof(context: Context, origin: str) -> Proof:
    user, pair, authorization = context.user, None, ""
    if certificate := pem(user, "client-certificate"):
        if not (key := pem(user, "client-key")):
            raise MlrackError(f"{origin} has a client certificate without its key.", REMEDY)
        pair = certificate, key
    token, source = user.get("token"), origin
    if (file := user.get("tokenFile")) and (not token or Path(file).is_file()):
        token, source = Path(file).read_text().strip() or token, file
    if token or file:
        authorization = bearer(token or "", source)
    elif user.get("username"):
        authorization = basic(user["username"], user.get("password") or "")
    elif provider := dig(user, "auth-provider", "name"):
        if provider != "oidc":
            cause = f"{origin} uses the auth provider {provider}, which kubectl no longer has."
            raise MlrackError(cause, "Use that provider's `exec` plugin.")
        return replace(oidc_proof(context.user_file, context.user_name), pair=pair)
    elif user.get("exec") and not pair:
        return run_plugin(user["exec"], _for_plugin(context.cluster))
    return Proof(authorization, pair, time.time() + _REREAD_SECONDS)


def _for_plugin(cluster: Obj) -> Obj:
    told = {key: cluster[key] for key in _TOLD_TO_PLUGINS if cluster.get(key)}
    if authority := pem(cluster, "certificate-authority"):
        told["certificate-authority-data"] = base64.b64encode(authority).decode()
    extensions = {each["name"]: each.get("extension") for each in cluster.get("extensions") or []}
    return {**told, "config": extensions.get("client.authentication.k8s.io/exec")}


def _impersonation(user: Obj, origin: str) -> Iterator[tuple[str, str]]:
    asked = [("User", user.get("as")), ("Uid", user.get("as-uid"))]
    asked += [("Group", group) for group in user.get("as-groups") or []]
    for key, values in (user.get("as-user-extra") or {}).items():
        asked += [(f"Extra-{quote(key, safe='')}", value) for value in values]
    for name, value in asked:
        if value and not (user.get("as") and value.isprintable()):
            raise MlrackError(f"{origin} impersonates without a valid user in `as`.", REMEDY)
        if value:
            yield f"Impersonate-{name}", value


@contextmanager
def _piped(content: bytes) -> Iterator[str]:
    """A path to read the content from once. OpenSSL takes a key only by its path."""
    reader, writer = os.pipe()
    try:
        os.set_blocking(writer, False)  # More than a pipe holds is then an error, and no hang.
        with os.fdopen(writer, "wb") as pipe:
            pipe.write(content)
        yield f"/dev/fd/{reader}"
    finally:
        os.close(reader)
