"""Delete teams' namespaces with everything in them, and the volumes of their claims."""

from dataclasses import dataclass

from mlrack.backup.pipelines import MYSQL, is_multi_user, volume_claim_of
from mlrack.component import unfinished_pods
from mlrack.errors import MlrackError, short_list
from mlrack.kube.changes import Change
from mlrack.kube.gates import ObjectsDeletedGate
from mlrack.kube.names import GUARDS
from mlrack.kube.objects import Obj, Ref, dig, name_of, namespace_of
from mlrack.kube.ownership import is_managed_by_mlrack
from mlrack.kube.prune import execute_removal, plan_removal, will_be_reclaimed
from mlrack.kube.record import InstallRecord, InstallRecordEntry
from mlrack.settings.types import did_you_mean
from mlrack.stack.finalizers import delete_custom_resources
from mlrack.stack.render import ComponentStack
from mlrack.tasks.shared_storage.erasing import pass_mount_options_to_deletion
from mlrack.tasks.shared_storage.volumes import EFS_DRIVER, is_private_folder, nfs_folder_of_volume

from .handover import PURGED_TEAMS, purged_teams, shared_volume_by_namespace
from .people import deployed_teams
from .profiles import live_profiles
from .roles import MEMBERSHIP

_ADMISSION = "admissionregistration.k8s.io/v1"


