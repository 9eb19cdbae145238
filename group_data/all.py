"""Your site's settings. These are the common ones, and docs/settings.md lists them all.

To use an example, uncomment it and edit it. To override a setting for one run, add an option such
as `--data kueue_enabled=false` to the command.
"""

# The set of component versions. "2026.03" is the older one. To upgrade, change this and deploy.
stack_release = "2026.08"

# These two are for cluster.py, which installs Kubernetes: see docs/cluster.md. To upgrade
# Kubernetes, name a newer version. Several control-plane hosts need a free IP address to share,
# which you must choose before the first run.
# kubernetes_version = "1.35"
# api_address = "192.0.2.10"

# These components are installed by default. If you switch one off, the next deploy removes it, but
# never its data.
# gpu_operator_enabled = False
# local_path_enabled = False
# volcano_enabled = False
# trainer_v1_enabled = False
# trainer_v2_enabled = False
# kueue_enabled = False
# pipelines_enabled = False

# Take over components that were installed with Helm or kubectl. Deploy once without this setting,
# to see what mlrack finds: see docs/migrating.md.
# adopt = True

# Jobs are submitted to the queue "gpu-queue" in this namespace. By default, they may use all the
# CPU, memory and GPUs of the nodes.
# queue_namespace = "ml-jobs"

# Limit that queue to 4 GPUs and 256Gi of memory. The outer "gpu" is the name of the default
# ResourceFlavor. A resource that you leave out, here the CPU, is limited only by the nodes.
# cluster_queues = [{"name": "gpu-clusterqueue", "quota": {"gpu": {"gpu": 4, "memory": "256Gi"}}}]

# Create a ResourceFlavor for each GPU model, so that a job can ask for an H100. To give a group of
# hosts its own driver, GPU sharing, labels or taints, use group_data/GROUP.py: see docs/nodes.md.
# flavors_by_model = True

# Each team gets a namespace, a quota, roles and a queue: see docs/teams.md. To remove the last
# team, write `teams = []`. If you only delete the setting, the deploy refuses to remove them.
# teams = [
#     {"name": "vision", "owner": "owner@example.com", "contributors": ["second@example.com"],
#      "quota": {"cpu": 5, "memory": "10Gi", "gpu": 1, "claims": 5, "storage": "40Gi"}},
# ]

# Teams are isolated by default, and `allow` lifts single restrictions. This team may create
# NodePorts, LoadBalancers and Ingresses, and may use Pipelines.
# teams = [{"name": "demos", "owner": "owner@example.com", "allow": ["expose", "pipelines"]}]

# Read teams and members from a class list. Teams that are not in `teams` get `roster_defaults`.
# roster = "roster.csv"
# roster_defaults = {"quota": {"gpu": 1}, "borrow_gpus": 2, "max_run_time": "12h"}

# Several courses, each with its own tutors and quota: see docs/class-lists.md.
# roster = [
#     {"file": "roster.csv", "prefix": "ml", "tutors": ["tutor@example.com"], "quota": {"gpu": 1}},
# ]

# When a member leaves, the deploy reports role bindings of your own that might still let them in.
# List the users and groups whose bindings are intended: see docs/leaving.md.
# keep_access = ["group:staff"]

# Make the queues accept jobs but start none. This empties a busy cluster for an upgrade.
# queues_closed = True

# Install the full Kubeflow, with sign-in, notebooks and multi-user Pipelines. It is a preview: see
# docs/kubeflow.md.
# kubeflow_enabled = True
# kubeflow_expose = "NodePort"
# logins = [{"email": "owner@example.com", "password_env": "OWNER_PASSWORD"}]

# Install Prometheus, Grafana and alerts. `mlrack usage` needs them: see docs/term.md.
# monitoring_enabled = True

# Use an NFS export as storage that all nodes can mount. Each team with "shared_claim": True gets
# its own folder there, and every team can read the data sets: see docs/storage.md.
# shared_storage = {
#     "kind": "nfs", "server": "nas.example.com", "path": "/srv/ml",
#     "datasets": [{"name": "imagenet", "path": "/srv/ml/imagenet"}],
# }

# Serve Pipelines' UI on port 30080 of every node. Anyone who can reach the port can use it.
# pipelines_node_ports = True

# The backup timer and each rebuild put their backups in this folder. So does an upgrade that cannot
# be undone, which otherwise waits until you have made a backup: see docs/backup.md.
# backup_folder = "/srv/backups"

# Install your own Helm charts, kustomizations or YAML files: see docs/charts.md.
# charts = [
#     {"name": "ingress-nginx", "chart": "ingress-nginx", "version": "4.15.1",
#      "repository": "https://kubernetes.github.io/ingress-nginx"},
# ]

# Patch a component's objects before they are applied: see docs/components.md.
# kueue_patches = [
#     {"kind": "Deployment", "metadata": {"name": "kueue-controller-manager"},
#      "spec": {"replicas": 2}},
# ]

# Do not undo changes to a field that something else manages, such as an autoscaler.
# ignore_fields = [{"kind": "Deployment", "name": "ml-pipeline-ui", "fields": ["spec.replicas"]}]

# Send notifications of failures and drift, and write metrics about each run: see docs/term.md.
# notify = ["json://alerts.example.com/hook"]
# metrics_file = "/var/lib/prometheus/node-exporter/mlrack.prom"

# Install without internet, from a bundle: see docs/offline.md. Choose one of the two registries.
# mirror = "/srv/mlrack-bundle"
# registry_host = "cp-1.example.com"
# image_registry = "registry.example.com/mirror"
