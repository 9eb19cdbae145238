"""Reach the registry that cluster.py runs on a node, through that node's SSH connection.

On the network it can only be read, since whoever could replace an image would own every node. A
push goes to a second process on the node's loopback, whose password only that push knows.
"""

import base64
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import bcrypt
from pyinfra.api.host import Host

from mlrack.access.tunnel import ensure_connected, forwarded_port
from mlrack.errors import MlrackError
from mlrack.masking import register_secret
from mlrack.operations.scripts import run_script_or_raise
from mlrack.templating import render_text

from .crane import Logins, Registry

#: The port on which the nodes pull. The caches have the ports that follow it.
PORT = 5100
#: The folder of the registry's and the caches' data on the node.
FOLDER = "/var/lib/mlrack-registry"
IMAGES_FOLDER = f"{FOLDER}/images"

_UPLOAD_PORT = 5099
_UPLOAD_FOLDER = "/run/mlrack-upload"
_STOP_UPLOADS = f"systemctl stop mlrack-upload 2>/dev/null; rm -rf {_UPLOAD_FOLDER}"
_START_UPLOADS = f"""
    [ -d {FOLDER} ] || fail "It runs no registry yet. Run cluster.py, which also fills it"
    {_STOP_UPLOADS}
    install -d -m 750 -g docker-registry {_UPLOAD_FOLDER} && cd {_UPLOAD_FOLDER} &&
        printf '%s' "$1" >config.yml && printf '%s\\n' "$2" >htpasswd || exit
    systemd-run --quiet --collect --unit=mlrack-upload --uid=docker-registry \\
        docker-registry serve {_UPLOAD_FOLDER}/config.yml || exit
    wait_for_registry mlrack-upload 127.0.0.1:{_UPLOAD_PORT}
"""
_WAIT_FUNCTION = """
    wait_for_registry() {
        for try in $(seq 300); do
            curl -q -s -o /dev/null -m 5 --noproxy '*' "http://$2/v2/" && has_answered=yes
            systemctl --quiet is-active "$1" || break
            [ -z "${has_answered-}" ] || return 0
            sleep 0.2
        done
        fail "$(journalctl -u "$1" -o cat -n 50 | grep -E '^panic|level=(fatal|error)' | tail -n 1)"
    }
"""


def wait_for_service(host: Host, service: str, address: str) -> None:
    """Wait until a registry's systemd service answers at HOST:PORT. Raise if it does not."""
    script = f'{_WAIT_FUNCTION}\nwait_for_registry "$@"'
    run_script_or_raise(host, f"start {service}", script, service, address)


@contextmanager
def reading(crane: Path, host: Host, address: str) -> Iterator[Registry]:
    """Yield the node's registry as the other nodes see it. `address` is the node's own."""
    ensure_connected(host)
    with forwarded_port(host, (address, PORT)) as (name, port):
        yield _registry_on(crane, host, f"{name}:{port}", {})


@contextmanager
def writing(crane: Path, host: Host) -> Iterator[Registry]:
    """Yield the node's registry, which accepts this run's pushes until the block ends."""
    ensure_connected(host)
    password = secrets.token_hex(24)
    login = base64.b64encode(f"mlrack:{password}".encode()).decode()
    register_secret(password, login)
    # The password is random, so the cheapest hash is enough. It is checked on every request.
    htpasswd = f"mlrack:{bcrypt.hashpw(password.encode(), bcrypt.gensalt(4)).decode()}"
    config = registry_config(
        f"127.0.0.1:{_UPLOAD_PORT}", IMAGES_FOLDER, htpasswd=f"{_UPLOAD_FOLDER}/htpasswd"
    )
    try:
        script = _WAIT_FUNCTION + _START_UPLOADS
        run_script_or_raise(host, "open the registry for a push", script, config, htpasswd)
        with forwarded_port(host, ("127.0.0.1", _UPLOAD_PORT)) as (name, port):
            yield _registry_on(crane, host, f"{name}:{port}", {f"{name}:{port}": {"auth": login}})
    finally:
        with suppress(MlrackError):  # Nobody can use a process that stays, and a push replaces it.
            run_script_or_raise(host, "close the registry", _STOP_UPLOADS)


def registry_config(address: str, folder: str, *, upstream: str = "", htpasswd: str = "") -> str:
    """Return the text of a configuration file for docker-registry.

    The registry is read-only unless `htpasswd` is given. With `upstream`, it is a
    pull-through cache of the registry at that URL.
    """
    return render_text(
        "kubeadm/registry.yml.j2",
        address=address,
        folder=folder,
        upstream=upstream,
        htpasswd=htpasswd,
    )


def _registry_on(crane: Path, host: Host, address: str, logins: Logins) -> Registry:
    title = f"the registry on {host.name}"
    return Registry(crane, title, address, is_plain_http=True, logins=[logins])
