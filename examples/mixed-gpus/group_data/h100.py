"""The vendor installed the driver. Only queued jobs run here."""

gpu_driver = "host"
node_taints = ["nvidia.com/gpu=present:NoSchedule"]
