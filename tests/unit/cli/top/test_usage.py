import pytest

from kvscope.api.sharing_policy import SharingPolicy
from kvscope.cli.top.scraping import Scrape, parse
from kvscope.cli.top.usage import Occupancy, draw, usage_of
from kvscope.plan.access.sharing import Circle, Sharing
from kvscope.sandbox.resources import policy

POLICY = SharingPolicy.model_validate(policy("p", cache="c", tenantSelector={}, budget={"limit": "50%"}))
SHARING = Sharing(
    circles={"tenant/a": Circle("Tenant", POLICY), "tenant/idle": Circle("Tenant", POLICY)},
    scope_of={"a": "tenant/a", "idle": "tenant/idle"},
)


def pod(*, requests, blocks=0):
    return parse(f"""
vllm:num_requests_running 0
kvscope_cache_blocks 100
kvscope_cache_block_size_tokens 32
kvscope_requests_total{{tenant="a",adapter="",reason="evicted"}} {requests}
kvscope_reused_tokens_total{{tenant="a",adapter="",source="private"}} {requests * 50}
kvscope_reused_tokens_total{{tenant="a",adapter="s",source="public"}} {requests * 25}
kvscope_recomputed_tokens_total{{tenant="a",adapter="",reason="evicted"}} {requests * 25}
kvscope_queued_seconds_total{{tenant="a",adapter="",cause="engine-full"}} {requests * 0.25}
kvscope_scope_queued_requests{{scope="tenant/a"}} 1
kvscope_scope_blocks{{scope="tenant/a",state="idle"}} {blocks}
kvscope_scope_blocks{{scope="tenant/a",state="running"}} 5
kvscope_scope_budget_blocks{{scope="tenant/a",bound="limit"}} 50
""")


def test_traffic_adds_up_and_occupancy_is_the_fullest_pods():
    scrape = Scrape(pods={"one": pod(requests=1, blocks=10), "two": pod(requests=3, blocks=20)})
    usage = usage_of("c", SHARING, scrape, since=None)
    busy, idle = usage.tenants
    assert (busy.requests, busy.prompt_tokens, busy.reused_tokens, busy.public_tokens) == (4, 400, 300, 100)
    assert (busy.occupancy, idle.occupancy) == (Occupancy(800, None, 1600, 0, 2), Occupancy(limit=1600))
    row = " ".join(draw(usage)[2].plain.split())
    assert row == "a own 4 75% evicted 0.25s engine-full 800 - 1,600 █████░░░░░ 50%, 2 waiting"


@pytest.mark.parametrize(
    ("never", "before", "reused", "is_flagged"),
    [(19, 1, 0, True), (19, 0, 0, False), (18, 2, 0, False), (20, 0, 1000, False)],
)
def test_a_tenant_whose_opening_never_repeats_is_flagged(never, before, reused, is_flagged):
    page = parse(f"""
kvscope_openings_total{{tenant="a",adapter="",seen="never"}} {never}
kvscope_openings_total{{tenant="a",adapter="",seen="before"}} {before}
kvscope_prefix_breaks_total{{tenant="a",adapter="",part="system",change="start"}} 17
kvscope_prefix_breaks_total{{tenant="a",adapter="",part="tools",change="order"}} 1
kvscope_reused_tokens_total{{tenant="a",adapter="",source="private"}} {reused}
kvscope_recomputed_tokens_total{{tenant="a",adapter="",reason="cold"}} 1000
""")
    usage = usage_of("c", SHARING, Scrape(pods={"one": page}), since=None)
    assert [tenant.opening_never_repeats for tenant in usage.tenants] == [is_flagged, False]
    flag = "! a's opening never repeats: mostly system, change=start; see kvscope explain"
    assert (draw(usage)[-1].plain == flag) == is_flagged


def test_a_window_survives_pods_that_restart_go_come_or_were_not_read():
    before = Scrape(
        0, {n: pod(requests=100) for n in ("steady", "restarted", "gone")}, {"unread": "timed out"}
    )
    counts = {"steady": 101, "restarted": 2, "new": 4, "unread": 500}
    now = Scrape(10, {name: pod(requests=count) for name, count in counts.items()})
    usage = usage_of("c", SHARING, now, since=before)
    assert (usage.window_seconds, usage.tenants[0].requests) == (10, 7)


def test_with_ranks_occupancy_is_the_fullest_ranks_and_traffic_is_counted_once():
    def of_rank(rank, blocks):
        return {
            (name, labels if "tenant" in dict(labels) else (("rank", rank), *labels)): value
            for (name, labels), value in pod(requests=4, blocks=blocks).items()
        }

    usage = usage_of("c", SHARING, Scrape(pods={"one": of_rank("0", 10) | of_rank("1", 45)}), since=None)
    assert (usage.tenants[0].requests, usage.tenants[0].occupancy) == (4, Occupancy(1600, None, 1600, 0, 2))
    assert "1 pod with 2 ranks of 3,200 tokens" in draw(usage)[0].plain


def test_it_says_how_the_router_placed_requests_and_how_many_went_past_it():
    routed = parse("""
kvscope_routed_requests_total{tenant="a",adapter="",by="opening"} 7
kvscope_routed_requests_total{tenant="a",adapter="",by="spilled"} 1
""")
    usage = usage_of("c", SHARING, Scrape(pods={"one": pod(requests=10) | routed}), since=None)
    assert draw(usage)[1].plain == "Router  70% by opening, 10% spilled, 20% went past it"


def test_what_tiers_served_adds_up_and_a_shared_disk_is_counted_once():
    def tiered(memory):
        return pod(requests=1) | parse(f"""
kvscope_tier_blocks{{tier="memory"}} 200
kvscope_tier_blocks{{tier="disk"}} 1000
kvscope_tier_scope_blocks{{tier="memory",scope="tenant/a"}} {memory}
kvscope_tier_scope_blocks{{tier="disk",scope="tenant/a"}} 100
kvscope_tier_scope_blocks{{tier="disk",scope="tenant/gone"}} 10
kvscope_tier_scope_budget_blocks{{tier="memory",scope="tenant/a",bound="limit"}} 50
kvscope_tier_reused_tokens_total{{tenant="a",adapter="",tier="memory"}} 32
kvscope_tier_reused_tokens_total{{tenant="a",adapter="",tier="disk"}} 5
""")

    usage = usage_of("c", SHARING, Scrape(pods={"one": tiered(10), "two": tiered(20)}), since=None)
    assert usage.tenants[0].reused_tokens == 150
    assert [" ".join(row.plain.split()) for row in draw(usage)[-3:]] == [
        "TIERS FROM MEMORY IN MEMORY FROM DISK ON DISK",
        "all tenants 64 640 of 6,400 10 3,520 of 32,000",
        "a 64 640 of 1,600 10 3,200",
    ]
