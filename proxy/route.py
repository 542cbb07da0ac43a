"""Where a call goes. Apart from `upstream.py`, since a daemon that relays nothing need not load httpx."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class UpstreamError(Exception):
    """The upstream could not be reached, or broke off."""


class Route(NamedTuple):
    upstream: str
    network: Mapping[str, str]
