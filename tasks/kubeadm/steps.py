"""Define the steps that cluster.py calls. Each reads the hosts, and does only what is missing."""

import re
import sys
from pathlib import Path

from pyinfra.api.exceptions import PyinfraError
from pyinfra.api.state import State

from mlrack.component import Component
from mlrack.deploy import catalog
from mlrack.deploy.loading import current_load_state, enforce_preflight, shared_run_under_mutex
from mlrack.errors import MlrackError, ProblemsError
from mlrack.preflight.cluster import format_problem_table
from mlrack.reporting.logbook import RunHistoryWriter
from mlrack.settings import Settings
from mlrack.settings.kubeflow import PARTS
from mlrack.settings.model import settings_model_with_components
from mlrack.site import Site

from . import checks, control_plane, joining, network, programs, registry, services, system, upgrade
from .cluster_run import ClusterRun
from .phases import current_run, register_cluster_phase, register_host_phase
from .restoring import recovering_host


def preflight() -> None:
    """Read every host, and stop with a table of all problems before anything is changed."""
    if unfit := {"deploy.py", "--serial", "--no-wait"}.intersection(sys.argv):
        raise PyinfraError(f"Run cluster.py without {min(unfit)}. Nothing was changed.")
    current_load_state().commands, current_load_state().open_run = (
        ("cluster", "cluster_plan"),
        _open_cluster_run,
    )
    with shared_run_under_mutex():
        run = current_run()
        if not run.notes:
            is_recovery = recovering_host(run) is not None
            run.notes.append(lambda: _run_summary_lines(run, is_recovery))
            run.check_again = lambda: _repeat_preflight(run)
            enforce_preflight(run, [*checks.preflight_problems(run), *registry.host_problems(run)])


def prepare_system() -> None:
    register_host_phase("Packages, kernel settings and swap", system.plan_system)


def image_registry() -> None:
    """Run a registry on `registry_host`, if that is set, and fill it from the bundle."""
    register_host_phase("Image registry", registry.plan_services)
    if current_run().settings.registry_host:
        register_cluster_phase("Push the bundle's images", registry.plan_push)


def install_programs() -> None:
    register_host_phase("Download the programs", programs.plan_programs)


def container_runtime() -> None:
    register_host_phase("Container runtime", services.plan_runtime)


def kubelet() -> None:
    register_host_phase("Kubelet", services.plan_kubelet)


def keepalived() -> None:
    register_host_phase("Share the API's address", services.plan_keepalived)


def init() -> None:
    register_cluster_phase("Make the cluster", joining.plan_init)


def maintain_control_planes() -> None:
    register_cluster_phase(
        "Control planes' files and certificates", control_plane.plan_control_plane_repairs
    )


def pod_network(component: Component) -> None:
    """Apply the pod network before the other hosts join. `wait_until_ready` waits for it."""
    with shared_run_under_mutex():
        run = current_run()
        if component.name not in run.listed:
            run.listed.append(component.name)
            # Only now are all the images known that the run needs.
            problems = [*network.other_network_problems(run), *registry.image_problems(run)]
            enforce_preflight(run, problems)
    register_cluster_phase(component.title, network.plan_network)


def upgrade_control_planes() -> None:
    register_cluster_phase("Upgrade the control planes", upgrade.plan_control_plane_upgrades)


def join_control_planes() -> None:
    register_cluster_phase("Join the control planes", joining.plan_control_plane_joins)


def join_workers() -> None:
    register_host_phase("Join the workers", joining.plan_worker_join)


def upgrade_nodes() -> None:
    register_cluster_phase("Upgrade the nodes", upgrade.plan_node_upgrades)


def wait_until_ready() -> None:
    register_cluster_phase("Wait for the nodes, the network and DNS", network.plan_readiness)


def _open_cluster_run(state: State) -> ClusterRun:
    def components(site: Site) -> list[Component]:
        run = ClusterRun.of_pyinfra_state(state)
        return [catalog.declared[name] for name in (run.listed if run else ())]

    return ClusterRun(state, _settings_model(), components, RunHistoryWriter("cluster"))


def _settings_model() -> type[Settings]:
    """Return a settings model that also covers the components that only deploy.py declares.

    Their names are read from the files, since running deploy.py would start a deploy.
    """
    files = [Path("deploy.py"), *Path("tasks").glob("**/*.py")]
    texts = (file.read_text(errors="replace") for file in files if file.is_file())
    own = (re.findall(r"""@component\(\s*(?:name=)?["'](\w+)""", text) for text in texts)
    return settings_model_with_components(
        [*catalog.built_in_task_names(), *PARTS, *(name for names in own for name in names)]
    )


def _repeat_preflight(run: ClusterRun) -> None:
    found = [*run.survey.problems, *checks.preflight_problems(run)]
    if errors := [problem for problem in found if not problem.warning]:
        rows = format_problem_table(ProblemsError(errors).problems)
        raise MlrackError(f"The hosts have changed since preflight.\n\n{rows}", "Run again.")


def _run_summary_lines(run: ClusterRun, is_recovery: bool) -> list[str]:
    if not run.site.has_cluster:
        return []
    count = len(run.site.nodes)
    nodes = "one node" if count == 1 else f"{count} nodes"
    lines = [f"Kubernetes {run.version} is at https://{run.endpoint}, with {nodes}."]
    if not run.stack.selected_components:
        lines.append("mlrack has installed no pod network. The nodes are Ready once they have one.")
    if is_recovery:
        lines.append("The cluster is back as the backup had it. Now run `mlrack deploy`.")
    elif set(run.site.record.components) <= set(run.listed):
        lines.append("To install the platform on it, run `mlrack deploy`.")
    return lines
