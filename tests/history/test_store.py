"""One contract for the folder and for S3, and the history that is kept in either."""

import gzip
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from made_up_runs import record, result
from s3_server import bucket, s3_port  # noqa: F401

from testrunner.errors import UsageError
from testrunner.history import packing, pins, runs, summary
from testrunner.history.store import BadRecord, StoreError, open_store
from testrunner.model import Evidence, Timings


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    return open_store(request.getfixturevalue("bucket").url if request.param == "s3" else "store", tmp_path)


@pytest.fixture
def s3(request, tmp_path):
    """A bucket and the store in it."""
    made = request.getfixturevalue("bucket")
    return made, open_store(made.url, tmp_path)


def at_once(function, count=16):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(function, range(count)))


def run(number, module="test_a.py", **fields):
    return runs.condense(record(result(module, {"test": 2.0}), at=number, **fields))


def pin(cores):
    return pins.Pin(pins.VERSION, Timings(), Evidence("base", b"\xff"), cores, "a test")


def test_objects_are_written_listed_and_deleted(store):
    assert (store.get("a/1"), store.list(""), store.folders("a/")) == (None, [], [])
    for key in ("a/2", "a/1", "a/b/3", "ab", "a/1"):
        store.put(key, key.encode())
    assert store.get("a/b/3") == b"a/b/3"
    assert store.list("a/") == ["a/1", "a/2", "a/b/3"]
    assert store.list("a", limit=2) == ["a/1", "a/2"]
    assert store.folders("a/") == ["a/b/"]
    store.delete("a/1")
    store.delete("a/1")
    assert store.list("") == ["a/2", "a/b/3", "ab"]


def test_one_of_many_creators_wins(store):
    won = at_once(lambda number: store.create("pins/x", bytes([number])))
    assert won.count(True) == 1
    assert store.get("pins/x") == bytes([won.index(True)])


def test_shards_that_race_get_one_pin(store):
    agreed = at_once(lambda number: pins.agree(store, "name", lambda: pin(number + 1)), count=8)
    assert all(each == agreed[0] for each in agreed)
    assert pins.agree(store, "name", pytest.fail) == agreed[0]


def test_sixteen_uploads_at_once_lose_nothing(store):
    at_once(lambda number: summary.add_runs(store, [run(number, f"test_{number}.py")], print))
    assert len(summary.read(store, "key", pytest.fail).timings.jobs) == 16
    assert [each.id for each in runs.read_runs(store, "key", 3)] == ["run-15", "run-14", "run-13"]


def test_history_keys_are_kept_apart(store):
    summary.add_runs(store, [run(1, history_key="linux/cuda")], print)
    summary.add_runs(store, [run(2, "test_b.py", history_key="linux")], print)
    assert list(summary.read(store, "linux", pytest.fail).timings.jobs) == ["test_b.py"]
    assert runs.history_keys(store) == ["linux", "linux/cuda"]


def test_bad_records_are_named_and_skipped(tmp_path, monkeypatch):
    store, good = open_store("store", tmp_path), packing.pack(run(1))
    monkeypatch.setattr(packing, "MAX_INPUT_BYTES", 2**16)
    monkeypatch.setattr("testrunner.history.store.MAX_INPUT_BYTES", 2**16)
    uneven = {**json.loads(gzip.decompress(good)), "ids": []}
    bad = {
        "cut short": good[:-9],
        "damaged": b"junk",
        "differ in length": gzip.compress(json.dumps(uneven).encode()),
        "Upgrade": gzip.compress(b'{"version": 99}'),
        "over the limit": gzip.compress(b" " * 2**17),
    }
    runs.write_run(store, run(1))
    for number, data in enumerate(bad.values()):
        store.put(f"{runs.folder_of('key')}{number}", data)
    notes = []
    assert list(summary.read(store, "key", notes.append).timings.jobs) == ["test_a.py"]
    assert all(problem in note for problem, note in zip(reversed(bad), notes, strict=True))


def test_a_damaged_summary_is_rebuilt_from_the_runs(store):
    summary.add_runs(store, [run(1)], print)
    store.put(store.list("summaries/")[0], b"junk")
    notes = []
    assert summary.read(store, "key", notes.append).timings.jobs["test_a.py"].seconds == 3.0
    assert "damaged" in notes[0]


