"""Edits that several components make to upstream's objects."""

from collections.abc import Iterator
from contextlib import contextmanager

import yaml

from mlrack.kube.objects import Obj, ensure, select

PRIVILEGED = {"pod-security.kubernetes.io/enforce": "privileged"}


@contextmanager
def embedded_yaml(objects: list[Obj], config_map: str, key: str) -> Iterator[Obj]:
    """Edit the YAML under a ConfigMap's key. Its text stays as it is unless something changed."""
    found = select(objects, "ConfigMap", config_map)
    data = ensure(found[0], "data") if found else {}
    before, document = (yaml.load(data.get(key, ""), yaml.CSafeLoader) or {} for _ in range(2))
    yield document
    if document != before:
        data[key] = yaml.safe_dump(document, sort_keys=False)
