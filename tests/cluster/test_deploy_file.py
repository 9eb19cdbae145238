"""A site that edits its deploy.py: its own operations and tasks, dropped lines, other orders."""

import json
import re
import shutil
import subprocess

import pytest

from mlrack.kube.objects import Ref, dig
from mlrack.kube.record import read_record, write_record
from mlrack.sandbox.hosts import host_file_system
from mlrack.sandbox.userland import copy_programs
from tests.support.clusters import CHECKOUT, eventually, mlrack_requests, mlrack_writes
from tests.support.deploying import BIN, DEPLOY, STANDINS, finish, kubectl, start

HEAD = """
from pyinfra import host
from pyinfra.operations import files, python, server

from mlrack.deploy import prune, together
from mlrack.tasks import gpu_operator, hosts, kueue, local_path, volcano
"""
WIKI = """
from mlrack.deploy import component
from mlrack.operations import kubernetes
from mlrack.operations.kubernetes import READY


def named(api, kind, name, **body):
    metadata = {"name": name, "namespace": "default"}
    return {"apiVersion": api, "kind": kind, "metadata": metadata, **body}


@component("wiki", "Wiki", requires=["local_path"])
def install(site):
    own = {"app": "wiki"}
    pod = {"containers": [{"name": "main", "image": "example.com/wiki:1"}]}
    template = {"metadata": {"labels": own}, "spec": pod}
    spec = {"selector": {"matchLabels": own}, "template": template}
    kubernetes.apply("server", [named("apps/v1", "Deployment", "wiki", spec=spec)])
    kubernetes.wait("it serves", READY)
    kubernetes.apply("pages", [named("v1", "ConfigMap", "pages")])
"""
FAIL_IN_TURN = """
import gevent
from mlrack.errors import MlrackError
from mlrack.kube.changes import Change
from mlrack.operations import host_change

def fail(host):
    with gevent.Timeout(20, MlrackError("The first host did not fail.")):
        while host.name != FIRST and not failed:
            gevent.sleep(0.01)
    failed.append(host.name)
    raise MlrackError(f"Failure {len(failed)}.")

failed = vars(host.state).setdefault("failed_in_test", [])
hosts.inotify()
host_change.apply_host_plan(lambda _: host_change.HostChange([Change("change", "all")], fail))
"""
KUEUE = ("kueue-system", "kueue-controller-manager")
VOLCANO = ("volcano-system", "volcano-scheduler")


class Site:
    def __init__(self, sandbox, folder):
        self.sandbox, self.folder, self.client = sandbox, folder, sandbox.client()
        subprocess.run([BIN / "mlrack", "init", folder], check=True, capture_output=True)
        self.shipped = (folder / "deploy.py").read_text()

    def write(self, text, name="deploy.py"):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def run(self, *command, **data):
        return finish(start(self.sandbox, *command, cwd=self.folder, **data))

    def deploy(self, *more, status=0, **data):
        done = self.run(*DEPLOY, *more, **data)
        assert done.returncode == status, done.output
        return done.output

    def mlrack(self, command, *more, **data):
        return self.run(BIN / "mlrack", command, "inventory", *more, **data)

    def scale(self, namespace, name):
        kubectl(self.sandbox, "-n", namespace, "scale", "deploy", name, "--replicas=0")

    def replicas(self, namespace, name):
        return dig(self.client.get("apps/v1", "Deployment", name, namespace), "spec", "replicas")


@pytest.fixture
def site(module_deployed, tmp_path):
    return Site(module_deployed, tmp_path / "site")


def started(output):
    return re.findall(r"Starting (?:serial )?operation: (.*?) *$", output, re.M)


def verdict(output):
    return output.rpartition("Disconnecting from hosts...")[2].strip()


def test_a_converged_run_is_short_and_says_so(site):
    site.deploy()  # Fills this machine's cache.
    before = len(mlrack_requests(site.sandbox))

    output = site.deploy()

    assert len(output.splitlines()) <= 150 and output.endswith("Converged: nothing was changed.\n")
    assert "@sandbox/" not in output
    assert len(mlrack_requests(site.sandbox)) - before <= 87


def test_a_converged_run_imports_nothing_that_it_does_not_use(site):
    site.deploy()

    output = site.run("env", "PYTHONPROFILEIMPORTTIME=1", *DEPLOY).stderr

    imported = set(re.findall(r"^import time:.*\| +(\S+)$", output, re.M))
    lazy = {
        "jsonpatch",
        "minio",
        "mlrack.doctor",
        "rattler",
        "ruamel.yaml",
        "trustme",
        "apprise",
    }
    assert "mlrack.deploy" in imported and lazy & imported == set()


@pytest.mark.slow
def test_the_example_task_installs_by_itself(site):
    shutil.copytree(CHECKOUT / "examples/tasks", site.folder / "tasks")
    site.write("from tasks import notebook\nnotebook.install()")

    assert "port-forward deploy/notebook" in site.deploy()
    assert site.replicas("notebook", "notebook") == 1
    assert site.mlrack("uninstall", "-y", only="notebook").returncode == 0
    assert site.client.get("v1", "Namespace", "notebook") is None


