"""Configure and check Pipelines' two PersistentVolumeClaims and the credentials for their data."""

import re
from collections.abc import Iterable, Iterator

from mlrack.backup.applications import PIPELINES
from mlrack.backup.pipelines import MINIO, MYSQL, SEAWEEDFS
from mlrack.backup.pipelines import NAMESPACE as NAMESPACE
from mlrack.errors import Problem, warning_problem
from mlrack.kube.names import KEEP
from mlrack.kube.objects import (
    Obj,
    containers,
    dig,
    ensure_dict,
    is_deleted,
    name_of,
    of_kind,
    pod_specs,
)
from mlrack.site import Site
from mlrack.tasks.common.credentials import keep_or_generate_secret_data
from mlrack.tasks.common.public_keys import replace_default_passwords
from mlrack.tasks.local_path import main as local_path
from mlrack.tasks.local_path.lifecycle import CLASS as LOCAL_PATH

_OBJECTS, _MYSQL = SEAWEEDFS.claim, MYSQL.claim
_MYSQL_SECRET = MYSQL.secret.name
# For each Secret, the keys that mlrack generates and the claims whose data those keys unlock.
_SECRETS = {
    SEAWEEDFS.secret.name: (("accesskey", "secretkey"), (_OBJECTS, MINIO.claim)),
    _MYSQL_SECRET: (("password",), (_MYSQL,)),
}


def set_storage_credentials(site: Site, objects: list[Obj]) -> None:
    for secret in of_kind(objects, "Secret"):
        # The Secrets unlock the data that is kept.
        ensure_dict(secret, "metadata", "annotations")[KEEP] = "true"
        if name_of(secret) in _SECRETS:
            keep_or_generate_secret_data(site, secret, _SECRETS[name_of(secret)][0])
    for mysql in (
        of_kind(objects, "Deployment", "mysql") if _contains_secret(objects, _MYSQL_SECRET) else ()
    ):
        for server in (each for spec in pod_specs(mysql) for each in containers(spec)):
            # Upstream gives the password only to MySQL's clients. The server reads it only when it
            # initialises an empty data folder.
            source = {"secretKeyRef": {"name": _MYSQL_SECRET, "key": "password"}}
            variables = server.setdefault("env", [])
            if all(variable["name"] != "MYSQL_ROOT_PASSWORD" for variable in variables):
                variables.append({"name": "MYSQL_ROOT_PASSWORD", "valueFrom": source})
    replace_default_passwords(site, PIPELINES, objects)


def set_claim_sizes_and_classes(site: Site, objects: list[Obj]) -> None:
    settings = site.settings
    sizes = {_OBJECTS: settings.pipelines_storage_size, _MYSQL: settings.pipelines_mysql_size}
    for name, storage_class in _storage_class_by_claim(site).items():
        for claim in of_kind(objects, "PersistentVolumeClaim", name):
            ensure_dict(claim, "spec", "resources", "requests")["storage"] = sizes[name]
            claim["spec"]["storageClassName"] = storage_class


def check_claims_and_credentials(site: Site, objects: list[Obj]) -> Iterator[Problem]:
    found = site.live.list("v1", "PersistentVolumeClaim", NAMESPACE)
    live = {name_of(c): c for c in found if not is_deleted(c)}
    for name, (keys, claims) in _SECRETS.items():
        data = next((claim for claim in claims if claim in live), None)
        if (
            data
            and _contains_secret(objects, name)
            and not site.live.get("v1", "Secret", name, NAMESPACE)
        ):
            yield missing_secret_problem(name, data, keys)
    in_effect = []
    for name, planned in _storage_class_by_claim(site).items():
        if name in live:
            in_effect.append(dig(live[name], "spec", "storageClassName"))
            yield from _warn_of_storage_class_change(site, name, in_effect[-1], planned)
        elif of_kind(objects, "PersistentVolumeClaim", name):
            in_effect.append(planned)
            yield from check_new_claim_storage_class(site, name, planned)
    chosen = site.settings.pipelines_storage_class
    if not chosen and set(in_effect) == {LOCAL_PATH} and len(site.nodes) > 1:
        yield warning_problem(
            "pipelines",
            f"The cluster has {len(site.nodes)} nodes, but Pipelines' data is on local-path: on "
            "one node's disk, and out of reach while that node is.",
            "For a new install, set `pipelines_storage_class`; see docs/storage.md.",
        )


