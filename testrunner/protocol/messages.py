"""Typed messages between the runner and its processes. On a socket, each is one line of JSON."""

import json
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")
_TYPE = "="  # the key for a message's type. No variable, module or case can have this name
_types: dict[str, type] = {}


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def message(cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass that can be sent. Its fields hold JSON's types or further messages."""
    _types[cls.__name__] = cls
    return dataclass(frozen=True, eq=False, repr=False)(cls)


def encode(value: object) -> bytes:
    return json.dumps(value, default=lambda each: {_TYPE: type(each).__name__, **vars(each)}).encode()


def decode(data: bytes) -> Any:
    return json.loads(
        data, object_hook=lambda each: _types[each.pop(_TYPE)](**each) if _TYPE in each else each
    )


def send(channel: socket.socket, value: object) -> None:
    """If the peer is gone, the next `receive` says so."""
    with suppress(ConnectionError):
        channel.sendall(encode(value) + b"\n")


def receive(channel: socket.socket) -> Any:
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
    return decode(data)
