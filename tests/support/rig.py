"""vLLM's real scheduler, of either version, with a pretend model in place of the workers.

Needs vLLM: see `tests.support.inside`. The model's output is a function of the prompt alone, so equal prompts
of two scopes continue equally, and a hash that crossed scopes would be hit.
"""

import contextlib
import functools
import inspect
import tempfile
from collections import deque
from unittest import mock

import torch
from vllm import SamplingParams
from vllm.config import CacheConfig, LoRAConfig, ModelConfig, SchedulerConfig, SpeculativeConfig, VllmConfig
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from kvscope_runtime.contract.bundle import Budget
from kvscope_runtime.contract.engine import CachePolicy, ScopeRule, Stamp
from kvscope_runtime.vllm_bridge.compat import wire
from kvscope_runtime.vllm_bridge.engine_core.scheduler import ScopedScheduler, control
from tests.support.models import tiny_model, write_files

NEWER = hasattr(kv, "KVCacheGroup")
"""From 0.35, a group names its manager."""
_INDEXED = "req_id_to_index" in inspect.signature(ModelRunnerOutput).parameters


def stamp(scope, *, generation="1", revision="", caller=None, **fields):
    return Stamp(
        salt=f"{scope}:{generation}:{revision}",
        scope=scope,
        generation=generation,
        caller=caller or scope,
        adapter="adapter" if revision else "",
        adapter_revision=revision,
        **fields,
    )


def policy(*scopes, generation="1", budgets=None, **fields):
    budgets = dict.fromkeys(scopes, Budget()) | (budgets or {})
    return CachePolicy(
        {scope: rule(scope, generation, budget) for scope, budget in budgets.items()}, **fields
    )


def rule(scope, generation, budget):
    return ScopeRule(generation, budget, disk_key=f"{scope} {generation}")


def next_token(tokens):
    return 1 + hash(tuple(tokens[-8:])) % 200


@functools.cache
def vllm_config(*, block_size, max_model_len, asynchronous, batch_tokens, max_requests, caching=True):
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(current_platform, "check_and_update_config"),
    ):
        write_files(folder, tiny_model(max_position_embeddings=max_model_len))
        config = VllmConfig(
            model_config=ModelConfig(model=folder, max_model_len=max_model_len, skip_tokenizer_init=True),
            cache_config=CacheConfig(block_size=block_size, enable_prefix_caching=caching),
            scheduler_config=SchedulerConfig(
                max_num_seqs=max_requests,
                max_num_batched_tokens=batch_tokens,
                max_model_len=max_model_len,
                enable_chunked_prefill=True,
                is_encoder_decoder=False,
                async_scheduling=False,
            ),
        )
    config.scheduler_config.async_scheduling = asynchronous
    return config


LAYOUTS = {
    "full": {},
    "gpt-oss": {"layout": ("window", "full")},
    "gemma-3": {"layout": ("window", "window", "full")},
    "gemma-4": {"layout": ("fine-window", "full")},
    "llama-4": {"layout": ("chunk", "full")},
    "qwen-3.5": {"layout": ("mamba", "mamba", "full")},
    "inline-states": {"layout": ("inline-mamba", "full")},
    "fine-hits": {"layout": ("mamba", "full"), "hash_size": 2},
    "deepseek-4": {"layout": ("full", "fine-window", "ring")},
    "every-kind": {"layout": ("mamba", "window", "chunk", "full")},
    "two-chains": {"layout": ("full", "fine-full")},
    "windows-only": {"layout": ("window",)},
    "states-only": {"layout": ("mamba",)},
    "wide-blocks": {"layout": ("mamba", "window", "full"), "block_size": 14, "window": 12},
    "dense": {"layout": ("mamba", "window", "full"), "retention": None},
}
"""A `fine` group has blocks of half the size. An `inline` state is saved within a step, as on a GPU."""
METHODS = ("ngram", "draft_model", "eagle", "mtp")
DRAFTS = 2


def _group(name, kind, block_size, *, window, chunk, drafts):
    size, layers = block_size // (2 if kind.startswith("fine") else 1), kind.rpartition("-")[2]
    shape = {"block_size": size, "num_kv_heads": 1, "head_size": 8, "dtype": torch.float32}
    manager, spec, params = {
        "full": ("FullAttentionManager", "FullAttentionSpec", {}),
        "window": ("SlidingWindowManager", "SlidingWindowSpec", {"sliding_window": window}),
        "chunk": (
            "ChunkedLocalAttentionManager",
            "ChunkedLocalAttentionSpec",
            {"attention_chunk_size": chunk},
        ),
        "ring": ("CircularBufferManager", "CircularBufferSpec", {}),
        "mamba": ("MambaManager", "MambaSpec", {"num_speculative_blocks": drafts}),
    }[layers]
    if layers == "mamba":
        shape = {"block_size": size, "shapes": ((4, 4),), "dtypes": (torch.float32,)}
        params |= {"enable_prefix_caching": True} if NEWER else {"mamba_cache_mode": "align"}
        if kind.startswith("inline"):
            params |= {"num_prefill_checkpoint_blocks": 1, "prefill_checkpoint_alignment": 1}
    if not NEWER:
        return kv.KVCacheGroupSpec([name], getattr(kv, spec)(**shape, **params))
    spec = (kv.MambaSpec if layers == "mamba" else kv.AttentionSpec)(**shape)
    return kv.KVCacheGroup.from_layers({name: getattr(managers, manager).layer_config(spec, **params)})


