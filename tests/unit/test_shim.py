"""pyinfra gives the same answers with mlrack's shortcuts as without."""

import sys

import pytest
from pyinfra.api import Config, Inventory, State, arguments

from mlrack.shim import tune_pyinfra


@pytest.mark.parametrize("caller", ["deploy", "operation"])
def test_an_operation_gets_the_arguments_of_its_call_host_groups_and_config(caller):
    own = {"_sudo": True, "_env": {"A": "host"}, "room": "a"}
    group = {"_sudo": False, "_sudo_user": "group", "_timeout": 5, "_chdir": "/group"}
    inventory = Inventory(([("one", own)], {"_retries": 2}), workers=(["one"], group))
    state = State(inventory, Config(IGNORE_ERRORS=True, ENV={"B": "config"}))
    host = inventory.get_host("one")
    host.current_deploy_kwargs = {"_chdir": "/deploy"}
    tune_pyinfra()
    shortcut = sys.modules[f"pyinfra.api.{caller}"].pop_global_arguments

    found, given = shortcut(state, host, {"_timeout": 9, "path": "/tmp"})

    assert shortcut is not arguments.pop_global_arguments
    assert (found, given) == arguments.pop_global_arguments(state, host, {"_timeout": 9})
    names = ("_sudo", "_sudo_user", "_timeout", "_chdir", "_retries", "_ignore_errors")
    assert [found[name] for name in names] == [True, "group", 9, "/deploy", 2, True]
