"""Find components that are absent or stopped, and objects that are missing or stuck."""

from collections.abc import Iterator

from mlrack.charts.revision import revision_secret
from mlrack.doctor.expectations import DEPLOYMENT_BREAKS, EXPECTED_OBJECTS, FINALIZERS
from mlrack.doctor.finding import Finding, rule
from mlrack.doctor.layout import find_deployment_by_name, platform_namespaces
from mlrack.doctor.snapshot import ClusterSnapshot, qualified_name
from mlrack.doctor.troubled_pods import controller_name_of, pods_with_matching_messages
from mlrack.kube.api.transport import ApiError
from mlrack.kube.names import COMPONENT, DATA
from mlrack.kube.objects import Obj, Ref, dig, labels, name_of, namespace_of
from mlrack.kube.parallel import parallel_map
from mlrack.kube.pods import why_pod_is_not_ready

#: Seconds that a deletion may take while its controller runs.
_DELETING = 120
#: Other rules report these kinds, a deploy would not bring their data back, or they end and go.
_NOT_LOOKED_FOR = DATA | {"Deployment", "Job", "Pod"}


def _expected_deployments(cluster: ClusterSnapshot) -> Iterator[tuple[str, str, Obj | None]]:
    """Yield the component, full name and live object (or None) of each expected Deployment."""
    record = cluster.record
    for name in filter(cluster.enabled, cluster.components):
        entry = record.components.get(name)
        refs = [ref for ref in entry.objects if ref.kind == "Deployment"] if entry else []
        found = {str(ref): cluster.find("Deployment", ref.name, ref.namespace) for ref in refs}
        if not found and (home := cluster.component_locations.get(name)):
            prefix = f"Deployment/{home.namespace}/"
            found = {
                prefix + each: find_deployment_by_name(cluster, each) for each in home.controllers
            }
        for text, deployment in found.items():
            yield name, qualified_name(deployment) if deployment else text, deployment


def _subjects_broken_by_outage(
    cluster: ClusterSnapshot, component: str, deployment: str
) -> list[str]:
    _, namespace, name = deployment.split("/")
    home = cluster.component_locations.get(component)
    essential = not home or name in home.controllers
    return [
        deployment,
        f"controllers in {namespace}",
        *([component] if essential else []),
        *(broken for breaks in DEPLOYMENT_BREAKS for broken in breaks(name)),
    ]


@rule("component-missing", rank=500)
def find_missing_components(cluster: ClusterSnapshot) -> Iterator[Finding]:
    absent: dict[str, list[str]] = {name: [] for name in cluster.component_locations}
    for name, text, deployment in _expected_deployments(cluster):
        absent.setdefault(name, []).extend([] if deployment else [text])
    for name, deployments in absent.items():
        home = cluster.component_locations.get(name)
        kinds = [kind for kind in (home.kinds if home else ()) if not cluster.serves(kind)]
        if deployments or kinds:
            yield Finding(
                cluster.components[name].title,
                "It is not installed, or a part of it has been removed.",
                [f"there is no {text}" for text in deployments[:3]]
                + ([f"the cluster does not serve {', '.join(kinds)}"] if kinds else []),
                "A deploy installs it. If you do not want it, set the component's `NAME_enabled` "
                "to False.",
                cluster.deploy_command(),
                breaks=[
                    *([name] if kinds else []),
                    *(
                        tag
                        for text in deployments
                        for tag in _subjects_broken_by_outage(cluster, name, text)
                    ),
                ],
                absence=True,
            )