def _speculate(config, method):
    """vLLM would load a drafter's files to make this, and the scheduler asks only for the method."""
    config.speculative_config = method and SpeculativeConfig(
        method="ngram",
        num_speculative_tokens=DRAFTS,
        target_model_config=config.model_config,
        target_parallel_config=config.parallel_config,
    )
    if method:
        config.speculative_config.method = method
        vars(config.speculative_config).pop("speculator_config", None)
    if hasattr(config, "_resolve_num_hash_lookahead_tokens"):
        config.num_hash_lookahead_tokens = config._resolve_num_hash_lookahead_tokens()


class Rig:
    def __init__(
        self,
        *,
        blocks=64,
        block_size=4,
        max_model_len=96,
        asynchronous=False,
        batch_tokens=512,
        max_requests=64,
        layout=("full",),
        stock=False,
        caching=True,
        adapters=False,
        window=None,
        chunk=None,
        hash_size=None,
        retention=0,
        method=None,
        stages=1,
        tiering=None,
        connector=None,
    ):
        """`retention` is vLLM's own default, at which it keeps checkpoints only at ends and junctions."""
        config = vllm_config(
            block_size=block_size,
            max_model_len=max_model_len,
            asynchronous=asynchronous,
            batch_tokens=batch_tokens,
            max_requests=max_requests,
            caching=caching,
        )
        config.parallel_config.pipeline_parallel_size = stages
        config.lora_config = LoRAConfig() if adapters else None
        config.cache_config.num_gpu_blocks = blocks + 1
        if not NEWER:
            config.cache_config.mamba_cache_mode = "align" if "mamba" in str(layout) else "none"
        _speculate(config, method)
        spans = {"window": window or 2 * block_size, "chunk": chunk or 4 * block_size}
        groups = [
            _group(str(number), kind, block_size, drafts=DRAFTS * bool(method), **spans)
            for number, kind in enumerate(layout)
        ]
        hash_size = hash_size or block_size // (2 if "fine" in str(layout) else 1)
        self.now = 0.0
        stock_class = AsyncScheduler if asynchronous else Scheduler
        build = stock_class if stock else functools.partial(ScopedScheduler, clock=lambda: self.now)
        self.tiering, config.kv_transfer_config = tiering, connector
        with tiering.building(self, config, blocks=blocks + 1) if tiering else contextlib.nullcontext():
            self.scheduler = build(
                vllm_config=config,
                kv_cache_config=kv.KVCacheConfig(
                    num_blocks=blocks + 1,
                    kv_cache_tensors=[],
                    kv_cache_groups=groups,
                    prefix_cache_retention_interval=retention,
                ),
                structured_output_manager=StructuredOutputManager(config),
                block_size=block_size,
                hash_block_size=hash_size,
                **{"collect_stats" if NEWER else "log_stats": True},
            )
        init_none_hash(sha256)
        self.pool = self.scheduler.kv_cache_manager.block_pool
        self.block_size = block_size
        self.outcomes = {}
        self.cached_tokens = {}
        """What vLLM reports as usage."""
        self.finished = {}
        self.overflowing = set()
        """The requests whose logits hold a NaN."""
        self.stats = None
        lookahead = [config.num_hash_lookahead_tokens] if hasattr(config, "num_hash_lookahead_tokens") else []
        self._hasher = get_request_block_hasher(hash_size, sha256, *lookahead) if caching else None
        self._method = method
        self._rejected = {}
        """The drafts that the step in flight turns down, of which the scheduler has yet to hear."""
        self._stock = stock
        self._depth = stages + asynchronous
        self._in_flight = deque()
        self._count = 0

    def configure(self, cache_policy):
        self.scheduler.kvscope.configure(wire.decode_policy(wire.encode_policy(cache_policy)))

    def control(self, name, data=b""):
        return control(self, name, data)

    def cache_stats(self):
        return self.scheduler.kvscope.cache.stats()

    def request(self, stamp, tokens, *, max_tokens=1, ticket=None, width=1, sampling=None, **fields):
        self._count += 1
        salt, header = wire.encode_stamp(stamp, ticket or self._count, width) if stamp else (None, None)
        revision = stamp.adapter_revision if stamp else ""
        return Request(
            request_id=str(self._count),
            prompt_token_ids=list(tokens),
            sampling_params=sampling or _sampling(max_tokens),
            pooling_params=None,
            lora_request=LoRARequest(revision, 1 + sum(revision.encode()), f"/{revision}")
            if revision
            else None,
            block_hasher=self._hasher,
            **{"cache_salt": salt, "trace_headers": None if self._stock else {wire.STAMP_HEADER: header}}
            | fields,
        )

    def add(self, stamp, tokens, **options):
        request = self.request(stamp, tokens, **options)
        self.scheduler.add_request(request)
        return request.request_id

    def abort(self, request_id):
        for request in self.scheduler.finish_requests([request_id], RequestStatus.FINISHED_ABORTED):
            self.finished[request.request_id] = "abort"

    def step(self):
        """As the engine core does: async scheduling and each further stage add a step that is in flight."""
        if self.scheduler.has_requests():
            plan = self.scheduler.schedule()
            self._in_flight.append((plan, self.execute(plan)))
            if len(self._in_flight) < self._depth:
                return
        if self._in_flight:
            plan, result = self._in_flight.popleft()
            for batch in self.scheduler.update_from_output(plan, result).values():
                self.receive(batch)
            if not self._in_flight:
                self._rejected = {}
            if self._method and self._depth == 1:
                drafts = [[1] * DRAFTS for _ in result.req_ids]
                self.scheduler.update_draft_token_ids(DraftTokenIds(result.req_ids, drafts))

    def drain(self, most_steps=5000, *, tick=0.0):
        for _ in range(most_steps):
            if not self.scheduler.has_requests() and not self._in_flight:
                return
            self.now += tick
            self.step()
        raise AssertionError("a request never ended")

    def ask(self, stamp, tokens, **options):
        request_id = self.add(stamp, tokens, **options)
        self.drain()
        return self.outcomes.get(request_id)

    def warm(self, prefix):
        self.ask(stamp("", revision=prefix.adapter_revision, warms=prefix.key), [*prefix.tokens, 1])

    def tend(self, *, tick=0.0):
        """What the gate has the engine do once a second, and all that follows from it."""
        for _ in range(2):
            self.control(wire.STATS)
            if self.tiering:
                self.tiering.work()
            self.drain(tick=tick)
        return wire.CACHE_STATS.validate_json(self.control(wire.STATS))

    def compute(self, plan):
        pass

    def execute(self, plan):
        if self.tiering:
            self.tiering.carry_out(getattr(plan, wire.ORDERS, None), getattr(plan, wire.BLOCKS_TO_ZERO, ()))
        self.compute(plan)
        ids = list(plan.num_scheduled_tokens)
        requests = [self.scheduler.requests[request_id] for request_id in ids]
        sampled = [self.sample(request, plan) for request in requests]
        if self._method:
            self._rejected = {
                (request.request_id, request.num_preemptions): len(drafts) + 1 - len(tokens)
                for request, tokens in zip(requests, sampled, strict=True)
                if tokens and (drafts := plan.scheduled_spec_decode_tokens.get(request.request_id))
            }
        index = {"req_id_to_index": {name: i for i, name in enumerate(ids)}} if _INDEXED else {}
        nans = {each: int(each in self.overflowing) for each in ids} if self.overflowing else None
        result = ModelRunnerOutput(req_ids=ids, sampled_token_ids=sampled, num_nans_in_logits=nans, **index)
        result.kv_connector_output = self.tiering and self.tiering.answer()
        return result

    def span(self, request, plan):
        """The positions that a step computes and keeps, and how many of them are accepted drafts."""
        drafts = len(plan.scheduled_spec_decode_tokens.get(request.request_id, ()))
        end = request.num_computed_tokens - self._rejected.get(
            (request.request_id, request.num_preemptions), 0
        )
        accepted = end % (drafts + 1)
        return end - plan.num_scheduled_tokens[request.request_id], end - drafts + accepted, accepted

    def sample(self, request, plan):
        if request.is_prefill_chunk:
            return []
        _, end, accepted = self.span(request, plan)
        return sequence(request, end + 1)[end - accepted :]

    def receive(self, batch):
        self.stats = batch.scheduler_stats or self.stats
        for output in batch.outputs:
            if wire.OUTCOME_HEADER in (output.trace_headers or ()):
                assert output.request_id not in self.outcomes
                self.outcomes[output.request_id] = wire.decode_outcome(
                    output.trace_headers[wire.OUTCOME_HEADER]
                )[0]
            if output.prefill_stats:
                self.cached_tokens[output.request_id] = output.prefill_stats.num_cached_tokens
            if output.finish_reason is not None:
                self.finished[output.request_id] = str(output.finish_reason)


def sequence(request, length):
    """Its first tokens, with those that the scheduler has not yet heard of."""
    tokens = list(request.all_token_ids[:length])
    while len(tokens) < length:
        tokens.append(next_token(tokens))
    return tokens


@functools.cache
def _sampling(max_tokens):
    return SamplingParams(max_tokens=max_tokens, ignore_eos=True, temperature=0)
