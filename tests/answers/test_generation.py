"""What a user is told of an answer: whether it was cut off, and what else it drew on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import attnflow
from attnflow.db.database import Database
from attnflow.explorer.app import make_app

PROMPT = "The cat sat"


def with_generation(folder, **settings):
    file = Path(folder, "generation_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


@pytest.fixture
def folder(writer):
    return shutil.copytree(writer, "model")


def written(folder, most):
    found = attnflow.analyze(PROMPT, folder, generate=most, heads=0)
    return [*found.written.ids], found.answer_truncated


def test_an_answer_is_marked_only_if_the_model_would_have_gone_on(folder, db, cli, caplog):
    ids, _ = written(folder, 4)
    assert ids[3] not in ids[:3]
    with_generation(folder, eos_token_id=ids[3])
    assert [written(folder, most) for most in (2, 3, 5)] == [
        (ids[:2], True),
        *[(ids[:3], False)] * 2,
    ]
    for most, marked in ((2, True), (3, False)):
        caplog.clear()
        run = attnflow.run([PROMPT], db, model=folder, generate=most, heads=0)
        assert run.to_pandas("sentences").answer_truncated.tolist() == [marked]
        assert ("cut off 1 answer" in caplog.text) == marked
        shown = cli("show", "--run", run.name, "--sentence", 0, "--db", db).out
        assert ("[cut off by --generate]" in shown) == marked
    given = attnflow.run([PROMPT], db, model=folder, answer="Hi", heads=0)
    assert given.to_pandas("sentences").answer_truncated.isna().all()


def test_a_run_keeps_the_stop_tokens_that_it_began_with(folder):
    ids, _ = written(folder, 3)
    command = {"corpus": [PROMPT], "model": folder, "generate": 3, "heads": 0, "name": "a"}
    run = attnflow.run(**command)
    with_generation(folder, eos_token_id=ids[1])
    with pytest.raises(attnflow.RunConflictError, match="json now says"):
        attnflow.run(**command)
    assert [*attnflow.analyze(PROMPT, **run.settings).written.ids] == ids


@pytest.mark.parametrize("setting", [{"repetition_penalty": 1.3}, {"suppress_tokens": [5]}])
def test_settings_that_steer_transformers_answer_are_named(folder, caplog, setting):
    expected = written(folder, 3)
    assert "generation config" not in caplog.text
    with_generation(folder, **setting)
    assert written(folder, 3) == expected
    assert f"sets {next(iter(setting))} in its generation config" in caplog.text


def test_the_shares_of_the_template_and_the_earlier_answer_are_shown(chatter, cli):
    options = {"model": chatter, "chat": True, "answer": "Birds purr", "preset": "explain"}
    run = attnflow.run([PROMPT], name="r", **options)
    rows = run.to_pandas("answer_scores").query("method == 'relevance'").eval("size = abs(score)")

    def shares(rows):
        sums = rows.groupby("role")["size"].sum().reindex(["user", "template", "assistant"])
        return (sums / sums.sum()).fillna(0).to_numpy()

    steps = run.to_pandas("answer_tokens").query("word == 'purr'").step
    whole, last = shares(rows), shares(rows[rows.step.isin(steps)])
    assert min(last) > 0.01
    found = run.analyze(0)
    np.testing.assert_allclose(found.answer_word_shares["relevance"][0, 1], last, atol=1e-5)
    said = (
        "{:.0%} of the scores' size is from the prompt's text, {:.0%} from the template, and {:.0%}"
    )
    printed = " ".join(cli("show", "--run", "r", "--sentence", 0).out.split())
    assert said.format(*whole) in printed and "purr [ {1:.0%} | {2:.0%}]".format(*last) in printed
    drawn = [text.get_text() for text in found.plot().findobj(lambda x: hasattr(x, "get_text"))]
    assert {"template", "answer so far", f"{last[1]:.0%}", f"{last[2]:.0%}"} <= {*drawn}
    with Database("attnflow.db") as database:
        client = make_app(database.open(), "cpu").test_client()
        for page in ("sentence?run=r&sentence=0", f"try?run=r&text={PROMPT}"):
            html = client.get(f"/{page}&answer_word=1").text.replace("&#39;", "'")
            assert said.format(*last) in html


def test_an_answer_that_the_model_cannot_spell_fails(translator):
    assert attnflow.analyze(PROMPT, translator, answer="Dogs bark").answer == "Dogs bark"
    with pytest.raises(attnflow.SentenceError, match="no token for 'Кошка' in its answer"):
        attnflow.analyze(PROMPT, translator, answer="Dogs Кошка")
