"""The Grafana dashboard. Its first screen answers "why did the hit rate drop?"; the rest say for whom."""

from manifests.grafana import Json, annotation, graph, heading, lay_out, number, table, variable

_CACHE = 'namespace=~"$namespace", cache_namespace=~"$cache_namespace"'
_TENANT = f'{_CACHE}, tenant=~"$tenant"'
_EACH = "namespace, cache_namespace"
_NAME = "{{namespace}}/{{cache_namespace}}"
_REASON_COLORS = {
    "reused, private": "green",
    "reused, public": "dark-green",
    "complete": "light-green",
    "cold": "blue",
    "diverged": "yellow",
    "evicted": "red",
    "expired": "dark-blue",
    "rotated": "purple",
    "adapter-changed": "orange",
    "bypassed": "gray",
}


def dashboard() -> Json:
    return {
        "uid": "kvscope",
        "title": "kvscope",
        "tags": ["kvscope", "vllm"],
        "schemaVersion": 39,
        "graphTooltip": 1,
        "refresh": "1m",
        "time": {"from": "now-6h", "to": "now"},
        "templating": {
            "list": [
                {"type": "datasource", "name": "datasource", "query": "prometheus"},
                variable("namespace", of="kvscope_cache_namespace_version"),
                variable("cache_namespace", of='kvscope_cache_namespace_version{namespace=~"$namespace"}'),
                variable("tenant", of=f"kvscope_requests_total{{{_CACHE}}}"),
            ]
        },
        "annotations": {"list": _annotations()},
        "panels": list(lay_out([_headline(), *_reuse(), *_budgets(), *_tiers(), *_router(), *_control()])),
    }


def _rate(counter: str, by: str = "", *, where: str = _TENANT) -> str:
    return f"sum by ({by}) (rate(kvscope_{counter}_total{{{where}}}[$__rate_interval]))"


def _sum(gauge: str, by: str = "") -> str:
    return f"sum by ({by}) (kvscope_{gauge}{{{_CACHE}}})"


def _hit_rate(by: str = "") -> str:
    reused = _rate("reused_tokens", by)
    return f"{reused} / ({reused} + {_rate('recomputed_tokens', by)})"


def _against(bound: str) -> str:
    held = _sum("scope_blocks", f"{_EACH}, pod, rank, scope")
    budget = f'kvscope_scope_budget_blocks{{{_CACHE}, bound="{bound}"}} > 0'
    return f"topk(10, max by ({_EACH}, scope) ({held} / on ({_EACH}, pod, rank, scope) ({budget})))"


def _pods(state: str) -> str:
    return f'sum(max by ({_EACH}) (kvscope_cache_namespace_pods{{{_CACHE}, state="{state}"}}))'


def _annotations() -> list[Json]:
    info = f"kvscope_engine_info{{{_CACHE}}}"
    return [
        annotation(
            "New version",
            f"changes(kvscope_cache_namespace_version{{{_CACHE}}}[$__rate_interval]) > 0",
            text=_NAME,
            color="red",
        ),
        annotation(
            "Pod started",
            f"{info} unless on (namespace, pod) {info} offset $__interval",
            text="{{pod}}, version {{version}}, {{model_revision}}",
            color="blue",
        ),
        annotation(
            "Rotation",
            f"{_rate('rotations', f'{_EACH}, cause', where=_CACHE)} > 0",
            text=_NAME + ": {{cause}}",
            color="purple",
        ),
        annotation(
            "New adapter", f"{_rate('adapter_swaps', _EACH, where=_CACHE)} > 0", text=_NAME, color="orange"
        ),
    ]


