"""Where CacheLane's and Claude Code's files live. Plain strings, because pathlib is slow to import in a hook."""

import os

CONFIG = "config.json"
LAST_GOOD_CONFIG = "config.last-good.json"
MODELS = "models.yaml"
INSTALL_RECORD = "hooks", "cachelane.json"  # in Claude Code's folder
TUNING_RECORD = "hooks", "cachelane-tuned.json"
PLUGIN = "hooks", "cachelane-plugin"
UNDER_RUN = "CACHELANE_RUN"  # a variable
DATABASE = "cachelane.db"
LOG = "cachelane.log"
TOKEN = "token"
DAEMON_LOCK = "daemon.lock"
DAEMON_PORT = "daemon.port"
SPARE_PORT = "spare.port"  # used while another program holds the configured one
START_LOCK = "start.lock"
RECORDER_LOCK = "recorder.lock"
DATABASE_LOCK = "database.lock"
OWN_FILES = (
    *(CONFIG, LAST_GOOD_CONFIG, LOG, TOKEN),
    *(DAEMON_LOCK, DAEMON_PORT, SPARE_PORT, START_LOCK, RECORDER_LOCK, DATABASE_LOCK),
)


def home() -> str:
    return os.path.abspath(os.environ.get("CACHELANE_HOME") or os.path.expanduser("~/.cachelane"))


def own(name: str) -> str:
    return os.path.join(home(), name)


def make_home() -> None:
    os.makedirs(home(), mode=0o700, exist_ok=True)


def claude(*names: str) -> str:
    folder = os.environ.get("CLAUDE_CONFIG_DIR") or os.path.join(os.path.expanduser("~"), ".claude")
    return os.path.join(folder, *names)


def claude_state() -> str:
    return os.path.join(os.environ.get("CLAUDE_CONFIG_DIR") or os.path.expanduser("~"), ".claude.json")


def cache_folder() -> str:
    import platformdirs

    return platformdirs.user_cache_dir("cachelane", appauthor=False)


def project_of(folder: str) -> str:
    """The repository that a folder or a worktree belongs to, as far as this disk shows; else the folder itself."""
    for marker in "/.claude/worktrees/", "\\.claude\\worktrees\\":
        folder = folder.partition(marker)[0]
    place = folder
    while os.path.isabs(place) and place not in (os.path.expanduser("~"), os.path.dirname(place)):
        if os.path.isdir(git := os.path.join(place, ".git")):
            return place
        try:
            with open(git, encoding="utf-8") as file:
                main, is_worktree, _ = file.read(4096).removeprefix("gitdir: ").rpartition("/.git/worktrees/")
            return os.path.normpath(os.path.join(place, main)) if is_worktree else place
        except (OSError, ValueError):
            place = os.path.dirname(place)
    return folder
