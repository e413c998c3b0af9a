"""The metric that every pod of a group has. A worker pod has no other, so no sum counts an engine twice."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvscope_runtime.gate.state import PodState


class GroupGauges(Collector):
    def __init__(self, pod: PodState, *, leader: str) -> None:
        self._pod = pod
        self._leader = leader

    def collect(self) -> Iterator[Metric]:
        text = "For each pod of a group: 1 while it is Ready, and otherwise 0."
        family = GaugeMetricFamily("kvscope_group_pod_ready", text, labels=["leader", "role"])
        role = "leader" if self._pod.name == self._leader else "worker"
        family.add_metric([self._leader, role], self._pod.is_ready())
        yield family
