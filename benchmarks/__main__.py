import gc
import json
import os
import sys
import tempfile

from benchmarks import client, commands, proxy, recall, shrinkers, weeks
from tests.helpers import HOME_VARIABLES

RECORDED = os.environ.get("RECORDED_SESSIONS")  # a folder of transcripts
BENCHMARKS = {
    "first-byte": proxy.first_byte,
    "streams": proxy.streams,
    "memory": proxy.memory,
    "client": client.added_time,
    "hooks": commands.hooks,
    "prune": commands.prune,
    "queries": commands.queries,
    "history": commands.history,
    "audit": commands.audit,
    "limits": commands.limits,
    "pace": weeks.pace,
    "forecast": lambda: weeks.forecast(RECORDED),
    "tune": commands.tune,
    "rollup": commands.rollup,
    "expand": commands.expand,
    "recall": recall.questions,
    "shrinkers": shrinkers.on_command_output,
}

gc.disable()  # its pauses in this process would pass for the proxy's
for name in sys.argv[1:] or BENCHMARKS:
    with tempfile.TemporaryDirectory() as home:
        kept = {variable: os.environ[variable] for variable in ("PATH", "SYSTEMROOT") if variable in os.environ}
        os.environ.clear()
        os.environ.update(dict.fromkeys(HOME_VARIABLES, home))
        os.environ.update(kept, LANG="C.UTF-8", HTTPS_PROXY="http://127.0.0.1:9", NO_PROXY="127.0.0.1")
        print(name, json.dumps(BENCHMARKS[name](), indent=1), flush=True)
