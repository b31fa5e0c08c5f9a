import json
import shutil
import subprocess

import pytest

import attnflow
from support.cluster import ATTNFLOW, Cluster
from support.corpora import sentences, write_corpus
from support.images import photo
from support.models import save_model
from support.results import EVERYTHING, assert_same_rows, execute, select
from support.servers import PASSWORD, RedisServer, free_port, wait_until


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("cluster")
    with Cluster(folder, folder / "flows.db") as started:
        yield started.warm_up(tiny)


@pytest.fixture
def command(cli, cluster):
    return lambda *arguments: cli(*arguments, "--db", cluster.db, "--broker", cluster.redis.url)


def test_the_clusters_rows_are_those_of_run_for_several_runs_and_models(
    cluster, corpus, tiny, model_of
):
    cases = [
        (tiny, {"top_edges": 4, "drop": "special"}),
        (model_of("llama"), {"heads": "mean", "target": "last"}),
        (model_of("llama"), {"nodes": "spans", "store": "edges"}),
    ]
    runs = [cluster.submit(corpus, model, **options) for model, options in cases]
    for run, (model, options) in zip(runs, cases, strict=True):
        assert run.wait(120).done == 100
        assert_same_rows(run, attnflow.run(corpus, model=model, **options))
    assert not cluster.tensor_keys()
    assert cluster.workers["gpu"].log.read_text().count("Loaded") == 2


def test_gradients_scores_and_predictions_are_those_of_run(cluster, corpus, model_of):
    model = model_of("bert", "AutoModelForSequenceClassification")
    options = {"preset": "gradient", "scores": "gradient-flow,gradient-rollout,shapley"}
    run = cluster.submit(corpus[:20], model, **options)
    assert run.wait(180).done == 20
    assert run.to_pandas("sentences").prediction.notna().all()
    assert_same_rows(
        run, attnflow.run(corpus[:20], model=model, **options), ["sentences", "token_scores"]
    )


def test_relevance_of_each_sentences_own_labels_is_that_of_run(cluster, corpus, writer):
    rows = [{"text": text, "good": "cat", "bad": "xyz"} for text in corpus[:12]]
    options = {"preset": "explain", "heads": "joint", "label_field": "good", "versus_field": "bad"}
    run = cluster.submit(rows, writer, **options)
    assert run.wait(180).done == 12
    assert set(run.to_pandas("sentences").explained_versus) == {"xyz"}
    assert_same_rows(run, attnflow.run(rows, model=writer, **options))


def test_citations_are_those_of_run(cluster, corpus, writer):
    rows = [f"{text} Hi. Dogs bark!" for text in corpus[:6]]
    options = {"preset": "cite", "answer": "Birds sing. The cat sat."}
    run = cluster.submit(rows, writer, **options)
    assert run.wait(180).done == 6 and len(run.to_pandas("answer_span_scores"))
    assert_same_rows(run, local := attnflow.run(rows, model=writer, **options))
    assert run.provenance["computed_with"] == local.provenance["computed_with"] != ()


@pytest.mark.parametrize(
    ("name", "options"),
    [("vit", {}), ("idefics3", {"preset": "explain", "prompt": "The cat?", "generate": 3})],
)
def test_maps_of_images_and_their_knockouts_are_those_of_run(
    cluster, seeing, tmp_path, name, options
):
    photo().save(path := tmp_path / "a.png")
    run = cluster.submit(corpus := [path, photo(1, (30, 70))], seeing(name), **options)
    assert run.wait(180).done == 2 and len(run.to_pandas("image_scores"))
    local = attnflow.run(corpus, model=seeing(name), **options)
    local.knockout()
    run.knockout(submit=True)
    run.wait(180)
    assert_same_rows(run, local)


@pytest.mark.parametrize("preset", ["explain", "abnar"])
def test_answers_outlive_lost_tensors_and_are_those_of_run(
    cluster, corpus, chatter, translator, preset
):
    model = chatter if preset == "explain" else translator
    options = {"preset": preset, "generate": 4, "chat": model is chatter}
    with cluster.holding("upload") as held:
        run = cluster.submit(corpus[:12], model, **options)
        held()
        written = run.to_pandas("answer_tokens")
        cluster.redis.client.delete(*cluster.tensor_keys())
    assert run.wait(180).done == 12
    assert len(written) and len(written.merge(run.to_pandas("answer_tokens").iloc[:, :4])) == len(
        written
    )
    assert len(run.to_pandas("answer_word_scores"))
    assert_same_rows(run, attnflow.run(corpus[:12], model=model, **options))


def test_one_load_serves_every_preset(cluster, model_of):
    model = model_of("gpt2", "AutoModelForCausalLM")
    for preset in ("heads", "signed", "abnar", "gradient", "explain"):
        assert cluster.submit(["Dogs bark!"], model, preset=preset).wait(120).done == 1
    assert cluster.workers["gpu"].log.read_text().count(f"Loaded {model}") == 1


