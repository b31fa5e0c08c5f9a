import csv
import json
import shutil
from pathlib import Path

import pytest
import transformers

import attnflow
from attnflow import RunConflictError, SentenceError
from support.models import TEMPLATE


def messages(*contents, roles=("system", "user", "assistant", "user", "assistant")):
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


CHAT = messages("Birds sing.", " a: user ", "Hi 猫", "The cat", "sat on the mat")


def loaded_with(folder, template):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, chat_template=template)
    tokenizer.chat_template = template
    return transformers.AutoModelForCausalLM.from_pretrained(folder), tokenizer


def test_tokens_are_the_templates_and_know_their_roles_and_places(chatter, db):
    rows = [{"Messages": CHAT, "topic": "pets"}]
    run = attnflow.run(rows, db, model=chatter, chat=True, answer_field="messages", preset="abnar")
    (sentence,), tokens = run.to_pandas("sentences").itertuples(), run.to_pandas("tokens")
    assert (sentence.text, sentence.answer) == (
        "Birds sing.\n a: user \nHi 猫\nThe cat",
        CHAT[4]["content"],
    )
    assert json.loads(sentence.meta) == {"topic": "pets"}
    whole = transformers.AutoTokenizer.from_pretrained(chatter).apply_chat_template(CHAT)
    assert run.analyze(0).flows.encodings["id"][0].tolist() == whole["input_ids"][:-1]
    typed = tokens.dropna(subset="char_start")
    assert [sentence.text[int(t.char_start) : int(t.char_end)] for t in typed.itertuples()] == [
        *typed.token
    ]
    assert tokens.groupby("role").token.agg("".join).str.replace(" ", "").to_dict() == {
        "system": "Birdssing.",
        "user": "a:userThecat",
        "assistant": "Hi猫猫猫satonthemat",
        "template": "".join(f"{role}:<|endoftext|>" for role in "suau") + "a:",
    }
    assert (tokens.is_special == (tokens.role == "template")).all()
    words = run.to_pandas("answer_word_scores").query("answer_word == 'on' and method == 'rollout'")
    assert words.word.tolist() == ["Birds", "sing", ".", "a", ":", "user", "Hi", "猫", "The", "cat"]
    assert words.role.tolist() == ["system"] * 3 + ["user"] * 3 + ["assistant"] * 2 + ["user"] * 2


def test_a_text_is_the_users_turn_and_a_table_may_hold_messages(chatter):
    with Path("a.csv").open("w", newline="", encoding="utf-8-sig") as file:
        cells = ["The cat", json.dumps([{"Role": "User", "content": [{"text": "The cat"}]}])]
        cells += [json.dumps(messages("Hi"))[:-1], json.dumps([{"role": "cat", "content": "1"}])]
        cells += [json.dumps([{"role": "user", "content": None}]), "The cat"]
        rows = zip(cells, ["sat"] * 5 + [""], strict=True)
        csv.writer(file, delimiter=";").writerows([("Messages", "Reply"), *rows])
    run = attnflow.run("a.csv", model=chatter, chat=True, answer_field="reply", heads="mean")
    flows, errors = run.to_pandas("token_flows"), run.to_pandas("sentences").error
    assert flows.query("sentence == 0").flow.tolist() == flows.query("sentence == 1").flow.tolist()
    causes = ["not valid JSON", "needs a `role`", "as its `content`", "its Reply, it has no text"]
    assert [cause in error for cause, error in zip(causes, errors[2:], strict=True)] == [True] * 4


def test_chats_are_read_as_people_save_them(chatter):
    def stored(corpus, **options):
        run = attnflow.run(corpus, model=chatter, chat=True, heads=0, **options)
        return run.to_pandas("tokens")[["token", "role"]].values.tolist()

    names = {"system": "system", "user": "human", "assistant": "gpt"}
    shared = [{"from": names[each["role"]], "value": each["content"]} for each in CHAT]
    expected = stored([{"messages": CHAT}], answer_field="messages")
    for corpus in (iter([CHAT]), [{"messages": str(CHAT)}], [{"messages": shared}]):
        assert stored(corpus, answer_field="messages") == expected
    halves = [{"prompt": CHAT[:4], "completion": CHAT[4:]}]
    assert stored(halves, answer_field="completion") == expected
    with pytest.raises(attnflow.CorpusError, match="a record for each message"):
        stored(CHAT, text_field="content")


def test_a_given_answer_stands_where_the_template_puts_a_finished_one(writer):
    loaded = loaded_with(writer, TEMPLATE.replace("a:{% endif", "a: <think>{% endif"))
    given, written = (
        attnflow.analyze("Hi", loaded, chat=True, **how)
        for how in ({"answer": " cat"}, {"generate": 1})
    )
    assert loaded[1].decode(given.flows.encodings["id"][0]).endswith("<|endoftext|>a: cat")
    assert "<think>" in "".join(written.tokens)


def test_without_an_answer_the_next_token_is_explained(chatter):
    found = attnflow.analyze("The cat", chatter, chat=True, preset="explain", label="Ġsat")
    answered = attnflow.analyze("The cat", chatter, chat=True, preset="explain", answer="sat")
    assert found.roles == answered.roles[:-1] and found.roles[-1] == "template"
    assert found.word_scores["relevance"] == pytest.approx(
        answered.answer_word_scores["relevance"][:, 0], abs=1e-4
    )


@pytest.mark.parametrize(
    ("template", "options", "cause"),
    [
        (TEMPLATE.replace("trim", "upper"), {}, "rewrites its text"),
        (TEMPLATE.replace("in messages", "in messages[1:]"), {}, "leaves out its system message"),
        ("{{ raise_exception('No system role') }}", {}, "refuses it: No system role"),
        (TEMPLATE, {"max_tokens": 12}, "never cut; give --max-tokens"),
        (TEMPLATE, {"chat": False}, "give --chat"),
    ],
)
def test_a_chat_that_cannot_be_traced_whole_fails(writer, template, options, cause):
    with pytest.raises(SentenceError, match=cause):
        attnflow.analyze(CHAT[:2], loaded_with(writer, template), **{"chat": True} | options)


def test_the_template_is_pinned_and_tells_a_fixed_date(chatter):
    folder = shutil.copytree(chatter, Path("model"))
    attnflow.run(["Hi"], model=folder, chat=True, name="chat")
    (folder / "chat_template.jinja").write_text("{{ strftime_now('%Y') }}" + TEMPLATE)
    with pytest.raises(RunConflictError, match="--chat-template"):
        attnflow.run(["Hi"], model=folder, chat=True, name="chat")
    assert "".join(attnflow.analyze("Hi", folder, chat=True).tokens[:4]) == "2025"
