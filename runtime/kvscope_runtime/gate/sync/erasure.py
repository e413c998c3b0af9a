"""Has retired state overwritten, and works out the newest bundle for which that is done.

Each change of policy starts a round, which notes what is retired and still present: in an open call, in the
engine, or as an adapter or a prefix that is about to go. A round ends when all that it noted is gone. What is
retired later does not hold it up, or with many scopes on a schedule none would ever end.
"""

from collections.abc import Collection

from kvscope_runtime.contract.engine import UNPINNED, CachePolicy, retired_names
from kvscope_runtime.gate.state import PodState
from kvscope_runtime.gate.sync.engine import Engine


class ErasureRounds:
    def __init__(self, pod: PodState, engine: Engine) -> None:
        self._pod = pod
        self._engine = engine
        self._seen: tuple[int, CachePolicy] | None = None
        self._rounds: list[tuple[int, set[str]]] = []

    async def reconcile(
        self, serial: int, policy: CachePolicy, *, leaving: Collection[str], prefixes_lag: bool
    ) -> None:
        """The engine has `policy`. It still lists the revisions in `leaving`, which `serial` drops."""
        if self._pod.erasure.serial is None:
            self._pod.erasure.serial = serial  # Nobody has been served yet.
        is_new = (serial, policy) != self._seen
        if not (is_new or self._rounds):
            return
        # Calls come first: by the time that one has closed, the engine has heard of all its requests.
        present = {*leaving, *([UNPINNED] if prefixes_lag else [])}
        for call in self._pod.traffic.calls:
            if stamp := call.stamp:
                present |= retired_names(policy, stamp.scope, stamp.generation, stamp.adapter_revision)
        present |= await self._engine.erase()
        rounds = [(number, awaited & present) for number, awaited in self._rounds]
        if is_new:
            # A later round awaits all that an earlier one does, so of two equal ones it alone matters.
            rounds = [*(each for each in rounds if each[1] != present), (serial, present)]
        done = max((number for number, awaited in rounds if not awaited), default=0)
        if done > self._pod.erasure.serial:
            await self._engine.settle()
            self._pod.erasure.serial = done
        self._seen, self._rounds = (serial, policy), [each for each in rounds if each[1]]
