"""`validate` and the API server give the same verdict on the same YAML."""

import json
import re
import subprocess

from tests.support.cli import kvscope

POLICY = "SharingPolicy", "cacheNamespaceRef: {name: c}, tenants: [a]"
CACHE = "CacheNamespace", "modelRef: {name: m}"

ACCEPTED = [
    (POLICY, "", "budget: null, priority: 1e2"),
    (POLICY, "", "scope: None, budget: {limit: 8192, guaranteed: 25%}"),
    (POLICY, "labels: {day: 2026-01-02}, annotations: {at: 12:30, Example.com/A: b}", ""),
    (CACHE, "", "replicas: 2.0, resources: {limits: {cpu: '0.5', nvidia.com/gpu: 1}}"),
    (CACHE, "", "podTemplate: {spec: {containers: [{name: log, image: x}]}}"),
]
REFUSED = [
    (POLICY, "", "priority: '1'"),
    (POLICY, "", "priority: true"),
    (POLICY, "", "rotate_every: 1h"),
    (POLICY, "", "rotateEvery: 60"),
    (POLICY, "", "budget: {limit: -1}"),
    (POLICY, "", "tenantSelector: {matchLabels: {tier: n}}"),
    (POLICY, "labels: {a: two words}", ""),
    (POLICY, "lables: {a: b}", ""),
    (CACHE, "", "servedNames: smol"),
    (CACHE, "", "servedNames: [null]"),
    (CACHE, "", "resources: {limits: {cpu: 0.5}}"),
    (CACHE, "", "engine: {maxLoraRank: 12}"),
    (CACHE, "", "engine: {env: [{name: A, value: 1}]}"),
    (CACHE, "", "podTemplate: {spec: {containers: [{name: engine}]}}"),
    (CACHE, "", "podTemplate: {spec: {initContainers: []}}"),
]


def document(number, base, metadata, spec):
    kind, required = base
    return (
        f"apiVersion: kvscope.dev/v1alpha1\nkind: {kind}\n"
        f"metadata: {{name: case-{number}, {metadata}}}\nspec: {{{required}, {spec}}}\n"
    )


def test_both_accept_and_refuse_the_same(plane, tmp_path):
    text = "---\n".join(document(number, *case) for number, case in enumerate(ACCEPTED + REFUSED))
    kubectl = [plane.kubectl.program, f"--kubeconfig={plane.kubeconfig}", f"--cache-dir={tmp_path}"]
    dry_run = [*kubectl, "apply", "--dry-run=server", "--validate=strict", "-f", "-"]
    applied = subprocess.run(dry_run, input=text, capture_output=True, text=True)
    result = json.loads(kvscope("validate", "-f", "-", "-o", "json", stdin=text, code=1).stdout)

    accepted = [f"case-{number}" for number in range(len(ACCEPTED))]
    assert re.findall(r"/(case-\d+) created", applied.stdout) == accepted
    assert applied.stderr.count("Error from server") == len(REFUSED)
    assert [name.split()[1] for name in result["objects"]] == accepted
    assert len(result["problems"]) == len(REFUSED)
