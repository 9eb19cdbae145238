"""Explain why the API server refuses requests: webhooks, pod security and quotas."""

import re
from collections import defaultdict
from collections.abc import Iterator

from mlrack.doctor.expectations import CERTIFICATE_MAKERS, WEBHOOK_PROBES, WebhookProbe
from mlrack.doctor.finding import Finding, rule
from mlrack.doctor.kinds import known_kinds
from mlrack.doctor.layout import platform_namespaces, service_has_ready_endpoint
from mlrack.doctor.refusals import pod_creation_refusals
from mlrack.doctor.snapshot import ClusterSnapshot, qualified_name
from mlrack.doctor.trials import dry_run_error, is_permission_denied
from mlrack.kube.certificates import why_certificate_is_unusable
from mlrack.kube.names import COMPONENT, WEBHOOK_CONFIGURATIONS
from mlrack.kube.objects import (
    Obj,
    condition,
    dig,
    is_condition_true,
    labels,
    namespace_of,
    service_selects,
)
from mlrack.kube.parallel import parallel_map
from mlrack.kube.serving import mounted_secrets


def failed_webhook_in_message(message: str) -> str:
    """Return "webhook NAME" for an error about a failed webhook call, or else ""."""
    found = re.search(r'failed calling webhook "([^"]+)"', message)
    return f"webhook {found[1]}" if found else ""


def _webhooks_with_configurations(cluster: ClusterSnapshot) -> Iterator[tuple[Obj, Obj]]:
    for kind in sorted(WEBHOOK_CONFIGURATIONS):
        for configuration in cluster.all(kind):
            yield from ((configuration, hook) for hook in configuration.get("webhooks") or [])


@rule("certificate-unusable", rank=405)
def find_unusable_certificates(cluster: ClusterSnapshot) -> Iterator[Finding]:
    """Report Secrets whose certificate a component's Deployment cannot serve with.

    A pod that has already read its certificate keeps serving, so the fault may show only when the
    pod next starts.
    """
    for deployment in cluster.all("Deployment"):
        home = namespace_of(deployment)
        if not cluster.enabled(labels(deployment).get(COMPONENT, "")):
            continue
        for name in mounted_secrets(deployment):
            secret = cluster.get("Secret", name, home)
            if not secret or not (fault := why_certificate_is_unusable(secret)):
                continue
            services = (
                each for each in cluster.all("Service") if service_selects(each, deployment)
            )
            names = {(home, service["metadata"]["name"]) for service in services}
            calls = (
                (h["name"], h["clientConfig"].get("service", {}))
                for _, h in _webhooks_with_configurations(cluster)
            )
            hooks = [hook for hook, to in calls if (to.get("namespace"), to.get("name")) in names]
            maker = next((maker for key, maker in CERTIFICATE_MAKERS if key in secret["data"]), "")
            restart = ("-n", home, "rollout", "restart", "deployment", maker)
            yield Finding(
                qualified_name(secret),
                f"{qualified_name(deployment)} cannot serve with the certificate in it.",
                [fault],
                "Delete the Secret, and restart the Deployment that creates it. Then restart "
                "this Deployment."
                if maker
                else "A deploy has the certificate issued again, unless it is one that you "
                "provide.",
                cluster.kubectl(*restart) if maker else cluster.deploy_command(),
                breaks=[
                    f"pods of {qualified_name(deployment)}",
                    *(f"webhook {hook}" for hook in hooks),
                ],
            )


