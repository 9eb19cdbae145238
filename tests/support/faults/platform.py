"""Faults of the components, their webhooks, queues and storage."""

import base64
import copy
import math

from trustme import CA

from mlrack.sandbox.certificates import issue_certificate
from tests.support.clusters import eventually
from tests.support.faults import fault
from tests.support.stage import POD, conditions, crashing, failed, owned_by, waiting

KUEUE = ("Deployment", "kueue-controller-manager", "kueue-system")
CLAIM = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
TEMPLATE = {
    "selector": {"matchLabels": {"a": "b"}},
    "template": {"metadata": {"labels": {"a": "b"}}, "spec": POD},
}


def pod_of(stage, name, namespace):
    pods = stage.all("Pod", namespace)
    return next(pod for pod in pods if pod["metadata"]["name"].rsplit("-", 2)[0] == name)


def take_down(stage, name, namespace, status):
    """What Kubernetes would make of a controller's pod with that status."""
    pod = pod_of(stage, name, namespace)
    stage.change(pod, status=status)
    stage.change(stage.get("Deployment", name, namespace), status={"availableReplicas": 0})
    for found in stage.all("EndpointSlice", namespace):
        if any(e["targetRef"]["uid"] == pod["metadata"]["uid"] for e in found["endpoints"] or []):
            stage.change(found, {"endpoints": []})


def set_image(stage, deployment, image):
    path = "/spec/template/spec/containers/0/image"
    stage.change(stage.get(*deployment), [{"op": "replace", "path": path, "value": image}])


def refuse_pods(stage, message):
    status = conditions("ReplicaFailure", True, "FailedCreate", message)
    stage.add("Deployment", "work", "ml-jobs", spec=TEMPLATE, status=status)


@fault("volcano-secret-missing", "volcano-admission-init")
def so_its_webhook_is_down(stage):
    stage.remove(stage.get("Secret", "volcano-admission-secret", "volcano-system"))
    take_down(stage, "volcano-admission", "volcano-system", waiting("ContainerCreating"))


@fault("certificate-unusable", "volcano-admission-secret is unusable: tls.crt holds no")
def garbage_for_a_certificate(stage):
    secret = stage.get("Secret", "volcano-admission-secret", "volcano-system")
    stage.change(secret, {"data": {"tls.crt": "Z2FyYmFnZQ==", "tls.key": "Z2FyYmFnZQ=="}})


@fault("certificate-unusable", "restart deployment cache-deployer-deployment")
def the_caches_key_is_another(stage):
    key = base64.b64encode(issue_certificate(CA(), "other").key).decode()
    stage.change(stage.get("Secret", "webhook-server-tls", "kubeflow"), {"data": {"key.pem": key}})


@fault("webhook-no-backend", "delete validatingwebhookconfiguration/left-over")
def left_by_other_software(stage):
    on = {"apiGroups": ["batch"], "apiVersions": ["v1"], "resources": ["cronjobs"]}
    hook = {"name": "a.example.com", "sideEffects": "None", "admissionReviewVersions": ["v1"]}
    hook["clientConfig"] = {"service": {"name": "gone", "namespace": "gone"}}
    hook["rules"] = [{**on, "operations": ["CREATE"]}]
    stage.add("ValidatingWebhookConfiguration", "left-over", webhooks=[hook])


@fault("webhook-certificate", "x509")
def another_authority(stage):
    bundle = base64.b64encode(issue_certificate(CA(), "other").certificate).decode()
    hooks = stage.get("ValidatingWebhookConfiguration", "jobset-validating-webhook-configuration")
    paths = [f"/webhooks/{n}/clientConfig/caBundle" for n in range(len(hooks["webhooks"]))]
    stage.change(hooks, [{"op": "replace", "path": path, "value": bundle} for path in paths])


def silence(stage, *pods):
    stage.sandbox.set_faults(webhook_delay=dict.fromkeys(pods, math.inf))
    stage.afterwards(stage.sandbox.set_faults)


