"""Commands that set CacheLane up, check it and run it."""

from __future__ import annotations

from argparse import Namespace

from cachelane.cli import terminal
from cachelane.core.config import upstream_settings


def install(options: Namespace) -> None:
    from cachelane.installer import install as installer
    from cachelane.installer.routing import Options

    chosen = Options(options.dry_run, options.hooks_only, options.statusline, options.keep_base_url)
    terminal.say(*installer.install(chosen))
    if not options.dry_run:
        terminal.say("Start a new Claude Code window and work as usual. `cachelane stats` shows the result.")


def uninstall(options: Namespace) -> None:
    from cachelane.installer import install as installer

    terminal.say(*installer.uninstall(purge=options.purge))


def doctor(options: Namespace) -> int:
    from cachelane.installer import doctor as checkup

    if options.forget:
        checkup.forget_lessons()
    checks = checkup.run(probe=options.probe)
    healthy = all(check.status != checkup.FAIL for check in checks)
    if options.json:
        terminal.show_json({"ok": healthy, "checks": [check._asdict() for check in checks]})
    else:
        rows = []
        for name, status, detail, fix in checks:
            rows += [(status, name, detail)] + [("", "", f"Fix: {fix}")] * bool(fix)
        terminal.say(*terminal.table_lines(rows))
    return 0 if healthy else 1


def proxy(options: Namespace) -> None:
    from cachelane.proxy import daemon

    overrides = upstream_settings(options.upstream) if options.upstream is not None else {}
    overrides |= {"proxy.port": options.port} if options.port else {}
    try:
        daemon.run(overrides, detached=options.detached, on_ready=lambda message: print(message, flush=True))
    except daemon.AlreadyRunning as notice:
        terminal.say(str(notice))


def mcp(_: Namespace) -> int:
    from cachelane.hooks import mcp as server

    return server.main()
