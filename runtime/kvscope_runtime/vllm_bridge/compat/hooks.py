"""Every place where kvscope hooks into vLLM, none of which is a public interface.

Each process checks its own hooks' targets before it patches them, and the self-test then proves that vLLM
calls every patch. `patches.Patches` does both, and patches nothing that is not listed here.

A target is `module:name`, or a path from an object that the process names. A method's target lists the first
parameters, on which kvscope relies. A `+` marks what kvscope adds, and vLLM does not have.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from kvscope_runtime.contract.features import (
    ADAPTIVE_EVICTION,
    BUDGETS,
    ERASURE,
    EXPIRY,
    EXPLANATIONS,
    FAIR_GRAMMARS,
    FAIR_QUEUE,
    FAST_STEPS,
    FINGERPRINTS,
    MEDIA_INPUTS,
    MODEL_NAMES,
    OUTPUT_TOKENS,
    OVERFLOW_ERRORS,
    PUBLIC_PREFIXES,
    SPAN_ATTRIBUTES,
    TIERS,
)

Occasion = Literal["hit", "completion", "tokenizer", "media", "image", "refused media"]
"""What the self-test cannot bring about with every model."""


@dataclass(frozen=True, eq=False)
class Hook:
    name: str
    process: Literal["api_server", "engine_core", "worker"]
    promise: str
    patches: tuple[str, ...]
    uses: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    """Those that go off without it. A hook that names none is one that isolation needs."""
    only_for: str = ""
    """The engines that get it, if not all."""
    fires_on: Mapping[str, Occasion] = field(default_factory=dict)
    """By the last name in a target."""


_ENTRY = "vllm.entrypoints.launchers.api_server.entry"
_MODELS = "vllm.entrypoints.openai.models.serving:OpenAIServingModels"
_CLIENT = "vllm.v1.engine.core_client:AsyncMPClient"
_OUTPUTS = "vllm.v1.engine.output_processor"
_MANAGER = "scheduler.kv_cache_manager"
_POOL = f"{_MANAGER}.block_pool"
_OFFLOADING = "vllm.distributed.kv_transfer.kv_connector.v1.offloading"
_LORA_OPS = ("vllm.lora.ops.torch_ops.lora_ops", "vllm.lora.punica_wrapper.punica_cpu")

SERVER = Hook(
    "server",
    "api_server",
    "the port opens only once the gate is in place",
    patches=(f"{_ENTRY}:serve_http(app)",),
    uses=(f"{_ENTRY}:run_server(args)",),
)
LISTENER = Hook(
    "listener",
    "api_server",
    "a vLLM that opens its port in another way is stopped, and a request's head is bounded",
    patches=("uvicorn:Server.startup",),
    uses=("uvicorn.protocols.http.httptools_impl:HttpToolsProtocol.on_body(body)",),
)
HEADLESS = Hook(
    "headless",
    "api_server",
    "a worker pod runs the engine that the identity describes, and outlasts its leader's open requests",
    patches=(
        "vllm.entrypoints.cli.serve:MultiprocExecutor(vllm_config)",
        "vllm.entrypoints.cli.serve:CoreEngineProcManager",
    ),
    uses=("vllm.entrypoints.cli.serve:run_headless(args)",),
    only_for="the worker pods of a group",
)
RANK_STORE = Hook(
    "rank-store",
    "api_server",
    "the store in which a pod's ranks meet is closed to the pod network",
    patches=("vllm.distributed.utils:create_tcp_store(host, port, listen_socket)",),
    only_for="several ranks in one pod",
)
GATE = Hook(
    "gate",
    "api_server",
    "every request is authenticated, and only allowed routes and fields reach vLLM",
    patches=("app.middleware_stack",),
    uses=("app.build_middleware_stack", "app.router.routes"),
)
STAMPS = Hook(
    "stamps",
    "api_server",
    "every engine request carries its caller's salt, and a revocation ends it",
    patches=(f"{_OUTPUTS}:OutputProcessor.add_request(request)", f"{_CLIENT}.add_request_async(request)"),
    uses=(
        f"{_OUTPUTS}:OutputProcessor.abort_requests(request_ids, internal)",
        f"{_CLIENT}.abort_requests_async(request_ids)",
        f"{_CLIENT}.call_utility_all_async(method)",
        "vllm.v1.engine:EngineCoreRequest.data_parallel_rank",
        "vllm.v1.engine.core:EngineCore.abort_requests(request_ids)",
        "vllm.v1.engine.core:EngineCore.collective_rpc(method, timeout, args)",
        "vllm.exceptions:GracefulHTTPError(message, http_status)",
        "app.state.engine_client.output_processor.request_states",
    ),
)
ADAPTERS = Hook(
    "adapters",
    "api_server",
    "a request can reach no adapter but the revision that it was salted for",
    patches=(f"{_MODELS}.is_base_model(model_name)", "app.state.openai_serving_models.lora_requests"),
    uses=("vllm.lora.request:LoRARequest(lora_name, lora_int_id, lora_path)",),
)
THREADS = Hook(
    "threads",
    "api_server",
    "scopes take the renderer's threads in turn, its work keeps the salt, and its logs hold no prompt",
    patches=("app.state.engine_client.renderer._executor.submit",),
    fires_on={"submit": "tokenizer"},
)
VALIDATION = Hook(
    "validation",
    "api_server",
    "a large or wrong body holds up no other caller while it is validated",
    patches=("fastapi.dependencies.utils:request_body_to_args",),
    uses=("fastapi._compat:ModelField.validate(value)",),
)
INTAKE = Hook(
    "intake",
    "api_server",
    "a call's tokens, logprobs and grammars are bounded, and its prompts reach the engine in turns",
    patches=(
        "app.state.engine_client.add_request(request_id, prompt, params)",
        "vllm:SamplingParams._validate_structured_outputs(model_config, structured_outputs_config, "
        "tokenizer)",
    ),
    uses=("app.state.engine_client.input_processor.structured_outputs_config",),
    fires_on={"_validate_structured_outputs": "completion"},
)
DECODING = Hook(
    "decoding",
    "api_server",
    "scopes decode media in turn, and a call's images are bounded",
    patches=(
        "vllm.multimodal.media.connector:global_thread_pool.submit",
        "vllm.multimodal.media.image:open_image",
    ),
    features=(MEDIA_INPUTS,),
    only_for="multimodal models",
    fires_on={"submit": "image", "open_image": "image"},
)
MEDIA = Hook(
    "media",
    "api_server",
    "an image, a sound or a video is cached for its caller's scope alone",
    patches=(
        "vllm.multimodal.processing.inputs:ProcessorInputs.get_mm_hashes",
        "app.state.engine_client.renderer._mm_executor.submit",
    ),
    uses=("app.state.engine_client.renderer.get_mm_processor",),
    features=(MEDIA_INPUTS,),
    only_for="multimodal models",
    fires_on={"get_mm_hashes": "media", "submit": "media"},
)
NO_MEDIA = Hook(
    "no-media",
    "api_server",
    "media that cannot be scoped is refused before any cache has seen it",
    patches=("processor.apply",),
    only_for="multimodal models without the hook `media`",
    fires_on={"apply": "refused media"},
)
NAMES = Hook(
    "names",
    "api_server",
    "a response names the model as its caller did",
    patches=(f"{_MODELS}.model_name(lora_request)",),
    features=(MODEL_NAMES,),
    fires_on={"model_name": "completion"},
)
RENDERER = Hook(
    "renderer",
    "api_server",
    "a public prefix is rendered as a chat is",
    patches=(),
    uses=(
        "app.state.online_renderer.render_chat(request)",
        "vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionRequest",
    ),
    features=(PUBLIC_PREFIXES,),
    only_for="models that generate text",
)
OUTCOMES = Hook(
    "outcomes",
    "api_server",
    "a caller learns why it hit or missed, or that it waited too long",
    patches=(f"{_OUTPUTS}:OutputProcessor.process_outputs(engine_core_outputs)",),
    features=(EXPLANATIONS, BUDGETS, FAIR_QUEUE),
)
OUTPUTS = Hook(
    "outputs",
    "api_server",
    "a request's output tokens are counted, also if its client leaves",
    patches=(f"{_OUTPUTS}:OutputProcessor.add_request(request)",),
    uses=("vllm.v1.engine.detokenizer:IncrementalDetokenizer.num_output_tokens",),
    features=(OUTPUT_TOKENS,),
)
PROMPTS = Hook(
    "prompts",
    "api_server",
    "a record holds the fingerprints of its prompts, on request",
    patches=(f"{_OUTPUTS}:OutputProcessor.add_request(request)",),
    uses=(
        "vllm.v1.engine:EngineCoreRequest.prompt_token_ids",
        "vllm.v1.engine:EngineCoreRequest.external_req_id",
    ),
    features=(FINGERPRINTS,),
)
SPANS = Hook(
    "spans",
    "api_server",
    "a span holds the fields of the request's record",
    patches=(
        f"{_OUTPUTS}:OutputProcessor.add_request(request)",
        f"{_OUTPUTS}:OutputProcessor.do_tracing(engine_core_output)",
        f"{_OUTPUTS}:instrument_manual",
    ),
    features=(SPAN_ATTRIBUTES,),
    only_for="engines with tracing on",
)

SCHEDULER = Hook(
    "scheduler",
    "engine_core",
    "the cache knows whose each request is, and hears of rotations",
    patches=(
        "scheduler.add_request(request)",
        "scheduler.finish_requests(request_ids, finished_status)",
        "scheduler._free_request(request)",
        "scheduler.has_requests",
        "+vllm.v1.engine.core:EngineCore.kvscope",
    ),
    uses=("scheduler.hash_block_size", f"{_MANAGER}.coordinator.single_type_managers"),
)
HITS = Hook(
    "hits",
    "engine_core",
    "every hit is checked against the owner of its blocks",
    patches=(f"{_MANAGER}.get_computed_blocks(request)",),
    uses=(f"{_MANAGER}.empty_kv_cache_blocks",),
)
OWNERS = Hook(
    "owners",
    "engine_core",
    "every block has an owner, and a retired owner's blocks are purged",
    patches=(
        f"{_MANAGER}.coordinator.allocate_new_blocks(request_id, num_tokens, num_tokens_main_model, "
        "num_encoder_tokens)",
        f"{_MANAGER}.free(request)",
    ),
    uses=(f"{_POOL}.evict_blocks(block_ids)",),
    only_for="models with a KV cache",
)
STOCK_POOL = Hook(
    "stock-pool",
    "engine_core",
    "blocks that vLLM's own free list hands out have an owner too",
    patches=(f"{_POOL}.get_new_blocks(num_blocks)",),
    uses=(f"{_POOL}.free_block_queue.remove(block)", f"{_POOL}.free_block_queue.prepend_n(blocks)"),
    only_for="engines without the hook `free-list`",
)
FREE_LIST = Hook(
    "free-list",
    "engine_core",
    "kvscope picks the blocks to evict",
    patches=(
        f"{_POOL}.free_block_queue",
        f"{_POOL}.free_block_queue.popleft_n(n)",
        f"{_POOL}.free_block_queue.prepend_n(blocks)",
        f"{_POOL}.free_block_queue.append_n(blocks)",
        f"{_POOL}.free_block_queue.remove(block)",
        f"{_POOL}.touch(blocks)",
        "scheduler.reset_prefix_cache",
    ),
    uses=(
        f"{_POOL}.free_block_queue.num_free_blocks",
        f"{_POOL}.free_blocks(ordered_blocks)",
        "group.allocate_new_blocks(request_id, num_tokens, num_tokens_main_model)",
        "group.num_cached_block",
        "group.req_to_blocks",
        f"{_POOL}.get_cached_block(block_hash, kv_cache_group_ids)",
        f"{_POOL}._insert_block_hash(block_hash_with_group_id, block, num_tokens)",
        "vllm.v1.core.kv_cache_utils:make_block_hash_with_group_id(block_hash, group_id)",
    ),
    features=(BUDGETS, PUBLIC_PREFIXES, ADAPTIVE_EVICTION, EXPIRY),
    only_for="the layouts that kvscope knows",
    fires_on={"remove": "hit", "touch": "hit"},
)
CHECKPOINTS = Hook(
    "checkpoints",
    "engine_core",
    "a prefix gets the checkpoints that make it usable, and keeps them",
    patches=(f"{_POOL}.free_blocks(ordered_blocks)", "group.reachable_block_mask(start_block, end_block)"),
    uses=(
        "group.cache_hit_alignment_tokens",
        f"{_POOL}.cached_block_hashes_by_block",
        f"{_POOL}.null_block.block_hash_num_tokens",
        "vllm.v1.core.kv_cache_utils:get_block_hash",
        "vllm.v1.core.kv_cache_utils:get_group_id",
    ),
    features=(BUDGETS, PUBLIC_PREFIXES, ADAPTIVE_EVICTION, EXPIRY),
    only_for="layouts other than plain full attention",
    fires_on={"reachable_block_mask": "hit"},
)
SHORTCUT = Hook(
    "shortcut",
    "engine_core",
    "a token in the middle of a block costs the scheduler less",
    patches=(
        f"{_MANAGER}.allocate_slots(request, num_new_tokens)",
        f"{_MANAGER}.cache_blocks(request, num_computed_tokens)",
    ),
    features=(FAST_STEPS,),
    only_for="reviewed releases, with the hook `free-list`",
)
QUEUE = Hook(
    "queue",
    "engine_core",
    "a scope at the end of its budget waits",
    patches=("scheduler.schedule", "scheduler.get_num_unfinished_requests"),
    uses=(
        "scheduler._enqueue_waiting_request(request)",
        "scheduler._preempt_request(request, timestamp)",
        "scheduler.waiting.remove_requests(requests)",
        "scheduler.deferred_waiting",
        "scheduler.num_lookahead_tokens",
        "scheduler.num_spec_tokens",
        "scheduler.pause_state",
        "scheduler.max_num_active_reqs",
        "scheduler.current_step",
        f"{_MANAGER}.prefix_cache_lookup_enabled(request)",
    ),
    features=(BUDGETS, FAIR_QUEUE),
)
FAIR_TURNS = Hook(
    "turns",
    "engine_core",
    "scopes share a full engine by their weights",
    patches=(
        "scheduler.waiting",
        "scheduler.waiting.add_request(request)",
        "scheduler.waiting.peek_request",
        "scheduler.waiting.pop_request",
    ),
    uses=(
        "scheduler._inflight_prefills",
        "scheduler.max_num_scheduled_tokens",
        "scheduler.lora_config",
        f"{_POOL}.get_num_free_blocks",
    ),
    features=(FAIR_QUEUE,),
)
ADAPTER_SLOTS = Hook(
    "adapter-slots",
    "engine_core",
    "a request that sits out a step keeps its adapter's slot",
    patches=("scheduler._handle_blocked_waiting_request(request)",),
    uses=("scheduler.current_step", "scheduler.lora_config.max_loras"),
    features=(FAIR_QUEUE,),
    only_for="releases before 0.36, with adapters on",
)
GRAMMARS = Hook(
    "grammars",
    "engine_core",
    "scopes take turns at compiling grammars",
    patches=("scheduler.structured_output_manager.executor.submit",),
    features=(FAIR_GRAMMARS,),
    only_for="models with a tokenizer",
)
GUARANTEES = Hook(
    "guarantees",
    "engine_core",
    "running requests leave guaranteed blocks alone",
    patches=(
        f"{_MANAGER}.coordinator.get_num_blocks_to_allocate(request_id, num_tokens, new_computed_blocks)",
    ),
    uses=("scheduler.max_num_scheduled_tokens", f"{_POOL}.get_num_free_blocks"),
    features=(BUDGETS,),
    only_for="the layouts that kvscope knows",
)
FINDINGS = Hook(
    "findings",
    "engine_core",
    "the cache says why matching stopped, and learns from it",
    patches=(f"{_MANAGER}.record_prefix_cache_stats(request, num_hits)", "scheduler.update_from_output"),
    uses=(f"{_MANAGER}.prefix_cache_lookup_enabled(request)",),
    features=(EXPLANATIONS, BUDGETS, FAIR_QUEUE, ADAPTIVE_EVICTION),
)
OFFLOAD = Hook(
    "offload",
    "engine_core",
    "state comes back from a tier just before vLLM looks it up",
    patches=("scheduler._get_local_prefix_cache_hit(request)",),
    uses=(
        f"{_OFFLOADING}.config:build_offloading_config(vllm_config, kv_cache_config)",
        f"{_OFFLOADING}.config:get_offloading_group_ids(kv_cache_config)",
        f"{_OFFLOADING}.worker:OffloadingConnectorWorker._init_worker(kv_caches)",
        "vllm.v1.kv_offload.base:CanonicalKVCaches(tensors, group_data_refs)",
        "vllm.v1.kv_offload.base:GPULoadStoreSpec(block_ids, group_sizes, block_indices)",
        "vllm.v1.kv_offload.cpu.common:CPULoadStoreSpec(block_ids)",
        "vllm.v1.kv_offload.cpu.spec:CPUOffloadingSpec(config)",
        f"{_POOL}.get_new_blocks(num_blocks)",
    ),
    features=(TIERS,),
    only_for="engines with tiers",
)
OVERFLOW = Hook(
    "overflow",
    "engine_core",
    "a request whose adapter overflows gets an error, and not garbage",
    patches=("scheduler.update_from_output(scheduler_output, model_runner_output)",),
    uses=(f"{_MANAGER}.get_block_ids(request_id)", "vllm.envs:VLLM_COMPUTE_NANS_IN_LOGITS"),
    features=(OVERFLOW_ERRORS,),
    only_for="engines with adapters on",
)

CPU_LORA = Hook(
    "cpu-lora",
    "worker",
    "a request for the base model is never computed with another's adapter",
    patches=tuple(
        f"{module}:{name}(inputs)"
        for module in _LORA_OPS
        for name in ("bgmv_shrink", "bgmv_expand", "bgmv_expand_slice")
    ),
    only_for="CPU builds before 0.35",
)
CPU_CONV = Hook(
    "cpu-conv",
    "worker",
    "a prompt of one token does not end the engine",
    patches=("vllm._custom_ops:causal_conv1d_fwd_cpu(x)",),
    uses=("vllm.model_executor.layers.mamba.ops.cpu.gdn_attention:_causal_conv1d_fwd_cpu(x)",),
    only_for="gated-delta layers on a CPU",
)
CPU_STAGES = Hook(
    "cpu-stages",
    "worker",
    "a later pipeline stage takes its first request",
    patches=("runner.intermediate_tensors",),
    uses=("runner.model.make_empty_intermediate_tensors", "runner.max_num_tokens"),
    only_for="pipeline stages on a CPU",
)
EXPERT_STORE = Hook(
    "expert-store",
    "worker",
    "the store in which the ranks' workers meet is closed to the pod network",
    patches=("vllm.distributed.parallel_state:create_tcp_store(host, port, listen_socket)",),
    only_for="several ranks in one pod, of a model with experts",
)
ZEROING = Hook(
    "zeroing",
    "worker",
    "a block is overwritten before it is used again, and when its owner is retired",
    patches=("runner.execute_model(scheduler_output)",),
    uses=("runner.kv_caches", "runner.kv_cache_config.num_blocks"),
    features=(ERASURE, EXPIRY),
)
COPIES = Hook(
    "copies",
    "worker",
    "a block comes back from a tier as it went there",
    patches=(),
    uses=("runner.attn_groups",),
    features=(TIERS,),
    only_for="engines with tiers",
)
LOGITS = Hook(
    "logits",
    "worker",
    "a prompt's log probabilities are computed with its own adapter",
    patches=(
        "runner._set_active_loras(prompt_lora_mapping, token_lora_mapping, lora_requests)",
        "runner.model.compute_logits",
        "first_runner._get_prompt_logprobs_dict(hidden_states)",
        "scorer.compute_prompt_logprobs(logits_fn, hidden_states)",
        "scorer.compute_prompt_token_id_logprobs(logits_fn, hidden_states)",
    ),
    only_for="models that generate text, with adapters on",
)
REHEARSAL = Hook(
    "rehearsal",
    "worker",
    "an adapter is served only if all of its tensors reach the model",
    patches=("runner.lora_manager._lora_model_cls",),
    uses=(
        "runner.lora_manager._lora_model_cls.from_lora_tensors(lora_model_id, tensors)",
        "runner.lora_manager.add_adapter",
        "runner.lora_manager.embedding_modules",
        "runner.lora_manager._adapter_manager._active_adapters",
        "runner.lora_manager._adapter_manager._match_target_modules(module_name)",
        "runner.lora_manager._adapter_manager._registered_adapters",
        "runner.lora_manager._adapter_manager.create_dummy_lora(lora_id, rank, embedding_modules)",
        "runner.lora_manager._adapter_manager.get_dummy_lora_warmup_rank(default_rank)",
        "runner.lora_manager._adapter_manager.lora_index_to_id",
        "runner.lora_manager._adapter_manager.modules",
        "runner.lora_manager._adapter_manager.packed_modules",
        "runner.lora_manager._adapter_manager.supports_mm",
    ),
    only_for="engines with adapters on",
)

REGISTRY = {hook.name: hook for hook in globals().values() if isinstance(hook, Hook)}
