"""A command in a pod's container, with its input and output as streams."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from urllib.parse import urlencode

from websocket import WebSocketException

from mlrack.errors import MlrackError
from mlrack.kube.client import Client
from mlrack.kube.display import one_line
from mlrack.kube.objects import Obj, Ref
from mlrack.kube.transport import ApiError

# Each message begins with its channel's number. Only this version can end the input.
_PROTOCOL = "v5.channel.k8s.io"
_STDIN, _STDOUT, _STDERR, _STATUS, _CLOSE = b"\0", b"\1", b"\2", b"\3", b"\xff"
_KEPT_STDERR = 2000


class Failed(MlrackError):
    """The command could not be run, did not exit with 0, or was cut off."""


def run(
    client: Client,
    pod: Obj,
    container: str,
    command: Sequence[str],
    stdin: Iterable[bytes],
    silence: float,
) -> Iterator[bytes]:
    """Its output, which is read once all input is sent. It may be quiet for `silence` seconds."""
    ref = Ref.of(pod)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), "true")
    query = urlencode({"container": container, "command": command, **streams}, doseq=True)
    path = f"/api/v1/namespaces/{ref.namespace}/pods/{ref.name}/exec?{query}"
    said = status = b""
    try:
        with client.transport.websocket(path, _PROTOCOL) as channels:
            channels.settimeout(silence)
            for chunk in stdin:  # Its own errors are the caller's.
                with _connected(ref):
                    channels.send_binary(_STDIN + chunk)
            with _connected(ref):
                channels.send_binary(_CLOSE + _STDIN)
                while not status and isinstance(message := channels.recv(), bytes):
                    channel, content = message[:1], message[1:]
                    if channel == _STDOUT:
                        yield content
                    elif channel == _STDERR:
                        said = (said + content)[:_KEPT_STDERR]
                    elif channel == _STATUS:
                        status = content
    except ApiError as error:
        raise Failed(
            f"Cannot run a command in {ref}: {error.cause}",
            "That needs the right to create pods/exec, and a node that runs containers.",
        ) from None
    ending = json.loads(status) if status else {"message": "the connection was closed"}
    if ending.get("status") != "Success":
        reason = one_line(said.decode(errors="replace") or ending.get("message", ""))
        raise Failed(f"A command failed in {ref}: {reason}", "Mend that, and run again.")


@contextmanager
def _connected(pod: Ref) -> Iterator[None]:
    try:
        yield
    except (OSError, WebSocketException) as error:
        raise Failed(f"The connection to {pod} was lost: {error}", "Run again.") from None
