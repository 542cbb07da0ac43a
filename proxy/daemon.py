"""The proxy process: one per home by a lock, its control endpoints, and when it ends."""

from __future__ import annotations

import asyncio
import errno
import gc
import hmac
import inspect
import json
import math
import os
import secrets
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from cachelane.core import VERSION, CacheLaneError
from cachelane.core.config import Config
from cachelane.formats import originals
from cachelane.planner import events
from cachelane.proxy import logs, wire
from cachelane.proxy.clock import Clock
from cachelane.proxy.logs import log
from cachelane.proxy.loop import run_loop
from cachelane.proxy.memory import Lane
from cachelane.proxy.route import Route
from cachelane.proxy.server import Exchange, Server
from cachelane.proxy.service import Service
from cachelane.store import config as configs
from cachelane.store import files, link, paths

# How long a client counts as present after it was last heard from.
WINDOW_SECONDS = 15  # its MCP server calls every few seconds
SESSION_SECONDS = 12 * 3600  # no MCP server speaks for it, so only its session-end hook says that it left
GRACE_SECONDS = 10
DRAIN_SECONDS = 3700


class AlreadyRunning(CacheLaneError):
    pass


class Presence(NamedTuple):
    until: float
    windowed: bool  # an MCP server speaks for it


class DaemonProcess:
    def __init__(self, service: Service, *, detached: bool) -> None:
        self._service = service
        self._detached = detached
        self._server = Server(self._handle)
        self._stopping = asyncio.Event()
        self._present: dict[str, Presence] = {}  # by session
        self._needed_at = time.monotonic()
        self._lock: int | None = None
        self._token = ""
        self._port = 0
        self._refused: set[tuple[str, int]] = set()

    def _claim(self) -> None:
        """A home that cannot be written stops no relay: the port then settles which daemon runs."""
        with suppress(OSError):
            paths.make_home()
            os.chmod(paths.home(), 0o700)
        with suppress(OSError):
            self._lock = files.lock(paths.own(paths.DAEMON_LOCK), wait=0.3)  # others take it for an instant, to look
            if self._lock is None:
                raise AlreadyRunning("CacheLane is already running; it is left alone.")
            files.remove(paths.own(paths.DAEMON_PORT))
        logs.start()
        with suppress(OSError):
            if self._token and self._token != link.read_token():
                files.write_atomic(paths.own(paths.TOKEN), self._token.encode())
            self._token = link.make_token()
        self._token = self._token or secrets.token_hex(16)
        self._service.routing.token = self._token

    async def _listen(self) -> int:
        """If another program has the port, a daemon that hooks started takes a spare one, which the plugin is told."""
        config = self._service.config
        spare = paths.own(paths.SPARE_PORT)
        host = config["proxy.host"]
        wanted = config["proxy.port"]
        instead_of, _, last = (files.read_bytes(spare) or b"").partition(b" ")
        ports = [wanted]
        if self._detached and self._lock is not None:  # the last spare one first: open windows may still use it
            ports = [int(last)] if instead_of == b"%d" % wanted and last.isdigit() else []
            ports += wanted, 0
        for port in ports:
            try:
                port = await self._server.listen(host, port)
            except (OSError, OverflowError) as error:
                is_taken = isinstance(error, OSError) and error.errno == errno.EADDRINUSE
                fault = "the address is in use" if is_taken else str(error)  # Windows has no strerror for sockets
                continue
            if port != wanted:
                with suppress(OSError):
                    files.write_atomic(spare, b"%d %d" % (wanted, port))
            return port
        log.error("cannot listen on %s: %s", config.base_url, fault)
        raise CacheLaneError(
            f"cannot listen on {config.base_url}: {fault}. Free the port, or run `cachelane config "
            "set proxy.port PORT`."
        )

    def _announce(self) -> None:
        with suppress(OSError):  # a full disk must not stop the relay
            files.write_atomic(paths.own(paths.DAEMON_PORT), b"%d" % self._port)

    def _release(self) -> None:
        if self._lock is not None:
            with suppress(OSError):
                files.remove(paths.own(paths.DAEMON_PORT))
            os.close(self._lock)
            self._lock = None

    def _stop(self) -> None:
        """Frees the port and the lock at once, so that a successor can start while replies finish here."""
        self._server.stop_listening()
        self._release()
        self._stopping.set()

    def _on_signal(self) -> None:
        if self._stopping.is_set():
            sys.exit(1)
        self._stop()

    async def run(self, on_ready: Callable[[str], object]) -> None:
        service = self._service
        loop = asyncio.get_running_loop()
        self._claim()
        await service.start(expects_requests=not self._detached)
        self._port = await self._listen()
        self._announce()
        for number in signal.SIGINT, signal.SIGTERM:
            if sys.platform == "win32":
                signal.signal(number, lambda *_: loop.call_soon_threadsafe(self._on_signal))
            else:
                loop.add_signal_handler(number, self._on_signal)
        log.info("version %s listening on port %d", VERSION, self._port)
        await self._follow_address()
        on_ready(f"CacheLane {VERSION} is listening on {service.config.base_url}, for {service.config.upstream}")
        await self._tick_until_stopped()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._server.drained(), DRAIN_SECONDS)
        await service.close()

    async def _tick_until_stopped(self) -> None:
        service = self._service
        chores = None
        stopping = asyncio.ensure_future(self._stopping.wait())
        while not (await asyncio.wait([stopping], timeout=1))[0]:
            service.refresh()
            self._server.spawn(service.send_due_pings())
            if not chores or chores.done():
                chores = self._server.spawn(self._chores())

    async def _chores(self) -> None:
        await self._service.tidy()
        await self._follow_address()
        now = time.monotonic()
        for session in [session for session, seen in self._present.items() if seen.until <= now]:
            if self._present.pop(session).windowed:  # its window was killed, so no session-end hook will run
                self._service.traffic.memory.end(session)
        if self._present or self._server.is_answering:
            self._needed_at = now
        elif self._detached and now - self._needed_at > GRACE_SECONDS:
            log.info("no client is left")
            self._stop()

    async def _follow_address(self) -> None:
        """The old address stays open, for the windows that still use it."""
        address = self._service.config["proxy.host"], self._service.config["proxy.port"]
        if address in self._server.listeners or self._server.draining:
            return
        try:
            self._port = await self._server.listen(*address)
            self._announce()
            files.remove(paths.own(paths.SPARE_PORT))
        except OSError:
            if address not in self._refused:  # it is tried again each second
                log.error("cannot listen on %s", self._service.config.base_url)
            self._refused.add(address)

    def _heard_from(self, session: str, *, windowed: bool = False) -> None:
        if session in self._present and self._present[session].windowed:
            windowed = True
        seconds = WINDOW_SECONDS if windowed else SESSION_SECONDS
        self._present[session] = Presence(time.monotonic() + seconds, windowed)

    async def _handle(self, exchange: Exchange) -> None:
        if not exchange.target.startswith(link.CONTROL.encode()):
            session = wire.RequestHead(exchange.target, exchange.named).session
            if self._detached and session != wire.NO_SESSION:  # some other program is no reason to stay
                self._heard_from(session)
            await self._service.relay(exchange)
            return
        name = exchange.target.decode("latin-1").removeprefix(link.CONTROL)
        token = exchange.named.get(b"x-cachelane-token", b"")
        if name != "hello" and not hmac.compare_digest(token, self._token.encode()):
            exchange.refuse(401, "control requests need the token")
            return
        handler = partial(self._hello, exchange.port) if name == "hello" else getattr(self, f"on_{name}", None)
        try:
            payload = json.loads(exchange.body or b"{}")
            inspect.signature(handler).bind(**payload)  # type: ignore[arg-type]
        except (ValueError, TypeError, RecursionError):
            exchange.refuse(400, "no such control request")
            return
        try:
            exchange.answer(200, await handler(**payload))  # type: ignore[misc]
        except Exception as error:  # noqa: BLE001 - whoever asked is told, and the daemon goes on
            log.exception("the control request %s failed", name)
            exchange.refuse(500, f"{name} failed with {type(error).__name__}; see {paths.own(paths.LOG)}")

    async def _hello(self, port: int, challenge: str, installing: bool = False) -> dict[str, Any]:
        # Without the token file nobody can tell that this daemon is ours. After a purge, only an install wants it back.
        if not self._server.draining and (installing or self._lock) and not os.path.exists(paths.own(paths.TOKEN)):
            self._release()
            self._claim()
            self._announce()
            if self._detached:
                configs.keep_as_last_good(self._service.saved)
        return {"proof": link.proof(self._token, challenge, port), "version": VERSION, "detached": self._detached}

    async def on_status(self) -> dict[str, Any]:
        service = self._service
        service.refresh()
        await self._follow_address()
        if not service.storage.problem:
            await service.storage.retry()  # whoever asks may read the database next
        return {
            "version": VERSION,
            "pid": os.getpid(),
            "port": self._port,
            "upstream": service.config.upstream,
            "conversations": len(service.traffic.memory.lanes),
            "config_problem": service.config_problem,
            "database_problem": service.storage.problem,
            "metrics_problem": service.metrics.problem,
        }

    def _meet(self, session: str, route: dict[str, Any] | None, *, windowed: bool = False) -> None:
        self._heard_from(session, windowed=windowed)
        if route:
            self._service.routing.learn(session, **route)

    async def on_session(
        self, session: str, route: Any = None, *, cold: bool = False, delegating: bool = False
    ) -> None:
        self._meet(session, route)
        if cold or delegating:
            opened = await self._service.traffic.memory.session(session)
            opened.planner.handle(events.Hinted(self._service.clock.now(), cold=cold, delegating=delegating))

    async def on_event(self, session: str, event: dict[str, Any], route: Any = None) -> dict[str, Any]:
        self._meet(session, route)
        if event.get("event") == "end":
            await self.on_session_end(session)
        return await self._service.on_plugin_event(event)

    async def on_session_end(self, session: str) -> None:
        self._present.pop(session, None)
        self._needed_at = time.monotonic()
        self._service.traffic.memory.end(session)

    async def on_window(self, session: str, route: Any = None) -> None:
        self._meet(session, route, windowed=True)

    def _callers(self, call: str) -> list[Lane]:
        return [lane for lane in self._service.traffic.memory.lanes.values() if lane.reply and call in lane.reply.calls]

    async def on_caller(self, call: str) -> str:
        return next((lane.session.identity for lane in self._callers(call)), "")

    async def on_expand(self, call: str, session: str, query: str) -> dict[str, Any] | None:
        """Finds the caller by the id of its call. A session id goes stale after /clear, so it is a last resort."""
        main = [lane for lane in self._service.traffic.memory.lanes_of(session) if not lane.agent]
        for lane in self._callers(call) if call else main:
            if lane.request and (plan := lane.plan):
                changed = {use.id for use in plan.effect.pruned} | plan.effect.frozen.shrunk.keys()
                return originals.of_request(lane.request, changed, query)
        return None

    async def on_probe(self, upstream: str, network: dict[str, str]) -> int | str:
        from cachelane.proxy.upstream import probe

        return await probe(Route(upstream, network))

    async def on_relay_only(self, seconds: float) -> None:
        self._service.relay_only_until = self._service.clock.now() + seconds

    async def on_forget_lessons(self) -> None:
        for lessons in self._service.knowledge.lessons.values():
            lessons.forget()

    async def on_install(self) -> None:
        self._service.storage.enabled = True
        self._service.relay_only_until = 0

    async def on_uninstall(self, *, purge: bool) -> bool:
        """Keeps relaying for the windows that are open, and says whether there are any."""
        self._service.relay_only_until = math.inf
        if purge:
            await self._service.storage.close()
            logs.stop()
            self._release()
        needed = any(seen.until > time.monotonic() for seen in self._present.values())
        if self._detached and not needed:
            self._stop()
        return needed

    async def on_stop(self) -> None:
        self._stop()


def run(overrides: dict[str, Any], *, detached: bool, on_ready: Callable[[str], object]) -> None:
    try:
        config = configs.load_or_last_good()
    except CacheLaneError as error:
        if "proxy.upstream_host" not in overrides:
            raise  # guessing could send a gateway's traffic to Anthropic
        config = Config(problem=str(error))
    if config.stored and not config.problem:
        with suppress(OSError):
            configs.keep_as_last_good(config)
    # The loop waits this long after each system call while a thread reads a large request.
    sys.setswitchinterval(0.00005)
    gc.freeze()
    gc.set_threshold(700, 10, 1000)  # a full collection walks every held block, and every stream waits for it
    service = Service(config, overrides, Clock())
    run_loop(DaemonProcess(service, detached=detached).run(on_ready))
