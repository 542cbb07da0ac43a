"""The same event loop on every system.

Windows's default one shuts each socket down in good order, so a reply that broke off could pass for a whole one.
"""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")
new_loop = asyncio.SelectorEventLoop


def run_loop(main: Coroutine[Any, Any, T]) -> T:
    with asyncio.Runner(loop_factory=new_loop) as runner:
        return runner.run(main)
