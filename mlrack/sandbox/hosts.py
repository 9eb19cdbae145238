"""Create the sandbox's hosts. Each is a folder that its commands see as the whole file system."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from mlrack.paths import write_atomic
from mlrack.sandbox.userland import PROGRAMS, copy_programs, find_program

_STAND_INS = Path(__file__).with_name("host_files")
_FORMAT = "v1"
_OS_RELEASE = {
    "debian": 'ID=ubuntu\nID_LIKE=debian\nVERSION_ID="24.04"\n',
    "rhel": 'ID="rocky"\nID_LIKE="rhel centos fedora"\nVERSION_ID="9.6"\n',
}
_FAMILY_PROGRAMS = {
    "debian": {"apt-get": "packages", "update-initramfs": "initramfs"},
    "rhel": {"dnf": "packages", "dracut": "initramfs", "restorecon": "selinux", "stat": "selinux"},
}
_RUNTIMES = '[plugins."io.containerd.cri.v1.runtime".containerd.runtimes'
HOST_DRIVER = "580.105.08"
_DRIVER = f"NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {HOST_DRIVER}  Release Build"
_IMPORTS = 'imports = ["/etc/containerd/conf.d/*.toml"]\n'


class HostFileSystem:
    """A host's file system, accessed from outside. Paths are given as the host sees them."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def path(self, path: str) -> Path:
        return self.root / path.lstrip("/")

    def read(self, path: str) -> str:
        return self.path(path).read_text()

    def write(self, path: str, content: str | bytes, mode: int = 0o644) -> None:
        # Replace the file, since the programs are hard links that all hosts share.
        data = content.encode() if isinstance(content, str) else content
        write_atomic(self.path(path), data, mode)

    def install(self, program: str, stand_in_script: str = "present") -> None:
        """Install a stand-in script as `program`, which is a name in /usr/bin or a full path."""
        target = self.path(program if "/" in program else f"/usr/bin/{program}")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        target.hardlink_to(self.path(f"/usr/share/stand-ins/{stand_in_script}"))

    def logged_commands(self) -> list[str]:
        """Return the restarts, reboots, installs and similar commands that the host has logged."""
        return self.read("/var/log/commands").splitlines()


def inventory_hosts(
    folder: Path,
    nodes: Mapping[str, str],
    gpu_nodes: Collection[str],
    addresses: Mapping[str, str] | None = None,
) -> dict[str, tuple[str, dict[str, Any]]] | None:
    """Return pyinfra's host entries by node name, or None if hosts cannot be isolated here.

    `nodes` maps names to "cri-o" or "containerd". Missing hosts are created.
    """
    base = folder / "hosts" / _FORMAT
    if not all((base / name).exists() for name in nodes):
        from filelock import FileLock  # It is slow to import.

        base.mkdir(parents=True, exist_ok=True)
        with FileLock(base / ".lock"):
            if not make_base_file_system(base / ".system"):
                return None
            for name in (name for name in nodes if not (base / name).exists()):
                address = (addresses or {}).get(name, "")
                make_host_file_system(
                    base / name, base / ".system", nodes[name], name in gpu_nodes, address
                )
    return {name: (f"@sandbox/{name}", {"sandbox_root": str(base / name)}) for name in nodes}


def host_file_system(folder: Path, name: str) -> HostFileSystem:
    return HostFileSystem(folder / "hosts" / _FORMAT / name)


def machine_id(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:32]


def chroot_command_line(root: Path, command: str) -> list[str]:
    """Return the command line that runs a shell command on the host at `root`.

    The command runs as root in new user, mount, UTS, IPC and network namespaces.
    """
    enter = 'mount --bind /dev/null "$1/dev/null" && '
    enter += 'exec "$0" "$1" /bin/env -i PATH=/usr/bin sh -c "$2"'
    unshare = ["unshare", "--user", "--map-root-user", "--mount", "--uts", "--ipc", "--net"]
    return [*unshare, "sh", "-c", enter, find_program("chroot") or "chroot", str(root), command]


def make_base_file_system(base_folder: Path) -> bool:
    """Create the base file system that all hosts share, unless it exists.

    Return False if the file system cannot be built or no command can run inside it.
    """
    if base_folder.exists():
        return True
    with tempfile.TemporaryDirectory(dir=base_folder.parent, prefix=".new") as scratch:
        tree = HostFileSystem(Path(scratch) / "system")
        try:
            copy_programs(tree.root, PROGRAMS)
            for stand_in in _STAND_INS.iterdir():
                tree.write(f"/usr/share/stand-ins/{stand_in.name}", stand_in.read_bytes(), 0o755)
            tree.write("/dev/null", "")
            tree.path("/bin").symlink_to("usr/bin")
            subprocess.run(chroot_command_line(tree.root, "id -u"), check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError):
            return False
        tree.root.rename(base_folder)
    return True


