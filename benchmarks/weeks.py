"""A subscriber's weeks: how near the forecast comes, and how much longer `pace` makes a limit last."""

import random
import shutil
import time
from statistics import mean

from cachelane.core.meter import PUBLISHED
from cachelane.core.turn import Turn
from cachelane.core.usage import Usage
from cachelane.core.week import DAY, HOUR, WEEK
from cachelane.history import intake
from cachelane.store import database, ledger, limits, paths
from cachelane.store.readings import SEVEN_DAY, Reading
from tests import paced_week
from tests.helpers import Mock, Rig, set_config, write

PEOPLE = 100
DAYS = 1, 3, 5
USUAL_PERCENT = 40  # of the limit, so that hardly any week is cut short


def _sessions(folder):
    """Each session's quarter hours with their quota, from the Thursday on which its week of the epoch began."""
    intake.catch_up([folder])
    query = "SELECT session, slot, total(written + ? * read + ? * spoken) FROM slots GROUP BY 1, 2"
    sessions = {}
    for session, slot, quota in database.read(lambda db: db.execute(query, PUBLISHED).fetchall()):
        sessions.setdefault(session, []).append((slot * database.SLOT % WEEK, quota))
    return list(sessions.values())


def _laid_out(sessions, chance, start, past_weeks):
    """Each week draws its own sessions, and each of those keeps its weekday and its hours."""
    usual = chance.randint(8, 30)
    points = USUAL_PERCENT / (usual * mean(sum(quota for _, quota in session) for session in sessions))
    use = []
    for number in range(-past_weeks, 1):
        for session in chance.choices(sessions, k=round(usual * chance.uniform(0.6, 1.4))):
            use += [(start + number * WEEK + (at - start) % WEEK, quota) for at, quota in session]
    return sorted(use), points


def _errors(db, use, points, start):
    """For each day, of the forecast and of a straight line, in points of a meter on which a usual week is 100."""
    meter = limits.own_meter(db)
    truth = points * sum(quota for at, quota in use if at >= start)
    waiting = list(reversed(use))
    used = 0
    errors = []
    for day in DAYS:
        now = start + day * DAY
        while waiting and waiting[-1][0] < now:
            at, quota = waiting.pop()
            ledger.add_turn(db, Turn(at, "s", usage=Usage(input=1), token_usd=quota, subscription=True))
            if at >= start:
                used += points * quota
                meter.add("s", [Reading(SEVEN_DAY, round(used), start + WEEK)], at)
        meter.add("s", [Reading(SEVEN_DAY, round(used), start + WEEK)], now)
        guesses = limits.standing(meter, SEVEN_DAY, now)["forecast_percent"] or used, round(used) * 7 / day
        errors.append([abs(guess - truth) * 100 / USUAL_PERCENT for guess in guesses])
    return errors


def forecast(folder):
    if not folder:
        return "set RECORDED_SESSIONS to a folder of transcripts"
    sessions = _sessions(folder)
    figures = {}
    for past_weeks in 4, 0:
        errors = []
        for person in range(PEOPLE):
            shutil.rmtree(paths.home())
            chance = random.Random(person)
            start = time.time() // WEEK * WEEK + chance.randrange(7 * 24) * HOUR
            use, points = _laid_out(sessions, chance, start, past_weeks)
            errors.append(write(lambda db: _errors(db, use, points, start)))  # noqa: B023
        for day, of_the_day in zip(DAYS, zip(*errors, strict=True), strict=True):
            ours, straight = (round(mean(column), 1) for column in zip(*of_the_day, strict=True))
            figures[f"day {day}, after {past_weeks} weeks"] = {"forecast": ours, "straight_line": straight}
    return figures


def _week(demand, seed, *, is_pacing):
    shutil.rmtree(paths.home(), ignore_errors=True)
    set_config({"pace.enabled": is_pacing})
    with Mock() as mock, Rig(mock) as rig:
        user, done = paced_week.play(rig, demand, seed)
    return done, mean(steps != (False, False, "xhigh") for steps in user.steps)


def pace():
    """By the week's demand, in percent of the limit: means of ten weeks."""
    figures = {}
    for demand in 55, 80, 125, 200:
        plain = [_week(demand, seed, is_pacing=False) for seed in range(10)]
        paced = [_week(demand, seed, is_pacing=True) for seed in range(10)]
        figures[demand] = {
            "work_done": round(mean(done for done, _ in plain), 3),
            "work_done_with_pace": round(mean(done for done, _ in paced), 3),
            "prompts_with_a_step": round(mean(share for _, share in paced), 3),
        }
    return figures
