import itertools
import socket

import pytest

from kvscope.sandbox import processes
from kvscope.sandbox.errors import SandboxError


def test_free_ports_differ_and_are_none_that_the_kernel_gives_to_connections():
    ports = {processes.free_port() for _ in range(500)}
    assert len(ports) == 500
    assert max(ports) < 32768


def test_a_port_that_is_taken_is_passed_over(monkeypatch):
    spare = processes.free_port()
    with socket.create_server(("127.0.0.1", 0)) as server:
        taken = server.getsockname()[1]
        monkeypatch.setattr(
            processes, "_candidates", itertools.chain([taken, spare], itertools.repeat(taken))
        )
        assert processes.free_port() == spare
        with pytest.raises(SandboxError, match="No port from 20000"):
            processes.free_port()
