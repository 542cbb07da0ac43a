"""Commands that set CacheLane up, check it and run it."""

from __future__ import annotations

import os
from argparse import Namespace

from cachelane.cli import terminal
from cachelane.core.config import upstream_settings
from cachelane.store import config as configs
from cachelane.store.standing import Standing


def install(options: Namespace) -> None:
    from cachelane.installer import install as installer
    from cachelane.installer.routing import Options

    chosen = Options(options.dry_run, options.hooks_only, options.statusline, options.keep_base_url, options.proxy)
    terminal.say(*installer.install(chosen))
    if options.dry_run:
        return
    standing = Standing(configs.load(), os.getcwd())
    terminal.say(standing.hands, *standing.switches())
    if options.proxy and not standing.has_key:
        terminal.say(
            "No API key is set, so a subscription login would pass through the proxy. Anthropic's "
            "terms may not allow that."
        )
    if not standing.why["pruning"]:
        terminal.say(
            "Old tool output is set aside when that pays; your words always stay. Only from 200,000 tokens, where that "
            "is not enough, is a summary made (compaction.at_pauses, compaction.when_large). `cachelane disable` stops "
            "all of this."
        )
    later = (
        "`cachelane status` shows what it saved"
        if standing.has_key
        else "`cachelane limits` shows where your limit goes"
    )
    terminal.say(
        f"Next: work as usual in a new Claude Code window. Then {later}, and `cachelane tune` what more you could save."
    )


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
