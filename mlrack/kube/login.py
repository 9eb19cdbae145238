"""What proves who the user is, kept until it expires or the server turns it down."""

import base64
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from mlrack.errors import MlrackError


@dataclass(frozen=True, repr=False)
class Proof:
    #: The value of the Authorization header.
    authorization: str = ""
    #: A client certificate and its key, as PEM.
    pair: tuple[bytes, bytes] | None = None
    #: In seconds since 1970.
    expires: float = math.inf


class Login:
    def __init__(self, obtain: Callable[[], Proof] = Proof) -> None:
        self._obtain = obtain
        self._proof: Proof | None = None
        self._lock = threading.Lock()  # Parallel requests must not each ask for a password.

    def proof(self, refused: Proof | None = None) -> Proof:
        with self._lock:
            if not self._proof or self._proof is refused or self._proof.expires < time.time():
                self._proof = self._obtain()
            return self._proof


def bearer(token: str, origin: str) -> str:
    token = token.strip()
    if not (token and token.isprintable()):
        raise MlrackError(f"The token from {origin} is empty, or is not one line.", "Log in anew.")
    return f"Bearer {token}"


def basic(user: str, password: str) -> str:
    return f"Basic {base64.b64encode(f'{user}:{password}'.encode()).decode()}"
