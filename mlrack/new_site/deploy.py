"""Install the platform. `mlrack deploy` runs this file."""

from mlrack.deploy import prune, together
from mlrack.tasks import (
    charts,
    gpu_operator,
    hosts,
    kubeflow,
    kueue,
    local_path,
    logins,
    monitoring,
    nodes,
    pipelines,
    rdma,
    shared_storage,
    teams,
    trainer_v1,
    trainer_v2,
    volcano,
)

hosts.inotify()
hosts.volumes()
hosts.nouveau()
hosts.crio_hooks_dir()
hosts.containerd()
hosts.reboot()
hosts.nvidia_runtime()
hosts.locked_memory()

# A component whose line you drop is left as it is. `NAME_enabled = False` removes it.
with together():  # Their images are pulled at the same time.
    kubeflow.install()
    gpu_operator.install()
    nodes.install()
    rdma.install()
    local_path.install()
    volcano.install()
    trainer_v1.install()
    trainer_v2.install()
    kueue.install()
    teams.install()
    logins.install()
    shared_storage.install()
    pipelines.install()
    monitoring.install()
    charts.install()

prune()  # What is no longer wanted, but never data.
gpu_operator.check_gpus()
