"""The alerts and the dashboard's annotations under promtool. tests/e2e/test_monitoring.py has live data."""

import json
import subprocess

import pytest
import yaml

from manifests.generate import CHART, ROOT
from tests.support.debian import debian_program
from tests.support.monitoring import DASHBOARD, interpolate

RULES = CHART / "files" / "alerts.yaml"
ALERTS = {
    rule["alert"]: rule
    for group in yaml.safe_load(RULES.read_text())["groups"]
    for rule in group["rules"]
    if "alert" in rule
}
CHAT = 'namespace="llm", cache_namespace="chat"'
POD = f'{CHAT}, pod="chat-1"'


def pods(ready, enforcing):
    return {
        f'kvscope_cache_namespace_pods{{{CHAT}, state="ready"}}': ready,
        f'kvscope_cache_namespace_pods{{{CHAT}, state="enforcing"}}': enforcing,
    }


def condition(kind, type_, reason, values):
    labels = f'kind="{kind}", namespace="llm", name="chat", type="{type_}", reason="{reason}"'
    return {f"kvscope_resource_condition{{{labels}}}": values}


def traffic(before, after, *, reason="evicted", tokens=60_000, pod="1x300"):
    """Reuse moves from one percentage to another at minute 200. A sample is a minute."""

    def counter(first, then):
        first, then = tokens * first // 100, tokens * then // 100
        return f"0+{first}x200 {first * 200 + then}+{then}x99"

    return {
        f'kvscope_reused_tokens_total{{{POD}, source="private"}}': counter(before, after),
        f'kvscope_recomputed_tokens_total{{{POD}, reason="cold"}}': counter(10, 10),
        f'kvscope_recomputed_tokens_total{{{POD}, reason="{reason}"}}': counter(90 - before, 90 - after),
        f"kvscope_engine_info{{{POD}}}": pod,
    }


def disk(cause, values):
    return {f'kvscope_disk_failures_total{{{POD}, cause="{cause}"}}': values}


ROLL = {f'kvscope_engine_info{{{CHAT}, pod="chat-2"}}': "_x199 1x100"}
RESTART = {f"kvscope_prefill_seconds_total{{{POD}}}": "0+1x199 0+1x100"}
BREACHED = f'kvscope_guarantee_breached_blocks_total{{{POD}, scope="tenant/a"}}'

# What happens, its series, the minute at which to look, and the one alert that then fires, if any.
CASES = [
    ("a mismatch", {f"kvscope_owner_mismatches_total{{{POD}}}": "0 1x90"}, 90, "KvscopeOwnerMismatch"),
    ("no mismatch", {f"kvscope_owner_mismatches_total{{{POD}}}": "0x90"}, 90, None),
    ("a pod stays behind", pods("2x9", "2 1x8"), 5, "KvscopePolicyNotEnforced"),
    ("a pod catches up", pods("2x9", "2 2 2 2 2 1 2"), 5, None),
    ("a broken bundle", {f"kvscope_bundle_broken{{{POD}}}": "1x9"}, 5, "KvscopePolicyNotEnforced"),
    ("no operator", {f"kvscope_policy_age_seconds{{{POD}}}": "0+60x9"}, 8, "KvscopeOperatorSilent"),
    ("an operator restart", {f"kvscope_policy_age_seconds{{{POD}}}": "3 63 123 3x9"}, 3, None),
    ("a hub is down", condition("Model", "Ready", "Unreachable", "0x40"), 35, "KvscopeSourceStale"),
    ("a hub is briefly down", condition("Model", "Ready", "Unreachable", "0x10 stale"), 35, None),
    (
        "an image tag is gone",
        condition("CacheNamespace", "SourceStale", "NotFound", "1x40"),
        35,
        "KvscopeSourceStale",
    ),
    ("an adapter awaits approval", condition("Adapter", "Ready", "AwaitingApproval", "0x40"), 35, None),
    ("no GPU", condition("CacheNamespace", "Stalled", "Unschedulable", "1x20"), 15, "KvscopeRolloutStalled"),
    ("a slow roll", condition("CacheNamespace", "Reconciling", "Progressing", "1x20"), 15, None),
    ("a breach", {BREACHED: "0x9 8x30"}, 15, "KvscopeGuaranteeBreached"),
    ("an old breach", {BREACHED: "0x9 8x30"}, 35, None),
    ("a full disk", disk("unwritable", "0+5x30"), 20, "KvscopeDiskTierFailing"),
    ("one torn file", disk("invalid", "0x4 1x30"), 20, None),
    ("pods evict each other's files", disk("missing", "0+5x30"), 20, None),
    ("steady reuse", traffic(70, 70), 235, None),
    ("reuse falls", traffic(80, 40), 235, "KvscopeHitRateFell"),
    ("reuse rises", traffic(40, 80), 235, "KvscopeHitRateRose"),
    ("a roll explains a fall", traffic(80, 40, pod="1x199 stale") | ROLL, 235, None),
    ("a new pod explains a rise", traffic(40, 80) | ROLL, 235, None),
    ("a restart explains a fall", traffic(80, 40) | RESTART, 235, None),
    ("a rotation explains a fall", traffic(80, 40, reason="rotated"), 235, None),
    ("an old roll explains nothing", traffic(80, 40, pod="_x30 1x270"), 235, "KvscopeHitRateFell"),
    ("too little traffic to judge", traffic(80, 40, tokens=600), 235, None),
]


