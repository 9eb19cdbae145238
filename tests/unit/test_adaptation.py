"""How objects are rewritten for a DNS domain, a kubelet's folder and a site without internet."""

import pytest

from mlrack.kube.objects import object_stub
from mlrack.settings import load_settings
from mlrack.site import Site
from mlrack.stack.dns_domain import adapt_to_domain
from mlrack.stack.kubelet_folder import adapt_to_kubelet_folder
from mlrack.tasks.pipelines.adaptation import adapt_to_cluster

SITE = Site(load_settings({"cluster_domain": "lab.internal", "kubelet_folder": "/k"}))


def adapted(adapt, spec):
    objects = [{**object_stub("v1", "Pod", "a"), "spec": spec}]
    adapt(SITE, objects)
    return objects[0]["spec"]


@pytest.mark.parametrize(
    "spec",
    [
        lambda domain: {"url": f"http://db.wiki.svc.{domain}:5432"},
        lambda domain: {"clusterDomain": domain},
        lambda domain: {"env": [{"name": "KUBERNETES_CLUSTER_DOMAIN", "value": domain}]},
        lambda domain: {"args": [f"--cluster-domain={domain}", "--dns-domain", domain]},
        lambda domain: {"file": f'{{"clusterDomain": "{domain}"}}\ncluster_domain = {domain}\n'},
        lambda _: {"principals": ["cluster.local/ns/a/sa/b"], "trustDomain": "cluster.local"},
        lambda _: {"host": "a.svc.cluster.localdomain", "port": 80, "none": None},
    ],
)
def test_the_domain_is_replaced_only_where_it_is_meant(spec):
    assert adapted(adapt_to_domain, spec("cluster.local")) == spec("lab.internal")


def test_only_the_paths_that_the_kubelet_shares_are_moved():
    def spec(root):
        usual = "/var/lib/kubelet"
        paths = (
            f"{root}/pods",
            f"{root}/pod-resources",
            f"{usual}/device-plugins",
            f"{usual}-data",
        )
        container = {
            "args": [f"--register={root}/plugins/a.sock", f"--ask={usual}/pod-resources/k.sock"],
            "env": [{"name": "ROOT", "value": root}],
            "volumeMounts": [
                {"mountPath": f"{root}/pods", "mountPropagation": "Bidirectional"},
                {"mountPath": f"{usual}/pod-resources"},
            ],
        }
        return {"containers": [container], "volumes": [{"hostPath": {"path": p}} for p in paths]}

    assert adapted(adapt_to_kubelet_folder, spec("/var/lib/kubelet")) == spec("/k")


@pytest.mark.parametrize("has_images", [True, False])
def test_only_with_a_bundle_of_images_the_cache_deployer_downloads_nothing(tmp_path, has_images):
    if has_images:
        (tmp_path / "images").mkdir()
    container = {"name": "main"}
    deployer = object_stub("apps/v1", "Deployment", "cache-deployer-deployment", "kubeflow")
    deployer["spec"] = {"template": {"spec": {"containers": [container]}}}

    adapt_to_cluster(Site(load_settings({"mirror": tmp_path})), [deployer])

    proxy = [{"name": "ALL_PROXY", "value": "http://127.0.0.1:9"}]
    assert container.get("env") == (proxy if has_images else None)
