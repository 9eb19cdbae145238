"""What `mlrack doctor --file` makes of a file before its rules look at it."""

from unittest.mock import Mock

import pytest

from mlrack.doctor import job_file
from mlrack.kube.objects import name_of


@pytest.mark.parametrize(
    ("metadata", "name"),
    [
        ("{generateName: train-}", "train-x"),
        ("{name: null, generateName: train-}", "train-x"),
        ("{name: train, generateName: null}", "train"),
    ],
)
def test_a_name_that_is_null_counts_as_left_out(monkeypatch, tmp_path, metadata, name):
    monkeypatch.setattr(job_file, "run_rules", lambda *_: [])
    (path := tmp_path / "job.yaml").write_text(f"apiVersion: v1\nkind: Pod\nmetadata: {metadata}\n")
    cluster = Mock(documents=[], unchecked=[])
    job_file.examine_file(cluster, job_file.read_objects(path), "lab")
    assert list(map(name_of, cluster.documents)) == [name]
