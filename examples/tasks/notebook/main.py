"""A component of a site's own. Copy this folder to tasks/ beside your deploy.py, and there:

    from tasks import notebook

    notebook.install()

It is then planned, repaired, pruned and uninstalled like the others.
"""

from pathlib import Path

from mlrack.deploy import component
from mlrack.operations import kubernetes
from mlrack.site import Site

IMAGE = "quay.io/jupyter/minimal-notebook:2025-03-14"


def directions(site: Site) -> list[str]:
    return ["Notebook: kubectl -n notebook port-forward deploy/notebook 8888"]


@component("notebook", "Lab notebook", notes=directions)
def install(site: Site) -> None:
    objects = site.render(Path(__file__).with_name("notebook.yaml.j2"), image=IMAGE)
    kubernetes.apply("server", objects)
    kubernetes.wait("it serves", kubernetes.READY)
