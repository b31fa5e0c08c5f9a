"""The commands in the compose file and the SLURM script, run as plain processes."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import yaml

from support.cluster import ATTNFLOW, Cluster
from support.programs import find_program
from support.results import select
from support.servers import PASSWORD, free_port, wait_until

ROOT = Path(__file__).parents[3]
COMPOSE = (ROOT / "docker" / "compose.yaml").read_text()
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])


def test_compose_publishes_only_on_loopback_and_checks_every_services_health():
    services = yaml.safe_load(COMPOSE)["services"]
    assert [port[:10] for service in services.values() for port in service.get("ports", [])] == [
        "127.0.0.1:"
    ] * 2
    assert [name for name, service in services.items() if "healthcheck" not in service] == [
        "producer"
    ]


def test_the_compose_services_run_a_corpus_and_pass_their_health_checks(tmp_path, postgres, tiny):
    db, redis_port = postgres.new_database(), free_port()
    text = re.sub(r"\$\{\w+_PASSWORD:\?.*?\}", PASSWORD, COMPOSE)
    for there, here in {
        f"postgresql://attnflow:{PASSWORD}@postgres:5432/attnflow": db,
        "@redis:": "@127.0.0.1:",
        "redis-server -": f"{find_program('redis-server')} - --bind 127.0.0.1",
        "redis-cli": str(Path(find_program("redis-server")).with_name("redis-cli")),
        "6379": str(redis_port),
        "5555": str(free_port()),
        "0.0.0.0": "127.0.0.1",
        "/corpus/": f"{ROOT}/examples/",
        "${HF_TOKEN:-}": '""',
        "$$": "$",
    }.items():
        text = text.replace(there, here)
    services = yaml.safe_load(text)["services"]

    def is_healthy(service):
        form, *check = service["healthcheck"]["test"]
        environment = {**os.environ, **service["environment"], "PATH": PATH}
        return (
            subprocess.run(
                check, shell=form == "CMD-SHELL", env=environment, capture_output=True
            ).returncode
            == 0
        )

    with Cluster(tmp_path, "unused.db", SimpleNamespace(url="unused")) as cluster:
        for name in ("redis", "flower", "cpu", "gpu"):
            service = services[name]
            entry = [] if name == "redis" else ATTNFLOW
            cluster.start(*entry, *service["command"], **service["environment"])
            wait_until(lambda service=service: is_healthy(service), 120, f"{name} to be healthy")
        producer = services["producer"]
        submit = cluster.start(
            *ATTNFLOW, *producer["command"], "--model", tiny, **producer["environment"]
        )
        assert submit.popen.wait(240) == 0
    assert select(db, "SELECT count(*) FROM head_flows") == [(24 * 4,)]


def test_no_two_services_build_one_tag():
    services = yaml.safe_load(COMPOSE)["services"].values()
    assert [s["image"] for s in services if "build" in s and "image" in s] == []


@pytest.mark.parametrize(
    ("end", "status", "requeued"),
    [("scancel", 0, False), ("time limit", 0, True), ("death", 1, False)],
)
def test_the_slurm_script_starts_both_workers_and_stops_them(tmp_path, end, status, requeued):
    (scontrol := tmp_path / "scontrol").write_text('#!/bin/sh\necho "scontrol $*"\n')
    scontrol.chmod(0o755)
    with Cluster(tmp_path, tmp_path / "flows.db") as cluster:
        job = cluster.start(
            shutil.which("bash"),
            ROOT / "examples" / "workers.sbatch",
            PATH=f"{tmp_path}{os.pathsep}{PATH}",
            SLURM_CPUS_PER_TASK="2",
            SLURM_JOB_ID="77",
        )
        wait_until(
            lambda: job.log.read_text().count(" serves ") == 2 and job.says("Attention runs on"),
            120,
        )
        if end == "death":
            psutil.Process(job.popen.pid).children()[0].terminate()
        else:
            job.popen.send_signal(signal.SIGTERM if end == "scancel" else signal.SIGUSR1)
        assert (job.popen.wait(90), job.says("scontrol requeue 77")) == (status, requeued)
        assert select(cluster.db, "SELECT count(*) FROM attnflow_workers") == [(0,)]
