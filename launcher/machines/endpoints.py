"""Hosts and SSH keys as Google's machines describe them."""

from launcher.cluster import Host


def host(index: int, name: str, internal: str, external: str | None) -> Host:
    """Without an external address a host is reached through IAP. Only a stand-in cloud's addresses carry a port."""
    address, _, port = (external or internal).partition(":")
    inside = internal.partition(":")[0]
    return Host(index=index, name=name, address=address, internal_address=inside, port=int(port or 22))


def with_key(ssh_keys: str, user: str, public_key: str) -> str:
    """The `ssh-keys` metadata with this key in it. It is unchanged if the user has the key already."""
    entry = f"{user}:{' '.join(public_key.split()[:2])}"
    if any(" ".join(line.split()[:2]) == entry for line in ssh_keys.splitlines()):
        return ssh_keys
    return "\n".join([*filter(None, ssh_keys.splitlines()), f"{entry} {user}"])
