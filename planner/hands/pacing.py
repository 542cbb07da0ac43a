"""Carries an account's pace into one session: its orders, its announcements, and the user's choices that end a step."""

from __future__ import annotations

from cachelane.core import words
from cachelane.core.pace import EFFORTS, LOWER_EFFORT, QUIET, SMALL_READERS, STEP_NAMES
from cachelane.planner.bookkeeper import Bookkeeper
from cachelane.planner.events import Metered, Spawning
from cachelane.planner.orders import LowerEffort, Notice, Order, TakeSteps, UseSmallModel
from cachelane.planner.pace import Pace
from cachelane.planner.state import Paced


class Pacing:
    def __init__(self, bookkeeper: Bookkeeper) -> None:
        self._bookkeeper = bookkeeper
        self._view = bookkeeper.view

    @property
    def _paced(self) -> Paced:
        return self._bookkeeper.client.paced

    def _note_objections(self, pace: Pace, event: Metered) -> None:
        paced = self._paced
        choices = event.choices
        if paced.quiet_choice and choices.quiet and choices.quiet != paced.quiet_choice:
            pace.overrule(QUIET)
        has_new_effort = choices.effort and choices.effort != paced.efforts.get(event.model, choices.effort)
        if has_new_effort or choices.chose_effort:
            pace.overrule(LOWER_EFFORT)
        if event.effort_broke_the_cache and paced.lowers_effort:  # the model table was wrong
            pace.overrule(LOWER_EFFORT)
        paced.quiet_choice = choices.quiet or paced.quiet_choice
        if not choices.effort:
            return
        paced.efforts[event.model] = choices.effort
        if LOWER_EFFORT not in pace.steps:
            pace.efforts[event.model] = choices.effort
            paced.has_chosen_before = True

    def _lower_efforts(self, pace: Pace, model: str) -> dict[str, str]:
        """A session that is started later, at another level than the usual, has had that chosen for it."""
        if not self._bookkeeper.knowledge.models[model].takes_effort_per_message:  # elsewhere a change breaks the cache
            return {}
        paced = self._paced
        known = (paced.efforts if paced.has_chosen_before else pace.efforts).get(model)
        levels = [known] if known else list(EFFORTS)
        return {level: pace.lowered(level) for level in levels if pace.lowered(level) != level}

    def _announcement(self, pace: Pace, steps: list[str], efforts: dict[str, str]) -> list[Order]:
        named = {step: STEP_NAMES[step] for step in steps if step != LOWER_EFFORT}
        if efforts:
            said = " or ".join(f"{new} in place of {old}" for old, new in efforts.items())
            named[f"{LOWER_EFFORT} {min(efforts.values())}"] = f"effort {said}"
        news = [name for name in named if name not in self._paced.announced]
        self._paced.announced += news
        if not news:
            return []
        text = (
            f"So that your {words.window_name(pace.kind)} limit lasts: "
            f"{'; '.join(named[name] for name in news)}. `/cachelane pace off` ends this."
        )
        return [Notice(text)]

    def metered(self, event: Metered) -> list[Order]:
        pace = self._bookkeeper.knowledge.paces.setdefault(event.account, Pace())
        paced = self._paced
        self._note_objections(pace, event)
        is_on = self._bookkeeper.knowledge.config["pace.enabled"]
        if not is_on:
            pace.start_afresh()
        elif event.forecasts is not None:
            pace.follow(event.forecasts, event.shares, event.at, at_a_prompt=event.at_a_prompt)
        applies_here = self._view.is_active and pace.models in event.model
        steps = pace.steps if applies_here else []
        orders: list[Order] = []
        if paced.announced and not pace.level:
            paced.announced = []
            if is_on:
                orders.append(Notice("Your limit should now last, so Claude Code works as usual again."))
        efforts = {}
        model = event.model
        if event.at_a_prompt:
            efforts = self._lower_efforts(pace, model) if LOWER_EFFORT in steps else {}
            if efforts or paced.lowers_effort:
                orders.append(LowerEffort(model, efforts))
            paced.lowers_effort = bool(efforts)
        steps = [step for step in steps if step != LOWER_EFFORT or paced.lowers_effort]
        if steps or paced.steps:
            orders.append(TakeSteps(is_quiet=QUIET in steps, asks_at_spawn=SMALL_READERS in steps))
        paced.steps = steps
        if applies_here or not pace.level:
            pace.in_force = steps
        return orders + self._announcement(pace, steps, efforts)

    def spawning(self, event: Spawning) -> list[Order]:
        is_wanted = SMALL_READERS in self._paced.steps and self._view.config["pace.enabled"] and self._view.is_active
        return [UseSmallModel()] if is_wanted and event.only_reads and not event.names_a_model else []
