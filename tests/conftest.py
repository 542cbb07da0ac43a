import os

import pytest
from hypothesis import HealthCheck, settings

from cachelane.core.config import Config, upstream_settings
from cachelane.store import config as configs
from cachelane.store import paths
from cachelane.store.link import OURS, Daemon
from tests.claude_code import ClaudeCode
from tests.helpers import HOME_VARIABLES, Mock, Rig, free_port, set_config, wait_until

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=60, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Every test gets a scratch home with an awkward name, no login, and no route to the real API."""
    folder = tmp_path / "Zoë O'Neil 果园"
    (folder / "project").mkdir(parents=True)
    for name in list(os.environ):
        if (
            name.upper().startswith(
                ("ANTHROPIC", "CLAUDE", "CACHELANE_HOME", "CACHELANE_RUN", "XDG_", "OTEL_", "GITHUB_STEP")
            )
            or "PROXY" in name.upper()
        ):
            monkeypatch.delenv(name)
    for name in HOME_VARIABLES:
        monkeypatch.setenv(name, str(folder))
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:9")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.chdir(folder / "project")
    assert paths.home().startswith(str(folder))
    assert paths.cache_folder().startswith(str(folder))
    yield folder
    if os.path.exists(paths.own(paths.DAEMON_PORT)):
        daemon = Daemon(Config().changed({"proxy.port": free_port()}))
        if daemon.ask("stop")[0] == OURS:
            wait_until(lambda: daemon.ask()[0] != OURS)


@pytest.fixture
def mock():
    with Mock() as upstream:
        yield upstream


@pytest.fixture
def config(mock):
    """Saved settings that use a free port and the mock."""
    saved = Config().changed({"proxy.port": free_port()} | upstream_settings(mock.url))
    configs.save(saved)
    return saved


@pytest.fixture
def rig(mock, config):
    with Rig(mock) as running:
        yield running


@pytest.fixture
def daemon(config):
    """A real detached daemon."""
    link = Daemon(config)
    assert link.ensure("session", {"session": "fixture"})[0] == OURS
    yield link
    link.ask("stop")  # after a purge, only this link still knows the token


@pytest.fixture
def claude(home, mock):
    set_config({"proxy.port": free_port()})
    return ClaudeCode(home, mock)
