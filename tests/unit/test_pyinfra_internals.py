"""The installed pyinfra still behaves as each function of mlrack.pyinfra_internals assumes."""

import inspect
import json
import re
import socket
import subprocess
import sys
import threading
from pathlib import Path

import paramiko
import pytest
from pyinfra.api import Config, FunctionCommand, Inventory, State, operation
from pyinfra.api.connect import connect_all
from pyinfra.api.exceptions import PyinfraError
from pyinfra.api.operation import add_op
from pyinfra.api.operations import run_ops
from pyinfra.api.state import BaseStateCallback
from pyinfra.connectors.util import make_unix_command_for_host

from mlrack import pyinfra_internals as internals

ROOT = Path(__file__).parents[2]
PRIVATE = re.compile(
    r"pyinfra_cli|\bis_cli\b|\bop_meta\b|\.operation_meta\b(?!\()|op_hash_order|state\.ops\b"
    r"|(current|executing)_op_hash|callback_handlers|_maybe_is_change|argument_meta|askpass_cache"
    r"|connector\.client|failed_hosts(\.(add|clear|discard|remove|update)| [-|&]?= )"
    r"|state\.is_executing = |from pyinfra[\w.]* import .*\b_[a-z]"
)


def test_no_other_module_uses_pyinfras_internals():
    found = [
        f"{path.relative_to(ROOT)}: {match[0]}"
        for folder in ("mlrack", "tasks")
        for path in (ROOT / folder).rglob("*.py")
        if path != ROOT / "mlrack/pyinfra_internals.py"
        for match in PRIVATE.finditer(path.read_text())
    ]
    assert not found, "Add a function to mlrack/pyinfra_internals.py, and a test of it here."


def test_every_function_is_tested_here():
    own = inspect.getmembers(internals, lambda v: inspect.getmodule(v) is internals)
    names = [name for name, value in own if name[0].islower() and callable(value)]
    text = Path(__file__).read_text()
    assert len(names) > 20
    assert [name for name in names if f"internals.{name}(" not in text] == []


# These tests use pyinfra's API, in this process.


@operation()
def call(*functions):
    for function in functions:
        yield FunctionCommand(function, (), {})


@operation(is_idempotent=False)
def always():
    yield FunctionCommand(lambda: None, (), {})


def local_state(data=None, **config):
    state = State(Inventory(([("@local", data or {})], {})), Config(**config))
    connect_all(state)
    return state, state.inventory.get_host("@local")


def test_operations_have_an_order_names_and_results():
    state, host = local_state()
    (first,) = add_op(state, call, name="One").values()
    (second,) = add_op(state, call, lambda: None, name="Two").values()

    hashes = internals.host_operation_hashes(host)

    assert hashes == state.get_op_order()
    assert [internals.operation_name(state, key) for key in hashes] == ["One", "Two"]
    assert [internals.operation_meta(host, key) for key in hashes] == [first, second]
    assert internals.operation_meta(host, "another") is None
    assert [internals.has_detected_changes(meta) for meta in (first, second)] == [False, True]


def test_without_its_question_pyinfra_stops_at_a_failed_host():
    state = State(Inventory((["a", "b", "c"], {})), Config(FAIL_PERCENT=0))
    first, second, _ = hosts = list(state.inventory)
    for host in hosts:
        state.activate_host(host)
    state.should_raise_failed_hosts = lambda _: False  # This is the answer "go on".
    state.fail_hosts({first})

    internals.never_ask_to_go_on(state)

    with pytest.raises(PyinfraError, match="of hosts failed"):
        state.fail_hosts({second})


def test_an_operation_tells_what_it_has_run():
    state, host = local_state()
    add_op(state, call)
    add_op(state, call, lambda: None, lambda: None)
    hashes = state.get_op_order()
    assert internals.commands_run(host, hashes[1]) == []
    run_ops(state)
    assert [len(internals.commands_run(host, key)) for key in [*hashes, "another"]] == [0, 2, 0]


def test_nothing_is_found_due_without_change_detection():
    state, _ = local_state()
    state.check_for_changes = False
    (meta,) = add_op(state, always).values()
    assert not internals.has_detected_changes(meta)


def test_an_operation_that_always_runs_or_has_a_condition_is_not_idempotent():
    state, host = local_state()
    add_op(state, call)
    add_op(state, always)
    add_op(state, call, _if=lambda: True)
    found = [internals.is_idempotent(host, key) for key in state.get_op_order()]
    assert found == [True, False, False]


