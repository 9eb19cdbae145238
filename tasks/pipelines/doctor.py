"""Find faults of Kubeflow Pipelines."""

import re
from collections.abc import Iterator
from itertools import product

from mlrack.doctor.expectations import ADDED_CONTAINERS, CERTIFICATE_MAKERS, WITHDRAWN_IMAGES
from mlrack.doctor.finding import Finding, rule
from mlrack.doctor.kinds import known_kinds
from mlrack.doctor.layout import WATCHED_LABELS
from mlrack.doctor.snapshot import ClusterSnapshot, qualified_name
from mlrack.doctor.troubled_pods import (
    POD_NEEDS,
    TroubledPod,
    controller_name_of,
    pods_with_matching_messages,
)
from mlrack.kube.objects import dig, is_condition_true, name_of, namespace_of
from mlrack.kube.parallel import parallel_map

from .data import NAMESPACE
from .mysql import mysql_still_starting_message

_RUNNER = f"system:serviceaccount:{NAMESPACE}:pipeline-runner"
#: How many job namespaces have their permissions checked. The rest are assumed to be the same.
_NAMESPACES_ASKED = 5

ADDED_CONTAINERS.add(("init", "Argo's executor"), ("wait", "Argo's executor"))
CERTIFICATE_MAKERS.add(("cert.pem", "cache-deployer-deployment"))
WITHDRAWN_IMAGES.add(
    ("gcr.io/ml-pipeline/", "Kubeflow has withdrawn its images from gcr.io/ml-pipeline.")
)


