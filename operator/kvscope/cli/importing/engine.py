"""The engine's fields, flags, variables and devices, by the table of flags."""

import json
import math
import re

from kvscope.api.engine import release_of
from kvscope.cli.importing import credentials
from kvscope.cli.importing.arguments import Arguments, Flag, parsed
from kvscope.cli.importing.gaps import gap_in, unknown
from kvscope.cli.importing.objects import Objects
from kvscope.cli.importing.offload import quantity
from kvscope.plan.core.world import Manifest
from kvscope_runtime.contract import engine_options as options
from kvscope_runtime.contract import engine_releases as releases
from kvscope_runtime.contract.pod import SERVING_PORT

NVIDIA = "nvidia.com/gpu"
_DEVICES = {
    r"cpu\b|VLLM_CPU_": "none",
    r"rocm|HIP_VISIBLE|ROCR_VISIBLE|VLLM_ROCM": "amd.com/gpu",
    r"\btpu": "google.com/tpu",
    r"xpu": "gpu.intel.com/xe",
    r"(?i)ascend": "huawei.com/Ascend910",
    r"gaudi|habana|PT_HPU_": "habana.ai/gaudi",
}
_GPUS_IN_A_NODE = 8
_PROXIES = ("HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY")


def add_image(objects: Objects) -> None:
    image, note = objects.server.image, objects.server.note
    if not image:
        return
    if missing := gap_in(image):
        note("left out", "the image", unknown(missing))
    elif (release := release_of(image)) and releases.why_unsupported(release):
        note("left out", "the image", f"kvscope runs vLLM {releases.SUPPORTED}, so pods get the default one")
    else:
        objects.set("engine.image", image)
        if not release:
            note(
                "check", "the image", f"it must hold vLLM {releases.SUPPORTED}; pods roll when its tag moves"
            )


def add_fields(objects: Objects, flags: Arguments) -> None:
    for name, path in options.FIELDS.items():
        if (text := flags.value(name)) is None or text == "None":
            continue
        if name == "kv-cache-memory-bytes":
            objects.set(path, quantity(f"--{name}", text))
        elif name == "shutdown-timeout":
            objects.set(path, f"{text}s")
        else:
            objects.set(path, int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else text)
    if published := objects.server.ports.get(objects.get("service.port", SERVING_PORT)):
        objects.set("service.port", published)
    if objects.cache.get("service") == {"port": SERVING_PORT}:
        del objects.cache["service"]
    engine = objects.cache.setdefault("engine", {})
    if flags.values("enable-lora") is not None:
        engine.setdefault("maxLoras", 1)
    elif [engine.pop(name) for name in ("maxLoras", "maxCpuLoras", "maxLoraRank") if name in engine]:
        objects.server.note("left out", "the LoRA limits", "without --enable-lora, vLLM ignores them too")
    splits_experts = any(flag.name == "enable-expert-parallel" for flag in flags.rest)
    _spread_ranks(objects, parsed(flags.value("data-parallel-size-local") or "0"), together=splits_experts)


