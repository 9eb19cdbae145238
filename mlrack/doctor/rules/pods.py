"""Explain why a pod does not start, or does not stay up."""

import re
from collections.abc import Iterator

from mlrack.doctor.expectations import ADDED_CONTAINERS, WITHDRAWN_IMAGES
from mlrack.doctor.finding import Finding, rule
from mlrack.doctor.layout import volume_claim_names
from mlrack.doctor.snapshot import ClusterSnapshot, qualified_name
from mlrack.doctor.troubled_pods import (
    POD_NEEDS,
    TroubledPod,
    pods_with_matching_messages,
    troubled_pods,
)
from mlrack.kube.objects import creation_timestamp, dig, namespace_of
from mlrack.kube.pods import PULL_FAILURES, has_ended

#: Seconds that a pod may stay unready without an error before it is reported as stuck.
PATIENCE = 300
_SHORT_NAME = r"short.name"

WITHDRAWN_IMAGES.add(("k8s-staging-", "That is a staging registry, whose images expire."))


@rule("image-short-name", rank=1300, for_members=True)
def find_refused_short_image_names(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for troubled, evidence in pods_with_matching_messages(cluster, _SHORT_NAME):
        if troubled.waiting_reason in PULL_FAILURES:
            yield troubled.finding(
                f"cri-o refuses the image {troubled.image}, since its name has no registry.",
                evidence,
                "Write the full name, such as docker.io/library/busybox:1.37.0.",
            )


@rule("image-pull", rank=1305, for_members=True)
def find_image_pull_failures(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for troubled in troubled_pods(cluster):
        if troubled.waiting_reason in PULL_FAILURES:
            failures = [line for line in troubled.warnings if "Failed to pull" in line]
            said = [*troubled.status, *failures[:1]]
            gone = next((text for place, text in WITHDRAWN_IMAGES if place in troubled.image), "")
            yield troubled.finding(
                f"The image {troubled.image} cannot be pulled. {gone}".rstrip(),
                said,
                "Use an image that still exists."
                if gone
                else _image_pull_remedy(troubled, " ".join(said)),
                fallback=bool(re.search(_SHORT_NAME, " ".join([*said, *troubled.warnings]), re.I)),
            )


def _image_pull_remedy(troubled: TroubledPod, pull_error: str) -> str:
    if troubled.waiting_reason == "ErrImageNeverPull":
        return "Its pull policy is Never: load the image on the node, or change the policy."
    if re.search(r"dial tcp|no such host|timeout|connection re|x509", pull_error):
        return "The node cannot reach the registry. Check its DNS and proxy, or set image_registry."
    if re.search(r"toomanyrequests|Too Many Requests", pull_error):
        return "The registry limits pulls. Log in with image_pull_secrets, or set image_registry."
    return "Check its name and tag. A private registry needs a pull secret (image_pull_secrets)."


@rule("run-as-root-refused", rank=1310, for_members=True)
def find_run_as_non_root_violations(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for troubled, evidence in pods_with_matching_messages(
        cluster, r"container has runAsNonRoot and image"
    ):
        added = dict(ADDED_CONTAINERS).get(troubled.failing_container_status.get("name", ""))
        yield troubled.finding(
            f"The pod says runAsNonRoot, and {troubled.image} has no numeric user other than root.",
            evidence,
            f"The container is {added}. A deploy gives it a numeric user."
            if added
            else "Set securityContext.runAsUser, or give the image a numeric USER.",
            cluster.deploy_command() if added else "",
        )


@rule("config-missing", rank=1315, for_members=True)
def find_missing_secrets_and_configs(cluster: ClusterSnapshot) -> Iterator[Finding]:
    pattern = r'(secret|configmap)s? "([^"]+)" not found'
    for troubled, evidence in pods_with_matching_messages(cluster, pattern):
        found = re.search(pattern, evidence[-1], re.I)
        if not found or dig(troubled.pod, "status", "phase") != "Pending":
            continue
        kind = "Secret" if found[1].lower() == "secret" else "ConfigMap"
        namespace = namespace_of(troubled.pod)
        # The event outlives the fault, and many pods start a little before their Secret is made.
        if troubled.waiting_reason or not cluster.find(kind, found[2], namespace):
            yield troubled.finding(
                f"The pod needs {kind} {found[2]}, which does not exist.",
                evidence,
                "Create it. If it belongs to a component, a deploy restores it.",
                cluster.kubectl("-n", namespace, "get", kind.lower()),
                depends_on=[f"{kind}/{namespace}/{found[2]}"],
            )


@rule("python-missing", rank=1320, for_members=True)
def find_images_without_python(cluster: ClusterSnapshot) -> Iterator[Finding]:
    pattern = r'python3?"?: (command )?not found|python3?\\?": executable file not found'
    for troubled, evidence in pods_with_matching_messages(cluster, pattern, logs=True):
        yield troubled.finding(
            f"The image {troubled.image} has no Python.",
            evidence,
            "Use an image that has it. In a pipeline, that is the component's base_image.",
            troubled.logs_command,
        )


@rule("api-unreachable-from-pod", rank=1325, for_members=True)
def find_pods_unable_to_reach_api(cluster: ClusterSnapshot) -> Iterator[Finding]:
    pattern = (
        r"lookup kubernetes\.default|resolve\W.{0,10}kubernetes\.default|lookup \S+ on \S+:53: "
        r"(read udp|server misbehaving)|Temporary failure in name resolution|"
        r"dial tcp [\d.]+\.1:443: (i/o timeout|connect: no route)"
    )
    for troubled, evidence in pods_with_matching_messages(cluster, pattern, logs=True):
        if troubled.last_terminated_state and troubled.waiting_reason not in PULL_FAILURES:
            yield troubled.finding(
                "From inside the pod, names do not resolve or the API server does not answer.",
                evidence,
                "Check cluster DNS, kube-proxy and the CNI, and any NetworkPolicy on the pod.",
                cluster.kubectl("-n", "kube-system", "get", "pods", "-o", "wide"),
                depends_on=["cluster DNS"],
            )


@rule("inotify-exhausted", rank=1330, for_members=True)
def find_inotify_exhaustion(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for troubled, evidence in pods_with_matching_messages(
        cluster, r"too many open files", logs=True
    ):
        yield troubled.finding(
            f"The node {troubled.node} has most likely run out of inotify instances.",
            evidence,
            "A deploy raises the limits to inotify_instances and inotify_watches.",
            cluster.ssh_command(troubled.node, "sysctl", "fs.inotify"),
            depends_on=[f"inotify on {troubled.node}"],
        )


@rule("out-of-memory", rank=1335, for_members=True)
def find_oom_killed_pods(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for troubled in troubled_pods(cluster):
        if troubled.last_terminated_state.get("reason") == "OOMKilled":
            yield troubled.finding(
                f"Its container {troubled.failing_container_status['name']} was killed "
                "for using too much memory.",
                troubled.status,
                "Raise its memory limit. For a component, use its setting `NAME_patches`.",
            )


@rule("shared-memory", rank=1340, for_members=True)
def find_pods_out_of_shared_memory(cluster: ClusterSnapshot) -> Iterator[Finding]:
    pattern = r"killed by signal: Bus error|(insufficient|out of|to allocate) shared memory"
    for troubled, evidence in pods_with_matching_messages(cluster, pattern, logs=True):
        yield troubled.finding(
            "Its data loaders have filled /dev/shm.",
            evidence,
            "Mount an emptyDir with `medium: Memory` there, as the TrainJobs' runtimes do. If it "
            "has one, raise the memory limit or use fewer workers.",
            troubled.logs_command,
        )


@rule("pod-failed", rank=1345, for_members=True)
def find_failed_pods(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for troubled in troubled_pods(cluster):
        if not has_ended(troubled.pod):
            continue
        if code := troubled.last_terminated_state.get("exitCode"):
            cause = f"Its container {troubled.failing_container_status['name']} exited with {code}."
            remedy, command = "Its log should say why.", troubled.logs_command
        else:
            cause = f"The node ended it ({dig(troubled.pod, 'status', 'reason') or 'Failed'})."
            remedy, command = "Look at the node, then run it again.", ""
        evidence = [*troubled.status, *troubled.log_tail]
        yield troubled.finding(cause, evidence, remedy, command, fallback=True)


@rule("pod-crashing", rank=1350, for_members=True)
def find_crashing_pods(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for troubled in troubled_pods(cluster):
        crashing = (
            troubled.waiting_reason == "CrashLoopBackOff"
            or troubled.last_terminated_state.get("exitCode")
        )
        if crashing and not has_ended(troubled.pod):
            yield troubled.finding(
                f"Its container {troubled.failing_container_status['name']} keeps crashing.",
                [*troubled.status, *troubled.log_tail],
                "Its log should say why.",
                troubled.logs_command,
                depends_on=_dependencies_of_pod(troubled),
                fallback=True,
            )


@rule("pod-unschedulable", rank=1355, for_members=True)
def find_unschedulable_pods(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for troubled in troubled_pods(cluster):
        if troubled.unschedulable_message and not has_ended(troubled.pod):
            selector = troubled.pod["spec"].get("nodeSelector") or {}
            yield troubled.finding(
                "No node can take it.",
                troubled.status,
                "Compare its requests, node selector and tolerations with the nodes.",
                depends_on=[
                    *_volume_claims_of_pod(troubled),
                    *(f"nodes with {key}={value}" for key, value in selector.items()),
                    f"scheduling {qualified_name(troubled.pod)}",
                    *(
                        ["a node"]
                        if re.search("not-ready|unreachable", troubled.unschedulable_message)
                        else []
                    ),
                ],
                fallback=True,
            )


@rule("pod-stuck", rank=1360, for_members=True)
def find_stuck_pods(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for troubled in troubled_pods(cluster):
        if has_ended(troubled.pod) or troubled.pod["spec"].get("schedulingGates"):
            continue
        conditions = dig(troubled.pod, "status", "conditions") or []
        changes = [found.get("lastTransitionTime") for found in conditions]
        since = max(filter(None, changes), default=creation_timestamp(troubled.pod))
        # Pulling a large image can take any time, and the kubelet gives no warning meanwhile.
        pending = dig(troubled.pod, "status", "phase") == "Pending"
        pulling = pending and troubled.node and not troubled.warnings
        if troubled.waiting_reason or (cluster.age(since) > PATIENCE and not pulling):
            scheduler = troubled.pod["spec"].get("schedulerName")
            yield troubled.finding(
                "It does not become ready."
                if troubled.node
                else f"{scheduler} does not schedule it.",
                [*troubled.status, *troubled.warnings[:2]],
                "Its events should say why.",
                depends_on=_dependencies_of_pod(troubled)
                if troubled.node
                else [
                    f"scheduler {scheduler}",
                    f"scheduling {qualified_name(troubled.pod)}",
                    *_volume_claims_of_pod(troubled),
                ],
                fallback=True,
            )


def _volume_claims_of_pod(troubled: TroubledPod) -> list[str]:
    names = volume_claim_names(troubled.pod["spec"])
    return [f"PersistentVolumeClaim/{namespace_of(troubled.pod)}/{name}" for name in names]


def _dependencies_of_pod(troubled: TroubledPod) -> list[str]:
    """Return the names of what a platform pod waits for or crashes without, to trace causes."""
    return [name for needs in POD_NEEDS for name in needs(troubled)]
