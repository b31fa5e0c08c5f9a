"""Real Redis and PostgreSQL servers, on free loopback ports."""

import os
import pwd
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import psycopg
import redis

from support.programs import find_program

PASSWORD = "s3cret-w0rd"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition, seconds=60, what=None):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while True:
        began = time.thread_time()
        if value := condition():
            return value
        assert time.monotonic() < deadline, f"Waited {seconds} s for {what or condition}"
        # A costly condition is asked less often, or it would take the core from what it waits for.
        cost = time.thread_time() - began
        time.sleep(min(max(10 * cost, 0.05), 0.25))


class RedisServer:
    def __init__(self, *options, hosts=("127.0.0.1",)):
        self.port = free_port()
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url)
        self._command = [find_program("redis-server"), "--port", str(self.port), "--bind", *hosts]
        self._command += ["--save", "", "--requirepass", PASSWORD, *options]
        self.start()

    def start(self):
        self.process = subprocess.Popen(
            self._command, stdout=subprocess.DEVNULL, cwd=tempfile.gettempdir()
        )
        wait_until(self._answers, what="Redis to start")

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        assert self.process.poll() is None, "Redis exited"
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False


class PostgresServer:
    """PostgreSQL refuses to run as root, so root runs it as nobody."""

    def __init__(self, hosts=("127.0.0.1",), durable=False, autovacuum=True):
        self.port = free_port()
        self._hosts, self._durable, self._autovacuum = ",".join(hosts), durable, autovacuum
        self._programs = Path(find_program("pg_ctl")).parent
        self._folder = Path(tempfile.mkdtemp(prefix="attnflow-postgres-"))
        self._account = {}
        (self._folder / "password").write_text(PASSWORD)
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self._account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (self._folder, self._folder / "password"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        self._run(
            "initdb",
            "-U",
            "tester",
            "--pwfile=password",
            "-A",
            "md5",  # SCRAM would make each of thousands of connections three times as slow.
            "-E",
            "UTF8",
            "--no-locale",
            "--no-sync",
        )
        with (self._folder / "data" / "pg_hba.conf").open("a") as rules:
            rules.write("host all all samenet md5\n")
        self.start()

    def start(self):
        options = f"-p {self.port} -h {self._hosts} -k '' -c fsync={self._durable}"
        options += f" -c autovacuum={self._autovacuum}"
        self._run("pg_ctl", "start", "--wait", "--log", "log", "-o", options)

    def stop(self, mode="immediate"):
        self._run("pg_ctl", "stop", "--wait", "--mode", mode)

    def remove(self):
        self.stop()
        shutil.rmtree(self._folder)

    def url(self, database):
        return f"postgresql://tester:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        name = f"test_{uuid.uuid4().hex}"
        self._execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def drop_database(self, address):
        self._execute(f"DROP DATABASE {address.rpartition('/')[2]} WITH (FORCE)")

    @contextmanager
    def pooled(self, db):
        """A database's address through PgBouncer, which lends each transaction any server."""
        port = free_port()
        (self._folder / "users").write_text(f'"tester" "{PASSWORD}"\n')
        (self._folder / "pooler.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.port}\n[pgbouncer]\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_file = users\n"
            "auth_type = scram-sha-256\npool_mode = transaction\nserver_round_robin = 1\n"
        )
        command = [find_program("pgbouncer"), "--quiet", "pooler.ini"]
        with subprocess.Popen(command, cwd=self._folder, **self._account) as pooler:
            try:
                wait_until(lambda: _listens(port))
                yield db.replace(f":{self.port}/", f":{port}/")
            finally:
                pooler.kill()

    def _execute(self, statement):
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(statement)

    def _run(self, program, *arguments):
        command = [self._programs / program, "-D", "data", *arguments]
        done = subprocess.run(
            command, cwd=self._folder, capture_output=True, text=True, **self._account
        )
        assert done.returncode == 0, done.stdout + done.stderr
