"""Sandboxes for tests, and ways to look at them."""

import json
import os
import time
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from mlrack.errors import MlrackError
from mlrack.paths import cache_dir
from mlrack.sandbox import Sandbox

CHECKOUT = Path(__file__).resolve().parents[2]
MIRROR = Path(os.environ.get("MLRACK_MIRROR") or CHECKOUT.parent / "shared" / "upstream")
_WRITES = {"create", "update", "patch", "delete", "deletecollection"}
# Questions that are asked by POST and store nothing.
_QUESTIONS = {"authorization.k8s.io", "authentication.k8s.io"}


class Sandboxes:
    """Makes sandboxes, each in an MLRACK_HOME of its own, and takes them all down."""

    def __init__(self, tmp_path_factory):
        self._folders = tmp_path_factory
        self._made = []

    def __call__(self, mixed_runtimes=True, **options):
        """A running sandbox. The options are those of `Sandbox.up`.

        gpu-1 runs cri-o and gpu-2 containerd, so that one snapshot serves the tests of both.
        """
        return self.unstarted().up(mixed_runtimes=mixed_runtimes, end_with_caller=True, **options)

    def unstarted(self):
        home = self._folders.mktemp("home")
        cache_dir().mkdir(parents=True, exist_ok=True)
        (home / "cache").symlink_to(cache_dir())
        self._made.append(Sandbox(home / "sandbox"))
        return self._made[-1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for sandbox in self._made:
            sandbox.down()


def eventually(check, timeout=120):
    """Call `check` until it is true, and give its value. A failed assert counts as false."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            value = check()
            assert value, f"still {value!r} after {timeout} s"
            return value
        except AssertionError:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.1)


def succeeds(call):
    """For `eventually`: the call's value, with an error for the user as a failed assert."""
    try:
        return call()
    except MlrackError as error:
        raise AssertionError(error.cause) from None


def mlrack_requests(sandbox):
    """The audit events of all requests by mlrack so far, oldest first."""
    lines = sandbox.audit_log.read_text().split("\n")[:-1] if sandbox.audit_log.exists() else []
    events = map(json.loads, lines)
    return [event for event in events if event.get("userAgent", "").startswith("mlrack/")]


def mlrack_writes(sandbox):
    """Every write that mlrack has tried, dry runs aside, as "verb path", oldest first."""
    writes = []
    for event in mlrack_requests(sandbox):
        address = urlsplit(event["requestURI"])
        asks = event.get("objectRef", {}).get("apiGroup") in _QUESTIONS
        if event["verb"] in _WRITES and not asks and "dryRun" not in parse_qs(address.query):
            writes.append(f"{event['verb']} {address.path}")
    return writes
