"""The `oidc` auth provider: an ID token in the kubeconfig, renewed at its issuer."""

import base64
import json
import ssl
import time
import urllib.request
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import quote_plus, urlencode

import yaml

from mlrack.errors import MlrackError, explained
from mlrack.kube.kubeconfig import load, pem
from mlrack.kube.login import Proof, basic, bearer
from mlrack.kube.objects import Obj

_EARLY_SECONDS = 10
_REMEDY = "Log in anew, until `kubectl get nodes` works with this kubeconfig."


def oidc_proof(file: Path, user: str) -> Proof:
    """The file is read each time, since kubectl may have renewed the tokens meanwhile."""
    config = load(file)
    entry = next(entry for entry in config["users"] if entry.get("name") == user)
    provider = entry["user"]["auth-provider"]["config"]
    if _expiry(provider.get("id-token") or "") < time.time():
        if not provider.get("refresh-token"):
            raise MlrackError(f"{file} has no valid id-token, and no refresh-token.", _REMEDY)
        # A refresh token often serves once. Were the new one not kept, kubectl would be locked out.
        failure = f"Cannot keep renewed tokens in {file}"
        with explained(failure, "Make it writable."), file.open("r+") as kept:
            provider.update(_renew(provider))
            kept.write(yaml.safe_dump(config))
            kept.truncate()
    token = provider["id-token"]
    return Proof(bearer(token, str(file)), expires=_expiry(token))


def _expiry(token: str) -> float:
    with suppress(ValueError, LookupError, TypeError):
        claims = json.loads(base64.urlsafe_b64decode(f"{token.split('.')[1]}=="))
        return float(claims["exp"]) - _EARLY_SECONDS
    return 0


def _renew(provider: Obj) -> dict[str, str]:
    issuer = provider["idp-issuer-url"].rstrip("/")
    client, secret = provider["client-id"], provider.get("client-secret") or ""
    grant = {"grant_type": "refresh_token", "refresh_token": provider["refresh-token"]}

    def ask(url: str, form: Obj | None = None, **headers: str) -> Obj:
        request = urllib.request.Request(url, urlencode(form).encode() if form else None, headers)
        with urllib.request.urlopen(request, timeout=30, context=tls) as response:
            return dict(json.load(response))

    try:
        authority = pem(provider, "idp-certificate-authority")
        tls = ssl.create_default_context(cadata=authority.decode() if authority else None)
        endpoint = ask(f"{issuer}/.well-known/openid-configuration")["token_endpoint"]
        try:
            login = basic(quote_plus(client), quote_plus(secret))
            answer = ask(endpoint, grant, Authorization=login)
        except HTTPError:  # Issuers differ in where they want the client's name.
            answer = ask(endpoint, {**grant, "client_id": client, "client_secret": secret})
        renewed = answer.get("refresh_token") or provider["refresh-token"]
        return {"id-token": answer["id_token"], "refresh-token": renewed}
    except (OSError, HTTPException, ValueError, KeyError, TypeError) as error:
        reason = error if isinstance(error, OSError) else "its answer holds none"
        raise MlrackError(f"{issuer} gave no new ID token: {reason}.", _REMEDY) from None
