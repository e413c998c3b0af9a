"""A real Prometheus scrapes the operator and a live engine, and is asked what the dashboard asks."""

import math
import os
import re
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
import yaml

from kvscope.sandbox.sandbox import Sandbox
from manifests.generate import CHART, ROOT
from tests.e2e.site import CACHE, new_prompt
from tests.support.monitoring import DASHBOARD, ROUTER_PANELS, TIER_PANELS, interpolate, prometheus
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def query(site, tmp_path_factory):
    kubeconfig = site.kubectl.kubeconfig
    url = None if "KVSCOPE_E2E_KUBECONFIG" in os.environ else Sandbox(kubeconfig.parent.parent).operator_url
    with prometheus(tmp_path_factory.mktemp("prometheus"), kubeconfig, operator_url=url) as query:
        eventually(lambda: query("kvscope_cache_blocks") and query("kvscope_cache_namespace_pods"))
        yield query


@pytest.fixture(scope="module")
def tenant(site):
    """Has room for two prompts. Its policy also names a Tenant that is missing, which makes a condition."""
    tenants = site.tenants(1)
    policy = site.admit(tenants, budget={"guaranteed": 256, "limit": 640, "maxConcurrent": 1})
    site.kubectl.patch(f"sharingpolicy/{policy}", {"spec": {"tenants": [*tenants, "missing"]}})
    yield tenants[0]
    site.kubectl("delete", f"sharingpolicy/{policy}")


def values(series):
    return [value for each in series if not math.isnan(value := float(each["value"][1]))]


def test_every_panel_has_data(site, query, tenant):
    chosen = {"namespace": site.kubectl.namespace, "cache_namespace": CACHE, "tenant": tenant}
    targets = {
        (panel["title"], target["legendFormat"]): interpolate(target["expr"], **chosen)
        for panel in DASHBOARD["panels"]
        for target in panel.get("targets", [])
        if panel["title"] not in ("Groups", *ROUTER_PANELS, *TIER_PANELS)  # Their own files have these.
    }
    prompts = [new_prompt() for _ in range(4)]

    def every_target_answers():
        for prompt in prompts:
            site.ask(tenant, prompt, max_tokens=1)
            site.ask(tenant, prompt, max_tokens=1)
        with ThreadPoolExecutor() as threads:  # All but one have to queue.
            list(threads.map(lambda _: site.ask(tenant, prompts[-1], max_tokens=32), range(3)))
        assert httpx2.get(f"{site.url}/v1/models", trust_env=False).status_code == 401
        found = {name: query(text) for name, text in targets.items()}
        assert [name for name, series in found.items() if not values(series)] == []
        assert max(values(found["Evicted, then asked for again", "{{cause}}"])) > 0
        return found

    found = eventually(every_target_answers, interval=1)
    for (title, legend), series in found.items():
        assert set(re.findall(r"{{(\w+)}}", legend)) <= series[0]["metric"].keys(), title
    assert 0.2 < values(found["Hit rate now", "Hit rate now"])[0] < 0.9
    assert 0 < max(values(found["Occupancy against limit", "{{scope}}"])) <= 1
    assert values(found["Owner mismatches", "Owner mismatches"]) == [0]


def test_variables_annotations_and_alerts_name_series_that_exist(site, query, tenant):
    site.ask(tenant, new_prompt())
    groups = yaml.safe_load((CHART / "files" / "alerts.yaml").read_text())["groups"]
    texts = [rule["expr"] for group in groups for rule in group["rules"]]
    texts += [each["expr"] for each in DASHBOARD["annotations"]["list"]]
    texts += [each["query"] for each in DASHBOARD["templating"]["list"]]
    # This pod has no disk tier; test_tiers.py finds that series.
    for name in set(re.findall(r"(?<!:)\bkvscope_\w+", " ".join(texts))) - {"kvscope_disk_failures_total"}:
        eventually(lambda name=name: query(f'{name}{{namespace="{site.kubectl.namespace}"}}'), timeout=30)
    assert query(f'ALERTS{{namespace="{site.kubectl.namespace}", alertstate="firing"}}') == []


def test_the_autoscaler_sees_a_wait_for_a_full_engine_but_not_one_tenants_own_backlog(site, query):
    (trigger,) = yaml.safe_load((ROOT / "examples" / "keda.yaml").read_text())["spec"]["triggers"]
    tenants = site.admitted(2)
    mine = f'"{site.kubectl.namespace}", tenant=~"{"|".join(tenants)}"'
    delay = trigger["metadata"]["query"].replace('"llm"', mine)
    queued = f'rate(kvscope_queued_seconds_total{{namespace={mine}, cause="engine-full"}}[2m]) > 0'

    def flood(callers):
        """The pool holds four of these prompts."""
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda who: site.ask(who, new_prompt(2000), max_tokens=16), (callers * 8)[:8]))
        return len(query(queued)) == len(callers)

    eventually(lambda: flood(tenants[:1]), interval=1)
    assert values(query(delay)) == [0]
    eventually(lambda: flood(tenants), interval=1)
    assert values(query(delay))[0] > 0
