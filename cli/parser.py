"""Every command and option. Each names the function that runs it, as "module:function"."""

from __future__ import annotations

import argparse
import importlib
import re
import time
from argparse import ArgumentParser, ArgumentTypeError

from cachelane.core import VERSION

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    Commands = argparse._SubParsersAction[ArgumentParser]

_EVERYDAY = "install", "stats", "limits", "tune", "report", "doctor"
_FOR_CLAUDE_CODE = "statusline", "mcp", "hook"
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def _seconds(text: str) -> float:
    if not (span := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhdw])", text)) or not float(span[1]):
        raise ArgumentTypeError(f"{text!r} is not a length of time such as 30m, 12h or 7d")
    return float(span[1]) * _UNITS[span[2]]


def _since(text: str) -> float:
    if text[-1:] in _UNITS:
        return time.time() - _seconds(text)
    from datetime import datetime

    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError, OSError):
        raise ArgumentTypeError(
            f"{text!r} is neither a length of time (30m, 12h, 7d) nor a date (2027-01-31)"
        ) from None


def _until(text: str) -> float:
    """A date alone takes in the whole of that day."""
    from datetime import date, datetime, timedelta

    try:
        return datetime.fromisoformat(str(date.fromisoformat(text) + timedelta(1))).timestamp()
    except (ValueError, OverflowError, OSError):
        return _since(text)


def _count(text: str) -> int:
    if not re.fullmatch(r"[1-9]\d{0,8}", text):
        raise ArgumentTypeError(f"{text!r} is not a whole number from 1 to 999999999")
    return int(text)


def _dollars(text: str) -> float:
    if not re.fullmatch(r"\$?(\d{1,9}\.?\d*|\.\d+)", text):
        raise ArgumentTypeError(f"{text!r} is not an amount of dollars, such as 2.50")
    return float(text.lstrip("$"))


def _command(commands: Commands, name: str, target: str, summary: str, **flags: str) -> ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(target=target)
    for flag, meaning in flags.items():
        parser.add_argument("--" + flag.replace("_", "-"), action="store_true", help=meaning)
    return parser


def _add_since(parser: ArgumentParser) -> None:
    parser.add_argument("--since", type=_since, default=0, metavar="T", help="such as 12h, 7d or 2027-01-31")


def _add_session(parser: ArgumentParser) -> None:
    parser.add_argument("session", nargs="?", metavar="ID", help="a session's id, or its start")
    parser.add_argument("--session-id", metavar="ID", help="the same")


def _add_filters(parser: ArgumentParser) -> None:
    _add_since(parser)
    parser.add_argument("--until", type=_until, metavar="T", help="the same; a date takes in that whole day")
    parser.add_argument("--project", metavar="NAME", help="a project's folder, or its name")


def _add_scope(parser: ArgumentParser, default: str) -> None:
    parser.add_argument("--scope", choices=("session", "workspace", "all"), help=f"default: {default}")
    _add_session(parser)
    _add_filters(parser)


def _add_transcripts(parser: ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="*", metavar="PATH", help=".jsonl or .jsonl.xz files, or folders; default: all of yours"
    )
    parser.add_argument("--login", choices=("key", "subscription"), help="the kind of login to replay")


_JSON = "print JSON"


def _add_setup(commands: Commands) -> None:
    install = _command(
        commands,
        "install",
        "lifecycle:install",
        "wire CacheLane into Claude Code",
        dry_run="show what would change",
        statusline="add the status line, unless you have your own",
        keep_base_url="leave ANTHROPIC_BASE_URL alone, for a proxy that sits in front of CacheLane",
    ).add_mutually_exclusive_group()
    install.add_argument("--hooks-only", action="store_true", help="only record, with no plugin and no proxy")
    install.add_argument("--proxy", action="store_true", help="write the proxy's address into the settings")
    _command(
        commands,
        "status",
        "presence:show_status",
        "what runs here, what is off, and what it saved",
        json=_JSON,
        limits="also show the limits",
    )
    _command(
        commands, "uninstall", "lifecycle:uninstall", "undo the install", purge="also delete CacheLane's own files"
    )
    checks = {"probe": "also reach the upstream", "forget": "try again whatever has stood down"}
    _command(commands, "doctor", "lifecycle:doctor", "check the installation", json=_JSON, **checks)
    proxy = _command(
        commands, "proxy", "lifecycle:proxy", "run the proxy in the foreground", detached=argparse.SUPPRESS
    )
    proxy.add_argument("--port", type=_count, metavar="N")
    proxy.add_argument("--upstream", metavar="URL")


