"""Prints docs/settings.md from the model. `make docs` writes it, and a test compares the two."""

import ast
import inspect
import json
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, SecretStr
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from mlrack.settings.core import ComponentSettings, CoreSettings
from mlrack.settings.model import Settings
from mlrack.settings.sources import Origin
from mlrack.settings.types import Model

_HEAD = """\
# Settings

<!-- Written by `make docs` from the classes in mlrack/settings. Edit those. -->

Put settings in `group_data/all.py`, or give them for one run with `--data KEY=VALUE`. On the
command line, lists and tables are JSON, and `false`, `False` and `no` agree. Relative paths start
from the folder that you run the command in.

A wrong value or an unknown key stops the run before any write. Keys that start with `_` or `ssh_`
are pyinfra's, and those that start with `site_` are left to you. Only `gpu_driver`,
`gpu_driver_version`, `gpu_sharing` and the settings under [Hosts](#hosts) may
[differ between hosts](nodes.md#settings-for-a-group).
"""
_COMPONENTS = """\
## Components

`C` is one of {names}. [Sources](sources.md) has the forms of the last three.

| Setting | Type | Default | Meaning |
|---|---|---|---|
| `C_enabled` | true or false | `true` | Switching it off removes it, but never its data. |
| `C_version` | text | | An upstream tag, in place of the release's. |
| `C_source` | [Origin](#origin), or a list | | Where its objects come from, in place of the pin. |
| `C_values` | table or path | | Its chart's values. |
| `C_patches` | list of tables or paths | | Changes to its objects. |
"""
_TITLES = {
    "CoreSettings": "Cluster and release",
    "GpuSettings": "GPUs",
    "HostSettings": "Hosts",
    "QueueSettings": "Queues",
    "TeamSettings": "Teams and logins",
    "StorageSettings": "Storage",
    "PipelinesSettings": "Pipelines",
    "KubeflowSettings": "Kubeflow",
    "MonitoringSettings": "Monitoring",
    "LifecycleSettings": "Adoption, upgrades and reports",
    "VerifySettings": "Verification",
}
_PLAIN = {bool: "true or false", int: "number", str: "text", SecretStr: "text", Path: "path"}


def page() -> str:
    nested: list[type[BaseModel]] = [Origin]
    parts = [_HEAD]
    for section in Settings.__bases__:
        if section is ComponentSettings:
            parts.append(_section("##", CoreSettings, nested))
            names = [key for key in ComponentSettings.model_fields if key.endswith("_enabled")]
            listed = ", ".join(f"`{name.removesuffix('_enabled')}`" for name in names)
            parts.append(_COMPONENTS.format(names=listed))
        elif issubclass(section, BaseModel):
            parts.append(_section("##", section, nested))
    parts.append("## Tables inside settings\n")
    parts += (_section("###", model, nested) for model in nested)  # It grows as it is read.
    return "\n".join(parts)


def _section(level: str, model: type[BaseModel], nested: list[type[BaseModel]]) -> str:
    model.model_rebuild()
    meanings = dict(_docstrings(model))
    title = _TITLES[model.__name__] if level == "##" else model.__name__
    lines = [f"{level} {title}", "", "| Setting | Type | Default | Meaning |", "|---|---|---|---|"]
    for name, field in model.model_fields.items():
        if name not in meanings:
            raise ValueError(f"{model.__name__}.{name} has no docstring.")
        kinds = " or ".join(dict.fromkeys(_kinds(field.annotation, nested)))
        meaning = " ".join(meanings[name].split())
        lines.append(f"| `{field.alias or name}` | {kinds} | {_default(field)} | {meaning} |")
    return "\n".join([*lines, ""])


def _docstrings(model: type[BaseModel]) -> Iterator[tuple[str, str]]:
    """Of its fields. pydantic could collect them, but would do so in every run."""
    for base in (base for base in reversed(model.__mro__) if issubclass(base, Model)):
        for pair in pairwise(ast.walk(ast.parse(inspect.getsource(base)))):
            match pair:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    yield name, text


def _kinds(annotation: Any, nested: list[type[BaseModel]]) -> Iterator[str]:
    origin, args = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        yield from _kinds(args[0], nested)
    elif origin in (Union, UnionType):
        yield from (kind for arg in args if arg is not NoneType for kind in _kinds(arg, nested))
    elif origin is Literal:
        yield from (f"`{arg}`" for arg in args)
    elif origin in (list, tuple):
        yield "list of " + " or ".join(_kinds(args[0], nested))
    elif origin is dict:
        yield "table"
    elif annotation in _PLAIN:
        yield _PLAIN[annotation]
    else:
        nested += [] if annotation in nested else [annotation]
        yield f"[{annotation.__name__}](#{annotation.__name__.lower()})"


def _default(field: FieldInfo) -> str:
    """Empty where there is none, and for tables, whose meaning describes theirs."""
    if field.is_required():
        return "required"
    value = to_jsonable_python(field.get_default(call_default_factory=True))
    return "" if value is None or isinstance(value, dict | list) else f"`{json.dumps(value)}`"


if __name__ == "__main__":
    print(page(), end="")
