"""Adopting and removing local-path."""

import json
from collections.abc import Iterator

from mlrack.component import Neighbour, Rules
from mlrack.kube.objects import Obj
from mlrack.kube.pods import workload_of
from mlrack.site import Site
from mlrack.tasks.common.mounts import pods_mounting

CLASS = "local-path"


class LocalPathRules(Rules):
    main = "local-path-provisioner"
    singletons = (main,)
    neighbours = (Neighbour("provisioner of rancher.io/local-path", (f"*{main}",)),)

    def is_rival(self, workload: Obj) -> bool:
        """One under another provisioner name serves other classes, and is needed by them."""
        text = json.dumps(workload["spec"]["template"]["spec"]["containers"])
        is_named = "provisioner-name" in text or "PROVISIONER_NAME" in text
        return not is_named or "rancher.io/local-path" in text

    def jobs(self, site: Site) -> Iterator[Obj]:
        """Services never end, and a volume that is mounted outlives its provisioner."""
        pods = pods_mounting(site, lambda spec: spec.get("storageClassName") == CLASS)
        return (pod for pod in pods if not workload_of(pod))