@fault("webhook-unreachable", "kubeflow-trainer-controller-manager [")
def trainer_ready_but_silent(stage):
    silence(stage, "kubeflow-trainer")


@fault("webhook-unreachable", "jobset-webhook-service [")
def jobset_is_not_taken_for_kueue(stage):
    silence(stage, "jobset")


@fault("webhook-unreachable", "admission-service, Service/kubeflow/training-operator [")
def two_with_one_cause_are_one_finding(stage):
    silence(stage, "volcano", "training-operator")


@fault("conversion-failing", "LocalQueue")
def stored_in_the_old_version(stage):
    crd = stage.get("CustomResourceDefinition", "localqueues.kueue.x-k8s.io")
    versions = copy.deepcopy(crd["spec"]["versions"])
    for version in versions:
        version["storage"] = not version["storage"]
        # A default shows when the server has taken up the change.
        fields = version["schema"]["openAPIV3Schema"]["properties"]
        fields["staged"] = {"type": "boolean", "default": True}
    stage.change(crd, {"spec": {"versions": versions}})
    spec = {"clusterQueue": "gpu-clusterqueue"}
    eventually(lambda: "staged" in stage.dry_run("LocalQueue", "ml-jobs", spec))
    stage.add("LocalQueue", "old", "ml-jobs", spec=spec)
    gone = {"clientConfig": {"service": {"name": "gone"}}}
    stage.afterwards(lambda: eventually(lambda: _lists(stage, "LocalQueue")))
    stage.change(crd, {"spec": {"conversion": {"webhook": gone}}})


def _lists(stage, kind):
    scene = stage.scene()
    return scene.list_or_empty_if_refused(kind) and not scene.unchecked


@fault("api-service-down", "delete apiservice/v1.gone.example.com")
def service_gone(stage):
    spec = {"group": "gone.example.com", "version": "v1", "insecureSkipTLSVerify": True}
    spec |= {"groupPriorityMinimum": 1, "versionPriority": 1}
    stage.add(
        "APIService",
        "v1.gone.example.com",
        spec=spec | {"service": {"name": "a", "namespace": "b"}},
    )


@fault("pod-security", "Pod security in ml-jobs")
def privileged(stage):
    refuse_pods(stage, 'pods "work" is forbidden: violates PodSecurity "baseline:latest"')


@fault("quota-refused", "exceed the quota team")
def exceeded(stage):
    refuse_pods(stage, 'pods "work" is forbidden: exceeded quota: team, requested: cpu=9')


@fault("quota-refused", "state no amounts")
def no_requests(stage):
    refuse_pods(stage, 'pods "work" is forbidden: failed quota: team: must specify cpu')


@fault("pods-refused", "serviceaccount")
def no_account(stage):
    job = stage.add("StatefulSet", "work", "ml-jobs", spec=TEMPLATE)
    stage.event(job, "FailedCreate", 'pods "work-0" is forbidden: serviceaccount "a" not found')


@fault("component-missing", "volcano-scheduler")
def deleted(stage):
    stage.remove(stage.get("Deployment", "volcano-scheduler", "volcano-system"))


@fault("controller-down", "scaled to zero")
def so_its_webhooks_are_dead(stage):
    take_down(stage, *KUEUE[1:], {"phase": "Running", **conditions("Ready", False)})
    stage.change(stage.get(*KUEUE), {"spec": {"replicas": 0}})


@fault("pod-crashing", "kueue-controller-manager")
def a_controller_and_so_its_webhooks(stage):
    take_down(stage, *KUEUE[1:], crashing("panic"))


@fault("crd-stale", "no matches for kind")
def controller_lacks_a_crd(stage):
    take_down(stage, *KUEUE[1:], crashing('no matches for kind "Cohort"'))


@fault("kueue-trainer-mismatch", "v0.16.9")
def old_kueue(stage):
    set_image(stage, KUEUE, "example.com/kueue:v0.16.9")


@fault("jobset-twice", "Deployment/ml-jobs/jobset-controller")
def second_jobset(stage):
    stage.add("Deployment", "jobset-controller", "ml-jobs", spec=TEMPLATE)


