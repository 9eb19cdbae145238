"""Find faults of the teams' NetworkPolicies, and of their Profiles where there is a Kubeflow."""

from collections.abc import Iterator

from mlrack.doctor.finding import Finding, rule
from mlrack.doctor.kinds import declare_kinds
from mlrack.doctor.snapshot import ClusterSnapshot, qualified_name
from mlrack.kube.objects import annotations, creation_timestamp, dig, name_of
from mlrack.tasks.common.apis import KUBEFLOW_GROUP
from mlrack.tasks.common.pod_network import RESULTS, why_policies_are_ignored

from . import enforcement

declare_kinds(KUBEFLOW_GROUP, "Profile")


@rule("network-policies-ignored", rank=905)
def check_network_enforces_policies(cluster: ClusterSnapshot) -> Iterator[Finding]:
    # This fault never explains why a deploy has failed.
    if cluster.deploying or not enforcement.teams_need_network_policies(cluster.settings):
        return
    results = cluster.get(RESULTS.kind, RESULTS.name, RESULTS.namespace)
    reason = why_policies_are_ignored(results, cluster.all("DaemonSet"))
    subject, test = "the pod network", cluster.mlrack_command("verify", enforcement.CHECK)
    if reason:
        yield Finding(subject, enforcement.IGNORED, [reason], enforcement.REMEDY, test)
    elif reason is None and enforcement.can_network_be_tested(cluster.all("Node")):
        evidence = [f"{RESULTS} has no result for this network plugin"]
        yield Finding(subject, enforcement.UNTESTED, evidence, "Run the test.", test, normal=True)


@rule("profile-failed", rank=910)
def profile_failed(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for profile in cluster.all("Profile"):
        owner = dig(profile, "spec", "owner", "name")
        namespace = cluster.find("Namespace", name_of(profile))
        if namespace and annotations(namespace).get("owner") != owner:
            yield Finding(
                qualified_name(profile),
                "Its namespace has another owner, so the Profile controller leaves it alone.",
                [f"the Profile says {owner}, the namespace {annotations(namespace).get('owner')}"],
                "Hand the namespace over. Deleting the Profile would delete its data.",
                cluster.kubectl(
                    "annotate", "--overwrite", "namespace", name_of(profile), f"owner={owner}"
                ),
            )
        elif not namespace and cluster.age(creation_timestamp(profile)) > 60:
            yield Finding(
                qualified_name(profile),
                "The Profile controller has not made its namespace.",
                [f"there is no namespace {name_of(profile)}"],
                "Check that the controller runs. It crashes without Istio's CRDs.",
                cluster.deployment_logs_command(
                    "kubeflow", "profiles-deployment", "--all-containers"
                ),
                needs=["pods of Deployment/kubeflow/profiles-deployment"],
            )
