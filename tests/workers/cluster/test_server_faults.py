import pytest

from support.cluster import ATTNFLOW, Cluster
from support.results import EVERYTHING, select
from support.servers import PostgresServer, wait_until


@pytest.fixture(scope="module")
def server():
    own = PostgresServer()
    yield own
    own.remove()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, server, tiny):
    with Cluster(tmp_path_factory.mktemp("cluster"), server.new_database()) as started:
        yield started.warm_up(tiny)
        assert all(worker.alive for worker in started.workers.values())


@pytest.fixture
def midway(cluster, corpus, tiny):
    """Starts a run, and strikes while it has jobs running, messages queued and tensors waiting."""

    def strike(fault):
        with cluster.holding("cpu") as held:
            run = cluster.submit(corpus, tiny, **EVERYTHING)
            held()
            wait_until(lambda: cluster.redis.client.llen("attnflow.cpu") > 4)
            fault()
        return run

    return strike


def test_redis_is_flushed(cluster, midway, reference):
    cluster.assert_recovers(midway(cluster.redis.client.flushall), reference)


def test_redis_is_restarted(cluster, midway, reference):
    run = midway(cluster.redis.stop)
    wait_until(lambda: "Cannot use Redis" in str(run.status().waiting_for))
    cluster.redis.start()
    cluster.assert_recovers(run, reference)


def test_a_worker_that_holds_a_fetched_message_outlives_a_full_redis_that_restarts(
    cluster, midway, reference
):
    def fill_and_restart():
        cluster.redis.client.config_set("maxmemory", 1)
        cluster.redis.client.client_kill_filter(_type="normal", skipme=True)
        cluster.redis.stop()
        cluster.redis.start()

    cluster.assert_recovers(midway(fill_and_restart), reference)
    assert cluster.workers["cpu"].alive


def test_redis_resets_its_connections(cluster, midway, reference):
    def reset():
        for kind in ("normal", "pubsub"):
            assert cluster.redis.client.client_kill_filter(_type=kind, skipme=True)

    cluster.assert_recovers(midway(reset), reference)


def test_redis_is_full(cluster, midway, reference):
    run = midway(lambda: cluster.redis.client.config_set("maxmemory", 1))
    wait_until(lambda: "maxmemory" in str(run.status().waiting_for))
    wait_until(lambda: cluster.workers["gpu"].says("maxmemory"))
    cluster.redis.client.config_set("maxmemory", 0)
    cluster.assert_recovers(run, reference)
    assert not any(worker.says("Traceback") for worker in cluster.workers.values())


def test_postgres_is_restarted(cluster, server, midway, reference):
    run = midway(server.stop)
    wait_until(lambda: cluster.workers["cpu"].says("Trying again"))
    server.start()
    cluster.assert_recovers(run, reference)


def test_messages_are_delivered_twice(cluster, midway, reference):
    def repeat():
        for queue in ("attnflow.gpu", "attnflow.cpu"):
            for message in cluster.redis.client.lrange(queue, 0, -1):
                cluster.redis.client.lpush(queue, message)
                cluster.redis.client.rpush(queue, message)

    cluster.assert_recovers(midway(repeat), reference)


def test_a_tensor_of_the_wrong_length_is_computed_again(cluster, midway, reference):
    def spoil():
        for key in cluster.tensor_keys():
            cluster.redis.client.rpushx(key, b"four")

    cluster.assert_recovers(midway(spoil), reference)


def test_two_databases_share_one_redis(cluster, corpus, tiny, reference, tmp_path):
    with Cluster(tmp_path, tmp_path / "other.db", cluster.redis) as other:
        theirs = other.submit(corpus[::-1], tiny, **EVERYTHING)
        wait_until(lambda: "uses another database" in str(theirs.status().waiting_for))
        other.start_worker("gpu"), other.start_worker("cpu")
        wait_until(lambda: theirs.status().done, 240)
        runs = cluster.submit(corpus, tiny, **EVERYTHING), other.submit(corpus, tiny, **EVERYTHING)
        assert (theirs.wait(120).done, runs[1].wait(120).done) == (100, 100)
        cluster.assert_finishes(runs[0], reference)
        other.assert_finishes(runs[1], reference)
        assert select(other.db, "SELECT count(*) FROM runs") == [(2,)]


def test_a_worker_can_wait_for_servers_that_are_late_or_full(tmp_path):
    server = PostgresServer()
    with Cluster(tmp_path, server.new_database()) as late:
        late.redis.stop(), server.stop()
        worker = late.start(*ATTNFLOW, "worker", "cpu", "--concurrency", 1, "--wait", 120)
        wait_until(lambda: worker.says("Trying again"))
        late.redis.start(), late.redis.client.config_set("maxmemory", 1), server.start()
        wait_until(lambda: worker.says(" serves "))
        wait_until(
            lambda: (
                late.redis.client.info("errorstats").get("errorstat_OOM", {}).get("count", 0) > 8
            )
        )
        assert (worker.log.read_text().count("is full"), worker.says("Traceback")) == (1, False)
    server.remove()