def test_one_task_converges_its_component_alone(site):
    site.scale(*KUEUE)
    site.scale(*VOLCANO)

    done = site.run(BIN / "pyinfra", "-y", "inventory", "mlrack.tasks.kueue.install")

    assert done.returncode == 0, done.output
    assert (site.replicas(*KUEUE), site.replicas(*VOLCANO)) == (1, 0)
    assert verdict(done.output) == f"Changed:\n  kueue: change Deployment/{'/'.join(KUEUE)}"
    assert re.search(r"^ +Kueue +1 +1 +- +- *$", done.output, re.M)  # It is not "No Change".
    site.deploy()


@pytest.mark.parametrize("name", ["kueue/main.py", "hosts/runtime.py"])
def test_a_tasks_file_says_how_to_run_it(site, name):
    done = site.run(BIN / "pyinfra", "-y", "inventory", CHECKOUT / "tasks" / name)

    assert done.returncode == 1
    assert f"pyinfra inventory mlrack.tasks.{name.partition('/')[0]}." in done.output


def test_a_sites_operations_run_where_they_stand_and_show_in_the_plan(site):
    site.write(
        f"""{HEAD}
with together():
    local_path.install()
    volcano.install()
if "gpu_nodes" in host.groups:
    files.file(name="Leave a mark", path="/tmp/mark")
kueue.install()
server.shell(name="Say hello", commands="true")
"""
    )
    for name in ("gpu-1", "gpu-2"):
        copy_programs(host_file_system(site.sandbox.folder, name).root, ["stat", "touch"])

    plan = site.mlrack("plan")
    assert plan.returncode == 2 and re.search(r"Leave a mark.*gpu-1", plan.stdout), plan.output
    order = started(site.deploy())
    plan = site.mlrack("plan", "--json")

    assert order.index("Volcano") < order.index("Leave a mark") < order.index("Kueue")
    assert (plan.returncode, json.loads(plan.stdout)["not_counted"]) == (0, ["Say hello"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("with together():\n kueue.install()\n server.shell(commands='true')", "components only"),
        ("if 'gpu_nodes' in host.groups:\n kueue.install()", "for some hosts"),
        (
            "hosts.inotify()\n1 / 0",
            "Failed: deploy.py, line 8: ZeroDivisionError: division by",
        ),
    ],
)
def test_a_wrong_deploy_file_fails_before_any_write(site, text, words):
    site.write(HEAD + text)
    before = mlrack_writes(site.sandbox)

    output = site.deploy(status=1)

    assert words in output and "Failed: " in output, output
    assert all("mlrack-history" in write for write in mlrack_writes(site.sandbox)[len(before) :])


@pytest.mark.parametrize("answer", ['"$@" -y', 'echo | "$@"'])
def test_a_failure_ends_every_host_and_the_verdict_names_its_cause(site, answer):
    site.write(f"{HEAD}\nkueue.install()\nserver.shell(name='Later', commands='true')")
    site.sandbox.set_faults(pods={"kueue": "ImagePullBackOff"})
    eventually(lambda: "ImagePullBackOff" in str(site.client.list("v1", "Pod", "kueue-system")))
    site.scale(*KUEUE)

    done = site.run("sh", "-c", answer, "sh", BIN / "mlrack", "deploy", wait_timeout=2)
    output = done.output
    site.sandbox.set_faults()
    site.write(site.shipped)
    site.deploy()

    assert done.returncode == 1 and "continue?" not in output
    assert "Later" not in started(output)
    assert f"Changed:\n  kueue: change Deployment/{'/'.join(KUEUE)}\n" in output
    assert re.search(r"\nFailed: Kueue\. Timed out .*\n.*mlrack doctor.*\n$", output), output


@pytest.mark.parametrize("first", ["@sandbox/gpu-1", "@sandbox/gpu-2"])
def test_of_several_hosts_the_verdict_names_the_one_that_failed_first(site, first):
    site.write(HEAD + FAIL_IN_TURN.replace("FIRST", repr(first)))

    output = site.deploy(status=1)

    assert output.endswith(f", on {first}. Failure 1.\n")
    assert "Begun, and not finished:\n  hosts: change @" in output and "Changed:" not in output


