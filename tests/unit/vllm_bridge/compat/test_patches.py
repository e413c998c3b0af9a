from types import SimpleNamespace

import pytest

from kvscope_runtime.vllm_bridge.compat.hooks import Hook
from kvscope_runtime.vllm_bridge.compat.patches import DoesNotFit, Patches


class Pool:
    def take(self, count):
        return count


def hook(*patches, **fields):
    return Hook("test", "engine_core", "it works", patches=patches, **fields)


@pytest.mark.parametrize("target", ["pool.give", "pool.take(blocks)", "json:nothing", "no_module:x"])
def test_a_target_that_has_moved_stops_the_start_or_costs_a_feature(target):
    patches = Patches(pool=Pool())
    assert patches.fits(hook("pool.take(count)", "json:dumps(obj)", "+pool.new"))
    with pytest.raises(DoesNotFit, match=target.partition("(")[0]):
        patches.fits(hook(target))
    assert not patches.fits(hook(target, features=("budgets",)))
    assert [each.features for each in patches.missing()] == [("budgets",)]


def test_a_patch_is_missing_until_it_fires_and_then_costs_nothing():
    def doubled(count):
        return 2 * stock(count)

    patches, pool = Patches(), Pool()
    stock = patches.wrap(hook("pool.take", fires_on={"take": "hit"}), pool, "take", doubled)
    assert patches.missing([]) == []
    assert [each.problem for each in patches.missing(["hit"])] == ["vLLM did not call `take`"]
    assert (pool.take(1), pool.take, patches.missing(["hit"])) == (2, doubled, [])
    patches.undo()
    assert (pool.take(1), vars(pool)) == (1, {})


def test_a_patch_over_another_keeps_both():
    patches, owner, listed = Patches(), SimpleNamespace(take=lambda: "stock"), hook("pool.take")
    first = patches.wrap(listed, owner, "take", lambda: f"one {first()}")
    second = patches.wrap(listed, owner, "take", lambda: f"two {second()}")
    assert [owner.take(), owner.take()] == ["two one stock"] * 2


def test_nothing_is_patched_that_the_registry_does_not_list():
    with pytest.raises(LookupError, match="add take"):
        Patches().wrap(hook("pool.give"), Pool(), "take")
