"""Define the `mlrack` command. A subcommand is imported only when it runs, so help is fast."""

import importlib
import sys

import click

from mlrack import __version__
from mlrack.errors import MlrackError
from mlrack.interpreter import tune_interpreter

_COMMANDS = {
    "deploy": "Install the platform, or bring it in line with the settings.",
    "plan": "Show what a deploy would change.",
    "verify": "Test that the platform works.",
    "doctor": "Say why something does not work.",
    "status": "Show who holds the GPUs, and who waits.",
    "usage": "Show GPU hours and utilisation by team.",
    "kubeconfig": "Write a kubeconfig for a member, a team or everyone.",
    "team": "List the teams, or delete what a removed team has left.",
    "uninstall": "Remove the platform, and keep its data.",
    "rebuild": "Check, back up, uninstall, deploy and verify.",
    "node": "Drain a node, return it, reboot it, or retire it.",
    "cluster": "Reset a cluster that cluster.py made, or recover it.",
    "history": "List the last runs that changed something or failed.",
    "backup": "Back up the platform's data and credentials.",
    "restore": "Restore a backup.",
    "render": "Print the Kubernetes objects that a deploy applies.",
    "images": "List the container images that the platform needs.",
    "bundle": "Write a mirror, for a deploy without internet.",
    "init": "Make a site: the folder that describes your cluster.",
    "sandbox": "Run a local cluster with simulated nodes.",
}
_WITHOUT_PYINFRA = ("init", "sandbox")
# These commands report a result with exit status 2, so their usage errors exit with 1.
_ANSWER_WITH_2 = ("plan", "doctor")


class _LazyCommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        if cmd_name not in _WITHOUT_PYINFRA:
            tune_interpreter()
            from gevent import monkey

            monkey.patch_all()  # pyinfra needs this, before anything imports ssl.

            from mlrack.interrupts import route_ctrl_c_to_main_greenlet

            route_ctrl_c_to_main_greenlet()
        command: click.Command = importlib.import_module(f"mlrack.cli.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            if ctx.invoked_subcommand in _ANSWER_WITH_2:
                error.show()
                sys.exit(1)
            raise
        except MlrackError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="mlrack")
def main() -> None:
    """Install and look after a GPU training platform.

    Run the commands in your site's folder. INVENTORY defaults to its inventory/.
    """
