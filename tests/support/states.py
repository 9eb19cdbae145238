"""A sandbox's state with all that differs by chance left out, and runs that are cut short."""

import json
import re
import time

from mlrack.kube.names import WEBHOOK_CONFIGURATIONS
from mlrack.kube.objects import Ref, dig, is_condition_true
from mlrack.kube.record import RECORD
from mlrack.sandbox.hosts import host_file_system
from tests.support.clusters import eventually, mlrack_writes
from tests.support.deploying import finish, start

# Made by Kubernetes, under names of its own.
_PASSING = {
    *("ComponentStatus", "ControllerRevision", "EndpointSlice", "Endpoints", "Event"),
    *("IPAddress", "Lease", "PersistentVolume", "Pod", "ReplicaSet"),
}
_BY_CHANCE = {
    *("caBundle", "clusterIP", "clusterIPs", "creationTimestamp", "generation", "managedFields"),
    *("resourceVersion", "status", "uid", "volumeName", "ca.crt"),
    "batch.kubernetes.io/controller-uid",
    "controller-uid",
    "deployment.kubernetes.io/revision",
    "deprecated.daemonset.template.generation",
    "volume.kubernetes.io/selected-node",
    *("volume.kubernetes.io/storage-provisioner", "volume.beta.kubernetes.io/storage-provisioner"),
}


def state(sandbox):
    """Name -> content, for every object and for the hosts' files of ours."""
    client, found = sandbox.client(), {}
    for resource in client.discovery.resources():
        if "list" in resource.verbs and resource.kind not in _PASSING:
            for obj in client.list(resource.api_version, resource.kind):
                found[str(Ref.of(obj))] = _plain(_readable(obj))
    found.pop("ConfigMap/kube-system/extension-apiserver-authentication", None)
    found.pop("ConfigMap/kube-system/kube-apiserver-legacy-service-account-token-tracking", None)
    found.pop("ConfigMap/kube-system/mlrack-history", None)
    found.pop("Service/default/kubernetes")
    volumes = client.list("v1", "PersistentVolume")
    found["volumes"] = sorted(dig(volume, "spec", "claimRef", "name") for volume in volumes)
    found["locks"] = [lease["metadata"]["name"] for lease in _locks(client)]
    for node in sandbox.nodes:
        etc = host_file_system(sandbox.folder, node).path("/etc")
        found |= {f"{node}:{f.relative_to(etc)}": f.read_text() for f in etc.rglob("*mlrack*")}
    return found


def assert_same_state(sandbox, expected):
    """Controllers take a moment to follow, so this waits for them."""

    def same():
        found = state(sandbox)
        names = [name for name in {*found, *expected} if found.get(name) != expected.get(name)]
        assert not names, [(name, found.get(name), expected.get(name)) for name in names[:3]]
        return True

    eventually(same, timeout=60)


def wreckage(sandbox):
    """Namespaces that are going, and webhooks and APIServices that have no backend."""
    client = sandbox.client()
    found = [
        str(Ref.of(obj))
        for obj in client.list("v1", "Namespace")
        if obj["status"]["phase"] != "Active"
    ]
    for service in client.list("apiregistration.k8s.io/v1", "APIService"):
        if not is_condition_true(service, "Available"):
            found.append(str(Ref.of(service)))
    served = {
        (each["metadata"]["namespace"], each["metadata"]["labels"]["kubernetes.io/service-name"])
        for each in client.list("discovery.k8s.io/v1", "EndpointSlice")
        if each.get("endpoints")
    }
    for kind in WEBHOOK_CONFIGURATIONS:
        for configuration in client.list("admissionregistration.k8s.io/v1", kind):
            for hook in configuration["webhooks"]:
                service = hook["clientConfig"]["service"]
                if (service["namespace"], service["name"]) not in served:
                    found.append(hook["name"])
    return found


def claims(sandbox):
    found = sandbox.client().list("v1", "PersistentVolumeClaim")
    return {
        claim["metadata"]["name"]: (claim["metadata"]["uid"], claim["spec"].get("volumeName"))
        for claim in found
    }


def work(sandbox):
    """mlrack's writes so far, without those to its lock and its history."""
    aside = ("/leases", "/mlrack-history")
    writes = (w for w in mlrack_writes(sandbox) if not any(text in w for text in aside))
    return [w for w in writes if w != "create /api/v1/namespaces/kube-system/configmaps"]


def start_until(sandbox, command, reached, **data):
    """The command's process, once `reached(its writes)`. It must not end before."""
    before, size = len(work(sandbox)), 0
    process = start(sandbox, *command, **data)
    deadline = time.monotonic() + 900
    while time.monotonic() < deadline:
        ended = process.poll() is not None
        if size != (size := sandbox.audit_log.stat().st_size) and reached(work(sandbox)[before:]):
            return process
        if ended:
            break
        time.sleep(0.01)
    process.kill()
    raise AssertionError(f"It did not get that far:\n{finish(process).output}")


def kill_after(sandbox, command, writes, **data):
    """kill -9 once it has made that many writes, or one whose path holds that text."""

    def reached(made):
        return len(made) >= writes if isinstance(writes, int) else any(writes in w for w in made)

    process = start_until(sandbox, command, reached, **data)
    process.kill()
    finish(process)
    return process.pid


def drop_lock_of(sandbox, pid):
    """A run that was killed after its last write leaves a lock that no re-run has to take."""
    client = sandbox.client()
    for lease in _locks(client):
        if f"(pid {pid})" in lease["spec"]["holderIdentity"]:
            client.delete(lease)


def _locks(client):
    leases = client.list("coordination.k8s.io/v1", "Lease", "kube-system")
    return [lease for lease in leases if lease["metadata"]["name"].startswith("mlrack")]


def _readable(obj):
    if obj["kind"] == "Secret":
        return {**obj, "data": sorted(obj.get("data", {}))}
    if Ref.of(obj) == RECORD:
        return json.loads(obj["data"]["record.json"])
    # The id of verify's login follows its generated password, and Dex's digest follows that id.
    if str(Ref.of(obj)) == "ConfigMap/auth/dex":
        config = re.sub(r"(username: verify\s+userID:) \S+", r"\1", obj["data"]["config.yaml"])
        return {**obj, "data": {**obj["data"], "config.yaml": config}}
    if str(Ref.of(obj)) == "Deployment/auth/dex":
        obj["spec"]["template"]["metadata"].get("annotations", {}).pop("mlrack/config", None)
    return obj


def _plain(value):
    if isinstance(value, dict):
        return {key: _plain(child) for key, child in value.items() if key not in _BY_CHANCE}
    return [_plain(item) for item in value] if isinstance(value, list) else value
