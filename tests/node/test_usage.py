"""`mlrack usage` finds the cluster's Prometheus, and reaches it through a real kubelet."""

import subprocess
from pathlib import Path

import pytest

from mlrack import sources
from mlrack.kube.objects import is_condition_true, object_stub, of_kind
from tests.support.clusters import eventually, succeeds
from tests.support.deploying import BIN
from tests.support.prometheus import backfill, gpu_pod, program, series

IMAGE, MARCH = "example.com/prometheus:1", 1772323200


@pytest.mark.slow
def test_usage_needs_only_a_kubeconfig(node, upstream, tmp_path):
    client, minutes = node.client(), range(MARCH + 30, MARCH + 3600, 60)
    values = gpu_pod("vision", "a", 2, 40) | {series("kube_node_info"): 1}
    backfill(tmp_path, {name: [(at, value) for at in minutes] for name, value in values.items()})
    (tmp_path / "prometheus.yml").write_text("{}")
    crds = sources.load_objects(["monitoring-crds"], None, mirror=upstream)
    [crd] = of_kind(crds, "CustomResourceDefinition", "prometheuses.monitoring.coreos.com")
    client.apply(crd)
    server = object_stub("monitoring.coreos.com/v1", "Prometheus", "main", "default")
    eventually(lambda: succeeds(lambda: client.create({**server, "spec": {"routePrefix": "/p/"}})))
    node.add_image(IMAGE, {"/prometheus": Path(program("prometheus"))})
    folders = {"/work": tmp_path} | {str(each): each.resolve() for each in Path("/").glob("lib*")}
    flags = "--config.file=prometheus.yml --storage.tsdb.path=data --web.route-prefix=/p"
    main = {"name": "main", "image": IMAGE, "workingDir": "/work"}
    main["command"] = ["/prometheus", *flags.split()]
    main["readinessProbe"] = {"httpGet": {"path": "/p/-/ready", "port": 9090}, "periodSeconds": 1}
    main["volumeMounts"] = [{"name": f"v{n}", "mountPath": at} for n, at in enumerate(folders)]
    volumes = [
        {"name": f"v{n}", "hostPath": {"path": str(at)}} for n, at in enumerate(folders.values())
    ]
    pod = object_stub("v1", "Pod", "prometheus-main-0", "default")
    pod["metadata"]["labels"] = {"operator.prometheus.io/name": "main"}
    pod = client.create({**pod, "spec": {"containers": [main], "volumes": volumes}})
    try:
        eventually(lambda: is_condition_true(client.reread(pod), "Ready"))
        command = [
            BIN / "mlrack",
            "usage",
            "--since=2026-03-01",
            "--until=2026-03-01T01:00",
            "--csv",
            f"--kubeconfig={node.kubeconfig}",
        ]
        done = subprocess.run(command, capture_output=True, text=True)
    finally:
        client.delete(pod, gracePeriodSeconds=0)
        client.delete(crd)
    assert done.stdout.splitlines()[1:] == ["vision,2.0,40.0"], done.stderr
