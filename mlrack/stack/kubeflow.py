"""What belongs to a full Kubeflow that is on the cluster already, and must be left to it."""

from collections.abc import Callable, Iterator

from mlrack.errors import Problem
from mlrack.kube.objects import Obj, labels, name_of, owners
from mlrack.kube.ownership import is_ours
from mlrack.site import Site

PROFILE_API = "kubeflow.org/v1"

# Our components that it may have too: the namespace and the name of their main Deployment.
_OVERLAP = {
    "pipelines": ("kubeflow", "ml-pipeline"),
    "trainer_v1": ("kubeflow", "training-operator"),
    "trainer_v2": ("kubeflow-system", "kubeflow-trainer-controller-manager"),
}


def is_present(site: Site) -> bool:
    return site.live.serves(PROFILE_API, "Profile")


def namespaces(site: Site) -> dict[str, Obj]:
    """All of the cluster's, by name, from one request."""

    def index() -> dict[str, Obj]:
        return {name_of(obj): obj for obj in site.live.list("v1", "Namespace")}

    return site.live.once(("namespaces by name",), index)


def without_its_namespaces(site: Site, objects: list[Obj]) -> list[Obj]:
    """Their labels decide on sidecars and pod security, so we may use them but not apply them."""
    if not is_present(site):
        return objects
    return [o for o in objects if o["kind"] != "Namespace" or not _its_namespace(site, name_of(o))]


def check(site: Site, is_selected: Callable[[str], bool]) -> Iterator[Problem]:
    """Where Kubeflow has a component of its own, adoption says so. This is for where it has not."""
    if not is_present(site):
        return
    for component, (home, name) in _OVERLAP.items():
        level = labels(_its_namespace(site, home)).get("pod-security.kubernetes.io/enforce")
        wanted = site.enabled(component) and is_selected(component)
        barred = wanted and level == "restricted"
        if barred and not site.live.get("apps/v1", "Deployment", name, home):
            yield Problem(
                component,
                f"It would go into {home}, which Kubeflow keeps at pod security `restricted`.",
                f"Set {component}_enabled = False, and add it with Kubeflow's own manifests.",
            )


def _its_namespace(site: Site, name: str) -> Obj | None:
    live = namespaces(site).get(name)
    if live is None or is_ours(live):
        return None
    homes = {home for home, _ in _OVERLAP.values()}
    of_profile = any(owner["kind"] == "Profile" for owner in owners(live))
    return live if name in homes or of_profile else None