@rule("controller-down", rank=505)
def find_stopped_controllers(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for name, text, deployment in _expected_deployments(cluster):
        if not deployment or dig(deployment, "status", "availableReplicas"):
            continue
        stopped = deployment["spec"].get("replicas") == 0
        troubles = [
            why_pod_is_not_ready(pod)
            for pod in cluster.list_or_empty_if_refused("Pod")
            if controller_name_of(pod) == text
        ]
        yield Finding(
            text,
            "It is scaled to zero." if stopped else "It has no ready pod.",
            [f"0 of {deployment['spec'].get('replicas')} replicas are available"]
            + [trouble.reason for trouble in troubles[:1] if trouble],
            "A deploy starts it again." if stopped else "If it is not just starting, see its pods.",
            cluster.deploy_command() if stopped else cluster.kubectl("describe", on=deployment),
            breaks=_subjects_broken_by_outage(cluster, name, text),
            needs=[] if stopped else [f"pods of {text}"],
            absence=not stopped,
        )


@rule("crd-stale", rank=510)
def find_outdated_crds(cluster: ClusterSnapshot) -> Iterator[Finding]:
    pattern = r"no matches for kind|if kind is a CRD|strict decoding error: unknown field"
    for troubled, evidence in pods_with_matching_messages(cluster, pattern, logs=True):
        if namespace_of(troubled.pod) in platform_namespaces(cluster):
            yield troubled.finding(
                "The controller needs a CRD that is missing, or older than itself.",
                evidence,
                "Helm never renews CRDs. A deploy applies them before the controllers.",
                cluster.deploy_command(),
            )


@rule("stuck-deleting", rank=525)
def find_objects_stuck_deleting(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for kind, owner in FINALIZERS:
        for obj in cluster.list_or_empty_if_refused(kind):
            if not (since := obj["metadata"].get("deletionTimestamp")):
                continue
            running = dig(find_deployment_by_name(cluster, owner), "status", "availableReplicas")
            if not running or cluster.age(since) > _DELETING:
                yield Finding(
                    qualified_name(obj),
                    "It cannot finish being deleted: "
                    + ("jobs or queues still use it." if running else f"{owner} is not running."),
                    [f"held since {since} by {', '.join(obj['metadata'].get('finalizers', []))}"],
                    "Delete what uses it."
                    if running
                    else "Start that controller again, so that it removes its finalizer.",
                    cluster.kubectl("describe", on=obj) if running else cluster.deploy_command(),
                    breaks=["a deletion"],
                )
    for namespace in cluster.all("Namespace"):
        ours = COMPONENT in labels(namespace) or name_of(namespace) in platform_namespaces(cluster)
        if ours and cluster.age(namespace["metadata"].get("deletionTimestamp")) > _DELETING:
            conditions = dig(namespace, "status", "conditions", default=[])
            yield Finding(
                qualified_name(namespace),
                "The namespace cannot finish being deleted.",
                [found["message"] for found in conditions if found["status"] == "True"]
                or [f"deleted at {namespace['metadata']['deletionTimestamp']}"],
                "Remove the objects or finalizers that block it. A deploy cannot recreate the "
                "namespace until it is gone.",
                cluster.kubectl("describe", on=namespace),
                needs=["discovery", "a deletion"],
            )


@rule("object-missing", rank=1100)
def find_missing_objects(cluster: ClusterSnapshot) -> Iterator[Finding]:
    applied = {ref[1:] for ref in cluster.record.refs()}
    implied = (
        (component, each)
        for component, expected in EXPECTED_OBJECTS
        for each in expected(cluster.settings)
    )
    reported = set()
    for component, (kind, namespace, name) in implied:
        if cluster.enabled(component) and not cluster.find(kind, name, namespace):
            reported.add((kind, namespace, name))
            # An object that was never applied is missing because a deploy stopped while it waited
            # for the GPUs.
            ahead = [] if (kind, namespace, name) in applied else ["GPU wait"]
            yield Finding(
                str(Ref("", kind, namespace, name)),
                f"The {kind} is missing, and jobs that rely on it cannot start.",
                [f"there are: {', '.join(map(name_of, cluster.all(kind)[:8])) or 'none'}"],
                "A deploy restores it.",
                cluster.deploy_command(),
                needs=[component, *ahead],
                absence=True,
            )
    for ref, component in _deleted_objects(cluster).items():
        if ref[1:] not in reported:
            yield Finding(
                str(ref),
                f"It is part of {cluster.components[component].title}, and is missing.",
                ["mlrack's record of what it has installed lists it"],
                "A deploy restores it. `mlrack plan` lists all that is missing.",
                cluster.deploy_command(),
                needs=[component, f"{ref.kind}s in {ref.namespace}"],
                absence=True,
            )


def _deleted_objects(cluster: ClusterSnapshot) -> dict[Ref, str]:
    """Return the recorded objects that the cluster lacks, each with its component's name.

    A site's Helm charts are left out, since the record lists their hooks, which no deploy restores.
    """
    recorded = {
        ref: name
        for name, entry in cluster.record.components.items()
        if cluster.enabled(name) and revision_secret(name) not in entry.objects
        for ref in entry.objects
        if ref.kind not in _NOT_LOOKED_FOR
    }

    def list_refs(group_and_kind: tuple[str, str]) -> set[Ref] | None:
        group, kind = group_and_kind
        try:
            return set(map(Ref.of, cluster.client.list(f"{group}/", kind, metadata_only=True)))
        except ApiError as error:
            if not error.is_webhook_down:  # A broken webhook has its own rule.
                cluster.note_skipped_check(error.cause)
            return None

    kinds = list({ref[:2] for ref in recorded})
    live = dict(zip(kinds, parallel_map(list_refs, kinds), strict=True))
    return {
        ref: name
        for ref, name in recorded.items()
        if (existing := live[ref[:2]]) is not None and ref not in existing
    }
