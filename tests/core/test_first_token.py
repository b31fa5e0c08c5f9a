import shutil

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
    first, second = (cli("show", LONG, "--model", soaked, "--drop", "none").err for _ in range(2))
    assert (first.count(ADVICE), second) == (1, "")
    analysis = attnflow.analyze(LONG, soaked, drop="none")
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
    options = "--no-start-token", "--store", "heads", "--batch-tokens", 16
    ran = cli("run", "a.txt", "--model", soaked, "--db", db, *options)
    first_token._told.clear()
    assert ran.err.count(ADVICE) == cli("wait", ran.out.strip(), "--db", db).err.count(ADVICE) == 1


@pytest.mark.parametrize(
    ("text", "options"),
    [(LONG, {"drop": "first"}), (LONG, {"target": "last"}), (LONG, {"residual": 0.5}), ("Hi", {})],
)
def test_nothing_is_said_where_the_advice_would_not_help(caplog, soaked, text, options):
    options = {"drop": "none"} | options
    attnflow.analyze(text, soaked, **options), attnflow.run([text], model=soaked, **options)
    assert ADVICE not in caplog.text


def test_nothing_is_said_of_even_attention(caplog, tmp_path):
    model, text = gpt2_with_a_sink(tmp_path / "even", 0), "The cat sat on the mat sat on"
    analysis = attnflow.analyze(text, model, start_token=False)
    attnflow.run([text], model=model, start_token=False)
    assert (len(analysis.tokens), analysis.max_flow.min() > 2.5) == (8, True)
    assert ADVICE not in caplog.text


def test_by_default_the_sink_is_no_word_and_no_part_of_the_network(cli, soaked):
    shown = cli("show", LONG, "--model", soaked)
    assert shown.err == "" and "The first token is left out of the network" in shown.out
    found, run = attnflow.analyze(LONG, soaked), attnflow.run([LONG], model=soaked)
    assert (found.tokens[:2], found.word_indices[:2]) == (["<|endoftext|>", "A"], [None, 0])
    assert not found.token_flows[..., 0].any() and found.max_flow.min() > 2.5
    assert (run.settings["start_token"], run.settings["drop"]) == (True, "first")
    assert run.to_pandas("head_flows").max_flow.tolist() == pytest.approx(found.max_flow)


@pytest.mark.parametrize(
    ("model", "options", "first", "settled"),
    [
        ("writer", {}, "<|endoftext|>", (True, "first")),
        ("writer", {"preset": "abnar", "generate": 2}, "<|endoftext|>", (True, "first")),
        ("writer", {"preset": "explain"}, "<|endoftext|>", (True, "none")),
        ("writer", {"drop": "none"}, "<|endoftext|>", (True, "none")),
        ("writer", {"target": "first"}, "<|endoftext|>", (True, "none")),
        ("writer", {"start_token": False}, "Dogs", (False, "none")),
        ("writer", {"special_tokens": False}, "Dogs", (False, "none")),
        ("chatter", {"chat": True}, "u", (False, "first")),
        ("bare_chatter", {"chat": True}, "Dogs", (False, "none")),
        ("own_start", {}, "<s>", (False, "first")),
        ("learned_sinks", {}, "<|endoftext|>", (True, "none")),
        ("classifier", {"preset": "explain"}, "Dogs", (False, "none")),
        ("tiny", {}, "[CLS]", (False, "none")),
    ],
)
def test_what_each_kind_of_model_gets_by_default(request, model, options, first, settled):
    found = attnflow.analyze("Dogs bark!", request.getfixturevalue(model), **options)
    assert found.tokens[0] == first
    assert (found.settings.start_token, found.settings.drop) == settled
    assert found.token_flows[..., 0].any() == (settled[1] == "none")


@pytest.fixture
def bare_chatter(writer, tmp_path):
    folder = shutil.copytree(writer, tmp_path / "bare")
    template = "{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    return str(folder)


@pytest.fixture
def own_start(tmp_path):
    return save_model(tmp_path / "roberta", "roberta", is_decoder=True)


@pytest.fixture
def classifier(model_of):
    return model_of("gpt2", "AutoModelForSequenceClassification")


@pytest.fixture
def learned_sinks(model_of):
    return model_of("gpt_oss")


def test_a_start_token_is_added_once_and_only_to_a_decoder(cli, writer, tiny):
    typed, added, both = (
        attnflow.analyze(text, writer, drop="none", start_token=start, max_tokens=3)
        for text, start in [
            ("<|endoftext|>Dogs bark!", False),
            ("Dogs bark!", None),
            ("<|endoftext|>Dogs bark!", None),
        ]
    )
    assert added.tokens == both.tokens == ["<|endoftext|>", "Dogs", "bark"]
    assert (added.n_unread_tokens, added.word_indices) == (1, [None, 0, 1])
    assert added.edge_flows.tolist() == typed.edge_flows.tolist()
    assert "is for decoders" in cli("show", "Hi", "--model", tiny, "--start-token").err
    assert cli("show", "Hi", "--model", tiny, "--no-start-token").status == 0


def test_float16_is_refused_wherever_a_token_is_dropped(writer, tiny):
    for model, options in [(writer, {}), (tiny, {"drop": "special"})]:
        with pytest.raises(attnflow.SettingsError, match="--dtype bfloat16, or --drop none"):
            attnflow.analyze("Dogs bark!", model, dtype="float16", **options)
    assert attnflow.analyze("Dogs bark!", writer, dtype="float16", drop="none").max_flow.all()
