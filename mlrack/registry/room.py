"""Check that the disk of `registry_host` has room for a push, before the push fills it."""

from contextlib import suppress
from decimal import Decimal

from pyinfra.api.host import Host

from mlrack.errors import MlrackError
from mlrack.kube.objects import dig
from mlrack.kube.quantity import parse_quantity
from mlrack.operations.scripts import run_script
from mlrack.settings import Settings

from .hosted import FOLDER
from .store import ImageStore

#: The free space below which a kubelet evicts pods, unless `kubeadm_config` says otherwise.
_EVICTION_DEFAULTS = {"nodefs.available": "10%", "imagefs.available": "15%"}
# It prints the registry's disk, the kubelet's disk, and the checksums of the registry's files.
_SURVEY = """
    for folder in "$1" /var/lib/kubelet; do
        until [ -d "$folder" ]; do folder=$(dirname "$folder"); done
        stat -L --printf '%d ' "$folder" && stat -f -c '%S %b %a' "$folder" || exit
    done
    find "$1/images/docker/registry/v2/blobs" -name data -printf '%h\\n' 2>/dev/null || true
"""


def require_room_for_push(host: Host, settings: Settings, store: ImageStore) -> None:
    """Raise if the layers that the registry lacks would fill its disk, or get pods evicted."""
    from rich.filesize import decimal  # A converged run is spared this import.

    if not (output := run_script(host, _SURVEY, FOLDER)).ok:
        raise MlrackError(f"Cannot read the free space of {host.name}: {output.stderr_summary}")
    own_disk, kubelet_disk, *blob_folders = output.lines
    disk, *numbers = own_disk.split()
    block, blocks, free_blocks = map(int, numbers)
    is_shared = disk == kubelet_disk.split()[0]
    reserve = _eviction_threshold(settings, block * blocks) if is_shared else 0
    needed = _bytes_to_push(store, {folder.rpartition("/")[2] for folder in blob_folders})
    if needed and needed + reserve > block * free_blocks:
        evicts = f" With less than {decimal(reserve)} free, the node evicts its pods."
        raise MlrackError(
            f"The bundle's images need {decimal(needed)} in {FOLDER} on {host.name}, which has "
            f"{decimal(block * free_blocks)} free.{evicts if reserve else ''}",
            "Free some space, mount a larger disk at that folder, or write a new bundle with "
            "more `excluded_images`.",
        )


def _bytes_to_push(store: ImageStore, present: set[str]) -> int:
    sizes: dict[str, int] = {}
    for descriptor in store.images.values():
        with suppress(MlrackError):  # The push names a damaged image, and leaves it out.
            sizes |= {store.path_of(blob).name: blob["size"] for blob in store.blobs(descriptor)}
    return sum(size for checksum, size in sizes.items() if checksum not in present)


def _eviction_threshold(settings: Settings, disk_size: int) -> int:
    """Return the free bytes that the kubelet demands of a disk. "100%" switches a limit off."""
    limits = dig(settings.kubeadm_config, "KubeletConfiguration", "evictionHard")
    texts = (str((limits or _EVICTION_DEFAULTS).get(name, 0)) for name in _EVICTION_DEFAULTS)
    amounts = [Decimal(0)]
    for text in (text for text in texts if text != "100%"):
        with suppress(ValueError):  # The kubelet names a limit that it cannot read.
            amount = parse_quantity(text.removesuffix("%"))
            amounts.append(amount * disk_size / 100 if text.endswith("%") else amount)
    return int(max(amounts))
