"""Shared storage on the virtual machine: the kernel's NFS server, the CSI driver and members' pods.

The driver's programs come from the folder that MLRACK_CONTROLLERS names. Without them the sandbox
simulates the provisioner, and the kubelet mounts each claim's folder as a plain `nfs` volume.
"""

import base64
import io
import json
import os
import subprocess
import tarfile
from contextlib import ExitStack, contextmanager
from uuid import uuid4

from mlrack.kube.objects import dig, name_of, object_stub, of_kind
from mlrack.kube.pods import container_statuses, has_ended
from mlrack.sources import load_objects
from mlrack.stack.programs import find_container_by_program
from mlrack.tasks.shared_storage.volumes import nfs_folder_of_volume
from tests.support.clusters import eventually
from tests.support.deploying import finish
from tests.support.lab_controllers import controller_programs
from tests.support.users import create_as_owner
from tests.support.vm import ADDRESS, NAME, ON_THE_VM, PATIENCE, PAUSE

EXPORT = "/srv/ml"
DRIVER_PROGRAMS = ("nfsplugin", "csi-node-driver-registrar", "csi-provisioner")

_CLAIM, _VOLUME = "PersistentVolumeClaim", "PersistentVolume"
_SOCKET = "/var/lib/kubelet/plugins/csi-nfsplugin/csi.sock"
#: Upstream's image of the plugin has Debian's NFS client too.
_PACK_NFS_CLIENT = """
programs="/usr/bin/mount /usr/bin/umount /sbin/mount.nfs"
libraries=$(ldd $programs | grep -o '/lib[^ ]*' | sort -u)
tar -ch --hard-dereference $programs $libraries /etc/netconfig /etc/protocols /etc/services | base64
"""


def _patch(kind, name, **spec):
    return {"kind": kind, "metadata": {"name": name}, "spec": spec}


def _node_plugin_patch(**pod):
    return _patch("DaemonSet", "csi-nfs-node", template={"spec": pod})


_REAL_DRIVER = [
    # While the controller has a pod, the sandbox simulates the provisioner.
    _patch("Deployment", "csi-nfs-controller", replicas=0),
    # An emulated processor on a busy machine would fail the probe.
    _node_plugin_patch(
        containers=[
            {"name": "liveness-probe", "$patch": "delete"},
            {"name": "nfs", "livenessProbe": None},
        ]
    ),
]
_SIMULATED_DRIVER = [_node_plugin_patch(nodeSelector={"kubernetes.io/hostname": "gpu-1"})]


