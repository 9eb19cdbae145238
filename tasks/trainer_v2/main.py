"""Install Kubeflow Trainer v2, the JobSet controller that it needs, and its runtimes."""

import copy
from collections.abc import Iterator

from mlrack.component import ComponentLocation
from mlrack.deploy import component, manifests, split_custom_resources
from mlrack.kube.gates import WebhookAnswersGate
from mlrack.kube.objects import (
    Obj,
    containers,
    dig,
    ensure_dict,
    name_of,
    object_stub,
    of_kind,
    pod_specs,
)
from mlrack.kube.ownership import is_managed_by_mlrack
from mlrack.kube.wait import Gate
from mlrack.operations import kubernetes
from mlrack.operations.kubernetes import READY
from mlrack.pins import major_minor
from mlrack.preflight.neighbours import warn_existing_install_is_used
from mlrack.settings.rdma import RDMA
from mlrack.site import Site
from mlrack.tasks.common.apis import JOBSET_GROUP, TRAINER_GROUP
from mlrack.tasks.common.marks import add_tolerations
from mlrack.tasks.common.placement import with_placement
from mlrack.tasks.volcano.main import PRIORITY_CLASS

from .lifecycle import TrainerV2Rules

NAMESPACE = "kubeflow-system"
_MANAGER = TrainerV2Rules.main
_SHARED_MEMORY = "mlrack-shm"
_SOURCES = ("trainer-v2", "trainer-v2-runtimes")
_KINDS = ("TrainJob", "ClusterTrainingRuntime", "JobSet")
_LOCATION = ComponentLocation(NAMESPACE, (_MANAGER,), _KINDS)


@component("trainer_v2", "Trainer v2", sources=_SOURCES, rules=TrainerV2Rules(), location=_LOCATION)
def install(site: Site) -> None:
    objects = with_placement(site, manifests(site))
    if home := foreign_jobset_namespace(site):
        warn_existing_install_is_used("JobSet", f"in {home}")
        objects = [obj for obj in objects if not name_of(obj).startswith("jobset")]
    if site.is_enabled("volcano"):
        objects += _volcano_runtime_objects(site, objects)
    if site.is_enabled("rdma"):
        plain = of_kind(objects, "ClusterTrainingRuntime", "torch-distributed")
        objects += map(_runtime_with_rdma, plain)
    if major_minor(site.settings.version_of("trainer_v2")) >= (2, 3):
        objects += site.render("trainer_v2/empty-fields.yaml.j2")
    manager, runtimes = split_custom_resources(objects)
    for runtime in of_kind(runtimes, "ClusterTrainingRuntime"):
        _add_shared_memory(runtime)
    kubernetes.apply("manager", manager)
    kubernetes.wait("it serves", READY, *_webhook_probes(site))
    kubernetes.apply("runtimes", runtimes)


def _runtime_with_rdma(plain: Obj) -> Obj:
    """Return a copy of the runtime whose training containers get their node's InfiniBand cards."""
    runtime = copy.deepcopy(plain)
    runtime["metadata"]["name"] += "-rdma"
    for pod_spec in pod_specs(runtime):
        for container in (each for each in pod_spec["containers"] if each["name"] == "node"):
            ensure_dict(container, "resources", "limits")[RDMA] = "1"
    return runtime


def _add_shared_memory(runtime: Obj) -> None:
    """Mount a memory-backed /dev/shm in the runtime's training containers.

    Data loaders pass batches through /dev/shm, which a container runtime caps at 64 MB.
    """
    for pod_spec in pod_specs(runtime):
        for container in (each for each in pod_spec["containers"] if each["name"] == "node"):
            mounts = container.setdefault("volumeMounts", [])
            if all(mount["mountPath"] != "/dev/shm" for mount in mounts):
                mounts.append({"name": _SHARED_MEMORY, "mountPath": "/dev/shm"})
                # Without a size limit, the volume may grow to the pod's memory limit.
                volume = {"name": _SHARED_MEMORY, "emptyDir": {"medium": "Memory"}}
                pod_spec.setdefault("volumes", []).append(volume)


def _webhook_probes(site: Site) -> list[Gate]:
    # Upstream's runtimes may bypass validation, so only an invalid runtime shows that the webhook
    # answers.
    [runtime] = site.render("trainer_v2/probe.yaml.j2")
    jobset = {
        **object_stub(f"{JOBSET_GROUP}/v1alpha2", "JobSet", "mlrack-probe", NAMESPACE),
        "spec": {},
    }
    return [
        WebhookAnswersGate(runtime, denied=True, controller=(NAMESPACE, _MANAGER)),
        WebhookAnswersGate(jobset),
    ]


def foreign_jobset_namespace(site: Site) -> str | None:
    """Return the namespace of a JobSet controller that was installed separately, if there is one.

    mlrack uses that controller and leaves it unchanged.
    """

    def homes(group: str, *, even_ours: bool = False) -> Iterator[str]:
        """Yield the namespaces of the controllers whose webhooks validate this API group.

        The search does not go by name, since the names depend on how a controller was installed.
        """
        api, kind = "admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration"
        for live in site.live.list(api, kind):
            hooks = live.get("webhooks") or []
            rules = (rule for hook in hooks for rule in hook.get("rules") or [])
            groups = {name for rule in rules for name in rule["apiGroups"]}
            if groups - {""} == {group} and (even_ours or not is_managed_by_mlrack(live)):
                to = dig(hooks[0], "clientConfig", "service")
                if to and site.live.get("v1", "Service", to["name"], to["namespace"]):
                    yield to["namespace"]

    for home in homes(JOBSET_GROUP):
        # A JobSet controller in a Trainer's namespace came with that Trainer, and is adopted with
        # it.
        if home not in homes(TRAINER_GROUP, even_ours=True):
            return home
    return None


def _volcano_runtime_objects(site: Site, objects: list[Obj]) -> list[Obj]:
    for manager in of_kind(objects, "Deployment", _MANAGER):
        # Trainer looks for Volcano's CRDs only as it starts, so enabling Volcano must restart it.
        ensure_dict(manager, "spec", "template", "metadata", "annotations")["mlrack/volcano"] = (
            "true"
        )
    images = [
        container["image"]
        for runtime in of_kind(objects, "ClusterTrainingRuntime", "torch-distributed")
        for pod_spec in pod_specs(runtime)
        for container in containers(pod_spec)
    ]
    if not images:
        site.warn("trainer_v2_source has no runtime torch-distributed to base Volcano's on.")
        return []
    queues = site.settings.volcano_queues
    gang = site.render(
        "trainer_v2/volcano.yaml.j2",
        image=images[0],
        queue=queues[0].name if queues else "default",
        priority_class=PRIORITY_CLASS,
        manager=_MANAGER,
        namespace=NAMESPACE,
    )
    for pod_spec in (spec for obj in gang for spec in pod_specs(obj)):
        # Volcano's jobs get no tolerations from a Kueue flavor.
        add_tolerations(site.nodes_with_settings(), pod_spec)
    return gang
