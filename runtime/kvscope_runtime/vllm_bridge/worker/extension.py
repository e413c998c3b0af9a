"""kvscope's way into each worker: vLLM adds `Extension` to its worker's class, before it loads the model."""

import os
import pkgutil
from typing import Any

from vllm.distributed import get_pp_group

from kvscope_runtime.contract.pod import ENV_LEADER
from kvscope_runtime.gate.lifecycle import failures
from kvscope_runtime.gate.sync.adapter_reach import REHEARSALS
from kvscope_runtime.vllm_bridge.compat import hooks, releases, stores, wire
from kvscope_runtime.vllm_bridge.compat.patches import Patches
from kvscope_runtime.vllm_bridge.worker import cpu_conv, cpu_lora, cpu_stages
from kvscope_runtime.vllm_bridge.worker.logits import AdapterLogits
from kvscope_runtime.vllm_bridge.worker.rehearsal import Rehearser
from kvscope_runtime.vllm_bridge.worker.zeroing import Zeroer

_patches = Patches()
if releases.mixes_up_adapters():
    cpu_lora.mend(_patches)
_store_patches = Patches()
stores.keep_on_loopback(hooks.EXPERT_STORE, _store_patches)

# vLLM takes one extension, so the user's own becomes the base of this one.
_theirs = os.environ.get(wire.ENV_USER_EXTENSION)
_Base: Any = pkgutil.resolve_name(_theirs) if _theirs else object


def _copies(runner: Any) -> Any:
    from kvscope_runtime.vllm_bridge.worker import copies  # Only tiers need vLLM's offloading to fit.

    return copies.attach(runner, _patches)


class Extension(_Base):  # type: ignore[misc]
    def kvscope_attach(self) -> None:
        runner = _patches.roots["runner"] = self.model_runner
        self.kvscope_zeroer = Zeroer(
            runner, _patches, _copies(runner) if self.vllm_config.kv_transfer_config else None
        )
        cpu_conv.mend(_patches)
        cpu_stages.mend(runner, _patches)
        samples = runner.model_config.runner_type == "generate" and get_pp_group().is_last_rank
        if runner.lora_config and samples:
            AdapterLogits(runner, _patches)
        if runner.lora_config:
            self.kvscope_rehearser = Rehearser(runner, _patches)

    def kvscope_missing_hooks(self) -> bytes:
        self.kvscope_zeroer.prove()
        if self.model_runner.lora_config:
            self.kvscope_rehearser.prove()
        if releases.mixes_up_adapters():
            cpu_lora.prove(_patches)
        if ENV_LEADER in os.environ:  # The self-test ends here, and nothing else tells a worker pod.
            failures.stop_quoting()
        # Without experts, vLLM tells each rank that it is the only one, and their workers never meet.
        meeting = _store_patches.missing(()) if self.parallel_config.data_parallel_size > 1 else []
        return wire.HOOKS.dump_json([*_patches.missing(()), *meeting])

    def kvscope_rehearse(self, folder: str, tokens: int) -> bytes:
        return REHEARSALS.dump_json(self.kvscope_rehearser.rehearse(folder, tokens=tokens))

    def kvscope_settle(self) -> None:
        self.kvscope_zeroer.settle()
