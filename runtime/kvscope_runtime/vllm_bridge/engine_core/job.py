"""A vLLM request together with what kvscope knows of it."""

import secrets
from dataclasses import replace
from typing import Any

from kvscope_runtime.cache.accounts import UNLIMITED, Visit
from kvscope_runtime.cache.public import Node, PublicPrefixes
from kvscope_runtime.cache.scoped import Finding, ScopedCache
from kvscope_runtime.contract.engine import Stamp
from kvscope_runtime.vllm_bridge.compat import wire

_NOBODY = Stamp(salt="", scope="", generation="", caller="", bypass=True)


class Job(Visit):
    __slots__ = (
        "_public",
        "_public_version",
        "arrived_at",
        "arrived_in",
        "device_hit",
        "finding",
        "hit",
        "hit_tokens",
        "in_line_since",
        "is_being_read",
        "memory_hit",
        "mismatched",
        "request",
        "started_at",
        "tier_wait",
    )

    def __init__(self, request: Any, cache: ScopedCache, *, caching: bool) -> None:
        """Takes the stamp off `request`. One without a stamp runs, but neither reads nor fills the cache."""
        headers = dict(request.trace_headers or ())
        decoded = wire.decode_stamp(request.cache_salt, headers.pop(wire.STAMP_HEADER, None))
        request.trace_headers = headers or None
        stamp, ticket, width = decoded or (_NOBODY, 0, 0)
        # A resumable request rewrites its own prompt, which nothing here follows.
        if request.resumable or not caching:
            stamp = replace(_NOBODY if request.resumable else stamp, bypass=True)
        if stamp.bypass or stamp.warms:
            stamp = replace(stamp, salt=secrets.token_hex(16))
            request.cache_salt = wire.SALT_MARK + stamp.salt
            request.block_hashes.clear()
            request.update_block_hashes()
        super().__init__(
            stamp,
            cache.account(stamp.scope),
            prompt_tokens=request.num_prompt_tokens,
            ticket=ticket,
            width=width,
        )
        self.request = request
        self.finding: Finding | None = None
        self.arrived_at = self.in_line_since = self.started_at = 0.0
        self.arrived_in = 0
        """The scheduler's step."""
        self.hit: Any = None
        """The blocks that its last lookup found."""
        self.hit_tokens = 0
        self.device_hit = self.memory_hit = UNLIMITED
        """The tokens that it would have hit without a tier, and without the disk, once those have helped."""
        self.tier_wait = 0.0
        """The seconds for which it was passed over for a tier. They count as prefill, and not as queued."""
        self.is_being_read = False
        """From disk."""
        self.mismatched = False
        self._public: list[Node] = []
        self._public_version = -1

    @property
    def lora(self) -> str:
        lora = self.request.lora_request
        return "" if lora is None else str(lora.lora_name)

    def from_tiers(self, matched: int) -> tuple[int, int]:
        """How many of those tokens came from memory, and from disk."""
        restored = max(matched - self.device_hit, 0)
        from_disk = min(max(matched - self.memory_hit, 0), restored)
        return restored - from_disk, from_disk

    def public_path(self, prefixes: PublicPrefixes) -> list[Node]:
        """The pinned public blocks with which its prompt starts."""
        if self._public_version != prefixes.version:
            self._public_version = prefixes.version
            self._public = []
            # A warming request computes all of its prefix, since only that can add a checkpoint to it.
            if prefixes and not (self.stamp.bypass or self.stamp.warms):
                revision = self.stamp.adapter_revision
                self._public = prefixes.match(self.plain_tokens(), adapter_revision=revision, lora=self.lora)
            self.public_blocks = len(self._public)
        return self._public

    def plain_tokens(self) -> Any:
        """The start of the prompt that its token ids describe in full: up to any media, and no embeddings."""
        request = self.request
        if request.prompt_embeds is not None or request.prompt_token_ids is None:
            return ()
        if request.mm_features:
            return request.prompt_token_ids[: min(item.mm_position.offset for item in request.mm_features)]
        return request.prompt_token_ids
