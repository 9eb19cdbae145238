"""The facts that a change foresees, which spare a run a survey, are those that a survey finds."""

from functools import partial

import pytest

from mlrack.facts import read_facts
from mlrack.operations.inotify import plan_minimum_limits
from mlrack.operations.nouveau import plan_blacklist
from mlrack.operations.storage import plan_volume_folder
from tests.support.host_runs import connect, enforce_selinux

FOLDER = "/srv/volumes"
PLANS = (
    partial(plan_minimum_limits, instances=1280, watches=655360),
    partial(plan_volume_folder, path=FOLDER),
    plan_blacklist,
)
STATES = {
    "fresh": {},
    "with files of others": {
        "/etc/sysctl.d/10-high.conf": "fs.inotify.max_user_instances = 8192\n",
        "/etc/sysctl.d/zzz-low.conf": "fs.inotify.max_user_watches = 10\n",
        "/proc/sys/fs/inotify/max_user_instances": "4096\n",
    },
    "with older work of mlrack's": {
        "/etc/sysctl.d/99-mlrack-inotify.conf": "fs.inotify.max_user_watches = 100\n",
        "/etc/sysctl.d/99-z.conf": "fs.inotify.max_user_watches = 10\n",
        "/etc/modprobe.d/mlrack-nouveau.conf": "# Damaged.\n",
        "/var/lib/mlrack/v1/initramfs": "",
    },
}


@pytest.mark.parametrize("family", ["debian", "rhel"])
@pytest.mark.parametrize("state", STATES)
def test_each_change_foresees_what_a_survey_finds(new_host, state, family):
    tree = new_host(family=family)
    if family == "rhel":
        enforce_selinux(tree)
    for path, text in STATES[state].items():
        tree.write(path, text)
    (host,) = connect(tree).inventory
    facts = read_facts(host, [FOLDER])
    for plan in PLANS:
        change = plan(facts)
        assert change
        change.apply(host)
        facts = read_facts(host, [FOLDER])
        assert change.facts_after == facts
        assert list(change.facts_after.inotify_files) == list(facts.inotify_files)
        assert not plan(change.facts_after)
