"""Hosts reach Google over TLS, which the stand-in cloud lacks."""

import http.server
import shutil
import ssl
import subprocess
import threading

import pytest

from launcher.host import google


class Hello(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path == "/hello" else 404)
        self.end_headers()
        self.wfile.write(self.headers["Authorization"].encode())


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Its URL. Its certificate is cert.pem."""
    make = "openssl req -x509 -newkey ed25519 -nodes -keyout key.pem -out cert.pem -subj /CN=stand-in -addext"
    subprocess.run([*make.split(), "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    monkeypatch.setattr(google, "_access_token", lambda renew: "token")
    monkeypatch.setattr(google, "PAUSES", ())
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    google._opener.cache_clear()
    with http.server.HTTPServer(("127.0.0.1", 0), Hello) as made:
        made.socket = context.wrap_socket(made.socket, server_side=True)
        threading.Thread(target=made.serve_forever, daemon=True).start()
        yield f"https://127.0.0.1:{made.server_port}"
        made.shutdown()
    google._opener.cache_clear()


pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")


def test_a_trusted_server_is_asked_and_its_refusal_is_an_error(server, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
    assert google.call(f"{server}/hello", lambda reply: reply.read()) == b"Bearer token"
    with pytest.raises(google.ApiError, match="HTTP 404"):
        google.call(f"{server}/other", lambda reply: reply.read())


def test_a_server_that_is_not_trusted_gets_no_token(server):
    with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED"):
        google.call(f"{server}/hello", lambda reply: reply.read())
