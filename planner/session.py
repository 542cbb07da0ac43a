"""One Claude Code session, with its sub-agents. `Session.handle(event)` returns orders, and alone changes its state.

Theory of operation

Two hands report here and carry out the orders. The proxy sees each request, and can change it or send it again as a
ping. The plugin sees sizes, times and rows, and can ping, prune, compact, defer tools and change settings.
The simulator stands in for either. Time is an event too: nothing here reads a clock, a socket or a file.

A choice arises at four moments: when the session starts, when a request goes out, when a reply leaves the context
large, and when a paused cache is about to expire. Each time the moves offer options, priced as Bills, and `choose`
takes the cheapest under the session's Tariff that the spending cap allows. Doing nothing is always an option.

Each reply is entered twice: as it was billed, and as plain Claude Code would have been (`accounting/baseline.py`). The
two sums are the cap's account and the user's figures. Where both hands see a reply, the first to report it enters it.

    proxy     Requested -> Send;  Sent;  [Failed -> Resend];  Accepted, Answered -> Record  |  Dropped
              Ticked -> Ping;  Pinged -> Record
    plugin    Started -> Defer, Configure;  Prompted, Replied -> AskForHistory;  Woke -> Look | KeepWarm | Compact
              Consulted -> ReplaceHistory | KeepPrompts | Cancel;  Printed -> ReplaceOutput
              Metered -> TakeSteps, LowerEffort;  Spawning -> UseSmallModel

The client is the truth: each of the plugin's events brings `Facts`, which are taken in before anything is decided. An
order holds its thread's pause (`pause.py`) until it reports back as done, skipped or failed.
"""

from __future__ import annotations

from collections.abc import Sequence

from cachelane.planner import events
from cachelane.planner.bookkeeper import Bookkeeper
from cachelane.planner.hands.pacing import Pacing
from cachelane.planner.hands.pinging import ProxyPings
from cachelane.planner.hands.plugin import PluginHand
from cachelane.planner.hands.proxy import ProxyHand
from cachelane.planner.moves import mark, promote, prune, shrink
from cachelane.planner.moves.situation import RequestMove
from cachelane.planner.orders import Order
from cachelane.planner.state import Knowledge, SessionState

REQUEST_MOVES: Sequence[RequestMove] = mark.options, prune.options, shrink.options, promote.options


class Session:
    def __init__(
        self,
        identity: str,
        knowledge: Knowledge,
        state: SessionState | None = None,
        moves: Sequence[RequestMove] = REQUEST_MOVES,
    ) -> None:
        self.state = state or SessionState()
        self._bookkeeper = Bookkeeper(identity, knowledge, self.state)
        self._proxy = ProxyHand(self._bookkeeper, moves)
        self._pings = ProxyPings(self._bookkeeper)
        self._plugin = PluginHand(self._bookkeeper)
        self._pacing = Pacing(self._bookkeeper)

    @property
    def due(self) -> float:
        """When the proxy must send `Ticked`; infinity for never."""
        return min(map(self.due_for, self._bookkeeper.view.relayed), default=float("inf"))

    def due_for(self, agent: str) -> float:
        return self._pings.due(agent)

    def may_still_ping(self, agent: str) -> bool:
        """Whether the proxy has any reason left to hold this thread's key."""
        relayed = self._bookkeeper.view.relayed.get(agent)
        return bool(relayed and (relayed.ping or relayed.unanswered)) or self.due_for(agent) < float("inf")

    def handle(self, event: events.Event) -> list[Order]:
        proxy = self._proxy
        match event:
            case events.Told():
                return self._plugin.handle(event)
            case events.Printed():
                return self._plugin.printed(event)
            case events.Metered():
                return self._pacing.metered(event)
            case events.Spawning():
                return self._pacing.spawning(event)
            case events.Requested():
                return [proxy.requested(event)]
            case events.Sent():
                proxy.sent(event.plan)
            case events.Accepted():
                return proxy.accepted(event)
            case events.Answered():
                return proxy.answered(event)
            case events.Failed():
                return proxy.failed(event)
            case events.Dropped():
                proxy.dropped(event.plan)
            case events.Ticked():
                return self._pings.ticked(event.at)
            case events.Pinged():
                return self._pings.pinged(event)
            case events.Forgotten():
                proxy.forgotten(event.agent)
            case events.Hinted():
                self._bookkeeper.hinted(event)
            case events.Ended():
                self._bookkeeper.ended(event.at)
        return []
