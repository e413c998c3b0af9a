"""The names of live objects, for the shell to complete."""

import asyncio
from collections.abc import Sequence

from kvscope.cli.cluster.connection import Cluster, run
from kvscope.cli.cluster.target import Target
from kvscope.cli.errors import CliError

_PATIENCE = 3.0


def live_names(target: Target, kinds: Sequence[str]) -> list[str]:
    """Nothing when the cluster cannot be asked: an error would land in the middle of the user's line."""

    async def ask(cluster: Cluster) -> list[str]:
        async with asyncio.timeout(_PATIENCE):
            return [
                (f"{kind.lower()}/" if len(kinds) > 1 else "") + item["metadata"]["name"]
                for kind in kinds
                for item in await cluster.list(kind)
            ]

    try:
        return run(target, ask)
    except (CliError, TimeoutError):
        return []
