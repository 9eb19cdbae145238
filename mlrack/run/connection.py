"""Connect a run to its cluster, and match the surveyed machines with the cluster's nodes."""

from dataclasses import replace

from pyinfra import logger

from mlrack import access
from mlrack.errors import MlrackError
from mlrack.kube.client import Client
from mlrack.kube.history import HISTORY
from mlrack.kube.lock import LeaseLock
from mlrack.kube.nodes import RETURNING, drain_state
from mlrack.kube.objects import dig
from mlrack.run.survey import HostSurvey
from mlrack.settings import Settings
from mlrack.site import Site

#: The key of the record's note that lists the hosts whose nodes `mlrack node retire` has deleted.
RETIRED = "retired_hosts"


class ClusterConnection:
    """An mlrack run's connection to its Kubernetes cluster, with the Site that tasks use."""

    def __init__(
        self, settings: Settings, survey: HostSurvey, *, need_cluster: bool, returning_node: str
    ) -> None:
        """Connect to the cluster. Without `need_cluster`, go on without one if that fails.

        `returning_node` names a drained node, or its host, that is read and prepared anyway.
        """
        self._survey = survey
        self._history_version = ""
        control_plane = [host for host in survey.hosts if "control_plane" in host.groups]
        try:
            self.site = site_logging_to_pyinfra(settings, access.connect(settings, control_plane))
            if need_cluster and settings.lock_timeout:
                self._wait_for_other_run(settings.lock_timeout)
            nodes = access.match_nodes(survey.machines, self.site.nodes)
            survey.set_machines(replace(m, node=nodes.get(m.name)) for m in survey.machines)
        except MlrackError as error:
            if need_cluster:
                raise
            logger.warning("%s", f"{error.cause} Going on without the cluster.")
            self.site = site_logging_to_pyinfra(settings, None)
        self.site.machines = survey.machines
        self._skip_drained_and_retired_hosts(returning_node)

    def has_another_run_started(self) -> bool:
        """Return whether another run has locked the cluster since this run first waited for it."""
        has_waited = bool(self.site.settings.lock_timeout)
        return has_waited and self._history_version != _history_resource_version(self.site.cluster)

    def _wait_for_other_run(self, timeout: float) -> None:
        """Wait until the cluster's lock is free, and reread the hosts' facts if it was held.

        Another run's half-finished work would look like drift, or fail a check.
        """
        site = self.site
        LeaseLock(site.cluster).wait_until_free(
            timeout, lambda text: site.warn(f"This run was delayed, {text}.")
        )
        self._history_version = _history_resource_version(site.cluster)
        site.cluster.discovery.clear_cache()
        if site.warnings:
            self._survey.read_all()

    def _skip_drained_and_retired_hosts(self, returning_node: str) -> None:
        """Keep drained and retired hosts, which may be off or in repair, from failing the run."""
        site, kept, excused = self.site, [], set()
        states = {member.name: drain_state(member.obj) for member in site.nodes_with_settings()}
        for machine in site.machines:
            state = states.get(machine.node or "")
            is_returning = state == RETURNING or returning_node in (machine.name, machine.node)
            if not machine.node and machine.name in (site.get_persistent_note(RETIRED) or ()):
                site.warn(f"{machine.name} is retired. Take it out of the inventory.")
                site.retired.append(machine.name)
                excused.add(machine.name)
            elif state and not (machine.facts and is_returning):
                kept.append(replace(machine, facts=None))
                excused.add(machine.name)
            else:
                kept.append(machine)
        self._survey.set_machines(kept)
        self._survey.ignore_hosts(excused)


def site_logging_to_pyinfra(settings: Settings, cluster: Client | None) -> Site:
    """Return a Site, the tasks' context, whose warnings and progress go to pyinfra's log."""
    site = Site(settings, cluster)
    site.on_warning = lambda text: logger.warning("%s", text)
    site.progress = lambda text: logger.info("%s", text)
    return site


def _history_resource_version(client: Client) -> str:
    """Return the resourceVersion of the ConfigMap that lists mlrack's runs.

    It changes whenever a run takes the cluster's lock.
    """
    return str(dig(client.reread(HISTORY), "metadata", "resourceVersion", default=""))