@fault("stuck-deleting", "still use it")
def held_by_a_finalizer(stage):
    held = {"finalizers": ["kueue.x-k8s.io/resource-in-use"]}
    stage.client.delete(stage.add("ResourceFlavor", "held", meta=held))
    stage.later = 600


@fault("no-default-storage-class", "PersistentVolumeClaim/ml-jobs/data is Pending")
def none_is_default(stage):
    off = {"storageclass.kubernetes.io/is-default-class": "false"}
    stage.change(stage.get("StorageClass", "local-path"), {"metadata": {"annotations": off}})
    kind = "PersistentVolumeClaim"
    # Admission reads the classes from a cache.
    eventually(lambda: "storageClassName" not in stage.dry_run(kind, "ml-jobs", CLAIM)["spec"])
    stage.add(kind, "data", "ml-jobs", spec=CLAIM)


@fault("storage-class-missing", "class fast")
def misspelt(stage):
    stage.add("PersistentVolumeClaim", "data", "ml-jobs", spec=CLAIM | {"storageClassName": "fast"})


@fault("volume-released", "claimRef")
def claim_made_again(stage):
    spec = {"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"}}
    spec |= {"hostPath": {"path": "/a"}, "claimRef": {"namespace": "ml-jobs", "name": "data"}}
    stage.add("PersistentVolume", "kept", spec=spec, status={"phase": "Released"})
    stage.add("PersistentVolumeClaim", "data", "ml-jobs", spec=CLAIM | {"volumeName": "kept"})


@fault("claim-unbound", "create process timeout")
def provisioner_fails(stage):
    claim = stage.add("PersistentVolumeClaim", "data", "ml-jobs", spec=CLAIM)
    stage.event(claim, "ProvisioningFailed", "create process timeout after 120 seconds")


@fault("mount-failed", "gpu-1 has no NFS client")
def no_helper(stage):
    said = "mount failed: exit status 32: you might need a /sbin/mount.<type> helper program."
    stage.event(stage.pod(status=waiting("ContainerCreating")), "FailedMount", said)


@fault("efs-outside-aws", "plain NFS")
def on_bare_metal(stage):
    stage.add("DaemonSet", "efs-csi-node", "kube-system", spec=TEMPLATE)


@fault("pipelines-dev-overlay", "Google Cloud")
def proxy_agent(stage):
    stage.add("Deployment", "proxy-agent", "kubeflow", spec=TEMPLATE)


@fault("pipelines-dev-overlay", "unreleased")
def master_images(stage):
    set_image(stage, ("Deployment", "ml-pipeline", "kubeflow"), "example.com/api-server:master")


@fault("cache-certificate-unsigned", "approved")
def no_signer(stage):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    builder = x509.CertificateSigningRequestBuilder(x509.Name.from_rfc4514_string("CN=cache"))
    signed = builder.sign(ec.generate_private_key(ec.SECP256R1()), hashes.SHA256())
    text = base64.b64encode(signed.public_bytes(serialization.Encoding.PEM)).decode()
    spec = {"request": text, "signerName": "example.com/none", "usages": ["server auth"]}
    request = stage.add("CertificateSigningRequest", "cache-server.kubeflow", spec=spec)
    stage.client.patch(request, {"status": conditions("Approved", True)}, subresource="approval")
    stage.remove(stage.get("Secret", "webhook-server-tls", "kubeflow"))


@fault("mysql-data", "root squash")
def on_nfs_and_so_the_api_crashes(stage):
    take_down(stage, "mysql", "kubeflow", crashing("chown: changing ownership of '/var/lib/mysql'"))
    take_down(stage, "ml-pipeline", "kubeflow", crashing("dial tcp: connection refused"))


@fault("artifact-store-full", "object store is full")
def no_free_volumes(stage):
    stage.pod(namespace="kubeflow", status=failed("No writable volumes and no free volumes left"))


@fault("pipeline-runner-forbidden", "may not create a PyTorchJob in ml-jobs")
def binding_deleted(stage):
    stage.remove(*stage.all("RoleBinding", "ml-jobs"))