def test_a_damaged_pin_stops_every_shard(store):
    store.put("pins/name.json.gz", b"junk")
    with pytest.raises(BadRecord, match="damaged"):
        pins.agree(store, "name", lambda: pin(1))


@pytest.mark.thorough
def test_a_long_history_is_listed_whole_and_read_in_part(s3):
    server, store = s3
    data = packing.pack(run(0))
    keys = [f"history/{runs.folder_of('key')}9{number:04}" for number in range(1001)]
    at_once(lambda n: [server.client.put_object(Bucket=server.name, Key=k, Body=data) for k in keys[n::4]], 4)
    assert len(store.list("runs/")) == 1001
    server.requests.clear()
    summary.add_runs(store, [run(1, "test_new.py")], print)
    assert len(server.requests) == summary.FETCHED + 4
    server.requests.clear()
    assert set(summary.read(store, "key", pytest.fail).timings.jobs) == {"test_a.py", "test_new.py"}
    assert len(server.requests) == 2


@pytest.mark.parametrize("status", [503, 409])
def test_throttled_and_conflicting_writes_are_tried_again(s3, status):
    server, store = s3
    server.refuse = lambda method, path: status if len(server.requests) == 1 else None
    assert store.create("x", b"1")
    assert store.get("x") == b"1"


def test_a_download_that_is_cut_off_is_tried_again(s3, tmp_path):
    server, store = s3
    store.put("x", b"1234")
    server.downloads_to_cut = 4
    assert store.get("x") == b"1234"
    server.downloads_to_cut = 1
    with pytest.raises(StoreError, match="Check the network"):
        open_store(server.url, tmp_path, patient=False).get("x")


def test_requests_carry_no_checksum_headers_which_other_stores_refuse(s3):
    server, store = s3
    for send in (lambda: store.put("x", b"1"), lambda: store.create("y", b"1"), lambda: store.get("x")):
        send()
        assert "host" in server.headers
        assert not [name for name in server.headers if "checksum" in name or "trailer" in name]


def test_expired_credentials_are_named_with_the_fix(s3):
    server, store = s3
    server.refuse = lambda method, path: 400
    with pytest.raises(StoreError, match="aws-role-seconds"):
        store.put("x", b"1")


def test_a_store_that_ignores_create_only_writes_gets_no_pin(s3):
    server, store = s3
    # The signature covers the header, so the request must go without it, not lose it on the way.
    store._client.meta.events.register(
        "before-parameter-build.s3.PutObject", lambda params, **_: params.pop("IfNoneMatch", None) and None
    )
    with pytest.raises(StoreError, match="ignores create-only"):
        pins.agree(store, "name", lambda: pin(1))
    assert not [path for method, path, _ in server.requests if method == "PUT" and "name" in path]


def test_a_public_bucket_is_read_without_credentials(s3, monkeypatch, tmp_path):
    server, store = s3
    store.put("x", b"1")
    statement = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
    policy = {
        "Version": "2012-10-17",
        "Statement": [{**statement, "Resource": f"arn:aws:s3:::{server.name}/*"}],
    }
    server.client.put_bucket_policy(Bucket=server.name, Policy=json.dumps(policy))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert open_store(server.url, tmp_path).get("x") == b"1"
    assert [signed for _, _, signed in server.requests] == [True, False]


def test_a_server_that_never_answers_is_given_up(s3, monkeypatch, tmp_path):
    monkeypatch.setattr("testrunner.history.s3.READ_SECONDS", 0.1)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(StoreError, match="timeout"):
            open_store(s3[0].url, tmp_path).get("x")


def test_a_missing_bucket_or_mount_is_not_an_empty_store(s3, tmp_path):
    with pytest.raises(StoreError, match="NoSuchBucket"):
        open_store("s3://no-such-bucket", tmp_path).get("x")
    with pytest.raises(StoreError, match="mount"):
        open_store("unmounted/store", tmp_path).get("x")


@pytest.mark.parametrize("url", ["gs://bucket", "s3://", "s3:///prefix"])
def test_a_malformed_url_is_a_usage_error(url, tmp_path):
    with pytest.raises(UsageError, match="s3://bucket/prefix"):
        open_store(url, tmp_path)
