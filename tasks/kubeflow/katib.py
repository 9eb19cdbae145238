"""Katib: hyperparameter searches, and the database of their results."""

from collections.abc import Iterator

from mlrack import preflight
from mlrack.component import ComponentLocation, JobKind, Rules
from mlrack.deploy import component, manifests
from mlrack.errors import Problem
from mlrack.kube.objects import named, select
from mlrack.settings.kubeflow import KATIB
from mlrack.site import Site
from mlrack.tasks.common.credentials import generate_once
from mlrack.tasks.common.mesh import MESH, NAMESPACE, serve
from mlrack.tasks.gpu_operator.placement import placed
from mlrack.tasks.pipelines import data

_CLAIM, _SECRET, _KEY = "katib-mysql", "katib-mysql-secrets", "MYSQL_ROOT_PASSWORD"


class _Rules(Rules):
    main = "katib-controller"
    job_kinds = (JobKind("kubeflow.org/", "Experiment"),)
    finalizers = ("update-prometheus-metrics", "clean-metrics-in-db")
    in_kubeflow = True
    runtime_objects = (named("v1", "Secret", "katib-webhook-cert", NAMESPACE),)


@component(
    KATIB,
    "Katib",
    sources=("katib",),
    switches=("katib_enabled", "kubeflow_enabled"),
    requires=MESH,
    rules=_Rules(),
    location=ComponentLocation(NAMESPACE, (_Rules.main,)),
)
def install(site: Site) -> None:
    objects = placed(site, manifests(site))
    for secret in select(objects, "Secret", _SECRET):
        generate_once(site, secret, [_KEY])
    for claim in select(objects, "PersistentVolumeClaim", _CLAIM):
        claim["spec"]["storageClassName"] = data.database_class(site)
    preflight.check(_problems, site)
    serve(site, objects)


def _problems(site: Site) -> Iterator[Problem]:
    if not site.live.get("v1", "PersistentVolumeClaim", _CLAIM, NAMESPACE):
        yield from data.check_new_claim(site, _CLAIM, data.database_class(site))
    elif not site.live.get("v1", "Secret", _SECRET, NAMESPACE):
        yield data.lost_keys(_SECRET, _CLAIM, [_KEY])
