"""A look at the top of a JSON file that tells its format, before anything below it is built."""

import msgspec


def outline(data: bytes) -> dict[str, object]:
    """The members of a JSON object, with each nested object or array left empty.

    Decoding a file without its type would take 25 times its size, if all that it holds is empty arrays.
    """
    members = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    return {name: _shallow(value) for name, value in members.items()}


def _shallow(value: msgspec.Raw) -> object:
    first = bytes(memoryview(value)[:1])
    return {} if first == b"{" else [] if first == b"[" else msgspec.json.decode(value)
