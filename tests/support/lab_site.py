"""A site, as `mlrack init` makes it, whose inventory lists the lab's hosts."""

import json
import os
import shlex
import subprocess
import sys
import time

from mlrack.paths import cache_dir
from mlrack.sources.tools import ensure_program
from tests.support.clusters import MIRROR
from tests.support.deploying import BIN, new_site
from tests.support.lab_hosts import BRIDGE, FILES
from tests.support.lab_images import (
    BUSYBOX,
    ETCD_TAG,
    NEWER,
    Downloads,
    common_downloads,
    host_programs,
    kubernetes_downloads,
)

SERVER = f"http://{BRIDGE}:5000"
#: What a host needs that shares this machine's kernel, and has Debian's etcd.
KUBEADM_CONFIG = {
    "ClusterConfiguration": {"etcd": {"local": {"imageTag": ETCD_TAG}}},
    # Otherwise kube-proxy would resize the kernel's own table of connections.
    "KubeProxyConfiguration": {"conntrack": {"maxPerCore": 0}},
    # The hosts see this machine's disk, which may be nearly full.
    "KubeletConfiguration": {
        "evictionHard": {"nodefs.available": "100Mi", "imagefs.available": "100Mi"},
        "imageGCHighThresholdPercent": 100,
    },
}
CLUSTER = (BIN / "pyinfra", "inventory", "cluster.py")


class LabSite:
    """Keywords are groups of hosts or settings. The hosts can download each of `versions`."""

    def __init__(self, lab, folder, versions=(NEWER,), **data):
        self.lab, self.folder = lab, new_site(folder)
        #: mlrack's cache for this site.
        self.cache = folder / "home/cache"
        #: Images that are added here replace the lab's own.
        self.downloads = Downloads(folder / "downloads")
        self.groups = {"control_plane": [], "workers": [], "gpu_nodes": []}
        #: Each host's own data, by its name.
        self.host_data = {}
        #: More environment variables for the site's commands.
        self.variables = {}
        self.settings = {
            "kubernetes_version": versions[0],
            "container_runtime": "containerd",
            "runtime_options": {"restrict_oom_score_adj": True},  # The hosts may not lower that.
            "host_programs": [each for v in versions for each in host_programs(v, SERVER)],
            "registry_mirror": SERVER,
            "allow_missing_images": True,  # The server has only those that the tests run.
            "kubeadm_config": KUBEADM_CONFIG,
            "mirror": str(MIRROR),
            "wait_timeout": 900,
        }
        self.write(**data)
        folders = [self.downloads.folder, common_downloads(), *map(kubernetes_downloads, versions)]
        serve = lab.on_bridge(sys.executable, FILES / "serve.py", BRIDGE, 5000, *folders)
        with (folder / "downloads.log").open("w") as log:
            self._server = subprocess.Popen(serve, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def close(self):
        self._server.kill()
        self._server.wait()

    def write(self, **data):
        """Change groups and settings. None removes a setting."""
        for key, value in data.items():
            (self.groups if key in self.groups else self.settings)[key] = value
        ssh = {
            "ssh_config_file": str(self.lab.ssh_config),
            "ssh_known_hosts_file": str(self.lab.folder / "known_hosts"),
        }
        groups = {
            group: [(name, ssh | self.host_data.get(name, {})) for name in names]
            for group, names in self.groups.items()
        }
        for file, values in (("inventory/hosts.py", groups), ("group_data/all.py", self.settings)):
            lines = (f"{key} = {value!r}\n" for key, value in values.items() if value is not None)
            (self.folder / file).write_text("".join(lines))

    def share_the_tests_programs(self, *names):
        """Give the site's mlrack these programs, which it could not download from the bridge."""
        for name in names:
            ensure_program(name)
        self.cache.mkdir(parents=True, exist_ok=True)
        (self.cache / "tools").symlink_to(cache_dir() / "tools")

    def environment(self):
        unset = ("KUBECONFIG", "MLRACK_MIRROR", "SSH_AUTH_SOCK")
        kept = {key: value for key, value in os.environ.items() if key not in unset}
        own = {"MLRACK_HOME": str(self.cache.parent), "PYINFRA_PROGRESS": "off"}
        own |= {"PATH": f"{BIN}{os.pathsep}{kept['PATH']}", "NO_COLOR": "1", "COLUMNS": "140"}
        return kept | own | self.variables

    def start(self, *command):
        """Start a command in the site, with both of its streams in `stdout`."""
        return subprocess.Popen(
            self.lab.on_bridge(*command),
            cwd=self.folder,
            env=self.environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def finish(self, process, check=True):
        """Return a CompletedProcess. No command may show a traceback."""
        try:
            output, _ = process.communicate(timeout=3000)
        finally:
            process.kill()
        print(output)
        assert "Traceback" not in output, output[-6000:]
        assert not (check and process.returncode), output[-3000:]
        return subprocess.CompletedProcess(process.args, process.returncode, output)

    def cluster(self, *arguments, check=True):
        return self.finish(self.start(*CLUSTER, "-y", *arguments), check)

    def deploy(self, *arguments, check=True):
        return self.finish(
            self.start(BIN / "pyinfra", "-y", "inventory", "deploy.py", *arguments), check
        )

    def mlrack(self, *arguments, check=True):
        return self.finish(self.start(BIN / "mlrack", *arguments), check)

    def kubectl(self, *arguments, on=None, check=True):
        """Run kubectl on a control plane, by default the first."""
        command = ["kubectl", "--kubeconfig=/etc/kubernetes/admin.conf", *arguments]
        return self.lab.sh(on or self.groups["control_plane"][0], shlex.join(command), check)

    def get(self, *arguments, on=None):
        return json.loads(self.kubectl("get", *arguments, "--output=json", on=on))

    def run_pod(self, name, node, script):
        """Start a pod that no controller owns, and return its address once it runs."""
        spec = {"nodeName": node, "terminationGracePeriodSeconds": 0}
        options = (
            f"--image={BUSYBOX}",
            "--restart=Never",
            f"--overrides={json.dumps({'spec': spec})}",
        )
        self.kubectl("run", name, *options, "--", "sh", "-c", script)
        self.kubectl("wait", f"pod/{name}", "--for=condition=Ready", "--timeout=300s")
        return self.get("pod", name)["status"]["podIP"]


def until(condition, seconds=300):
    """Return the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "The condition never held."
        time.sleep(1)
    return value
