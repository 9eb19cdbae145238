"""Run shell scripts on a host, and write or remove files there."""

import os
import shlex
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from pyinfra.api.host import Host

from mlrack.errors import MlrackError
from mlrack.facts.shell import ScriptOutput, run_as_root
from mlrack.kube.changes import Change, FieldChange


@cache
def read_packaged_script(name: str) -> str:
    return Path(__file__).with_name(name).read_text()


def run_script(host: Host, script: str, *arguments: str) -> ScriptOutput:
    """Run a script as root, with the functions of prelude.sh."""
    # The timeout allows for a package manager, or for the initramfs of several kernels.
    return run_as_root(
        host, f"{read_packaged_script('prelude.sh')}\n{script}", *arguments, timeout=1200
    )


def run_script_or_raise(host: Host, goal: str, script: str, *arguments: str) -> None:
    if not (output := run_script(host, script, *arguments)).ok:
        raise MlrackError(
            f"Could not {goal} on {host.name}: {output.stderr_summary.rstrip('.')}.",
            "Fix that on the host. A new run goes on from here.",
        )


def flatten_keys_and_values(values: Mapping[str, object]) -> list[str]:
    """Flatten a mapping into alternating keys and values, as arguments for a script."""
    return [str(word) for item in values.items() for word in item]


def drop_in_name_sorting_after(other: str, suffix: str) -> str:
    """Return a name for mlrack's drop-in file that sorts after `other`, and so overrides it."""
    names = (f"99{suffix}", f"zz{suffix}", f"{other}{suffix}")
    return next(name for name in names if os.fsencode(name) > os.fsencode(other))


def file_edits(present: Mapping[str, str], wanted: Mapping[str, str]) -> dict[str, str]:
    """Map each path that must change to its new text, or to "" if the file must be removed.

    Writes come before removals, so that a setting never lapses in between.
    """
    writes = {path: text for path, text in wanted.items() if present.get(path) != text}
    return {**writes, **{path: "" for path in present if path not in wanted}}


def file_edit_commands(edits: Mapping[str, str]) -> list[str]:
    """Return a shell command for each edit, for a script that `run_script` runs."""
    return [
        shlex.join(["write", path, text] if text else ["rm", "-f", "--", path])
        for path, text in edits.items()
    ]


def edit_files(host: Host, edits: Mapping[str, str]) -> None:
    if edits:
        script = " && ".join(file_edit_commands(edits))
        run_script_or_raise(host, f"change {', '.join(edits)}", script)


def file_changes(
    present: Mapping[str, str], edits: Mapping[str, str], *fields: FieldChange
) -> list[Change]:
    return [
        Change("change" if path in present else "create", path, fields)
        if text
        else Change("delete", path)
        for path, text in edits.items()
    ]
