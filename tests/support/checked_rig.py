"""A `Rig` whose pretend model writes into each block what it computed and for whom, and checks each read.

So a leak is found without the help of kvscope's own record of owners. It also knows whose bytes are in each
block until the block is zeroed.
"""

from dataclasses import replace

from kvscope_runtime.cache.accounts import PUBLIC
from kvscope_runtime.contract.engine import PublicTokens
from kvscope_runtime.vllm_bridge.compat import wire
from tests.support.rig import DRAFTS, Rig, sequence

BLOCK, BLOCKS = 4, 28
BEYOND_A_CHAIN = {"full": 0, "fine-full": 48, "window": 20, "fine-window": 40, "chunk": 20, "ring": 4}
BEYOND_A_CHAIN |= {"mamba": 10, "inline-mamba": 10}
STEP = {"batch_tokens": 24, "max_requests": 8}
"""Small, so that prompts are cut into chunks and seats run out."""
OPENINGS = [(7,) * 8, (7,) * 8 + (8,) * 5, (9,) * 4, ()]
PREFIXES = [
    PublicTokens(f"{index}{revision}", tokens, revision)
    for index, tokens in enumerate(OPENINGS[:3])
    for revision in ("", "x")
]


class Leak(AssertionError):
    pass


class CheckedRig(Rig):
    def __init__(self, **options):
        # The longest request must fit, as vLLM itself checks at its start.
        self.kinds = options.get("layout", ("full",))
        self.blocks = BLOCKS + sum(BEYOND_A_CHAIN[kind] for kind in self.kinds)
        options = {"block_size": BLOCK, **STEP, **options}
        super().__init__(blocks=self.blocks, max_model_len=64, adapters=True, **options)
        self.stamps, self.written, self.bytes_of, self.resumed = {}, {}, {}, set()
        if self.tiering:
            self.written, self.bytes_of = self.tiering.on_device(0), self.tiering.on_device(1)
        self.cache = self.scheduler.kvscope.cache

    def add(self, stamp, tokens, **options):
        request_id = super().add(stamp, tokens, **options)
        self.stamps[request_id] = replace(stamp, from_tier="")
        return request_id

    def compute(self, plan):
        for block in () if self.tiering else getattr(plan, wire.BLOCKS_TO_ZERO, ()):
            self.written.pop(block, None)
            self.bytes_of.pop(block, None)
        for copy in plan.kv_cache_block_copies or ():
            self.written[copy.dst_block_id] = self.written[copy.src_block_id]
        for request_id in plan.num_scheduled_tokens:
            request = self.scheduler.requests[request_id]
            start, end, _ = self.span(request, plan)
            tokens = tuple(sequence(request, end + DRAFTS))
            tables = self.scheduler.kv_cache_manager.get_block_ids(request_id)
            for number, (group, table) in enumerate(zip(self.cache.layout.groups, tables, strict=True)):
                for block in filter(
                    None, table[0 if group.kind == "scratch" else start // group.block_size :]
                ):
                    self.leave_bytes(block, self.stamps[request_id])
                if group.kind == "state":
                    self.run_states(plan, number, table, request, tokens, start, end)
                elif group.kind != "scratch":
                    self.attend(group, table, request_id, tokens, start, end)
            self.resumed.add((request_id, request.num_preemptions))

    def attend(self, group, table, request_id, tokens, start, end):
        size = group.block_size
        for index, block in enumerate(table[: -(-end // size)]):
            if size * index < start and (block or index in group.needs(start, start)):
                self.read(block, tokens, min(size * (index + 1), start), request_id)
            if size * (index + 1) > start:
                self.write(block, tokens[: min(size * (index + 1), end)], request_id)

    def run_states(self, plan, group, table, request, tokens, start, end):
        """A step saves the state at its end. Among drafts, or inline, it also saves one that it passes."""
        request_id, size = request.request_id, self.block_size
        if start and (request_id, request.num_preemptions) not in self.resumed:
            block = table[(start - 1) // size]
            assert len(self.written[block][0]) == start, "wrong state"
            self.read(block, tokens, start, request_id)
        places = {end: table[(end - 1) // size]}
        if start < (edge := (end - 1) // size * size):
            passed = table[edge // size - 1]
            if request_id in plan.scheduled_spec_decode_tokens:
                places[edge] = passed
            elif "inline" in self.kinds[group] and not hasattr(plan, "mamba_prefill_checkpoints"):
                places[self.pool.blocks[passed].block_hash_num_tokens or edge] = passed
        if inline := (getattr(plan, "mamba_prefill_checkpoints", None) or {}).get(group, {}).get(request_id):
            places[start + inline[0]] = inline[1]
            self.leave_bytes(inline[1], self.stamps[request_id])
        for place, block in places.items():
            if block:
                self.write(block, tokens[:place], request_id)

    def write(self, block, state, request_id):
        assert self.cache.owners[block] is not PUBLIC
        self.written[block] = (state, request_id, self.stamps[request_id])

    def leave_bytes(self, block, writer):
        if (before := self.bytes_of.setdefault(block, writer)) != writer:
            raise Leak(f"{writer} computed over what {before} had left")

    def read(self, block, tokens, length, reader_id):
        found, writer_id, writer = self.written[block]
        reader = self.stamps[reader_id]
        assert found[:length] == tokens[:length], "wrong state"
        assert writer.adapter_revision == reader.adapter_revision, "wrong state"
        if writer_id == reader_id and writer == reader:
            return
        depends_on = tokens[: length + (self._method in ("eagle", "mtp"))]
        declared = writer.warms and any(prefix.tokens[: len(depends_on)] == depends_on for prefix in PREFIXES)
        if reader.bypass or writer.bypass or not (declared or reader == writer):
            raise Leak(f"{reader} read what {writer} wrote")
