"""Refuse new jobs while components are removed, so that none arrives after the check for jobs.

A ValidatingAdmissionPolicy refuses them. The policy expires by itself, and the next run deletes a
policy that a killed run has left.
"""

import json
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import datetime, timedelta
from weakref import WeakSet

from mlrack.component import Step
from mlrack.kube.api.transport import ApiError
from mlrack.kube.changes import Change
from mlrack.kube.client import Client
from mlrack.kube.names import COMPONENT, WORKLOADS
from mlrack.kube.objects import Obj, Ref, creation_timestamp, object_stub
from mlrack.kube.prune import RemovalPlan
from mlrack.kube.wait import Gate, PendingReason
from mlrack.site import Site
from mlrack.stack.render import ComponentStack

NAME = "mlrack-intake"
# The record has this note while the policy may exist, so other runs need not look for the policy.
_NOTE = "intake_closed"
_API = "admissionregistration.k8s.io/v1"
_POLICY = "ValidatingAdmissionPolicy"
_SECONDS = 600
# Each API server reloads its policies once a second, and the probe reaches only one of them.
_SETTLE_SECONDS = 1.5

_closed_by_this_run: WeakSet[Site] = WeakSet()


def refuse_jobs_during_rebuild(stack: ComponentStack) -> AbstractContextManager[None]:
    """Refuse new jobs of the components' own kinds during a rebuild.

    Other jobs are admitted, because they run without the components' controllers.
    """
    return _refuse_new_objects(
        stack.site, "rebuilding the platform", _job_api_resources(stack), _SECONDS
    )


def refuse_jobs_during_prune(
    stack: ComponentStack, removal: RemovalPlan, unwanted: Collection[Ref]
) -> AbstractContextManager[None]:
    """Refuse new jobs during a prune, but only if it deletes a workload, CRD or namespace."""
    kinds = {obj["kind"] for group in removal.groups for obj in group}
    at_stake = kinds & {*WORKLOADS, "CustomResourceDefinition", "Namespace"}
    return refuse_jobs_during_removal(stack, unwanted if at_stake else ())


def refuse_jobs_during_removal(
    stack: ComponentStack, unwanted: Collection[Ref], *, delete_data: bool = False
) -> AbstractContextManager[None]:
    """Block the creation of objects that a removal in progress would delete or break."""
    refused = {f"{ref.name}/*" for ref in unwanted if ref.kind == "CustomResourceDefinition"}
    # With `delete_data` the namespaces stay open: everything in them is to be deleted anyway, and
    # deleting a volume needs a new pod.
    if not delete_data:
        refused |= {f"*/{ref.name}" for ref in unwanted if ref.kind == "Namespace"}
    if loses_controller := any(ref.kind in WORKLOADS for ref in unwanted):
        refused |= _job_api_resources(stack)
    refused -= {"*/kube-system"}
    if not refused and not loses_controller:
        return nullcontext()
    seconds = stack.site.settings.wait_timeout + _SECONDS
    what = "removing a part of the platform"
    return _refuse_new_objects(
        stack.site, what, refused, seconds, also_pods_and_jobs=loses_controller
    )


class AcceptJobsAgainStep(Step):
    """A step that deletes the admission policy which a killed run has left."""

    name = "Accept jobs again"
    component = "cluster"

    def __init__(self, site: Site) -> None:
        self._site = site

    def plan(self) -> list[Change]:
        if not self._site.get_persistent_note(_NOTE) or self._site in _closed_by_this_run:
            return []
        return [Change("delete", f"{_POLICY}/{NAME}", note="an interrupted run has left it")]

    def execute(self) -> None:
        _delete_admission_policy(self._site)


def _job_api_resources(stack: ComponentStack) -> set[str]:
    """Return the job resources of all installed components, as `resource.group/namespace`.

    All components count, since a pipeline may submit a job of any other component.
    """
    site = stack.site
    installed = (each for each in stack.components if each.name in site.record.components)
    kinds = (kind for each in installed for kind in each.rules.kinds_of_jobs(site))
    return {
        f"{resource.plural}.{resource.group}/{kind.namespace or '*'}"
        for kind in kinds
        if (resource := site.cluster.resource(kind.api, kind.kind))
    }


@contextmanager
def _refuse_new_objects(
    site: Site,
    activity: str,
    resources: Iterable[str],
    seconds: float,
    *,
    also_pods_and_jobs: bool = False,
) -> Iterator[None]:
    """Refuse the creation of some resources until the block ends, for at most `seconds`.

    Each item of `resources` is `resource.group/namespace`, where either side may be `*`. With
    `also_pods_and_jobs`, Pods and batch Jobs are refused too if they use a GPU, a queue or a claim.
    """
    client, resources = site.cluster, sorted(resources)
    now = creation_timestamp(client.create(_dry_run_config_map(f"{NAME}-clock"), dry_run=True))
    until = f"{datetime.fromisoformat(now) + timedelta(seconds=seconds):%Y-%m-%dT%H:%M:%SZ}"
    message = (
        f"mlrack is {activity}. Submit this again in a few minutes, or by {until} at the latest."
    )
    groups = {key.partition("/")[0].partition(".")[2] or "*" for key in resources}
    objects = site.render(
        "intake/policy.yaml.j2",
        name=NAME,
        component_label=COMPONENT,
        groups=["*"] if "*" in groups else sorted({"", "batch", *groups}),
        refused=resources,
        plain_jobs=also_pods_and_jobs,
        until=until,
        message=message,
        cel=json.dumps,
    )
    site.set_persistent_note(_NOTE, True)
    site.save_record(site.record)
    _closed_by_this_run.add(site)
    try:
        for obj in objects:
            client.apply(obj)
        site.waiter.wait([_AdmissionPolicyGate(message)])
        time.sleep(_SETTLE_SECONDS)
        client.expire_cached_reads()
        yield
    finally:
        _closed_by_this_run.discard(site)
        site.before_write()
        _delete_admission_policy(site)


def _delete_admission_policy(site: Site) -> None:
    for kind in (f"{_POLICY}Binding", _POLICY):
        site.cluster.delete(object_stub(_API, kind, NAME))
    site.waiter.wait([_AdmissionPolicyGate(None)])
    site.set_persistent_note(_NOTE, None)
    site.save_record(site.record)


def _dry_run_config_map(name: str) -> Obj:
    return object_stub("v1", "ConfigMap", name, "kube-system")


class _AdmissionPolicyGate(Gate):
    """A wait condition that the API server refuses a probe object with the given message.

    If the message is None, the condition is that the server accepts the probe again.
    """

    subject = f"{_POLICY}/{NAME}"

    def __init__(self, message: str | None) -> None:
        self._message = message

    def check(self, client: Client) -> PendingReason | None:
        try:
            client.create(_dry_run_config_map(NAME), dry_run=True)
        except ApiError as error:
            if "denied request" not in error.message:
                raise
            if self._message and self._message in error.message:
                return None
            return PendingReason("the API server still uses an earlier version of it")
        return PendingReason("the API server has not loaded it yet") if self._message else None
