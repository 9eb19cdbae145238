"""Read and cache the facts of the hosts that are meant to be nodes. This needs no cluster."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import gevent.pool
from pyinfra.api.host import Host
from pyinfra.api.state import State

from mlrack.errors import MlrackError, Problem
from mlrack.facts import HostFacts, read_facts
from mlrack.pyinfra_internals import clear_host_failures
from mlrack.run.settings import InventorySettings
from mlrack.settings.loading import NODE_GROUPS
from mlrack.site import Machine


class UpdatesHostFacts:
    """A base of the pyinfra commands that change a host only inside `HostSurvey.changing`.

    After any other command, the host is surveyed again.
    """


class HostSurvey:
    """The machines of an inventory, with their facts. Creating the survey reads the hosts."""

    def __init__(self, state: State, settings: InventorySettings) -> None:
        #: The hosts that are in a group of nodes.
        self.hosts: list[Host] = [host for host in state.inventory if NODE_GROUPS & {*host.groups}]
        #: A machine for each host. This list is updated in place, so a Site can share it.
        self.machines: list[Machine] = []
        #: A problem for each host that is connected, but whose facts could not be read.
        self.problems: list[Problem] = []
        self._state, self._settings = state, settings.by_host
        self._folders = settings.cluster_wide.host_data_folders
        self._positions: dict[str, int] = {}
        self._stale: set[Host] = set()
        self._excused: set[str] = set()
        self.read_all()

    def read_all(self) -> None:
        """Read every host's facts, replacing the cached facts and the errors from reading them."""
        self.problems = []
        self.set_machines(
            Machine(host.name, None, frozenset(host.groups), self._settings[host.name], facts)
            for host, facts in zip(
                self.hosts, self._read_facts_in_parallel(self.hosts), strict=True
            )
        )

    def set_machines(self, machines: Iterable[Machine]) -> None:
        self.machines[:] = list(machines)
        self._positions = {machine.name: index for index, machine in enumerate(self.machines)}

    def machine(self, host: Host) -> Machine | None:
        index = self._positions.get(host.name)
        return None if index is None else self.machines[index]

    def facts(self, host: Host, folders: Iterable[str] = ()) -> HostFacts:
        """Return the host's facts, from the cache if the cached facts cover `folders`."""
        self.refresh([host])
        machine = self.machine(host)
        if machine and machine.facts and set(folders) <= set(self._folders):
            return machine.facts
        return read_facts(host, [*self._folders, *folders])

    @contextmanager
    def changing(self, host: Host, facts_after: HostFacts | None) -> Iterator[None]:
        """Run a block that changes the host, and then cache `facts_after` as its facts.

        If they are None, or if the block fails, the facts are stale. Stale facts stay stale.
        """
        try:
            yield
        except BaseException:
            self.expire([host])
            raise
        if facts_after and (machine := self.machine(host)) and machine.facts:
            self._set_facts(host, facts_after)
        else:
            self.expire([host])

    def expire(self, hosts: Iterable[Host]) -> None:
        """Mark the facts of these hosts as stale."""
        self._stale.update(hosts)

    def refresh(self, hosts: Iterable[Host]) -> None:
        """Read the facts again for those of the hosts whose facts are stale."""
        due = [host for host in hosts if host in self._stale and host.name in self._positions]
        self._stale.difference_update(due)
        for host, facts in zip(due, self._read_facts_in_parallel(due), strict=True):
            self._set_facts(host, facts)

    def ignore_hosts(self, names: set[str]) -> None:
        """Stop reading these hosts, and keep their failures so far from failing the run."""
        self._excused |= names
        self.problems = [problem for problem in self.problems if problem.subject not in names]
        clear_host_failures(self._state, {host for host in self.hosts if host.name in names})

    def _set_facts(self, host: Host, facts: HostFacts | None) -> None:
        index = self._positions[host.name]
        self.machines[index] = replace(self.machines[index], facts=facts)

    def _read_facts_in_parallel(self, hosts: list[Host]) -> list[HostFacts | None]:
        return list(gevent.pool.Pool(self._state.config.PARALLEL).map(self._read_host_facts, hosts))

    def _read_host_facts(self, host: Host) -> HostFacts | None:
        if host not in self._state.active_hosts or host.name in self._excused:
            return None
        try:
            return read_facts(host, self._folders)
        except MlrackError as error:
            self.problems.append(Problem(host.name, error.cause, error.remedy))
            return None
