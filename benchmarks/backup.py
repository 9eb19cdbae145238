"""A backup and a restore of 2 GB of artifacts, with real MySQL and SeaweedFS on a real node."""

import hashlib
import io
import os
import random
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.process import Measurement, measure_process
from benchmarks.results import Row, amount, timing
from mlrack.errors import MlrackError
from tests.support.data_stores import INVENTORY, DataStores
from tests.support.node import RealNode

_BUCKET = "mlpipeline"
#: A checkpoint that is far larger than the peak memory, some models, and many small files.
_SIZES = [10**9, *[95 * 10**6] * 10, *[50_000] * 1000]
_ROWS = """
CREATE TABLE mlpipeline.run_details (id int PRIMARY KEY, manifest longtext);
INSERT mlpipeline.run_details
WITH RECURSIVE n (id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n WHERE id < 1000)
SELECT id, REPEAT(HEX(RANDOM_BYTES(1000)), 50) FROM n;
"""
_CHECKSUM = "CHECKSUM TABLE mlpipeline.run_details"


def measure(runs: int) -> Iterator[Row]:
    if os.geteuid():
        yield Row("Backup and restore", "not run: a real node needs root")
        return
    samples: dict[str, list[Measurement]] = {"backup": [], "restore": []}
    with (
        tempfile.TemporaryDirectory(prefix="mlrack-bench-") as folder,
        RealNode(Path(folder, "node")) as node,
    ):
        stores, backups = DataStores(node, folder), Path(folder, "backups")
        stores.install()
        stores.sql(_ROWS)
        original = stores.sql(_CHECKSUM), _fill(stores)
        for _ in range(runs):
            samples["backup"].append(_run(stores, "backup", backups))
            _empty(stores)
            samples["restore"].append(_run(stores, "restore", backups))
            shutil.rmtree(backups)
        if (stores.sql(_CHECKSUM), _digests(stores)) != original:
            raise MlrackError("What was restored is not what was backed up.")
    for name, taken in samples.items():
        seconds = [each.seconds for each in taken]
        yield timing(f"`mlrack {name}`, 2 GB of artifacts and 100 MB of rows", seconds)
        yield amount("peak memory, MB", [max(each.megabytes for each in taken)])


def _run(stores: DataStores, name: str, folder: Path) -> Measurement:
    return measure_process(stores.command("mlrack", name, INVENTORY, folder), stores.environment)


class _Noise(io.RawIOBase):
    """Made as it is read, so that no artifact is held in memory whole."""

    def __init__(self, seed: int) -> None:
        self._random, self.digest = random.Random(seed), hashlib.sha256()

    def read(self, size: int = -1, /) -> bytes:
        self.digest.update(data := self._random.randbytes(size))
        return data


def _fill(stores: DataStores) -> dict[str, bytes]:
    digests = {}
    with stores.s3() as s3:
        s3.make_bucket(_BUCKET)
        for number, size in enumerate(_SIZES):
            key, noise = f"runs/{number % 7}/{number}", _Noise(number)
            s3.put_object(_BUCKET, key, noise, size, num_parallel_uploads=1)
            digests[key] = noise.digest.digest()
    return digests


def _empty(stores: DataStores) -> None:
    stores.sql("DROP TABLE mlpipeline.run_details")
    with stores.s3() as s3:
        for each in list(s3.list_objects(_BUCKET, recursive=True)):
            s3.remove_object(_BUCKET, each.object_name)


def _digests(stores: DataStores) -> dict[str, bytes]:
    with stores.s3() as s3:
        keys = [each.object_name for each in s3.list_objects(_BUCKET, recursive=True)]
        return {k: hashlib.file_digest(s3.get_object(_BUCKET, k), "sha256").digest() for k in keys}
