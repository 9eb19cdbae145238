"""The Prometheus Operator's pods and conditions. Nothing is scraped."""

from mlrack.kube.objects import Obj, is_deleted, name_of, namespace_of, owners
from mlrack.sandbox.simulator.world import World, is_serving, new_condition, set_status

_KINDS = ("Prometheus", "Alertmanager")
_MANAGER = "PrometheusOperator"


def step(world: World) -> None:
    if not world.synced(*_KINDS):
        return
    servers = {obj["metadata"]["uid"]: obj for kind in _KINDS for obj in world.all(kind)}
    for pod in (pod for pod in world.all("Pod") if not is_deleted(pod)):
        if any(owner["kind"] in _KINDS and owner["uid"] not in servers for owner in owners(pod)):
            world.delete(pod)  # The real collector learns of a new kind only every half minute.
    for server in servers.values() if world.pod_of("prometheus-operator") else ():
        name = f"{server['kind'].lower()}-{name_of(server)}"
        if not (pod := world.get("Pod", f"{name}-0", namespace_of(server)) or {}):
            world.create(_pod(server, name), _MANAGER)
        found = new_condition(server, "Available", bool(pod) and is_serving(pod))
        found["observedGeneration"] = server["metadata"]["generation"]
        set_status(world, server, {"conditions": [found]}, _MANAGER)


def _pod(server: Obj, name: str) -> Obj:
    own = server["spec"]
    owner = {"apiVersion": "monitoring.coreos.com/v1", "kind": server["kind"], "controller": True}
    owner |= {key: server["metadata"][key] for key in ("name", "uid")}
    claim = {"name": "db", "persistentVolumeClaim": {"claimName": f"{name}-db-{name}-0"}}
    spec = {key: own.get(key) for key in ("affinity", "tolerations", "serviceAccountName")}
    spec["containers"] = [{"name": server["kind"].lower(), "image": own.get("image", name)}]
    spec["volumes"] = [claim] if "storage" in own else []
    metadata = {"name": f"{name}-0", "namespace": namespace_of(server), "ownerReferences": [owner]}
    return {"kind": "Pod", "metadata": metadata, "spec": spec}
