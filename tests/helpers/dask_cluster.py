"""A real Dask scheduler and workers on loopback, as a user starts them."""

import datetime
import socket
import subprocess
import sys
from contextlib import suppress

import psutil
from support import REPOSITORY, environment, wait_for

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
# The runner gets it too, since a worker must import the very testrunner that the tests run.
THIS_TESTRUNNER = {"PYTHONPATH": str(REPOSITORY)}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class DaskCluster:
    def __init__(self, folder, protocol="tcp", env=None):
        self._folder = folder
        self._env = {"DASK_TEMPORARY_DIRECTORY": str(folder), "TMPDIR": str(folder), **(env or {})}
        self._processes = []
        port = free_port()
        self.address = f"{protocol}://127.0.0.1:{port}"
        arguments = ["--port", str(port), "--protocol", protocol]
        self.scheduler = self._start("scheduler", "scheduler", arguments, folder, {})

    def _start(self, name, kind, arguments, cwd, env):
        command = [sys.executable, "-P", "-m", f"distributed.cli.dask_{kind}", *arguments, *LOOPBACK]
        with (self._folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                command,
                cwd=cwd,
                env=environment(**{**THIS_TESTRUNNER, **self._env, **env}),
                stdout=log,
                stderr=log,
            )
        self._processes.append(process)
        return process

    def _await(self, name, words):
        wait_for(lambda: words in (self._folder / f"{name}.log").read_text())

    def workers(self, places, threads=1, nanny=False, env=None):
        """Start a worker in each folder of `places`, by name, and wait until they have all joined."""
        self._await("scheduler", "Scheduler at")
        flags = ["--nthreads", str(threads), "--nanny" if nanny else "--no-nanny"]
        started = {
            name: self._start(
                name, "worker", [self.address, "--name", name, *flags], cwd, {"WORKER": name, **(env or {})}
            )
            for name, cwd in places.items()
        }
        for name in places:
            self._await(name, "Registered to")
        return started

    def close(self):
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                family = psutil.Process(process.pid).children() if process.poll() is None else []
                process.kill()
                for child in family:
                    if "resource_tracker" not in str(child.cmdline()):  # it removes the nanny's semaphores
                        child.kill()
            process.wait()


def tls_settings(folder):
    """Dask's variables for a new self-signed certificate, which every role both shows and trusts."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, folder.name)])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem = serialization.Encoding.PEM
    folder.mkdir()
    (folder / "cert.pem").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    (folder / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    prefix = "DASK_DISTRIBUTED__COMM__"
    return {
        f"{prefix}REQUIRE_ENCRYPTION": "True",
        f"{prefix}TLS__CA_FILE": str(folder / "cert.pem"),
        **{
            f"{prefix}TLS__{role}__{part.upper()}": str(folder / f"{part}.pem")
            for role in ("SCHEDULER", "WORKER", "CLIENT")
            for part in ("cert", "key")
        },
    }
