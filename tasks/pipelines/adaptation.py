"""Fit Kubeflow Pipelines to the cluster's DNS domain, its CPUs and a lack of internet."""

from collections.abc import Iterable

from mlrack.errors import Problem
from mlrack.kube.objects import Obj, ensure_dict, of_kind
from mlrack.pins import major_minor
from mlrack.preflight.assumptions import require_default_domain
from mlrack.registry.access import has_bundled_images
from mlrack.site import Site
from mlrack.stack.architecture import AMD64, ARCHITECTURE, has_other_architectures
from mlrack.stack.dns_domain import DEFAULT_DOMAIN, cluster_domain
from mlrack.tasks.common.editing import edit_config_map_yaml

_DEAD_PROXY = "http://127.0.0.1:9"


def adapt_to_cluster(site: Site, objects: list[Obj]) -> None:
    if (domain := cluster_domain(site)) != DEFAULT_DOMAIN:
        for config in of_kind(objects, "ConfigMap", "pipeline-install-config"):
            # The UI reads this key, and appends it to a Service's name and namespace.
            ensure_dict(config, "data").setdefault("CLUSTER_DOMAIN", f".svc.{domain}")
    if _minor_version(site) < (2, 17) and has_other_architectures(site):
        # Every step runs the launcher, which was built for amd64 alone.
        with edit_config_map_yaml(
            objects, "workflow-controller-configmap", "workflowDefaults"
        ) as defaults:
            ensure_dict(defaults, "spec", "nodeSelector").setdefault(ARCHITECTURE, AMD64)
    if has_bundled_images(site):
        _keep_cache_deployer_offline(objects)


def _keep_cache_deployer_offline(objects: list[Obj]) -> None:
    """Make the cache deployer's download of kubectl fail at once, so that it uses its own.

    Behind a firewall that drops packets, it would wait for minutes at every start. Its curl reads
    this variable, and its kubectl does not.
    """
    for deployer in of_kind(objects, "Deployment", "cache-deployer-deployment"):
        container = deployer["spec"]["template"]["spec"]["containers"][0]
        container["env"] = [*container.get("env", []), {"name": "ALL_PROXY", "value": _DEAD_PROXY}]


def dns_domain_problems(site: Site) -> Iterable[Problem]:
    if _minor_version(site) >= (2, 16):
        return ()
    program = f"Pipelines {site.settings.version_of('pipelines')}"
    return require_default_domain(site, "pipelines", program, 'set stack_release = "2026.08"')


def _minor_version(site: Site) -> tuple[int, ...]:
    """Return Pipelines' minor version. One that is not a number counts as the newest."""
    return major_minor(site.settings.version_of("pipelines")) or (99,)
