"""Address ranges in NO_PROXY. httpx2 honours them; aiohttp and botocore ask urllib, which does not."""

from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit
from urllib.request import getproxies


def in_no_proxy_range(url: str) -> bool:
    """As in Go and curl, a range matches only a host that is written as an address."""
    for entry in getproxies().get("no", "").split(","):
        with suppress(ValueError):
            if ip_address(urlsplit(url).hostname or "") in ip_network(entry.strip(), strict=False):
                return True
    return False
