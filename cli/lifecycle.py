"""Commands that set CacheLane up, check it and run it."""

from __future__ import annotations

import os
import sys
from argparse import Namespace

from cachelane.cli import terminal, views
from cachelane.core.config import upstream_settings
from cachelane.store import config as configs
from cachelane.store.standing import Standing


def _what_it_does(standing: Standing) -> str:
    if standing.no_plugin and standing.no_proxy:
        return f"It only records, since there is no plugin: {standing.no_plugin}."
    deeds = []
    if not standing.why["pings"]:
        deeds.append("keeps the cache warm through your pauses")
    if not standing.why["pruning"]:
        deeds.append("sets old tool output aside when that pays")
    if not standing.has_key:
        deeds.append("tracks your plan's limits")
    said = f"It {' and '.join(deeds) or 'records each turn'}."
    if standing.why["pruning"]:
        return f"{said} It prunes nothing: {standing.why['pruning']}."
    summaries = "; a summary is the last resort, from 200,000 tokens" if not standing.no_plugin else ""
    return f"{said} Your words always stay{summaries}. `cachelane disable` turns that off."


def install(options: Namespace) -> None:
    from cachelane.installer import install as installer
    from cachelane.installer.routing import Options

    chosen = Options(options.dry_run, options.hooks_only, options.statusline, options.keep_base_url, options.proxy)
    terminal.say(*installer.install(chosen))
    if options.dry_run:
        return
    standing = Standing(configs.load(), os.getcwd())
    if options.proxy and not standing.has_key:
        terminal.say(
            "No API key is set, so a subscription login would pass through the proxy. Anthropic's "
            "terms may not allow that."
        )
    terminal.say(_what_it_does(standing))
    terminal.say("Next: work as usual in a new Claude Code window, and run `cachelane` to see what it saved.")
    sys.stdout.flush()
    views.catch_up()


def uninstall(options: Namespace) -> None:
    from cachelane.installer import install as installer

    terminal.say(*installer.uninstall(purge=options.purge))


def doctor(options: Namespace) -> int:
    from cachelane.installer import doctor as checkup

    if options.forget:
        checkup.forget_lessons()
    checks = checkup.run(probing=options.probe)
    healthy = all(check.status != checkup.FAIL for check in checks)
    if options.json:
        terminal.show_json({"ok": healthy, "checks": [check._asdict() for check in checks]})
    else:
        rows = []
        for name, status, detail, fix in checks:
            rows.append((status, name, detail))
            if fix:
                rows.append(("", "", f"Fix: {fix}"))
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
