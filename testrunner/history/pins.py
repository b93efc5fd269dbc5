"""A pin is a snapshot of the store. The first shard takes it, so that all shards plan from the same data."""

from collections.abc import Callable

from testrunner.history import packing
from testrunner.history.store import Store, StoreError
from testrunner.model import Evidence, Timings, Value

VERSION = 1
_PROBE = "pins/probe"


class Pin(Value, frozen=True):
    """All that a partition depends on beyond the checkout and the command line."""

    version: int
    timings: Timings
    evidence: Evidence
    cores: int
    basis: str  # where the timings came from, in words
    notes: tuple[str, ...] = ()


def agree(store: Store, name: str, snapshot: Callable[[], Pin]) -> Pin:
    """Return the pin called `name`, creating it from `snapshot()` if there is none. The first writer wins."""
    key = f"pins/{name}.json.gz"
    if pin := packing.load(store, key, Pin, VERSION):
        return pin
    ours = snapshot()
    # Some S3-compatible servers overwrite on a create-only write. Two creates of one key reveal that.
    if store.create(_PROBE, b"") and store.create(_PROBE, b""):
        raise StoreError(f"the store {store.url} ignores create-only writes (If-None-Match).")
    if store.create(key, packing.pack(ours)):
        return ours
    if pin := packing.load(store, key, Pin, VERSION):
        return pin
    raise StoreError(f"{store.url}/{key} can be neither created nor read.")
