"""The choices of cluster.py that need no host: versions, downloads, settings and renewals."""

import base64
import os
import re
import shutil
import subprocess
import time
from datetime import UTC, datetime, timedelta

import pytest
import trustme

from mlrack.errors import MlrackError, ProblemsError
from mlrack.facts.survey import SurveyScriptOutput
from mlrack.settings import load_settings
from mlrack.tasks.kubeadm.downloads import ARCHITECTURES, download_of, known_versions, program_names
from mlrack.tasks.kubeadm.facts import NodeFacts
from mlrack.tasks.kubeadm.system import APT_UPDATE
from mlrack.tasks.kubeadm.versions import version_problems, wanted_version
from tests.support.needs import require

OLDER = {"stack_release": "2026.03"}
OWN = {"name": "cri-o", "kubernetes_version": "1.35", "url": "~/crio.tgz", "sha256": "0" * 64}


@pytest.mark.parametrize(
    ("data", "running", "wanted"),
    [
        ({}, [], "1.35.8"),
        (OLDER, [], "1.34.11"),
        ({}, ["1.34.3"], "1.34.3"),
        ({}, ["1.34.11", "1.35.8", "1.34.11"], "1.35.8"),
        ({"kubernetes_version": 1.34}, ["1.34.3"], "1.34.11"),
        ({"kubernetes_version": "v1.34"}, ["1.34.12"], "1.34.12"),
        ({"kubernetes_version": " 1.35.8"}, ["1.34.11"], "1.35.8"),
    ],
)
def test_a_cluster_keeps_its_version_unless_a_newer_one_is_named(data, running, wanted):
    settings = load_settings(data)

    assert wanted_version(settings, running) == wanted
    assert list(version_problems(settings, wanted, running, {})) == []


@pytest.mark.parametrize(
    ("data", "running", "kubelet", "cause"),
    [
        ({"kubernetes_version": "1.34"}, ["1.35.8"], "v1.35.8", "cannot be downgraded"),
        ({"kubernetes_version": "1.34"}, ["1.34.11", "1.35.8"], "v1.34.11", "downgraded"),
        ({"kubernetes_version": "1.35.7"}, ["1.35.8"], "v1.35.8", "cannot be downgraded"),
        ({"kubernetes_version": "1.35"}, ["1.33.4"], "v1.33.4", "one minor version at a time"),
        ({"kubernetes_version": "1.35"}, ["1.34.11"], "v1.33.4", "gpu-1 still runs v1.33.4"),
        ({"kubernetes_version": "1.36"}, ["1.35.8"], "v1.35.8", "does not support Kubernetes 1.36"),
        ({"kubernetes_version": "1.35", **OLDER}, [], "v1.35.8", "2026.03 does not support"),
    ],
)
def test_an_unsafe_move_is_refused(data, running, kubelet, cause):
    settings = load_settings(data)
    wanted = wanted_version(settings, running)

    [problem] = version_problems(settings, wanted, running, {"gpu-1": kubelet})

    assert cause in problem.cause


@pytest.mark.parametrize("runtime", ["cri-o", "containerd"])
def test_every_program_is_pinned_for_both_architectures(runtime):
    settings = load_settings({"container_runtime": runtime})
    for version in known_versions(settings):
        for name in program_names(settings):
            amd64, arm64 = (download_of(settings, name, version, arch) for arch in ARCHITECTURES)

            assert re.fullmatch("[0-9a-f]{128}", amd64.sha256 + arm64.sha256)
            assert amd64.sha256 != arm64.sha256
            assert amd64.url.replace("amd64", "arm64") == arm64.url != amd64.url
            assert name in ("containerd", "runc") or f"v{version[:5]}" in amd64.url


