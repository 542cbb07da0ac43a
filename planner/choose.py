"""The one place where options are compared, and where the cap is applied."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from cachelane.core.bill import DOLLARS, NOTHING, QUOTA, Bill, Tariff
from cachelane.planner import tuning

T = TypeVar("T")


class Option(NamedTuple, Generic[T]):
    """Something that could be done. `what` is for the session to carry out."""

    what: T
    now: Bill = NOTHING  # certain
    later: Bill = NOTHING  # expected, and only to be compared among the options of one choice
    at_risk: Bill = NOTHING  # unlikely, but the cap must have room for it


@dataclass(slots=True)
class Account:
    """A session's bill beside plain Claude Code's, in dollars and in quota. The cap holds in both."""

    paid: float = 0
    plain: float = 0
    paid_quota: float = 0
    plain_quota: float = 0

    def add(self, paid: Bill, plain: Bill, at: float) -> None:
        self.paid += DOLLARS.worth(paid, at)
        self.plain += DOLLARS.worth(plain, at)
        self.paid_quota += QUOTA.worth(paid, at)
        self.plain_quota += QUOTA.worth(plain, at)


class Budget(NamedTuple):
    """What a choice is made under. `promised` is in flight, and `plain` what plain Claude Code pays for this one."""

    account: Account
    tariff: Tariff
    at: float
    promised: Bill = NOTHING
    plain: Bill = NOTHING

    def worth(self, option: Option[T]) -> float:
        return self.tariff.worth(option.now + option.later, self.at)

    def affords(self, bill: Bill) -> bool:
        account = self.account
        committed = bill + self.promised
        sides = [(DOLLARS, account.paid, account.plain)]
        if self.tariff.weights:
            sides.append((QUOTA, account.paid_quota, account.plain_quota))
        return all(
            paid + tariff.worth(committed, self.at) <= tuning.SPENDING_CAP * (plain + tariff.worth(self.plain, self.at))
            for tariff, paid, plain in sides
        )


def cheapest(budget: Budget, default: Option[T], options: Iterable[Option[T]]) -> Option[T]:
    """What would be chosen if there were no cap."""
    return min([default, *options], key=budget.worth)


def choose(budget: Budget, default: Option[T], options: Iterable[Option[T]]) -> Option[T]:
    """The cheapest option that the cap allows. The default is always allowed, and so is whatever risks no more."""
    best = default
    least = None
    for option in options:
        if least is None:  # most choices have no option, and then nothing need be priced
            least = budget.worth(default)
        worth = budget.worth(option)
        if worth >= least:
            continue
        exposure = option.now + option.at_risk
        if DOLLARS.worth(exposure - default.now, budget.at) <= 0 or budget.affords(exposure):
            best = option
            least = worth
    return best
