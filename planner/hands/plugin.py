"""The session's answers to the plugin, which sees sizes and times, and acts from inside Claude Code."""

from __future__ import annotations

from cachelane.core import turn, words
from cachelane.core.bill import DOLLARS, NOTHING, Bill
from cachelane.core.models import COMPACTION_BUFFER
from cachelane.core.prompt import FIVE_MINUTES, ONE_HOUR
from cachelane.core.usage import NO_USAGE, Billed, lost_tokens
from cachelane.planner import events, pauses, tuning
from cachelane.planner.accounting import causes, lessons
from cachelane.planner.accounting.baseline import Seen, is_hit
from cachelane.planner.choose import Option, choose
from cachelane.planner.events import Compact, Configure, Defer, Fork, Notice, Order, WakeAt
from cachelane.planner.forecast.context import Terms
from cachelane.planner.forecast.habits import DELEGATE, NOBODY, USER
from cachelane.planner.forecast.outlook import Outlook
from cachelane.planner.hands.shared import Books
from cachelane.planner.moves import compact, defer, promote
from cachelane.planner.moves.situation import COMPACT, PING
from cachelane.planner.state import MAIN, Thread

TTL, WINDOW = "promptCacheTtl", "autoCompactWindow"
OWN_TOOL_TOKENS = 300  # the definitions of our MCP tools, which the plugin cannot see
_COMPACTION_SECONDS = 900  # the longest that a summary is taken to need
_EARLY = 25  # seconds by which a wake-up may come before its time


