"""Lays one request out under a set of decisions. The moves use it to see what each of their options would send."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from cachelane.core.cache import NOWHERE, Layout, look_up
from cachelane.core.config import Config
from cachelane.core.prompt import FIVE_MINUTES, GiveWay, Prompt
from cachelane.planner import markers
from cachelane.planner.accounting import lessons
from cachelane.planner.accounting.counting import Interpretation, interpretation_for
from cachelane.planner.accounting.lessons import Lessons
from cachelane.planner.forecast.references import References
from cachelane.planner.frozen import CLEAR, NOTHING_FROZEN, STUB, Effect, Frozen
from cachelane.planner.moves.repeats import Shrinker
from cachelane.planner.protection import Protection
from cachelane.planner.state import Conversation, Plan, Traits

NO_WAY_BACK = "cachelane_expand is not loaded, so nothing could be fetched back"


class Survey(NamedTuple):
    """The indexes of a history, built from nothing. That changes no state, so a large one can be done in a thread."""

    references: References
    shrinker: Shrinker

    @staticmethod
    def of(prompt: Prompt, frozen: Frozen, config: Config, *, for_shrinking: bool, give_way: GiveWay) -> Survey:
        references = References().follow(prompt, frozen.pruned, give_way)
        shrinker = Shrinker()
        if for_shrinking and (before := prompt.before_newest_turn) is not None:
            history = prompt.history.first(before + 1)
            earlier = Prompt(prompt.model, prompt.settings, head=prompt.head, history=history, markers={})
            protection = Protection(earlier, references, config)
            shrinker.shrink(earlier, frozen, fresh=before + 1, protection=protection, enabled=[], give_way=give_way)
        return Survey(references, shrinker)


@dataclass(slots=True)
class Draft:
    config: Config
    lessons: Lessons
    agent: str
    conversation: Conversation
    prompt: Prompt
    traits: Traits
    at: float
    plugin_prunes: bool = False  # so the proxy prunes nothing more

    @property
    def protection(self) -> Protection:
        return Protection(self.prompt, self.conversation.references, self.config)

    @property
    def interpretation(self) -> Interpretation:
        return interpretation_for(self.lessons, self.at)

    def allows(self, mechanism: str) -> bool:
        return self.lessons.allows(mechanism, self.at)

    @property
    def may_mark(self) -> bool:
        return self.traits.movable_markers and self.allows(lessons.MARKERS)

    @property
    def why_nothing_is_pruned(self) -> str:
        mechanism = lessons.CONTEXT_EDITING if self.conversation.model.checks_prefix else lessons.REWRITING
        if not self.config.may_prune:
            return "pruning is off"
        if not self.allows(mechanism):
            return f"{mechanism} has stood down"
        return "" if self.traits.side or self.prompt.offers_expand else NO_WAY_BACK

    @property
    def may_shrink(self) -> bool:
        """Not beside the client's own context editing, which could clear what a reference points at."""
        may_rewrite = not self.conversation.model.checks_prefix and self.allows(lessons.REWRITING)
        return may_rewrite and not self.traits.edits_its_own_context

    def _plan(self, effect: Effect, layout: Layout, placed: dict[int, int]) -> Plan:
        live = self.conversation.cache.live(layout, self.at)
        return Plan(
            agent=self.agent,
            conversation=self.conversation,
            traits=self.traits,
            at=self.at,
            layout=layout,
            effect=effect,
            markers=placed,
            live=live,
            lookup=look_up(self.prompt, live, placed),
            last=self.prompt.last,
        )

    def untouched(self) -> Plan:
        return self._plan(Effect(NOTHING_FROZEN), Layout(self.prompt), self.prompt.markers)

    def lay_out(self, frozen: Frozen, base: Mapping[int, int] | None = None, long_until: int = NOWHERE) -> Plan:
        """`base` stands in for the client's markers, and all up to `long_until` is cached for an hour."""
        prompt = self.prompt
        effect = self.conversation.effect(frozen, self.prompt, self.interpretation)
        plan = self._plan(effect, Layout(prompt, effect.edits), prompt.markers)
        if self.may_mark:
            may_promote = self.allows(lessons.PROMOTION)
            if may_promote and self.config["proxy.cache_ttl"] == "1h":
                long_until = prompt.last
            usable = plan.live if may_promote else [entry._replace(ttl=FIVE_MINUTES) for entry in plan.live]
            plan.markers = markers.place(prompt, base or prompt.markers, usable, long_until)
            if self.plugin_prunes:
                plan.markers = markers.with_opening(prompt, plan.markers)
            if plan.markers != prompt.markers:
                plan.lookup = look_up(prompt, plan.live, plan.markers)
        plan.clears = bool(effect.cleared) and not self._client_clears_as_much(plan)
        return plan

    def changed(self, plan: Plan, reason: str, frozen: Frozen | None = None, long_until: int = NOWHERE) -> Plan:
        changed = self.lay_out(frozen or plan.effect.frozen, None if self.prompt.markers else plan.markers, long_until)
        changed.shrunk_tokens = plan.shrunk_tokens
        changed.reasons = (*plan.reasons, reason)
        return changed

    def _client_clears_as_much(self, plan: Plan) -> bool:
        """The API takes one such edit. Whichever reaches further is sent, so that what was cleared stays cleared."""
        own = self.traits.own_edit
        scale = self.conversation.scale
        return bool(
            own
            and own.keep <= plan.keep
            and own.after_tokens < scale * self.prompt.tokens(self.prompt.last)
            and own.after_uses < len(self.prompt.uses)
            and own.at_least <= scale * plan.layout.edits.removed[-1]
        )

    def standing(self) -> Frozen:
        """The earlier decisions that are still allowed."""
        frozen = self.conversation.frozen
        checks_prefix = self.conversation.model.checks_prefix
        if frozen.pruned:
            is_of_another_kind = next(iter(frozen.pruned.values())).kind != (CLEAR if checks_prefix else STUB)
            if is_of_another_kind or self.why_nothing_is_pruned:
                frozen = replace(frozen, pruned={})
        return replace(frozen, shrunk={}) if frozen.shrunk and not self.may_shrink else frozen

    def needed_back(self, frozen: Frozen, *, check_globs: bool) -> set[str]:
        """The pruned results that were pinned since, made newest by a rewind, or relied on by an "unchanged" Read."""
        prompt = self.prompt
        checks_prefix = self.conversation.model.checks_prefix
        interpretation = self.interpretation
        turn, relied_on = self.conversation.references.relied_on
        needed = set(relied_on) if turn == prompt.turn else set()
        for use in reversed(prompt.uses):
            if prompt.blocks[use.result].turn < prompt.turn:
                break
            needed.add(use.id)
        if checks_prefix:  # the API may not take `keep: 0`
            needed.add(
                next((use.id for use in reversed(prompt.uses) if frozen.rules.clears(interpretation, prompt, use)), "")
            )
        if check_globs:
            protection = self.protection
            needed |= {use.id for use in prompt.uses if protection.chosen_by_user(prompt.blocks[use.call])}
        needed &= frozen.pruned.keys()
        if needed and checks_prefix:  # the frontier has to retreat past it
            first = min((prompt.blocks[use.call].turn for use in prompt.uses if use.id in needed), default=prompt.turn)
            needed |= {use.id for use in prompt.uses if prompt.blocks[use.call].turn >= first}
        return needed
