"""The advice in words, for the terminal and the HTML report. `tune` imports this before anything heavy."""

from __future__ import annotations

from cachelane.core import words

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

CEILINGS = (
    '"At most" is a ceiling, not a saving: more steps would shrink it, or make it a loss. Ceilings do not add up.'
)


def worth(change: dict[str, Any], currency: str) -> str:
    if change["ceiling_share"] is None:
        return words.worth(change, currency)
    share = words.percent(change["ceiling_share"])
    if currency == "quota":
        return f"at most {share} of your quota"
    return f"at most {words.dollars(change['ceiling_usd'])}, {share} of the bill"


def caveats(changes: list[dict[str, Any]]) -> list[str]:
    return [CEILINGS] if any(change["ceiling_share"] is not None for change in changes) else []


def _how(change: dict[str, Any]) -> str:
    command = f"`cachelane tune --apply {change['name']}`"
    if len(change["items"]) > 1:
        return f"{command}, or `--apply {change['name']}:{change['items'][0]}` for just one"
    return command


def lines(advice: dict[str, Any]) -> list[str]:
    said = []
    for change in advice["changes"]:
        said += ["", f"{change['title']}: {worth(change, advice['currency'])}"]
        said.append(f"  {change['group'].capitalize()}. {change['trade_off']}".rstrip())
        if change["settings"]:
            said.append(f"  {_how(change)}")
    if notes := [*caveats(advice["changes"]), *advice["obstacles"]]:
        said += ["", *notes]
    return said
