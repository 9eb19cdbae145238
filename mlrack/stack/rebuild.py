"""Remove the components' controllers and services for a rebuild, but no data, policy or access.

What goes is the Deployments and StatefulSets, with the objects that serve them alone. Every other
kind stays, so no job, queue, quota, policy or member's role ever goes. The webhook configurations
stay too: while a webhook is away, the API server refuses what it would have seen. DaemonSets stay
because they serve the pods that run on their nodes.
"""

from collections.abc import Iterator
from dataclasses import replace

from mlrack.component import Step, unfinished_pods
from mlrack.kube.apply import apply
from mlrack.kube.changes import Change
from mlrack.kube.gates import ObjectsDeletedGate
from mlrack.kube.heads import read_objects_metadata
from mlrack.kube.names import CREATE_ONLY, KEEP, WORKLOADS
from mlrack.kube.objects import (
    Obj,
    Ref,
    annotations,
    dig,
    is_condition_true,
    labels,
    name_of,
    service_selects,
)
from mlrack.kube.ownership import is_managed_by_mlrack
from mlrack.kube.parallel import parallel_map
from mlrack.kube.pods import workload_of
from mlrack.kube.restarts import configs_read_by_pod_spec
from mlrack.kube.selectors import selector_matches_labels
from mlrack.site import Site
from mlrack.stack.render import ComponentStack, RenderedComponent
from mlrack.stack.stranded import why_data_is_unreachable

_RBAC = "rbac.authorization.k8s.io"
_PROGRAMS = ("Deployment", "StatefulSet")
_BINDINGS = ("ClusterRoleBinding", "RoleBinding")
_SUPPORTING_KINDS = ("ConfigMap", "Secret", "Service", "ServiceAccount", "ClusterRole", "Role")
# The platform is down meanwhile, so the pods get far less than `wait_timeout` to stop.
_STOP_SECONDS = 120


def plan_shows_unready_workload(changes: list[Change]) -> bool:
    """Return whether a component's planned changes show a missing workload or a pending wait.

    A killed run can leave a component in that state.
    """
    kinds = {change.subject.partition("/")[0] for change in changes if change.action == "create"}
    return bool(kinds & WORKLOADS) or any(change.action == "wait" for change in changes)


def reasons_not_to_rebuild(
    stack: ComponentStack, rendered: RenderedComponent, changes: list[Change]
) -> Iterator[str]:
    """Yield the reasons why `mlrack rebuild` must not take the component down.

    A component is taken down only if it runs now in the form that the deploy will recreate.
    """
    site, refs = stack.site, set(map(Ref.of, rendered.objects()))
    yield from rendered.component.rules.reasons_to_skip_rebuild(site)
    yield from filter(None, [why_data_is_unreachable(site, rendered.component.name)])
    if plan_shows_unready_workload(changes):
        yield "some of its workloads are missing or not ready"
    if any(field.path.endswith(".image") for change in changes for field in change.fields):
        yield "it gets images that have not run here yet"
    if any(any(stack.ignored_fields(ref)) for ref in refs):
        yield "the fields that `ignore_fields` names would be lost"
    ready = (node for node in site.nodes if is_condition_true(node, "Ready"))
    takes_pods = {name_of(node) for node in ready if not dig(node, "spec", "unschedulable")}
    for pod in unfinished_pods(site):
        workload, node = workload_of(pod), pod["spec"].get("nodeName")
        if workload and workload.kind in _PROGRAMS and workload in refs and node not in takes_pods:
            yield f"{workload} runs on {node}, which takes no new pods"


def has_deployment_or_stateful_set(rendered: RenderedComponent) -> bool:
    return any(obj["kind"] in _PROGRAMS for obj in rendered.objects())


