"""Reaches a chosen data-parallel rank as a client must: by trying session names until one is placed there."""

import psutil

from kvscope_runtime.contract.pod import ADMIN_PORT, SERVING_PORT

RANKS = 2
FLAGS = {"data-parallel-size": RANKS}


def sessions(pod, tenant):
    """For each rank, the headers of a conversation of this tenant that lives on it."""
    named = ({"X-Session-ID": f"session-{number}"} for number in range(40))
    found = {}
    while len(found) < RANKS:
        headers = next(named)
        found[pod.record(pod.complete(tenant, "x", headers=headers))["rank"]] = headers
    return [found[rank] for rank in range(RANKS)]


def undeclared_listeners(pod):
    """The addresses on which its processes listen, but for the two ports that a pod declares."""
    launcher = psutil.Process(pod.process.popen.pid)
    return {
        each.laddr.ip
        for process in (launcher, *launcher.children(recursive=True))
        for each in process.net_connections()
        if each.status == psutil.CONN_LISTEN and each.laddr.port not in (SERVING_PORT, ADMIN_PORT)
    }
