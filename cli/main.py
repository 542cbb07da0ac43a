"""The entry point. Hooks, the MCP server and the status line are dispatched before argparse is even imported."""

import os
import sys

from cachelane.core import ByHand, CacheLaneError


def main() -> int:
    arguments = sys.argv[1:]
    if arguments[:1] == ["hook"] and arguments[1:] not in (["-h"], ["--help"]):
        from cachelane.hooks import run

        run.main(arguments[1:])
    for stream in sys.stdout, sys.stderr:
        if hasattr(stream, "reconfigure"):
            # Windows would give a pipe its legacy code page, and Claude Code reads ours as UTF-8.
            stream.reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors="backslashreplace")
    if arguments == ["statusline"]:
        from cachelane.hooks import statusline

        return statusline.main()
    if arguments == ["mcp"]:
        from cachelane.hooks import mcp

        return mcp.main()
    from cachelane.cli import parser, terminal

    try:
        return parser.run(arguments)
    except BrokenPipeError:  # piped into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except ByHand as error:
        terminal.say(f"cachelane: {error.args[0]}", *error.args[1].splitlines(), file=sys.stderr)
        return 1
    except (CacheLaneError, OSError) as error:
        print(f"cachelane: {terminal.plain(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