class NfsSite:
    """A site whose only real node is also its NFS server."""

    def __init__(self, vm, folder):
        self.vm, self.client, self._folder = vm, vm.client, folder
        self._programs = controller_programs()
        self.has_driver = self._programs.keys() >= set(DRIVER_PROGRAMS)

    def start_server(self):
        self.vm.write("/etc/exports", f"{EXPORT} {ADDRESS}(rw,no_root_squash,no_subtree_check)\n")
        self.vm.run('mkdir -p "$1" && systemctl start nfs-server', EXPORT)

    @contextmanager
    def deployed(self, **settings):
        """Deploy with these settings, which later commands use too, and keep the driver running."""
        patches = _REAL_DRIVER if self.has_driver else _SIMULATED_DRIVER
        self.vm.sandbox.data = {**settings, "shared_storage_patches": patches}
        objects = load_objects(["csi-nfs"], None, mirror=settings["mirror"])
        if self.has_driver:
            self._add_driver_images(*of_kind(objects, "DaemonSet"))
        with ExitStack() as running:
            deploy = self.vm.start_deploy()
            running.callback(deploy.kill)
            # The deploy waits for its claims, and so for the provisioner.
            eventually(lambda: deploy.poll() is not None or self._is_registered(), PATIENCE)
            if self._is_registered():
                running.enter_context(self._provisioner(*of_kind(objects, "Deployment")))
            done = finish(deploy)
            assert done.returncode == 0, done.output
            yield

    def volume(self, namespace, claim="nfs-claim"):
        """Return the claim's PersistentVolume, once it has one."""

        def volume_name():
            return self.client.get("v1", _CLAIM, claim, namespace)["spec"].get("volumeName")

        return self.client.get("v1", _VOLUME, eventually(volume_name, PATIENCE))

    def folder(self, namespace, claim="nfs-claim"):
        return str(nfs_folder_of_volume(self.volume(namespace, claim)).path)

    def claim_copy_of(self, volume, namespace, **changes):
        """Make a changed copy of the volume, and return the name of a new claim on it."""
        name, spec = f"copy-{uuid4()}", volume["spec"]
        shared = {"accessModes": spec["accessModes"], "storageClassName": ""}
        reserved = {"claimRef": {"namespace": namespace, "name": name}}
        copy = spec | shared | reserved | changes
        self.client.create(object_stub("v1", _VOLUME, name) | {"spec": copy})
        request = shared | {"volumeName": name, "resources": {"requests": spec["capacity"]}}
        self.client.create(object_stub("v1", _CLAIM, name, namespace) | {"spec": request})
        return name

    def source(self, namespace, claim="nfs-claim"):
        """Return the source of a pod's volume that mounts this claim."""
        if not self.has_driver:
            volume = self.volume(namespace, claim)
            server, path = nfs_folder_of_volume(volume)
            self.vm.run('mkdir -p -m 777 "$1"', str(path))
            plain = {"server": server, "path": str(path)}
            claim = self.claim_copy_of(volume, namespace, csi=None, nfs=plain)
        return {"persistentVolumeClaim": {"claimName": claim}}

    def run(self, namespace, script, source=None, mount=None, **security):
        """Run shell text in a pod that has a volume at /data, by default the shared claim.

        In a team's namespace, the team's owner creates the pod. Return the script's output, or the
        kubelet's reason for not starting it.
        """
        main = {
            "name": "main",
            "image": PAUSE,
            "command": ["sh", "-c", f"exec >/dev/termination-log 2>&1; {script}"],
            "volumeMounts": [{"name": "data", "mountPath": "/data", **(mount or {})}],
        }
        pod = object_stub("v1", "Pod", f"job-{uuid4()}", namespace)
        pod["spec"] = ON_THE_VM | {
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "securityContext": security,
            "containers": [main],
            "volumes": [{"name": "data", **(source or self.source(namespace))}],
        }
        is_team = namespace in (team["name"] for team in self.vm.sandbox.data["teams"])
        pod = create_as_owner(self.client, pod) if is_team else self.client.create(pod)
        try:
            return eventually(lambda: self._final_state(pod), PATIENCE).get("message", "").strip()
        finally:
            print(name_of(pod), *self.events(pod), sep="\n    ")  # Shown if the test fails.
            self.client.delete(pod)

    def events(self, obj):
        about = f"involvedObject.uid={obj['metadata']['uid']}"
        return [event["message"] for event in self.client.list("v1", "Event", fields=about)]

    def _final_state(self, pod):
        live = self.client.reread(pod)
        [status] = container_statuses(live) or [{}]
        if dig(status, "state", "waiting", "reason") == "CreateContainerConfigError":
            return status["state"]["waiting"]
        assert has_ended(live), f"{name_of(pod)} has not ended: {status}"
        return status["state"]["terminated"]

    def _add_driver_images(self, daemon_set):
        packed = base64.b64decode(self.vm.run(_PACK_NFS_CLIENT))
        with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
            nfs_client = {file.name: archive.extractfile(file).read() for file in archive}
        for name, files in (("nfsplugin", nfs_client), ("csi-node-driver-registrar", {})):
            image = find_container_by_program(daemon_set, [name])["image"]
            self.vm.add_image(image, files | {name: self._programs[name]}, [f"/{name}"])

    def _is_registered(self):
        return dig(self.client.get("storage.k8s.io/v1", "CSINode", NAME), "spec", "drivers")

    @contextmanager
    def _provisioner(self, deployment):
        """Run the provisioner on this machine, with the Deployment's arguments and account.

        It talks to the node's plugin, which is the same program as the controller's.
        """
        socket, kubeconfig = self._folder / "csi.sock", self._folder / "kubeconfig"
        account = dig(deployment, "spec", "template", "spec", "serviceAccountName")
        config = json.loads(self.vm.sandbox.kubeconfig.read_text())
        config["users"][0]["user"]["as"] = f"system:serviceaccount:kube-system:{account}"
        kubeconfig.write_text(json.dumps(config))
        # sshd connects to the socket as the user who logged in.
        self.vm.run(
            'chmod o+x /var/lib/kubelet /var/lib/kubelet/plugins && chmod o+w "$1"', _SOCKET
        )
        provisioner = [
            self._programs["csi-provisioner"],
            *find_container_by_program(deployment, ["csi-provisioner"])["args"],
            *(f"--csi-address={socket}", f"--kubeconfig={kubeconfig}", "--leader-election=false"),
        ]
        with self._running(self.vm.ssh("-N", "-L", f"{socket}:{_SOCKET}")):
            eventually(socket.exists, PATIENCE)
            with self._running(provisioner):
                yield

    @contextmanager
    def _running(self, command):
        with (self._folder / "provisioner.log").open("a") as log:
            tied = ["setpriv", "--pdeathsig", "KILL", *command]
            env = {"PATH": os.environ["PATH"]}  # The provisioner would obey a KUBECONFIG.
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            with subprocess.Popen(tied, env=env, **streams) as process:
                try:
                    yield
                finally:
                    process.kill()