@rule("webhook-no-backend", rank=410)
def find_webhooks_without_backend(cluster: ClusterSnapshot) -> Iterator[Finding]:
    our_groups = {"*", *(api.rstrip("/") for api, _ in known_kinds().values())}
    dead: dict[tuple[str, str], list[tuple[Obj, Obj]]] = defaultdict(list)
    for configuration, hook in _webhooks_with_configurations(cluster):
        service = dig(hook, "clientConfig", "service")
        groups = {group for found in hook.get("rules") or [] for group in found["apiGroups"]}
        in_the_way = service and hook["failurePolicy"] == "Fail" and groups & our_groups
        if in_the_way and not service_has_ready_endpoint(
            cluster, service["namespace"], service["name"]
        ):
            dead[service["namespace"], service["name"]].append((configuration, hook))
    for (namespace, name), pairs in dead.items():
        configuration, service = pairs[0][0], f"Service/{namespace}/{name}"
        exists = cluster.find("Service", name, namespace)
        refused = sorted({r for _, hook in pairs for on in hook["rules"] for r in on["resources"]})
        if namespace in platform_namespaces(cluster):
            remedy, command = "A deploy brings it back.", cluster.deploy_command()
        elif exists:
            remedy = "Bring its pods back."
            command = cluster.kubectl("-n", namespace, "get", "pods")
        else:
            remedy = "If its software was removed, remove the webhook too."
            command = cluster.kubectl("delete", on=configuration)
        yield Finding(
            qualified_name(configuration),
            f"A webhook that fails closed has no backend, so writes are refused: "
            f"{', '.join(refused[:6])}{' and more' if refused[6:] else ''}.",
            [
                f"{pairs[0][1]['name']} calls {service}",
                "it has no ready pod" if exists else "it is gone",
            ],
            remedy,
            command,
            breaks=[service, *(f"webhook {hook['name']}" for _, hook in pairs)],
            needs=[service, f"controllers in {namespace}"],
        )


def _failed_webhook_probes(cluster: ClusterSnapshot) -> list[tuple[str, str]]:
    """Return the component and error message of each dry run that a webhook did not answer."""

    def probe(entry: WebhookProbe) -> tuple[str, str]:
        component, kind, spec = entry
        resource = cluster.client.resource(*known_kinds()[kind])
        if not resource or not cluster.enabled(component):
            return component, ""
        where = {"namespace": "default"} if resource.namespaced else {}
        metadata = {"name": "mlrack-probe", **where}
        obj = {"apiVersion": resource.api_version, "kind": kind, "metadata": metadata, "spec": spec}
        error = dry_run_error(cluster, obj)
        if error and is_permission_denied(error):
            cluster.note_skipped_check(error.cause)
        return component, error.message if error and error.is_webhook_down else ""

    probes = list(WEBHOOK_PROBES)
    return cluster.compute_once(
        "probes", lambda: [pair for pair in parallel_map(probe, probes) if pair[1]]
    )


def _service_of_failed_webhook(cluster: ClusterSnapshot, message: str) -> tuple[str, str]:
    """Return the namespace and name of the Service behind the webhook in an error message.

    The URL in the message is preferred, because two components may give their webhooks the same
    names.
    """
    if called := re.search(r"https://([\w-]+)\.([\w-]+)\.svc", message):
        return called[2], called[1]
    for _, hook in _webhooks_with_configurations(cluster):
        service = dig(hook, "clientConfig", "service")
        if service and f"webhook {hook['name']}" == failed_webhook_in_message(message):
            return service["namespace"], service["name"]
    return "", ""


def _failed_probe_finding(
    cluster: ClusterSnapshot, component: str, message: str, cause: str, remedy: str
) -> Finding:
    namespace, name = _service_of_failed_webhook(cluster, message)
    called = (
        (hook, dig(hook, "clientConfig", "service", "name"))
        for _, hook in _webhooks_with_configurations(cluster)
    )
    siblings = [f"webhook {hook['name']}" for hook, service in called if name and service == name]
    certificate = _is_certificate_error(message)
    return Finding(
        f"Service/{namespace}/{name}" if name else cluster.components[component].title,
        cause,
        [message],
        remedy,
        cluster.deploy_command()
        if certificate
        else cluster.kubectl(
            "-n",
            namespace or cluster.component_locations[component].namespace,
            "get",
            "pods,netpol",
        ),
        breaks=[failed_webhook_in_message(message), *siblings],
        needs=[
            failed_webhook_in_message(message),
            *([] if certificate else ["the API server's network"]),
        ],
    )


