"""The backup that comes before an upgrade of Pipelines."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from mlrack import backup
from mlrack.backup import pipelines
from mlrack.component import Step, Upgrade
from mlrack.errors import MlrackError, Problem, caution
from mlrack.kube.changes import Change
from mlrack.pins import numbers
from mlrack.site import Site

# A rebuild backs up and uninstalls before it upgrades. If it is killed, the next night's goes on.
_RECENT = timedelta(days=2)


class BackupFirst(Step):
    name = "Pipelines: back up before the upgrade"
    component = pipelines.NAME
    occasion = "upgrade"
    without = "To upgrade without a backup, give --data backup_folder=null."

    def __init__(self, site: Site, upgrade: Upgrade) -> None:
        self._site, self._upgrade = site, upgrade

    def problems(self) -> Iterator[Problem]:
        """Its rows of the preflight table."""
        if not self.is_due():
            return
        site = self._site
        try:
            if earlier := self._made_before_the_uninstall():
                cause = f"It is uninstalled, so no backup can be made before its {self.occasion}."
                yield caution(self.component, cause, f"The way back is {earlier}.")
                return
            backup.check(site.settings)
            for store in pipelines.stores(site):
                store.require_running(site)
        except MlrackError as error:
            yield Problem("backup_folder", error.cause, f"{error.remedy} {self.without}")

    def plan(self) -> list[Change]:
        if not self.is_due() or self._made_before_the_uninstall():
            return []
        note = (
            f"into {self._site.settings.backup_folder}, since the {self.occasion} has no way back"
        )
        return [Change("run", "a backup", note=note)]

    def execute(self) -> None:
        try:
            backup.make_backup(self._site)
        except MlrackError as error:
            cause = f"The backup has failed, so the {self.occasion} has not begun. {error.cause}"
            raise MlrackError(cause, f"{error.remedy} {self.without}") from None

    def is_due(self) -> bool:
        site, running, wanted = self._site, self._upgrade.running, self._upgrade.wanted
        if not site.settings.backup_folder or (running == wanted and numbers(wanted)):
            return False
        changes = running not in ("", wanted)
        if not changes and (written := numbers(pipelines.data_version(site))):
            coming = numbers(wanted) or numbers(site.settings.version_of(self.component))
            changes = written < coming
        return changes and bool(pipelines.stores(site))

    def _made_before_the_uninstall(self) -> str:
        site, folder = self._site, self._site.settings.backup_folder
        if not folder or any(store.live(site) for store in pipelines.stores(site)):
            return ""
        from mlrack.backup.thinning import backups_of

        for each in backups_of(folder, pipelines.cluster_id(site)):
            is_recent = datetime.now(UTC) - each.manifest.created < _RECENT
            if is_recent and each.manifest.pipelines == pipelines.data_version(site):
                return str(each.path)
        return ""
