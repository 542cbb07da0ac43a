"""The oldest SQLite that CacheLane supports, for any Python on Linux. Run as a module, it prints the LD_PRELOAD."""

import os
import subprocess

from tests.claude_code import STARTING_ENV
from tests.helpers import ROOT

VERSION = "3.34.0"
FOLDER = ROOT / ".old-sqlite"
# A Python that was built with a newer SQLite will not load without these two, which CacheLane never calls.
_MISSING = b"void sqlite3_serialize(void) {} void sqlite3_deserialize(void) {}"


def preload():
    missing = FOLDER / "lib" / "missing.so"
    if not missing.exists():
        fetch = ["micromamba", "create", "-qy", "--prefix", FOLDER, "--channel=conda-forge", f"sqlite={VERSION}"]
        subprocess.run(fetch, env=STARTING_ENV, check=True, stdout=subprocess.DEVNULL)
        subprocess.run(["cc", "-shared", "-x", "c", "-o", missing, "-"], input=_MISSING, check=True)
    return os.pathsep.join([str(FOLDER / "lib" / "libsqlite3.so.0"), str(missing)])


if __name__ == "__main__":
    print(preload())
