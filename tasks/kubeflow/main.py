"""The full Kubeflow. Each of its parts is a component of its own."""

from . import cert_manager, dashboard, entrance, istio, katib, notebooks


def install() -> None:
    """Its line in deploy.py. List it before the GPU Operator, or it waits for the driver."""
    for part in (cert_manager, istio, entrance, dashboard, notebooks, katib):
        part.install()
