"""Writers of traces lose nothing of each other's, and readers need few objects."""

from testrunner.history import traces
from testrunner.history.store import FolderStore


def test_a_bundle_replaces_only_those_that_it_took_in(tmp_path):
    store = FolderStore(tmp_path / "store")

    def read():
        return traces.read(store, "key", 1, print)

    def contents():
        return sorted(bytes(bundle.traces) for bundle in read().values())

    traces.write(store, "key", 1, b"1", {}, tidy=False)
    seen_by_both = read()
    traces.write(store, "key", 1, b"12", seen_by_both, tidy=False)
    traces.write(store, "key", 1, b"13", seen_by_both, tidy=False)
    assert contents() == [b"12", b"13"]
    traces.write(store, "key", 1, b"1234", read(), tidy=False)
    assert contents() == [b"1234"]