def _is_certificate_error(message: str) -> bool:
    return "x509" in message or "root certificates" in message


@rule("webhook-certificate", rank=415)
def find_webhook_ca_mismatches(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for component, message in _failed_webhook_probes(cluster):
        if _is_certificate_error(message):
            cause = "The webhook's certificate does not fit the CA bundle that the API server has."
            remedy = "A deploy restarts the controller, which writes the bundle again."
            yield _failed_probe_finding(cluster, component, message, cause, remedy)


@rule("webhook-unreachable", rank=420)
def find_unreachable_webhooks(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for component, message in _failed_webhook_probes(cluster):
        if re.search("deadline exceeded|Timeout exceeded|i/o timeout|timed out", message):
            cause = "The API server's calls to the webhook time out."
            remedy = "Look for a NetworkPolicy, firewall or proxy between control plane and pods."
        elif not _is_certificate_error(message):
            cause = "The webhook refuses connections."
            remedy = "That is normal just after its pod starts. If it lasts, read the pod's log."
        else:
            continue
        yield _failed_probe_finding(cluster, component, message, cause, remedy)


@rule("api-service-down", rank=430)
def find_unavailable_api_services(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for api in cluster.all("APIService"):
        if (service := dig(api, "spec", "service")) and not is_condition_true(api, "Available"):
            namespace, name = service["namespace"], service["name"]
            gone = not cluster.find("Service", name, namespace)
            yield Finding(
                qualified_name(api),
                "An API is registered but not served, so no namespace can finish being deleted.",
                [condition(api, "Available").get("message", "it is not Available")],
                "Remove it, if its software is gone." if gone else "Bring its pods back.",
                cluster.kubectl("delete" if gone else "describe", on=api),
                breaks=["discovery"],
                needs=[
                    *(f"Service/{namespace}/{name}", f"controllers in {namespace}"),
                    "the API server's network",
                ],
            )


@rule("pod-security", rank=435, for_members=True)
def find_pod_security_refusals(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for refusal in pod_creation_refusals(cluster):
        if "violates PodSecurity" in refusal.message:
            namespace = namespace_of(refusal.obj)
            ours = namespace in platform_namespaces(cluster)
            yield refusal.finding(
                f"Pod security in {namespace} refuses its pods.",
                "A deploy restores the namespace's label."
                if ours
                else "Drop what the policy bans.",
                cluster.deploy_command()
                if ours
                else cluster.kubectl("get", "ns", namespace, "--show-labels"),
            )


@rule("quota-refused", rank=440, for_members=True)
def find_pods_refused_by_quota(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for refusal in pod_creation_refusals(cluster):
        if found := re.search(r"(exceeded|failed) quota: ([^\s,:]+)", refusal.message):
            namespace, over = namespace_of(refusal.obj), found[1] == "exceeded"
            yield refusal.finding(
                f"Its pods would exceed the quota {found[2]} of {namespace}."
                if over
                else f"The quota {found[2]} of {namespace} refuses pods that state no amounts.",
                "Ask for less, end another job, or raise the team's quota."
                if over
                else "Give every container the requests and limits that the message names.",
                cluster.kubectl("-n", namespace, "describe", "resourcequota", found[2]),
            )


@rule("pods-refused", rank=445, for_members=True)
def find_pods_refused_by_api_server(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for refusal in pod_creation_refusals(cluster):
        # A missing RuntimeClass has its own rule. Once the class is back, the controller's next
        # attempt will pass.
        if not refusal.missing_runtime_class:
            yield refusal.finding(
                "The API server refuses its pods.",
                "Correct what the message names.",
                cluster.kubectl("describe", on=refusal.obj),
                depends_on=filter(
                    None, (refusal.subject, failed_webhook_in_message(refusal.message))
                ),
            )
