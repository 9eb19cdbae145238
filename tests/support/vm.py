"""A Debian machine under QEMU, as a GPU node of a sandbox. It reaches the API server only."""

import json
import os
import shlex
import socket
import subprocess
from urllib.parse import urlsplit

from mlrack.kube.objects import is_condition_true
from mlrack.sandbox.hosts import inventory_hosts
from tests.support.clusters import eventually
from tests.support.deploying import BIN, finish, start
from tests.support.images import BUSYBOX, image_archive
from tests.support.racks import LIGHT
from tests.support.vm_image import FILES

NAME = "vm"
ADDRESS = "10.0.2.15"
#: The fields of a pod that put it on this node.
ON_THE_VM = {
    "nodeSelector": {"kubernetes.io/hostname": NAME},
    "tolerations": [{"key": "example.com/real", "operator": "Exists"}],
}
#: An image whose container sleeps, and ends on SIGTERM.
PAUSE = "example.com/pause:1"
#: Seconds for anything to happen. Emulation on a busy machine is very slow.
PATIENCE = 900
_API_SERVER = "10.0.2.100:6443"
_SSH_TIMEOUTS = ("timeout", "banner_timeout", "auth_timeout")


class Vm:
    """`with Vm(image, sandbox, folder) as vm:`. What it writes to its disk ends with it."""

    def __init__(self, image, sandbox, folder):
        self.sandbox, self.client = sandbox, sandbox.client()
        self.console, self.inventory = folder / "console.log", folder / "inventory.py"
        self._image, self._folder = image, folder
        self._kubeconfig = json.loads(sandbox.kubeconfig.read_text())
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]

    def __enter__(self):
        self._write_access()
        self._qemu = subprocess.Popen(self._command(), stdin=subprocess.DEVNULL)
        try:
            self.wait_for_boot()
            self._join()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._qemu.kill()
        self._qemu.wait()

    def ssh(self, *arguments):
        """Return the command that logs in to it, with further options or a remote command."""
        return ["ssh", "-F", self._folder / "ssh_config", NAME, *arguments]

    def run(self, script, *arguments, input=b"", check=True):
        """Run shell text as root, and give its output."""
        command = shlex.join(["sudo", "sh", "-c", script, "-", *arguments])
        done = subprocess.run(self.ssh(command), input=input, capture_output=True, timeout=PATIENCE)
        assert not (check and done.returncode), done.stderr.decode()
        return done.stdout.decode().strip()

    def write(self, path, text):
        self.run('mkdir -p "${1%/*}" && cat >"$1"', path, input=text.encode())

    def add_image(self, name, files=None, entrypoint=None):
        self.run("ctr -n k8s.io images import -", input=image_archive(name, files, entrypoint))

    def boot_id(self):
        """Empty while it is away."""
        return self.run("cat /proc/sys/kernel/random/boot_id", check=False)

    def wait_for_boot(self, after=""):
        def booted():
            if self._qemu.poll() is not None:
                raise RuntimeError(f"QEMU has ended: see standard error and {self.console}")
            return self.boot_id() not in ("", after)

        eventually(booted, PATIENCE)

    def node(self):
        return self.client.get("v1", "Node", NAME)

    def start_deploy(self, *options, file="deploy.py", **data):
        return self._start(BIN / "pyinfra", "-y", self.inventory, file, *options, **data)

    def deploy(self, *options, **data):
        return finish(self.start_deploy(*options, **data))

    def converge(self, *options, **data):
        """The names of the operations that changed something."""
        done = self.deploy("--json", *options, **data)
        assert done.returncode == 0, done.stderr
        operations = json.loads(done.stdout)["results"]["operations"]
        return [operation["name"] for operation in operations if operation["success"]]

    def mlrack(self, *arguments):
        return finish(self._start(BIN / "mlrack", *arguments))

    def _start(self, *command, **data):
        settings = {**LIGHT, "kubeconfig": self.sandbox.kubeconfig, "wait_timeout": PATIENCE}
        return start(self.sandbox, *command, **{**settings, **data})

    def _command(self):
        api_port = urlsplit(self._kubeconfig["clusters"][0]["cluster"]["server"]).port
        network = [
            "user,model=virtio-net-pci,restrict=on,ipv6=off",
            f"hostfwd=tcp:127.0.0.1:{self._port}-:22",
            f"guestfwd=tcp:{_API_SERVER}-cmd:{BUSYBOX} nc 127.0.0.1 {api_port}",
        ]
        return [
            *("setpriv", "--pdeathsig", "KILL", "qemu-system-x86_64"),
            *("-accel", os.environ.get("MLRACK_VM_ACCEL", "tcg"), "-m", "2G", "-smp", "1"),
            *("-nodefaults", "-display", "none", "-serial", f"file:{self.console}"),
            *("-vga", "std", "-device", "virtio-rng-pci"),
            *("-kernel", self._image / "grub", "-nic", ",".join(network)),
            *("-drive", f"file={self._image / 'disk'},format=raw,if=virtio,snapshot=on"),
        ]

    def _write_access(self):
        known_hosts, config = self._folder / "known_hosts", self._folder / "ssh_config"
        host_key = (self._image / "host_key.pub").read_text()
        known_hosts.write_text(f"[127.0.0.1]:{self._port} {host_key}")
        config.write_text(
            f"Host {NAME}\nHostName 127.0.0.1\nPort {self._port}\nUser deployer\n"
            f'IdentityFile "{self._image / "key"}"\nIdentitiesOnly yes\nBatchMode yes\n'
            f'UserKnownHostsFile "{known_hosts}"\nConnectTimeout 60\nServerAliveInterval 30\n'
        )
        data = {
            "ssh_config_file": str(config),
            "ssh_known_hosts_file": str(known_hosts),
            "ssh_strict_host_key_checking": "yes",
            "ssh_allow_agent": False,
            "ssh_paramiko_connect_kwargs": dict.fromkeys(_SSH_TIMEOUTS, 60),
        }
        # A deploy needs a node that can offer a GPU, and only a simulated one can.
        runtimes = {name: node.runtime for name, node in self.sandbox.nodes.items() if node.gpus}
        simulated = inventory_hosts(self.sandbox.folder, runtimes, runtimes)
        self.inventory.write_text(f"gpu_nodes = {[(NAME, data), *simulated.values()]!r}\n")

    def _join(self):
        cluster = self._kubeconfig["clusters"][0]["cluster"]
        cluster.update({"server": f"https://{_API_SERVER}", "tls-server-name": "kubernetes"})
        self.run((FILES / "join.sh").read_text(), json.dumps(self._kubeconfig))
        self.add_image(PAUSE, entrypoint=["sh", "-c", "trap exit TERM; sleep 9999999 & wait"])
        eventually(lambda: is_condition_true(self.node(), "Ready"), PATIENCE)
