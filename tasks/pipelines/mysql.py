"""Whether Pipelines' MySQL is still starting. It has no readiness probe, so only its log tells."""

import re

from mlrack.errors import MlrackError
from mlrack.kube.client import Client
from mlrack.kube.objects import is_true, name_of
from mlrack.kube.pods import pods_of

from .data import NAMESPACE

# Far more than a start writes. If its beginning is not among them, it is long over.
_LOG_LINES = 500
_BEGUN = "Entrypoint script for MySQL Server"
# The server that sets up an empty folder is "ready" too, on port 0, and so is the X Plugin.
_SERVING = re.compile(r"ready for connections\.\s+Version: .* port: [1-9]")


def still_starting(client: Client) -> str:
    mysql = client.get("apps/v1", "Deployment", "mysql", NAMESPACE)
    for pod in pods_of(client, mysql) if mysql else ():
        if not is_true(pod, "Ready"):
            continue  # It may have crashed while it started.
        name = name_of(pod)
        try:
            log = client.logs(name, NAMESPACE, container="mysql", tail=_LOG_LINES)
        except MlrackError:
            continue
        if _BEGUN in log and not _SERVING.search(log):
            return f"MySQL in pod {name} is still setting up, upgrading or recovering its data"
    return ""
