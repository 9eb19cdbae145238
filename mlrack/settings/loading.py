"""Reads the settings from pyinfra's host data, and says all that is wrong with them at once."""

import difflib
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from mlrack.errors import Problem, ProblemsError
from mlrack.kube.masking import mask_message
from mlrack.settings.hosts import HostSettings
from mlrack.settings.model import CHECKS, Settings

# pyinfra's own arguments, its connectors' data, and the prefix left to the site's own keys.
_NOT_OURS = ("_", "ssh_", "sandbox_", "site_")
_REMEDY = "Correct it in group_data, the inventory or --data; docs/settings.md describes it."


def load_settings(data: Mapping[str, Any], model: type[Settings] = Settings) -> Settings:
    """Raises ProblemsError."""
    ours = _ours(data)
    problems = [_unknown(key) for key in ours if key not in model.model_fields]
    try:
        settings = model(**{k: v for k, v in ours.items() if k in model.model_fields})
    except ValidationError as error:
        raise ProblemsError([*problems, *map(_problem, error.errors())]) from None
    problems += [problem for check in CHECKS for problem in check(settings)]
    if problems:
        raise ProblemsError(problems)
    return settings


def load_site_settings(
    hosts: Mapping[str, Mapping[str, Any]],
    shared: Mapping[str, Any],
    model: type[Settings] = Settings,
) -> tuple[Settings, dict[str, Settings]]:
    """The cluster's settings, and each host's. `shared` is the data that all hosts have.

    A cluster-wide setting may be given for some hosts only, but not with two values.
    """
    merged, origin, problems = _ours(shared), dict[str, str](), []
    for name, data in hosts.items():
        for key, value in _ours(data).items():
            if key in HostSettings.model_fields or (key in shared and shared[key] == value):
                continue
            if origin.setdefault(key, name) != name and merged[key] != value:
                cause = f"It holds for the whole cluster, but {origin[key]} and others disagree."
                problems.append(Problem(key, cause, "Set it once, in group_data/all.py."))
            merged[key] = value
    if problems:
        raise ProblemsError(problems)
    settings = load_settings(merged, model)
    per_host = {}
    for name, data in hosts.items():
        own = {key: value for key, value in data.items() if key in HostSettings.model_fields}
        try:
            per_host[name] = settings.model_copy(update=dict(HostSettings(**own)))
        except ValidationError as error:
            problems += [_problem(details, f" of {name}") for details in error.errors()]
    if problems:
        raise ProblemsError(problems)
    return settings, per_host


def _ours(data: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in data.items() if not key.startswith(_NOT_OURS)}


def _unknown(key: str) -> Problem:
    close = difflib.get_close_matches(key.lower().replace("-", "_"), Settings.model_fields, n=1)
    remedy = "See docs/settings.md. Start keys of your own with `site_`."
    remedy = f"Did you mean `{close[0]}`?" if close else remedy
    return Problem(key, "There is no such setting.", remedy)


def _problem(details: ErrorDetails, suffix: str = "") -> Problem:
    # The location also names the branches of unions, which users never wrote.
    parts = [part for part in details["loc"] if "[" not in str(part)]
    subject = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts)
    cause = details["msg"].removeprefix("Value error, ").replace("Input should", "It should")
    cause = mask_message(cause, {subject: details["input"]})
    cause = cause[0].upper() + cause[1:] + ("" if cause.endswith((".", "?")) else ".")
    return Problem((subject.lstrip(".") or "settings") + suffix, cause, _REMEDY)
