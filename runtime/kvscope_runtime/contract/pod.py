"""How a serving pod is put together, and what it reports on its admin port.

Every path reaches a container through a variable, so no runtime code depends on where a volume is mounted.
"""

from pathlib import Path
from typing import Literal

from kvscope_runtime.contract.encoding import Document
from kvscope_runtime.contract.features import FIRST_RELEASE

SERVING_PORT = 8000
ADMIN_PORT = 8001
GROUP_PORT = 8002
"""Where the leader of a group waits for its worker pods."""
WITHDRAW_SECONDS = 12
"""How long a leader is unready before it drains for a worker pod, so that its endpoints can follow."""

INSTALL_MODULE = "kvscope_runtime.fetch.install"
"""Copies the runtime package into the folder that it is given."""
FETCHER_MODULE = "kvscope_runtime.fetch"
"""Keeps the store equal to the fetch plan. With `--once` it fills the store, prunes it and exits."""
ENGINE_MODULE = "kvscope_runtime.vllm_bridge.launch"
"""Takes vLLM's flags, and adds the model, tokenizer, template, names, address and hooks itself."""
NEEDS_FLAG = "--needs-kvscope-feature"
"""Names a feature without which the pod must not start. A runtime from before this flag refuses it too."""

REFUSAL = "kvscope refuses to start: "
"""Opens the line in which the engine's container says why it exits."""

ENV_IDENTITY = "KVSCOPE_IDENTITY"
ENV_POD_NAME = "KVSCOPE_POD_NAME"
ENV_LISTEN_ADDRESS = "KVSCOPE_LISTEN_ADDRESS"
"""Optional; every address by default."""
ENV_POD_ADDRESS = "VLLM_HOST_IP"
"""In a group, the pod's own."""
ENV_LEADER = "KVSCOPE_LEADER"
"""Set in a worker pod: the name of its leader. Its own name ends in its rank."""
ENV_LEADER_ADDRESS = "KVSCOPE_LEADER_ADDRESS"
ENV_BUNDLE_DIR = "KVSCOPE_BUNDLE_DIR"
"""Holds `BUNDLE_KEY` in the engine and `FETCH_KEY` in the fetcher."""
ENV_STORE_DIR = "KVSCOPE_STORE_DIR"
"""The pod's own folder or a shared claim; read-only in the engine."""
ENV_STORE_HOLDER = "KVSCOPE_STORE_HOLDER"
"""Set when the store is a shared claim: the name (one per version) under which this plan holds content."""
ENV_STATE_DIR = "KVSCOPE_STATE_DIR"
"""The pod's own folder, where the fetcher leaves failures; read-only in the engine."""
ENV_CLAIMS_DIR = "KVSCOPE_CLAIMS_DIR"
"""In the fetcher: `pvc://claim/path` is at `<this>/claim/path`."""
ENV_MEMORY_TIER = "KVSCOPE_MEMORY_TIER_BYTES"
"""For this pod. Without it, the engine has no tier."""
ENV_DISK_TIER = "KVSCOPE_DISK_TIER_BYTES"
ENV_DISK_TIER_DIR = "KVSCOPE_DISK_TIER_DIR"
"""The pod's own folder, or the CacheNamespace's on a shared claim."""

BUNDLE_KEY = "bundle.json.gz"
FETCH_KEY = "fetch.json.gz"

STARTUP_PATH = "/startupz"
READY_PATH = "/readyz"
LIVE_PATH = "/livez"
METRICS_PATH = "/metrics"
STATUS_PATH = "/control/status"
"""GET, with the bundle's control token as bearer; answers a `PodReport` from the launcher's first moment.

`?serial=N` says that N is the newest bundle: a pod that enforces it restarts its `max_policy_age` clock.
`&wait=S` holds the answer for up to S seconds while the pod enforces an older one.
"""


def artifact_dir(store: Path, digest: str) -> Path:
    """Appears at once, by a rename, when every file in it has been verified."""
    return store / "artifacts" / digest.removeprefix("sha256:")


def failure_file(state: Path, digest: str) -> Path:
    """A `FetchFailure` as JSON."""
    return state / f"{digest.removeprefix('sha256:')}.json"


class Progress(Document):
    state: Literal["pending", "ready", "failed"]
    message: str = ""


class PodReport(Document):
    serial: int
    """The bundle that the gate enforces."""
    bundle_error: str | None = None
    """Why a newer bundle was not taken."""
    problem: str | None = None
    """What keeps the pod from starting or serving, with the remedy."""
    adapters: dict[str, Progress] = {}
    """By content digest."""
    overflowed: tuple[str, ...] = ()
    """The digests of those that have ended a request here, with numbers out of range."""
    erased: int | None = None
    """The newest bundle by which all retired state is overwritten. None without the feature `erasure`."""
    public_prefixes: dict[str, Progress] = {}
    blocks: int | None = None
    block_size: int | None = None
    most_tokens: int | None = None
    """See `CacheStats`."""
    tier_blocks: dict[str, int] = {}
    """By tier, as `blocks`."""
    key_misses: dict[str, float] = {}
    """For a key set of the bundle, when a token last named a key that it lacks."""
    guarantee_scale: float = 1.0
    """Below 1 when guarantees add up to more than the pool."""
    features: tuple[str, ...] = FIRST_RELEASE
    """Those that its runtime has."""
    disabled: dict[str, str] = {}
    """Those of them that are off for this model or this vLLM, each with the reason."""
    missing_hooks: tuple[str, ...] = ()
    """The hooks into vLLM that it runs without."""
    unreviewed: str | None = None
    """Set if its vLLM is newer than its runtime's tables, and says what is refused for that."""
