"""`kvscope explain` and `top`, on the logs and metrics of a live engine."""

from tests.e2e.site import CACHE, new_prompt
from tests.support.cli import Plugin
from tests.support.waiting import eventually


def test_explain_tells_a_miss_a_hit_and_a_rotation_apart(site):
    cli, (tenant,), prompt = Plugin(site.kubectl), site.admitted(1), new_prompt()
    miss, hit = site.ask(tenant, prompt), site.ask(tenant, prompt)
    cli("rotate", f"tenant/{tenant}")
    rotated = site.ask(tenant, prompt)
    for answer, start, why in [
        (miss, "Miss: all 257 prompt tokens", f"had seen no prompt of tenant/{tenant}"),
        (hit, "Hit: 256 of 257 prompt tokens", "whole blocks of 32 tokens"),
        (rotated, "Miss: all 257 prompt tokens", "has been retired since"),
    ]:
        text = eventually(lambda answer=answer: cli("explain", answer.request_id).stdout, timeout=30)
        assert text.startswith(start)
        assert why in " ".join(text.split())
    assert "no record of request" in cli("explain", "never-sent", code=1).stderr


def test_top_shows_reuse_and_occupancy_of_a_key_made_by_the_plugin(site):
    cli, prompt = Plugin(site.kubectl), new_prompt()
    (tenant,) = site.admitted(1, budget={"guaranteed": 512, "limit": 2048})
    site.keys[tenant] = cli("key", "create", tenant).stdout.strip()
    assert [site.ask(tenant, prompt).cached for _ in range(2)] == [0, 256]

    def shown():
        (cache,) = cli.json("top", CACHE)["cacheNamespaces"]
        (usage,) = (each for each in cache["tenants"] if each["tenant"] == tenant)
        assert (usage["requests"], usage["promptTokens"], usage["reusedTokens"]) == (2, 514, 256)
        idle = {"waitingRequests": 0, "queuedRequests": 0}
        assert usage["occupancy"] == {"held": 256, "guaranteed": 512, "limit": 2048} | idle
        return True

    eventually(shown, timeout=30)
    assert any(row.split()[:4] == [tenant, "own", "2", "49%"] for row in cli("top").stdout.splitlines())