def _headline() -> list[Json]:
    return [
        number(
            "Hit rate now", "The share of prompt tokens that were reused.", _hit_rate(), unit="percentunit"
        ),
        number(
            "Prefill saved",
            "In the chosen period. An estimate: reused tokens at each pod's recent prefill speed.",
            f"sum(increase(kvscope_prefill_saved_estimate_seconds_total{{{_TENANT}}}[$__range]))",
            unit="s",
        ),
        number(
            "Pods behind on policy",
            "Ready pods that have not confirmed the newest policy.",
            f"{_pods('ready')} - {_pods('enforcing')}",
            alarm=True,
        ),
        number(
            "Owner mismatches",
            "Hits refused because their blocks had another owner. Anything but zero is a bug.",
            _sum("owner_mismatches_total"),
            alarm=True,
        ),
    ]


def _reuse() -> list[list[Json]]:
    return [
        [
            graph(
                "Hit rate",
                "Vertical lines mark new versions, new pods, rotations and new adapter revisions.",
                {_NAME: _hit_rate(_EACH)},
                unit="percentunit",
            ),
            graph(
                "Prompt tokens: reused, or why not",
                "When the hit rate drops, the band that grows is the cause.",
                {
                    "reused, {{source}}": _rate("reused_tokens", "source"),
                    "{{reason}}": _rate("recomputed_tokens", "reason"),
                },
                stacking="percent",
                colors=_REASON_COLORS,
            ),
        ],
        [
            graph(
                "Who misses, and why",
                "The ten largest sources of recomputed tokens, per second.",
                {"{{tenant}}: {{reason}}": f"topk(10, {_rate('recomputed_tokens', 'tenant, reason')})"},
            ),
            graph(
                "Evicted, then asked for again",
                "Tokens per second. pressure: the pool is full. limit: the scope is at its own limit. "
                "breach: running requests took guaranteed blocks.",
                {"{{cause}}": _rate("evicted_requested_tokens", "cause")},
                stacking="normal",
            ),
            graph(
                "Prefill spent and saved",
                "Seconds per second. The saving is an estimate.",
                {"spent": _rate("prefill_seconds"), "saved": _rate("prefill_saved_estimate_seconds")},
            ),
        ],
        [
            graph(
                "Hit rate of the busiest tenants",
                "The ten with the most requests.",
                {"{{tenant}}": f"{_hit_rate('tenant')} and topk(10, {_rate('requests', 'tenant')})"},
                unit="percentunit",
            ),
            graph(
                "Requests by reason",
                "Why matching stopped.",
                {"{{reason}}": _rate("requests", "reason")},
                unit="reqps",
                stacking="normal",
                colors=_REASON_COLORS,
            ),
        ],
    ]


def _budgets() -> list[list[Json]]:
    pool = _sum("cache_blocks")
    running = f"sum by (namespace, pod, engine) (vllm:num_requests_running{{{_CACHE}}})"
    return [
        [heading("Occupancy and budgets")],
        [
            graph(
                "Pool",
                "The share of all pods' blocks that is in use. A cache in steady use is always full.",
                {
                    "public": f"{_sum('public_blocks')} / {pool}",
                    "{{state}}": f"{_sum('scope_blocks', 'state')} / scalar({pool})",
                },
                unit="percentunit",
                stacking="normal",
            ),
            graph(
                "Running requests in each pool",
                "A pool is a pod's, a group's or a data-parallel rank's. One that stays above the rest has "
                "the busiest conversations.",
                {"{{pod}}, rank {{engine}}": f"topk(10, {running})"},
            ),
            graph(
                "Occupancy against limit",
                "In each scope's fullest pool. At 100% a scope evicts its own blocks, and its requests wait.",
                {"{{scope}}": _against("limit")},
                unit="percentunit",
            ),
            graph(
                "Occupancy against guarantee",
                "In each scope's fullest pool. Other scopes may evict what is above 100%.",
                {"{{scope}}": _against("guaranteed")},
                unit="percentunit",
            ),
        ],
        [
            graph(
                "Waiting requests",
                "Waiting for the engine calls for more pods; waiting for a budget, for a higher limit.",
                {
                    "for the engine": f"sum(vllm:num_requests_waiting{{{_CACHE}}})",
                    "for a budget": _sum("scope_waiting_requests"),
                },
            ),
            graph(
                "Time spent queued",
                "Seconds waited per second, which is how many calls wait. For engine-full, raise the "
                "tenant's weight or add pods; otherwise raise its budget.",
                {"{{tenant}}: {{cause}}": f"topk(10, {_rate('queued_seconds', 'tenant, cause')})"},
            ),
            graph(
                "Guaranteed blocks lost",
                "Per second, to running requests.",
                {"{{scope}}": f"topk(10, {_rate('guarantee_breached_blocks', 'scope', where=_CACHE)})"},
            ),
            graph(
                "Refused requests",
                "By the error's code.",
                {"{{code}}": _rate("refusals", "code", where=_CACHE)},
                unit="reqps",
            ),
        ],
    ]


