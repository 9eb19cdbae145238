import socket

import pytest
from paramiko import SSHException, Transport

import mlrack.access.tunnel  # noqa: F401  It sets up paramiko's log.


def test_a_handshake_that_is_cut_short_is_raised_and_not_also_logged(caplog):
    near, far = socket.socketpair()
    with far, Transport(near) as transport:
        far.shutdown(socket.SHUT_WR)
        with pytest.raises(SSHException, match="protocol banner"):
            transport.start_client()
    assert caplog.text == ""
