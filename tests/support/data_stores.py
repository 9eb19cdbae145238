"""Real MySQL and SeaweedFS on a real node, which mlrack deploys as its Pipelines."""

import base64
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import yaml
from minio import Minio

from mlrack.kube import forward
from mlrack.kube.objects import name_of, named, pod_specs
from mlrack.kube.pods import pods_of
from mlrack.kube.record import Record, write_record
from mlrack.pins import RELEASES
from mlrack.sources.tools import program
from tests.support.deploying import BIN, ROOT, STANDINS, data_options, finish

NAMESPACE = "kubeflow"
INVENTORY = "inventory/local.py"
_CLASS = "folders"
_PROGRAMS = ("mysqld", "mysqldump", "weed")


class DataStores:
    """The programs are mounted from this machine, with its C library."""

    def __init__(self, node, folder):
        self.node, self.client, self.folder = node, node.client(), Path(folder)
        self.release = "2026.03"
        self.environment = {**os.environ, "MLRACK_HOME": str(folder), "PYINFRA_PROGRESS": "off"}
        self._volumes = []
        node.add_image("example.com/stores:1")
        for release, versions in RELEASES.items():
            node.add_image(f"example.com/api-server:{versions['pipelines']}")
            self._source(release).write_text(_manifests(versions["pipelines"]))
        self._class = named("storage.k8s.io/v1", "StorageClass", _CLASS)
        self.client.apply({**self._class, "provisioner": "kubernetes.io/no-provisioner"})

    def remove(self):
        for obj in (named("v1", "Namespace", NAMESPACE), self._class, *self._volumes):
            self.client.delete(obj)
        write_record(self.client, Record())

    def command(self, *words, **data):
        """The whole command line. Keywords are settings."""
        release = data.get("stack_release", self.release)
        data = {
            **STANDINS,
            "kubeconfig": self.node.kubeconfig,
            "only": "pipelines",
            "stack_release": release,
            "pipelines_source": self._source(release),
            "pipelines_storage_class": _CLASS,
            **data,
        }
        return [BIN / words[0], *words[1:], *data_options(data)]

    def start(self, *words, **data):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = self.command(*words, **data)
        return subprocess.Popen(command, cwd=ROOT, env=self.environment, text=True, **pipes)

    def mlrack(self, name, *words, **data):
        return finish(self.start("mlrack", name, INVENTORY, *words, **data))

    def deploy(self, **data):
        return finish(self.start("pyinfra", "-y", INVENTORY, "deploy.py", **data))

    def install(self):
        """On two new, empty volumes."""
        for _ in range(2):
            volume = named("v1", "PersistentVolume", f"folder-{len(self._volumes)}")
            volume["spec"] = {
                "storageClassName": _CLASS,
                "accessModes": ["ReadWriteOnce"],
                "capacity": {"storage": "20Gi"},
                "hostPath": {
                    "path": str(self.folder / name_of(volume)),
                    "type": "DirectoryOrCreate",
                },
            }
            self._volumes.append(self.client.create(volume))
        done = self.deploy()
        assert done.returncode == 0, done.output

    def deployment(self, name):
        return self.client.get("apps/v1", "Deployment", name, NAMESPACE)

    def secret(self, name):
        data = self.client.get("v1", "Secret", name, NAMESPACE)["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def sql(self, statements):
        """With MySQL's client on the node, so by no code of mlrack's."""
        host = self._pod("mysql")["status"]["podIP"]
        login = ("-h", host, "-u", "root", f"--password={self.secret('mysql-secret')['password']}")
        options = ("--no-defaults", *login, "--default-character-set=utf8mb4", "-BN")
        client = program("mysqldump").with_name("mysql")
        return self.node.run(client, *options, input=statements.encode()).stdout

    @contextmanager
    def s3(self):
        keys = self.secret("mlpipeline-minio-artifact")
        with forward.pool(self.client, self._pod("seaweedfs"), 8333) as pool:
            login = (keys["accesskey"], keys["secretkey"])
            yield Minio("localhost", *login, secure=False, region="us-east-1", http_client=pool)

    def _pod(self, name):
        return pods_of(self.client, self.deployment(name))[0]

    def _source(self, release):
        return self.folder / f"pipelines-{release}.yaml"


def _manifests(version):
    text = Path(__file__).with_suffix(".yaml").read_text().replace("VERSION", version)
    objects = list(yaml.safe_load_all(text))
    folders = {f"/opt/{name}": program(name).parents[1].resolve() for name in _PROGRAMS}
    path = ":".join(["/bin", *(f"{folder}/bin" for folder in folders)])
    folders |= {str(folder): folder.resolve() for folder in Path("/").glob("lib*")}
    for spec in (spec for obj in objects for spec in pod_specs(obj)):
        [container], volumes = spec["containers"], spec.setdefault("volumes", [])
        container.setdefault("env", []).append({"name": "PATH", "value": path})
        mounts = container["volumeMounts"] = [{"name": "data", "mountPath": "/data"}] * len(volumes)
        for number, (inside, outside) in enumerate(folders.items()):
            volumes.append({"name": f"host-{number}", "hostPath": {"path": str(outside)}})
            mounts.append({"name": f"host-{number}", "mountPath": inside, "readOnly": True})
    return yaml.safe_dump_all(objects)
