"""Which versions make up a release, and the commit and digest that each source is pinned to."""

import json
import re
from pathlib import Path
from typing import Any

from mlrack.paths import TASKS

#: Release -> component -> version. The newest release comes first.
RELEASES: dict[str, dict[str, str]] = {}
#: Name -> how the source is rendered, and under "versions" its pins, oldest first.
SOURCES: dict[str, dict[str, Any]] = {}
#: Source -> the file that pins it.
FILES: dict[str, Path] = {}

for _file in sorted(TASKS.glob("*/pins.json")):
    _pins = json.loads(_file.read_bytes())
    for _release, _version in _pins.get("releases", {}).items():
        RELEASES.setdefault(_release, {})[_file.parent.name] = _version
    SOURCES |= _pins["sources"]
    FILES |= dict.fromkeys(_pins["sources"], _file)


def versions(name: str) -> list[str]:
    """The pinned versions of a source, oldest first."""
    return list(SOURCES[name]["versions"])


def numbers(version: str) -> tuple[int, ...]:
    """(2, 17, 0) for v2.17.0. Empty for a branch or the like."""
    match = re.match(r"v?(\d+\.\d+(\.\d+)?)", version)
    return tuple(map(int, match[1].split("."))) if match else ()


def minor(version: str) -> tuple[int, ...]:
    return numbers(version)[:2]


def trainer_fits_kueue(trainer: str, kueue: str) -> bool:
    """Kueue starts a TrainJob through a field that Trainer 2.2 replaced and Kueue 0.17 followed."""
    unknown = not minor(trainer) or not minor(kueue)
    return unknown or (minor(trainer) >= (2, 2)) == (minor(kueue) >= (0, 17))
