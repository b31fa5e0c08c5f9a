"""A seeded, bounded soak: random faults strike a real cluster while it works through run after run.

    make chaos FAULTS=100 SEED=0           # with the results in PostgreSQL
    make chaos FAULTS=100 SEED=0 FILES=1   # in files

As root on Linux the soak runs in a network namespace of its own, with one more worker in a second
namespace, which is cut off once and let back.
"""

import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from itertools import cycle
from pathlib import Path

import click
import psutil

import attnflow
from support.cluster import ATTNFLOW, Cluster
from support.corpora import sentences
from support.files import assert_holds_exactly, files_in
from support.models import save_model
from support.results import EVERYTHING, RESULT_VIEWS, assert_same_rows, select
from support.servers import PostgresServer, RedisServer, wait_until

# The two ends of the one link between the soak's own namespaces, which lead nowhere else.
HUB, OUTPOST = "192.0.2.1", "192.0.2.2"
PAST_A_LEASE = 18
BATCH_TOKENS = 400


def shell(command):
    subprocess.run(command.split(), check=True)


class Soak:
    def __init__(self, cluster, postgres, stores, rng, files):
        self.files = files
        self.cluster, self.postgres, self.redis, self.rng = cluster, postgres, cluster.redis, rng
        self.stores, folder = stores, cluster.folder
        cluster.environment["ATTNFLOW_TENSOR_STORE"] = ",".join(store.url for store in stores)
        encoder = save_model(folder / "bert")
        writer = save_model(folder / "llama", "llama", task="AutoModelForCausalLM")
        corpus = sentences(300, longest=12)
        kinds = [
            (corpus, encoder, EVERYTHING),
            (corpus[:60], writer, {"preset": "explain", "generate": 3, "store": "edges"}),
            (corpus[:100], writer, {"preset": "abnar", "answer": "Dogs bark!", "top_scores": 3}),
        ]
        self.kinds = cycle(
            (kind, attnflow.run(kind[0], folder / "reference.db", model=kind[1], **kind[2]))
            for kind in kinds
        )
        self.knocked_out = set()  # The runs that have gone on to a knockout.
        self.workers = {kind: self.start(kind) for kind in ("gpu", "cpu")}
        self.runs, self.checked = {}, 0  # Each run, with its reference.

    def start(self, kind):
        return self.cluster.start(
            *ATTNFLOW, "worker", kind, "--wait", 60, "--concurrency", 1 if kind == "gpu" else 2
        )

    def keep_busy(self):
        """Check the runs that have ended, keep two going, and return the sentences done so far."""
        assert all(worker.alive for worker in self.workers.values()), "A worker gave up"
        for run in [run for run in self.runs if not run.status().unfinished]:
            assert not any(each.failed for each in (run.status(), *run.status().experiments))
            if run.settings["model"].endswith("llama") and run not in self.knocked_out:
                with suppress(attnflow.BrokerError):  # It is submitted at the next look.
                    run.knockout(submit=True), self.runs[run].knockout(device="cpu")
                    self.knocked_out.add(run)
                continue
            assert_same_rows(run, self.runs.pop(run), self.views_of(run))
            if self.files:
                assert_holds_exactly(self.files, run)
            self.checked += 1
        while len(self.runs) < 2:
            (corpus, model, options), reference = next(self.kinds)
            run = self.cluster.submit(
                corpus, model, batch_tokens=BATCH_TOKENS, files=self.files, **options
            )
            self.runs[run] = reference
        return select(self.cluster.db, "SELECT sum(done) FROM attnflow_runs")[0][0]

    def views_of(self, run):
        return [view for view in RESULT_VIEWS if view != "knockouts" or run in self.knocked_out]

    def seconds_to_resume(self):
        began, before = time.monotonic(), self.keep_busy()
        wait_until(lambda: time.sleep(0.2) or self.keep_busy() > before, 60, "work to resume")
        return time.monotonic() - began

    def outage(self):
        time.sleep(self.rng.uniform(0.2, 3))

    def kill_gpu_worker(self, kind="gpu"):
        self.workers[kind].kill()
        self.workers[kind] = self.start(kind)

    def kill_cpu_worker(self):
        self.kill_gpu_worker("cpu")

    def kill_pool_child(self):
        worker = self.workers[self.rng.choice(["gpu", "cpu", "cpu"])]

        def pool():
            with suppress(psutil.Error):
                return [
                    child for child in worker.family() if "spawn_main" in " ".join(child.cmdline())
                ]

        wait_until(pool)[0].kill()

    def pause_worker(self, seconds=2):
        worker = self.workers[self.rng.choice(["gpu", "cpu"])]
        worker.signal(signal.SIGSTOP)
        time.sleep(seconds)
        worker.signal(signal.SIGCONT)

    def pause_worker_past_its_lease(self):
        self.pause_worker(PAST_A_LEASE)

    def flush_redis(self):
        self.redis.client.flushall()

    def restart_redis(self):
        self.redis.stop(), self.outage(), self.redis.start()

    def reset_redis_connections(self):
        for kind in ("normal", "pubsub"):
            self.redis.client.client_kill_filter(_type=kind, skipme=True)

    def fill_redis(self):
        (
            self.redis.client.config_set("maxmemory", 1),
            self.outage(),
            self.redis.client.config_set("maxmemory", 0),
        )

    def repeat_messages(self):
        for queue in ("attnflow.gpu", "attnflow.cpu"):
            for message in self.redis.client.lrange(queue, 0, -1):
                self.redis.client.rpush(queue, message)

    def restart_postgres(self):
        (
            self.postgres.stop(self.rng.choice(["fast", "immediate"])),
            self.outage(),
            self.postgres.start(),
        )

    def cancel_and_retry(self):
        run = next(iter(self.runs))
        run.cancel(), run.retry()

    def flush_a_tensor_store(self):
        self.rng.choice(self.stores).client.flushall()

    def restart_a_tensor_store(self):
        store = self.rng.choice(self.stores)
        store.stop(), self.outage(), store.start()

    def restart_all_tensor_stores(self):
        [store.stop() for store in self.stores], self.outage()
        for store in self.stores:
            store.start()

    def lose_the_mount(self):
        """An empty folder takes the place of the files, as below a mount."""
        mounted = self.files.rename(self.files.with_name("mounted"))
        self.files.mkdir()
        self.outage()
        below = self.files.rename(self.files.with_name(f"below-{self.rng.random()}"))
        mounted.rename(self.files)
        assert not files_in(below)

    def fill_the_disk(self):
        """For a while, no CPU worker can write a file of over a kilobyte."""
        for limit in (1024, psutil.RLIM_INFINITY):
            for process in self.workers["cpu"].family():  # A new child inherits the limit.
                with suppress(psutil.NoSuchProcess):
                    process.rlimit(psutil.RLIMIT_FSIZE, (limit, psutil.RLIM_INFINITY))
            self.outage()

    def cut_off_a_worker(self):
        """It must hold a job when the link goes, and take jobs again when it is back."""
        remote = {
            name: self.cluster.environment[name].replace("127.0.0.1", HUB)
            for name in ("ATTNFLOW_DB", "ATTNFLOW_BROKER", "ATTNFLOW_TENSOR_STORE")
        }
        holder = self.cluster.start("unshare", "--net", "sleep", "3600").popen.pid
        wait_until(
            lambda: (
                Path(f"/proc/{holder}/ns/net").readlink() != Path("/proc/self/ns/net").readlink()
            )
        )
        inside = f"nsenter --net=/proc/{holder}/ns/net"
        shell(f"ip link set outpost netns {holder}")
        shell(f"{inside} ip address add {OUTPOST}/30 dev outpost")
        shell(f"{inside} ip link set outpost up")
        worker = self.cluster.start(
            *inside.split(), *ATTNFLOW, "worker", "cpu", "--name", "outpost", **remote
        )

        def is_working():
            """A job is short, so this looks often. The run must move meanwhile."""
            self.seconds_to_resume()
            held = "SELECT 1 FROM attnflow_jobs WHERE worker LIKE 'outpost%' AND lease_until > 1"
            return any(select(self.cluster.db, held) for _ in range(100))

        wait_until(is_working, 120, "the outpost to take a job")
        shell("ip link set hub down")
        time.sleep(PAST_A_LEASE)
        wait_until(lambda: not is_working(), 60, "the outpost to lose its jobs")
        shell("ip link set hub up")
        wait_until(is_working, 60, "the outpost to come back")
        worker.popen.terminate()


