"""Wall-clock time that never runs backwards."""

import time


class Clock:
    """Follows the wall clock forward, so a sleep counts, and the monotonic one when the wall clock is set back."""

    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()

    def now(self) -> float:
        steady = time.monotonic()
        self._offset = max(self._offset, time.time() - steady)
        return steady + self._offset

    def skip(self, seconds: float) -> None:
        self._offset += seconds
