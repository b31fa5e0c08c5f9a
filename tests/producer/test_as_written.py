"""Corpora as other tools write them, where a small difference would change what the model reads."""

import json

import pandas as pd
import pytest

import attnflow


def test_a_table_from_pandas_keeps_the_space_that_its_json_has(writer):
    frame = pd.DataFrame(
        {
            "text": [" cat sat", " Dogs, sat"],
            "other": [" mat sat", " Birds sat"],
            "prompt": ["The cat ", "Hi, the cat "],
        }
    )
    frame.to_csv("a.csv", index=False)
    stored = attnflow.run("a.csv", model=writer).to_pandas("sentences")
    found = [{"text": row.text} | json.loads(row.meta) for row in stored.itertuples()]
    assert found == frame.to_dict("records")


def test_a_label_in_a_table_keeps_its_space(writer):
    pd.DataFrame({"text": ["Hi 1"], "label": [" 2"]}).to_csv("a.csv", index=False)
    options = {"model": writer, "preset": "explain"}
    run = attnflow.run("a.csv", label_field="label", literal_labels=True, **options)
    expected = attnflow.analyze("Hi 1", label="Ġ2", **options).explained_score
    assert run.to_pandas("sentences").explained_score[0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("missing", [-100, "n/a"])
def test_token_ids_are_refused_even_if_a_few_are_missing(writer, missing):
    rows = [{"text": "Hi", "label": label} for label in (104, missing, 56)]
    with pytest.raises(attnflow.InputError, match="--label-ids"):
        attnflow.run(rows, model=writer, preset="explain", label_field="label")


def test_documents_that_are_in_the_prompt_do_not_go_to_the_template_too(chatter):
    rows = [{"documents": [{"text": "Dogs bark!"}], "q": "Hi"}]
    run = attnflow.run(rows, model=chatter, chat=True, prompt="{documents[*].text} {q}")
    assert run.analyze(0).tokens == attnflow.analyze("Dogs bark! Hi", chatter, chat=True).tokens


@pytest.mark.parametrize(("option", "text"), [("system_field", "Dogs\nHi"), ("ignore_field", "Hi")])
def test_a_system_prompt_may_first_appear_late(chatter, option, text):
    rows = [*[{"text": "Hi"}] * 120, {"text": "Hi", "system": "Dogs"}]
    run = attnflow.run(rows, model=chatter, chat=True, heads=0, **{option: "system"})
    assert run.status().done == 121 and run.to_pandas("sentences").text[120] == text


@pytest.mark.parametrize("name", ["system_instruction", "systemPrompt", "preamble"])
def test_a_system_prompt_goes_by_several_names(chatter, name):
    rows = [{name: "Dogs", "messages": [{"role": "user", "content": "Hi"}]}]
    assert attnflow.run(rows, model=chatter, chat=True).analyze(0).text == "Dogs\nHi"


def test_a_list_that_python_printed_is_a_set_in_json_too(writer):
    rows = [{"text": "The", "label": label} for label in (["cat", "mat"], "['cat', 'mat']")]
    run = attnflow.run(rows, model=writer, preset="explain", label_field="label")
    assert run.to_pandas("sentences").explained.tolist() == ["cat | mat"] * 2


def test_a_pipelines_offsets_must_give_its_word(tiny):
    rows = [
        {"text": "Zoë sat", "found": [{"entity_group": "PER", "word": word, "start": 0, "end": 3}]}
        for word in ("zo ##e", "sat")
    ]
    stored = attnflow.run(rows, model=tiny, spans_field="found").to_pandas("sentences")
    assert stored.state.tolist() == ["done", "failed"] and "quotes 'sat'" in stored.error[1]
