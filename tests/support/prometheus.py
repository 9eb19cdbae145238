"""A real Prometheus on loopback, which holds a history that a test has written."""

import shutil
import socket
import subprocess
from contextlib import contextmanager

from mlrack.members.usage import at_url
from tests.support.clusters import eventually, succeeds
from tests.support.needs import require


def program(name):
    require(path := shutil.which(name), "this needs Debian's package prometheus")
    return path


def series(name, **labels):
    return name + "{" + ",".join(f'{key}="{value}"' for key, value in labels.items()) + "}"


def gpu_pod(namespace, pod, gpus, percent=None, *, phase="Running", renamed=True):
    """Series and their values, as kube-state-metrics and DCGM's exporter tell of such a pod."""
    own = {"namespace": namespace, "pod": pod}
    where = {"node": "gpu-1"} if phase != "Pending" else {}
    asks = {**own, **where, "container": "main", "resource": "nvidia_com_gpu"}
    found = {
        series("kube_pod_container_resource_requests", **asks): gpus,
        series("kube_pod_status_phase", **own, phase=phase): 1,
    }
    if renamed:
        own = {f"exported_{key}": value for key, value in own.items()}
        own |= {"namespace": "gpu-operator", "pod": "exporter"}
    for gpu in range(gpus if percent is not None else 0):
        device = {**own, "Hostname": "gpu-1", "gpu": gpu, "UUID": f"{pod}-{gpu}"}
        found[series("DCGM_FI_DEV_GPU_UTIL", **device)] = percent
        found[series("DCGM_FI_DEV_FB_USED", **device)] = 1024
    return found


def backfill(folder, history):
    """`history` maps each series to its (time, value) pairs."""
    lines = (f"{name} {value} {at}\n" for name in sorted(history) for at, value in history[name])
    (folder / "history").write_text("".join(lines) + "# EOF\n")
    (folder / "prometheus.yml").touch()
    words = ["tsdb", "create-blocks-from", "openmetrics", "history", "data"]
    subprocess.run([program("promtool"), *words], cwd=folder, check=True, capture_output=True)


@contextmanager
def prometheus(folder, history):
    """Gives the URL."""
    backfill(folder, history)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [program("prometheus"), f"--web.listen-address={address}"]
    command += ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as server:
        try:
            eventually(lambda: succeeds(lambda: at_url(f"http://{address}")("/-/ready")[0] == 200))
            yield f"http://{address}"
        finally:
            server.kill()
