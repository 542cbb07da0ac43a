"""The cache model against cases worked by hand from the API's documents. Every block here is 1,000 tokens."""

from cachelane.core.cache import Layout, PromptCache
from cachelane.formats.request import parse
from cachelane.formats.rewrite import dump

MINUTE, HOUR = 60, 3600


class Cache:
    def __init__(self):
        self._cache = PromptCache()

    def send(self, blocks, markers, at):
        """Each letter is a block. Returns how many were uncached, read, written for 5 minutes, and for an hour."""
        content = [{"type": "text", "text": letter * 2500} for letter in blocks]
        prompt = parse(dump({"model": "m", "messages": [{"role": "user", "content": content}]})).prompt
        layout = Layout(prompt)
        usage = self._cache.send(layout, markers, at).usage(layout)
        return tuple(round(tokens * len(blocks) / layout.total) for tokens in usage[:4])


def test_only_what_is_before_a_marker_is_written_and_then_read():
    cache = Cache()
    assert cache.send("abc", {}, 0) == (3, 0, 0, 0)
    assert cache.send("abc", {1: 300}, 1) == (1, 0, 2, 0)
    assert cache.send("abcde", {4: 300}, 2) == (0, 2, 3, 0)


def test_an_entry_exists_only_where_a_marker_was():
    cache = Cache()
    cache.send("abcd", {3: 300}, 0)
    assert cache.send("abcx", {3: 300}, 1) == (0, 0, 4, 0)


def test_a_change_spoils_everything_after_it():
    cache = Cache()
    cache.send("abcd", {0: 300, 2: 300, 3: 300}, 0)
    assert cache.send("axcd", {0: 300, 2: 300, 3: 300}, 1) == (0, 1, 3, 0)


def test_a_read_renews_an_entry_and_silence_ends_it():
    cache = Cache()
    cache.send("ab", {1: 300}, 0)
    assert [cache.send("ab", {1: 300}, at)[1] for at in (299, 598, 899)] == [2, 2, 0]


def test_a_marker_looks_back_twenty_positions_its_own_included():
    for added, read in (19, 1), (20, 0):
        cache = Cache()
        cache.send("a", {0: 300}, 0)
        assert cache.send("a" + "b" * added, {added: 300}, 1) == (0, read, 1 + added - read, 0)


def test_mixed_tiers_are_billed_in_three_parts_and_expire_apart():
    cache, markers = Cache(), {1: HOUR, 4: 300}
    assert cache.send("abcdef", markers, 0) == (1, 0, 3, 2)
    assert cache.send("abcdef", markers, 30 * MINUTE) == (1, 2, 3, 0)
    assert cache.send("abcdef", markers, 91 * MINUTE) == (1, 0, 3, 2)


def test_moving_to_the_hour_writes_the_prefix_again():
    cache = Cache()
    cache.send("abc", {2: 300}, 0)
    assert cache.send("abcd", {3: HOUR}, 1) == (0, 0, 0, 4)
