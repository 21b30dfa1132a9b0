"""Logging in to a host whose key is pinned. The only import of Fabric."""

import logging
import socket
from functools import cache
from typing import Any

import fabric
import paramiko

from launcher.cluster import Host
from launcher.common.errors import Unavailable
from launcher.ssh.identity import key_file

KEEPALIVE = 30  # seconds

logging.getLogger("paramiko").addHandler(logging.NullHandler())  # it logs tracebacks for errors that it also raises
logging.getLogger("paramiko").propagate = False


def _config() -> fabric.Config:
    """Fabric's defaults alone: the user's own SSH and Fabric settings could send us elsewhere.

    Each connection needs its own, since making one rebuilds its settings, and threads make them together.
    """
    return fabric.Config(lazy=True, ssh_config=paramiko.SSHConfig(), overrides={"load_ssh_configs": False})


@cache
def _key(path: str) -> paramiko.PKey:
    return paramiko.Ed25519Key.from_private_key_file(path)


def offered_key(host: Host) -> str:
    """The 'ssh-ed25519 BASE64' that whoever answers at the host's address shows."""
    try:
        with socket.create_connection((host.address, host.port), 15) as sock, paramiko.Transport(sock) as transport:
            transport.get_security_options().key_types = ["ssh-ed25519"]
            transport.start_client(timeout=15)
            return f"ssh-ed25519 {transport.get_remote_server_key().get_base64()}"
    except (OSError, EOFError, paramiko.SSHException) as error:
        raise Unavailable(f"{host.name} gave no SSH host key: {error}. Check that its firewall lets you in.") from error


def log_in(sock: Any, host: Host, user: str, host_key: str, timeout: float) -> fabric.Connection:
    def transport_for(sock: Any, **options: Any) -> paramiko.Transport:
        transport = paramiko.Transport(sock, **options)
        sock.settimeout(1)  # paramiko's own would wake each host's thread ten times a second
        offered = transport.get_security_options()
        offered.kex, offered.key_types = ["curve25519-sha256@libssh.org"], ["ssh-ed25519"]
        offered.ciphers, offered.digests = ["aes128-gcm@openssh.com", "aes128-ctr"], ["hmac-sha2-256"]
        return transport

    options = {"pkey": _key(str(key_file())), "allow_agent": False, "look_for_keys": False}
    options |= {"sock": sock, "transport_factory": transport_for}
    options |= {"banner_timeout": timeout, "auth_timeout": timeout, "channel_timeout": timeout}
    connection = fabric.Connection(
        host.address, user, host.port, _config(), connect_timeout=timeout, connect_kwargs=options
    )
    name = host.address if host.port == 22 else f"[{host.address}]:{host.port}"
    entry = paramiko.hostkeys.HostKeyEntry.from_line(f"{name} {host_key}")
    connection.client.set_missing_host_key_policy(paramiko.RejectPolicy())
    connection.client.get_host_keys().add(name, entry.key.get_name(), entry.key)
    connection.open()
    connection.transport.set_keepalive(KEEPALIVE)
    return connection
