"""Merges kubeconfig files with the official client, corrected where it differs from kubectl."""

import base64
import json
import os
from pathlib import Path

import yaml
from kubernetes.config.kube_config import ConfigNode, FileOrData, KubeConfigMerger

from mlrack.errors import MlrackError, explain_os_errors
from mlrack.kube.api.connection import KUBECONFIG_REMEDY
from mlrack.kube.objects import Obj
from mlrack.masking import register_secrets_in

_KINDS = ("cluster", "user", "context")


class MergedKubeconfig(KubeConfigMerger):  # type: ignore[misc]
    """The files of a list such as KUBECONFIG, merged. The first file to set a name wins."""

    def __init__(self, paths: str = "") -> None:
        self._merged: Obj = {f"{kind}s": [] for kind in _KINDS}
        super().__init__("")
        self.config_merged = ConfigNode("kubeconfig", self._merged)
        self._load_config_from_file_path(paths)
        if not self.paths and (first := paths.strip(os.pathsep).partition(os.pathsep)[0]):
            self.load_config(first)  # No file exists, and this reports why.

    def load_config(self, path: str) -> None:
        """Merge one file.

        The client's own method lets the last `current-context` win, so it can choose another
        cluster than kubectl. It also refuses an empty file, and JSON that is indented with tabs.
        """
        file = Path(path).expanduser().absolute()
        self.add(read_kubeconfig_file(file), str(file))

    def add(self, config: Obj, path: str | None = None) -> None:
        """Merge a parsed kubeconfig. Its relative file names start from the folder of `path`."""
        for kind in _KINDS:
            entries = [
                {"name": entry["name"], kind: _without_empty_fields(entry.get(kind) or {})}
                for entry in config.get(f"{kind}s") or []
                if entry.get("name")
            ]
            self._merge(f"{kind}s", entries, path)
        if not self._merged.get("current-context"):
            self._merged["current-context"] = config.get("current-context")


class _DatesAsTextYamlLoader(yaml.SafeLoader):
    """A YAML loader that reads a name such as 2026-01-31 as text, as kubectl does."""


_DatesAsTextYamlLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_kubeconfig_file(file: Path) -> Obj:
    """Return the parsed content of one kubeconfig file."""
    with explain_os_errors(f"Cannot read {file}", KUBECONFIG_REMEDY):
        return parse_kubeconfig_content(file.read_bytes(), str(file))


def parse_kubeconfig_content(content: bytes, origin: str) -> Obj:
    """Parse a kubeconfig in YAML or JSON. An error names `origin`, and never quotes the content."""
    try:
        try:
            config = json.loads(content)  # YAML would refuse its tabs.
        except ValueError:
            config = next(yaml.load_all(content, _DatesAsTextYamlLoader), None) or {}
    except (yaml.YAMLError, RecursionError):
        config = None  # The parser's message quotes the line, which may hold a key.
    if not isinstance(config, dict) or not all(
        isinstance(entries := config.get(f"{kind}s") or [], list)
        and all(isinstance(e, dict) and isinstance(e.get(kind) or {}, dict) for e in entries)
        for kind in _KINDS
    ):
        raise MlrackError(f"{origin} is not a kubeconfig.", KUBECONFIG_REMEDY)
    register_secrets_in(config)
    return config


def read_pem(section: Obj, key: str, folder: str = "") -> bytes | None:
    """Return the PEM in a section's `KEY-data` field, or else in the file that `KEY` names."""
    encoded = FileOrData(_without_empty_fields(section), key, file_base_path=folder).as_data()
    return base64.b64decode(encoded) if encoded else None


def _without_empty_fields(section: Obj) -> Obj:
    """Drop empty fields, which kubectl takes for absent and the client takes for set."""
    return {key: value for key, value in section.items() if value}