@fault("pipeline-runner-forbidden", "something in other")
def step_refused(stage):
    said = (
        'User "system:serviceaccount:kubeflow:pipeline-runner" cannot create resource '
        '"pytorchjobs" in API group "kubeflow.org" in the namespace "other"'
    )
    stage.pod(namespace="kubeflow", status=failed(said))


def add_dex(stage, config):
    stage.add("ConfigMap", "dex", "auth", data={"config.yaml": config})
    return stage.add("Deployment", "dex", "auth", spec=TEMPLATE)


@fault("dex-config", "a@example.com has neither")
def no_hash(stage):
    add_dex(stage, "staticPasswords: [{email: a@example.com}]")


@fault("dex-config", "default account")
def default_account(stage):
    add_dex(stage, "staticPasswords: [{email: user@example.com, hashFromEnv: DEX_USER_PASSWORD}]")


@fault("dex-not-restarted", "rollout restart")
def edited_by_hand(stage):
    status = waiting("") | conditions("Ready", True)
    status["containerStatuses"][0]["state"] = {"running": {"startedAt": "2020-01-01T00:00:00Z"}}
    owner = {"ownerReferences": owned_by(add_dex(stage, "issuer: a"))}
    stage.pod("dex", "auth", meta=owner, status=status)


@fault("profile-failed", "owner=a@example.com")
def namespace_came_first(stage):
    stage.add("Profile", "auth", spec={"owner": {"kind": "User", "name": "a@example.com"}})


@fault("object-missing", "LocalQueue/ml-jobs/gpu-queue")
def queue_deleted(stage):
    stage.remove(stage.get("LocalQueue", "gpu-queue", "ml-jobs"))


@fault("object-missing", "ServiceAccount/kueue-system/kueue-controller-manager")
def recorded_objects_deleted(stage):
    for kind, name in (
        ("ServiceAccount", "kueue-controller-manager"),
        ("RoleBinding", "kueue-leader-election-rolebinding"),
    ):
        stage.remove(stage.get(kind, name, "kueue-system"))


@fault("object-missing", "ResourceFlavor")
def flavor_deleted_so_the_queue_is_inactive(stage):
    stage.remove(*stage.all("ResourceFlavor"))
    stage.change(stage.all("ClusterQueue")[0], status=conditions("Active", False))


@fault("queue-inactive", "stopPolicy")
def stopped(stage):
    stage.change(stage.all("ClusterQueue")[0], {"spec": {"stopPolicy": "Hold"}})
    stage.change(
        stage.get("LocalQueue", "gpu-queue", "ml-jobs"), status=conditions("Active", False)
    )


@fault("queue-without-gpus", "the nodes have 8")
def quota_of_zero(stage):
    (queue,) = stage.all("ClusterQueue")
    for resource in queue["spec"]["resourceGroups"][0]["flavors"][0]["resources"]:
        resource["nominalQuota"] = 0
    stage.change(queue, {"spec": queue["spec"]})


@fault("flavor-without-nodes", "rack=9")
def labels_match_nothing(stage):
    stage.change(stage.all("ResourceFlavor")[0], {"spec": {"nodeLabels": {"rack": "9"}}})


@fault("kueue-integration-off", "kubeflow.org/pytorchjob")
def framework_removed(stage):
    config = stage.get("ConfigMap", "kueue-manager-config", "kueue-system")
    data = {k: v.replace("kubeflow.org/pytorchjob", "x") for k, v in config["data"].items()}
    stage.change(config, {"data": data})


@fault("volcano-queue-closed", "vcctl queue operate")
def closed(stage):
    stage.change(stage.get("Queue", "default"), status={"state": "Closed"})


@fault("sidecar-missing", "accepts any user name")
def a_page_that_started_without_the_injector(stage):
    pod = pod_of(stage, "ml-pipeline-ui", "kubeflow")
    stage.change(pod, {"metadata": {"annotations": {"mlrack/mesh": "1"}}})
