"""A real Prometheus that scrapes as the shipped PodMonitors say, and the dashboard's queries."""

import contextlib
import json
import re

import httpx2
import yaml

from kvscope.sandbox.installs import conda_programs
from kvscope.sandbox.processes import Process, answers, free_port
from manifests.generate import CHART, ROOT

DASHBOARD = json.loads((CHART / "files" / "dashboard.json").read_text())
ROUTER_PANELS = ("Routed requests", "Router's answers", "Pods that the router reaches")
TIER_PANELS = ("Reused tokens by tier", "Tiers in use", "Tokens held in tiers", "Disk failures")
_META = "__meta_kubernetes_"


def interpolate(query, **chosen):
    """Fills in Grafana's variables; one that is not chosen is at All."""
    values = {"__interval": "1m", "__rate_interval": "4m", "__range": "1h"}
    values |= {variable["name"]: variable.get("allValue") for variable in DASHBOARD["templating"]["list"]}
    return re.sub(r"\$(\w+)", lambda match: (values | chosen)[match[1]], query)


def _job(monitor, kubeconfig):
    """What the Prometheus Operator makes of a PodMonitor."""
    spec = monitor["spec"]
    (endpoint,) = spec["podMetricsEndpoints"]
    terms = [f"{key}={value}" for key, value in spec["selector"].get("matchLabels", {}).items()]
    terms += [term["key"] for term in spec["selector"].get("matchExpressions", [])]
    discovery = {
        "role": "pod",
        "kubeconfig_file": str(kubeconfig),
        "selectors": [{"role": "pod", "label": ",".join(terms)}],
    }
    if not spec.get("namespaceSelector", {}).get("any"):
        discovery["namespaces"] = {"names": [monitor["metadata"]["namespace"]]}
    return {
        "job_name": monitor["metadata"]["name"],
        "honor_labels": endpoint.get("honorLabels", False),
        "kubernetes_sd_configs": [discovery],
        "relabel_configs": [
            {
                "action": "keep",
                "source_labels": [f"{_META}pod_container_port_name"],
                "regex": endpoint["port"],
            },
            {"source_labels": [f"{_META}namespace"], "target_label": "namespace"},
            {"source_labels": [f"{_META}pod_name"], "target_label": "pod"},
            *(
                {"source_labels": rule["sourceLabels"], "target_label": rule["targetLabel"]}
                for rule in endpoint.get("relabelings", [])
            ),
        ],
    }


@contextlib.contextmanager
def prometheus(folder, kubeconfig, *, operator_url=None):
    """Gives a function from PromQL to its series. `operator_url` is for an operator that is not a pod."""
    shipped = list(yaml.safe_load_all((ROOT / "monitoring.yaml").read_text()))
    jobs = {
        each["metadata"]["name"]: _job(each, kubeconfig) for each in shipped if each["kind"] == "PodMonitor"
    }
    if operator_url:
        target = {
            "targets": [operator_url.removeprefix("http://")],
            "labels": {"namespace": "kvscope-system"},
        }
        jobs["kvscope-operator"] |= {
            "kubernetes_sd_configs": [],
            "relabel_configs": [],
            "static_configs": [target],
        }
    (rules,) = (each["spec"] for each in shipped if each["kind"] == "PrometheusRule")
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["rules.yaml"],
        "scrape_configs": list(jobs.values()),
    }
    (folder / "rules.yaml").write_text(json.dumps(rules))
    (folder / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    command = [conda_programs("prometheus") / "prometheus", f"--web.listen-address={address}"]
    with (
        Process(command, log=folder / "prometheus.log", cwd=folder) as process,
        httpx2.Client(base_url=f"http://{address}", timeout=60, trust_env=False) as http,
    ):
        process.wait_until(lambda: answers(f"http://{address}/-/ready"))

        def query(text):
            answer = http.post("/api/v1/query", data={"query": text}).json()
            assert answer["status"] == "success", (text, answer)
            return answer["data"]["result"]

        query.url = f"http://{address}"
        yield query
