"""Reads a kubeconfig with the official client's loader, corrected where it differs from kubectl.

The client takes a tenth of a second to import, so import this module only when it is needed.
"""

import base64
import os
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import SplitResult, quote, unquote, urlsplit

from kubernetes.config.kube_config import ConfigNode, KubeConfigLoader

from mlrack.errors import MlrackError
from mlrack.kube.api.connection import KUBECONFIG_REMEDY, ConnectionConfig, redact_kubeconfig_errors
from mlrack.kube.api.kubeconfig_files import MergedKubeconfig, parse_kubeconfig_content, read_pem
from mlrack.kube.api.login import Credentials, CredentialsCache, basic_header, bearer_header
from mlrack.kube.api.login_oidc import oidc_credentials
from mlrack.kube.api.login_plugin import run_plugin
from mlrack.kube.objects import Obj, dig

# Another program may renew a token or a certificate that is kept in a file.
_REREAD_SECONDS = 60
_CLUSTER_FIELDS_FOR_PLUGINS = ("server", "tls-server-name", "insecure-skip-tls-verify", "proxy-url")
# These would make this machine run a program or read a file of the host's choosing, or would send
# the administrator's credentials to a server that nobody verified.
_REFUSED_FROM_HOSTS = (
    "auth-provider",
    "certificate-authority",
    "client-certificate",
    "client-key",
    "exec",
    "insecure-skip-tls-verify",
    "tokenFile",
)


def read_kubeconfig(paths: str | Path, context: str | None = None) -> ConnectionConfig:
    """Return the connection that a file describes, or several files joined as in KUBECONFIG."""
    with redact_kubeconfig_errors(str(paths)):
        return _KubectlCompatibleLoader(
            MergedKubeconfig(str(paths)), context, str(paths)
        ).connection()


def parse_kubeconfig(text: str, origin: str, context: str | None = None) -> ConnectionConfig:
    """Return the connection that a host's kubeconfig describes. Nothing is written to disk."""
    config = parse_kubeconfig_content(text.encode(), origin)
    for key in _REFUSED_FROM_HOSTS:
        used = (dig(e, of, key) for of in ("cluster", "user") for e in config.get(f"{of}s") or [])
        if any(value is not None and value is not False for value in used):
            raise MlrackError(
                f"{origin} uses `{key}`. A host's kubeconfig must hold its certificates itself, "
                "and verify the server."
            )
    with redact_kubeconfig_errors(origin):
        merged = MergedKubeconfig()
        merged.add(config)
        connection = _KubectlCompatibleLoader(merged, context, origin).connection()
    if not connection.server.startswith("https://"):
        raise MlrackError(f"{origin} names a server without TLS.")
    return connection


