"""Where traces are kept in a store.

Each writer merges its traces with the stored bundles, and lists the bundles that it merged. A reader
therefore needs only the newest bundle, and one more for each writer that worked at the same time.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from os import urandom

import msgspec

from testrunner.files import slug
from testrunner.history import packing
from testrunner.history.runs import END_OF_TIME_MS
from testrunner.history.store import BadRecord, Store, StoreError
from testrunner.model import Value

KEPT = 64  # objects of one history key


class Bundle(Value, frozen=True):
    version: int  # of `traces`
    includes: tuple[str, ...]  # the keys of the older bundles that were merged into it
    traces: msgspec.Raw


def read(store: Store, history_key: str, version: int, note: Callable[[str], object]) -> dict[str, Bundle]:
    """The bundles that no newer one includes, by key. A damaged one is skipped and reported to `note`."""
    bundles: dict[str, Bundle] = {}
    included: set[str] = set()
    for key in store.list(_folder(history_key), KEPT):
        try:
            bundle = None if key in included else packing.load(store, key, Bundle, version)
        except BadRecord as error:
            note(f"Skipped stored traces: {error}")
            continue
        if bundle:
            bundles[key] = bundle
            included.update(bundle.includes)
    return bundles


def write(
    store: Store, history_key: str, version: int, traces: bytes, joined: dict[str, Bundle], tidy: bool
) -> None:
    """Store the JSON `traces`, which include the bundles in `joined`. With `tidy`, delete those bundles."""
    folder, content = _folder(history_key), msgspec.Raw(traces)
    includes = sorted({key for name, bundle in joined.items() for key in (name, *bundle.includes)})[:KEPT]
    data = packing.pack(Bundle(version, tuple(includes), content))
    # Newer bundles get smaller keys. This one must precede those it includes, even if our clock is behind.
    earlier = (int(count) - 1 for key in joined if (count := key.removeprefix(folder)[:13]).isdecimal())
    countdown = min([END_OF_TIME_MS - int(time.time() * 1000), *earlier])
    store.put(f"{folder}{countdown:013d}-{urandom(4).hex()}.json.gz", data)
    with suppress(StoreError):  # a bucket may leave deleting to its lifecycle rule
        for key in joined if tidy else store.list(folder, 2 * KEPT)[KEPT:]:
            store.delete(key)


def _folder(history_key: str) -> str:
    return f"traces/{slug(history_key)}/"
