"""Reads kubeconfig files, and finds a context's cluster and user in them, as kubectl does."""

import base64
import json
import os
from pathlib import Path
from typing import NamedTuple

import yaml

from mlrack.errors import MlrackError, explained
from mlrack.kube.objects import Obj, dig

FILE_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")
REMEDY = "Check the `kubeconfig` and `kube_context` settings."
_KINDS = ("cluster", "user", "context")


class Context(NamedTuple):
    cluster: Obj
    user: Obj
    user_name: str = ""
    #: The file that has the user.
    user_file: Path = Path()
    namespace: str = ""


class _Loader(yaml.SafeLoader):
    """To kubectl, a name such as 2026-01-31 is text."""


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_context(paths: str | Path, name: str | None) -> Context:
    """From a file, or several joined as in KUBECONFIG, where the first to set a name wins."""
    merged: Obj = {f"{kind}s": [] for kind in _KINDS}
    files = [Path(path).expanduser().absolute() for path in str(paths).split(os.pathsep) if path]
    for file in [file for file in files if os.access(file, os.F_OK)] or files:
        config = load(file)
        for kind in _KINDS:
            for entry in config.get(f"{kind}s") or []:
                _resolve_paths(entry.get(kind) or {}, file.parent)
                merged[f"{kind}s"].append({**entry, "file": file})
        merged["current-context"] = merged.get("current-context") or config.get("current-context")
    return context_of(merged, name, str(paths))


def load(file: Path) -> Obj:
    with explained(f"Cannot read {file}", REMEDY):
        return parse(file.read_bytes(), str(file))


def parse(content: bytes, origin: str) -> Obj:
    try:
        try:
            config = json.loads(content)  # YAML would refuse its tabs.
        except ValueError:
            config = next(yaml.load_all(content, _Loader), None) or {}
    except (yaml.YAMLError, RecursionError):
        config = None  # The parser's message quotes the line, which may hold a key.
    if not isinstance(config, dict) or not all(
        isinstance(entries := config.get(f"{kind}s") or [], list)
        and all(isinstance(e, dict) and isinstance(e.get(kind) or {}, dict) for e in entries)
        for kind in _KINDS
    ):
        raise MlrackError(f"{origin} is not a kubeconfig.", REMEDY)
    return config


def context_of(config: Obj, name: str | None, origin: str) -> Context:
    def named(kind: str, name: str | None) -> Obj:
        entries: list[Obj] = config.get(f"{kind}s") or []
        if found := next((entry for entry in entries if entry.get("name") == name), None):
            return found
        known = ", ".join(str(entry.get("name")) for entry in entries) or "none"
        missing = f"no {kind} {name!r}" if name else f"no current {kind}"
        raise MlrackError(f"{origin} has {missing} (it has: {known}).", REMEDY)

    name = name or config.get("current-context")
    chosen = named("context", name).get("context") or {}
    cluster = named("cluster", chosen.get("cluster")).get("cluster") or {}
    if not cluster.get("server"):
        raise MlrackError(f"{origin} names no server for context {name!r}.", REMEDY)
    namespace = str(chosen.get("namespace") or "")
    if not chosen.get("user"):
        return Context(cluster, {}, namespace=namespace)
    user = named("user", chosen["user"])
    file = user.get("file", Path())
    return Context(cluster, user.get("user") or {}, user["name"], file, namespace)


def pem(section: Obj, key: str) -> bytes | None:
    """What is embedded under that key, or else is in the file that it names."""
    if section.get(f"{key}-data"):
        return base64.b64decode(section[f"{key}-data"])
    return Path(section[key]).read_bytes() if section.get(key) else None


def _resolve_paths(body: Obj, folder: Path) -> None:
    for key in FILE_KEYS:
        if body.get(key):
            body[key] = os.path.normpath(folder / str(body[key]))
    # A bare name is looked for on the PATH.
    if os.sep in (command := str(dig(body, "exec", "command"))):
        body["exec"]["command"] = os.path.normpath(folder / command)
