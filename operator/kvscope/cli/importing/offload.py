"""vLLM's own offloading becomes tiers. No other connector is known to keep tenants apart."""

from typing import Any

from kvscope.cli.errors import NO, CliError
from kvscope.cli.importing.arguments import Arguments, parsed
from kvscope.cli.importing.objects import Objects

_NATIVE = ("OffloadingConnector", "SimpleCPUOffloadConnector")
_DISK_TO_MEMORY = 4
_INSTEAD = "for host memory or a disk, set cache.offload"


def quantity(what: str, amount: Any, unit: int = 1) -> int | str:
    amount = parsed(amount) if isinstance(amount, str) else amount
    if not isinstance(amount, int | float) or not 0 <= amount * unit < 1 << 63:
        raise CliError(f"{what} is not a size; give a number", code=NO)
    size = int(amount * unit)
    units = (("Gi", 1 << 30), ("Mi", 1 << 20), ("G", 10**9), ("M", 10**6))
    return next((f"{size // each}{name}" for name, each in units if size and size % each == 0), size)


def add_tiers(objects: Objects, flags: Arguments) -> None:
    _add_connector(objects, flags.mapping("kv-transfer-config"))
    size, backend = flags.value("kv-offloading-size"), flags.value("kv-offloading-backend")
    if size is not None and parsed(size):
        objects.set("cache.offload.memory", quantity("--kv-offloading-size", size, 1 << 30))
    if backend not in (None, "native"):
        reason = "kvscope offloads by its own tiers, in which state keeps its scope"
        objects.server.note("left out", "--kv-offloading-backend", reason)


def _add_connector(objects: Objects, config: dict[str, Any]) -> None:
    connector, extra = config.get("kv_connector"), config.get("kv_connector_extra_config")
    extra = dict(extra) if isinstance(extra, dict) else {}
    if connector == "MultiConnector":
        for inner in _mappings(extra.get("connectors")):
            _add_connector(objects, inner)
    elif connector in _NATIVE:
        _add_native(objects, extra)
    elif config:
        objects.server.note(
            "left out",
            f"--kv-transfer-config ({connector})",
            f"state would pass around the gate, so each pod does its own prefill; {_INSTEAD}",
        )


def _add_native(objects: Objects, extra: dict[str, Any]) -> None:
    note = objects.server.note
    ranks = [objects.get(f"engine.{name}ParallelSize", 1) for name in ("tensor", "pipeline", "data")]
    tensor, pipeline, data = (rank if isinstance(rank, int) else 1 for rank in ranks)
    key = "cpu_bytes_to_use_per_rank" if "cpu_bytes_to_use_per_rank" in extra else "cpu_bytes_to_use"
    if key not in extra:
        note("left out", "--kv-transfer-config", f"it has no {key}; {_INSTEAD}")
        return
    # vLLM's size is for one data-parallel rank, and kvscope's for the pod.
    size, times = extra.pop(key), data * (tensor * pipeline if key.endswith("rank") else 1)
    objects.set("cache.offload.memory", quantity(key, size, times))
    extra.pop("spec_name", None)
    for tier in _mappings(extra.pop("secondary_tiers", None)):
        if not str(tier.get("type")).startswith("fs"):
            note("left out", f"the offloading tier {tier.get('type')}", "kvscope has host memory and a disk")
            continue
        objects.set("cache.offload.disk.size", quantity(key, size, times * _DISK_TO_MEMORY))
        note(
            "check",
            "cache.offload.disk.size",
            f"vLLM's disk has no bound; this is {_DISK_TO_MEMORY} x memory",
        )
        volume, _ = objects.server.mounted(str(tier.get("root_dir"))) or ({}, "")
        if claim := volume.get("persistentVolumeClaim"):
            objects.set("cache.offload.disk.claimName", claim.get("claimName"))
        extra |= {name: None for name in tier if name not in ("type", "root_dir")}
    if extra:
        note("left out", f"{', '.join(extra)} in --kv-transfer-config", "kvscope runs the tiers itself")


def _mappings(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