@dataclass
class TeamPurge:
    stack: ComponentStack
    teams: list[str]

    def __post_init__(self) -> None:
        site = self._site = self.stack.site
        known = deployed_teams(site)
        gone = {team.name for team in site.settings.teams} - site.namespaces.keys()
        if unknown := [name for name in self.teams if name not in known and name not in gone]:
            hint = did_you_mean(unknown[0], sorted(known)[:50]) if known else ""
            names = short_list(map(repr, unknown), 10)
            raise MlrackError(
                f"The cluster has no team {names}, so nothing was deleted.",
                f"A removed team that was empty is gone already, so leave it out. {hint}".strip(),
            )

    def unfinished_jobs_and_pods(self) -> list[Obj]:
        """Return the teams' unfinished pods and jobs, including those that have not started."""
        jobs = (
            job
            for each in self.stack.components
            for job in each.rules.jobs_broken_by_removal(self._site)
        )
        return [o for o in (*jobs, *unfinished_pods(self._site)) if namespace_of(o) in self.teams]

    def plan(self) -> list[Change]:
        """Name each claim and Secret, and say what becomes of each volume's files."""
        return [change for team in self.teams for change in self._plan_of_team(team)]

    def _plan_of_team(self, team: str) -> list[Change]:
        site, volumes = self._site, self._volumes_of([team])
        notes = {name_of(volume): self._describe_effect_on_files(volume) for volume in volumes}
        changes = []
        for claim in site.live.list("v1", "PersistentVolumeClaim", team):
            note = notes.pop(claim["spec"].get("volumeName"), "")
            changes.append(Change("delete", str(Ref.of(claim)), note=note))
        for volume in volumes:
            if name_of(volume) in notes and self._should_delete_volume(volume):
                changes.append(Change("delete", str(Ref.of(volume)), note=notes[name_of(volume)]))
        secrets = site.live.list("v1", "Secret", team, metadata_only=True)
        changes += (Change("delete", str(Ref.of(secret))) for secret in secrets)
        if profile := live_profiles(site).get(team):
            changes.append(Change("delete", str(Ref.of(profile))))
        if team in site.namespaces:
            changes.append(Change("delete", f"Namespace/{team}", note="with all else in it"))
        return changes

    def execute(self) -> None:
        """Delete the teams' Profiles, namespaces and volumes.

        mlrack's record of installed objects is written last, so that an interrupted purge can be
        run again.
        """
        site, client = self._site, self._site.cluster
        volumes = self._volumes_of(self.teams)
        profiles = list(filter(None, map(live_profiles(site).get, self.teams)))
        namespaces = list(filter(None, map(site.namespaces.get, self.teams)))
        ours = list(filter(self._should_delete_volume, volumes))
        erased = list(filter(self._will_files_be_erased, volumes))
        if profiles and is_multi_user(site) and (database := volume_claim_of(site, MYSQL)):
            names = " ".join(sorted({*purged_teams(site), *map(name_of, profiles)}))
            client.patch(database, {"metadata": {"annotations": {PURGED_TEAMS: names}}})
        for volume in ours:
            if volume in erased:
                pass_mount_options_to_deletion(client, volume)
            policy = "Delete" if volume in erased else "Retain"
            client.patch(volume, {"spec": {"persistentVolumeReclaimPolicy": policy}})
        # A Profile goes first, or its controller would make the namespace again.
        delete_custom_resources(self.stack, profiles)
        for namespace in namespaces:
            client.delete(namespace)
        site.waiter.wait([ObjectsDeletedGate(namespaces)])
        for volume in ours:
            if volume not in erased:
                client.delete(volume)
        site.waiter.wait([ObjectsDeletedGate([*ours, *erased])])
        self._delete_team_bindings_and_record({*map(Ref.of, [*ours, *erased])})

    def _volumes_of(self, teams: list[str]) -> list[Obj]:
        volumes = self._site.live.list("v1", "PersistentVolume")
        return [each for each in volumes if dig(each, "spec", "claimRef", "namespace") in teams]

    def _should_delete_volume(self, volume: Obj) -> bool:
        """Return whether the purge itself deletes this PersistentVolume.

        Any other volume follows its reclaim policy, as it would if its claim were deleted by hand.
        """
        team = volume["spec"]["claimRef"]["namespace"]
        is_shared = volume == shared_volume_by_namespace(self._site).get(team)
        return (
            is_shared
            or is_managed_by_mlrack(volume)
            or self._is_private_shared_storage_folder(volume)
        )

    def _is_private_shared_storage_folder(self, volume: Obj) -> bool:
        storage_class = volume["spec"].get("storageClassName", "")
        ref = Ref("storage.k8s.io", "StorageClass", "", storage_class)
        return ref in self._site.record.of("shared_storage").objects and is_private_folder(volume)

    def _will_files_be_erased(self, volume: Obj) -> bool:
        """Return whether the volume's provisioner will reclaim its storage.

        On shared storage, only a folder that was provisioned for a single claim is ever erased.
        """
        if self._should_delete_volume(volume):
            return self._is_private_shared_storage_folder(volume)
        return will_be_reclaimed(self._site.cluster, volume)

    def _describe_effect_on_files(self, volume: Obj) -> str:
        # The EFS driver deletes an access point, and leaves its folder.
        if (
            self._will_files_be_erased(volume)
            and dig(volume, "spec", "csi", "driver") != EFS_DRIVER
        ):
            return "its files are erased"
        return f"its files stay, on {nfs_folder_of_volume(volume) or Ref.of(volume)}"

    def _has_own_policy(self, team: str) -> bool:
        # mlrack 0.2.0 gave each team that must use its queue an admission policy of its own, named
        # like the ClusterRoleBinding of its members.
        policy = self._site.live.get(_ADMISSION, "ValidatingAdmissionPolicy", MEMBERSHIP + team)
        selected = dig(policy, "spec", "matchConstraints", "namespaceSelector", "matchLabels")
        return bool(selected == {"kubernetes.io/metadata.name": team})

    def _delete_team_bindings_and_record(self, volumes: set[Ref]) -> None:
        site, teams = self._site, set(self.teams)
        are_last = not site.settings.teams and deployed_teams(site) == teams
        bindings = {MEMBERSHIP + team for team in teams}
        policies = {MEMBERSHIP + team for team in teams if self._has_own_policy(team)}
        outside = [
            ref
            for ref in site.record.of("teams").objects
            if not ref.namespace
            if (ref.kind == "ClusterRoleBinding" and ref.name in bindings)
            or (ref.kind in GUARDS and (are_last or ref.name in policies))
        ]
        execute_removal(site.cluster, plan_removal(site.cluster, [outside]), site.waiter)
        gone = {*volumes, *outside}

        def stays(ref: Ref) -> bool:
            home = ref.name if ref.kind in ("Namespace", "Profile") else ref.namespace
            return home not in teams and ref not in gone

        components = {
            name: InstallRecordEntry(entry.version, objects)
            for name, entry in site.record.components.items()
            if (objects := list(filter(stays, entry.objects)))
        }
        site.save_record(InstallRecord(components, site.record.notes))
