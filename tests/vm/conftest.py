import pytest

from tests.support.vm import Vm
from tests.support.vm_image import require_vm, vm_image


@pytest.fixture(scope="module")
def vm(new_module_sandbox, tmp_path_factory):
    """A freshly joined node with nouveau loaded. The sandbox's other nodes are simulated."""
    require_vm()
    with Vm(vm_image(), new_module_sandbox(gpu_nodes=1), tmp_path_factory.mktemp("vm")) as vm:
        yield vm
