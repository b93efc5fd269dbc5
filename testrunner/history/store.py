"""Where history is kept: one interface, and the folder that implements it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from testrunner.errors import RunnerError, UsageError, missing_extra
from testrunner.files import MAX_INPUT_BYTES, write_atomically


class StoreError(RunnerError):
    """The store cannot be reached, or refused a request."""


class BadRecord(StoreError):
    """An object is damaged, oversized or from a newer version. Reading it again will not help."""


class Store(Protocol):
    """Whole objects under keys such as `runs/a/b`. No reader ever sees part of one."""

    url: str

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, data: bytes) -> None: ...

    def create(self, key: str, data: bytes) -> bool:
        """Write unless the key exists. Of several writers at once, exactly one gets True."""

    def folders(self, prefix: str) -> list[str]:
        """The prefixes one level below `prefix`, in ascending order. All of them end in a slash."""

    def list(self, prefix: str, limit: int | None = None) -> list[str]:
        """The first `limit` keys that start with `prefix`, in ascending order."""

    def delete(self, key: str) -> None: ...


def open_store(url: str, root: Path, patient: bool = True) -> Store:
    """Open `s3://bucket/prefix`, or a folder relative to `root`. With `patient`, S3 requests are retried."""
    if url.startswith("s3://"):
        try:
            from testrunner.history.s3 import S3Store
        except ImportError as error:
            raise missing_extra("An s3:// store", "s3", "boto3") from error
        return S3Store(url, patient)
    if "://" in url:
        raise UsageError(f"the store {url} is of an unknown kind. Give a folder or s3://bucket/prefix.")
    return FolderStore(root / os.path.expanduser(url))


def check_size(size: int, name: str) -> None:
    if size > MAX_INPUT_BYTES:
        raise BadRecord(f"{name} is over the limit of {MAX_INPUT_BYTES // 2**20} MiB.")


class FolderStore:
    """A store in a folder, made on first write. Its parent must exist, so a missing mount is an error."""

    def __init__(self, folder: Path) -> None:
        self.url = str(folder)
        self._folder = folder

    def get(self, key: str) -> bytes | None:
        with self._failing_to("read", key):
            try:
                with (self._folder / key).open("rb") as stream:
                    check_size(os.fstat(stream.fileno()).st_size, f"{self.url}/{key}")
                    return stream.read()
            except FileNotFoundError:
                return None

    def put(self, key: str, data: bytes) -> None:
        with self._failing_to("write", key):
            write_atomically(self._folder / key, data)

    def create(self, key: str, data: bytes) -> bool:
        path = self._folder / key
        draft = path.with_name(f".{os.urandom(8).hex()}.tmp")
        with self._failing_to("write", key):
            write_atomically(draft, data)
            try:
                os.link(draft, path)  # unlike a rename, it refuses to replace
            except FileExistsError:
                return False
            finally:
                draft.unlink()
        return True

    def folders(self, prefix: str) -> list[str]:
        with self._failing_to("list", prefix):
            return sorted(f"{prefix}{path.name}/" for path in (self._folder / prefix).glob("*/"))

    def list(self, prefix: str, limit: int | None = None) -> list[str]:
        parent, slash, _ = prefix.rpartition("/")
        with self._failing_to("list", prefix):
            return sorted(key for key in self._walk(parent + slash) if key.startswith(prefix))[:limit]

    def size(self, key: str) -> int:
        """The object's size in bytes, or 0 if another run has just deleted it."""
        with self._failing_to("read", key):
            try:
                return (self._folder / key).stat().st_size
            except FileNotFoundError:
                return 0

    def delete(self, key: str) -> None:
        with self._failing_to("delete", key):
            (self._folder / key).unlink(missing_ok=True)

    def _walk(self, prefix: str) -> Iterator[str]:
        try:
            entries = os.scandir(self._folder / prefix)
        except FileNotFoundError:
            return
        with entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    yield from self._walk(f"{prefix}{entry.name}/")
                elif not (entry.name.startswith(".") and entry.name.endswith(".tmp")):
                    yield prefix + entry.name

    @contextmanager
    def _failing_to(self, verb: str, key: str) -> Iterator[None]:
        if not self._folder.parent.is_dir():
            raise StoreError(f"cannot reach the store {self.url}. Create or mount {self._folder.parent}.")
        try:
            yield
        except OSError as error:
            raise StoreError(f"cannot {verb} {self.url}/{key}: {error.strerror}.") from error
        except StoreError:
            raise
        except RunnerError as error:
            raise StoreError(str(error)) from error
