"""A program written against the first release: each documented name, flag and column.

It changes only by an upgrade step of CHANGELOG.md, and it imports nothing private.
"""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from transformers import AutoModel, AutoTokenizer

import attnflow
from support.cluster import ATTNFLOW, Cluster
from support.releases import MODELS
from support.servers import free_port, wait_until

BERT = str(MODELS / "bert")
TEXTS = ["Dogs bark!", "The cat sat."]
COLUMNS = {
    "runs": "run model revision n_layers n_heads direction settings state total done failed "
    "truncated created_at updated_at finished_at version",
    "sentences": "run sentence external_id text source line record field n_tokens truncated state "
    "error meta prediction probability",
    "tokens": "run sentence position token is_special char_start char_end word_index",
    "words": "run sentence word_index word char_start char_end n_tokens tags",
    "head_flows": "run sentence head n_tokens max_flow bottleneck_layer",
    "layer_flows": "run sentence head layer cut_share flow_entropy attention_entropy "
    "flow_special_share attention_special_share",
    "token_flows": "run sentence head level position token is_special flow attention flow_share "
    "attention_share",
    "word_flows": "run sentence head level word_index word n_tokens tags flow attention flow_share "
    "attention_share",
    "edge_flows": "run sentence head layer query_position key_position attention flow",
    "token_scores": "run sentence head position token method target score error",
}
STATUS = (
    "run model state total done failed pending truncated rate seconds_left waiting_for failures"
)
SETTINGS = (
    "model revision max_tokens heads direction drop residual target weights label predictor "
    "scores samples solver store top_edges"
)


@pytest.fixture
def shell(cli):
    def run(line, status=0):
        outcome = cli(*shlex.split(line))
        assert outcome.status == status, outcome.err
        return outcome.out

    return run


def test_errors():
    bad_input = (
        "Capacity Settings Corpus Sentence Model Database Broker Query UnknownRun RunConflict"
    )
    for name in bad_input.split():
        assert issubclass(getattr(attnflow, f"{name}Error"), attnflow.InputError)
    for name in ("Input", "Solver", "RunStopped", "WaitTimeout"):
        assert issubclass(getattr(attnflow, f"{name}Error"), attnflow.AttnflowError)
    assert issubclass(attnflow.InputError, ValueError)
    assert issubclass(attnflow.WaitTimeoutError, TimeoutError)
    assert {"__version__", "analyze", "Run", "SolverError"} <= {*attnflow.__all__} & {
        *dir(attnflow)
    }


def test_any_layered_network():
    network = {"capacities": [[[3, 1], [1, 0]], [[1, 1], [0, 2]]], "targets": np.array([True] * 2)}
    flow, fair = attnflow.max_flow(**network), attnflow.shapley(**network, samples=10, seed=1)
    assert (type(flow), type(fair)) == (attnflow.Flow, attnflow.Shapley)
    assert flow.value == attnflow.max_flow_value(**network) == 3
    assert flow.edges.round(5).tolist() == [[[1.5, 1], [0.5, 0]], [[1, 1], [0, 1]]]
    assert flow.nodes.round(5).tolist() == [[2.5, 0.5], [2, 1], [1, 2]]
    assert flow.source_side.tolist() == [[True, True], [True, False], [False, False]]
    assert (flow.cut.tolist(), flow.cut_shares[1], flow.bottleneck_layer) == ([1, 2], 2 / 3, 1)
    assert (fair.values.tolist(), fair.errors.tolist()) == ([2.5, 0.5], [0, 0])
    assert attnflow.pair_flows(**network).tolist() == [[1, 2], [1, 1]]