WEIGHTS = {
    Soak.kill_gpu_worker: 2,
    Soak.kill_cpu_worker: 3,
    Soak.kill_pool_child: 3,
    Soak.pause_worker: 3,
    Soak.pause_worker_past_its_lease: 1,
    Soak.flush_redis: 3,
    Soak.restart_redis: 3,
    Soak.reset_redis_connections: 3,
    Soak.fill_redis: 3,
    Soak.repeat_messages: 3,
    Soak.restart_postgres: 3,
    Soak.cancel_and_retry: 2,
    Soak.flush_a_tensor_store: 3,
    Soak.restart_a_tensor_store: 3,
    Soak.restart_all_tensor_stores: 2,
}

WITH_FILES = {Soak.lose_the_mount: 5, Soak.fill_the_disk: 5}


def isolate():
    """Start again in a new network namespace, if allowed. Returns whether this is in one."""
    if os.environ.get("CHAOS_ISOLATED"):
        for command in (
            "link set lo up",
            "link add hub type veth peer name outpost",
            f"address add {HUB}/30 dev hub",
            "link set hub up",
        ):
            shell(f"ip {command}")
        return True
    if os.geteuid() == 0 and all(map(shutil.which, ["unshare", "nsenter", "ip"])):
        os.execvpe(
            "unshare",
            ["unshare", "--net", sys.executable, *sys.argv],
            os.environ | {"CHAOS_ISOLATED": "1"},
        )
    print("No worker will be cut off: that takes root, and the commands unshare, nsenter and ip.")
    return False


