"""Reading only the top level of a JSON file, which is enough to tell its format."""

import msgspec


def outline(data: bytes) -> dict[str, object]:
    """The members of a JSON object, with each nested object or array left empty.

    A full untyped decode could take 25 times the file's size in memory, as for a file of empty arrays.
    """
    members = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    return {name: _shallow(value) for name, value in members.items()}


def _shallow(value: msgspec.Raw) -> object:
    first = bytes(memoryview(value)[:1])
    return {} if first == b"{" else [] if first == b"[" else msgspec.json.decode(value)