def test_cancel_frees_a_worker_from_a_long_solve(cluster, tiny):
    (cluster.folder / "heed-halt").touch()
    with cluster.holding("cpu") as held:
        long = cluster.submit(["Hi"], tiny, heads=0)
        held()
        long.cancel()
        seen = (cluster.folder / "seen-cpu").read_text()
        following = cluster.submit(["Dogs bark!"], tiny, heads=0)
        wait_until(lambda: (cluster.folder / "seen-cpu").read_text() != seen, what="the next job")
    (cluster.folder / "heed-halt").unlink()
    assert (following.wait(60).done, long.status().done, long.status().failed) == (1, 0, 0)


def test_only_the_run_with_an_unknown_option_waits(cluster, command, tiny):
    with cluster.holding("gpu") as held:
        first = cluster.submit(["Hi"], tiny)
        held()
        name = cluster.submit(["Dogs bark!"], tiny).name
        later = "json_set(settings, '$.colour', 'red')"
        execute(cluster.db, f"UPDATE attnflow_runs SET settings = {later} WHERE name = '{name}'")
    assert (first.wait(120).done, cluster.submit(["Birds sing."], tiny).wait(120).done) == (1, 1)
    (run,) = (run for run in attnflow.list_runs(cluster.db) if run.name == name)
    wait_until(lambda: "no option 'colour'" in command("status").out)
    assert (run.status().done, run.status().failed, run.settings["colour"]) == (0, 0, "red")
    assert "needs a newer attnflow" in command("retry", name).err
    run.delete()


def test_a_cpu_worker_never_imports_torch(cluster):
    def has_torch(worker):
        return any(
            "libtorch" in region.path
            for process in worker.family()
            for region in process.memory_maps()
        )

    assert (has_torch(cluster.workers["gpu"]), has_torch(cluster.workers["cpu"])) == (True, False)


def test_an_upload_overlaps_the_next_forward_pass(cluster, corpus, tiny, reference):
    seen = cluster.folder / "seen-gpu"
    seen.write_text("")
    with cluster.holding("upload") as held:
        run = cluster.submit(corpus, tiny, **EVERYTHING)
        held()
        wait_until(lambda: len(set(seen.read_text().split())) == 2)
    cluster.assert_finishes(run, reference)


def test_real_heads_travel_together_and_give_what_one_machine_does(cluster, corpus, model_of):
    model, options = model_of("gpt2"), {"heads": "joint", "residual": 0.2}
    alone = attnflow.run(corpus, "alone.db", model=model, **options)
    assert not alone.to_pandas("layer_head_flows").empty
    cluster.assert_finishes(cluster.submit(corpus, model, **options), alone)


def test_tensors_keep_to_the_budget_and_go_when_the_run_is_cancelled(
    cluster, command, corpus, tiny, reference
):
    budget = 200_000
    with cluster.holding("cpu") as held:
        run = cluster.submit(corpus, tiny, tensor_budget=budget, batch_tokens=8192, **EVERYTHING)
        held()
        wait_until(
            lambda: (
                select(cluster.db, "SELECT count(*) FROM attnflow_jobs WHERE head IS NULL")
                == [(0,)]
            )
        )
        used = sum(cluster.redis.client.memory_usage(key) for key in cluster.tensor_keys())
        assert budget * 0.7 < used <= budget * 1.25
        assert all(cluster.redis.client.ttl(key) > 0 for key in cluster.tensor_keys())
        assert command("cancel", run.name).status == 0
        assert not cluster.tensor_keys()
    assert command("wait", run.name).status == 1
    assert (run.status().state, run.status().done) == ("cancelled", 0)
    assert command("retry", run.name, "--tensor-budget", "1GiB").status == 0
    cluster.assert_finishes(run, reference)


def test_a_sentence_too_large_for_the_budget_fails_alone(cluster, command, tiny, tmp_path):
    corpus = write_corpus(tmp_path / "mixed.txt", ["Hi", "cat " * 50, "Dogs bark!"])
    status, out, err = command(
        "submit", corpus, "--model", tiny, "--tensor-budget", "50KB", "--wait"
    )
    assert (status, "more than the whole budget" in err, "2 of 3 sentences" in err) == (
        3,
        True,
        True,
    )
    command("retry", out.strip(), "--tensor-budget", "1GiB")
    assert command("wait", out.strip()).status == 0


def test_a_short_run_does_not_wait_for_a_long_one_and_delete_leaves_nothing(cluster, command, tiny):
    with cluster.holding("cpu") as held:
        long = cluster.submit(sentences(4000), tiny)
        held()
        short = cluster.submit(["Dogs bark!"], tiny)
    short.wait(120)
    assert long.status().done < 1000
    (run_id,) = select(cluster.db, f"SELECT id FROM attnflow_runs WHERE name = '{long.name}'")[0]
    assert command("delete", long.name).status == 0
    assert cluster.submit(["Birds sing."], tiny).wait(120).done == 1
    for table in ("sentences", "tokens", "heads", "batches"):
        assert select(
            cluster.db, f"SELECT count(*) FROM attnflow_{table} WHERE run_id = {run_id}"
        ) == [(0,)]
    assert (len(short.to_pandas()), command("status", long.name).status) == (4, 2)
    wait_until(lambda: not cluster.tensor_keys(), 10)


