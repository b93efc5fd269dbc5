"""The channel for results: one JSON line for each event, appended to a file of the process's own."""

import json
import os
from typing import Any

from testrunner.protocol.unmocked import real

TEXT_LIMIT = 32_000
REASON_LIMIT = 300


def clip(text: str, limit: int = TEXT_LIMIT) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[... {len(text) - limit} characters left out ...]\n{text[-limit // 2 :]}"


def clipped_file(path: str, start: int = 0, limit: int = TEXT_LIMIT) -> str:
    """The head and tail of a file from `start` on, in bounded memory."""
    try:
        with open(path, "rb") as stream:
            size = stream.seek(0, os.SEEK_END) - start
            stream.seek(start)
            if size <= limit:
                return stream.read(limit).decode("utf-8", "replace")
            head = stream.read(limit // 2)
            stream.seek(-limit // 2, os.SEEK_END)
            gap = f"\n[... {size - limit} bytes left out ...]\n".encode()
            return (head + gap + stream.read(limit // 2)).decode("utf-8", "replace")
    except FileNotFoundError:
        return ""


def first_line(text: str) -> str:
    line = text.strip()[: REASON_LIMIT + 1].partition("\n")[0]
    return line if len(line) <= REASON_LIMIT else f"{line[:REASON_LIMIT].rpartition(' ')[0]} ..."


class Journal:
    """Keeps working while tests mock `os`, `time` or `json`, close descriptors or change directory."""

    _flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)
    _encode = staticmethod(json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode)

    def __init__(self, path: str) -> None:
        self._path = path
        self._pid = real.getpid()

    def write(self, kind: str, **fields: Any) -> None:
        if real.getpid() == self._pid:  # a test's own fork may run on through pytest
            self.append(self._path, self._encode({"kind": kind, **fields}).encode("utf-8", "replace") + b"\n")

    @classmethod
    def append(cls, path: str, data: bytes) -> None:
        descriptor = real.open(path, cls._flags, 0o600)
        try:
            while data:
                data = data[real.write(descriptor, data) :]
        finally:
            real.close(descriptor)
