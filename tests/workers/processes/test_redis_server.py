"""Which Redis `up` starts, joins or refuses, on a machine that others use too."""

import json
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import redis

from attnflow import BrokerError
from attnflow.core import timers
from attnflow.workers.cluster import broker as brokers
from attnflow.workers.cluster.broker import Broker
from attnflow.workers.processes import redis_server
from attnflow.workers.processes.supervisor import Supervisor
from support import servers
from support.programs import find_program
from support.servers import PASSWORD, free_port, wait_until


@pytest.fixture(autouse=True)
def own_state(monkeypatch, tmp_path):
    find_program("redis-server")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@contextmanager
def up(url=None):
    with ExitStack() as cleanup, Supervisor() as supervisor:
        supervisor.stages.append(children := [])
        yield redis_server.RedisServer(Broker(url), children, cleanup), children


@contextmanager
def strangers(port, *options):
    """Someone else's Redis, by default with no password."""
    command = [find_program("redis-server"), "--port", str(port), "--bind", "127.0.0.1"]
    with subprocess.Popen([*command, "--save", "", *options], stdout=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: redis_server.listens("127.0.0.1", port))
            yield redis.Redis("127.0.0.1", port)
        finally:
            server.kill()


def at(port):
    return f"redis://127.0.0.1:{port}/0"


def test_a_worker_that_started_earlier_gets_in_after_each_start_of_up():
    early, passwords = Broker(url := at(free_port()).replace("127.0.0.1", "localhost")), set()
    for _ in range(2):
        with up(url):
            early.check()
            with early.app.connection_for_write() as connection:
                assert connection.default_channel.client.ping()
            passwords.add(early.redis.config_get("requirepass")["requirepass"])
    assert len(passwords - {""}) == 2


def test_another_user_does_not_get_in(monkeypatch, tmp_path):
    with up(url := at(free_port())):
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "theirs"))
        with pytest.raises(BrokerError, match="not the Redis of your own"):
            Broker(url).check()


@pytest.mark.parametrize("options", [[], ["--requirepass", PASSWORD]])
def test_a_stranger_on_the_default_port_is_left_alone(monkeypatch, options):
    monkeypatch.delenv("ATTNFLOW_BROKER")
    monkeypatch.setattr(brokers, "DEFAULT_BROKER", usual := at(port := free_port()))
    with strangers(port, *options), up() as (server, children):
        assert Broker().address == server.broker.address != usual
        assert Broker().info("server")["process_id"] == children[0].process.pid
    assert Broker().address == usual


@pytest.mark.parametrize("login", ["", f":{PASSWORD}@"])
def test_a_named_redis_that_is_open_to_all_is_refused(login):
    with (
        strangers(port := free_port()),
        pytest.raises(BrokerError, match="has no password"),
        up(f"redis://{login}127.0.0.1:{port}/0"),
    ):
        pass


def test_a_redis_that_wins_the_race_for_the_port_is_not_taken_for_ours(monkeypatch):
    answers = iter([False])
    with strangers(port := free_port()):
        monkeypatch.setattr(redis_server, "listens", lambda *_: next(answers, True))
        with pytest.raises(BrokerError, match="taken the port"), up(at(port)):
            pass


def test_up_ends_if_its_redis_dies_and_a_stranger_takes_the_port():
    with up(at(port := free_port())) as (server, children):
        children[0].kill()
        with strangers(port), pytest.raises(BrokerError, match="taken the port"):
            wait_until(server.tend, 10)


def test_a_redis_with_our_password_is_joined_and_replaced_when_it_goes(monkeypatch, caplog):
    caplog.set_level("INFO", "attnflow")
    monkeypatch.setattr(timers, "GRACE", 0)
    theirs = servers.RedisServer()
    try:
        with up(theirs.url) as (server, children):
            assert not children and "Using the Redis" in caplog.text
            theirs.stop()
            wait_until(lambda: server.tend() or children, 10)
            assert theirs.client.ping() and PASSWORD not in caplog.text
    finally:
        theirs.stop()


def test_the_file_of_a_killed_up_is_ignored():
    with up(url := at(free_port())):
        (file,) = Path("state").rglob("*.json")
        saved = file.read_text()
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        file.with_name(f"redis-{ended.pid}.json").write_text(saved)
    assert json.loads(saved)["password"] and Broker(url).own_password.get_credentials() == ()
