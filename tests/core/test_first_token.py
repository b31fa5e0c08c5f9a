import pytest

import attnflow
from attnflow.core.network import first_token
from attnflow.db.database import Database
from attnflow.explorer.app import make_app
from support.models import TEXTS, save_model

LONG, ADVICE = TEXTS[2], "--drop first"


@pytest.fixture(autouse=True)
def _nothing_said_yet(monkeypatch):
    monkeypatch.setattr(first_token, "_told", set())


def gpt2_with_a_sink(folder, strength):
    def edit(model, tokenizer):
        """One feature marks the first position. It is every key, and every query is constant."""
        model.wpe.weight[0, 0] = 1000
        for layer in model.h:
            weight, bias = layer.attn.c_attn.weight, layer.attn.c_attn.bias
            weight[:, :48], bias[:24], weight[0, 24:48] = 0, strength, 1

    return save_model(folder, "gpt2", edit=edit)


@pytest.fixture(scope="module")
def soaked(tmp_path_factory):
    return gpt2_with_a_sink(tmp_path_factory.mktemp("soaked"), 2)


def test_show_says_it_once(cli, soaked):
    first, second = (cli("show", LONG, "--model", soaked).err for _ in range(2))
    assert (first.count(ADVICE), second) == (1, "")
    analysis = attnflow.analyze(LONG, soaked)
    assert analysis.attention[..., 0].mean() > 0.95
    assert "median maximum flow is 1.0" in first and analysis.max_flow.max() < 1.1


def test_the_explorer_and_a_comparison_say_it_each_time(soaked):
    for drop in ("none", "first"):
        attnflow.run([LONG, f"{LONG} Why?"], model=soaked, name=drop, drop=drop)
    with Database("attnflow.db") as database:
        client = make_app(database).test_client()
        for page in ("run?", "sentence?", "compare?by=record&"):
            said = [ADVICE in client.get(f"/{page}run={run}").text for run in ("none", "first")]
            assert said == [True, False], page


def test_a_run_says_it_once_and_so_does_waiting_for_it(cli, db, soaked, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(TEXTS * 3))
    ran = cli(
        "run", "a.txt", "--model", soaked, "--db", db, "--store", "heads", "--batch-tokens", 16
    )
    first_token._told.clear()
    assert ran.err.count(ADVICE) == cli("wait", ran.out.strip(), "--db", db).err.count(ADVICE) == 1


@pytest.mark.parametrize(
    ("text", "options"),
    [(LONG, {"drop": "first"}), (LONG, {"target": "last"}), (LONG, {"residual": 0.5}), ("Hi", {})],
)
def test_nothing_is_said_where_the_advice_would_not_help(caplog, soaked, text, options):
    attnflow.analyze(text, soaked, **options), attnflow.run([text], model=soaked, **options)
    assert ADVICE not in caplog.text


def test_nothing_is_said_of_even_attention(caplog, tmp_path):
    model, text = gpt2_with_a_sink(tmp_path / "even", 0), "The cat sat on the mat sat on"
    analysis, _ = attnflow.analyze(text, model), attnflow.run([text], model=model)
    assert (len(analysis.tokens), analysis.max_flow.min() > 2.5) == (8, True)
    assert ADVICE not in caplog.text


def test_a_first_word_gets_a_warning_and_a_start_token_takes_its_place(cli, writer, chatter, tiny):
    assert "--start-token" in cli("show", "Dogs bark!", "--model", writer).err
    first_token._told.clear()
    for arguments in (
        ["Dogs bark!", "--model", writer, "--start-token"],
        ["<|endoftext|>Dogs bark!", "--model", writer],
        ["Dogs bark!", "--model", chatter, "--chat"],
        ["Dogs bark!", "--model", tiny],
    ):
        assert cli("show", *arguments).err == ""
    typed, added, both = (
        attnflow.analyze(text, writer, preset="explain", start_token=start, max_tokens=3)
        for text, start in [
            ("<|endoftext|>Dogs bark!", False),
            ("Dogs bark!", True),
            ("<|endoftext|>Dogs bark!", True),
        ]
    )
    assert added.tokens == both.tokens == ["<|endoftext|>", "Dogs", "bark"]
    assert (added.truncated, added.word_indices) == (True, [None, 0, 1])
    assert added.edge_flows.tolist() == typed.edge_flows.tolist()
    assert "is for decoders" in cli("show", "Hi", "--model", tiny, "--start-token").err