def test_a_task_of_the_sites_own_is_known_to_every_command(site):
    def exists(kind, name):
        return bool(
            site.client.get("apps/v1" if kind == "Deployment" else "v1", kind, name, "default")
        )

    line = "    pipelines.install()\n"
    listed = "from tasks import wiki\n" + site.shipped.replace(line, f"{line}    wiki.install()\n")
    site.write(WIKI, "tasks/wiki/main.py")
    site.write("from tasks.wiki.main import install", "tasks/wiki/__init__.py")
    site.write(listed)

    assert "Deployment/default/wiki" in site.mlrack("plan").stdout
    site.deploy()
    site.scale("default", "wiki")
    assert "Deployment/default/wiki [controller-down]" in site.mlrack("doctor").stdout

    site.write(WIKI.replace('"pages")', '"other")'), "tasks/wiki/main.py")
    assert verdict(site.deploy()).splitlines()[-3:] == [  # It has no line for mlrack's record.
        "Changed:",
        "  wiki: change Deployment/default/wiki, create ConfigMap/default/other",
        "  prune: delete ConfigMap/default/pages",
    ]
    assert (exists("ConfigMap", "pages"), exists("ConfigMap", "other")) == (False, True)

    site.write(site.shipped)
    assert site.deploy().endswith("Converged: nothing was changed.\n")
    assert "does not list wiki" in site.mlrack("uninstall").stdout

    site.write(listed)
    site.deploy(wiki_enabled=False)
    assert not exists("Deployment", "wiki")
    site.deploy()
    assert site.mlrack("uninstall", "-y", only="wiki").returncode == 0
    assert not exists("Deployment", "wiki") and site.replicas(*KUEUE) == 1


def test_the_summary_names_the_record_if_nothing_else_has_changed(site):
    record, gone = read_record(site.client), Ref("", "ConfigMap", "default", "gone")
    write_record(site.client, record.with_objects("kueue", record.of("kueue").version, [gone]))

    assert site.deploy().endswith("Changed:\n  only mlrack's own record of what it has installed\n")


def test_a_dropped_line_leaves_its_component_alone(site):
    site.write(site.shipped.replace("    volcano.install()\n", ""))
    site.scale(*VOLCANO)

    assert site.deploy().endswith("Converged: nothing was changed.\n")
    assert site.mlrack("doctor").returncode == 0 and site.replicas(*VOLCANO) == 0

    site.write(site.shipped)
    site.deploy()


@pytest.mark.slow
def test_controllers_overlap_and_kueue_listed_first_still_counts_the_gpus(sandbox, tmp_path):
    sandbox.data = STANDINS
    site = Site(sandbox, tmp_path / "site")
    site.write(WIKI, "wiki.py")
    site.write("import wiki\nwiki.install()")
    assert "It requires local_path" in site.deploy(status=1)

    site.write(
        f"{HEAD}\nwith together():\n kueue.install()\n volcano.install()\n gpu_operator.install()"
    )
    site.deploy()

    writes = mlrack_writes(sandbox)
    controllers = [index for index, write in enumerate(writes) if "/deployments/" in write]
    queues = [index for index, write in enumerate(writes) if re.search("queues/|flavors/", write)]
    assert max(controllers) < min(queues)
    queue = site.client.get("kueue.x-k8s.io/", "ClusterQueue", "gpu-clusterqueue")
    resources = queue["spec"]["resourceGroups"][0]["flavors"][0]["resources"]
    assert {"name": "nvidia.com/gpu", "nominalQuota": "8"} in resources


def test_an_operation_that_refuses_its_input_shows_no_traceback(site):
    site.write(f"{HEAD}\nhosts.inotify()\nfiles.file(path='/etc')")
    for name in site.sandbox.nodes:
        copy_programs(host_file_system(site.sandbox.folder, name).root, ["stat"])

    assert "\nFailed: /etc exists and is not a file\n" in site.deploy(status=1)


def test_a_limit_leaves_what_was_decided_for_the_other_hosts(site):
    labelled = "node_labels = {'room': 'a'}"
    site.write(labelled, "group_data/gpu_nodes.py")
    site.deploy()

    limited = site.run(BIN / "mlrack", "plan", "--limit", "control_plane")
    (site.folder / "group_data/gpu_nodes.py").unlink()
    site.deploy()

    assert limited.stdout == "Converged: a deploy with this --limit would change nothing.\n"


def test_with_a_host_off_a_deploy_says_what_it_changed_and_how_to_drain_it(site):
    site.scale(*KUEUE)
    host_file_system(site.sandbox.folder, "gpu-2").write("/run/off", "")

    done = site.run(BIN / "mlrack", "deploy", "-y")
    host_file_system(site.sandbox.folder, "gpu-2").path("/run/off").unlink()

    changed, failed = verdict(done.output).split("\nFailed: ")
    assert done.returncode == 1 and "[@sandbox/gpu-1]" not in done.output
    assert changed == f"Changed:\n  kueue: change Deployment/{'/'.join(KUEUE)}"
    assert "gpu-2 cannot be reached" in failed and "`mlrack node drain gpu-2`" in failed


def test_a_backup_says_that_the_sandbox_cannot_make_one(site):
    done = site.run(BIN / "mlrack", "backup", "backups")

    assert done.returncode == 1 and "That needs a real cluster." in done.stderr, done.output
    assert list((site.folder / "backups").glob("mlrack-*")) == []