def test_the_current_operation_is_known_in_its_body_and_in_its_commands():
    state, host = local_state()
    seen = []

    def note():
        seen.append(internals.current_operation_hash(host))

    @operation()
    def noting():
        note()
        yield FunctionCommand(note, (), {})

    add_op(state, noting)
    run_ops(state)

    assert seen == state.get_op_order() * 3  # The body runs to detect changes, and to execute.
    assert internals.current_operation_hash(host) is None


def test_an_operation_runs_at_once_in_a_state_that_is_set_to_executing():
    state, _ = local_state()
    internals.set_executing(state)
    (meta,) = add_op(state, always).values()
    assert meta.executed


def test_a_callback_handler_is_found_by_its_class():
    class Handler(BaseStateCallback):
        pass

    state, _ = local_state()
    state.add_callback_handler(BaseStateCallback())
    assert internals.find_callback_handler(State(), Handler) is None
    assert internals.find_callback_handler(state, Handler) is None
    state.add_callback_handler(handler := Handler())
    assert internals.find_callback_handler(state, Handler) is handler


def test_privilege_arguments_come_from_the_hosts_data_and_then_the_config():
    _, host = local_state({"_sudo_user": "host", "_timeout": 5}, SUDO=True, SUDO_USER="config")
    assert internals.privilege_arguments(host) == {"_sudo": True, "_sudo_user": "host"}


def test_a_dropped_connection_gets_a_new_helper_for_the_sudo_password(tmp_path):
    _, host = local_state(TEMP_DIR=str(tmp_path))

    def helpers():
        make_unix_command_for_host(host.state, host, "true", _sudo=True, _sudo_password="made-up")
        return len(list(tmp_path.iterdir()))

    assert [helpers(), helpers()] == [1, 1]
    internals.drop_connection(host)
    assert helpers() == 2


class AnyPassword(paramiko.ServerInterface):
    def check_auth_password(self, username, password):
        return paramiko.AUTH_SUCCESSFUL


def test_the_ssh_transport_is_reached_and_closed(tmp_path):
    def serve():
        server = paramiko.Transport(listener.accept()[0])
        server.add_server_key(paramiko.ECDSAKey.generate())
        server.start_server(server=AnyPassword())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        (tmp_path / "empty").touch()
        data = {
            "ssh_port": listener.getsockname()[1],
            "ssh_password": "made-up",
            "ssh_allow_agent": False,
            "ssh_look_for_keys": False,
            "ssh_config_file": str(tmp_path / "empty"),
            "ssh_known_hosts_file": str(tmp_path / "known_hosts"),
            "ssh_strict_host_key_checking": "no",
        }
        (host,) = State(Inventory(([("127.0.0.1", data)], {}))).inventory
        assert internals.ssh_transport(host.connector) is None
        internals.send_without_delay(host)  # There is no connection yet, which is no error.
        host.connect(raise_exceptions=True)

    transport = internals.ssh_transport(host.connector)
    assert transport.is_authenticated()
    internals.send_without_delay(host)
    assert transport.sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
    internals.drop_connection(host)
    assert not transport.is_active()


# These tests use pyinfra's command line, which patches the standard library. They therefore look at
# what two other processes have found: one that starts as mlrack's commands do, and pyinfra itself.

