"""Isolate the teams with shared admission policies, and with limits in each team's namespace."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

from mlrack.images.names import fully_qualified_image
from mlrack.kube.gates import WebhookAnswersGate
from mlrack.kube.names import TEAM
from mlrack.kube.objects import Obj, labels
from mlrack.kube.wait import Gate
from mlrack.settings.teams import Team
from mlrack.settings.types import duration_in_seconds
from mlrack.site import Site
from mlrack.tasks.common import kubeflow
from mlrack.tasks.common.edits import ObjectEdit, merge_patch_edit
from mlrack.tasks.common.node_patches import metadata_patch
from mlrack.tasks.common.pod_rules import PREEMPTIBLE, SAFE_VOLUMES, default_pod_priority
from mlrack.tasks.kueue.flavors import flavor_objects
from mlrack.tasks.kueue.queues import extra_gpu_resource_names, team_gpu_quota_by_flavor
from mlrack.tasks.kueue.scope import ASKS_FOR_GPUS, HELD_KINDS, HELD_RESOURCES
from mlrack.tasks.pipelines.data import NAMESPACE as PIPELINES
from mlrack.tasks.trainer_v1.images import PYTORCH_INIT_IMAGE
from mlrack.tasks.volcano.main import PRIORITY_CLASS

from .kinds import granted_resources, kinds_queued_pod_by_pod
from .shares import cpu_and_memory_per_gpu, team_total_request_limits

_POD_SECURITY = "pod-security.kubernetes.io/enforce"
# A toleration with no key tolerates every taint.
_CLOSING_TAINTS = {"", "node.kubernetes.io/unschedulable", "node-role.kubernetes.io/control-plane"}
_LONGEST_GRACE_SECONDS = 300
_PORT_COUNT = 65536


def namespace_labels_and_annotations(site: Site, team: Team) -> Obj:
    """Return the labels and annotations that tell the shared policies what the team may do."""
    settings = site.settings
    priorities = settings.priorities if team.priorities is None else team.priorities
    queued = "jobs" if team.is_queue_enforced else "gpu-pods" if team.must_queue_gpu_pods else ""
    terms = {
        "mlrack/allow": ",".join(sorted(team.allow)),
        "mlrack/flavors": ",".join(team_gpu_quota_by_flavor(settings, team)),
        "mlrack/queue": queued if site.is_enabled("kueue") else "",
        "mlrack/priorities": ",".join(sorted(priorities)) if team.is_queue_enforced else "",
        "mlrack/max-run-time": team.max_run_time or "",
        "mlrack/max-run-seconds": str(duration_in_seconds(team.max_run_time))
        if team.max_run_time
        else "",
    }
    # Without pod security, any member could mount a node, and with it every other team's data.
    return {"labels": {TEAM: team.name, _POD_SECURITY: "baseline"}, "annotations": terms}


def kubeflow_namespace_label_edits(site: Site) -> Iterator[ObjectEdit]:
    """Label and annotate the teams' namespaces that the cluster's own Kubeflow has created.

    mlrack patches these namespaces, and never applies them.
    """
    for team in site.settings.teams:
        if live := site.namespaces.get(team.name):
            marks = namespace_labels_and_annotations(site, team)
            if labels(live).get(_POD_SECURITY) == "restricted":
                del marks["labels"][_POD_SECURITY]
            if patch := metadata_patch(live, **marks):
                yield merge_patch_edit(site, live, patch, "the teams' policies apply to it")


def shared_admission_policies(
    site: Site, supplied_resources: Iterable[tuple[str, str]] = ()
) -> list[Obj]:
    """Return the admission policies of all teams, and the PriorityClass that they point to.

    `supplied_resources` has the API group and resource of each object in `team_objects`.
    """
    flavors = flavor_objects(site) if site.is_enabled("kueue") else []
    tolerated = {each["key"] for flavor in flavors for each in flavor["spec"]["tolerations"] or []}
    values = {
        "shares": cpu_and_memory_per_gpu(site),
        "preemptible": PREEMPTIBLE,
        "gang_priority": PRIORITY_CLASS,
        "usual_priority": default_pod_priority(site),
        "closing_taints": sorted(_CLOSING_TAINTS - tolerated),
        "safe_volumes": SAFE_VOLUMES,
        "closes_nfs": bool(site.settings.shared_storage),
        "trainer_init_image": fully_qualified_image(
            PYTORCH_INIT_IMAGE, site.settings.image_registry
        ),
        "longest_grace": _LONGEST_GRACE_SECONDS,
        "asks_for_gpus": ASKS_FOR_GPUS,
        "held_resources": HELD_RESOURCES,
        "held_kinds": [kind for kinds in HELD_KINDS.values() for kind in kinds],
        "further": granted_resources(site),
        "unheld": kinds_queued_pod_by_pod(site),
        "supplied": supplied_resources,
    }
    names = ["preemptible", "policy-pods", "policy-objects", "policy-queue", "policy-deletion"]
    names += ["policy-kinds"] if site.settings.team_kinds else []
    return [obj for name in names for obj in site.render(f"teams/{name}.yaml.j2", **values)]


def network_policies_and_limits(site: Site, teams: list[Team]) -> list[Obj]:
    """Return each team's NetworkPolicy, and the resource limits derived from the nodes' sizes."""
    # Whoever reaches standalone Pipelines can run code in its namespace and in the job namespaces.
    steps = [] if kubeflow.teams_use_kubeflow_profiles(site) else [PIPELINES]
    storage = site.settings.shared_storage
    return site.render(
        "teams/guards.yaml.j2",
        teams=[
            (team, team_total_request_limits(site, team), _extra_gpu_quota_limits(site, team))
            for team in teams
        ],
        running_users_code=[*steps, *site.settings.job_namespaces],
        open_ports=_port_ranges_without(storage.nfs_ports) if storage else [],
        preemptible=PREEMPTIBLE,
    )


def admission_policy_probes(site: Site) -> list[Gate]:
    """Return a condition that waits until the API server enforces the teams' admission policies."""
    walled = [team.name for team in site.settings.teams if "volumes" not in team.allow]
    probes = (site.render("teams/probe.yaml.j2", namespace=name)[0] for name in walled[-1:])
    return [WebhookAnswersGate(probe, denied=True) for probe in probes]


def _port_ranges_without(closed: set[int]) -> list[tuple[int, int]]:
    """Return the ranges of all other ports, since a NetworkPolicy can only allow."""
    bounds = sorted({0, _PORT_COUNT, *(port for port in closed if port < _PORT_COUNT)})
    return [(low + 1, high - 1) for low, high in pairwise(bounds) if high - low > 1]


def _extra_gpu_quota_limits(site: Site, team: Team) -> dict[str, str]:
    """Return a ResourceQuota limit for each other kind of GPU, such as MIG devices.

    Each kind is limited separately. A ResourceQuota cannot add up several resources, so the team's
    ClusterQueue limits their sum.
    """
    kinds = () if team.is_queue_enforced else extra_gpu_resource_names(site)
    return {f"requests.{kind}": str(team.gpu_limit) for kind in kinds}
