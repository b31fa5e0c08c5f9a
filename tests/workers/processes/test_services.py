import base64
import json
import os
import re
import signal
import subprocess
import urllib.error
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import redis

import attnflow
from support.cluster import ATTNFLOW, Cluster
from support.programs import find_program
from support.results import EVERYTHING, assert_same_rows, select
from support.servers import PASSWORD, RedisServer, free_port, wait_until


def fetch(url, path, login=None, **more):
    headers = (
        {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"} if login else {}
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    answer = opener.open(urllib.request.Request(url + path, headers=headers | more))
    assert "Access-Control-Allow-Origin" not in answer.headers
    return answer.read().decode()


def assert_guarded(url, login=None):
    for path in ("/", "/runs", "/tasks", "/metrics", "/api/tasks", "/api/workers", "/nothing"):
        for header in ({"Host": "other.example"}, {"Origin": "http://other.example"}):
            with pytest.raises(urllib.error.HTTPError, match="403"):
                fetch(url, path, login, **header)
        root, secret = re.fullmatch(r"(http://[^/]+)/?(.*)", url).groups()
        with pytest.raises(urllib.error.HTTPError, match="401" if login else "404") as refusal:
            fetch(root, path)
        assert login or secret not in refusal.value.read().decode()


def test_up_runs_everything_on_loopback_restarts_children_and_leaves_nothing(
    tmp_path, corpus, tiny, reference, browser
):
    find_program("redis-server")  # `up` starts it.
    port, nobody = free_port(), SimpleNamespace(url=f"redis://127.0.0.1:{free_port()}/0")
    with Cluster(tmp_path, tmp_path / "flows.db", nobody) as cluster:
        up = cluster.start(
            *ATTNFLOW,
            "up",
            "--port",
            port,
            "--concurrency",
            1,
            ATTNFLOW_DEVICE="auto",
            CUDA_VISIBLE_DEVICES="",
        )
        url = up.printed_address("Flower")
        assert url.startswith(f"http://127.0.0.1:{port}/")
        with pytest.raises(redis.AuthenticationError):
            redis.Redis.from_url(nobody.url).ping()
        (file,) = Path(os.environ["XDG_STATE_HOME"]).rglob(f"redis-{up.popen.pid}.json")
        assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)
        assert "Flower" in fetch(url, "")
        password, secret = json.loads(file.read_text())["password"], url.rpartition("/")[2]
        run = cluster.submit(corpus, tiny, name="watched", **EVERYTHING)
        run.wait(240)
        assert_same_rows(run, reference)
        assert select(cluster.db, "SELECT slots FROM attnflow_workers WHERE kind = 'gpu'") == [(1,)]
        assert up.says("attention runs on the CPU") or up.says("runs on mps")

        listeners = [
            c.laddr.ip
            for child in up.family()
            for c in child.net_connections()
            if c.status == "LISTEN"
        ]
        assert listeners == ["127.0.0.1"] * 2
        commands = str([child.cmdline() for child in up.family()])
        stored = b"".join(part.read_bytes() for part in tmp_path.glob("flows.db*"))
        for each in (password, secret):
            assert each not in commands and each.encode() not in stored

        def results():
            return [task["result"] or "" for task in json.loads(fetch(url, "/api/tasks")).values()]

        wait_until(
            lambda: any(
                r.startswith("'watched, batch ")
                and "head 3" in r
                and "sentences: flows stored" in r
                for r in results()
            )
        )
        gauge = 'attnflow_run_sentences{run="watched",state="done"} 100.0'
        wait_until(lambda: gauge in fetch(url, "/metrics"))
        for line in ('queue_length{queue="cpu"} 0.0', "tensor_bytes_in_flight 0.0", "up 1.0"):
            wait_until(lambda line=line: f"attnflow_{line}" in fetch(url, "/metrics"))
        assert_guarded(url)
        with browser.new_page() as page:
            failed = []
            page.on("response", lambda answer: answer.ok or failed.append(answer.url))
            page.goto(f"{url}/")
            page.get_by_role("link", name="cpu-").first.wait_for()
            for link, text in (
                ("Tasks", "flows stored"),
                ("Broker", "attnflow.gpu"),
                ("Runs", "100 of 100"),
            ):
                page.get_by_role("link", name=link, exact=True).first.click()
                page.get_by_text(text).first.wait_for()
            assert failed == []
        workers = json.loads(fetch(url, "/api/workers?refresh=1"))
        assert {
            queue["name"] for worker in workers.values() for queue in worker["active_queues"]
        } >= {"attnflow.gpu", "attnflow.cpu"}
        pages = [
            fetch(url, path)
            for path in (
                "/api/tasks",
                "/api/workers",
                "/broker",
                *(f"/worker/{name}" for name in workers),
            )
        ]
        assert not [each for each in (password, *corpus[:5]) if each in "".join(pages)]

        for child in psutil.Process(up.popen.pid).children():
            if "redis-server" in child.name() or "cpu" in child.cmdline():
                child.kill()
        wait_until(lambda: up.log.read_text().count("restarting it") == 2)
        wait_until(
            lambda: any(
                "redis-server" in child.name() and child.net_connections() for child in up.family()
            )
        )
        assert cluster.submit(corpus[:5], tiny).wait(120).done == 5

        family = up.family()
        up.signal(signal.SIGINT)
        assert up.popen.wait(60) == 130
        assert not file.exists() and not up.says(password)
        assert up.log.read_text().count(secret) == 1
        wait_until(
            lambda: (
                not [p for p in family if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
            ),
            5,
        )


def test_five_workers_start_together_on_an_empty_database(tmp_path, db, corpus, tiny, reference):
    with Cluster(tmp_path, db) as cluster:
        workers = [
            cluster.start(*ATTNFLOW, "worker", kind, "--concurrency", 1)
            for kind in ["gpu", *["cpu"] * 4]
        ]
        wait_until(lambda: all(worker.says(" serves ") for worker in workers), 180)
        run = cluster.submit(corpus, tiny, **EVERYTHING)
        run.wait(240)
        cluster.assert_finishes(run, reference)
        assert select(db, "SELECT count(*) FROM attnflow_workers") == [(5,)]


def test_with_no_worker_status_and_wait_say_so_and_run_can_finish_the_job(
    tmp_path, cli, corpus, tiny, reference
):
    with Cluster(tmp_path, tmp_path / "flows.db") as cluster:
        run = cluster.submit(corpus, tiny, **EVERYTHING)
        for arguments in (["status", run.name], ["wait", run.name, "--timeout", 0]):
            said = "".join(cli(*arguments, "--db", cluster.db, "--broker", cluster.redis.url)[1:])
            assert "start `attnflow worker gpu`" in said and "start `attnflow worker cpu`" in said
        (message, *_) = map(json.loads, cluster.redis.client.lrange("attnflow.gpu", 0, -1))
        assert message["content-type"] == "application/json"
        attnflow.run(corpus, cluster.db, model=tiny, name=run.name, **EVERYTHING)
        cluster.assert_finishes(run, reference)


def test_flower_beyond_loopback_demands_a_login(tmp_path, cli):
    status, _, err = cli("monitor", "--address", "0.0.0.0")
    assert (status, "ATTNFLOW_FLOWER_LOGIN" in err) == (2, True)
    status, _, err = cli("monitor", "--quiet", "--port", free_port())
    assert (status, "ATTNFLOW_FLOWER_SECRET" in err) == (2, True)
    with Cluster(tmp_path, "unused.db") as cluster:
        port = free_port()
        flower = cluster.start(
            *ATTNFLOW, "monitor", "--port", port, ATTNFLOW_FLOWER_LOGIN=f"me:{PASSWORD}"
        )
        wait_until(
            lambda: [
                c
                for c in psutil.Process(flower.popen.pid).net_connections()
                if c.status == "LISTEN"
            ]
        )
        assert_guarded(url := flower.printed_address("Flower"), f"me:{PASSWORD}")
        assert "Flower" in fetch(url, "/tasks", f"me:{PASSWORD}")
        assert "attnflow_up" in fetch(url, "/metrics", f"me:{PASSWORD}")
        assert "no attnflow database" in fetch(url, "/runs", f"me:{PASSWORD}")


def test_tls_works_and_checks_the_certificate(tmp_path, corpus, tiny, reference):
    openssl = (
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj "
        "/CN=test -addext"
    )
    subprocess.run(
        [*openssl.split(), "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True
    )
    port, files = (
        free_port(),
        ["--tls-cert-file", tmp_path / "cert.pem", "--tls-key-file", tmp_path / "key.pem"],
    )
    redis = RedisServer("--tls-port", str(port), "--tls-auth-clients", "no", *files)
    untrusted = f"rediss://:{PASSWORD}@127.0.0.1:{port}/0"
    redis.url = f"{untrusted}?ssl_ca_certs={tmp_path}/cert.pem"
    try:
        with pytest.raises(attnflow.BrokerError, match="certificate"):
            attnflow.submit(corpus, broker=untrusted, model=tiny)
        with Cluster(tmp_path, tmp_path / "flows.db", redis) as cluster:
            cluster.warm_up(tiny).assert_finishes(
                cluster.submit(corpus, tiny, **EVERYTHING), reference
            )
    finally:
        redis.stop()


@pytest.mark.parametrize(
    "address",
    [
        "redis://:{password}@127.0.0.1:{port}/0",
        "redis://:x/{password}@127.0.0.1:{port}",
        "redis://127.0.0.1:{port}?password={password}",
        "amqp://me:{password}@127.0.0.1:{port}",
        "{password}",
    ],
)
@pytest.mark.parametrize("command", ["submit corpus.txt", "worker cpu"])
def test_a_bad_broker_is_refused_without_its_password(cli, tmp_path, closed_port, address, command):
    status, _, err = cli(
        *command.split(), "--broker", address.format(password=PASSWORD, port=closed_port)
    )
    assert (status, err.count("\n"), "--broker" in err, PASSWORD in err) == (2, 1, True, False)
    assert not list(tmp_path.iterdir())
