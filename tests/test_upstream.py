import os
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import trustme

from cachelane.core.config import upstream_settings
from cachelane.store import config as configs
from cachelane.store import paths
from tests.helpers import CACHELANE, UNDER_WINE, Mock, cli, free_port, post, set_config


@pytest.fixture(autouse=True)
def real_verification(home, monkeypatch):
    """Wine's system store accepts any issuer and matches no address, so there OpenSSL does the checking."""
    if UNDER_WINE:
        monkeypatch.setenv("CLAUDE_CODE_CERT_STORE", "bundled")


def secure_mock(authority):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    return Mock(context)


def trust(monkeypatch, home, variable):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(home / variable)
    monkeypatch.setenv(variable, str(home / variable))
    return authority


def status_through(rig, url):
    set_config(upstream_settings(url))
    return rig.post(None, method="GET", path="/v1/models").status


def test_an_extra_ca_adds_to_the_default_ones(rig, monkeypatch, home):
    authorities = [trust(monkeypatch, home, name) for name in ("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS")]
    for authority, expected in zip([*authorities, trustme.CA()], (200, 200, 502), strict=True):
        with secure_mock(authority) as server:
            assert status_through(rig, server.url) == expected


def tunnel(handler):
    def pump(source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)

    if not handler.path.startswith("127.0.0.1:"):
        return handler.fail(403)
    with socket.create_connection(("127.0.0.1", int(handler.path.split(":")[1]))) as far:
        handler.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        threading.Thread(target=pump, args=(far, handler.connection), daemon=True).start()
        return pump(handler.connection, far)


@pytest.mark.parametrize(("no_proxy", "tunnels"), [("", 1), ("example.org, 127.0.0.1", 0)])
def test_https_proxy_and_no_proxy_are_honoured(rig, monkeypatch, home, no_proxy, tunnels):
    with Mock() as proxy, secure_mock(trust(monkeypatch, home, "NODE_EXTRA_CA_CERTS")) as server:
        proxy.default = tunnel
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        monkeypatch.setenv("NO_PROXY", no_proxy)
        assert status_through(rig, server.url) == 200
        assert [request.method for request in proxy.requests] == ["CONNECT"] * tunnels


@pytest.mark.parametrize("through_proxy", [False, True])
def test_the_target_and_the_headers_are_not_tidied(rig, mock, monkeypatch, through_proxy):
    target = '/v1/a/../b/./c%2f{d}?e="f"&g=%zz'
    if through_proxy:
        monkeypatch.setenv("HTTPS_PROXY", mock.url.replace("://", "://me:p%40ss@"))
        monkeypatch.delenv("NO_PROXY")
    rig.post(None, {"X-Mixed-Case": "1"}, method="GET", path=target)
    assert mock.last.path == (mock.url + target if through_proxy else target)
    assert mock.last.headers["proxy-authorization"] == ("Basic bWU6cEBzcw==" if through_proxy else None)
    assert set(mock.last.headers) - {"Proxy-Authorization"} == {"host", "Accept-Encoding", "X-Mixed-Case"}


def test_our_own_probes_bypass_proxies(daemon, mock):
    assert "process" in cli("doctor", status=1, env={"HTTP_PROXY": mock.url, "NO_PROXY": ""})
    assert not mock.requests


@pytest.mark.parametrize("damage", [b'{"proxy": {"upstream_ho', b"", b'{"pruner": {"k": "three"}}', None])
def test_a_broken_config_never_reroutes_a_gateways_traffic(rig, mock, damage):
    path = Path(paths.own(paths.CONFIG))
    path.unlink() if damage is None else path.write_bytes(damage)
    for _ in range(2):
        assert rig.post(None, method="GET", path="/v1/models").status == 200
        rig.restart()
    assert len(mock.requests) == 2


def test_with_no_good_config_at_all_the_proxy_does_not_guess():
    paths.make_home()
    Path(paths.own(paths.CONFIG)).write_text("{")
    assert "config.json is not valid JSON" in cli("proxy", "--port", free_port(), status=1)


