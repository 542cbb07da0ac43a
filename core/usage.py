"""Token counts, as the API reports them."""

from typing import Any, NamedTuple

MOST_TOKENS = 10**10


def count(value: object) -> int:
    """A reported count, or 0 for anything that cannot be one."""
    return value if type(value) is int and 0 <= value < MOST_TOKENS else 0


class Usage(NamedTuple):
    input: int = 0
    cache_read: int = 0
    cache_write_5m: int = 0
    cache_write_1h: int = 0
    output: int = 0
    fast: bool = False
    us_only: bool = False

    @property
    def prompt(self) -> int:
        return self.input + self.cache_read + self.cache_write_5m + self.cache_write_1h

    @property
    def written(self) -> int:
        return self.cache_write_5m + self.cache_write_1h

    def plus(self, *, read: int = 0, written: int = 0, long: bool = False) -> "Usage":
        return self._replace(
            cache_read=self.cache_read + read,
            cache_write_5m=self.cache_write_5m + written * (not long),
            cache_write_1h=self.cache_write_1h + written * long,
        )


TOKEN_CLASSES = Usage._fields[:5]


def read_usage(raw: dict[str, Any]) -> Usage:
    tiers = raw.get("cache_creation")
    short = long = 0
    if isinstance(tiers, dict):
        short, long = count(tiers.get("ephemeral_5m_input_tokens")), count(tiers.get("ephemeral_1h_input_tokens"))
    usage = Usage(
        count(raw.get("input_tokens")),
        count(raw.get("cache_read_input_tokens")),
        max(short, count(raw.get("cache_creation_input_tokens")) - long),  # server tools write outside the split
        long,
        count(raw.get("output_tokens")),
        raw.get("speed") == "fast",
        raw.get("inference_geo") == "us",
    )
    iterations = raw.get("iterations")
    for step in iterations if isinstance(iterations, list) else ():
        if isinstance(step, dict) and step.get("type") == "compaction":  # billed, but left out of the totals
            extra = read_usage(step | {"iterations": None})
            usage = Usage._make([a + b for a, b in zip(usage[:5], extra, strict=False)] + list(usage[5:]))
    return usage
