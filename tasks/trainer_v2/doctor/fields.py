"""Find outdated or commonly guessed fields of TrainJobs and their runtimes."""

import re
from collections.abc import Iterator

from mlrack.doctor.field_mistakes import MENDERS, REFUSAL_MENDERS, FieldMistake, moved_field_mistake
from mlrack.doctor.finding import Finding, file_rule
from mlrack.doctor.snapshot import ClusterSnapshot
from mlrack.doctor.trials import field_mistake_findings
from mlrack.kube.objects import Obj, dig

_PATCH = "spec.runtimePatches[].trainingRuntimeSpec.template"
_POD_PATCH = f"{_PATCH}.spec.replicatedJobs[].template.spec.template"
_POD_OVERRIDE = "[{targetJobs: [{name: node}], spec: THE_INNERMOST_SPEC}]"
#: The replacement of each field, by kind. Whether a field is wrong depends on the release, so the
#: API server decides.
_REPLACED = {
    "TrainJob": {
        "spec.annotations": f"{_PATCH}.metadata.annotations",
        "spec.labels": f"{_PATCH}.metadata.labels",
        "spec.podSpecOverrides": f"{_POD_PATCH} (in Trainer 2.1: spec.podTemplateOverrides)",
        "spec.podTemplateOverrides": _POD_PATCH,
        "spec.runtimePatches": f"spec.podTemplateOverrides, as {_POD_OVERRIDE}",
        "spec.datasetConfig": "spec.initializer.dataset",
        "spec.modelConfig": "spec.initializer.model",
    },
    "TrainingRuntime": {"spec.mlPolicy.torch.numProcPerNode": "the TrainJob's spec.trainer"},
}
_REPLACED["ClusterTrainingRuntime"] = _REPLACED["TrainingRuntime"]


def remove_fields_refused_by_server(obj: Obj, refusal: str) -> Iterator[FieldMistake]:
    """Remove the known wrong fields that the API server's refusal names, and yield each mistake."""
    unknown = re.findall(r'unknown field "([\w.]+)"', refusal)
    for path, successor in _REPLACED.get(obj["kind"], {}).items():
        if path in unknown:
            *parents, key = path.split(".")
            del dig(obj, *parents)[key]
            yield moved_field_mistake(path, successor)
    trainer = dig(obj, "spec", "trainer")
    if dig(trainer, "numProcPerNode") in ("auto", "cpu", "gpu") and "numProcPerNode" in refusal:
        evidence = f'spec.trainer.numProcPerNode is "{trainer.pop("numProcPerNode")}"'
        remedy = "Leave it out for a process on each GPU, or write a number."
        yield FieldMistake("spec.trainer", "numProcPerNode must be an integer.", evidence, remedy)


def fix_invalid_train_job_fields(obj: Obj) -> Iterator[FieldMistake]:
    """Correct in place the fields of a TrainJob that no release accepts, and yield each mistake."""
    if obj["kind"] != "TrainJob" or not isinstance(spec := obj.get("spec"), dict):
        return
    trainer = spec.get("trainer")
    processes = dig(trainer, "numProcPerNode")
    if trainer and isinstance(processes, str) and processes.isascii() and processes.isdigit():
        trainer["numProcPerNode"] = int(processes)
        evidence = f'spec.trainer.numProcPerNode is "{processes}"'
        remedy = f"Write it without quotes: numProcPerNode: {processes}"
        yield FieldMistake("spec.trainer", "numProcPerNode must be an integer.", evidence, remedy)
    resources = dig(trainer, "resourcesPerNode")
    known = {"requests", "limits", "claims"}
    if trainer and isinstance(resources, dict) and (stray := resources.keys() - known):
        trainer["resourcesPerNode"] = {k: v for k, v in resources.items() if k not in stray}
        evidence = f"spec.trainer.resourcesPerNode has {', '.join(sorted(stray))}"
        cause = "Amounts in resourcesPerNode belong under requests or limits."
        remedy = "Put cpu and memory under requests, and GPUs under limits."
        yield FieldMistake("spec.trainer", cause, evidence, remedy)
    if spec.pop("model", None) is not None:
        remedy = "Remove it. A model to download goes in spec.initializer.model."
        yield FieldMistake(
            "spec", "A TrainJob has no field spec.model.", "spec.model is set", remedy
        )


@file_rule("trainjob-slip", rank=1600)
def invalid_train_job_fields(cluster: ClusterSnapshot) -> Iterator[Finding]:
    return field_mistake_findings(
        cluster, (obj for obj in cluster.documents if obj["kind"] == "TrainJob")
    )


MENDERS.add(fix_invalid_train_job_fields)
REFUSAL_MENDERS.add(remove_fields_refused_by_server)
