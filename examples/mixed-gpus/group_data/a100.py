"""Seven small GPUs from each card, on the release's driver."""

gpu_sharing = [{"mig": "all-1g.10gb"}]
