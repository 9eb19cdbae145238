"""Parse the command line of a command that works on a site: INVENTORY, and the shared options."""

import json
import os
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from getpass import getpass
from pathlib import Path
from typing import Any

import click

from mlrack.deploy.session import CONFIG_OVERRIDES
from mlrack.errors import explain_os_errors
from mlrack.masking import register_secret
from mlrack.suggestions import OWN_INVENTORY, remember_site_folder

# Each of these options is short for --data with the key that it is named after.
_DATA_KEYS = ("kubeconfig", "kube_context", "ssh_user", "ssh_port", "ssh_key")


class SiteCommand(click.Command):
    """A command whose function takes `inventory` and `data`, as `open_run` does.

    INVENTORY is the first argument, and defaults to the current folder's inventory/.
    """

    def __init__(
        self,
        name: str,
        params: list[click.Parameter],
        needs_site: Callable[[Mapping[str, Any]], bool] = lambda _: True,
        **attributes: Any,
    ) -> None:
        """Add INVENTORY and the shared options to the command's own parameters.

        `needs_site` is given the parsed options. If it returns False, then `inventory` is None
        outside a site, and where --kubeconfig or --context stands in for INVENTORY.
        """
        self._needs_site = needs_site
        self._has_operands = any(isinstance(each, click.Argument) for each in params)
        inventory = click.Argument(["inventory"], required=False)
        shared = [*_site_options(), *self.host_options()]
        super().__init__(name, params=[inventory, *params, *shared], **attributes)

    def host_options(self) -> list[click.Option]:
        """Return those of pyinfra's options that say how to reach the hosts."""
        to_config: dict[str, Any] = {"expose_value": False, "callback": _override_pyinfra_config}
        return [
            click.Option(["--ssh-user"], metavar="NAME", help="Connect to the hosts as this user."),
            click.Option(["--ssh-port"], type=int, metavar="PORT", help="Connect to this port."),
            click.Option(["--ssh-key"], metavar="FILE", help="Connect with this private key."),
            click.Option(["--sudo"], is_flag=True, help="Use sudo for every command.", **to_config),
            click.Option(
                ["--same-sudo-password", "sudo_password"],
                is_flag=True,
                help="Ask once for the sudo password of all hosts.",
                **to_config,
            ),
            click.Option(
                ["--parallel"],
                type=click.IntRange(1),
                metavar="N",
                help="Work on at most N hosts at a time.",
                **to_config,
            ),
        ]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        typed, _, _ = self.make_parser(ctx).parse_args(list(args))
        if isinstance(folder := typed.get("chdir"), str):
            with explain_os_errors(f"Cannot enter {folder}", "Give --chdir a site's folder."):
                os.chdir(folder)
            remember_site_folder(folder)
        first = typed.get("inventory")
        is_given = isinstance(first, str) and (not self._has_operands or _names_inventory(first))
        rest = super().parse_args(ctx, args if is_given else [OWN_INVENTORY, *args])

        options = ctx.params
        given = {key: value for key in _DATA_KEYS if (value := options.pop(key, None)) is not None}
        if empty := [key for key, value in given.items() if value == ""]:
            raise click.UsageError(f"The option for {empty[0]} is empty.", ctx)
        # As JSON, a context that is called 1 or true stays text.
        options["data"] += tuple(f"{key}={json.dumps(value)}" for key, value in given.items())
        if is_given:
            return rest
        is_in_site = Path(OWN_INVENTORY).is_dir()
        if self._needs_site(options):
            if not is_in_site:
                cause = f"{Path.cwd()} is not a site: it has no {OWN_INVENTORY}/."
                remedy = "Run this in your site's folder, or give --chdir SITE or an INVENTORY."
                raise click.UsageError(f"{cause}\n{remedy} `mlrack init` makes a site.", ctx)
        elif not is_in_site or given.keys() & {"kubeconfig", "kube_context"}:
            options["inventory"] = None
        return rest


def _site_options() -> list[click.Option]:
    return [
        click.Option(
            ["--data"],
            multiple=True,
            metavar="KEY=VALUE",
            help="Set a setting for this run. May be given several times.",
        ),
        click.Option(["--kubeconfig"], metavar="FILE", help="Reach the cluster with this file."),
        click.Option(
            ["--context", "kube_context"], metavar="NAME", help="Use this context of that file."
        ),
        click.Option(
            ["--chdir"], metavar="SITE", expose_value=False, help="Enter this folder first."
        ),
    ]


def _override_pyinfra_config(context: click.Context, option: click.Parameter, value: Any) -> None:
    if value and option.name == "sudo_password":
        register_secret(value := getpass("sudo password: "))
    if value:
        context.meta.setdefault(CONFIG_OVERRIDES, {})[str(option.name).upper()] = value


def _names_inventory(word: str) -> bool:
    """Return whether a command's first argument is its INVENTORY, and not a node, team or folder.

    A missing or mistyped inventory counts too. It is then reported, and the command does not go on
    with the site's own.
    """
    path = Path(word)
    return (
        word in ("", "@local")
        or path.suffix in (".py", ".ini", ".yml", ".yaml")
        # Unlike Path.is_file, this does not raise for a folder that the user may not enter.
        or any(map(os.path.isfile, (path, path / "hosts.py")))
        or bool(get_close_matches(OWN_INVENTORY, path.parts[-2:], cutoff=0.8))
    )
