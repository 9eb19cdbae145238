"""All components: the folders of tasks/, a site's own tasks, and `extra_components`."""

import importlib
import runpy
from functools import cache
from pathlib import Path

from mlrack.component import Component
from mlrack.errors import MlrackError
from mlrack.paths import TASKS
from mlrack.settings import Settings
from mlrack.settings.kubeflow import PARTS
from mlrack.settings.model import with_components

# A namespace that several components ship is labelled as the first one's. So that no label ever
# changes, this order is fixed, and further components follow by name.
_RELEASED = (
    *("gpu_operator", "nodes", "local_path", "volcano", "trainer_v1", "trainer_v2", "kueue"),
    *("teams", "logins", "shared_storage", "pipelines"),
)
#: What `@component` has made, by name.
declared: dict[str, Component] = {}


@cache
def packaged() -> tuple[str, ...]:
    names = sorted(main.parent.name for main in TASKS.glob("*/main.py"))
    for name in names:
        importlib.import_module(f"mlrack.tasks.{name}")
    return (*(name for name in names if name in declared), *PARTS)


def tasks() -> list[Component]:
    packaged()
    return [declared[name] for name in dict.fromkeys([*_RELEASED, *PARTS, *sorted(declared)])]


def settings_model() -> type[Settings]:
    return with_components(task.name for task in tasks() if task.name not in _RELEASED)


def components(settings: Settings) -> list[Component]:
    found = tasks()
    for path in settings.extra_components:
        for component in _defined_in(path):
            if component.name in (other.name for other in found):
                raise MlrackError(f"{path}: the name {component.name!r} is taken.", "Rename it.")
            found.append(component)
    return found


def extra_names(settings: Settings) -> list[str]:
    return [each.name for path in settings.extra_components for each in _defined_in(path)]


@cache
def _defined_in(path: Path) -> list[Component]:
    remedy = "Each of `extra_components` must define a Component with a `name` and a `title`."
    if not path.is_file():
        raise MlrackError(f"There is no file {path}.", remedy)
    module = f"mlrack_site_{path.stem}"
    classes = (
        v for v in runpy.run_path(str(path), run_name=module).values() if isinstance(v, type)
    )
    kinds = [kind for kind in classes if issubclass(kind, Component) and kind.__module__ == module]
    if not kinds or not all(hasattr(kind, "name") and hasattr(kind, "title") for kind in kinds):
        raise MlrackError(f"{path} defines no complete component.", remedy)
    return [kind() for kind in kinds]
