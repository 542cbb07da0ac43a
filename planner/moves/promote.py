"""Caches for an hour in place of five minutes, where this user's pauses would cost more than the dearer write.

Only what is being written anyway is promoted: a 1-hour marker disregards a 5-minute entry, and writes it all again.
"""

from __future__ import annotations

from collections.abc import Iterator

from cachelane.core.bill import NOTHING
from cachelane.core.config import Config
from cachelane.core.prompt import FIVE_MINUTES, ONE_HOUR
from cachelane.planner import tuning
from cachelane.planner.choose import Option
from cachelane.planner.forecast.outlook import Outlook
from cachelane.planner.moves.situation import PendingRequest
from cachelane.planner.state import Plan


def is_wanted(config: Config) -> bool:
    return bool(config["keepalive.policy"] == "auto" and config["proxy.cache_ttl"] == "auto")


def options(request: PendingRequest) -> Iterator[Option[Plan]]:
    """Through the proxy: this request's prefix alone."""
    draft = request.draft
    plan = request.plan
    size = plan.layout.total * plan.conversation.scale
    if plan.lookup.short == plan.lookup.long or size < draft.config["keepalive.large_prefix_threshold_tokens"]:
        return
    is_warm = any(entry.ttl == FIVE_MINUTES and entry.block == plan.lookup.hit >= 0 for entry in plan.live)
    if is_wanted(draft.config) and not is_warm and not draft.traits.foreign:
        promoted = draft.changed(plan, "wrote for an hour: pauses would cost more", long_until=plan.last)
        if promoted.markers != plan.markers:
            avoided = request.outlook.short_tier(promoted.predicted.cache_write_1h)
            yield Option(promoted, now=promoted.bill, later=NOTHING - avoided)


def by_setting(outlook: Outlook) -> Iterator[Option[int]]:
    """Through the plugin, before a cold request: its prefix, and all that is added until the setting changes again."""
    short = outlook.terms._replace(ttl=FIVE_MINUTES)
    size = outlook.size
    added = tuning.GROWTH * outlook.until_compaction
    long = short._replace(ttl=ONE_HOUR)
    later = long.request(added, read=0) - short.request(added, read=0) - outlook.short_tier(size + added / 2)
    yield Option(ONE_HOUR, now=long.request(size, read=0) - short.request(size, read=0), later=later)
