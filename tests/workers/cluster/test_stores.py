"""Tensors in several Redis servers, or in a folder."""

import json
import os
import shutil
import stat
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import attnflow
from attnflow import BrokerError
from attnflow.workers.cluster import stores
from attnflow.workers.cluster.broker import Broker
from attnflow.workers.cluster.tensors import Tensors
from support.cluster import Cluster
from support.results import EVERYTHING, assert_summarised, select
from support.servers import PASSWORD, RedisServer, wait_until

ROWS, HEADS = np.arange(12 * 250, dtype=np.float32).reshape(12, -1), range(12)


@pytest.fixture
def servers():
    both = RedisServer(), RedisServer()
    yield both
    for server in both:
        server.stop()


def held(server):
    return server.client.keys("attnflow:*:tensor:*")


def assert_holds(tensors, name):
    assert [tensors.get(name, head) for head in HEADS] == [row.tobytes() for row in ROWS]


@pytest.mark.parametrize("kind", ["redis", "folder"])
def test_tensors_of_any_size_come_back_and_only_orphans_are_swept(servers, monkeypatch, kind):
    monkeypatch.setattr(stores, "_PART_BYTES", 250)
    urls = [server.url for server in servers]
    addresses = [",".join(urls), ", ".join(urls[::-1])] if kind == "redis" else ["a/b", "./a/b/"]
    writer, reader = (Tensors(Broker(), "mine", address) for address in addresses)
    other = Tensors(Broker(), "theirs", addresses[0])
    for tensors, name in ((writer, "1.1.ab"), (writer, "2.1.cd"), (other, "2.1.cd")):
        tensors.put(name, HEADS, ROWS)
    assert_holds(reader, "1.1.ab")
    assert writer.identity() == reader.identity() != Tensors(Broker(), "mine", "c").identity()
    assert kind == "folder" or all(map(held, servers))
    reader.sweep(lambda: {("1.1.ab", None), ("2.1.cd", 3)})
    assert [head for head in HEADS if reader.get("2.1.cd", head)] == [3]
    assert_holds(reader, "1.1.ab"), assert_holds(other, "2.1.cd")


def test_a_store_that_is_down_or_full_is_passed_over_until_all_are(servers):
    tensors = Tensors(Broker(), "mine", ",".join(server.url for server in servers))
    servers[0].client.config_set("maxmemory", 1)
    tensors.put("full", HEADS, ROWS)
    servers[0].stop()
    tensors.put("down", HEADS, ROWS)
    assert_holds(tensors, "full"), assert_holds(tensors, "down")
    assert tensors.get("lost", 0) is None
    servers[1].stop()
    with pytest.raises(BrokerError, match="--tensor-store") as refusal:
        tensors.get("down", 0)
    assert PASSWORD not in str(refusal.value)


def test_a_store_that_is_down_is_named_and_is_no_disagreement(servers):
    tensors = Tensors(Broker(), "db", ",".join(server.url for server in servers))
    worker = SimpleNamespace(name="w", tensor_store="both", store_identity=tensors.identity())
    servers[0].stop()
    assert (tensors.identity(), tensors.mismatches([worker])) == ("", [])
    with pytest.raises(BrokerError, match=f"{servers[0].port}.*other stores do its work"):
        tensors.sweep(set)
    servers[1].stop()
    with pytest.raises(BrokerError) as caught:
        tensors.limit()
    assert all(str(server.port) in str(caught.value) for server in servers)


@pytest.mark.parametrize(
    "typed", ["redis:/:secret@here:1", ":secret@here", "here:6379", "/a:secret@b"]
)
def test_a_mistyped_address_is_no_folder_and_is_not_quoted(typed):
    with pytest.raises(attnflow.SettingsError, match="redis://HOST:PORT") as caught:
        stores.open_stores(typed, "db")
    assert "secret" not in str(caught.value)
    assert stores.open_stores("/scratch/12:30", "db")[0].label == "/scratch/12:30"


