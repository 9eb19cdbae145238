"""A backup of format 1, written by no code of mlrack's. Never change it: releases must read it."""

import gzip
import hashlib
import io
import json
import tarfile
from datetime import datetime

FORMAT_1 = {
    "cluster": {
        "secrets": [
            {
                "metadata": {
                    "name": "mysql-secret",
                    "namespace": "kubeflow",
                    "labels": {"mlrack/component": "pipelines"},
                    "annotations": {"mlrack/keep": "true", "mlrack/create-only": "true"},
                },
                "type": "Opaque",
                "data": {"username": "cm9vdA==", "password": "ZnJvemVu"},
            }
        ],
        "components": {
            "pipelines": {
                "version": "2.15.0",
                "objects": [["", "Secret", "kubeflow", "mysql-secret"]],
            }
        },
        "notes": {"gpu_check": {}},
    },
    "database": b"CREATE DATABASE frozen; CREATE TABLE frozen.runs AS SELECT 'first' AS name;\n",
    "artifact": b"accuracy 0.5\n",
}


def write_format_1(
    folder, created="2026-03-01T02:00:00Z", cluster="0123abcd-uid", version="2.15.0"
):
    files = {
        "cluster.json": json.dumps(FORMAT_1["cluster"]).encode(),
        "database.sql.gz": gzip.compress(FORMAT_1["database"], mtime=0),
        "artifacts.tar": _artifacts(),
    }
    manifest = {
        "format": 1,
        "mlrack": "0.1.0",
        "created": created,
        "cluster": cluster,
        "pipelines": version,
        "files": {name: len(content) for name, content in files.items()},
    }
    files["backup.json"] = json.dumps(manifest).encode()
    sums = (f"{hashlib.sha256(content).hexdigest()}  {name}\n" for name, content in files.items())
    files["SHA256SUMS"] = "".join(sums).encode()
    path = folder / f"mlrack-{datetime.fromisoformat(created):%Y%m%dT%H%M%SZ}-{cluster[:8]}"
    path.mkdir()
    for name, content in files.items():
        (path / name).write_bytes(content)
    return path


def _artifacts():
    bucket, artifact = tarfile.TarInfo("mlpipeline"), tarfile.TarInfo("mlpipeline/runs/1 +.txt")
    bucket.type, artifact.size = tarfile.DIRTYPE, len(FORMAT_1["artifact"])
    bucket.pax_headers = {"comment": '{"bucket": "mlpipeline"}'}
    artifact.pax_headers = {
        "comment": '{"bucket": "mlpipeline", "key": "runs/1 +.txt", '
        '"headers": {"content-type": "text/plain"}}'
    }
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        tar.addfile(bucket)
        tar.addfile(artifact, io.BytesIO(FORMAT_1["artifact"]))
    return buffer.getvalue()
