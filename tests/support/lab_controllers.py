"""The platform's real controllers, in images that the lab's hosts can pull.

No package registry has them. MLRACK_CONTROLLERS names a folder of static binaries of the release's
versions, each named as its image is.
"""

import os
from pathlib import Path

from tests.support.lab_hosts import tree
from tests.support.lab_images import NEWER, kubernetes_program

#: The script of Volcano's source that makes its webhook's certificate.
_VOLCANO_SCRIPT = "gen-admission-secret.sh"
#: The files that the folder must hold for each component.
PROGRAMS = {
    "local_path": ("local-path-provisioner",),
    "kueue": ("kueue",),
    "trainer_v1": ("training-operator",),
    "trainer_v2": ("trainer-controller-manager", "jobset"),
    "volcano": ("vc-controller-manager", "vc-scheduler", "vc-webhook-manager", _VOLCANO_SCRIPT),
}


def controller_programs():
    """Return the path of each file in the folder that MLRACK_CONTROLLERS names, by its name."""
    folder = os.environ.get("MLRACK_CONTROLLERS")
    return {path.name: path for path in Path(folder).iterdir()} if folder else {}


def enable_real_controllers(site):
    """Enable only the components whose programs are at hand, and serve their images."""
    found = controller_programs()
    enabled = {name: found.keys() >= set(files) for name, files in PROGRAMS.items()}
    site.write(gpu_operator_enabled=False, pipelines_enabled=False)
    site.write(**{f"{name}_enabled": value for name, value in enabled.items()})
    for image in site.mlrack("images", "--no-cluster").stdout.splitlines() if found else ():
        name = image.rpartition("/")[2].partition(":")[0]
        if name in found:
            _add_image(site, image, name, found)


def _add_image(site, image, name, found):
    # Upstream's manifests call a program by these paths, or else use the image's entry point.
    is_local_path = name == "local-path-provisioner"
    path = f"usr/bin/{name}" if is_local_path else "manager"
    files = {path: found[name]}
    if name == "vc-webhook-manager":
        files |= {_VOLCANO_SCRIPT: found[_VOLCANO_SCRIPT], **_openssl_and_kubectl()}
    site.downloads.add_image(image, files, [f"/{path}"], user="" if is_local_path else "65532")


def _openssl_and_kubectl():
    libraries = ("libssl.so.3", "libcrypto.so.3", "libz.so.1", "libzstd.so.1")
    paths = ["usr/bin/openssl", *(f"usr/lib/x86_64-linux-gnu/{name}" for name in libraries)]
    return {path: tree() / "root" / path for path in paths} | {
        "usr/lib/ssl/openssl.cnf": tree() / "root/etc/ssl/openssl.cnf",
        "usr/bin/kubectl": kubernetes_program("kubectl", NEWER),
    }