def test_a_cluster_outlives_its_stores_and_reports_workers_that_disagree(
    servers, tmp_path, corpus, tiny, reference, cli
):
    address = ",".join(server.url for server in servers)
    with Cluster(tmp_path, tmp_path / "flows.db") as cluster:
        cluster.environment["ATTNFLOW_TENSOR_STORE"] = address
        cluster.start_worker("gpu"), cluster.start_worker("cpu")
        with cluster.holding("cpu") as working:
            run = cluster.submit(corpus, tiny, **EVERYTHING)
            working()
            wait_until(lambda: all(map(held, servers)))
            assert not cluster.tensor_keys()
            servers[0].stop()
        cluster.assert_finishes(run, reference)
        assert_summarised(run)
        servers[0].start()
        wait_until(lambda: not held(servers[1]))
        assert PASSWORD not in str(select(cluster.db, "SELECT * FROM attnflow_workers"))
        given = ["--db", cluster.db, "--broker", cluster.redis.url, "--model", tiny, "--json"]
        wait_until(lambda: cli("doctor", *given).status == 0)

        cluster.workers["cpu"].popen.terminate()
        cluster.environment["ATTNFLOW_TENSOR_STORE"] = str(folder := tmp_path / "tensors")
        astray = cluster.start_worker("cpu")
        run = cluster.submit(["Hi"], tiny, tensor_store=address)
        wait_until(lambda: "different tensor stores" in str(run.status().waiting_for), 120)
        assert "different tensor stores" in cli("doctor", *given).out
        found = {
            f["part"]: f for f in json.loads(cli("doctor", *given, "--tensor-store", address).out)
        }
        assert found["tensors"]["ok"] and found["gpu workers"]["ok"]
        assert f"another tensor store ({folder})" in found["cpu workers"]["detail"]
        assert astray.alive


def test_a_folder_that_is_removed_is_made_again(tmp_path):
    tensors = Tensors(Broker(), "mine", str(folder := tmp_path / "tensors"))
    tensors.put("a", HEADS, ROWS)
    shutil.rmtree(folder)
    assert tensors.get("a", 0) is None
    tensors.put("a", HEADS, ROWS)
    assert_holds(tensors, "a")
    with pytest.raises(attnflow.BrokerError, match="Not a directory"):
        Tensors(Broker(), "mine", __file__).put("a", HEADS, ROWS)


STRAYS = [b"notes", b"notes_1", b"1.1.ab_copy", b"1.1.ab_3.old", b"caf\xe9"]


def test_a_sweep_leaves_files_that_are_not_our_tensors_alone():
    tensors = Tensors(Broker(), "mine", "store")
    tensors.put("1.1.ab", [-1], ROWS[:1])
    identity, folder = tensors.identity(), Path("store/attnflow-mine")
    for name in STRAYS:
        (folder / os.fsdecode(name + b".tensor")).touch()
    (folder / "0 notes.store").touch()
    tensors.sweep(set)
    assert {os.fsencode(path.stem) for path in folder.glob("*.tensor")} == {*STRAYS}
    assert tensors.identity() == identity


def test_a_sweep_leaves_redis_keys_that_are_not_our_tensors_alone(servers):
    tensors = Tensors(Broker(), "mine", servers[0].url)
    tensors.put("1.1.ab", [-1], ROWS[:1])
    strays = {b"attnflow:mine:tensor:" + name.replace(b"_", b":") for name in STRAYS}
    servers[0].client.mset(dict.fromkeys(strays, "keep"))
    tensors.sweep(set)
    assert {*held(servers[0])} == strays


@pytest.mark.parametrize("made_before", [False, True])
@pytest.mark.parametrize(
    ("mode", "subfolder_mode", "file_mode"), [(0o2775, 0o2770, 0o660), (0o700, 0o700, 0o600)]
)
def test_the_group_may_use_what_is_in_a_store_as_it_may_use_the_store(
    mode, subfolder_mode, file_mode, made_before
):
    Path("store").mkdir()
    Path("store").chmod(mode)
    tensors, folder = Tensors(Broker(), "mine", "store"), Path("store/attnflow-mine")
    usual = os.umask(0o077)
    try:
        if made_before:
            folder.mkdir()
        tensors.identity()
        tensors.put("1.1.ab", [0], ROWS[:1])
    finally:
        os.umask(usual)
    # Only Linux passes the setgid bit down; other systems inherit the group without it.
    assert stat.S_IMODE(folder.stat().st_mode) in (subfolder_mode, subfolder_mode & 0o777)
    assert [stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()] == [file_mode] * 2