def test_one_sentence():
    found = attnflow.analyze(
        text=TEXTS[0], model=BERT, tokenizer=None, device="cpu", revision=None, max_tokens=9,
        preset="signed", heads=[0, 1], direction="key-to-query", drop="none", residual=0.5,
        target="first", weights="signed", label=1, scores=["shapley", "rollout"], samples=20,
        solver="closest",
    )  # fmt: skip
    assert isinstance(found, attnflow.Analysis)
    assert (found.text, found.truncated, found.heads) == (TEXTS[0], False, (0, 1))
    assert found.tokens == ["[CLS]", "Dogs", "bark", "!", "[SEP]"]
    assert found.is_special.tolist() == [True, False, False, False, True]
    assert found.attention.shape == found.edge_flows.shape == (2, 3, 5, 5)
    assert found.token_attention.shape == found.token_flows.shape == (2, 4, 5)
    assert (
        found.max_flow.tolist()
        == found.flow.value.tolist()
        == pytest.approx([2.13022, 1.99502], abs=1e-4)
    )
    assert (found.prediction, found.probability) == ("LABEL_0", pytest.approx(0.53161, abs=1e-4))
    assert found.scores["shapley"].values.shape == found.scores["shapley"].errors.shape == (2, 5)
    assert found.scores["rollout"].values.shape == (2, 5, 5)
    assert found.scores["rollout"].targets[0].tolist() == [True] + [False] * 4
    plain = found.to_dict()
    assert {*plain} >= {
        *["text", "tokens", "is_special", "truncated", "prediction", "probability", "heads"]
    }
    assert {*plain["settings"]} >= {*SETTINGS.split()}
    assert {*plain["heads"][0]} >= {
        *("head", "max_flow", "bottleneck_layer", "flow", "attention", "scores"),
        *COLUMNS["layer_flows"].split()[4:],
    }
    assert {*plain["heads"][0]["scores"][0]} >= {*COLUMNS["token_scores"].split()[3:]}
    found.plot(path="a.svg", head=1)
    assert "<svg" in Path("a.svg").read_text() and "<img" in found._repr_html_()
    own = AutoModel.from_pretrained(BERT), AutoTokenizer.from_pretrained(BERT)
    for arguments in [{"model": own}, {"model": own[0], "tokenizer": own[1]}]:
        assert attnflow.analyze(TEXTS[0], **arguments).tokens == found.tokens


def test_a_corpus(db):
    frame = pd.DataFrame({"key": ["a", "b"], "one": TEXTS, "two": TEXTS[::-1], "word": [0, 1]})
    options = {
        **{"model": BERT, "name": "mine", "store": "edges", "top_edges": 2, "scores": "solo"},
        **{"text_field": "one", "pair_field": "two", "id_field": "key", "target_field": "word"},
        **{"batch_tokens": 64, "tensor_budget": "1GiB", "limit": 2, "sample": 2, "seed": 1},
        **dict.fromkeys(["format", "encoding", "delimiter", "quoting", "header", "sheet"]),
    }
    attnflow.preview(corpus=frame, db=db, **options)
    run = attnflow.run(corpus=frame, db=db, device="cpu", progress=False, append=False, **options)
    assert isinstance(run, attnflow.Run) and {*run.settings} >= {*SETTINGS.split()}
    assert [each.name for each in attnflow.list_runs(db=db, broker=None)] == [run.name]
    run = attnflow.load(name="mine", db=db, broker=None)
    status = run.wait(timeout=1, progress=False)
    assert isinstance(status, attnflow.Status) and status == run.status()
    assert status.to_dict().items() >= {n: getattr(status, n) for n in STATUS.split()}.items()
    for view, columns in COLUMNS.items():
        rows = run.to_pandas(view=view)
        assert len(rows) and list(rows)[: len(columns.split())] == columns.split()
    assert len(run.to_pandas("token_flows", head=[0], level=0)) == 20
    run.export(path="a.parquet", view="layer_flows", head=0, level=[0, 1], raw=False)
    assert len(pd.read_parquet("a.parquet")) == 4
    run.report(path="a.html")
    assert run.analyze(sentence=1, device="cpu").tokens[1] == "The"
    run.cancel()
    assert run.retry(tensor_budget="2GiB") == 0
    run.delete()
    assert attnflow.list_runs(db) == []


def test_evaluation(shell):
    found = attnflow.evaluate(
        corpus=TEXTS, model=BERT, tokenizer=None, methods=None, revision=None, max_tokens=9,
        device="cpu", progress=False, limit=2,
    )  # fmt: skip
    assert isinstance(found, attnflow.Evaluation)
    assert {*found.measures} >= {
        *[
            "random",
            "last-layer-attention",
            "gradient-norm",
            "paper",
            "heads",
            "shapley",
            "leave-one-out",
            "solo",
        ],
        *["pair-flow", "rollout", "gradient-flow", "gradient-rollout", "net-flow", "net-attention"],
    }
    assert (found.measures["solo"].shape, found.sentences, found.failures) == ((2, 3), [0, 1], {})
    Path("a.txt").write_text("\n".join(TEXTS))
    command = f"evaluate a.txt --model {BERT} --methods solo --max-tokens 9 --device cpu --json"
    (row,) = json.loads(shell(f"{command} --limit 2"))
    measures = ("comprehensiveness", "sufficiency", "correlation")
    assert {*row} >= {"method", "sentences", *measures, *(f"{m}_interval" for m in measures)}
    assert {*found.to_list(against="random")[0]} == {*row}