def make_host_file_system(
    root: Path,
    base_folder: Path,
    runtime: str,
    gpu: bool,
    address: str = "",
    os_family: str = "debian",
) -> HostFileSystem:
    """Create the file system of a freshly joined kubeadm node, named after its folder.

    A GPU node has one H100 and no driver.
    """
    tree = HostFileSystem(root.with_name(f".{root.name}.new"))
    shutil.rmtree(tree.root, ignore_errors=True)
    shutil.copytree(base_folder, tree.root, symlinks=True, copy_function=os.link)
    service = "crio" if runtime == "cri-o" else "containerd"
    files = {
        "/etc/os-release": _OS_RELEASE[os_family],
        "/etc/machine-id": f"{machine_id(root.name)}\n",
        "/etc/kubernetes/kubelet.conf": "",
        "/etc/stand-ins/addresses": f"{address}\n" if address else "",
        "/proc/modules": "overlay 212992 0 - Live 0x0000000000000000\n",
        "/proc/sys/kernel/hostname": f"{root.name}\n",
        "/proc/sys/kernel/osrelease": "6.8.0-sandbox\n",
        "/proc/sys/kernel/random/boot_id": f"boot-of-{root.name}\n",
        "/proc/sys/fs/inotify/max_user_instances": "128\n",
        "/proc/sys/fs/inotify/max_user_watches": "65536\n",
        "/var/lib/kubelet/config.yaml": (
            f"containerRuntimeEndpoint: unix:///run/{service}/{service}.sock\n"
        ),
        "/var/log/commands": "",
        f"/run/services/{service}": "",
        **_pci_device_sysfs_files("0000:00:00.0", "0x8086", "0x0d57", "0x060000"),
        **(_pci_device_sysfs_files("0000:00:06.0", "0x10de", "0x2330", "0x030200") if gpu else {}),
    }
    if service == "crio":
        files["/etc/crio/crio.conf.d/10-crio.conf"] = '[crio.runtime]\ndefault_runtime = "crun"\n'
    else:
        files["/etc/containerd/config.toml"] = f"version = 3\n{_RUNTIMES}.runc]\n"
    for path, text in files.items():
        tree.path(path).parent.mkdir(parents=True, exist_ok=True)
        tree.path(path).write_text(text)
    for path in ("/boot", "/tmp"):
        tree.path(path).mkdir()
    programs = {name: name for name in ("systemctl", "sysctl", "ip", service)}
    for program, stand_in in {**programs, **_FAMILY_PROGRAMS[os_family]}.items():
        tree.install(program, stand_in)
    return HostFileSystem(tree.root.rename(root))


def _pci_device_sysfs_files(
    address: str, vendor: str, device: str, pci_class: str
) -> dict[str, str]:
    values = {"vendor": vendor, "device": device, "class": pci_class}
    return {f"/sys/bus/pci/devices/{address}/{name}": f"{text}\n" for name, text in values.items()}


def install_fake_nvidia_driver(file_system: HostFileSystem, folder: str = "") -> None:
    file_system.install(f"{folder}/usr/bin/nvidia-smi")
    file_system.write("/proc/driver/nvidia/version", f"{_DRIVER}\n")


def simulate_gpu_toolkit_start(file_system: HostFileSystem) -> None:
    """Do to a host what the GPU Operator's driver and toolkit pods do when they start."""
    if not file_system.root.exists():
        return
    if not file_system.path("/proc/driver/nvidia/version").exists():
        install_fake_nvidia_driver(file_system, "/run/nvidia/driver")
    runtime = "/usr/local/nvidia/toolkit/nvidia-container-runtime"
    file_system.install(runtime)
    if file_system.path("/etc/crio").exists():
        handler = f'runtime_path = "{runtime}"\nmonitor_path = "/usr/share/stand-ins/present"\n'
        drop_in = f"[crio.runtime.runtimes.nvidia]\n{handler}"
        file_system.write("/etc/crio/crio.conf.d/99-nvidia.conf", drop_in)
    elif file_system.path("/etc/containerd/config.toml").exists():
        config = file_system.read("/etc/containerd/config.toml")
        version = next((line for line in config.splitlines() if line.startswith("version")), "")
        handler = f'{_RUNTIMES}.nvidia]\noptions.BinaryName = "{runtime}"\n'
        file_system.write("/etc/containerd/conf.d/99-nvidia.toml", f"{version}\n{handler}")
        if "imports" not in config:
            file_system.write("/etc/containerd/config.toml", _IMPORTS + config)
