"""The envelope of stored objects: gzipped JSON whose `version` is checked before it is believed."""

import zlib
from typing import TypeVar

import msgspec

from testrunner.files import MAX_INPUT_BYTES
from testrunner.history.store import BadRecord, Store, check_size
from testrunner.model import Value

T = TypeVar("T", bound=Value)
GZIP = 31  # zlib's name for the gzip container, whose checksum reveals damage


class Versioned(Value, frozen=True):
    version: int


def pack(value: Value, level: int = 1) -> bytes:
    return zlib.compress(msgspec.json.encode(value), level, GZIP)


def load(store: Store, key: str, kind: type[T], version: int) -> T | None:
    """The object under `key`, if there is one. Raises BadRecord for one that cannot be used."""
    data, name = store.get(key), f"{store.url}/{key}"
    if data is None:
        return None
    try:
        inflater = zlib.decompressobj(GZIP)
        text = inflater.decompress(data, MAX_INPUT_BYTES + 1)
        check_size(len(text), name)
        if not inflater.eof:
            raise BadRecord(f"{name} is damaged: it is cut short.")
        if (found := msgspec.json.decode(text, type=Versioned).version) > version:
            raise BadRecord(f"{name} has format {found}, and this testrunner reads {version}. Upgrade it.")
        return msgspec.json.decode(text, type=kind)
    except (zlib.error, ValueError, RecursionError) as error:
        raise BadRecord(f"{name} is damaged: {error}.") from error