@contextmanager
def another_proxy(home, upstream_url):
    """Any relay will do as the other proxy, so it is a second CacheLane with a home of its own."""
    port = free_port()
    command = [*CACHELANE, "proxy", "--port", str(port), "--upstream", upstream_url]
    with subprocess.Popen(
        command, env=os.environ | {"CACHELANE_HOME": str(home / "other")}, stdout=subprocess.PIPE
    ) as process:
        try:
            assert b"listening" in process.stdout.readline()
            yield port
        finally:
            process.terminate()


def test_chains_in_front_of_another_proxy(home, mock, config, daemon):
    with another_proxy(home, mock.url) as port:
        cli("config", "set", "proxy.upstream", f"http://127.0.0.1:{port}/team")
        assert post(config["proxy.port"], None, method="GET", path="/v1/models").status == 200
    assert mock.last.path == "/team/v1/models"


def test_chains_behind_another_proxy(home, mock, config, daemon):
    with another_proxy(home, config.base_url) as port:
        cli("install", "--keep-base-url", env={"ANTHROPIC_BASE_URL": f"http://127.0.0.1:{port}"})
        assert post(port, None, method="GET", path="/v1/models").status == 200
    assert len(mock.requests) == 1 and configs.load().upstream == mock.url
    assert 'ANTHROPIC_BASE_URL":' not in Path(paths.claude("settings.json")).read_text()


def test_a_socks_proxy_is_named_as_the_cause(rig, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "socks5://127.0.0.1:9")
    set_config(upstream_settings("https://gateway.example"))
    assert b"HTTPS_PROXY must name an HTTP proxy" in rig.post(None, method="GET", path="/").body


@pytest.mark.parametrize(
    ("variables", "tunnels"),
    [
        ({"HTTP_PROXY": "{}"}, 1),
        ({"ALL_PROXY": "{}"}, 1),
        ({"HTTPS_PROXY": "{}", "NO_PROXY": "example.org 127.0.0.1"}, 0),
        ({"HTTPS_PROXY": "{}", "NO_PROXY": "127.0.0.0/8"}, 0),
        ({"HTTPS_PROXY": "{}", "NO_PROXY": "127.0.0.1:1"}, 1),
    ],
)
def test_each_form_of_outbound_proxy_is_taken_by_the_relay_and_by_doctor(rig, monkeypatch, home, variables, tunnels):
    with Mock() as proxy, secure_mock(trust(monkeypatch, home, "NODE_EXTRA_CA_CERTS")) as server:
        proxy.default = tunnel
        for name in "HTTPS_PROXY", "NO_PROXY":
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, value.format(proxy.url))
        assert status_through(rig, server.url) == 200 and len(proxy.requests) == tunnels
        assert "answered" in cli("doctor", "--probe", status=1) and len(proxy.requests) == 2 * tunnels


def demanding_mock(home):
    """A gateway that needs a client certificate, and the variables that reach it."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode, own = ssl.CERT_REQUIRED, authority.issue_cert("client.example")
    files = {
        "NODE_EXTRA_CA_CERTS": authority.cert_pem,
        "CLAUDE_CODE_CLIENT_CERT": own.cert_chain_pems[0],
        "CLAUDE_CODE_CLIENT_KEY": own.private_key_pem,
    }
    for name, content in files.items():
        content.write_to_path(home / name)
    return Mock(context), {name: str(home / name) for name in files}


def test_a_client_certificate_is_presented(rig, monkeypatch, home):
    gateway, variables = demanding_mock(home)
    with gateway:
        for name, value in variables.items():
            assert status_through(rig, gateway.url) == 502
            monkeypatch.setenv(name, value)
        assert status_through(rig, gateway.url) == 200


@pytest.mark.skipif(sys.platform != "linux", reason="only there can a test move the system's store")
@pytest.mark.parametrize(("stores", "status"), [("", 200), ("bundled", 502)])
def test_the_systems_store_is_trusted(rig, monkeypatch, home, stores, status):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(home / "system.pem")
    monkeypatch.setattr(
        ssl.SSLContext, "set_default_verify_paths", lambda self: self.load_verify_locations(home / "system.pem")
    )
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: SimpleNamespace(cafile="system.pem", capath=None))
    monkeypatch.setenv("CLAUDE_CODE_CERT_STORE", stores)
    with secure_mock(authority) as server:
        assert status_through(rig, server.url) == status