class _KubectlCompatibleLoader(KubeConfigLoader):  # type: ignore[misc]
    """The client's loader, with each method overridden that is unsafe or unlike kubectl.

    The client's `_load_authentication` tries the `_load_*` methods in order, until one succeeds.
    """

    def __init__(self, kubeconfig: MergedKubeconfig, context: str | None, origin: str) -> None:
        self._origin = origin
        super().__init__(kubeconfig.config, context, config_base_path=None)

    def set_active_context(self, context_name: str | None = None) -> None:
        """Select a kubeconfig context, after checking that its cluster and user entries exist.

        The official client would go on anonymously if the user's name were misspelt.
        """
        name = context_name or self._config.safe_get("current-context")
        context = self._named_kubeconfig_entry("context", name)
        if "server" not in self._named_kubeconfig_entry("cluster", context.get("cluster")):
            cause = f"{self._origin} names no server for context {name!r}."
            raise MlrackError(cause, KUBECONFIG_REMEDY)
        if "user" in context:
            self._named_kubeconfig_entry("user", context["user"])
        super().set_active_context(name)
        self._user: ConfigNode = self._user or ConfigNode("user", {})

    def connection(self) -> ConnectionConfig:
        """Return the active context as a Connection.

        This stands in for the client's `load_and_set`, which writes keys to temporary files and
        ignores impersonation.
        """
        cluster, url = self._cluster.value, self._server_url()
        return ConnectionConfig(
            server=f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path.rstrip('/')}",
            # Like kubectl, mlrack never sends the user's credentials without TLS.
            login=CredentialsCache(self._log_in) if url.scheme == "https" else CredentialsCache(),
            authority=self._read_pem(self._cluster, "certificate-authority"),
            insecure="insecure-skip-tls-verify" in cluster,
            server_name=str(cluster.get("tls-server-name", "")) or None,
            proxy=str(cluster.get("proxy-url", "")) or None,
            impersonation=tuple(_impersonation_headers(self._user.value, self._origin)),
            namespace=str(self.current_context["context"].get("namespace", "")),
            origin=self._origin,
        )

    def _log_in(self) -> Credentials:
        """Return fresh credentials. To have none is an error, so no request is sent as nobody."""
        self.token, self._expires = "", time.time() + _REREAD_SECONDS
        with redact_kubeconfig_errors(self._origin):
            self._key_pair = self._read_key_pair()
            self._load_authentication()
        if not self.token and (url := self._server_url()).username:
            self.token = basic_header(unquote(url.username), unquote(url.password or ""))
        if not (self.token or self._key_pair):
            raise MlrackError(
                f"{self._origin} has no credentials for context {self.current_context['name']!r}.",
                "Give its user a client certificate, a token or a login plugin.",
            )
        return Credentials(self.token, self._key_pair, self._expires)

    def _load_auth_provider_token(self) -> bool:
        """Use mlrack's OIDC login, since the client's may not verify the issuer's certificate."""
        provider = dig(self._user.value, "auth-provider", "name")
        if not provider or self._has_token_or_password():
            return False
        if provider != "oidc":
            raise MlrackError(
                f"{self._origin} uses the auth provider {provider}, which kubectl no longer has.",
                "Use that provider's `exec` plugin.",
            )
        user = self.current_context["context"]["user"]
        self._set_credentials(
            replace(oidc_credentials(Path(self._user.path), user), key_pair=self._key_pair)
        )
        return True

    def _load_user_token(self) -> bool:
        """Prefer `tokenFile` to `token`, as kubectl does and the client does not."""
        token, source = self._user.safe_get("token"), self._origin
        if name := self._user.safe_get("tokenFile"):
            file = Path(self._get_base_path(self._user.path), name)
            if not token or file.is_file():
                token, source = file.read_text().strip() or token or "", str(file)
        if token is not None:
            self.token = bearer_header(token, source)
        return token is not None

    def _load_from_exec_plugin(self) -> bool:
        """Use mlrack's plugin runner. The client's has no time-out, and only logs a failure."""
        if "exec" not in self._user or self._key_pair or self._has_token_or_password():
            return False
        plugin = dict(self._user["exec"].value)
        if os.sep in plugin["command"]:  # A bare name is looked for on the PATH.
            folder = self._get_base_path(self._user.path)
            plugin["command"] = os.path.normpath(Path(folder, plugin["command"]))
        self._set_credentials(run_plugin(plugin, self._cluster_info_for_plugin()))
        return True

    def _set_credentials(self, credentials: Credentials) -> None:
        self.token = credentials.authorization
        self._key_pair, self._expires = credentials.key_pair, credentials.expires

    def _has_token_or_password(self) -> bool:
        """Return whether the user has credentials that kubectl prefers to any plugin."""
        return any(key in self._user for key in ("token", "tokenFile", "username"))

    def _named_kubeconfig_entry(self, kind: str, name: str | None) -> Obj:
        """Return the cluster, user or context of that name, or raise an error that lists all."""
        entries = self._config[f"{kind}s"]
        if entry := entries.get_with_name(name, safe=True):
            return dict(entry.value[kind])
        known = ", ".join(str(entry["name"]) for entry in entries.value) or "none"
        missing = f"no {kind} {name!r}" if name else f"no current {kind}"
        raise MlrackError(f"{self._origin} has {missing} (it has: {known}).", KUBECONFIG_REMEDY)

    def _server_url(self) -> SplitResult:
        server: str = self._cluster["server"]
        url = urlsplit(server if "://" in server else f"http://{server}")
        if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
            cause = f"The server in {self._origin} is not an http or https URL."
            raise MlrackError(cause, KUBECONFIG_REMEDY)
        return url

    def _read_pem(self, section: ConfigNode, key: str) -> bytes | None:
        return read_pem(section.value, key, self._get_base_path(section.path))

    def _read_key_pair(self) -> tuple[bytes, bytes] | None:
        if not (certificate := self._read_pem(self._user, "client-certificate")):
            return None
        if not (key := self._read_pem(self._user, "client-key")):
            cause = f"{self._origin} has a client certificate without its key."
            raise MlrackError(cause, KUBECONFIG_REMEDY)
        return certificate, key

    def _cluster_info_for_plugin(self) -> Obj:
        cluster = self._cluster.value
        info = {key: cluster[key] for key in _CLUSTER_FIELDS_FOR_PLUGINS if key in cluster}
        if authority := self._read_pem(self._cluster, "certificate-authority"):
            info["certificate-authority-data"] = base64.b64encode(authority).decode()
        extensions = {item["name"]: item.get("extension") for item in cluster.get("extensions", [])}
        return {**info, "config": extensions.get("client.authentication.k8s.io/exec")}


def _impersonation_headers(user: Obj, origin: str) -> Iterator[tuple[str, str]]:
    fields = [("User", user.get("as")), ("Uid", user.get("as-uid"))]
    fields += [("Group", group) for group in user.get("as-groups", [])]
    for key, values in user.get("as-user-extra", {}).items():
        fields += [(f"Extra-{quote(key, safe='')}", value) for value in values]
    for name, value in fields:
        if value and not (user.get("as") and value.isprintable()):
            cause = f"{origin} impersonates without a valid user in `as`."
            raise MlrackError(cause, KUBECONFIG_REMEDY)
        if value:
            yield f"Impersonate-{name}", value
