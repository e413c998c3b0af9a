"""Keeps the stores in which data-parallel ranks meet off the pod network.

torch opens a store on every address, whichever host it is given, and the store authenticates nobody. Whoever
writes to it in time could join the ranks' collectives.
"""

import os
import pkgutil
import socket
from typing import Any

from kvscope_runtime.vllm_bridge.compat import wire
from kvscope_runtime.vllm_bridge.compat.hooks import Hook
from kvscope_runtime.vllm_bridge.compat.patches import Patches

_LOOPBACK = "127.0.0.1"


def keep_on_loopback(hook: Hook, patches: Patches) -> None:
    def create(host: str, port: int, listen_socket: socket.socket | None = None, **options: Any) -> Any:
        if host == _LOOPBACK and options.get("is_master") and listen_socket is None:
            listen_socket = socket.create_server((host, port))
            port = listen_socket.getsockname()[1]
        return stock(host, port, listen_socket, **options)

    if wire.ENV_LOCAL_RANKS in os.environ and patches.fits(hook):
        module = pkgutil.resolve_name(hook.patches[0].partition(":")[0])
        stock = patches.wrap(hook, module, "create_tcp_store", create)