def _add_settings(commands: Commands) -> None:
    config = _command(commands, "config", "settings:show", "show or change the settings", json=_JSON)
    change = _command(config.add_subparsers(metavar="ACTION"), "set", "settings:change", "change one setting, live")
    change.add_argument("key", metavar="KEY")
    change.add_argument("value", metavar="VALUE")
    pace = _command(commands, "pace", "settings:pace", "slow down only as much as your plan's limit needs")
    pace.add_argument("state", nargs="?", choices=("on", "off"))
    keepalive = _command(commands, "keepalive", "settings:keepalive", "show or set the keepalive policy")
    keepalive.add_argument("policy", nargs="?", choices=("off", "static", "adaptive", "auto"))
    prune = _command(
        commands, "prune", "settings:prune", "set how soon a result may be pruned"
    ).add_mutually_exclusive_group()
    for name, turns in ("default", 3), ("aggressive", 2), ("conservative", 5):
        prune.add_argument(f"--{name}", dest="k", action="store_const", const=turns, help=f"after {turns} idle turns")
    for name, summary in ("pin", "never prune these files"), ("exclude", "never prune, shrink or point at these files"):
        globs = _command(commands, name, "settings:globs", summary, remove="remove the glob", list="list the globs")
        globs.add_argument("glob", nargs="?", metavar="GLOB")
        globs.set_defaults(key=f"classification.{name}")
    _command(
        commands,
        "disable",
        "settings:disable",
        "stop changing what the model sees",
        all="stop everything but recording",
    )
    _command(commands, "enable", "settings:enable", "undo `disable`", all="accepted for symmetry; `enable` undoes both")


def _add_savers(commands: Commands) -> None:
    _command(commands, "limits", "limits:show", "where a subscription's limits go", json=_JSON)
    tune = _command(
        commands,
        "tune",
        "tune:show",
        "find and apply better Claude Code settings",
        json=_JSON,
        settings_only="assume neither plugin nor proxy",
    )
    _add_transcripts(tune)
    _add_since(tune)
    tune.add_argument("--model", metavar="ID", help="price every session as this model")
    action = tune.add_mutually_exclusive_group()
    action.add_argument(
        "--apply",
        nargs="*",
        metavar="NAME",
        help="write the changes that cost you nothing, and any that you name, such as window or mcp:SERVER",
    )
    action.add_argument("--undo", action="store_true", help="take back what --apply wrote")


def _add_teams(commands: Commands) -> None:
    job = _command(commands, "run", "job:run", "run one command behind a private proxy")
    job.add_argument("--summary", metavar="FILE", help="write the figures there, as JSON")
    job.add_argument("--budget", type=_dollars, metavar="USD", help="refuse requests once this is spent")
    job.add_argument("--upstream", metavar="URL", help="default: the command's present base URL")
    job.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND...")
    export = _command(
        commands, "export", "team:export", "write your figures for a team", hash_projects="hide the projects' names"
    )
    export.add_argument("--out", required=True, metavar="FILE", help="ending in .csv or .jsonl")
    export.add_argument("--name", metavar="WHO", help="default: your login name")
    _add_since(export)
    rollup = _command(commands, "rollup", "team:rollup", "merge exports", json=_JSON)
    rollup.add_argument("files", nargs="+", metavar="FILE")
    rollup.add_argument("--html", metavar="FILE", help="also write the HTML report")


