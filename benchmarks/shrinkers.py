"""What each self-contained shrinker takes from the output of real commands."""

import subprocess
import sys

from cachelane.planner import shrinkers
from tests.helpers import ROOT

PYTHON = f"'{sys.executable}'"
COMMANDS = [
    f"{PYTHON} -m pytest -v --color=yes -p no:cacheprovider tests/test_markers.py",
    f"FORCE_COLOR=1 {PYTHON} -m ruff check --no-cache --select D1 store/files.py",
    'git clone --progress --no-local . "$HOME/copy"',
    "npm config ls --json",
    "npm version --json",
    f"{PYTHON} -W always -c 'import warnings\nfor _ in range(60): warnings.warn(\"this call is deprecated\")'",
    "git log --stat -5",
]


def on_command_output():
    figures = {}
    for command in COMMANDS:
        done = subprocess.run(command, shell=True, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        text = done.stdout.decode(errors="replace")[:30_000]
        sizes = {
            name: len(shrinkers.apply_stages(text, shrinkers.shrink(text, command, [name])))
            for name in shrinkers.SHRINKERS
        }
        saved = {name: f"{1 - size / len(text):.0%}" for name, size in sizes.items() if size < len(text)}
        figures[command.replace(PYTHON, "python")] = {"characters": len(text)} | saved
    return figures
