"""Make the commands that messages suggest work on the same cluster as the run that prints them.

A message writes a command between backticks, in the manual's plain form: `mlrack doctor`, or
`pyinfra inventory cluster.py`. Errors, warnings and doctor's findings pass through
`complete_commands`, which adds the inventory and the options that chose this run's cluster.
"""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

OWN_INVENTORY = "inventory"
#: The settings that choose a cluster, each with the option that sets it.
CLUSTER_OPTIONS = {"kubeconfig": "--kubeconfig", "kube_context": "--context"}
#: How this process was told which cluster to work on: the value of each option, and "inventory".
CHOSEN: dict[str, str] = {}

# These are the words that come before the inventory. `init` and `sandbox` take none.
_START = re.compile(
    r"mlrack (?!init|sandbox)(?:(?:cluster|node|team) )?[a-z]+|pyinfra(?= inventory )"
)


def remember_site_folder(folder: str | None) -> None:
    """Note the folder that --chdir has named, if it was given."""
    if folder:
        CHOSEN["--chdir"] = folder


def remember_inventory(inventory: str, data: Mapping[str, Any]) -> None:
    """Note the run's inventory, and the kubeconfig and context that the command line has set."""
    if Path(inventory) not in (Path(OWN_INVENTORY), Path(OWN_INVENTORY, "hosts.py")):
        CHOSEN["inventory"] = inventory
    CHOSEN.update({flag: str(data[key]) for key, flag in CLUSTER_OPTIONS.items() if data.get(key)})


def complete_commands(text: str) -> str:
    """Return a message with this run's inventory and options added to each command it suggests."""
    return re.sub(r"`([^`\n]+)`", lambda quoted: f"`{complete_command(quoted[1])}`", text)


def complete_command(command: str) -> str:
    """Return the command line with this run's inventory and options, unless it has them already."""
    if not (CHOSEN and (start := _START.match(command))):
        return command
    plain, rest = start[0], command[start.end() :]
    inventory, flags = CHOSEN.get("inventory"), ["--chdir", *CLUSTER_OPTIONS.values()]
    if plain == "pyinfra":  # It always names an inventory, and lacks kubectl's options.
        inventory, flags = inventory or OWN_INVENTORY, ["--chdir"]
        rest = rest.removeprefix(f" {OWN_INVENTORY}")
    options = [word for flag in flags if flag in CHOSEN for word in (flag, CHOSEN[flag])]
    completed = f"{plain} {shlex.join(filter(None, [inventory, *options]))}"
    return command if f"{command} ".startswith(f"{completed} ") else completed + rest
