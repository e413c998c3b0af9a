"""`kvscope verify` finds a CacheNamespace's pods itself: by port-forward, where the cluster has a kubelet."""


def test_verify_passes_on_each_pod_of_a_cache_namespace(site):
    targets = site.verify()
    assert {target["name"] for target in targets} == {f"pod/{pod['metadata']['name']}" for pod in site.pods()}
    assert targets[0]["checks"]["logprobs"]["tolerance"] == 1e-3
