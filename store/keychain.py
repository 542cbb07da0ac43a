"""macOS's Keychain, where Claude Code keeps the API key of a Console login."""

import hashlib
import os
import subprocess
import unicodedata

SECURITY = "/usr/bin/security"
_SECONDS = 2


def _service() -> str:
    folder = os.environ.get("CLAUDE_CONFIG_DIR")
    if not folder:
        return "Claude Code"
    digest = hashlib.sha256(os.fsencode(unicodedata.normalize("NFC", folder))).hexdigest()
    return f"Claude Code-{digest[:8]}"


def has_api_key() -> bool:
    """Asks only whether the item exists. Asking for its secret would make macOS prompt the user."""
    command = [SECURITY, "find-generic-password", "-s", _service()]
    try:
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False
