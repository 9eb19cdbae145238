"""Require a backup before an upgrade that irreversibly rewrites a component's data."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

from mlrack.backup import pipelines
from mlrack.backup.applications import PIPELINES, BackedUpApplication
from mlrack.backup.last_folder import last_backup_folder
from mlrack.backup.preconditions import (
    databases_and_stores_to_back_up,
    require_writable_backup_folder,
)
from mlrack.component import Step, Upgrade
from mlrack.errors import MlrackError, Problem, warning_problem
from mlrack.kube.changes import Change
from mlrack.kube.compare import ObjectDiff
from mlrack.kube.objects import Obj, dig
from mlrack.kube.ownership import is_managed_by_mlrack
from mlrack.pins import version_numbers
from mlrack.site import Site

# A backup of the day before yesterday still counts, so that a nightly run finds the last night's.
_RECENT = timedelta(days=2)


class BackupBeforeUpgrade(Step):
    """A step that makes a backup before an upgrade, if `backup_folder` is set.

    If there is no backup and none can be made, `reason_to_hold_upgrade` says why it must wait.
    """

    name = "Back up before the upgrade"
    occasion = "upgrade"
    without = "To upgrade without a backup, give --data backup_folder=null."

    def __init__(
        self, site: Site, upgrade: Upgrade, application: BackedUpApplication = PIPELINES
    ) -> None:
        self.component = application.component
        self._site, self._upgrade, self._application = site, upgrade, application

    def is_due(self) -> bool:
        """Return whether the run upgrades a server that may rewrite its stored data at startup."""
        changes = self._changes_data_store_image_tag() or (
            self._application is PIPELINES and self._will_migrate_database()
        )
        return changes and bool(self._application.stores(self._site))

    def reason_to_hold_upgrade(self) -> str:
        """Return why the upgrade must wait, or "" if it may go ahead."""
        if (
            not self.is_due()
            or self._is_backup_waived()
            or not (obstacle := self._why_backup_is_impossible())
        ):
            return ""
        cause, remedy = obstacle.cause, f"{obstacle.remedy} {self.without}"
        return f"its upgrade has no way back, and waits for a backup. {cause} {remedy}"

    def missing_backup_errors(self) -> Iterator[Problem]:
        """Yield a preflight error if an irreversible change is due and no backup can be made."""
        if self.is_due() and (obstacle := self._why_backup_is_impossible()):
            yield Problem("backup_folder", obstacle.cause, f"{obstacle.remedy} {self.without}")

    def backup_warnings(self) -> Iterator[Problem]:
        """Yield a warning if an irreversible upgrade has no backup, or relies on an earlier one."""
        if not self.is_due():
            return
        if self._is_backup_waived():
            cause = "Its upgrade has no way back, and goes without a backup, as backup_folder says."
            yield warning_problem(
                self.component, cause, "Set backup_folder to a folder, to have a backup made first."
            )
        elif earlier := self._recent_fallback_backup():
            cause = f"Its {self.occasion} has no way back, and this run makes no backup before it."
            yield warning_problem(self.component, cause, f"If it goes wrong, restore {earlier}.")

    def plan(self) -> list[Change]:
        folder = self._site.settings.backup_folder
        if not folder or not self.is_due() or self._recent_fallback_backup():
            return []
        note = f"into {folder}, since the {self.occasion} has no way back"
        return [Change("run", "a backup", note=note)]

    def execute(self) -> None:
        from mlrack.backup.saving import (
            make_backup_and_delete_expired,  # A deploy with no upgrade does not load it.
        )

        try:
            make_backup_and_delete_expired(self._site)
        except MlrackError as error:
            cause = f"The backup has failed, so the {self.occasion} has not begun. {error.cause}"
            raise MlrackError(cause, f"{error.remedy} {self.without}") from None

    def _is_backup_waived(self) -> bool:
        """Return whether `backup_folder` is explicitly None, which waives the backup.

        A setting that is merely absent does not waive it.
        """
        settings = self._site.settings
        return not settings.backup_folder and "backup_folder" in settings.model_fields_set

    def _why_backup_is_impossible(self) -> MlrackError | None:
        """Return why an upgrade has no backup and cannot get one, or None if it has or can."""
        if self._recent_fallback_backup():
            return None
        if not self._site.settings.backup_folder and self._is_installed():
            return MlrackError(
                "This machine knows of no backup from the last two days.",
                "Set backup_folder, or run `mlrack backup DIR`.",
            )
        try:
            require_writable_backup_folder(self._site.settings)
            databases_and_stores_to_back_up(self._site)
        except MlrackError as error:
            return error
        return None

    def _recent_fallback_backup(self) -> Path | None:
        """Return a recent backup of the component, but only if this run cannot make a new one."""
        site, application = self._site, self._application
        if site.settings.backup_folder and self._is_installed():
            return None
        from mlrack.backup.thinning import backups_of_cluster

        files = list(map(application.backup_file_name, application.stores(site)))
        for folder in filter(None, (site.settings.backup_folder, last_backup_folder(site))):
            for each in backups_of_cluster(folder, pipelines.cluster_id(site)):
                is_recent = datetime.now(UTC) - each.manifest.created < _RECENT
                fits = each.manifest.pipelines == pipelines.version_that_wrote_data(site)
                fits |= application is not PIPELINES
                if is_recent and fits and all(map(each.has_file, files)):
                    return each.path
        return None

    def _is_installed(self) -> bool:
        return any(
            store.live_deployment(self._site) for store in self._application.stores(self._site)
        )

    def _changes_data_store_image_tag(self) -> bool:
        """Return whether the run changes the image tag of a database or an object store.

        MySQL and SeaweedFS convert their files for a new version, and never convert them back.
        """
        stores = self._application.files.values()
        diffs = (self._upgrade.diff("Deployment", store.deployment) for store in stores)
        changing = (diff for diff in diffs if diff and diff.live and self._is_version_upgrade(diff))
        return any(
            _first_container_image_tag(diff.live) != _first_container_image_tag(diff.desired)
            for diff in changing
        )

    def _is_version_upgrade(self, diff: ObjectDiff) -> bool:
        """Return whether the diff is an upgrade, as opposed to a repair or no change.

        Reverting an image that someone changed by hand is a repair, and needs no backup.
        """
        site, name = self._site, self.component
        recorded = site.record.of(name).version
        is_same_version = recorded == site.settings.version_of(name, recorded)
        drifted = any(each.manager and each.path.endswith(".image") for each in diff.fields)
        return bool(diff.action) and not (
            drifted and is_same_version and is_managed_by_mlrack(diff.live or {})
        )

    def _will_migrate_database(self) -> bool:
        """Return whether Pipelines' API server will migrate the database when it starts."""
        site, running, wanted = self._site, self._upgrade.running, self._upgrade.wanted
        if running == wanted and version_numbers(wanted):
            return False
        if running not in ("", wanted):
            server = self._upgrade.diff("Deployment", "ml-pipeline")
            return not server or self._is_version_upgrade(server)
        written = version_numbers(pipelines.version_that_wrote_data(site))
        coming = version_numbers(wanted) or version_numbers(
            site.settings.version_of(self.component)
        )
        return bool(written) and written < coming


def _first_container_image_tag(deployment: Obj | None) -> str:
    [first, *_] = dig(deployment, "spec", "template", "spec", "containers") or [{}]
    image = first.get("image", "").partition("@")[0].rpartition("/")[2]
    return str(image.partition(":")[2] or "latest")
