"""A first deploy while nouveau holds every GPU, and mlrack may reboot nothing."""

import pytest

from mlrack.kube.objects import name_of
from mlrack.sandbox.hosts import host_file_system
from tests.support.deploying import STANDINS, converge, mlrack, plan
from tests.support.host_runs import load_nouveau
from tests.support.users import team


@pytest.mark.slow
@pytest.mark.parametrize("by_model", [False, True])
def test_all_else_is_installed_and_a_deploy_after_the_reboots_finishes_it(sandbox, by_model):
    gpus = {"h100": 4} if by_model else 4
    sandbox.data = {**STANDINS, "teams": [team("vision", gpus)], "flavors_by_model": by_model}
    mlrack(sandbox, "team", "list")  # The first load of the inventory makes the hosts.
    hosts = [host_file_system(sandbox.folder, name) for name in ("gpu-1", "gpu-2")]
    for host in hosts:
        load_nouveau(host)
    sandbox.set_faults(pods={"nvidia-driver-daemonset": "Init:Error"})

    first = converge(sandbox)

    held = first.output.partition("Held back:")[2]
    assert held.count("they wait for a reboot") == held.count("`mlrack node reboot NODE...`") == 2
    queues = sandbox.client().list("kueue.x-k8s.io/", "ClusterQueue")
    assert "team-vision" in map(name_of, queues)
    assert [change["action"] for change in plan(sandbox)] == ["held", "held"]

    for host in hosts:
        host.write("/proc/modules", "")
    sandbox.set_faults()
    assert "GPU check on gpu-2" in converge(sandbox).output
    assert plan(sandbox) == []
