"""The format of stored objects: gzipped JSON with a version."""

import zlib
from typing import TypeVar

import msgspec

from testrunner import versioned
from testrunner.files import MAX_INPUT_BYTES
from testrunner.history.store import BadRecord, Store, check_size
from testrunner.model import Value

T = TypeVar("T", bound=Value)
GZIP = 31  # zlib's name for the gzip container, whose checksum reveals damage


def pack(value: Value, level: int = 1) -> bytes:
    """Encode and compress a value. Raises BadRecord if it is too large for `load` to read back."""
    text = msgspec.json.encode(value)
    check_size(len(text), "the object to store")
    data = zlib.compress(text, level, GZIP)
    check_size(len(data), "the object to store")
    return data


def load(store: Store, key: str, kind: type[T], version: int) -> T | None:
    """The object under `key`, if there is one. Raises BadRecord for one that cannot be used."""
    data, name = store.get(key), f"{store.url}/{key}"
    if data is None:
        return None
    inflater = zlib.decompressobj(GZIP)
    try:
        text = inflater.decompress(data, MAX_INPUT_BYTES + 1)
    except zlib.error as error:
        raise BadRecord(f"{name} is damaged: it does not unpack.") from error
    check_size(len(text), name)
    if not inflater.eof:
        raise BadRecord(f"{name} is damaged: it is cut short.")
    return versioned.decode(text, kind, version, name, "It can be deleted.", BadRecord)
