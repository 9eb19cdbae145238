"""A component of a site's own. Copy both files beside your deploy.py, and set:

extra_components = ["components/notebook.py"]

It is then planned, repaired, pruned and uninstalled like the others.
"""

from pathlib import Path

from mlrack.component import Component
from mlrack.kube.objects import Obj
from mlrack.site import Site


class Notebook(Component):
    name = "notebook"
    title = "Lab notebook"

    def objects(self, site: Site) -> list[Obj]:
        template = Path(__file__).with_name("notebook.yaml.j2")
        return site.render(template, image="quay.io/jupyter/minimal-notebook:2025-03-14")

    def notes(self, site: Site) -> list[str]:
        return ["Notebook: kubectl -n notebook port-forward deploy/notebook 8888"]
