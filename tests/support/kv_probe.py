"""A user's own worker extension, by which tests read the live engine's KV tensors."""

import os
import threading
from pathlib import Path

FLAGS = {"worker-extension-cls": f"{__name__}.Probe"}
_PIPE = "kv-probe"


class Probe:
    def __setattr__(self, name, value):
        object.__setattr__(self, name, value)
        pipe = Path(os.environ["TMPDIR"], _PIPE)
        if name == "model_runner" and not pipe.exists():
            os.mkfifo(pipe)
            threading.Thread(target=_serve, args=(self, pipe), daemon=True).start()


def _serve(worker, pipe):
    import torch

    while True:
        with pipe.open("wb") as reader:
            pipe.unlink()  # Or this reader could be served twice.
            os.mkfifo(pipe)
            cache = worker.model_runner.kv_caches[0]
            whole = torch.empty(0, dtype=torch.uint8, device=cache.device).set_(cache.untyped_storage())
            reader.write(whole.cpu().numpy().tobytes())


def kv_bytes(pod):
    """The one allocation in which vLLM keeps all layers."""
    return (pod.folder / "tmp" / _PIPE).read_bytes()
