"""Connections are opened from many threads at once."""

import fabric

from launcher.adapters.remote import login


def test_connections_share_no_fabric_settings():
    """Making a connection empties and refills its settings, which another thread could see half done."""
    first, second = login._config(), login._config()
    before = second._config
    fabric.Connection("127.0.0.1", "user", 9, first)
    assert second._config is before
