"""The types of the ASGI interface."""

from collections.abc import Awaitable, Callable
from typing import Any

Message = dict[str, Any]
Connection = dict[str, Any]
"""What ASGI calls the scope, a word that means something else here."""
Headers = list[tuple[bytes, bytes]]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Connection, Receive, Send], Awaitable[None]]
