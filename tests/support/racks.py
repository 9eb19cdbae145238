"""A sandbox whose nodes are reached through real sshd hosts."""

import json
import shutil
from types import SimpleNamespace

from mlrack.sandbox.hosts import host_file_system
from tests.support.deploying import BIN, STANDINS, finish, start
from tests.support.host_runs import enforce_selinux, files_of

#: GPU nodes with different systems need a driver image for each, and NVIDIA has none for Debian.
_DRIVER_FOR_EACH = {
    "kind": "ClusterPolicy",
    "metadata": {"name": "cluster-policy"},
    "spec": {"driver": {"useNvidiaDriverCRD": True, "repository": "example.com/drivers"}},
}
#: Only the components that have to do with hosts, for speed.
LIGHT = {
    **STANDINS,
    "gpu_operator_patches": [_DRIVER_FOR_EACH],
    **{
        f"{name}_enabled": False
        for name in ("volcano", "trainer_v1", "trainer_v2", "kueue", "pipelines")
    },
}


class Rack:
    """`rack["gpu-1"]` is a host. gpu-3 and the workers are RHEL with SELinux, the rest Ubuntu."""

    def __init__(self, sandbox, ssh_hosts):
        self.sandbox, self.client = sandbox, sandbox.client()
        self.inventory = ssh_hosts.folder / "rack.py"
        self.deploy_file = "deploy.py"
        self.hosts = {}
        self._groups = {"control_plane": [], "gpu_nodes": [], "workers": []}
        for name, node in sandbox.nodes.items():
            group = (
                "control_plane" if node.control_plane else "gpu_nodes" if node.gpus else "workers"
            )
            family = "rhel" if name == "gpu-3" or group == "workers" else "debian"
            host = ssh_hosts.add(name, node.runtime, gpu=bool(node.gpus), family=family)
            if family == "rhel":
                enforce_selinux(host)
            self.hosts[name] = host
            self._groups[group].append(host.entry)
            # So that the simulated toolkit pod configures this host.
            link = host_file_system(sandbox.folder, name).root
            link.unlink() if link.is_symlink() else shutil.rmtree(link, ignore_errors=True)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(host.root)

    def __getitem__(self, name):
        return self.hosts[name]

    def start(self, *command, **data):
        groups = "".join(f"{name} = {entries!r}\n" for name, entries in self._groups.items())
        self.inventory.write_text(groups)
        settings = {**LIGHT, "kubeconfig": self.sandbox.kubeconfig, **data}
        return start(self.sandbox, *command, **settings)

    def start_deploy(self, *options, **data):
        return self.start(BIN / "pyinfra", "-y", self.inventory, self.deploy_file, *options, **data)

    def deploy(self, *options, **data):
        return finish(self.start_deploy(*options, **data))

    def converge(self, *options, **data):
        """`.changed` has the names of the operations that changed something."""
        done = self.deploy("--json", *options, **data)
        assert done.returncode == 0, done.stderr
        operations = json.loads(done.stdout)["results"]["operations"]
        changed = [operation["name"] for operation in operations if operation["success"]]
        return SimpleNamespace(changed=changed, output=done.output)

    def mlrack(self, command, *options, **data):
        return finish(self.start(BIN / "mlrack", command, self.inventory, *options, **data))

    def files(self):
        return {name: files_of(host) for name, host in self.hosts.items()}

    def pods(self, app):
        """Node name -> UID, of the pods with that `app` label that are not on their way out."""
        return {
            pod["spec"].get("nodeName"): pod["metadata"]["uid"]
            for pod in self.client.list("v1", "Pod", labels=f"app={app}")
            if not pod["metadata"].get("deletionTimestamp")
        }
