"""Set cri-o's `hooks_dir` through a drop-in, so that nobody else's file is edited."""

import posixpath
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pyinfra.api.host import Host
from pyinfra.api.operation import operation

from mlrack.errors import MlrackError
from mlrack.facts import CrioConfig, HostFacts, read_facts
from mlrack.facts.crio import OWN_SUFFIX, effective_hooks_dir, is_mlrack_drop_in
from mlrack.kube.changes import Change, FieldChange
from mlrack.operations import services
from mlrack.operations.host_change import (
    Commands,
    HostChange,
    commands_for_host_plan,
    one_host_at_a_time,
)
from mlrack.operations.scripts import (
    drop_in_name_sorting_after,
    edit_files,
    file_changes,
    file_edits,
)
from mlrack.templating import render_text

#: The folders in which the GPU Operator puts its hook, depending on the operator's version.
HOOK_FOLDERS = ("/usr/share/containers/oci/hooks.d", "/run/containers/oci/hooks.d")


@operation()
def hooks_dir(
    folders: Sequence[str] = HOOK_FOLDERS, after_restart: Callable[[], None] = lambda: None
) -> Commands:
    """Make cri-o read hooks from `folders`, besides the folders that it reads already.

    cri-o is restarted only if that list changes, and on one host at a time. With no folders,
    mlrack's drop-in is removed. A host that does not run cri-o is left alone. `after_restart` is
    called once cri-o is back, or by the next run if this run is killed before that.
    """
    yield from commands_for_host_plan(lambda facts: plan_hooks_dir(facts, folders, after_restart))


def plan_hooks_dir(
    facts: HostFacts,
    folders: Sequence[str] = HOOK_FOLDERS,
    after_restart: Callable[[], None] = lambda: None,
) -> HostChange | None:
    def apply(host: Host) -> None:
        with one_host_at_a_time(host):
            # Read again: the merge must not undo an edit that was made since the plan.
            if not (due := _needed_hooks_dir_changes(now := read_facts(host), folders)):
                return
            if due.restart:
                services.edit_files_and_restart(host, "crio", due.edits, due.check)
            else:
                edit_files(host, due.edits)
        if due.restart or services.is_post_restart_work_pending(now, "crio"):
            after_restart()
            services.clear_post_restart_marker(host, "crio")

    due = _needed_hooks_dir_changes(facts, folders)
    return HostChange(due.changes, apply) if due else None


@dataclass(frozen=True)
class _HooksDirChanges:
    edits: dict[str, str]
    restart: bool
    check: list[str]
    changes: list[Change]


def _needed_hooks_dir_changes(facts: HostFacts, folders: Sequence[str]) -> _HooksDirChanges | None:
    if (crio := facts.crio) is None:
        return None
    folder = crio.drop_in_folder
    present = {
        path: text for path, text in facts.own_files.items() if is_mlrack_drop_in(path, folder)
    }
    owed = services.is_restart_pending(facts, "crio")
    follow_up = services.is_post_restart_work_pending(facts, "crio")
    if not (folders or present or owed or follow_up):
        return None
    merged, wanted = merged_hooks_dir_and_drop_in(crio, folders)
    edits = file_edits(present, wanted)
    # A stopped cri-o reads the files when it starts, and starting it is left to whoever stopped it.
    restart = owed or (merged != crio.hooks_dir and facts.runtime_active is not False)
    if restart and crio.cannot_start:
        missing = ", ".join(sorted(set(crio.missing_programs.values())))
        raise MlrackError(
            f"cri-o needs a restart, but would not start again without {missing}.",
            "Install it, or correct `runtime_path` and `monitor_path` in cri-o's configuration.",
        )
    field = FieldChange("hooks_dir", list(crio.hooks_dir), list(merged))
    changes = file_changes(present, edits, field)
    if restart:
        changes.append(Change("restart", "crio", note="left from an earlier run" if owed else ""))
    elif follow_up:
        changes.append(
            Change("run", "crio", note="the steps that were left undone after its last restart")
        )
    check = ["crio", "--config", crio.config_path, "--config-dir", folder, "config"]
    if not any(file.path == crio.config_path for file in crio.files):
        check[2] = ""  # cri-o tolerates a missing config file only if --config is empty.
    return _HooksDirChanges(edits, restart, check, changes) if changes else None


def merged_hooks_dir_and_drop_in(
    crio: CrioConfig, folders: Sequence[str]
) -> tuple[tuple[str, ...], dict[str, str]]:
    """Return cri-o's new `hooks_dir` list, and the drop-in file that sets it, if one is needed.

    The merge starts from the list that would apply without mlrack's drop-in, because that drop-in
    overrides every earlier list.
    """
    others = [file for file in crio.files if not is_mlrack_drop_in(file.path, crio.drop_in_folder)]
    if broken := next((file for file in others if file.error), None):
        raise MlrackError(
            f"cri-o cannot use {broken.path}: {broken.error}.",
            "Fix the file, or move it out of cri-o's folders: cri-o reads backup copies too.",
        )
    base = crio.hooks_dir if crio.hooks_dir_forced else effective_hooks_dir(others)
    known = {posixpath.normpath(folder) for folder in base}
    missing = [name for name in dict.fromkeys(folders) if posixpath.normpath(name) not in known]
    if not missing:
        return base, {}
    if crio.hooks_dir_forced:
        raise MlrackError(
            "cri-o is started with --hooks-dir or CONTAINER_HOOKS_DIR, which no file overrides.",
            f"Add {' and '.join(missing)} there, or remove that option from its unit.",
        )
    prefix = f"{crio.drop_in_folder}/"
    setting = (file.path for file in others if file.hooks_dir is not None)
    rivals = [p.removeprefix(prefix).partition("/")[0] for p in setting if p.startswith(prefix)]
    merged = (*base, *missing)
    path = prefix + drop_in_name_sorting_after(rivals[-1] if rivals else "", OWN_SUFFIX)
    return merged, {path: render_text("hosts/crio-hooks.conf.j2", folders=merged)}
