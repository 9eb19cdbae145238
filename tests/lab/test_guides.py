"""The guides that start from bare machines, followed as written on two real hosts."""

import pytest

from tests.support.clusters import MIRROR
from tests.support.guides import Reader
from tests.support.lab_checks import ready_nodes
from tests.support.lab_images import BUSYBOX, NEWER
from tests.support.lab_site import SERVER
from tests.support.verifying import COMPONENTS

pytestmark = pytest.mark.slow

BOTH_READY = {"h1": NEWER, "h2": NEWER}


class LabReader(Reader):
    """A reader whose new site lists the lab's hosts, with the settings that those need."""

    def __init__(self, site, home):
        super().__init__(home, site.environment(), site.lab.on_bridge("bash"))
        self.site = site

    def enter_new_site(self):
        self.site.folder = self.folder
        self.site.write()


@pytest.fixture(scope="module")
def reader(new_lab_site, tmp_path_factory):
    switched_off = {f"{name}_enabled": False for name in COMPONENTS}
    site = new_lab_site(2, control_plane=["h1"], workers=["h2"], **switched_off)
    return LabReader(site, tmp_path_factory.mktemp("reader"))


def cluster_id(site):
    return site.get("namespace", "kube-system")["metadata"]["uid"]


def test_making_a_cluster_and_starting_again(reader):
    reader.follow("cluster#Make a cluster")
    first = cluster_id(reader.site)
    assert ready_nodes(reader.site) == BOTH_READY

    reader.follow("cluster#Starting again")

    assert cluster_id(reader.site) != first
    assert ready_nodes(reader.site) == BOTH_READY


def test_installing_without_internet(reader):
    site = reader.site
    site.mlrack("cluster", "reset", "-y")
    site.write(registry_mirror=None, allow_missing_images=None, excluded_images=["nvcr.io/*"])
    reader.own_names = {
        "cp-1.example.com": "h1",
        "python:3.12": BUSYBOX,
        "bundle --images": f"bundle --images --from={SERVER} --data=mirror={MIRROR}",
    }
    site.share_the_tests_programs("crane")
    reader.follow("offline#1. Write the bundle")
    site.close()

    reader.follow("offline#3. Install")
    reader.follow("offline#Add to the bundle later")

    assert ready_nodes(site) == BOTH_READY
    assert site.run_pod("from-the-bundle", "h2", "sleep 1d")
