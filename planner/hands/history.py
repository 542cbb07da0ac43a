"""When the plugin is asked for a thread's history, and what is handed back: a pruned one, or the words to keep."""

from __future__ import annotations

from cachelane.core.prompt import CHARS_PER_TOKEN, fingerprint
from cachelane.core.rows import LISTING_ID, MOST_ROWS
from cachelane.planner import keeping, tuning
from cachelane.planner.accounting import lessons
from cachelane.planner.bookkeeper import Bookkeeper
from cachelane.planner.choose import Option, choose
from cachelane.planner.events import Cause, Consulted, Facts
from cachelane.planner.forecast.outlook import Outlook
from cachelane.planner.moves import prune_history
from cachelane.planner.moves.prune_history import Selection
from cachelane.planner.orders import (
    AskForHistory,
    Cancel,
    GuideSummary,
    KeepPrompts,
    Look,
    Notice,
    Order,
    ReplaceHistory,
)
from cachelane.planner.pause import Cue, Pause
from cachelane.planner.pruning import PruneEffect, Pruning
from cachelane.planner.state import MAIN, Thread


class Histories:
    def __init__(self, bookkeeper: Bookkeeper) -> None:
        self._bookkeeper = bookkeeper
        self._view = bookkeeper.view
        self._client = bookkeeper.client

    def _outlook(self, agent: str, thread: Thread, model: str, size: int, at: float) -> Outlook:
        terms = self._view.terms(thread, thread.ttl or self._client.ttl)
        terms = terms._replace(model=self._bookkeeper.knowledge.models[model or thread.model])
        return self._view.outlook(agent, thread, terms, size=size, at=at)

    def _is_cold(self, agent: str, thread: Thread, facts: Facts, at: float) -> bool:
        if agent != MAIN:
            return at > thread.warm_until
        if facts.is_cold is not None and not (thread.requests and at <= thread.warm_until):
            return facts.is_cold
        has_switched = bool(facts.model and thread.selected) and facts.model != thread.selected
        return self._client.known_cold or (thread.requests > 0 and (has_switched or at > thread.warm_until))

    def _pays(
        self, thread: Thread, outlook: Outlook, effect: PruneEffect, at: float, *, cold: bool, mid_turn: bool
    ) -> bool:
        terms = outlook.terms
        leave = Option(False, now=terms.request(outlook.size, read=0 if cold else outlook.size))
        still_cached = 0 if cold else thread.pruning.still_cached(is_proxied=thread.is_proxied)
        plain = thread.baseline.expected(terms, outlook.size, at) if thread.requests else leave.now
        options = prune_history.options(outlook, effect, still_cached, mid_turn=mid_turn)
        return choose(self._view.budget(at, plain), leave, options).what

    def _seems_to_pay(self, agent: str, facts: Facts, at: float, *, mid_turn: bool, cold: bool = False) -> bool:
        thread = self._bookkeeper.thread(agent)
        size = thread.size if mid_turn or facts.size is None else facts.size
        if not self._view.may_prune(thread, at) or thread.compacted or size < tuning.SMALLEST_PRUNE:
            return False
        outlook = self._outlook(agent, thread, model="" if mid_turn else facts.model, size=size, at=at)
        if size >= outlook.compacts_at:  # the client is about to ask by itself, and may need a summary
            return False
        cold = cold or (not mid_turn and self._is_cold(agent, thread, facts, at))
        return self._pays(thread, outlook, thread.pruning.estimate(size), at, cold=cold, mid_turn=mid_turn)

    def before_request(self, agent: str, facts: Facts, at: float, *, mid_turn: bool, cold: bool = False) -> list[Order]:
        """Asks for the history if a prune looks worth it. The rows themselves then settle the matter."""
        return [AskForHistory(agent)] if self._seems_to_pay(agent, facts, at, mid_turn=mid_turn, cold=cold) else []

    def while_tools_run(self, agent: str, facts: Facts, at: float) -> list[Order]:
        """The client shows a prune that is declined, so where there is time, the rows are seen first."""
        pruning = self._bookkeeper.thread(agent).pruning
        pruning.is_being_weighed = self._seems_to_pay(agent, facts, at, mid_turn=True)
        return [Look(agent)] if pruning.is_being_weighed else []

    def consulted(self, event: Consulted, *, is_as_we_left_it: bool) -> list[Order]:
        thread = self._bookkeeper.thread(event.agent)
        if event.cause is Cause.LOOK and thread.pruning.is_being_weighed:
            thread.pruning.is_being_weighed = False
            self._prune(thread, event)
            return self.before_request(event.agent, event.facts, event.at, mid_turn=True)
        if event.cause in (Cause.LOOK, Cause.PRUNE):
            return self._prune(thread, event)
        is_ordered = event.cause is Cause.PLUGIN
        if is_ordered and not self._summary_still_stands(thread, event, is_as_we_left_it=is_as_we_left_it):
            return [Cancel()]
        if not is_ordered:
            thread.follow(Cue.SUMMARY_ENDED)  # so this one is not taken for ours
        if event.cause is Cause.IDLE:
            thread.baseline.compacts_when_idle = True
        if event.cause in (Cause.FULL, Cause.IDLE) and (orders := self._prune(thread, event)):
            return orders
        return self._beside_a_summary(thread, event)

    def _summary_still_stands(self, thread: Thread, event: Consulted, *, is_as_we_left_it: bool) -> bool:
        """The user may have come back, or changed something, between the order and now."""
        if thread.pause is not Pause.SUMMARISING:
            return bool(self._client.chosen_window) and self._view.may_summarise
        return is_as_we_left_it and not self._client.prompted and self._view.may_summarise_at_pause(thread, event.at)

    def _prompts(self, thread: Thread, event: Consulted) -> list[keeping.UserPrompt]:
        return keeping.prompts_in(event.rows, 1 / self._view.terms(thread).model.chars_per_token)

    def _beside_a_summary(self, thread: Thread, event: Consulted) -> list[Order]:
        if not self._view.config["features.change_context"] or not self._view.is_active:
            return []
        orders: list[Order] = [GuideSummary()] if event.offers_recall else []
        if event.cause is not Cause.USER and self._client.switches.can_rewrite_history:
            orders.append(KeepPrompts(keeping.within_budget(self._prompts(thread, event))))
        return orders

    def _select(self, event: Consulted, outlook: Outlook) -> Selection | None:
        if not event.offers_recall or not 0 < len(event.rows) < MOST_ROWS:
            return None
        scale = CHARS_PER_TOKEN / outlook.terms.model.chars_per_token
        return prune_history.select(event.rows, outlook, self._view.tariff, self._view.config, scale=scale, at=event.at)

    def _prune(self, thread: Thread, event: Consulted) -> list[Order]:
        view = self._view
        size = (event.facts.size if event.agent == MAIN else 0) or thread.size
        if not view.may_prune(thread, event.at) or not size:
            return []
        model = event.facts.model if event.agent == MAIN else ""
        outlook = self._outlook(event.agent, thread, model=model, size=size, at=event.at)
        selection = self._select(event, outlook)
        effect = PruneEffect(size, refetches=0)
        if selection:
            outlook.size += selection.unsent_tokens
            left = min(outlook.size, thread.pruning.opening + selection.kept_tokens)
            effect = PruneEffect(left, refetches=selection.refetches, returning=selection.returning)
        prompts = self._prompts(thread, event)
        thread.pruning.note_look(outlook.size, effect, thread.requests)
        thread.pruning.prompts_fit = 0 < len(event.rows) < MOST_ROWS and keeping.all_fit(prompts)
        if event.cause is Cause.LOOK:
            return []
        if not selection or not self._is_worth_it(thread, event, outlook, effect):
            return []
        return self._replace(thread, event, selection, size=outlook.size, effect=effect)

    def _is_worth_it(self, thread: Thread, event: Consulted, outlook: Outlook, effect: PruneEffect) -> bool:
        if event.cause is not Cause.PRUNE:  # the other way is a summary
            return effect.left <= tuning.ENOUGH_FREED * min(outlook.size, outlook.compacts_at)
        cold = self._is_cold(event.agent, thread, event.facts, event.at)
        mid_turn = event.rows[-1].block.kind == "tool_result"
        return self._pays(thread, outlook, effect, event.at, cold=cold, mid_turn=mid_turn)

    def _replace(
        self, thread: Thread, event: Consulted, selection: Selection, size: int, effect: PruneEffect
    ) -> list[Order]:
        thread.pruning.begin(
            size, effect, kept_tokens=selection.kept_tokens, calls=selection.calls, requests=thread.requests
        )
        thread.follow(Cue.LET_GO)  # nothing will read the old history again
        order = ReplaceHistory(
            handles=[row.handle for row in selection.kept],
            listing=selection.listing,
            listing_at=selection.listing_at,
            listing_id=f"{LISTING_ID}{fingerprint(self._bookkeeper.identity, event.agent, str(event.at)):x}",
            effect=effect,
            must_stay=list(keeping.lasting_attachments(event.rows)),
        )
        if event.agent != MAIN:
            return [order]
        text = (
            f"CacheLane set aside {selection.calls:,} old tool calls ({round(size - effect.left, -3):,} tokens), which "
            "Claude can fetch back. `/cachelane keep` stops this."
        )
        return [order, Notice(text)]

    def note_loss(self, agent: str, at: float) -> None:
        """The client dropped something that should have stayed, so it does not work as we know it."""
        learned = self._view.lessons(self._bookkeeper.thread(agent))
        learned.stand_down(lessons.PRUNING, "Claude Code dropped a rule or a prompt along with a pruned call", at)

    def notice_other_history(self, facts: Facts) -> None:
        """After a rewind, or work that we did not see, what was known of the old history no longer holds."""
        main = self._bookkeeper.thread(MAIN)
        main.pruning.is_fresh = facts.size == 0 and not main.requests
        if not main.requests or main.compacted or main.pruning.pending or facts.size is None:
            return
        if not main.has_size(facts.size):
            main.pruning = Pruning(opening=main.pruning.opening, last_request=main.pruning.last_request)
            main.baseline.start_afresh()