class RemoveWorkloadsStep(Step):
    """A step of a rebuild that deletes the selected components' Deployments and StatefulSets.

    mlrack's record of installed objects still lists them.
    """

    name = "Remove the components"

    def __init__(self, stack: ComponentStack) -> None:
        self._stack, self._site = stack, stack.site
        self._wanted = {Ref.of(obj): obj for obj in stack.objects()}
        self._removed: list[Ref] = []

    def plan(self) -> list[Change]:
        return [Change("delete", str(ref)) for group in self._deletion_groups() for ref in group]

    def execute(self) -> None:
        client, (api_services, programs, supporting) = self._site.cluster, self._deletion_groups()
        pods = [pod for pod in unfinished_pods(self._site) if workload_of(pod) in programs]
        self._removed = [*api_services, *programs, *supporting]
        parallel_map(client.delete, api_services.values())
        parallel_map(client.delete, programs.values())
        # Wait for the pods: they need their RBAC rights to stop cleanly, and a database must not
        # start beside its old pod.
        waiter = self._site.waiter
        replace(waiter, timeout=min(waiter.timeout, _STOP_SECONDS)).wait([ObjectsDeletedGate(pods)])
        parallel_map(client.delete, supporting.values())
        client.discovery.clear_cache()

    def recreate_removed_objects(self) -> None:
        """Recreate the objects that a rebuild removed, if its deploy stopped early."""
        present = read_objects_metadata(self._site.cluster, self._removed)
        if missing := [self._wanted[ref] for ref in self._removed if ref not in present]:
            self._site.before_write()
            self._site.progress(f"Putting back {len(missing)} objects that the rebuild removed")
            apply(self._stack.planner, missing, self._site.waiter)

    def _deletion_groups(self) -> list[dict[Ref, Obj]]:
        """Return what a rebuild deletes, in order: APIServices, workloads and what they use."""
        live = self._removable_objects()
        wanted = {ref: self._wanted[ref] for ref in live}
        programs = {ref: obj for ref, obj in wanted.items() if ref.kind in _PROGRAMS}
        homes = {ref.namespace for ref in programs}
        pods = (p for p in unfinished_pods(self._site) if Ref.of(p).namespace in homes)
        staying = [pod for pod in pods if workload_of(pod) not in programs]
        supporting = _objects_used_by(list(programs.values()), wanted) - _objects_used_by(
            staying, wanted
        )
        supporting &= wanted.keys()
        supporting |= _rbac_exclusive_to_accounts(self._site, supporting, wanted)
        api_services = [
            ref for ref, obj in wanted.items() if _api_service_backend(obj) in supporting
        ]
        groups = (api_services, programs, sorted(supporting))
        return [{ref: live[ref] for ref in group} for group in groups]

    def _removable_objects(self) -> dict[Ref, Obj]:
        stack, kinds = self._stack, {*_PROGRAMS, *_BINDINGS, *_SUPPORTING_KINDS, "APIService"}
        others = (part for part in stack.parts if not stack.is_selected(part.component.name))
        shared = {Ref.of(obj) for part in others for obj in part.objects()}
        refs = (ref for ref in self._wanted if ref.kind in kinds and ref not in shared)
        return {
            ref: head
            for ref, head in read_objects_metadata(self._site.cluster, refs).items()
            if is_managed_by_mlrack(head) and _can_recreate_without_loss(self._wanted[ref], head)
        }


def _can_recreate_without_loss(desired: Obj, live_metadata: Obj) -> bool:
    marks = annotations(live_metadata) | annotations(desired)
    claims = dig(desired, "spec", "persistentVolumeClaimRetentionPolicy", "whenDeleted")
    return not (
        "true" in (marks.get(KEEP), marks.get(CREATE_ONLY))
        or claims == "Delete"
        # An object that a finalizer holds could not be created again.
        or live_metadata["metadata"].get("finalizers")
        # An externally exposed Service would be recreated with other ports or another address.
        or dig(desired, "spec", "type") in ("NodePort", "LoadBalancer")
    )


def _objects_used_by(workloads: list[Obj], desired: dict[Ref, Obj]) -> set[Ref]:
    """Return the Services, ServiceAccounts, ConfigMaps and Secrets of these pods or workloads."""
    services = {ref: obj for ref, obj in desired.items() if ref.kind == "Service"}
    used = set()
    for user in workloads:
        spec, home = dig(user, "spec", "template", default=user)["spec"], Ref.of(user).namespace
        used |= configs_read_by_pod_spec(spec, home)
        used.add(Ref("", "ServiceAccount", home, spec.get("serviceAccountName", "")))
        used.update(ref for ref, service in services.items() if service_selects(service, user))
    return used


def _rbac_exclusive_to_accounts(
    site: Site, accounts: set[Ref], desired: dict[Ref, Obj]
) -> set[Ref]:
    """Return the RBAC bindings and roles that only these ServiceAccounts use."""
    roles: dict[bool, set[Ref]] = {True: set(), False: set()}
    bindings = set()
    for binding in (obj for kind in _BINDINGS for obj in site.live.list(f"{_RBAC}/v1", kind)):
        ref, role = Ref.of(binding), binding["roleRef"]
        subjects = {
            Ref("", subject["kind"], subject.get("namespace") or ref.namespace, subject["name"])
            for subject in binding.get("subjects") or []
        }
        if goes := ref in desired and bool(subjects) and subjects <= accounts:
            bindings.add(ref)
        home = ref.namespace if role["kind"] == "Role" else ""
        roles[goes].add(Ref(_RBAC, role["kind"], home, role["name"]))
    gathering = [
        selector
        for role in site.live.list(f"{_RBAC}/v1", "ClusterRole")
        for selector in dig(role, "aggregationRule", "clusterRoleSelectors", default=[])
    ]
    return bindings | {
        ref
        for ref in (roles[True] - roles[False]) & desired.keys()
        if "aggregationRule" not in desired[ref]
        and not any(
            selector_matches_labels(selector, labels(desired[ref])) for selector in gathering
        )
    }


def _api_service_backend(obj: Obj) -> Ref | None:
    service = dig(obj, "spec", "service") if obj["kind"] == "APIService" else None
    return Ref("", "Service", service["namespace"], service["name"]) if service else None
