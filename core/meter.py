"""Learns how a plan's meter weighs tokens, from its rises and the tokens between them. Quick commands import this.

A rise is taken to be `scale * (written + read_weight * read + output_weight * output)`, plus use that was not seen.
The fit is least squares, pulled toward the published estimate by as much as the evidence is thin. Unseen use may grow
with time or with the number of requests, so both get a term of their own: otherwise they would pass for reads.

The limit itself can change, as in a promotion. So the stretches are cut into eras of one scale, and each era's rises
are brought to the scale of the present one.
"""

from __future__ import annotations

from collections import namedtuple
from math import sqrt

# Against a write, which is 1.
Weights = namedtuple("Weights", ("read", "output"))
# The tokens between two readings, each times its model's input price, and how far the meter rose meanwhile.
Stretch = namedtuple("Stretch", ("rise", "written", "read", "output", "seconds", "requests"))
Fit = namedtuple("Fit", ("weights", "low", "high", "stretches", "is_learned"))

PUBLISHED = Weights(read=0.011, output=5.0)  # as subscribers have fitted it; Anthropic publishes none
_DOUBT = Weights(read=0.04, output=2.0)  # one standard deviation of that estimate
_SIGMAS = 3  # wider than 95%, since unseen use comes in bursts
_ROUNDING = 0.3  # points; what rounding leaves of a rise that is measured from one tick to another
_FEWEST = 8
_NEW_ERA = 1.3  # times as dear, or as cheap
_SHORTEST_ERA = 4  # stretches in a row
_LASTING_ERA = 12  # stretches; a shorter time of dearer use is more likely another machine's
_UNFITTED = Fit(PUBLISHED, Weights(0.0, 1.0), Weights(0.1, 10.0), stretches=0, is_learned=False)


def _inverse(matrix: list[list[float]]) -> list[list[float]]:
    size = len(matrix)
    rows = [[*row, *(float(i == j) for j in range(size))] for i, row in enumerate(matrix)]
    for i in range(size):  # positive definite, so no pivot is zero
        rows[i] = [value / rows[i][i] for value in rows[i]]
        rows = [
            row if j == i else [a - row[i] * b for a, b in zip(row, rows[i], strict=True)] for j, row in enumerate(rows)
        ]
    return [row[size:] for row in rows]


def _dot(first: list[float], second: list[float]) -> float:
    return sum([a * b for a, b in zip(first, second, strict=True)])


def quota(weights: Weights, written: float, read: float, output: float) -> float:
    return float(written + weights.read * read + weights.output * output)


def _ratios(weights: Weights, stretches: list[Stretch]) -> list[float]:
    return [one.rise / quota(weights, one.written, one.read, one.output) for one in stretches]


def _calm(ratios: list[float]) -> float:
    """Unseen use only ever adds to a rise, so the calmer stretches show the true scale."""
    return sorted(ratios)[len(ratios) // 4]


def _eras(ratios: list[float]) -> list[slice]:
    eras = []
    start = 0
    for cut in range(_SHORTEST_ERA, len(ratios) - _SHORTEST_ERA + 1):
        if cut - start < _SHORTEST_ERA:
            continue
        lately = sorted(ratios[max(start, cut - _LASTING_ERA) : cut])
        usual = lately[len(lately) // 2]
        following = ratios[cut : cut + _SHORTEST_ERA]
        if min(following) > usual * _NEW_ERA or max(following) < usual / _NEW_ERA:
            eras.append(slice(start, cut))
            start = cut
    return [*eras, slice(start, len(ratios))]


def scale(weights: Weights, stretches: list[Stretch]) -> tuple[float | None, float]:
    """Points of the meter for a unit of quota at the present limit, and the relative doubt in that."""
    every = _ratios(weights, [one for one in stretches if one.written])
    if not every:
        return None, 1.0
    *earlier, last = _eras(every)
    ratios = every[last]
    if earlier and len(ratios) < _LASTING_ERA and _calm(ratios) > _calm(every[earlier[-1]]):
        ratios = every[earlier[-1]]
    usual = _calm(ratios)
    lowest = sorted(ratios)[len(ratios) // 20]
    return usual, min(0.1, 1 - lowest / usual) + 0.3 / sqrt(len(ratios))


def _at_one_scale(weights: Weights, stretches: list[Stretch]) -> list[Stretch]:
    ratios = _ratios(weights, stretches)
    eras = _eras(ratios)
    present = _calm(ratios[eras[-1]])
    levelled = []
    for era in eras:
        factor = present / _calm(ratios[era])
        levelled += [one._replace(rise=one.rise * factor) for one in stretches[era]]
    return levelled


def fit(stretches: list[Stretch]) -> Fit:
    """The eras are told by the weights and the weights by the eras, so each is improved in turn."""
    stretches = [one for one in stretches if one.written > 0]
    found = _fit_one_scale(stretches)
    for _ in range(3):
        if len(_eras(_ratios(found.weights, stretches))) == 1:
            break
        found = _fit_one_scale(_at_one_scale(found.weights, stretches))
    return found


def _fit_one_scale(stretches: list[Stretch]) -> Fit:
    unfitted = _UNFITTED._replace(stretches=len(stretches))
    if len(stretches) < _FEWEST:
        return unfitted
    rises = [one.rise for one in stretches]
    usual = _calm(_ratios(PUBLISHED, stretches))
    # The unknowns: the scale, how far each weight is from the published one (in doubts), and the two unseen terms.
    columns = [
        [usual * quota(PUBLISHED, s.written, s.read, s.output) for s in stretches],
        [usual * _DOUBT.read * s.read for s in stretches],
        [usual * _DOUBT.output * s.output for s in stretches],
    ]
    for unseen in [s.seconds for s in stretches], [s.requests for s in stretches]:
        columns.append([value * 0.3 * sum(rises) / (sum(unseen) or 1) for value in unseen])
    products = [[_dot(a, b) for b in columns] for a in columns]
    variance = _ROUNDING**2
    for _ in range(3):
        pulled = [list(row) for row in products]
        for i in range(1, len(pulled)):  # all but the scale are pulled toward zero
            pulled[i][i] += variance
        inverse = _inverse(pulled)
        found = [_dot(row, [_dot(column, rises) for column in columns]) for row in inverse]
        errors = [rise - _dot(found, list(row)) for rise, *row in zip(rises, *columns, strict=True)]
        variance = max(_ROUNDING**2, _dot(errors, errors) / (len(errors) - len(columns)))
    if found[0] <= _SIGMAS * sqrt(variance * inverse[0][0]):  # the rises do not follow our tokens
        return unfitted
    best = []
    low = []
    high = []
    for i, (published, doubt) in enumerate(zip(PUBLISHED, _DOUBT, strict=True), 1):
        shift = found[i] / found[0]
        spread = variance * (inverse[i][i] - 2 * shift * inverse[0][i] + shift**2 * inverse[0][0])
        value = published + doubt * shift
        margin = _SIGMAS * doubt * sqrt(max(0, spread)) / found[0]
        best.append(max(0, value))
        low.append(max(0, value - margin))
        high.append(max(0, value) + margin)
    return Fit(Weights(*best), Weights(*low), Weights(*high), len(stretches), is_learned=True)
