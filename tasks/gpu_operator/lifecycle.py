"""Adopting, upgrading and removing the GPU Operator."""

import re
from collections.abc import Iterator
from typing import Any

from mlrack import pins
from mlrack.component import Disruption, Rules, Step, Upgrade
from mlrack.kube.changes import Change, FieldChange
from mlrack.kube.compare import ObjectDiff
from mlrack.kube.objects import Obj, containers, dig, labels, namespace_of, owners
from mlrack.lifecycle.programs import foreign_workloads
from mlrack.pins import minor
from mlrack.site import Site

from .labels import NodeLabels
from .neighbours import NEIGHBOURS
from .nodes import NAMESPACE
from .rollout import PauseUpgrades
from .setup import GpuSetup, is_paused, live_policy
from .work import driver_users, gpu_pods, mig_users

_DRIVER_POD = re.compile(r"spec\.(daemonsets|gds|gdrcopy|driver(?!\.upgradePolicy))\b")
_AUTO_UPGRADE = ("spec", "driver", "upgradePolicy", "autoUpgrade")


class GpuRules(Rules):
    main = "gpu-operator"
    singletons = (main, "*node-feature-discovery*")
    notes = ("gpu_check", "gpu_capacity")
    neighbours = NEIGHBOURS

    def is_rival(self, workload: Obj) -> bool:
        """AMD's operator and device plugin have images of the same names."""
        images = (each["image"] for each in containers(workload["spec"]["template"]["spec"]))
        return not any("rocm/" in image for image in images)

    def remnants(self, site: Site) -> Iterator[Obj]:
        """An operator in another namespace has its drivers there, and ours would add a second."""
        for workload in foreign_workloads(site):
            elsewhere = namespace_of(workload) != NAMESPACE
            if elsewhere and any(owner["kind"] == "ClusterPolicy" for owner in owners(workload)):
                yield workload

    def waypoints(self, site: Site, upgrade: Upgrade) -> list[str]:
        """NVIDIA supports an upgrade to the next release line only."""
        # Adoption may have removed the old operator, but never its policy.
        running = upgrade.running or labels(live_policy(site)).get("app.kubernetes.io/version", "")
        low, high = minor(running), minor(upgrade.wanted)
        lines = {minor(version): version for version in pins.versions("gpu-operator")}
        return [version for line, version in lines.items() if low and low < line < high]

    def at_waypoint(self, site: Site) -> dict[str, Any]:
        """Each release has a driver of its own, and one change of driver is enough."""
        version = _driver(live_policy(site)) or site.settings.gpu_driver_version
        return {} if GpuSetup(site).per_group else {"gpu_driver_version": version}

    def before_upgrade(self, site: Site, upgrade: Upgrade) -> Iterator[Step]:
        diff = upgrade.diff("ClusterPolicy")
        paths = [field.path for field in diff.fields] if diff and diff.action else []
        changes = upgrade.running not in ("", upgrade.wanted) or any(map(_DRIVER_POD.match, paths))
        if changes and _driver(live_policy(site)) and GpuSetup(site).rolls_by_turns:
            yield PauseUpgrades(site)

    def side_effects(self, site: Site, upgrade: Upgrade) -> Iterator[Change]:
        diff = upgrade.diff("ClusterPolicy")
        if diff and diff.action:
            old, new = _driver(live_policy(site)), _driver(diff.desired)
            if old and new and old != new:
                yield Change(
                    "restart",
                    "the GPU driver",
                    (FieldChange("driver.version", old, new),),
                    f"{old} to {new}, on one idle node at a time. "
                    "gpu_driver_version keeps a driver",
                )

    def jobs(self, site: Site) -> Iterator[Obj]:
        return iter(gpu_pods(site))

    def disruptions(self, site: Site, diff: ObjectDiff) -> Iterator[Disruption]:
        paths = {field.path for field in diff.fields} if diff.ref.kind == "ClusterPolicy" else set()
        # Unless it is paused, the operator answers a change of that pod by evicting GPUs' users.
        if ".".join(_AUTO_UPGRADE) in paths and not is_paused(diff.desired["spec"]):
            yield Disruption("its own driver upgrade", (_AUTO_UPGRADE,), driver_users(site))
        if (driver := set(filter(_DRIVER_POD.match, paths))) and not GpuSetup(site).rolls_by_turns:
            loaded = _driver(diff.desired) if driver == {"spec.driver.version"} else None
            # The validator's settings follow the driver's version.
            parts = tuple(("spec", part) for part in ("driver", "daemonsets", "validator"))
            yield Disruption("its change of driver", parts, driver_users(site, loaded))
        if "spec.mig.strategy" in paths:
            yield Disruption("its change of MIG strategy", (("spec", "mig"),), mig_users(site))

    def upgrade_users(self, site: Site, upgrade: Upgrade) -> list[Obj]:
        """Each version of the operator makes the driver's pod its own way."""
        changes = upgrade.running not in ("", upgrade.wanted)
        is_adopted = site.settings.adopt and any(self.remnants(site))
        return driver_users(site) if changes or is_adopted else []

    def reasons_to_stay(self, site: Site) -> Iterator[str]:
        spec = live_policy(site).get("spec")
        if any(dig(spec, part, "enabled") is not False for part in ("driver", "toolkit")):
            yield "its going would unload the driver, or restart the hosts' runtimes"

    def after_removal(self, site: Site) -> list[Step]:
        # Not earlier: without our labels the operator would start its driver on every node.
        return [NodeLabels(site, remove=True)]


def _driver(policy: Obj) -> str:
    """The version of the policy's own driver. Empty where hosts or NVIDIADrivers bring them."""
    driver = dig(policy, "spec", "driver", default={})
    elsewhere = driver.get("enabled") is False or driver.get("useNvidiaDriverCRD")
    return "" if elsewhere else str(driver.get("version", ""))
