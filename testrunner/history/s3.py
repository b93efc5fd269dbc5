"""A store in S3, or in anything that speaks its protocol, through boto3's own configuration."""

import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import count

import boto3
import botocore.session
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from urllib3.exceptions import HTTPError

from testrunner.errors import UsageError
from testrunner.history.store import StoreError, check_size

CONNECT_SECONDS = 3
READ_SECONDS = 10
ATTEMPTS = 5
CONNECTIONS = 16
# Since 1.36, boto3 adds checksums that other stores refuse, such as Google Cloud Storage.
_CHECKSUM_SETTINGS = ("request_checksum_calculation", "response_checksum_validation")
_ADVICE = {"ExpiredToken": "Ask for credentials that outlast the run, as with `aws-role-seconds` on GitHub."}


class S3Store:
    """A store in a bucket. Without credentials, requests are anonymous, which a public bucket allows."""

    def __init__(self, url: str, patient: bool) -> None:
        self.url = url.rstrip("/")
        self._bucket, _, prefix = url.removeprefix("s3://").rstrip("/").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        if not self._bucket:
            raise UsageError(f"the store {url} names no bucket. Write s3://bucket/prefix.")
        config = Config(
            connect_timeout=CONNECT_SECONDS, read_timeout=READ_SECONDS, max_pool_connections=CONNECTIONS
        )
        if not patient:
            config = config.merge(Config(retries={"total_max_attempts": 1}))
        elif "AWS_MAX_ATTEMPTS" not in os.environ:
            config = config.merge(Config(retries={"mode": "standard", "total_max_attempts": ATTEMPTS}))
        with self._failing_to("open", ""):
            settings = botocore.session.get_session()
            for name in _CHECKSUM_SETTINGS:
                if f"AWS_{name.upper()}" not in os.environ:
                    settings.set_config_variable(name, "when_required")
            session = boto3.Session(botocore_session=settings)
            if session.get_credentials() is None:
                config = config.merge(Config(signature_version=UNSIGNED))
            self._client = session.client("s3", config=config)
        retries = vars(self._client.meta.config)["retries"]
        self._attempts: int = retries.get("total_max_attempts", ATTEMPTS)

    def get(self, key: str) -> bytes | None:
        """boto3 repeats a request until the headers arrive. A body that breaks off is fetched again here."""
        with self._failing_to("read", key):
            for attempt in count(1):
                try:
                    response = self._client.get_object(Bucket=self._bucket, Key=self._prefix + key)
                except self._client.exceptions.NoSuchKey:
                    break
                with closing(response["Body"]) as body:
                    check_size(response["ContentLength"], f"{self.url}/{key}")
                    try:
                        return body.read()
                    except (BotoCoreError, HTTPError):
                        if attempt >= self._attempts:
                            raise
                time.sleep(0.05 * attempt)
        return None

    def put(self, key: str, data: bytes) -> None:
        with self._failing_to("write", key):
            self._client.put_object(Bucket=self._bucket, Key=self._prefix + key, Body=data)

    def create(self, key: str, data: bytes) -> bool:
        with self._failing_to("write", key):
            for attempt in range(ATTEMPTS):
                try:
                    self._client.put_object(
                        Bucket=self._bucket, Key=self._prefix + key, Body=data, IfNoneMatch="*"
                    )
                    return True
                except ClientError as error:
                    if error.response["Error"]["Code"] == "PreconditionFailed":
                        return False
                    # S3 asks the client to try again while another write to the key is under way.
                    if error.response["Error"]["Code"] != "ConditionalRequestConflict":
                        raise
                    time.sleep(0.1 * 2**attempt)
        raise StoreError(f"cannot write {self.url}/{key}: other writes to it keep conflicting.")

    def folders(self, prefix: str) -> list[str]:
        pages = self._client.get_paginator("list_objects_v2").paginate(
            Bucket=self._bucket, Prefix=self._prefix + prefix, Delimiter="/"
        )
        with self._failing_to("list", prefix):
            found = [item["Prefix"] for page in pages for item in page.get("CommonPrefixes", [])]
        return [name[len(self._prefix) :] for name in found]

    def list(self, prefix: str, limit: int | None = None) -> list[str]:
        pages = self._client.get_paginator("list_objects_v2").paginate(
            Bucket=self._bucket,
            Prefix=self._prefix + prefix,
            PaginationConfig={} if limit is None else {"MaxItems": limit, "PageSize": min(limit, 1000)},
        )
        with self._failing_to("list", prefix):
            return [item["Key"][len(self._prefix) :] for page in pages for item in page.get("Contents", [])]

    def delete(self, key: str) -> None:
        with self._failing_to("delete", key):
            self._client.delete_object(Bucket=self._bucket, Key=self._prefix + key)

    @contextmanager
    def _failing_to(self, verb: str, key: str) -> Iterator[None]:
        failure = f"cannot {verb} {self.url}/{key}"
        try:
            yield
        except ClientError as error:
            code, message = (str(error.response["Error"].get(field, "")) for field in ("Code", "Message"))
            advice = _ADVICE.get(code, "Check the bucket and the credentials.")
            raise StoreError(f"{failure}: {message.rstrip('.')} ({code}). {advice}") from error
        except (BotoCoreError, HTTPError, ValueError) as error:
            raise StoreError(f"{failure}: {error}. Check the network and the AWS_* settings.") from error