def _spread_ranks(objects: Objects, local: object, *, together: bool) -> None:
    """Ranks on different nodes become a replica for each, unless they must stay `together` in one group."""
    engine = objects.cache["engine"]
    data, nodes = engine.get("dataParallelSize", 1), engine.get("nodes", 1)
    if not (isinstance(data, int) and isinstance(nodes, int) and isinstance(local, int) and data > 1):
        return
    apart = data // local if 0 < local < data else math.gcd(data, nodes)
    if apart > 1 and together and nodes in (1, apart):
        engine["nodes"] = apart
    elif apart > 1:
        engine |= {"dataParallelSize": data // apart, "nodes": max(nodes // apart, 1)}
        objects.set("replicas", objects.get("replicas", 1) * apart)
        text = (
            f"ranks on different nodes became {apart} replicas; each must hold the model, with every expert"
        )
        objects.server.note("changed", "--data-parallel-size", text)


def add_flags(objects: Objects, flags: Arguments) -> None:
    """Those that nothing else has taken."""
    note = objects.server.note
    for flag in flags.rest:
        subject = flag.title
        if options.only_repeats(flag.name, flag.values):
            note("left out", subject, "kvscope sets it already")
        elif credentials.holds_one(flag):
            note("left out", subject, "it may hold a credential; add it to engine.args without that")
        elif reason := _reason(flag):
            note("left out", subject, f"it {reason}")
        elif not (flag.name.startswith("no-") and flag.name[3:] in options.NEVER_OFF):
            _check(objects, flag)
            objects.add_args(*flag.words())


def _reason(flag: Flag) -> str:
    plain = flag.name.removeprefix("no-")
    if plain != flag.name and options.flag(plain).reason and flag.name not in options.FLAGS:
        return "is off already"
    if flag.name == "distributed-executor-backend" and flag.values == ["ray"]:
        return "needs a Ray cluster; vLLM's own executor takes its place, over engine.nodes"
    return options.NOT_IMPORTED.get(plain) or options.flag(flag.name).reason


def _check(objects: Objects, flag: Flag) -> None:
    subject, text = flag.title, "".join(flag.values).strip()
    if flag.name in ("compilation-config", "attention-config"):
        for key in re.findall(r"\w+", f"{flag.key} {text}"):
            if key in options.GONE_KEYS:
                objects.server.note("to do", subject, f"vLLM no longer starts with {key}; take it out")
    if text[:1] in ("{", "\N{LEFT SINGLE QUOTATION MARK}", "'"):
        if not isinstance(value := parsed(text), dict):
            objects.server.note("check", subject, "its value is not JSON, so vLLM may refuse it")
        elif "\n" in text:
            flag.values = [json.dumps(value)]
    elif flag.name == "limit-mm-per-prompt" and re.fullmatch(r"\w+=[0-9]{1,9}(,\w+=[0-9]{1,9})*", text):
        flag.values = [json.dumps({kind: int(most) for kind, most in re.findall(r"(\w+)=(\d+)", text)})]
        objects.server.note("changed", subject, "vLLM now takes it only as JSON")
    elif flag.name in options.PATH_FLAGS and text not in ("auto", "vllm"):
        objects.server.note("check", subject, f"{text} must be in the image, or among the Model's files")
    elif text.startswith(("/", "~/", "./")) and options.flag(flag.name).verdict != "harmless":
        objects.server.note("check", subject, f"{text} must be in the image, and only /tmp is writable")


def add_variables(objects: Objects) -> None:
    note = objects.server.note
    kept: list[Manifest] = []
    for name, value in objects.server.env.items():
        option = options.variable(name)
        if reason := options.NOT_IMPORTED.get(name) or option.reason:
            note("left out", name, f"it {reason}")
        elif name.startswith("KVSCOPE_") or not re.fullmatch(r"[A-Za-z_]\w{0,127}", name, re.ASCII):
            note("left out", name, "engine.env takes no such name")
        elif isinstance(value, str) and (missing := gap_in(value)):
            note("left out", name, unknown(missing))
        elif not isinstance(value, str) and option.verdict != "harmless":
            note("left out", name, f"valueFrom could change the computation unseen; give --env {name}=VALUE")
        else:
            kept.append({"name": name, "value" if isinstance(value, str) else "valueFrom": value})
    if kept:
        objects.set("engine.env", kept)
    # It is the fetcher that downloads now.
    if proxies := {v["name"].upper(): v for v in kept if v["name"].upper() in _PROXIES}:
        objects.set("runtime.env", [variable | {"name": name} for name, variable in proxies.items()])


def add_devices(objects: Objects, flags: Arguments, accelerator: str | None) -> None:
    """A workload's own `resources` stand."""
    server = objects.server
    if "resources" in objects.cache and accelerator is None:
        return
    signs = " ".join((server.image or "", *server.env))
    device = accelerator or next((name for sign, name in _DEVICES.items() if re.search(sign, signs)), NVIDIA)
    if device != NVIDIA and not objects.get("engine.image"):
        server.note(
            "check", "engine.image", "the default image is for NVIDIA GPUs; name one for this hardware"
        )
    if device == "none":
        return
    sizes = [objects.get(f"engine.{name}ParallelSize", 1) for name in ("tensor", "pipeline", "data")]
    sizes += [parsed("".join(f.values)) for f in flags.rest if f.name == "prefill-context-parallel-size"]
    if all(isinstance(size, int) and size > 0 for size in (*sizes, objects.get("engine.nodes", 1))):
        count = math.ceil(math.prod(sizes) / objects.get("engine.nodes", 1))
        objects.cache.setdefault("resources", {}).setdefault("limits", {})[device] = count
        if count > _GPUS_IN_A_NODE:
            server.note("check", "resources", f"each pod asks for {count} GPUs; engine.nodes spreads them")
