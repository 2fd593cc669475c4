"""The sockets that the supervisor holds for its workers."""

import socket
import sys

from seqserve.core.errors import InputError

BACKLOG = 4096
LINUX = sys.platform == "linux"


def authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def bind(host: str, port: int, count: int, flag: str) -> list[socket.socket]:
    """Sockets that share one port. `flag` is the one that chose it."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        # Bound without SO_REUSEPORT first, which fails if another server has the port.
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
            address = probe.getsockname()
        bound = [socket.socket(family) for _ in range(count)]
        for each in bound:
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            if family == socket.AF_INET6:
                each.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
            each.bind(address)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --host or {flag}."
        ) from None
    return bound


def listen(host: str, port: int, count: int) -> list[socket.socket]:
    """A socket for each worker. Linux spreads connections evenly over them, where one shared
    socket would give most to whichever worker woke first."""
    listeners = bind(host, port, count if LINUX else 1, "--port")
    listeners += [listeners[0].dup() for _ in range(count - len(listeners))]
    for listener in listeners:
        listener.listen(BACKLOG)
        listener.setblocking(False)
    return listeners