def missing_secret_problem(secret: str, claim: str, keys: Iterable[str]) -> Problem:
    wanted = ("username=root",) * (secret == _MYSQL_SECRET) + tuple(f"{k}=..." for k in keys)
    return Problem(
        f"Secret/{NAMESPACE}/{secret}",
        f"It is missing, but the claim {claim} is there. New keys might not open that data.",
        "Put it back with `mlrack restore DIR --credentials-only`, or with the "
        "old values that a running pod's environment still has: "
        f"`kubectl -n {NAMESPACE} create secret generic {secret} --from-literal "
        f"{' --from-literal '.join(wanted)}`. Or delete the claim, and its data with it.",
    )


def mysql_storage_class(site: Site) -> str | None:
    return _storage_class_by_claim(site)[_MYSQL]


def _warn_of_storage_class_change(
    site: Site, claim: str, current_class: str | None, wanted_class: str | None
) -> Iterator[Problem]:
    settings = site.settings
    own = settings.pipelines_mysql_storage_class if claim == _MYSQL else None
    if (
        wanted_class
        and current_class != wanted_class
        and wanted_class in (own, settings.pipelines_storage_class)
    ):
        yield warning_problem(
            f"PersistentVolumeClaim/{NAMESPACE}/{claim}",
            f"It stays on {current_class or 'its volume'}, not {wanted_class}: "
            "a claim's class cannot be changed.",
            "Moving it is a migration by hand; see docs/backup.md.",
        )


def check_new_claim_storage_class(
    site: Site, claim: str, storage_class: str | None
) -> Iterator[Problem]:
    own = claim != _OBJECTS and (site.settings.pipelines_mysql_storage_class or not storage_class)
    setting = "pipelines_mysql_storage_class" if own else "pipelines_storage_class"
    known = _provisioner_by_storage_class(site)
    if storage_class not in known and not _has_available_volume(site, storage_class):
        lack = f"There is no StorageClass {storage_class}" if storage_class else "No class fits"
        choices = f"Set it to one of {', '.join(known)}" if known else "Set it to a class"
        yield Problem(
            setting,
            f"{lack}, so the claim {claim} would stay Pending.",
            f"{choices}, or leave it out and set local_path_enabled = True.",
        )
    elif claim != _OBJECTS and _is_network_share(known.get(storage_class or "", "")):
        yield warning_problem(
            setting,
            f"MySQL is to run on {storage_class}, where it often cannot own or lock its files.",
            "Prefer a class of local or block storage.",
        )


def _storage_class_by_claim(site: Site) -> dict[str, str | None]:
    """Return the StorageClass for each of Pipelines' two volume claims, by claim name.

    The claims name their class, since a default class may appear too late or change.
    """
    settings, known = site.settings, _provisioner_by_storage_class(site)
    usual = [
        settings.pipelines_storage_class,
        local_path.other_default_storage_class(site),
        LOCAL_PATH if LOCAL_PATH in known else None,
    ]
    fit = [name for name in usual if name and not _is_network_share(known.get(name, ""))]
    return {
        _OBJECTS: next(filter(None, usual), None),
        _MYSQL: settings.pipelines_mysql_storage_class or next(iter(fit), None),
    }


def _provisioner_by_storage_class(site: Site) -> dict[str, str]:
    """Return the provisioner of each StorageClass that exists or that this run creates."""
    classes = site.live.list("storage.k8s.io/v1", "StorageClass")
    known = {name_of(obj): obj["provisioner"] for obj in classes}
    if site.is_enabled("local_path"):
        known.setdefault(LOCAL_PATH, LOCAL_PATH)
    if share := site.settings.shared_storage:
        known.setdefault(share.class_name, share.kind)
    return known


def _is_network_share(provisioner: str) -> bool:
    return bool({"nfs", "efs"} & set(re.split(r"\W+", provisioner)))


def _has_available_volume(site: Site, storage_class: str | None) -> bool:
    return any(
        dig(volume, "status", "phase") == "Available"
        and (dig(volume, "spec", "storageClassName") or None) == storage_class
        for volume in site.live.list("v1", "PersistentVolume")
    )


def _contains_secret(objects: list[Obj], secret: str) -> bool:
    return bool(of_kind(objects, "Secret", secret))
