"""Plan the changes to a set of objects. The plan that is shown is the one that is applied."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from hashlib import sha256

from pydantic_core import to_json

from mlrack.kube import restarts
from mlrack.kube.api.transport import ApiError
from mlrack.kube.client import Client
from mlrack.kube.compare import ObjectDiff, diff_against_cluster, diff_for_new_object
from mlrack.kube.converged import ConvergedCache
from mlrack.kube.heads import read_objects_metadata
from mlrack.kube.names import COMPONENT, CREATE_ONLY, PRODUCES
from mlrack.kube.objects import Obj, Ref, annotations, json_digest
from mlrack.kube.parallel import parallel_map
from mlrack.kube.paths import FieldPath

IgnoredPathsLookup = Callable[[Ref], Sequence[FieldPath]]


class DiffPlanner:
    def __init__(
        self,
        client: Client,
        cache: ConvergedCache | None = None,
        ignored: IgnoredPathsLookup = lambda ref: (),
    ) -> None:
        self.client = client
        self._cache = cache or ConvergedCache(None)
        self._ignored = ignored
        self._heads: dict[tuple[str, str], dict[Ref, Obj]] = {}
        self._diffs: dict[tuple[Ref, str], ObjectDiff] = {}
        self._crd_digests: dict[Ref, tuple[Obj, str]] = {}
        #: The objects, each with its digest, whose creation passed a dry run in any cache epoch.
        self._creatable: set[tuple[Ref, str]] = set()
        self._epoch = client.epoch

    def plan(self, objects: Iterable[Obj]) -> list[ObjectDiff]:
        """Return a diff for each object, in the given order, without writing to the cluster."""
        if self._epoch != self.client.epoch:
            self._epoch, self._heads, self._diffs = self.client.epoch, {}, {}
        wanted = {Ref.of(obj): obj for obj in objects}
        self._cache_live_metadata(wanted.values())
        read = {ref for obj in wanted.values() for ref in restarts.configs_read_by_workload(obj)}
        configs = [obj for ref, obj in wanted.items() if ref in read and obj.get("data")]
        diffs = {diff.ref: diff for diff in self._plan_config_maps_and_secrets(configs)}
        planned = {ref: diff.desired for ref, diff in diffs.items()}
        rest = [
            restarts.with_config_digest_annotation(o, planned)
            for r, o in wanted.items()
            if r not in diffs
        ]
        diffs.update((diff.ref, diff) for diff in self._diff_objects(rest))
        self._cache.save()
        return [diffs[ref] for ref in wanted]

    def diff_without_cache(self, obj: Obj) -> ObjectDiff:
        """Return the object's diff against the cluster as it is now, bypassing the caches."""
        return diff_against_cluster(self.client, obj, self._ignored(Ref.of(obj)))

    def _plan_config_maps_and_secrets(self, configs: list[Obj]) -> list[ObjectDiff]:
        current = [
            restarts.with_revision_annotation(c, restarts.config_revision(self._live_metadata(c)))
            for c in configs
        ]
        return [_bump_revision_if_data_changes(diff) for diff in self._diff_objects(current)]

    def _diff_objects(self, objects: list[Obj]) -> list[ObjectDiff]:
        keys = [(Ref.of(obj), self._desired_object_digest(obj)) for obj in objects]
        unknown = {}
        for obj, key in zip(objects, keys, strict=True):
            head = self._live_metadata(obj)
            if head and self._cache.is_converged(head, key[1]) and PRODUCES not in annotations(obj):
                self._diffs[key] = ObjectDiff(obj, head)
            elif key not in self._diffs:
                unknown[key] = obj
        absent = self._refs_missing_from_cluster(unknown.values())

        def judge(key: tuple[Ref, str]) -> ObjectDiff:
            ref, obj = key[0], unknown[key]
            if ref not in absent:
                return self.diff_without_cache(obj)
            # The real write fails if the earlier dry run is out of date.
            if key in self._creatable:
                return ObjectDiff(obj, None, "create")
            has_namespace = Ref("", "Namespace", "", ref.namespace) not in absent
            return diff_for_new_object(self.client, obj, has_namespace=has_namespace)

        for key, diff in zip(unknown, parallel_map(judge, unknown), strict=True):
            if key[0] in absent and not diff.error:
                self._creatable.add(key)
            if diff.live and not diff.action and not diff.warnings:
                self._cache.mark_converged(diff.live, key[1])
                diff = replace(diff, live=_metadata_only_copy(diff.live))
            self._diffs[key] = diff
        return [self._diffs[key] for key in keys]

    def _refs_missing_from_cluster(self, objects: Iterable[Obj]) -> set[Ref]:
        """Return the objects, and their namespaces, that do not exist in the cluster.

        An object that is missing from the lists by mlrack's label may still exist as someone
        else's.
        """
        refs = {
            Ref.of(obj)
            for obj in objects
            if not (self._live_metadata(obj) or PRODUCES in annotations(obj))
            and self.client.resource(obj["apiVersion"], obj["kind"])
        }
        refs |= {Ref("", "Namespace", "", ref.namespace) for ref in refs if ref.namespace}
        try:
            return refs - read_objects_metadata(self.client, refs).keys()
        except ApiError:
            return set()  # Each object is then read by itself, and the error named there.

    def _desired_object_digest(self, obj: Obj) -> str:
        ref = Ref.of(obj)
        once = annotations(obj).get(CREATE_ONLY) == "true"
        wanted = [obj["metadata"] if once else obj, self._ignored(ref)]
        if ref.kind != "CustomResourceDefinition":
            return json_digest(wanted)
        # CRDs are most of the bytes, so their digests are cached and skip key sorting. That is safe
        # because CRDs are never edited, and their keys come in a fixed order.
        if self._crd_digests.get(ref, (None,))[0] is not obj:
            self._crd_digests[ref] = (obj, sha256(to_json(wanted)).hexdigest())
        return self._crd_digests[ref][1]

    def _live_metadata(self, obj: Obj) -> Obj | None:
        return self._heads[obj["apiVersion"], obj["kind"]].get(Ref.of(obj))

    def _cache_live_metadata(self, objects: Iterable[Obj]) -> None:
        def heads(kind: tuple[str, str]) -> dict[Ref, Obj]:
            try:
                found = self.client.list(*kind, labels=COMPONENT, metadata_only=True)
            except ApiError:
                found = []  # Each object is then read by itself, and the error named there.
            return {Ref.of(head): head for head in found}

        kinds = list({(obj["apiVersion"], obj["kind"]) for obj in objects} - self._heads.keys())
        self._heads.update(zip(kinds, parallel_map(heads, kinds), strict=True))


def list_crds_ahead(client: Client) -> None:
    """Start the slowest request of a plan. The server may have to decode every CRD for it."""
    client.list_ahead(
        "apiextensions.k8s.io/v1", "CustomResourceDefinition", labels=COMPONENT, metadata_only=True
    )


def _metadata_only_copy(live: Obj) -> Obj:
    return {key: live[key] for key in ("apiVersion", "kind", "metadata")}


def _bump_revision_if_data_changes(diff: ObjectDiff) -> ObjectDiff:
    if not any(change.path.startswith(("data", "binaryData")) for change in diff.fields):
        return diff
    raised = restarts.with_revision_annotation(
        diff.desired, restarts.config_revision(diff.live) + 1
    )
    return replace(diff, desired=raised)
