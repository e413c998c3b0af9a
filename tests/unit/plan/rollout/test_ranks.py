"""Data-parallel ranks in the plan and in `validate`."""

import pytest

from kvscope.sandbox.resources import resource
from tests.support.cli import as_stream, kvscope


def engine_of(sim):
    return sim.template()["spec"]["containers"][0]


def test_ranks_are_a_flag_that_an_older_runtime_refuses_and_one_rank_adds_nothing(sim):
    sim.serve("a")
    assert not any("data-parallel" in arg or "ranks" in arg for arg in engine_of(sim)["args"])
    engine = {"dataParallelSize": 2, "args": ["--enable-expert-parallel"]}
    sim.patch(
        "CacheNamespace", "chat", spec={"engine": engine, "resources": {"limits": {"nvidia.com/gpu": 2}}}
    )
    sim.settle()
    wanted = {"--data-parallel-size=2", "--enable-expert-parallel", "--needs-kvscope-feature=ranks"}
    assert wanted <= set(engine_of(sim)["args"])


def test_with_too_few_gpus_the_old_version_keeps_serving(sim):
    sim.serve("a", resources={"limits": {"nvidia.com/gpu": 1}})
    before = sim.template()
    sim.patch("CacheNamespace", "chat", spec={"engine": {"dataParallelSize": 2}})
    sim.settle()
    assert sim.template() == before
    assert "set nvidia.com/gpu to 2, not 1" in str(sim.status("CacheNamespace", "chat", "Stalled"))


@pytest.mark.parametrize(
    ("engine", "gpus", "cause"),
    [
        ({"tensorParallelSize": 4}, {"nvidia.com/gpu": "8"}, None),
        ({"args": ["--enable-expert-parallel", "--data-parallel-backend=mp"]}, {}, None),
        ({"dataParallelSize": 1, "tensorParallelSize": 8, "nodes": 2}, {"nvidia.com/gpu": 4}, None),
        ({"dataParallelSize": 1, "tensorParallelSize": 8, "nodes": 2}, {"nvidia.com/gpu": 2}, "over 2 nodes"),
        (
            {"tensorParallelSize": 4},
            {"amd.com/gpu": 4},
            "to 8, not 4: that is dataParallelSize 2 times tensor",
        ),
        ({"pipelineParallelSize": 2}, {"nvidia.com/gpu": 2}, "set nvidia.com/gpu to 4"),
        ({"nodes": 2, "pipelineParallelSize": 2}, {"nvidia.com/gpu": 2}, None),
        ({"nodes": 2, "tensorParallelSize": 4}, {"nvidia.com/gpu": 2}, "set nvidia.com/gpu to 4"),
        ({"nodes": 4, "pipelineParallelSize": 2}, {}, "each pod holds whole ranks"),
        ({"args": ["--data_parallel_size", "1"]}, {}, "contradicts"),
        ({"args": ["--data-parallel-addr=10.0.0.1"]}, {}, "where ranks meet"),
        ({"args": ["--master-addr=10.0.0.1"]}, {}, "where ranks meet"),
        ({"args": ["--data-parallel-backend=ray"]}, {}, "processes of the pod"),
        ({"env": [{"name": "VLLM_DP_MASTER_IP", "value": "10.0.0.1"}]}, {}, "remove VLLM_DP_MASTER_IP"),
    ],
)
def test_validate_refuses_what_ranks_cannot_run_with(engine, gpus, cause):
    spec = {"engine": {"dataParallelSize": 2} | engine, "resources": {"limits": gpus}}
    cache = resource("CacheNamespace", "chat", modelRef={"name": "base"}, **spec)
    result = kvscope("validate", "-f", "-", stdin=as_stream(cache), code=1 if cause else 0)
    assert (cause or "") in " ".join(result.output.split())
