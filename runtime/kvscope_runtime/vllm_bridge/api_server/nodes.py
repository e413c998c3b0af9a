"""vLLM's side of a group: the flags and variables of each pod, and a worker pod's engine."""

import ipaddress
import os
import resource
import shutil
import signal
import socket
from argparse import Namespace
from functools import partial
from typing import Any, NoReturn

from kvscope_runtime.contract.pod import ENV_POD_ADDRESS
from kvscope_runtime.gate.access.errors import Unfit
from kvscope_runtime.gate.group.holdings import ADAPTERS_FOLDER, Holdings
from kvscope_runtime.gate.group.leader import GroupLeader
from kvscope_runtime.gate.group.line import Ports
from kvscope_runtime.gate.group.member import GroupMember
from kvscope_runtime.gate.lifecycle import failures
from kvscope_runtime.gate.state import PodState
from kvscope_runtime.gate.sync.store import StoreView
from kvscope_runtime.vllm_bridge.api_server import settings
from kvscope_runtime.vllm_bridge.compat import hooks, releases
from kvscope_runtime.vllm_bridge.compat.patches import DoesNotFit, Patches


def lead(args: Namespace, *, pod: PodState, host: str) -> None:
    """Returns when every worker pod has verified its files, and is starting its own part of the engine."""
    address = _prepare()
    _place(args, rank=0, address=address, ports=GroupLeader(pod, nodes=args.nnodes).gather(host))


def work(args: Namespace, *, pod: PodState, store: StoreView, leader: str, address: str) -> NoReturn:
    import vllm
    from vllm.entrypoints.cli import serve

    def start(name: str, vllm_config: Any, **options: Any) -> Any:
        signal.signal(signal.SIGTERM, member.on_sigterm)  # In place of vLLM's, which stops them at once.
        settings.check_engine(vllm_config, pod.enforced.bundle.version.identity)
        return stock[name](vllm_config=vllm_config, **options)

    patches = Patches()
    try:
        patches.fits(hooks.HEADLESS)
    except DoesNotFit as error:
        raise releases.misfit(vllm.__version__, error) from error
    # vLLM starts the first for a part of the leader's rank, and the second for whole ranks.
    starters = ("MultiprocExecutor", "CoreEngineProcManager")
    stock = {name: patches.wrap(hooks.HEADLESS, serve, name, partial(start, name)) for name in starters}
    _prepare()
    member = GroupMember(pod, Holdings(store, ADAPTERS_FOLDER), leader=leader, address=address)
    _place(args, rank=member.rank, address=address, ports=member.join())
    args.headless, args.api_server_count = True, 0
    serve.run_headless(args)
    raise SystemExit(f"vLLM's workers have stopped. {failures.root_cause()}")


def interface_of(address: str) -> str | None:
    """The one that has this address, or else the first whose network holds it."""
    import psutil

    own = ipaddress.ip_address(address)
    exact, near = [], []
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.address == str(own):
                exact.append(name)
            elif entry.family == socket.AF_INET and entry.netmask:
                near += (
                    [name] if own in ipaddress.ip_network(f"{entry.address}/{entry.netmask}", False) else []
                )
    return next(iter(exact + near), None)


def _prepare() -> str:
    """Returns the pod's address."""
    if not (address := os.environ.get(ENV_POD_ADDRESS)):
        raise Unfit(f"{ENV_POD_ADDRESS} is not set. Set engine.nodes, and let nothing else edit the pod.")
    # Left to themselves, Gloo and NCCL may pick a second network, on which pods need not reach each other.
    if interface := interface_of(address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    # RDMA pins its buffers, and the container has no capability to pass this limit.
    most = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (most, most))
    shutil.rmtree(ADAPTERS_FOLDER.expanduser(), ignore_errors=True)  # From before the container's restart.
    return address


def _place(args: Namespace, *, rank: int, address: str, ports: Ports) -> None:
    args.node_rank, args.master_addr = rank, address
    args.master_port, args.data_parallel_rpc_port = ports
    args.distributed_executor_backend = "mp"
