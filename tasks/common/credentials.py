"""Keys that are generated once, and from then on read from the cluster."""

import base64
import secrets
from collections.abc import Iterable

from mlrack.kube.names import CREATE_ONLY, KEEP
from mlrack.kube.objects import Obj, dig, ensure, name_of, namespace_of
from mlrack.site import Site


def generate_once(site: Site, secret: Obj, keys: Iterable[str]) -> None:
    """Gives the Secret the data that it has in the cluster, or else new values under these keys."""
    ensure(secret, "metadata", "annotations").update({KEEP: "true", CREATE_ONLY: "true"})
    data = ensure(secret, "data")
    data |= {key: encoded(str(text)) for key, text in secret.pop("stringData", {}).items()}
    if live := site.live.get("v1", "Secret", name_of(secret), namespace_of(secret)):
        secret["data"] = dict(live.get("data", {}))
    else:
        # Hexadecimal, since upstream pastes them into shell commands and connection strings.
        data |= {key: encoded(secrets.token_hex(16)) for key in keys}


def encoded(value: str | bytes) -> str:
    return base64.b64encode(value.encode() if isinstance(value, str) else value).decode()


def decoded(secret: Obj | None, key: str) -> bytes:
    """Empty where there is none."""
    return base64.b64decode(dig(secret, "data", key, default=""))
