"""The last driver branch for these cards."""

gpu_driver_version = "580.173.02"
node_labels = {"example.com/room": "teaching"}