@rule("pipelines-dev-overlay", "pipelines", rank=800)
def dev_overlay_installed(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for deployment in cluster.all("Deployment"):
        image = deployment["spec"]["template"]["spec"]["containers"][0].get("image", "")
        if namespace_of(deployment) != NAMESPACE:
            continue
        if name_of(deployment) == "proxy-agent":
            cause = "proxy-agent works only on Google Cloud, and crashes for ever elsewhere."
            remedy, command = "Delete it.", cluster.kubectl("delete", on=deployment)
        elif name_of(deployment) == "ml-pipeline" and image.endswith(":master"):
            cause = "Pipelines runs unreleased images, whose steps do not fit its configuration."
            remedy, command = "Deploy with `adopt`, for a pinned release.", cluster.deploy_command()
        else:
            continue
        evidence = [f"it runs {image}, as in the overlay env/dev"]
        pods = [
            pod
            for pod in cluster.list_or_empty_if_refused("Pod")
            if controller_name_of(pod) == qualified_name(deployment)
        ]
        breaks = list(map(qualified_name, pods))
        yield Finding(qualified_name(deployment), cause, evidence, remedy, command, breaks)


@rule("cache-certificate-unsigned", "pipelines", rank=805)
def cache_certificate_unsigned(cluster: ClusterSnapshot) -> Iterator[Finding]:
    request = cluster.find("CertificateSigningRequest", f"cache-server.{NAMESPACE}")
    if not request or dig(request, "status", "certificate"):
        return
    denied = is_condition_true(request, "Denied")
    decided = denied or is_condition_true(request, "Approved")
    if decided and not cluster.find("Secret", "webhook-server-tls", NAMESPACE):
        pods = [
            pod for pod in cluster.all("Pod") if f"/{NAMESPACE}/cache-" in controller_name_of(pod)
        ]
        yield Finding(
            qualified_name(request),
            "The cluster does not sign the certificate of Pipelines' cache, so that cannot start.",
            [f"the request is {'denied' if denied else 'approved'}, and has no certificate"],
            "Give the controller manager a signing key, or do without the cache.",
            cluster.kubectl("describe", on=request),
            breaks=[f"Secret/{NAMESPACE}/webhook-server-tls", *map(qualified_name, pods)],
        )


@rule("mysql-data", "pipelines", rank=810)
def mysql_data_unusable(cluster: ClusterSnapshot) -> Iterator[Finding]:
    causes = {
        r"changing ownership of|errno:? 13|Permission denied": (
            "MySQL may not write its data folder.",
            "Keep it off NFS with root squash, and give the files to the user that it runs as.",
        ),
        r"Cannot downgrade|Invalid MySQL server downgrade": (
            "MySQL's data was written by a newer version.",
            "Go back to the newer pipelines_version, or install anew and run `mlrack restore`.",
        ),
    }
    for pattern, (cause, remedy) in causes.items():
        for troubled, evidence in pods_with_matching_messages(cluster, pattern, logs=True):
            if controller_name_of(troubled.pod) == f"Deployment/{NAMESPACE}/mysql":
                yield troubled.finding(cause, evidence, remedy, troubled.logs_command)
    yield from _check_mysql_accepts_logins(cluster)


def _check_mysql_accepts_logins(cluster: ClusterSnapshot) -> Iterator[Finding]:
    mysql = cluster.find("Deployment", "mysql", NAMESPACE)
    # ML Metadata is the first client to log in, and its error may give no reason at all.
    pattern = r"Access denied for user|not allowed to connect to this MySQL|mysql_real_connect"
    said = pods_with_matching_messages(cluster, pattern, logs=True)
    refused = [(each, evidence) for each, evidence in said if namespace_of(each.pod) == NAMESPACE]
    if not (refused and mysql and dig(mysql, "status", "availableReplicas")):
        return
    if not mysql_still_starting_message(cluster.client):
        yield Finding(
            qualified_name(mysql),
            "MySQL runs, but its clients cannot log in. It takes its password only in its first "
            "start: that was cut short, or the Secret mysql-secret has changed since.",
            refused[0][1],
            "Put the Secret's old password back. If Pipelines has never worked here, start afresh: "
            "`mlrack uninstall --delete-data --data only=pipelines`, then deploy.",
            refused[0][0].logs_command,
            breaks=[qualified_name(troubled.pod) for troubled, _ in refused],
        )


@rule("artifact-store-full", "pipelines", rank=815)
def artifact_store_full(cluster: ClusterSnapshot) -> Iterator[Finding]:
    pattern = r"no free volumes|No writable volumes|XMinioStorageFull"
    for troubled, evidence in pods_with_matching_messages(cluster, pattern, logs=True):
        yield troubled.finding(
            "Pipelines' object store is full, so steps cannot save their artifacts.",
            evidence,
            "Delete old artifacts, or free space on the node that holds its volume.",
            cluster.deployment_logs_command(NAMESPACE, "seaweedfs", "--tail=50"),
        )


@rule("pipeline-runner-forbidden", "pipelines", rank=820)
def pipeline_runner_forbidden(cluster: ClusterSnapshot) -> Iterator[Finding]:
    """Report what the ServiceAccount pipeline-runner is forbidden to do in job namespaces.

    The API server is asked as well as the logs, because a step that ignores a refusal passes and
    leaves no other trace.
    """

    def allowed(pair: tuple[str, str]) -> bool:
        namespace, kind = pair
        asked = {"verb": "create", "namespace": namespace, "resource": f"{kind.lower()}s"}
        spec = {
            "user": _RUNNER,
            "groups": ["system:serviceaccounts", f"system:serviceaccounts:{NAMESPACE}"],
            "resourceAttributes": {**asked, "group": known_kinds()[kind][0].rstrip("/")},
        }
        review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview"}
        answer = cluster.client.create({**review, "spec": spec}, dry_run=True)
        return bool(answer["status"]["allowed"])

    if cluster.settings.kubeflow_enabled:
        return  # With full Kubeflow, a pipeline run has its team's rights.
    kinds = filter(cluster.serves, ("PyTorchJob", "TrainJob"))
    pairs = list(product(cluster.settings.job_namespaces[:_NAMESPACES_ASKED], kinds))
    if refused := [
        pair for pair, yes in zip(pairs, parallel_map(allowed, pairs), strict=True) if not yes
    ]:
        yield Finding(
            f"ServiceAccount/{NAMESPACE}/pipeline-runner",
            "A pipeline is Forbidden to create training jobs. It may pass all the same.",
            [f"it may not create a {kind} in {namespace}" for namespace, kind in refused],
            "A deploy gives it a Role in each job namespace. It never needs cluster-admin.",
            cluster.deploy_command(),
            breaks=[
                f"{what} in {namespace}"
                for namespace, _ in refused
                for what in ("pipeline-runner", "Roles", "RoleBindings")
            ],
            needs=["pipelines"],
            absence=True,
        )
    pattern = (
        rf"{_RUNNER}\W+ cannot \w+ resource \W+\w+\W+ in API group \S+ in the namespace \W+([\w-]+)"
    )
    for troubled, evidence in pods_with_matching_messages(cluster, pattern, logs=True):
        namespace = next(iter(re.findall(pattern, evidence[-1])), "")
        yield troubled.finding(
            f"A pipeline's step was Forbidden to do something in {namespace}.",
            evidence,
            "Pipelines may submit jobs in the namespaces of local_queues only.",
            troubled.logs_command,
            depends_on=[f"pipeline-runner in {namespace}"],
        )


def _deployments_needed_by_pod(troubled: TroubledPod) -> list[str]:
    """Return the Deployments that a pod of Pipelines crashes without."""
    _, namespace, name = controller_name_of(troubled.pod).split("/")
    if not name.startswith(("ml-pipeline", "metadata-", "cache-server")):
        return []
    stores = ["mysql", "seaweedfs", "minio"]
    stores += ["ml-pipeline"] if name.startswith("ml-pipeline-") else []
    stores += ["metadata-grpc-deployment"] if name == "metadata-writer" else []
    return [f"Deployment/{namespace}/{store}" for store in stores]


POD_NEEDS.add(_deployments_needed_by_pod)
WATCHED_LABELS.add("workflows.argoproj.io/workflow")
