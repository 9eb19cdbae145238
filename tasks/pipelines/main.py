"""Kubeflow Pipelines, standalone."""

from mlrack import preflight
from mlrack.backup.pipelines import refuse_while_restoring
from mlrack.component import ComponentLocation, Ready
from mlrack.deploy import component, manifests, split_custom_resources
from mlrack.kube.objects import Obj, named, select
from mlrack.operations import kubernetes
from mlrack.preflight.neighbours import without_theirs
from mlrack.site import Site
from mlrack.tasks.common.editing import embedded_yaml
from mlrack.tasks.gpu_operator.placement import placed

from . import access, data
from .data import NAMESPACE
from .lifecycle import PipelinesRules
from .mysql import still_starting

_LOCATION = ComponentLocation(NAMESPACE, ("ml-pipeline", "workflow-controller"))


@component(
    "pipelines",
    "Pipelines",
    sources=("pipelines-cluster", "pipelines"),
    rules=PipelinesRules(),
    location=_LOCATION,
    notes=access.directions,
)
def install(site: Site) -> None:
    services, resources = split_custom_resources(_adjusted(site, placed(site, manifests(site))))
    preflight.check(data.check, site, services)
    preflight.check(refuse_while_restoring, site)
    preflight.check(access.check, site)
    kubernetes.apply("services", services)
    kubernetes.wait("it serves", Ready(slow_start=lambda: still_starting(site.cluster)))
    kubernetes.apply("custom resources", resources)


def _adjusted(site: Site, objects: list[Obj]) -> list[Obj]:
    objects = without_theirs(site, objects)
    with embedded_yaml(objects, "workflow-controller-configmap", "executor") as executor:
        executor.setdefault("securityContext", {"runAsNonRoot": True, "runAsUser": 1000})
    data.set_keys(site, objects)
    data.set_claims(site, objects)
    objects += access.entrances(site, objects)
    if select(objects, "NetworkPolicy", "default-allow-same-namespace"):
        objects += site.render("pipelines/network.yaml.j2", namespace=NAMESPACE)
    namespaces = site.settings.job_namespaces
    objects += [named("v1", "Namespace", name) for name in namespaces]
    return objects + runner_roles(site, namespaces)


def runner_roles(site: Site, namespaces: list[str]) -> list[Obj]:
    """Let pipelines submit training jobs in those namespaces."""
    return site.render("pipelines/runner.yaml.j2", namespaces=namespaces, home=NAMESPACE)