FILES = {
    "hosts.py": "workers = [('@local', {'room': 'a'})]\n",
    "deploy.py": """
from pyinfra.operations import server
server.shell(name="In the file", commands="true")
""",
    "inner.py": "1 / 0\n",
    "command.py": """
import pyinfra_cli
import inspect, json, logging, sys
from pyinfra import logger
from pyinfra.api import connectors, util
from pyinfra.api.connect import connect_all
from pyinfra.api.state import StateStage
from pyinfra.context import ctx_inventory
from pyinfra.operations import server
from mlrack import pyinfra_internals as internals

def raised(function):
    try:
        function()
    except Exception as error:
        return error

def names():
    return [internals.operation_name(state, key) for key in state.get_op_order()]

def places():
    return [util.get_operation_order_from_stack(state), util.get_call_location()]

state, config = internals.set_up_pyinfra_like_its_cli(check_for_changes=False)
found = {"values": [internals.parse_data_value(text) for text in ("True", "3", '["a"]', "text")]}
hosts = internals.read_inventory("hosts.py", cwd=state.cwd, override_data={"floor": 2})
(host,) = hosts
found["host"] = [host.name, "workers" in host.groups, host.data.room, host.data.floor]
found["refusal"] = repr(raised(lambda: internals.read_inventory("@nonesuch/a", cwd=state.cwd)))
ctx_inventory.set(hosts)
state.init(hosts, config)
connect_all(state)
state.set_stage(StateStage.Prepare)
logger.info("Too slight to show.")
logger.warning("A warning.")

internals.run_file_discarding_operations(host, "deploy.py")
found["discarded"] = [names(), len(state.op_meta), len(state.ops[host])]
internals.load_deploy_file(state, "deploy.py")
internals.load_deploy_function(state, lambda: server.shell(name="In a function", commands="true"))
found["loaded"] = names()

errors = [raised(lambda: internals.execute_file("inner.py")), raised(lambda: int("a"))]
found["errors"] = [
    [type(internals.unwrap_pyinfra_error(error)).__name__, internals.file_being_executed(error)]
    for error in errors
]

state.current_deploy_filename = None
found["patched"] = [util.stack is inspect.stack, util.getframeinfo is inspect.getframeinfo]
for tuned in (False, True):
    if tuned:
        internals.patch_pyinfra_for_speed()
        inspect.getsourcefile = None  # The patch is pointless if pyinfra still reads source files.
    found[f"tuned {tuned}"] = [places(), sorted(connectors.get_all_connectors())]
connectors.get_all_connectors()
found["cache hits"] = connectors.entry_points.cache_info().hits
print(json.dumps(found))
""",
    "config.py": """
import atexit, json
from pyinfra import logger
from mlrack import pyinfra_internals as internals

found = {"dry": internals.is_dry_run(), "loaded": [], "statuses": []}
atexit.register(lambda: print(json.dumps(found)))

def load(name, **options):
    found["inventory"] = name
    return internals.read_inventory("@local,@sandbox/absent", **options)

def load_file(state, file):
    found["deploy file"] = file
    internals.load_deploy_file(state, file)

def note(record):
    found["statuses"].append(status := internals.host_status_in_log_record(record))
    if status == "Ready":
        found["loaded"].append(record.getMessage())
    return True

internals.replace_file_loaders(load, load_file)
logger.addFilter(note)
""",
    "running.py": """
from mlrack import pyinfra_internals as internals

flags = {each.name: each.opts[0] for each in internals.pyinfra_command_options()}
assert "version" not in flags
internals.run_pyinfra_command([flags["yes"], flags["dry"], "no-such-file.py", "excusing.py"])
""",
    "excusing.py": """
from pyinfra import host
from mlrack import pyinfra_internals as internals

assert [failed.name for failed in host.state.failed_hosts] == ["@sandbox/absent"]
internals.clear_host_failures(host.state, set(host.state.failed_hosts))
""",
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    for name, text in FILES.items():
        (folder / name).write_text(text)
    return folder


def findings(site, *arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=site, capture_output=True, text=True)
    assert done.stdout, done.stderr
    return json.loads(done.stdout) | {"log": done.stderr, "status": done.returncode}


@pytest.fixture(scope="module")
def in_command(site):
    return findings(site, "command.py")


@pytest.fixture(scope="module")
def in_pyinfra(site):
    return findings(site, "running.py")


def test_a_command_logs_warnings_and_nothing_less(in_command):
    assert in_command["log"].split() == ["A", "warning."]


def test_values_of_data_are_typed(in_command):
    assert in_command["values"] == [True, 3, ["a"], "text"]


def test_an_inventory_is_read_or_refused(in_command):
    assert in_command["host"] == ["@local", True, "a", 2]
    assert in_command["refusal"].startswith("MlrackError(")


def test_operations_are_loaded_or_discarded(in_command):
    assert in_command["discarded"] == [[], 0, 0]
    assert in_command["loaded"] == ["In the file", "In a function"]


def test_an_error_in_a_sites_file_is_traced_to_it(in_command):
    assert in_command["errors"] == [["ZeroDivisionError", "inner.py"], ["ValueError", None]]


def test_the_speed_patches_take_effect_and_change_no_answer(in_command):
    assert in_command["patched"] == [True, True]
    assert in_command["cache hits"] == 1
    assert in_command["tuned True"] == in_command["tuned False"]


def test_pyinfra_uses_the_replaced_loaders(in_pyinfra):
    assert in_pyinfra["inventory"] == "no-such-file.py"
    assert in_pyinfra["deploy file"] == "excusing.py"


def test_a_dry_run_and_a_loaded_host_are_noticed(in_pyinfra):
    assert in_pyinfra["dry"] and not internals.is_dry_run()
    (line,) = in_pyinfra["loaded"]
    assert "@local" in line and "excusing.py" in line
    assert list(filter(None, in_pyinfra["statuses"])) == ["Connected", "Ready"]


def test_a_forgotten_failure_does_not_fail_pyinfra(in_pyinfra):
    assert in_pyinfra["status"] == 0, in_pyinfra["log"]