def promtool_test(name, series, *, minute, query, found):
    samples = [{"labels": labels, "value": 1} for labels in found]
    return {
        "name": name,
        "interval": "1m",
        "input_series": [{"series": key, "values": values} for key, values in series.items()],
        "promql_expr_test": [{"expr": query, "eval_time": f"{minute}m", "exp_samples": samples}],
    }


def run_promtool(folder, tests):
    order = [group["name"] for group in yaml.safe_load(RULES.read_text())["groups"]]
    (folder / "tests.yaml").write_text(
        json.dumps({"rule_files": [str(RULES)], "group_eval_order": order, "tests": tests})
    )
    command = [*debian_program("prometheus", "promtool"), "test", "rules", folder / "tests.yaml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_each_alert_fires_when_it_should_and_only_then(tmp_path):
    assert {alert for *_, alert in CASES} == {None, *ALERTS}
    query = 'count by (alertname, namespace) (ALERTS{alertstate="firing"})'
    tests = [
        promtool_test(
            name,
            series,
            minute=minute,
            query=query,
            found=[f'{{alertname="{alert}", namespace="llm"}}'] if alert else [],
        )
        for name, series, minute, alert in CASES
    ]
    run_promtool(tmp_path, tests)


def test_each_annotation_marks_its_moment_and_no_other(tmp_path):
    series = {
        "New version": {f"kvscope_cache_namespace_version{{{CHAT}}}": "1x9 2x20"},
        "Pod started": {f"kvscope_engine_info{{{POD}}}": "_x10 1x20"},
        "Rotation": {f'kvscope_rotations_total{{{POD}, cause="epoch"}}': "0x9 1x20"},
        "New adapter": {f"kvscope_adapter_swaps_total{{{POD}}}": "0x9 1x20"},
    }
    tests = []
    for annotation in DASHBOARD["annotations"]["list"]:
        name, query = annotation["name"], f"count({interpolate(annotation['expr'])})"
        for minute, found in ((5, []), (10, ["{}"]), (20, [])):
            tests.append(promtool_test(name, series[name], minute=minute, query=query, found=found))
    run_promtool(tmp_path, tests)


def test_the_autoscaler_is_given_the_mean_wait_of_all_but_the_tenant_that_waits_most(tmp_path):
    def tenant(name, *, requests, wait, cause="engine-full"):
        who = f'{POD}, tenant="{name}"'
        waits = {f'kvscope_queued_seconds_total{{{who}, cause="{cause}"}}': f"0+{requests * wait}x9"}
        return {f"kvscope_requests_total{{{who}}}": f"0+{requests}x9"} | (waits if wait else {})

    flood = tenant("flood", requests=6000, wait=40)
    cases = {
        "no traffic": ({}, 0),
        "one tenant's backlog": (flood, 0),
        "fair queueing serves the others at once": (flood | tenant("a", requests=60, wait=0), 0),
        "a tenant waits for its budget": (flood | tenant("a", requests=60, wait=9, cause="limit"), 0),
        "others wait too": (flood | tenant("a", requests=60, wait=4) | tenant("b", requests=180, wait=0), 1),
    }
    (trigger,) = yaml.safe_load((ROOT / "examples" / "keda.yaml").read_text())["spec"]["triggers"]
    tests = []
    for name, (series, seconds) in cases.items():
        query = f"({trigger['metadata']['query']}) == bool {seconds}"
        tests.append(promtool_test(name, series, minute=8, query=query, found=["{}"]))
    run_promtool(tmp_path, tests)


@pytest.mark.parametrize("alert", ALERTS)
def test_each_alert_has_a_runbook_entry(alert):
    page, _, anchor = ALERTS[alert]["annotations"]["runbook"].partition("#")
    assert anchor == alert.lower()
    assert f"\n## {alert}\n" in (ROOT.parent / page).read_text()
