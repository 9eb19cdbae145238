"""The sandbox as a pyinfra inventory."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from mlrack.paths import cache_dir
from mlrack.pins import RELEASES, SOURCES
from mlrack.sandbox.cluster import Sandbox
from mlrack.sandbox.hosts import host_tree, inventory_hosts
from mlrack.sandbox.nodes import address_of
from mlrack.sandbox.standins import standin_settings
from mlrack.sandbox.state import Node
from mlrack.sources import resolve

Hosts = list[str | tuple[str, dict[str, Any]]]

_STAND_INS = """\
********************************************************************************
THIS IS A REHEARSAL ON STAND-INS, not on the components' real manifests.
There is no mirror, the cache is empty, and GitHub cannot be reached.
Connect to the internet, or set MLRACK_MIRROR, to rehearse on the real ones.
********************************************************************************"""
_NO_HOSTS = "Host steps are skipped: this machine allows no user namespaces to isolate them in."


class Groups(NamedTuple):
    #: With the settings. In `all` they yield to group_data and to --data.
    all: tuple[Hosts, dict[str, Any]]
    control_plane: Hosts
    gpu_nodes: Hosts
    workers: Hosts


def sandbox_groups(inventory_file: str) -> Groups:
    """The inventory's groups. Starts the sandbox if it is down."""
    sandbox = Sandbox()
    if not sandbox.running:
        print(f"Starting the sandbox in {sandbox.folder}.", file=sys.stderr, flush=True)
        sandbox.up()
    site = Path(inventory_file).resolve().parent.parent
    settings = {"kubeconfig": str(sandbox.kubeconfig), **source_settings(site)}
    settings["pipelines_storage_class"] = "local-path"  # A rehearsal has no data to lose.
    nodes = sandbox.nodes
    entries = _hosts(sandbox, nodes)
    if entries is None:
        print(_NO_HOSTS, file=sys.stderr)
        return Groups((["@local"], settings), [], [], [])
    groups = Groups((list(entries.values()), settings), [], [], [])
    for name, node in nodes.items():
        if node.control_plane:
            groups.control_plane.append(entries[name])
        else:
            (groups.gpu_nodes if node.gpus else groups.workers).append(entries[name])
    return groups


def source_settings(site: Path) -> dict[str, str]:
    """Where the manifests come from: upstream's wherever they can be had, else stand-ins."""
    if os.environ.get("MLRACK_MIRROR"):
        return {}
    if (mirror := site.parent / "shared" / "upstream").is_dir():
        return {"mirror": str(mirror)}
    if any(map(_is_cached, RELEASES.values())) or _names_a_mirror(site) or _reaches_upstream():
        return {}
    print(_STAND_INS, file=sys.stderr)
    return standin_settings()


def _hosts(sandbox: Sandbox, nodes: dict[str, Node]) -> dict[str, Any] | None:
    entries = inventory_hosts(
        sandbox.folder,
        {name: node.runtime for name, node in nodes.items()},
        {name for name, node in nodes.items() if node.gpus},
        {name: address_of(name) for name in nodes},
    )
    for name in entries or ():
        _fit_gpus(sandbox, name, nodes[name].gpus)
    return entries


def _fit_gpus(sandbox: Sandbox, name: str, count: int) -> None:
    """A host comes with one GPU. Give it as many as its node has, once."""
    tree = host_tree(sandbox.folder, name)
    mark, devices = "/etc/stand-ins/gpus", "/sys/bus/pci/devices"
    if count > 1 and not tree.path(mark).exists():
        for slot in range(7, 6 + count):
            for file in ("vendor", "device", "class"):
                content = tree.read(f"{devices}/0000:00:06.0/{file}")
                tree.write(f"{devices}/0000:00:{slot:02x}.0/{file}", content)
        tree.write(mark, f"{count}\n")


def _is_cached(release: dict[str, str]) -> bool:
    return all(
        (cache_dir() / "sources" / f"{wanted.key}.json").exists()
        for component, version in release.items()
        for wanted in resolve([component.replace("_", "-")], version, None, None)
    )


def _names_a_mirror(site: Path) -> bool:
    # pyinfra reads group_data and --data only after the inventory, so look at them as text.
    files = [*site.glob("group_data/*.py"), *Path.cwd().glob("group_data/*.py")]
    texts = [*sys.argv, *(file.read_text(errors="replace") for file in files)]
    return any(re.search(r"^(--data=)?mirror\s*=(?!\s*None)", text, re.M) for text in texts)


def _reaches_upstream() -> bool:
    try:
        subprocess.run(
            ["git", "ls-remote", SOURCES["local-path"]["git"], "HEAD"],
            env={**os.environ, "GIT_TERMINAL_PROMPT": "0"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=10,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return False
    return True