def test_commands_on_one_machine(shell, monkeypatch):
    monkeypatch.setenv("ATTNFLOW_DB", "mine.db"), monkeypatch.setenv("ATTNFLOW_DEVICE", "cpu")
    Path("a.dat").write_text("a;Dogs bark!;Hi;0\nb;Birds sing.;Hi;1\n", encoding="cp1252")
    pd.DataFrame({"text": TEXTS}).to_excel("b.xlsx", sheet_name="Mine", index=False)
    flows = (
        f"--model {BERT} --max-tokens 16 --preset gradient --heads 0,1 --direction key-to-query "
        "--drop none --residual 0.5 --weights gradient --label 1 --scores shapley --samples 10 "
        "--solver closest --device cpu"
    )
    shown = shell(f"show Hi {flows} --target first --head 1 --plot a.png --json")
    (head,) = json.loads(shown)["heads"]
    assert head["head"] == 1 and Path("a.png").read_bytes().startswith(b"\x89PNG")
    run = (
        f"run a.dat {flows} --name a --format csv --encoding cp1252 --delimiter ';' --quoting csv "
        "--no-header --text-field 2 --pair-field 3 --id-field 1 --target-field 4 --limit 2 "
        "--sample 2 --seed 1 --store edges --top-edges 2 --batch-tokens 64 --tensor-budget 1GiB"
    )
    assert "2 sentences" in shell(f"{run} --dry-run")
    assert shell(f"{run} --db mine.db") == "a\n"
    assert shell(f"run b.xlsx --sheet Mine --header --model {BERT} --name b --append") == "b\n"
    assert {*json.loads(shell("status a --json --watch"))} >= {*STATUS.split()}
    assert "Birds" in shell("show --run a --sentence 1 --db mine.db")
    for form, answer in [
        ("table", "n\n-\n4\n"),
        ("csv", "n\r\n4\r\n"),
        ("json", '[\n{"n": 4}\n]\n'),
    ]:
        assert shell(f"sql 'SELECT count(*) AS n FROM sentences' --format {form} --raw") == answer
    for name in ("a.csv", "a.jsonl", "a.parquet"):
        shell(f"export a -o {name} --view layer_flows --head 0 --level 0 --layer 1 --raw")
    assert len(pd.read_csv("a.csv")) == 4
    shell("export a --output a.db"), shell("report a -o a.html --db a.db")
    shell("wait a --timeout 1"), shell("cancel a"), shell("retry a --tensor-budget 2GiB")
    shell("delete a --yes"), shell("delete b -y"), shell("status a", 2)
    assert attnflow.__version__ in shell("--version") and "Commands" in shell("-h")


def test_every_command_keeps_its_flags(shell):
    reading = (
        "format text-field pair-field id-field encoding delimiter quoting header no-header sheet "
        "limit sample seed"
    )
    flows = (
        "model revision max-tokens preset heads direction drop residual target weights label "
        "scores samples solver"
    )
    storage = "db target-field append dry-run name store top-edges batch-tokens tensor-budget"
    for command, flags in {
        "show": f"{flows} run sentence head plot json device db",
        "run": f"{flows} {reading} {storage} device",
        "submit": f"{flows} {reading} {storage} broker wait timeout",
        "evaluate": f"{reading} model methods json revision max-tokens device",
        "worker": "name device concurrency db broker",
        "monitor": "port address quiet broker",
        "up": "device concurrency port address db broker",
        "doctor": "model device json db broker",
        "status": "watch json db broker",
        "wait": "timeout db broker",
        "cancel": "db broker",
        "retry": "tensor-budget db broker",
        "delete": "yes db broker",
        "sql": "format raw db",
        "export": "output view head level layer raw db",
        "report": "output db",
    }.items():
        assert {*flags.split()} <= {*re.findall(r"--([a-z-]+)", shell(f"{command} --help"))}


def test_the_cluster(shell, tmp_path):
    Path("a.txt").write_text("\n".join(TEXTS))
    with Cluster(tmp_path, tmp_path / "flows.db") as cluster:
        servers, port = f"--db {cluster.db} --broker {cluster.redis.url}", free_port()
        up = f"up --device cpu --concurrency 1 --address 127.0.0.1 --port {port} {servers}"
        started = cluster.start(*ATTNFLOW, *up.split(), ATTNFLOW_JOB_SECONDS="600")
        wait_until(lambda: started.says(f"Flower: http://127.0.0.1:{port}"), 180)
        run = attnflow.submit(TEXTS, db=cluster.db, broker=cluster.redis.url, model=BERT)
        assert run.wait(240).done == 2
        assert (
            shell(f"submit a.txt --model {BERT} --name b --wait --timeout 120 {servers}") == "b\n"
        )
        findings = json.loads(shell(f"doctor --model {BERT} --device cpu --json {servers}"))
        assert all({*finding} >= {"part", "ok", "detail"} for finding in findings)
        started.popen.terminate()
        started.popen.wait(60)