class PluginHand:
    def __init__(self, books: Books) -> None:
        self._books, self._view, self._client = books, books.view, books.client

    def _outlook(self, thread: Thread, size: int, at: float) -> Outlook:
        return self._view.outlook(MAIN, thread, self._view.terms(thread), size, at)

    def _lessons_key(self, model: str) -> str:
        return f"plugin {model} {'subscription' if self._client.subscription else 'key'}"

    def started(self, event: events.Started) -> list[Order]:
        client, main, config = self._client, self._books.thread(MAIN), self._view.knowledge.config
        client.has_plugin, client.subscription, client.fixed = True, event.subscription, list(event.fixed)
        client.ttl, client.window, client.chosen_ttl, client.chosen_window = event.ttl, event.window, 0, 0
        client.never_compacts, client.prompted = event.never_compacts, False
        if not main.requests:
            main.model, main.lessons_key, main.ttl = event.model, self._lessons_key(event.model), event.ttl
        if defer.SEARCH_TOOL not in event.tools:
            client.deferred = {}
        elif not main.requests and not event.resumed:  # a conversation keeps the tools that it began with
            client.deferred = self._rare_tools(main, event) if self._view.is_active and config["tools.defer"] else {}
        orders: list[Order] = [Defer(sorted(client.deferred))]
        if config["proxy.cache_ttl"] == "1h" and self._may_choose_ttl:
            orders += self._set_ttl(ONE_HOUR)
        return orders

    def _rare_tools(self, main: Thread, event: events.Started) -> dict[str, int]:
        outlook, budget, chosen = self._outlook(main, tuning.HEAD, event.at), self._view.budget(event.at), {}
        for tool in sorted(defer.RARE_TOOLS.keys() & event.tools.keys()):
            tokens = int((event.tools[tool] or defer.RARE_TOOLS[tool]) / outlook.terms.model.chars_per_token)
            if choose(budget, Option(False), defer.options(outlook, tool, tokens)).what:
                chosen[tool] = tokens
        return chosen

    @property
    def _may_choose_ttl(self) -> bool:
        client = self._client
        return (
            self._view.is_active and client.ttl == FIVE_MINUTES and TTL not in client.fixed and not client.subscription
        )

    def _set_ttl(self, ttl: int) -> list[Order]:
        """0 gives the client its own back."""
        if ttl == self._client.chosen_ttl:
            return []
        self._client.chosen_ttl = ttl
        return [Configure(TTL, "1h" if ttl else "5m", restores=not ttl)]

    def prompted(self, event: events.Prompted) -> list[Order]:
        main, orders, at = self._books.thread(MAIN), list[Order](), event.at
        self._client.prompted = True
        is_cold = main.requests and (main.compacted or at > main.warm_until)
        if is_cold and self._may_choose_ttl and promote.is_wanted(self._view.knowledge.config) and not event.proxied:
            size = main.baseline.context.after_compaction if main.compacted else main.size
            outlook = self._outlook(main, size, at)
            budget = self._view.budget(
                at, main.baseline.expected(outlook.terms, main.size, at) - outlook.terms.request(size, 0)
            )
            orders += self._set_ttl(choose(budget, Option(0), promote.by_setting(outlook)).what)
        return [*orders, WakeAt(None)]

    def rested(self, event: events.Rested) -> list[Order]:
        main = self._books.thread(MAIN)
        self._client.prompted = False
        if main.waiting != NOBODY:
            main.waiting = DELEGATE if event.awaited else USER
        return [self._wake(main, event.at, event.proxied)]

    def _wake(self, main: Thread, at: float, proxied: bool) -> WakeAt:
        is_due = self._client.has_plugin and not self._client.prompted
        return WakeAt(pauses.next_wake(self._view, main, at, proxied=proxied) if is_due else None)

    def replied(self, event: events.Replied) -> list[Order]:
        usage, main = event.billed.usage, self._books.thread(MAIN)
        is_fork = event.role in ("ping", "compaction") and event.agent == MAIN
        if is_fork and usage.output and not usage.prompt and not event.proxied:
            # The client counts a fork from the stream's last event, where some upstreams give only the output.
            is_warm = event.at < main.warm_until
            usage = main.form.like(read=main.size * is_warm, written=main.size * (not is_warm), output=usage.output)
            event.billed = Billed(usage, usage.prompt)
        is_new = usage.prompt and (usage.input, usage.cache_read, usage.written) not in self._books.proxied
        orders = self._enter(event) if is_new else []
        if event.agent == MAIN and self._client.has_plugin:
            orders += self._settings(main, event)
        return [*orders, self._wake(main, event.at, event.proxied)]

    def _enter(self, event: events.Replied) -> list[Order]:
        books, thread, usage, at = self._books, self._books.thread(event.agent), event.billed.usage, event.at
        thread.agent_type = event.agent_type or thread.agent_type
        record, model = books.record(event.agent, at, "plugin"), books.knowledge.models[event.model or thread.model]
        if event.role == "ping":
            thread.model, thread.settled = thread.model or model.name, thread.compacted or thread.waiting == NOBODY
            return books.ping(record, thread, usage, FIVE_MINUTES)  # a fork's markers are always for five minutes
        is_chosen = event.agent == MAIN and bool(self._client.chosen_ttl)
        ttl = ONE_HOUR if usage.cache_write_1h else FIVE_MINUTES if usage.written else thread.ttl or FIVE_MINUTES
        if event.role == "compaction":
            terms = Terms(model, thread.form, self._client.ttl if event.agent == MAIN else thread.ttl)
            return books.compaction(record, thread, terms, Seen(event.billed, at))
        if event.agent == MAIN and not is_chosen:
            self._client.ttl = ttl
        if thread.fetching:
            thread.fetched += max(0, event.billed.context - thread.cached)
        cause, renewed = self._cause(thread, event, model.name), thread.pings and thread.at + thread.ttl < at
        if renewed and at < thread.warm_until and not thread.compacted and is_hit(usage, thread.cached):
            self._view.lessons(thread).worked(lessons.KEEPALIVE, at)
        deferred, steered = (
            self._view.deferred(event.agent),
            (thread.pings > 0 or is_chosen or thread.ttl > ttl) and cause[0] != turn.MODEL_SWITCH,
        )
        seen = Seen(
            event.billed,
            at,
            deferred - OWN_TOOL_TOKENS * self._client.has_plugin - thread.fetched,
            deferred,
            steered,
            resting=not event.calls,
        )
        books.began(event.agent, thread, at, ttl)
        thread.model, thread.lessons_key = model.name, self._lessons_key(model.name)
        terms = Terms(
            model, NO_USAGE._replace(fast=usage.fast, us_only=usage.us_only), FIVE_MINUTES if is_chosen else ttl
        )
        orders = books.turn(record, thread, terms, seen, event.calls)
        causes.note(record, model, *cause)
        return orders

    @staticmethod
    def _cause(thread: Thread, event: events.Replied, model: str) -> tuple[str, int]:
        usage = event.billed.usage
        if thread.compacted:
            return turn.COMPACTION, usage.written
        if not (lost := lost_tokens(usage, thread.cached)):
            return "", 0
        if model != thread.model:
            return turn.MODEL_SWITCH, lost
        if event.at > thread.warm_until:
            return turn.IDLE_EXPIRY, lost
        return turn.EDITED_HISTORY if usage.prompt < 0.9 * thread.cached else turn.UNKNOWN, lost

    def _settings(self, main: Thread, event: events.Replied) -> list[Order]:
        client, view, at, orders = self._client, self._view, event.at, list[Order]()
        config = view.knowledge.config
        if client.chosen_ttl and not (
            view.is_active
            and (config["proxy.cache_ttl"] == "1h" or (promote.is_wanted(config) and view.budget(at).affords(NOTHING)))
        ):
            orders += self._set_ttl(0)  # which is free: a 5-minute marker reads a 1-hour entry
        is_wanted = view.is_active and config["compaction.when_large"] and WINDOW not in client.fixed
        if client.chosen_window:
            if main.compacted or main.size + COMPACTION_BUFFER < client.chosen_window or not is_wanted:
                client.chosen_window = 0
                own = view.compacts_at(view.terms(main).model) + COMPACTION_BUFFER
                orders.append(Configure(WINDOW, own, restores=True))
        elif is_wanted and event.role == "main" and main.size + COMPACTION_BUFFER > tuning.SMALLEST_WINDOW:
            outlook = self._outlook(main, main.size, at)
            if window := choose(
                view.budget(at), Option(0), compact.by_window(outlook, mid_turn=bool(event.calls))
            ).what:
                client.chosen_window = window
                what = f"will have this conversation ({main.size:,} tokens) summarised before its next request"
                orders += (
                    Configure(WINDOW, window),
                    self._notice(what, compact.expected_saving(outlook, cold=False), at, "when_large"),
                )
        return orders

    def _notice(self, what: str, saving: Bill, at: float, switch: str) -> Notice:
        amount = words.dollars(max(0, DOLLARS.worth(saving, at))) + " at API prices" * self._client.subscription
        worth = f", which should save about {amount}" if saving.charges[0].model.prices else ""
        off = f"cachelane config set compaction.{switch} false"
        return Notice(f"CacheLane {what}{worth}. Claude can still look up any detail. To stop this: {off}")

    def woke(self, event: events.Woke) -> list[Order]:
        main, at = self._books.thread(MAIN), event.at
        due = self._wake(main, at, event.proxied)
        if due.at is None or event.busy:  # its reply brings the next wake-up
            return [WakeAt(None)]
        if at < due.at - _EARLY:
            return [due]
        if at + tuning.PING_TRAVEL > main.warm_until:  # the machine slept
            main.settled = True
            return [WakeAt(None)]
        if event.awaited and main.waiting == USER:
            main.waiting = DELEGATE
        is_free = not event.held and not any(
            self._is_working(t, at) for a, t in self._books.state.threads.items() if a != MAIN
        )
        compact_now = is_free and pauses.may_compact(self._view, main, at)
        choice = pauses.at_wake(self._view, main, at, proxied=event.proxied, compact_now=compact_now)
        if choice == COMPACT:
            main.settled, self._client.compacting_until = True, at + _COMPACTION_SECONDS
            saving = compact.expected_saving(self._outlook(main, main.size, at), cold=True)
            what = f"had this conversation ({main.size:,} tokens) summarised before its cache expired"
            return [Compact(), self._notice(what, saving, at, "at_pauses"), WakeAt(None)]
        if event.proxied:  # the proxy makes its own choice next, and any ping of its own moves the expiry on
            return [WakeAt(max(at, due.at) + main.ttl - tuning.PING_LEAD[main.ttl])]
        main.settled = True  # a ping opens the pause again, once it has come back
        return [Fork(), WakeAt(None)] if choice == PING else [WakeAt(None)]

    @staticmethod
    def _is_working(agent: Thread, at: float) -> bool:
        """A sub-agent that has been silent for an hour was stopped in the middle of a call."""
        return agent.waiting != NOBODY and at - agent.at < ONE_HOUR
