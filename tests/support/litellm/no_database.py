"""Runs in LiteLLM, in place of its database, whose engine no package registry has."""

import json
from pathlib import Path

from litellm.integrations.custom_logger import CustomLogger
from litellm.proxy._types import UserAPIKeyAuth
from litellm.proxy.spend_tracking.spend_tracking_utils import get_logging_payload


async def authenticate(request, api_key):
    """The key `sk-TEAM` is of that team."""
    return UserAPIKeyAuth(api_key=api_key, team_id=api_key.removeprefix("sk-") or None, user_id="ann")


class SpendLog(CustomLogger):
    async def async_log_success_event(self, kwargs, response_obj, start_time, end_time):
        row = {**get_logging_payload(kwargs, response_obj, start_time, end_time)}
        with Path("spend.jsonl").open("a") as file:
            print(json.dumps(row, default=str), file=file)


spend_log = SpendLog()
