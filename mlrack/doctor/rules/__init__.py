"""The rules. Findings are shown in the order of these modules, and of the rules in each."""

from importlib import import_module

from mlrack.doctor.finding import Rule


def _rules_in(*names: str) -> list[Rule]:
    modules = (import_module(f"{__name__}.{name}") for name in names)
    return [item for module in modules for item in vars(module).values() if isinstance(item, Rule)]


RULES = [
    *_rules_in("hosts", "nodes", "gpu_hosts", "admission", "components", "gpu_nodes", "storage"),
    *_rules_in("pipelines", "teams", "queues", "gpu_pods", "pods", "queueing", "training"),
]
FILE_RULES = _rules_in("files")
