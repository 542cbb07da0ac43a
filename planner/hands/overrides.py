"""The two settings that the plugin may override in its own process: the cache's TTL, and the compaction window."""

from __future__ import annotations

from cachelane.core.bill import NOTHING
from cachelane.core.models import COMPACTION_BUFFER
from cachelane.core.prompt import FIVE_MINUTES, ONE_HOUR
from cachelane.planner.accounting.lessons import COMPACTION
from cachelane.planner.bookkeeper import Bookkeeper
from cachelane.planner.choose import Option, choose
from cachelane.planner.moves import compact, promote
from cachelane.planner.orders import Configure, Order
from cachelane.planner.state import MAIN, Thread

TTL = "promptCacheTtl"
WINDOW = "autoCompactWindow"


class Overrides:
    def __init__(self, bookkeeper: Bookkeeper) -> None:
        self._bookkeeper = bookkeeper
        self._view = bookkeeper.view
        self._client = bookkeeper.client

    def follow(self, held: frozenset[str]) -> None:
        """An override that was refused, or put back by a reload, is no longer ours."""
        if TTL not in held:
            self._client.chosen_ttl = 0
        if WINDOW not in held:
            self._client.chosen_window = 0

    @property
    def _may_choose_ttl(self) -> bool:
        client = self._client
        is_default = client.ttl == FIVE_MINUTES and not client.switches.chose_ttl
        return self._view.is_active and is_default and not client.subscription

    def _may_narrow_window(self, main: Thread, at: float) -> bool:
        is_wanted = self._view.may_summarise and self._view.config["compaction.when_large"]
        return is_wanted and self._view.lessons(main).allows(COMPACTION, at)

    def _set_ttl(self, ttl: int) -> list[Order]:
        """0 gives the client its own back."""
        if ttl == self._client.chosen_ttl:
            return []
        self._client.chosen_ttl = ttl
        return [Configure(TTL, "1h" if ttl else None)]

    def _ttl_still_holds(self, at: float) -> bool:
        config = self._view.config
        if config["proxy.cache_ttl"] == "1h":
            return self._may_choose_ttl
        return self._may_choose_ttl and promote.is_wanted(config) and self._view.budget(at).affords(NOTHING)

    def withdraw(self, at: float) -> list[Order]:
        """Gives back whatever has served its turn, or is now against a switch."""
        client = self._client
        main = self._bookkeeper.thread(MAIN)
        orders: list[Order] = []
        if client.chosen_ttl and not self._ttl_still_holds(at):
            orders += self._set_ttl(0)  # which is free: a 5-minute marker reads a 1-hour entry
        has_served = main.compacted or main.size + COMPACTION_BUFFER < client.chosen_window
        if client.chosen_window and (has_served or not self._may_narrow_window(main, at)):
            client.chosen_window = 0
            orders.append(Configure(WINDOW, None))
        return orders

    def ttl_at_start(self) -> list[Order]:
        is_asked_for = self._view.config["proxy.cache_ttl"] == "1h"
        return self._set_ttl(ONE_HOUR) if is_asked_for and self._may_choose_ttl else []

    def ttl_at_prompt(self, at: float, *, will_prune: bool) -> list[Order]:
        """Only a cold conversation changes its TTL, since a 1-hour marker disregards a 5-minute entry."""
        view = self._view
        config = view.config
        main = self._bookkeeper.thread(MAIN)
        is_cold = main.requests and (main.compacted or at > main.warm_until)
        if not is_cold or main.is_proxied or not self._may_choose_ttl or not promote.is_wanted(config):
            return []
        size = main.pruning.estimate(main.size).left if will_prune else main.size
        if main.compacted:
            size = main.baseline.context.after_compaction
        if size < config["keepalive.large_prefix_threshold_tokens"]:
            return self._set_ttl(0)
        outlook = view.outlook(MAIN, main, view.terms(main), size=size, at=at)
        lead = main.baseline.expected(outlook.terms, main.size, at) - outlook.terms.request(size, read=0)
        return self._set_ttl(choose(view.budget(at, lead), Option(0), promote.by_setting(outlook)).what)

    def window_after_reply(self, at: float, *, mid_turn: bool) -> list[Order]:
        view = self._view
        main = self._bookkeeper.thread(MAIN)
        if self._client.chosen_window or not view.needs_a_summary(main) or not self._may_narrow_window(main, at):
            return []
        outlook = view.outlook(MAIN, main, view.terms(main), size=main.size, at=at)
        window = choose(view.budget(at), Option(0), compact.by_window(outlook, mid_turn=mid_turn)).what
        self._client.chosen_window = window
        return [Configure(WINDOW, window)] if window else []
