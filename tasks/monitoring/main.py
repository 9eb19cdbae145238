"""Install kube-prometheus (Prometheus, Alertmanager, Grafana) with mlrack's monitors and alerts."""

from collections.abc import Iterator

from mlrack import preflight
from mlrack.component import LifecycleRules
from mlrack.deploy import component, manifests, split_custom_resources
from mlrack.errors import Problem, warning_problem
from mlrack.kube.gates import ConditionTrueGate
from mlrack.kube.objects import Obj, Ref, dig, labels, namespace_of, object_stub
from mlrack.kube.selectors import selector_matches_labels
from mlrack.operations import kubernetes
from mlrack.operations.kubernetes import READY
from mlrack.preflight.neighbours import warn_existing_install_is_used
from mlrack.settings.monitoring import MONITORING_NAMESPACE as NAMESPACE
from mlrack.site import Site
from mlrack.tasks.common.prometheus import (
    API,
    foreign_operator,
    foreign_prometheus,
    labels_matching_selector,
)

from . import queries
from .stack import ADMIN, SERVERS, adapt_kube_prometheus_manifests, check_prometheus_storage_class

#: The namespace that Prometheus scrapes for each component.
_SCRAPED = {"gpu_operator": "gpu-operator", "kueue": "kueue-system", "volcano": "volcano-system"}


class _MonitoringLifecycleRules(LifecycleRules):
    main = "prometheus-operator"
    # The GPU Operator creates these ServiceMonitors whenever it finds their CRD. Left in place,
    # they would block the removal of that CRD.
    runtime_objects = tuple(
        object_stub(API, "ServiceMonitor", name, "gpu-operator")
        for name in ("gpu-operator", "nvidia-dcgm-exporter")
    )


def _grafana_access_instructions(site: Site) -> Iterator[str]:
    if not foreign_operator(site):
        forward = f"kubectl -n {NAMESPACE} port-forward service/grafana 3000"
        yield (
            f"Grafana (administrators only): run `{forward}`, then open http://localhost:3000. "
            f"The Secret {NAMESPACE}/{ADMIN} has the password of admin."
        )


@component(
    "monitoring",
    "Monitoring",
    sources=("monitoring-crds", "monitoring"),
    rules=_MonitoringLifecycleRules(),
    notes=_grafana_access_instructions,
    warn_if_unlisted=True,
)
def install(site: Site) -> None:
    if operator := foreign_operator(site):
        warn_existing_install_is_used("Prometheus Operator", Ref.of(operator))
        preflight.check(_check_prometheus_selectors, site)
        kubernetes.apply(
            "monitors and rules",
            _service_monitors_and_alerts(site, foreign_prometheus(site) or operator),
        )
        return
    services, resources = split_custom_resources(
        adapt_kube_prometheus_manifests(site, manifests(site))
    )
    servers = [obj for obj in resources if obj["kind"] in SERVERS]
    prometheus = next((obj for obj in servers if obj["kind"] == "Prometheus"), services[-1])
    preflight.check(check_prometheus_storage_class, site)
    kubernetes.apply("services", services)
    kubernetes.wait("it serves", READY)
    kubernetes.apply(
        "servers, monitors and rules", resources + _service_monitors_and_alerts(site, prometheus)
    )
    kubernetes.wait("the servers are available", ConditionTrueGate(servers, "Available"))


def _service_monitors_and_alerts(site: Site, prometheus: Obj) -> list[Obj]:
    """Return mlrack's ServiceMonitors and alert rules.

    They go in the namespace of the given Prometheus, which looks there by default.
    """
    home = namespace_of(prometheus)
    monitors = site.render(
        "monitoring/monitors.yaml.j2",
        namespace=home,
        labels=labels_matching_selector(site, "serviceMonitorSelector"),
        scraped={name: namespace for name, namespace in _SCRAPED.items() if site.is_enabled(name)},
        account=dig(prometheus, "spec", "serviceAccountName"),
    )
    marks = labels_matching_selector(site, "ruleSelector")
    return monitors + site.render(
        "monitoring/alerts.yaml.j2", namespace=home, labels=marks, q=queries
    )


def _check_prometheus_selectors(site: Site) -> Iterator[Problem]:
    if not (prometheus := foreign_prometheus(site)):
        cause = "The cluster's Prometheus Operator runs no Prometheus, so nothing is scraped."
        yield warning_problem("monitoring", cause, "Create a Prometheus for it, and deploy again.")
        return
    spec, home = prometheus["spec"], namespace_of(prometheus)
    wanted = [("rule", home), ("serviceMonitor", home)]
    wanted += [("serviceMonitor", _SCRAPED["gpu_operator"])] * site.is_enabled("gpu_operator")
    for kind, namespace in wanted:
        marks = labels(site.namespaces.get(namespace))
        # The namespace may not exist yet.
        marks = marks or {"kubernetes.io/metadata.name": namespace}
        where = f"{kind}NamespaceSelector"
        looks_there = (
            selector_matches_labels(spec[where], marks) if where in spec else namespace == home
        )
        if not looks_there or f"{kind}Selector" not in spec:
            cause = f"{Ref.of(prometheus)} takes no {kind}s from {namespace}, where mlrack's are."
            yield warning_problem("monitoring", cause, f"Widen its {kind}Selector or {where}.")
