"""Token counts, as the API reports them, and what a reply is billed for."""

from typing import Any, NamedTuple

MOST_TOKENS = 10**10
_TRIFLING_TOKENS = 1024  # a cache's smallest entry
_TRIFLING_SHARE = 0.1
# A refusal before any output is free, except in these categories.
_BILLED_REFUSALS = "bio", "frontier_llm", "reasoning_extraction"


def count(value: object) -> int:
    """A reported count, or 0 for anything that cannot be one."""
    return value if type(value) is int and 0 <= value < MOST_TOKENS else 0


def as_object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_objects(value: object) -> list[dict[str, Any]]:
    return [as_object(item) for item in value] if isinstance(value, list) else []


class Usage(NamedTuple):
    input: int = 0
    cache_read: int = 0
    cache_write_5m: int = 0
    cache_write_1h: int = 0
    output: int = 0
    fast: bool = False
    us_only: bool = False
    searches: int = 0

    @property
    def prompt(self) -> int:
        return self.input + self.cache_read + self.cache_write_5m + self.cache_write_1h

    @property
    def written(self) -> int:
        return self.cache_write_5m + self.cache_write_1h

    def like(
        self, *, read: float = 0, written: float = 0, long: bool = False, input: int = 0, output: int = 0
    ) -> "Usage":
        """Other counts, at the same speed and place."""
        return Usage(
            input=input,
            cache_read=int(read),
            cache_write_5m=0 if long else int(written),
            cache_write_1h=int(written) if long else 0,
            output=output,
            fast=self.fast,
            us_only=self.us_only,
        )


NO_USAGE = Usage()
TOKEN_CLASSES = Usage._fields[:5]


class Billed(NamedTuple):
    """What one reply costs: its own usage, and the work that the API bills beside it."""

    usage: Usage
    context: int  # the prompt's size, which a loop of server tools reports several times over
    extras: tuple[tuple[str, Usage], ...] = ()  # by model; an empty name is the reply's own


def read_usage(raw: dict[str, Any]) -> Usage:
    tiers = as_object(raw.get("cache_creation")) or raw
    tools = raw.get("server_tool_use")
    short = count(tiers.get("ephemeral_5m_input_tokens"))
    long = count(tiers.get("ephemeral_1h_input_tokens"))
    written = count(raw.get("cache_creation_input_tokens"))
    return Usage(
        input=count(raw.get("input_tokens")),
        cache_read=count(raw.get("cache_read_input_tokens")),
        cache_write_5m=max(short, written - long),  # server tools write outside the split
        cache_write_1h=long,
        output=count(raw.get("output_tokens")),
        fast=raw.get("speed") == "fast",
        us_only=raw.get("inference_geo") == "us",
        searches=count(as_object(tools).get("web_search_requests")) if tools else 0,
    )


def read_billed(raw: dict[str, Any], refusal: str | None = None, declined: tuple[str, ...] = ()) -> Billed:
    """`refusal` is the category if the reply is one, and `declined` those of the attempts that a fallback replaced."""
    usage = read_usage(raw)
    steps = raw.get("iterations")
    context = usage.prompt
    extras = []
    if steps and (steps := as_objects(steps)) and (len(steps) > 1 or steps[0].get("type") != "message"):
        served_by = next((step.get("model") for step in steps if step.get("type") == "fallback_message"), None)
        categories = iter(declined)
        for step in steps:
            kind = step.get("type")
            model = str(step.get("model") or "")
            part = read_usage(step)._replace(fast=usage.fast and kind == "compaction", us_only=usage.us_only)
            if kind not in ("message", "fallback_message"):  # a compaction or an advisor
                extras.append((model, part))
            elif not served_by or model in ("", served_by):
                context = part.prompt or context
            elif next(categories, "") in _BILLED_REFUSALS or part.output:
                extras.append((model, part))
    if refusal is not None and not usage.output and refusal not in _BILLED_REFUSALS:
        usage = NO_USAGE
    return Billed(usage, context, tuple(extras))


def refusal_of(stop_reason: object, details: object) -> str | None:
    return str(as_object(details).get("category") or "") if stop_reason == "refusal" else None


def declined_in(blocks: list[dict[str, Any]]) -> tuple[str, ...]:
    return tuple(str(as_object(b.get("trigger")).get("category")) for b in blocks if b.get("type") == "fallback")


def lost_tokens(usage: Usage, cached: int) -> int:
    """How much of what the last request had cached was written again, if that is more than a trifle."""
    lost = min(cached, usage.prompt) - usage.cache_read
    return lost if lost >= max(_TRIFLING_TOKENS, _TRIFLING_SHARE * cached) and usage.written else 0
