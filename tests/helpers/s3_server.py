"""A real S3 server on loopback, behind a gate that counts requests and can refuse them.

moto serves by default. With MINIO set to the path of its program, MinIO does.
"""

import http.client
import os
import socket
import subprocess
import sys
import tempfile
import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
import pytest
from support import wait_for

CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "testkey",
    "AWS_SECRET_ACCESS_KEY": "testsecret123",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_PROXY": "127.0.0.1",
}
CODES = {400: "ExpiredToken", 403: "AccessDenied", 409: "ConditionalRequestConflict", 503: "SlowDown"}


@contextmanager
def server():
    """Yields the port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        if minio := os.environ.get("MINIO"):
            command = [
                minio,
                "server",
                "--address",
                f"127.0.0.1:{port}",
                "--certs-dir",
                folder,
                f"{folder}/data",
            ]
        settings = {
            "MINIO_ROOT_USER": CREDENTIALS["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": CREDENTIALS["AWS_SECRET_ACCESS_KEY"],
            **dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off"),
        }
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, env={**os.environ, **CREDENTIALS, **settings}, **quiet) as process:
            try:
                wait_for(lambda: _listens(port))
                yield port
            finally:
                process.kill()


def _listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


class Gate(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        bucket = self.server.bucket
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        bucket.requests.append((self.command, self.path, "Authorization" in self.headers))
        bucket.headers = {name.lower() for name in self.headers}
        if status := bucket.refuse(self.command, self.path):
            headers, answer = [], f"<Error><Code>{CODES[status]}</Code><Message>No</Message></Error>".encode()
        else:
            upstream = http.client.HTTPConnection("127.0.0.1", bucket.port)
            sent = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
            upstream.request(self.command, self.path, body, sent)
            with upstream.getresponse() as response:
                status, headers, answer = response.status, response.getheaders(), response.read()
            upstream.close()
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        if bucket.downloads_to_cut and self.command == "GET":
            bucket.downloads_to_cut -= 1
            answer, self.close_connection = answer[: len(answer) // 2], True
        self.wfile.write(answer)

    do_GET = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *arguments):
        pass


class Bucket:
    """`refuse(method, path)` may give a status to answer with. `headers` names those of the last request."""

    def __init__(self, port):
        self.port, self.name = port, f"bucket-{uuid.uuid4().hex}"
        self.url = f"s3://{self.name}/history"
        self.requests, self.refuse = [], lambda method, path: None
        self.headers, self.downloads_to_cut = set(), 0
        self._gate = ThreadingHTTPServer(("127.0.0.1", 0), Gate, bind_and_activate=False)
        self._gate.bucket, self._gate.request_queue_size = self, 64
        self._gate.server_bind()
        self._gate.server_activate()
        threading.Thread(target=self._gate.serve_forever, args=(0.01,), daemon=True).start()
        self.env = {**CREDENTIALS, "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._gate.server_port}"}
        self.client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=f"http://127.0.0.1:{port}",
            aws_access_key_id=CREDENTIALS["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=CREDENTIALS["AWS_SECRET_ACCESS_KEY"],
        )
        self.client.create_bucket(Bucket=self.name)

    def close(self):
        self._gate.shutdown()
        self._gate.server_close()


@pytest.fixture(scope="session")
def s3_port():
    with server() as port:
        yield port


@pytest.fixture
def bucket(s3_port, monkeypatch):
    """A new bucket, which boto3 in this process reaches too."""
    bucket = Bucket(s3_port)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in bucket.env.items():
        monkeypatch.setenv(name, value)
    yield bucket
    bucket.close()
