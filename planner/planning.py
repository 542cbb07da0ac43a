"""Plans one request: what to restore, prune and shrink, where the markers go, and for how long."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from cachelane.core import EXPAND_TOOL
from cachelane.core.cache import NOWHERE, Layout, look_up
from cachelane.core.config import Config
from cachelane.core.prompt import FIVE_MINUTES, ONE_HOUR, Prompt
from cachelane.planner import markers
from cachelane.planner.accounting import lessons
from cachelane.planner.forecast.habits import Habits
from cachelane.planner.frozen import CLEAR, NOTHING_FROZEN, STUB, Frozen
from cachelane.planner.moves.prune import Batch, Pruner, Terms, with_batch
from cachelane.planner.protection import Protection
from cachelane.planner.state import SPENDING_CAP, Conversation, Plan, Traits, anchor_of

# A conversation that has gone on for long tends to go on for longer.
REMAINING_BASE, REMAINING_PER_TURN, SUB_AGENT_SHARE = 20, 0.4, 0.5
# A refetch also costs the user's time and the model's attention. It is priced as this many cached tokens.
REFETCH_AVERSION = 500_000
SURE_REQUESTS = 3  # a session seldom ends sooner than this after any given request
# A warm prune is a bet that the session goes on. It must be nearly repaid by the requests that are as good as certain.
PRUNING_CAP = 1.025
FIRST_WARM_PRUNE = 20  # turns; before that, one refetch can be a tenth of the whole bill
WARM_PRUNE_EVERY = 4  # turns; the sums change slowly, and a look costs time on each request


@dataclass
class Planner:
    config: Config
    habits: Habits = field(default_factory=Habits)

    def plan(
        self, conversation: Conversation, prompt: Prompt, traits: Traits, now: float, *, decide: bool = True
    ) -> Plan:
        """With `decide` off, nothing new is pruned or shrunk. A side request only follows the frozen decisions."""
        if self.config["proxy.relay_only"]:
            return self.untouched(conversation, prompt, traits, now)
        frozen = self._allowed(conversation, prompt, traits)
        if traits.side:
            return self.lay_out(conversation, prompt, traits, now, frozen)
        conversation.references = conversation.references.follow(prompt, frozen.pruned)
        protection = Protection(prompt, conversation.references, self.config)
        frozen = self._restored(conversation, prompt, frozen, protection)
        plan = self.lay_out(conversation, prompt, traits, now, frozen)
        if len(frozen.pruned) < len(conversation.frozen.pruned):
            plan.reasons.append(f"restored {len(conversation.frozen.pruned) - len(frozen.pruned)} pruned results")
        return self._promoted(self._shrunk(self._pruned(plan, protection), protection)) if decide else plan

    def untouched(self, conversation: Conversation, prompt: Prompt, traits: Traits, now: float) -> Plan:
        layout, effect = Layout(prompt), conversation.effect(NOTHING_FROZEN, prompt)
        live = conversation.cache.live(layout, now)
        lookup = look_up(prompt, live, prompt.markers)
        return Plan(conversation, traits, now, layout, effect, prompt.markers, live, lookup, prompt.last)

    def lay_out(
        self,
        conversation: Conversation,
        prompt: Prompt,
        traits: Traits,
        now: float,
        frozen: Frozen,
        long_until: int = NOWHERE,
    ) -> Plan:
        effect = conversation.effect(frozen, prompt)
        layout = Layout(prompt, effect.edits)
        live, placed = conversation.cache.live(layout, now), prompt.markers
        if traits.movable_markers and conversation.lessons.allows(lessons.MARKERS):
            if not placed and not traits.side:
                least = max(self.config["thresholds.cache_min_tokens"], conversation.model.min_prefix)
                # One-off requests never read what they wrote, so they stop being marked once that costs too much.
                tail = prompt.turn > 0 or conversation.account.affords(conversation.model, 0)
                placed = markers.injected(layout, least / conversation.scale, tail=tail)
            may_promote = conversation.lessons.allows(lessons.PROMOTION)
            if may_promote and self.config["proxy.cache_ttl"] == "1h":
                long_until = prompt.last
            usable = live if may_promote else [entry._replace(ttl=FIVE_MINUTES) for entry in live]
            placed = markers.place(prompt, placed, usable, anchor_of(effect, prompt), long_until)
        return Plan(conversation, traits, now, layout, effect, placed, live, look_up(prompt, live, placed), prompt.last)

    def may_prune(self, conversation: Conversation, prompt: Prompt, traits: Traits) -> bool:
        if conversation.model.checks_prefix:
            possible = conversation.lessons.allows(lessons.CONTEXT_EDITING) and not traits.edits_its_own_context
        else:
            possible = conversation.lessons.allows(lessons.REWRITING)
        return possible and self.config["pruner.enabled"] and (traits.side or prompt.offers(EXPAND_TOOL))

    def may_ping(self, conversation: Conversation, traits: Traits) -> bool:
        wanted = self.config["keepalive.policy"] != "off" and not self.config["proxy.relay_only"]
        return wanted and traits.pingable and not traits.subscription and conversation.lessons.allows(lessons.KEEPALIVE)

    def _may_shrink(self, conversation: Conversation, traits: Traits) -> bool:
        """Not beside the client's own context editing, which could clear what a reference points at."""
        may_rewrite = not conversation.model.checks_prefix and conversation.lessons.allows(lessons.REWRITING)
        return may_rewrite and not traits.edits_its_own_context

    def _allowed(self, conversation: Conversation, prompt: Prompt, traits: Traits) -> Frozen:
        frozen, checks_prefix = conversation.frozen, conversation.model.checks_prefix
        other_kind = frozen.pruned and next(iter(frozen.pruned.values())).kind != (CLEAR if checks_prefix else STUB)
        if other_kind or (frozen.pruned and not self.may_prune(conversation, prompt, traits)):
            frozen = replace(frozen, pruned={})
        if frozen.shrunk and not self._may_shrink(conversation, traits):
            frozen = replace(frozen, shrunk={})
        return frozen

    def _restored(self, conversation: Conversation, prompt: Prompt, frozen: Frozen, protection: Protection) -> Frozen:
        """Brings back what was pinned since, made newest by a rewind, or relied on by an "unchanged" Read."""
        if not frozen.pruned:
            return frozen
        turn, relied_on = conversation.references.relied_on
        needed = set(relied_on) if turn == prompt.turn else set()
        for use in reversed(prompt.uses):
            if prompt.blocks[use.result].turn < prompt.turn:
                break
            needed.add(use.id)
        if conversation.model.checks_prefix:  # the API may not take `keep: 0`
            needed.add(next((use.id for use in reversed(prompt.uses) if frozen.rules.clears(prompt, use)), ""))
        chosen = self.config["classification.pin"], self.config["classification.exclude"]
        if chosen != conversation.checked_globs:
            pinned = {use.id for use in prompt.uses if protection.chosen_by_user(prompt.blocks[use.call])}
            needed |= pinned
            conversation.checked_globs = None if pinned & frozen.pruned.keys() else chosen
        needed &= frozen.pruned.keys()
        if needed and conversation.model.checks_prefix:  # the frontier has to retreat past it
            first = min((prompt.blocks[use.call].turn for use in prompt.uses if use.id in needed), default=prompt.turn)
            needed |= {use.id for use in prompt.uses if prompt.blocks[use.call].turn >= first}
        return frozen.without(needed) if needed else frozen

    def remaining_requests(self, plan: Plan) -> float:
        turn, share = plan.prompt.turn, SUB_AGENT_SHARE if plan.traits.sub_agent else 1
        promised = plan.conversation.references.tasks.promised_requests(turn)
        return (REMAINING_BASE + REMAINING_PER_TURN * turn) * share + promised

    def _pause_cost(self, plan: Plan) -> float:
        """What pauses add to a 5-minute token's cost, per request."""
        if plan.traits.sub_agent:  # it never waits for the user
            return 0
        rates, pings = plan.conversation.model.rates, self.may_ping(plan.conversation, plan.traits)
        return self.habits.short_tier_cost(rates.read, rates.write_5m - rates.read, pings=pings)

    def terms(self, plan: Plan) -> Terms:
        rates, remaining = plan.conversation.model.rates, self.remaining_requests(plan)
        long = plan.ttl == ONE_HOUR
        write, aversion = rates.write_1h if long else rates.write_5m, REFETCH_AVERSION * self.habits.refetch_pressure()
        # Sessions differ more than users do, so this one's own long pauses count too.
        cold_rate = max(self.habits.cold_starts_per_request(), plan.conversation.cold_starts / (plan.prompt.turn + 1))
        return Terms(
            read=rates.read,
            write=write,
            hold_if_cold=remaining * (rates.read + (0 if long else self._pause_cost(plan))),
            hold_if_warm=rates.read / (1 / remaining + cold_rate),
            refetch=rates.read * (plan.layout.total + aversion),
        )

    def pruner(self, plan: Plan, protection: Protection) -> Pruner:
        return Pruner(plan.layout, plan.effect, protection, stubs=not plan.conversation.model.checks_prefix)

    def _again(self, plan: Plan, frozen: Frozen, reason: str, long_until: int = NOWHERE) -> Plan:
        changed = self.lay_out(plan.conversation, plan.prompt, plan.traits, plan.at, frozen, long_until)
        changed.batch, changed.shrunk_tokens, changed.reasons = plan.batch, plan.shrunk_tokens, [*plan.reasons, reason]
        return changed

    def _within_cap(self, plan: Plan, instead_of: Plan, cap: float, reserve: float = 0, requests: int = 0) -> bool:
        """Whether the session would be within `cap` of plain Claude Code's bill, if it ended after `requests` more."""
        if plan.cost + reserve <= instead_of.cost:
            return True
        conversation, prompt = plan.conversation, plan.prompt
        unaided = Layout(prompt, conversation.references.unaided)
        lookup = look_up(prompt, conversation.unaided_cache.live(unaided, plan.at), prompt.markers)
        baseline = conversation.model.rates.of_prompt(lookup.usage(unaided, conversation.scale))
        reads = requests * conversation.model.rates.read * conversation.scale
        paid = plan.cost + reserve + reads * plan.layout.total
        return conversation.account.affords(conversation.model, paid, baseline + reads * unaided.total, cap)

    def _pruned(self, plan: Plan, protection: Protection) -> Plan:
        conversation, prompt = plan.conversation, plan.prompt
        if not self.is_time_to_look(plan) or not self.may_prune(conversation, prompt, plan.traits):
            return plan
        batch = self.pruner(plan, protection).best(plan.live, self.terms(plan))
        if not batch:
            return plan
        moment = "the reads saved should repay the rewrite" if batch.warm else "the prefix is being written anyway"
        reason = f"pruned {len(batch.uses)} results, about {int(batch.freed * conversation.scale)} tokens: {moment}"
        pruned = self._again(plan, with_batch(plan.effect, prompt, batch), reason)
        pruned.batch = batch
        return pruned if self.accepts(pruned, plan, batch) else plan

    def is_time_to_look(self, plan: Plan) -> bool:
        if not plan.is_warm:
            return True
        turn, is_allowed = plan.prompt.turn, plan.conversation.lessons.allows(lessons.WARM_PRUNING)
        return is_allowed and turn >= FIRST_WARM_PRUNE and not (plan.prompt.answers_a_call and turn % WARM_PRUNE_EVERY)

    def accepts(self, pruned: Plan, plan: Plan, batch: Batch) -> bool:
        """Checks a batch against the markers that it really gets, and against the session's cap."""
        terms, scale = self.terms(plan), plan.conversation.scale
        later = (batch.freed - batch.returning) * (terms.hold_if_warm if batch.warm else terms.hold_if_cold)
        if (pruned.cost - plan.cost) / scale >= later - batch.returning * terms.write - batch.refetches * terms.refetch:
            return False
        promised = SURE_REQUESTS + plan.conversation.references.tasks.promised_requests(plan.prompt.turn)
        refetching = batch.refetches * terms.read * pruned.layout.total
        refetching += batch.returning * (terms.write + promised * terms.read)
        return self._within_cap(pruned, plan, SPENDING_CAP) and self._within_cap(
            pruned, plan, PRUNING_CAP, refetching * scale, promised
        )

    def _shrunk(self, plan: Plan, protection: Protection) -> Plan:
        conversation, prompt, enabled = plan.conversation, plan.prompt, self.config.shrinkers
        if not enabled or not self._may_shrink(conversation, plan.traits) or not prompt.offers(EXPAND_TOOL):
            return plan
        fresh = prompt.last + 1
        while fresh and prompt.blocks[fresh - 1].role != "assistant":
            fresh -= 1
        if prompt.extends(*conversation.sent):
            fresh = max(fresh, conversation.sent[0] + 1)
        before = plan.effect.frozen
        frozen = conversation.shrinker.shrink(prompt, before, fresh, protection, enabled)
        if frozen is before:
            return plan
        shrunk = self._again(plan, frozen, f"shrank {len(frozen.shrunk) - len(before.shrunk)} new results")
        shrunk.shrunk_tokens = plan.layout.total - shrunk.layout.total
        return shrunk

    def _promoted(self, plan: Plan) -> Plan:
        """Moves what is being written anyway to the 1-hour tier, where this user's pauses would cost more."""
        conversation, config = plan.conversation, self.config
        if (
            config["keepalive.policy"] != "auto"
            or config["proxy.cache_ttl"] != "auto"
            or plan.lookup.short == plan.lookup.long
            or plan.layout.total * conversation.scale < config["keepalive.large_prefix_threshold_tokens"]
        ):
            return plan
        if any(entry.ttl == FIVE_MINUTES and entry.block == plan.lookup.hit >= 0 for entry in plan.live):
            return plan  # a 1-hour marker would disregard that entry, and write it all again
        rates = conversation.model.rates
        worth = self.remaining_requests(plan) * self._pause_cost(plan)
        if worth <= rates.write_1h - rates.write_5m:
            return plan
        promoted = self._again(plan, plan.effect.frozen, "wrote for an hour: pauses would cost more", plan.last)
        is_possible = promoted.markers != plan.markers
        return promoted if is_possible and self._within_cap(promoted, plan, SPENDING_CAP) else plan