def test_a_model_that_will_not_load_is_named_and_holds_up_no_other_run(
    cluster, command, corpus, tiny, tmp_path
):
    folder = save_model(tmp_path / "model", seed=3)
    with cluster.holding("gpu") as held:
        other = cluster.submit(corpus, tiny, **EVERYTHING)
        held()
        blocked = cluster.submit(corpus, folder)
        shutil.move(folder, tmp_path / "aside")
    assert other.wait(120).done == 100
    wait_until(lambda: f"There is no model in {folder}" in command("status", blocked.name).out)
    outcome = command("wait", blocked.name, "--timeout", 0)
    assert (outcome.status, "There is no model in" in outcome.err) == (1, True)
    wait_until(
        lambda: select(cluster.db, "SELECT count(*) FROM attnflow_batches WHERE admitted") == [(0,)]
    )
    shutil.move(tmp_path / "aside", folder)
    assert (blocked.wait(120).done, blocked.status().failed) == (100, 0)


def test_workers_leave_a_run_of_other_mathematics_alone(cluster, tiny):
    with cluster.holding("gpu") as held:
        first = cluster.submit(["Hi"], tiny)
        held()
        run = cluster.submit(["Dogs bark!"], tiny)
        execute(cluster.db, f"UPDATE attnflow_runs SET maths_version = 0 WHERE name = '{run.name}'")
    first.wait(120)
    assert cluster.submit(["Birds sing."], tiny).wait(120).done == 1
    assert (run.status().done, "cannot be continued" in run.status().waiting_for[0]) == (0, True)
    run.delete()


def test_a_producer_killed_while_reading_resumes(cluster, command, tiny, tmp_path):
    lines = sentences(4200, longest=2)
    arguments = ["submit", "-", "--name", "stream", "--model", tiny, "--heads", "0"]
    with subprocess.Popen(
        [*ATTNFLOW, *arguments], stdin=subprocess.PIPE, env=cluster.environment, text=True
    ) as producer:
        producer.stdin.write("\n".join(lines) + "\n" * 600_000)
        producer.stdin.flush()
        wait_until(
            lambda: select(cluster.db, "SELECT total FROM runs WHERE run = 'stream' AND total > 0"),
            120,
        )
        producer.kill()
    assert attnflow.load("stream", cluster.db).status().state == "reading"
    arguments[1] = write_corpus(tmp_path / "whole.txt", lines)
    assert command(*arguments, "--wait").status == 0
    run = attnflow.load("stream", cluster.db)
    assert run.to_pandas("sentences").text.tolist() == lines
    assert run.to_pandas().sentence.tolist() == list(range(4200))


def test_watch_ends_with_the_run(cluster, command, corpus, tiny):
    run = cluster.submit(corpus, tiny, **EVERYTHING)
    assert (
        json.loads(command("status", run.name, "--watch", "--json").out.splitlines()[-1])["done"]
        == 100
    )


def test_doctor_passes_a_healthy_cluster_and_names_each_fix_for_a_sick_one(cli, command, tiny):
    assert command("doctor", "--model", tiny).status == 0
    status, out, _ = cli("doctor", "--model", "./nowhere", "--json")
    findings = {
        finding["part"]: finding["detail"] for finding in json.loads(out) if not finding["ok"]
    }
    assert (status, list(findings)) == (1, ["broker", "gpu workers", "cpu workers", "model"])
    assert "start `attnflow worker cpu`" in findings["cpu workers"]


def test_doctor_sees_workers_on_another_redis_and_a_redis_in_cluster_mode(
    cli, cluster, tiny, tmp_path
):
    def failures(*options):
        redis = RedisServer(*options)
        try:
            out = cli(
                "doctor", "--model", tiny, "--json", "--db", cluster.db, "--broker", redis.url
            ).out
        finally:
            redis.stop()
        return {each["part"]: each["detail"] for each in json.loads(out) if not each["ok"]}

    assert "uses another Redis" in failures()["gpu workers"]
    sharded = ("--cluster-enabled", "yes", "--cluster-config-file", tmp_path / "nodes.conf")
    assert "cluster mode" in failures(*sharded, "--cluster-port", str(free_port()))["broker"]


def test_no_password_reaches_the_database(cluster):
    assert PASSWORD in cluster.redis.url
    for path in cluster.folder.glob("flows.db*"):
        assert PASSWORD.encode() not in subprocess.check_output(
            ["cat", path]
        )  # Closing it here would drop locks.


def test_a_run_that_takes_a_deleted_ones_name_gets_its_own_settings(cluster, corpus, tiny):
    for residual in (0, 0.5):
        run = cluster.submit(corpus[:5], tiny, name="again", residual=residual)
        assert run.wait(120).done == 5
        assert_same_rows(run, attnflow.run(corpus[:5], model=tiny, residual=residual))
        run.delete()
