"""The operator's Prometheus metrics."""

from collections.abc import Callable, Iterable, Iterator

from prometheus_client import Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvscope.api.cache_namespace import CacheNamespace
from kvscope.api.common import Resource
from kvscope.api.tenant import Tenant

LEADER = Gauge("kvscope_operator_leader", "1 while this operator holds the Lease.")
WRITES = Counter("kvscope_operator_writes", "Writes sent to the API server.", ["kind"])
ERRORS = Counter("kvscope_operator_errors", "Steps that failed and will be retried.", ["step"])
LOOKUPS = Counter("kvscope_operator_lookups", "Polls of sources, registries and issuers.", ["kind", "result"])
RECONCILE_SECONDS = Histogram(
    "kvscope_operator_reconcile_seconds", "Time to reconcile a Kubernetes namespace."
)
CONFIRM_SECONDS = Histogram(
    "kvscope_operator_confirm_seconds",
    "Time from a bundle's write to a pod's confirmation.",
    buckets=(0.1, 0.25, 0.5, 1, 2, 5, 10, 30, 120),
)


class ResourceCollector(Collector):
    """Reads the statuses at scrape time, so a deleted object leaves no series behind."""

    def __init__(self, resources: Callable[[], Iterable[Resource]]) -> None:
        self._resources = resources

    def collect(self) -> Iterator[Metric]:
        cache = ["namespace", "cache_namespace"]
        conditions = GaugeMetricFamily(
            "kvscope_resource_condition",
            "1 or 0 for each condition of each resource. A Tenant that is simply Ready is left out.",
            labels=["kind", "namespace", "name", "type", "reason"],
        )
        version = GaugeMetricFamily("kvscope_cache_namespace_version", "The current version.", labels=cache)
        pods = GaugeMetricFamily("kvscope_cache_namespace_pods", "Pods by state.", labels=[*cache, "state"])
        credentials = GaugeMetricFamily(
            "kvscope_cache_namespace_credentials", "Credentials in the bundle.", labels=cache
        )
        for resource in self._resources():
            where = [resource.metadata.namespace, resource.name]
            if not (isinstance(resource, Tenant) and len(resource.status.conditions) == 1):
                for c in resource.status.conditions:
                    conditions.add_metric([resource.kind, *where, c.type, c.reason], c.status == "True")
            if isinstance(resource, CacheNamespace) and "spec" in resource.model_fields_set:
                status = resource.status
                version.add_metric(where, status.version or 0)
                credentials.add_metric(where, status.credentials)
                pods.add_metric([*where, "wanted"], resource.spec.replicas)
                pods.add_metric([*where, "ready"], status.ready_replicas)
                pods.add_metric([*where, "enforcing"], status.enforcing_replicas)
        yield from (conditions, version, pods, credentials)
