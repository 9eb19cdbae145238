"""The Profile controller, PodDefaults and the dashboard."""

import json

from mlrack.component import ComponentLocation, Rules
from mlrack.deploy import component, manifests
from mlrack.kube.gates import Probe
from mlrack.kube.objects import Obj, named, select
from mlrack.operations import kubernetes
from mlrack.settings.kubeflow import DASHBOARD
from mlrack.site import Site
from mlrack.stack.kubeflow import PROFILE_API
from mlrack.tasks.common.mesh import MESH, NAMESPACE, serve
from mlrack.tasks.gpu_operator.placement import placed


class _Rules(Rules):
    main = "profiles-deployment"
    finalizers = ("profile-finalizer",)
    in_kubeflow = True
    runtime_objects = (named("v1", "Secret", "poddefaults-webhook-certs", NAMESPACE),)


@component(
    DASHBOARD,
    "Kubeflow's dashboard",
    sources=("dashboard", "profiles", "poddefaults"),
    switches=("kubeflow_enabled",),
    requires=MESH,
    rules=_Rules(),
    location=ComponentLocation(NAMESPACE, (_Rules.main, "dashboard"), ("Profile",)),
)
def install(site: Site) -> None:
    objects = placed(site, manifests(site))
    _trim_menu(site, objects)
    unlimited = named(PROFILE_API, "Profile", "mlrack-probe")
    unlimited["spec"] = {"owner": {"kind": "User", "name": "mlrack:probe"}}
    kubernetes.apply("rules for Profiles", site.render("kubeflow/profiles.yaml.j2"))
    kubernetes.wait("the rules hold", Probe(unlimited, denied=True))
    serve(site, objects)


def _trim_menu(site: Site, objects: list[Obj]) -> None:
    apps = {"/katib/": "katib", "/pipeline/": "pipelines"}
    absent = tuple(path for path, name in apps.items() if not site.enabled(name))

    def is_dead(entry: Obj) -> bool:
        return any(each.get("link", "").startswith(absent) for each in entry.get("items", [entry]))

    for config in select(objects, "ConfigMap", "dashboard-config"):
        menus = json.loads(config["data"]["links"])
        kept = {name: [each for each in menus[name] if not is_dead(each)] for name in menus}
        config["data"]["links"] = json.dumps(kept, indent=2)
