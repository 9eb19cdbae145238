import copy

import pytest

from mlrack.errors import MlrackError
from mlrack.stack.patches import apply_patches

MOUNTS = [{"name": "data", "mountPath": "/a"}, {"name": "data", "mountPath": "/b"}]
MAIN = {
    "name": "main",
    "args": ["-a", "-b"],
    "env": [{"name": "A", "value": "1"}, {"name": "B", "value": "2"}],
    "volumeMounts": MOUNTS,
}
POD = {
    "apiVersion": "v1",
    "kind": "Pod",
    "metadata": {"name": "manager", "namespace": "ns", "labels": {"a/b": "1", "c": "2"}},
    "spec": {"containers": [MAIN, {"name": "side"}]},
}
SERVICE = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "manager"}}


def partial(**fields):
    return {"kind": "Pod", "metadata": {"name": "manager"}, **fields}


def operations(*items):
    return {"target": {"kind": "Pod"}, "operations": list(items)}


def patched(*patches):
    objects = [POD, SERVICE]
    before = copy.deepcopy((objects, patches))
    result = apply_patches(objects, patches, "kueue_patches")
    assert (objects, patches) == before
    return result


def test_named_items_merge_and_other_lists_are_replaced():
    change = {
        "name": "main",
        "args": ["-c"],
        "env": [{"name": "A", "$patch": "delete"}, {"name": "C", "value": "3"}],
        "volumeMounts": [{"mountPath": "/b", "readOnly": True}],
    }
    pod, service = patched(partial(spec={"containers": [change]}))
    main = {
        "name": "main",
        "args": ["-c"],
        "env": [{"name": "B", "value": "2"}, {"name": "C", "value": "3"}],
        "volumeMounts": [MOUNTS[0], MOUNTS[1] | {"readOnly": True}],
    }
    assert (pod["spec"]["containers"], service) == ([main, {"name": "side"}], SERVICE)


def test_null_deletes_a_field_and_is_never_written():
    metadata = {"name": "manager", "labels": {"c": None}, "annotations": {"x": None, "y": "1"}}
    result = patched(partial(metadata=metadata))[0]["metadata"]
    assert (result["labels"], result["annotations"]) == ({"a/b": "1"}, {"y": "1"})


def test_replace_starts_a_mapping_or_a_list_afresh():
    metadata = {"name": "manager", "labels": {"$patch": "replace", "d": "4"}}
    spec = {"containers": [{"$patch": "replace"}, {"name": "only"}]}
    pod = patched(partial(metadata=metadata, spec=spec))[0]
    assert pod["metadata"]["labels"] == {"d": "4"}
    assert pod["spec"] == {"containers": [{"name": "only"}]}


def test_an_object_can_be_dropped():
    assert patched(partial() | {"$patch": "delete"}) == [SERVICE]


def test_the_object_keeps_its_api_version():
    assert patched(partial(apiVersion="v2")) == [POD, SERVICE]


def test_json_patch_operations_apply_in_order():
    args = "/spec/containers/0/args"
    pod = patched(
        operations(
            {"op": "test", "path": f"{args}/0", "value": "-a"},
            {"op": "add", "path": f"{args}/-", "value": "-z"},
            {"op": "add", "path": f"{args}/0", "value": "-0"},
            {"op": "move", "from": f"{args}/1", "path": f"{args}/3"},
            {"op": "copy", "from": args, "path": "/spec/containers/1/args"},
            {"op": "replace", "path": f"{args}/0", "value": "-1"},
            {"op": "remove", "path": "/metadata/labels/a~1b"},
        )
    )[0]
    assert [container["args"] for container in pod["spec"]["containers"]] == [
        ["-1", "-b", "-z", "-a"],
        ["-0", "-b", "-z", "-a"],
    ]
    assert pod["metadata"]["labels"] == {"c": "2"}


def test_a_file_may_hold_several_patches_as_windows_saves_them(tmp_path):
    text = (
        "---\nkind: Service\nmetadata: {name: manager}\n$patch: delete\n---\n"
        "- target: {kind: Pod, namespace: ns}\n  operations: [{op: remove, path: /spec}]\n"
    )
    (tmp_path / "a.yaml").write_text(text, "utf-8-sig", newline="\r\n")
    assert patched(str(tmp_path / "a.yaml")) == [{k: v for k, v in POD.items() if k != "spec"}]


@pytest.mark.parametrize(
    ("patch", "message"),
    [
        (partial(metadata={"name": "manger"}), "Did you mean Pod/manager?"),
        (partial(kind="pod"), "Did you mean Pod/manager?"),
        (partial(metadata={"name": "manager", "namespace": "x"}), "Did you mean Pod/ns/manager?"),
        (partial(apiVersion="apps/v1"), "Did you mean Pod/manager in API group v1?"),
        (partial(spec={"containers": [{"name": "mian", "$patch": "delete"}]}), "mean main?"),
        (partial(spec={"containers": [{"image": "hunter2"}]}), "item of containers has no name"),
        (partial(spec={"$patch": "hunter2"}), "unknown $patch"),
        ({"spec": {}}, "does not say which object"),
        ({"kind": "Pod", "metadata": "manager"}, "does not say which object"),
        ({"target": {"kind": "Pod"}, "patch": "hunter2"}, "a list of operations"),
        ({"target": {"kind": "Pod", "nam": "a"}, "operations": []}, "invalid target"),
        (operations({"op": "replace", "path": "/spce", "value": "hunter2"}), "(replace /spce)"),
        (operations({"op": "add", "path": "/spec/containers/3", "value": 1}), "no such place"),
        (operations({"op": "test", "path": "/kind", "value": "hunter2"}), "/kind) fails"),
        (operations({"op": "add", "path": "/a"}), "operation 1 (add /a) is not valid"),
        (operations({"op": "remove", "path": "spec"}), "starts with /"),
        (operations({"op": "add", "path": "/kind/a/b", "value": "hunter2"}), "no such place"),
        (operations({"op": "move", "from": "/a", "path": "/b"}), "(move /a /b)"),
        (operations({"op": "remove", "path": "/metadata"}), "without apiVersion, kind or name"),
        (operations("hunter2"), "is not valid"),
        ("absent.yaml", "Cannot read absent.yaml"),
    ],
)
def test_a_bad_patch_names_the_setting_and_the_fault(patch, message):
    with pytest.raises(MlrackError) as caught:
        patched(patch)
    assert caught.value.cause.startswith("kueue_patches")
    assert message in str(caught.value)
    assert "hunter2" not in str(caught.value)
