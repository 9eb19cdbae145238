"""Tiny manifests that stand in for upstream's, under the names that an installer relies on."""

from mlrack.paths import TASKS


def standin_settings() -> dict[str, str]:
    """The settings that take every component from its stand-in."""
    return {f"{path.parent.name}_source": str(path) for path in TASKS.glob("*/standin.yaml")}
