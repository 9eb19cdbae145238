import click

from mlrack.kube.changes import Change, FieldChange
from mlrack.kube.display import change_lines, plan_lines

SCHEMA = "spec.versions[name=v1].schema.openAPIV3Schema.properties"
CRD = Change(
    "change",
    "CustomResourceDefinition/jobs.example.com",
    (
        *(FieldChange(f"{SCHEMA}.field{n}.type", None, "string") for n in range(500)),
        FieldChange("spec.versions[name=v1].served", True, False),
    ),
)
SCALED = Change("change", "Deployment/a/ui", (FieldChange("spec.replicas", 0, 1, "kubectl"),))
IMAGE = FieldChange("spec.template.spec.containers[name=a].image", "r.io/db:1", "r.io/db:2")
LABEL = FieldChange("metadata.labels.version", "1", "2")
UPGRADE = {
    "kueue": [
        CRD,
        *(Change("change", f"ClusterRole/role-{n}", (LABEL,)) for n in range(100)),
        Change("change", "Deployment/a/db", (LABEL, IMAGE)),
        SCALED,
        Change("create", "Queue/a", note="refused: no such field"),
        Change("replace", "Service/a/db", (LABEL,)),
    ],
    "gpu_operator": [Change("restart", "the GPU driver", (FieldChange("version", 1, 2),), "new")],
    "prune": [Change("delete", f"Secret/a/old-{n}") for n in range(70)],
}


def shown(changes, full=False):
    return [click.unstyle(line).strip() for line in plan_lines(changes, full=full)]


def test_decisions_come_first_and_are_never_folded():
    assert shown(UPGRADE)[:79] == [
        "Before you deploy",
        "restart the GPU driver  (new)",
        *(f"delete  Secret/a/old-{n}" for n in range(70)),
        "replace Service/a/db",
        "restart the pods of Deployment/a/db",
        "",
        "By component",
        "kueue         103 change, 1 create, 1 replace",
        "gpu_operator  1 restart",
        "prune         70 delete",
    ]


def test_a_large_component_keeps_images_edits_and_notes_and_counts_the_rest():
    lines = shown(UPGRADE)
    assert lines[lines.index("kueue") + 1 : lines.index("gpu_operator") - 1] == [
        "change  Deployment/a/db  (1 -> 2)",
        "change  Deployment/a/ui",
        "spec.replicas: 0 -> 1  (set by kubectl)",
        "create  Queue/a  (refused: no such field)",
        "change  1 CustomResourceDefinition, 100 ClusterRole",
    ]
    assert "--full" in lines[-2]


def test_full_folds_nothing():
    text = "\n".join(shown(UPGRADE, full=True))
    assert (text.count(SCHEMA), text.count(LABEL.path)) == (500, 102)
    assert "--full" not in text


def test_a_small_plan_shows_every_field():
    edit = Change("change", CRD.subject, CRD.fields[:2])
    text = "\n".join(shown({"kueue": [SCALED, edit]}))
    assert text.count(SCHEMA) == 2 and "0 -> 1  (set by kubectl)" in text
    assert "Before you deploy" not in text and text.endswith("Due: 2 change.")


def test_a_diff_folds_a_schema_but_not_the_rest_of_its_crd():
    _, served, folded = change_lines([CRD], diff=True)
    assert "served: true -> false" in served and "500 folded" in folded


def test_an_empty_plan_has_no_lines():
    assert shown({}) == []