def _tiers() -> list[list[Json]]:
    pool = f"{_EACH}, pod, rank"
    # Ranks and pods that share a disk all report the whole of it, so pools are never summed.
    full = f"{_sum('tier_scope_blocks', f'{pool}, tier')} / {_sum('tier_blocks', f'{pool}, tier')}"
    size = _sum("cache_block_size_tokens", pool)
    held = f"kvscope_tier_scope_blocks{{{_CACHE}}} * on ({pool}) group_left {size}"
    return [
        [heading("Tiers")],
        [
            graph(
                "Reused tokens by tier",
                "Per second. Memory served what the device alone would have missed, and the disk what both "
                "would have.",
                {
                    "device": f"{_rate('reused_tokens')} - {_rate('tier_reused_tokens')}",
                    "{{tier}}": _rate("tier_reused_tokens", "tier"),
                },
                stacking="normal",
            ),
            graph(
                "Tiers in use",
                "The share that is held, in the fullest pool. One that never fills could be smaller.",
                {_NAME + " {{tier}}": f"max by ({_EACH}, tier) ({full})"},
                unit="percentunit",
            ),
            graph(
                "Tokens held in tiers",
                "The ten largest holders, each in its fullest pool.",
                {"{{scope}}: {{tier}}": f"topk(10, max by ({_EACH}, scope, tier) ({held}))"},
            ),
            graph(
                "Disk failures",
                "Per second; each is a miss. Some missing files are normal where pods share a claim.",
                {"{{cause}}": _rate("disk_failures", "cause", where=_CACHE)},
            ),
        ],
    ]


def _router() -> list[list[Json]]:
    answers = f'haproxy_frontend_http_responses_total{{{_CACHE}, proxy="callers"}}'
    reached = f'haproxy_backend_active_servers{{{_CACHE}, proxy="pods"}}'
    return [
        [heading("Router")],
        [
            graph(
                "Routed requests",
                "By what the router chose the pod. A request spills when its caller has overloaded that pod.",
                {"{{by}}": _rate("routed_requests", "by")},
                unit="reqps",
                stacking="normal",
            ),
            graph(
                "Router's answers",
                "Those of the pods, and its own 502 and 503, which no pod counts.",
                {"{{code}}": f"sum by (code) (rate({answers}[$__rate_interval]))"},
                unit="reqps",
                stacking="normal",
            ),
            graph(
                "Pods that the router reaches",
                "Routers that stay apart send one conversation to different pods.",
                {"{{pod}}": reached},
            ),
        ],
    ]


def _control() -> list[list[Json]]:
    notable = 'kvscope_resource_condition{namespace=~"$namespace", type!="Ready"}'
    return [
        [heading("Rollouts and policy")],
        [
            graph(
                "Pods by version",
                "Each version has a cache of its own.",
                {_NAME + " version {{version}}": _sum("engine_info", f"{_EACH}, version")},
                stacking="normal",
            ),
            graph(
                "Groups",
                "For engines that span several pods: 1 while all of a group's pods are Ready.",
                {"{{leader}}": f"min by (namespace, leader) (kvscope_group_pod_ready{{{_CACHE}}})"},
            ),
            table(
                "Conditions that need a look",
                "`kvscope status` gives each one's message and remedy.",
                f"max by (namespace, kind, name, type, reason) ({notable}) == 1",
            ),
        ],
    ]
