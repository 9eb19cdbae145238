"""A lab with three kinds of GPU node, on the sandbox. In the folder above:

mlrack deploy -y
"""

from mlrack.sandbox.inventory import Node, sandbox_groups

_machines = {
    "gtx-1": Node("cri-o", gpus=2, product="NVIDIA-GeForce-GTX-980"),
    "gtx-2": Node("cri-o", gpus=2, product="NVIDIA-GeForce-GTX-980"),
    "a100-1": Node("cri-o", gpus=2, product="NVIDIA-A100-SXM4-80GB"),
    "h100-1": Node("cri-o", gpus=4, product="NVIDIA-H100-80GB-HBM3", host_driver=True),
    "worker-1": Node("cri-o"),
}
# With real machines, list them as inventory/example.py does.
all, control_plane, gpu_nodes, workers = sandbox_groups(__file__, _machines)

# Each has a file in group_data.
maxwell = ["@sandbox/gtx-1", "@sandbox/gtx-2"]
a100 = ["@sandbox/a100-1"]
h100 = ["@sandbox/h100-1"]
