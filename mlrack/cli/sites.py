"""Open a site for the commands that also work without an inventory, from the user's kubeconfig."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import click

from mlrack.deploy.session import open_run, parse_data_options
from mlrack.kube.client import Client
from mlrack.masking import mask_text
from mlrack.settings import Settings, load_settings
from mlrack.site import Site


@contextmanager
def open_site(inventory: str | None, data_options: tuple[str, ...]) -> Iterator[Site]:
    if inventory is None:
        yield site_from_default_kubeconfig(data_options)
    else:
        with open_run(inventory, data_options, connect_hosts=False) as run:
            yield run.site


def site_from_default_kubeconfig(data_options: tuple[str, ...]) -> Site:
    """Return a site for the cluster that the user's kubectl would use, and say which that is."""
    kubectls = os.environ.get("KUBECONFIG") or "~/.kube/config"
    settings = load_settings({"kubeconfig": kubectls, **parse_data_options(data_options)})
    client = Client.from_kubeconfig(file := str(settings.kubeconfig), settings.kube_context)
    click.echo(mask_text(f"Using the cluster at {client.transport.server}, from {file}."), err=True)
    return Site(settings, client)


def kubeconfig_namespace(settings: Settings) -> str:
    """Return the namespace that kubectl would use: the context's own, or else `default`."""
    from mlrack.kube.api.kubeconfig import read_kubeconfig  # This module is slow to import.

    file, context = settings.kubeconfig, settings.kube_context
    return (file and read_kubeconfig(file, context).namespace) or "default"