def test_a_sites_own_program_replaces_only_that_pin():
    settings = load_settings({"host_programs": [OWN]})

    assert download_of(settings, "cri-o", "1.35.8", "amd64").url == "~/crio.tgz"
    assert download_of(settings, "cri-o", "1.35.8", "arm64").is_remote
    assert download_of(settings, "cri-o", "1.34.11", "amd64").is_remote
    assert "v1.35.0" in download_of(settings, "crictl", "1.35.2", "amd64").url
    with pytest.raises(MlrackError, match=r"no checksum of kubelet for Kubernetes 1\.35\.2"):
        download_of(settings, "kubelet", "1.35.2", "amd64")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"pod_cidr": "10.100.0.0/16"}, "10.100.0.0/16 and 10.96.0.0/12 overlap"),
        ({"pod_cidr": "10.244.0.1/16"}, "has host bits set"),
        ({"pod_cidr": "10.244.0.0"}, "cannot use a range of /32"),
        ({"service_cidr": "fd00::/108"}, "not an IPv4 range"),
        ({"api_address": "10.0.0.300"}, "not an IPv4 address"),
        ({"api_address": "10.0.0.5:6443"}, "api_address"),
        ({"node_ip": "eth0"}, "not an IPv4 range"),
        ({"kubernetes_version": "latest"}, "a version such as"),
        ({"host_programs": [OWN | {"sha256": None}]}, "no checksum"),
        ({"kubeadm_config": {"InitConfiguration": {}}}, "ClusterConfiguration"),
        ({"kubeadm_config": {"ClusterConfiguration": {"etcd": {"external": {}}}}}, "etcd.external"),
    ],
)
def test_settings_that_cannot_make_a_cluster_are_refused(data, cause):
    with pytest.raises(ProblemsError, match=re.escape(cause)):
        load_settings(data)


@pytest.mark.parametrize(
    ("days_left", "is_due"), [(364, False), (125, False), (120, True), (-1, True)]
)
def test_a_certificate_is_due_in_the_last_third_of_its_life(days_left, is_due):
    end = datetime.now(UTC) + timedelta(days=days_left)
    issued = trustme.CA().issue_cert(
        "api.test", not_before=end - timedelta(days=365), not_after=end
    )
    pem, now = issued.cert_chain_pems[0].bytes(), time.time()
    records = [
        b"output\0clock\0%f" % now,
        b"certificate\0apiserver.crt\0" + pem,
        b"certificate\0damaged.crt\0text",
        b"kubeconfig\0admin.conf\0    client-certificate-data: %s\n" % base64.b64encode(pem),
        b"end\0survey\0",
    ]
    facts = NodeFacts(
        SurveyScriptOutput([b"".join(b"<>" + each for each in records).hex()], "<>"), now, now
    )

    assert list(facts.certificates_to_renew) == (["apiserver.crt", "admin.conf"] if is_due else [])


def test_one_broken_source_of_packages_does_not_stop_the_install(tmp_path):
    require(shutil.which("apt-get"), "it needs apt")
    for folder in ("good", "lists", "etc"):
        (tmp_path / folder).mkdir()
    (tmp_path / "good/Packages").write_text("Package: keepalived\nVersion: 1\n")
    sources = (f"deb [trusted=yes] copy:{tmp_path / name} ./\n" for name in ("gone", "good"))
    (tmp_path / "etc/sources.list").write_text("".join(sources))
    folders = {"Etc": "etc", "State::lists": "lists", "Cache": "."}
    options = [f'Dir::{key} "{tmp_path / name}";' for key, name in folders.items()]
    (tmp_path / "apt.conf").write_text("\n".join([*options, 'APT::Sandbox::User "root";']))
    variables = {"PATH": os.environ["PATH"], "APT_CONFIG": str(tmp_path / "apt.conf")}

    assert subprocess.run(["sh", "-c", APT_UPDATE], env=variables).returncode == 0

    assert list((tmp_path / "lists").glob("*good*Packages"))
    assert subprocess.run(["apt-get", "update"], env=variables).returncode != 0