@click.command(help=__doc__)
@click.option("--faults", type=click.IntRange(1, 10_000), default=100)
@click.option("--seed", default=0)
@click.option("--files", is_flag=True)
def main(faults, seed, files):
    isolated, rng = isolate(), random.Random(seed)
    weights = WEIGHTS | (WITH_FILES if files else {})
    plan = rng.sample(list(weights), min(faults, len(weights)))  # Each kind once, before any twice.
    plan += rng.choices(list(weights), list(weights.values()), k=faults - len(plan))
    if isolated:
        plan.insert(rng.randrange(faults), Soak.cut_off_a_worker)
    hosts = ("127.0.0.1", HUB) if isolated else ("127.0.0.1",)
    waits = defaultdict(list)
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        postgres, redis = PostgresServer(hosts), RedisServer(hosts=hosts)
        stores = [RedisServer(hosts=hosts) for _ in range(2)]
        stack.callback(postgres.remove)
        for server in (redis, *stores):
            stack.callback(server.stop)
        cluster = stack.enter_context(Cluster(folder, postgres.new_database(), redis))
        soak = Soak(cluster, postgres, stores, rng, Path(folder, "flows") if files else None)
        wait_until(soak.keep_busy, 240, "the first results")
        for number, fault in enumerate(plan, 1):
            fault(soak)
            waits[fault.__name__].append(soak.seconds_to_resume())
            print(
                f"{number:4} {fault.__name__}: resumed in {waits[fault.__name__][-1]:.1f} s",
                flush=True,
            )
        for run in soak.runs:
            run.wait(180)
        for run, reference in soak.runs.items():
            soak.cluster.assert_finishes(run, reference, views=soak.views_of(run))
            if files:
                assert_holds_exactly(soak.files, run)
        wait_until(lambda: not any(store.client.keys("*:tensor:*") for store in stores), 20)
    print(f"\n{'fault':30} times  longest wait")
    for name, seconds in sorted(waits.items()):
        print(f"{name.replace('_', ' '):30} {len(seconds):5}  {max(seconds):10.1f} s")
    print(
        f"{len(plan)} faults; {soak.checked + len(soak.runs)} runs and {len(soak.knocked_out)} "
        "knockouts, each row once and "
        "equal to `run`'s."
    )


if __name__ == "__main__":
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    main()
