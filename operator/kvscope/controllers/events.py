"""Records Events. One that cannot be recorded is logged, and holds up nothing."""

import logging
import time

from kvscope.api import names
from kvscope.controllers.kube import ApiError, Kube
from kvscope.plan.core.verdicts import timestamp
from kvscope.plan.core.writes import Event

logger = logging.getLogger(__name__)


async def emit(kube: Kube, event: Event) -> None:
    about = event.about
    logger.info("%s %s/%s: %s", about.kind, about.metadata.namespace, about.name, event.message)
    now = timestamp(time.time())
    try:
        await kube.create(
            {
                "apiVersion": "v1",
                "kind": "Event",
                "metadata": {
                    "name": f"{about.name[:200].rstrip('.-')}.{time.time_ns():x}",
                    "namespace": about.metadata.namespace,
                },
                "involvedObject": {**about.reference(), "namespace": about.metadata.namespace},
                "type": "Warning" if event.warning else "Normal",
                "reason": event.reason,
                "message": event.message[:1024],
                "source": {"component": names.MANAGER},
                "firstTimestamp": now,
                "lastTimestamp": now,
                "count": 1,
            }
        )
    except ApiError as error:
        logger.warning("an Event was not recorded: %s", error)