def _add_figures(commands: Commands) -> None:
    stats = _command(
        commands, "stats", "stats:show_stats", "what was paid and saved, by day, session or more", json=_JSON
    )
    stats.add_argument(
        "--by",
        choices=("day", "week", "month", "block", "session", "project", "model", "agent"),
        help="a row for each; a block is a 5-hour window",
    )
    _add_scope(stats, "this project's latest session, or with --by, all")
    sessions = _command(
        commands, "sessions", "stats:show_sessions", "list the latest sessions, or open one", json=_JSON
    )
    sessions.add_argument("session", nargs="?", metavar="ID", help="a session's id, or its start")
    _add_filters(sessions)
    sessions.add_argument("--limit", type=_count, default=20, metavar="N", help="default: %(default)s")
    explain = _command(commands, "explain", "explain:show_turn", "what was done with a turn, and why", json=_JSON)
    explain.add_argument("--turn", type=_count, metavar="N", help="default: the latest")
    explain.add_argument(
        "--top-blocks",
        type=_count,
        nargs="?",
        const=10,
        default=0,
        metavar="N",
        help="list the costliest blocks, up to 20",
    )
    _add_session(explain)
    report = _command(commands, "report", "report:show", "write the HTML report", no_open="do not open a browser")
    report.add_argument("--out", metavar="FILE")
    _add_scope(report, "all")
    debug = commands.add_parser("debug", description="look inside").add_subparsers(metavar="PART", required=True)
    pruner = _command(debug, "pruner", "explain:show_decisions", "recent decisions, as JSON")
    pruner.add_argument("--limit", type=_count, default=20, metavar="N")


def _add_benchmarks(commands: Commands) -> None:
    _command(commands, "demo", "demo:show", "run a generated session, with no account or network", json=_JSON)
    audit = _command(
        commands, "audit", "audit:show", "find the waste in your transcripts", json=_JSON, no_replay="only the bill"
    )
    audit.add_argument("--html", metavar="FILE", help="also write the HTML report")
    _add_transcripts(audit)
    _add_since(audit)
    benchmarks = commands.add_parser("benchmark", description="measure CacheLane").add_subparsers(
        metavar="KIND", required=True
    )
    compare = _command(
        benchmarks, "compare", "audit:show_comparison", "replay transcripts under several policies", json=_JSON
    )
    _add_transcripts(compare)
    compare.add_argument("--model", help="price every session as this model; default: Claude Code's default")
    compare.add_argument("--ttl", choices=("5m", "1h"), help="the client's TTL; default: the login's")
    _command(benchmarks, "dashboard", "live:dashboard", "a live view", once="print it once")
    _command(benchmarks, "live-report", "live:live_report", "the running session's figures", json=_JSON)
    trial = _command(
        benchmarks, "ab-test", "live:ab_test", "alternate phases with and without optimisation", json=_JSON
    )
    trial.add_argument("--phases", type=_count, default=8, metavar="N", help="default: %(default)s")
    trial.add_argument(
        "--length", type=_seconds, default="30m", metavar="T", help="of each phase; default: %(default)s"
    )


def _overview(commands: Commands) -> str:
    def listed(names: Iterable[str]) -> str:
        return "".join(f"\n  {name:<11} {commands.choices[name].description}" for name in names)

    others = sorted(commands.choices.keys() - {*_EVERYDAY, *_FOR_CLAUDE_CODE})
    return (
        "Lowers the bill of Claude Code, with no change to how you work.\n"
        "With no command, it shows this week's figures and the next step.\n\n"
        f"Everyday commands:{listed(_EVERYDAY)}\n\nMore commands:{listed(others)}\n\n"
        f"Run by Claude Code:{listed(_FOR_CLAUDE_CODE)}"
    )


def build(wanted: str = "") -> ArgumentParser:
    """Stops once it has the `wanted` command, since building them all is a tenth of what `stats` takes."""
    parser = ArgumentParser(
        prog="cachelane", usage="cachelane [COMMAND] [OPTIONS]", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.set_defaults(target="welcome:show")
    parser.add_argument("--version", action="version", version=f"cachelane {VERSION}")
    commands = parser.add_subparsers(prog="cachelane", metavar="COMMAND", help=argparse.SUPPRESS)
    for add in _add_setup, _add_savers, _add_figures, _add_teams, _add_benchmarks, _add_settings:
        add(commands)
        if wanted in commands.choices:
            return parser
    commands.add_parser("statusline", description="one line for Claude Code's status bar")
    _command(commands, "mcp", "lifecycle:mcp", "the MCP server")
    hook = commands.add_parser("hook", description="a hook or one of the plugin's events")
    hook.add_argument("event", choices=("session-start", "pre-turn", "post-turn", "session-end", "event"))
    parser.description = _overview(commands)
    return parser


def run(arguments: list[str]) -> int:
    parser = build(arguments[0] if arguments else "")
    options = parser.parse_args(arguments)
    module, function = options.target.split(":")
    return getattr(importlib.import_module(f"cachelane.cli.{module}"), function)(options) or 0
