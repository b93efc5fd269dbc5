"""Sending requests and replies over a socket, one JSON line each."""

import json
import socket
from typing import Any


def send(channel: socket.socket, message: dict[str, Any]) -> None:
    channel.sendall(json.dumps(message).encode() + b"\n")


def receive(channel: socket.socket) -> dict[str, Any] | None:
    """The next message, or None when the peer is gone. Reads nothing past it."""
    data = b""
    try:
        while not data.endswith(b"\n"):
            ahead = channel.recv(1 << 16, socket.MSG_PEEK)
            if not ahead:
                return None
            data += channel.recv(ahead.find(b"\n") + 1 or len(ahead))
    except ConnectionError:
        return None
    message: dict[str, Any] = json.loads(data)
    return message
