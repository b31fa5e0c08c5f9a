"""Everything in a chat's record reaches the template, as `apply_chat_template` would pass it."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import transformers

import attnflow
from attnflow import SentenceError, SettingsError
from attnflow.attention.tokenizing import chat_tracing
from support.models import TEMPLATE, save_model

# Like real ones, it asks whether keys are there, and writes a tool's result as JSON.
AGENT = (
    "{% if tools %}T{{ tools | tojson }}{% endif %}"
    "{% for d in documents or [] %}D{{ d.text }}{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}{{ m.name }}:"
    "{% if m.role == 'tool' %}{{ m.content | tojson }}"
    "{% elif m.content %} {{ m.content }}{% endif %}"
    "{% if 'tool_calls' in m %}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"
    "{% endif %}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}a:{% if thinking is false %} no{% endif %}{% endif %}"
)
TOOLS, CALL = [{"name": "f"}], {"name": "f", "arguments": {"x": 1}}
ASKED = [{"role": "user", "content": "The cat"}]
CALLED = [
    *ASKED,
    {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": CALL}]},
    {"role": "tool", "name": "f", "content": 'Dogs "bark"'},
]
BEGUN = [*ASKED, {"role": "assistant", "content": "Birds"}]


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    folder, task = tmp_path_factory.mktemp("agent"), "AutoModelForCausalLM"
    save_model(folder, "llama", task=task, max_position_embeddings=256)
    (folder / "chat_template.jinja").write_text(AGENT)
    return str(folder)


def templated(folder, messages, **more):
    more.setdefault("add_generation_prompt", not more.get("continue_final_message"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, **more)["input_ids"]


def ids_of(analysis):
    return analysis.flows.encodings["id"][0].tolist()


def stored_ids(corpus, model, **options):
    run = attnflow.run(corpus, model=model, chat=True, heads="mean", **options)
    return [ids_of(run.analyze(index)) for index in range(run.status().total)]


def test_tools_documents_and_calls_are_read_from_every_kind_of_file(agent):
    context = {"tools": TOOLS, "documents": [{"text": "Hi"}]}
    records = [{"messages": CALLED, **context}, {"messages": ASKED}]
    expected = [templated(agent, CALLED, **context), templated(agent, ASKED)]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
    pd.DataFrame(records).to_parquet("a.parquet")
    pd.DataFrame(records).to_csv("a.csv", index=False)
    for corpus in (records, "a.jsonl", "a.parquet", "a.csv"):
        assert stored_ids(corpus, agent) == expected, corpus
    for record in (records[0], json.dumps(records[0])):
        assert ids_of(attnflow.analyze(record, agent, chat=True, heads=0)) == expected[0]
    plain = [{"text": "The cat", "tools": TOOLS}]
    assert stored_ids(plain, agent) == [templated(agent, ASKED, tools=TOOLS)]


def test_a_tools_result_keeps_its_words_though_the_template_escapes_it(agent):
    run = attnflow.run([{"messages": CALLED}], model=agent, chat=True, heads=0)
    (text,), tokens = (
        run.to_pandas("sentences").text,
        run.to_pandas("tokens").query("role == 'tool'"),
    )
    spans = dict.fromkeys(
        zip(tokens.char_start.astype(int), tokens.char_end.astype(int), strict=True)
    )
    assert "".join(text[start:end] for start, end in spans) == 'Dogs "bark"'


def test_sharegpts_system_tools_and_roles_are_read(agent):
    turns = [("human", "The cat"), ("function_call", json.dumps(CALL)), ("observation", "Hi")]
    record = {"conversations": [{"from": role, "value": value} for role, value in turns]}
    record |= {"system": "Birds sing.", "tools": json.dumps(TOOLS)}
    messages = [{"role": "system", "content": "Birds sing."}, *CALLED[:2]]
    expected = templated(agent, [*messages, {"role": "tool", "content": "Hi"}], tools=TOOLS)
    assert stored_ids([record], agent, text_field="conversations") == [expected]
    with pytest.raises(SentenceError, match="its system message differ"):
        attnflow.analyze({"messages": messages, "system": "Hi"}, agent, chat=True)


def test_records_that_differ_only_in_a_call_or_another_key_are_different_corpora(agent):
    other = json.loads(json.dumps(CALLED).replace('"x": 1', '"x": 2'))
    rated = [ASKED[0] | {"rating": 5}]
    names = [
        attnflow.preview([{"messages": each}], model=agent, chat=True).name
        for each in (CALLED, other, ASKED, rated, ASKED)
    ]
    assert len({*names[:4]}) == 4 and names[2] == names[4]


def test_what_a_template_ignores_is_refused(writer):
    folder = shutil.copytree(writer, "model")
    # It names the tools, but writes them only beside a system message.
    tools = "{% if tools and messages[0].role == 'system' %}{{ tools }}{% endif %}"
    template = tools + TEMPLATE.replace("m.content | trim", "'' + m.content")
    Path("model/chat_template.jinja").write_text(template)
    for name, record in {
        "tools": {"messages": ASKED, "tools": TOOLS},
        "documents": {"messages": ASKED, "documents": [{"text": "Hi"}]},
        "tool_calls": {"messages": CALLED},
    }.items():
        with pytest.raises(SentenceError, match=f"ignores its `{name}`"):
            attnflow.analyze(record, folder, chat=True, heads=0)
    rows = [{"messages": ASKED, "Tools": TOOLS}]
    assert stored_ids(rows, folder, ignore_field="tools") == [templated(folder, ASKED)]
    with pytest.raises(attnflow.SentenceError, match="its answer is a tool call"):
        corpus = [{"messages": CALLED[:2]}]
        attnflow.run(corpus, model=folder, chat=True, answer_field="messages").analyze(0)


def test_a_begun_turn_is_continued(agent):
    expected = templated(agent, BEGUN, continue_final_message=True)
    options = {"model": agent, "chat": True, "preset": "explain"}
    labelled = attnflow.analyze(BEGUN, label="sing", **options)
    assert (ids_of(labelled), labelled.tokens[-1]) == (expected, "Birds")
    assert ids_of(attnflow.analyze(BEGUN, generate=1, **options))[:-1] == expected
    answered = attnflow.analyze(BEGUN, answer="sing", **options)
    assert ids_of(answered) == [*expected, *labelled.objective.label.ids]
    assert answered.explained_score == pytest.approx(labelled.explained_score, abs=1e-4)
    empty = [*ASKED, {"role": "assistant", "content": ""}]
    assert ids_of(attnflow.analyze(empty, **options)) == templated(agent, ASKED)


def test_a_text_that_is_templated_already_is_refused(agent, tiny):
    assert ids_of(attnflow.analyze("u: The cat", agent, chat=True, heads=0))
    with pytest.raises(SentenceError, match="templated already"):
        attnflow.analyze("u: The cat<|endoftext|>a:", agent, chat=True, heads=0)
    for text in ("[CLS] The cat", "The cat [SEP]"):
        with pytest.raises(SentenceError, match="adds another; take it out, or give --no-special"):
            attnflow.analyze(text, tiny, heads=0)
        assert attnflow.analyze(text, tiny, heads=0, special_tokens=False).tokens == text.split()


SYSTEM = {"role": "system", "content": "Birds sing.\nHi"}
BLOCKS = [{"type": "text", "text": "Birds sing."}, {"type": "text", "text": "Hi"}]
IN_BLOCKS = [
    SYSTEM | {"content": BLOCKS},
    ASKED[0] | {"content": [BLOCKS[0] | {"text": "The cat"}]},
]


@pytest.mark.parametrize(
    ("record", "field"),
    [
        ({"system": BLOCKS, "messages": ASKED, "tools": TOOLS}, "messages"),
        ({"messages": IN_BLOCKS, "tools": TOOLS[0]}, "messages"),
        ({"id": 1, "body": {"system": BLOCKS, "messages": ASKED, "tools": TOOLS}}, "body.messages"),
        ({"tools": TOOLS, "b": {"instructions": SYSTEM["content"], "input": ASKED}}, "b.input"),
        ({"b.System": SYSTEM["content"], "b.messages": ASKED, "b.tools": TOOLS}, "b.messages"),
    ],
)
def test_the_system_prompt_and_tools_are_read_wherever_the_messages_are(agent, record, field):
    pd.DataFrame([record]).to_csv("a.csv", index=False)
    pd.DataFrame([record]).to_parquet("a.parquet")
    expected = [templated(agent, [SYSTEM, *ASKED], tools=TOOLS)]
    for corpus in ([record], "a.csv", "a.parquet"):
        assert stored_ids(corpus, agent, text_field=field) == expected, corpus


def test_openais_older_functions_are_tools(agent):
    called = [*ASKED, {"role": "assistant", "content": None, "function_call": CALL}]
    expected = templated(agent, CALLED[:2], tools=[{"type": "function", "function": TOOLS[0]}])
    assert stored_ids([{"messages": called, "functions": TOOLS}], agent) == [expected]


def test_a_system_prompt_that_cannot_be_read_fails_its_record(agent):
    faults = {
        "is no text": {"system": [{"type": "image"}]},
        "differ": {"system": "Hi", "instructions": "Yo"},
        "`tools` is no list": {"tools": "a hammer"},
    }
    for fault, fields in faults.items():
        found = attnflow.preview([{"messages": ASKED} | fields], model=agent, chat=True)
        assert fault in found.failures[0].error


def test_beside_a_plain_text_a_system_field_must_be_named_or_ignored(agent):
    rows = [{"text": "The cat", "system": SYSTEM["content"], "parts": {"animal": [4, 7]}}]
    with pytest.raises(attnflow.CorpusError, match=r"--system-field system.*--ignore-field system"):
        stored_ids(rows, agent)
    assert stored_ids(rows, agent, ignore_field="system") == [templated(agent, ASKED)]
    for options in ({}, {"prompt": "{text}"}):
        options |= {"system_field": "system", "spans_field": "parts"}
        assert stored_ids(rows, agent, **options) == [templated(agent, [SYSTEM, *ASKED])]
        run = attnflow.run(rows, model=agent, chat=True, heads="mean", **options)
        assert run.to_pandas("spans").text[0] == "cat"
    in_prompt = [{"role": "user", "content": "Birds sing.\nHi The cat"}]
    assert stored_ids(rows, agent, prompt="{system} {text}") == [templated(agent, in_prompt)]


def test_template_options_reach_the_template_however_they_are_typed(agent, cli):
    expected = templated(agent, ASKED, thinking=False)
    assert expected != templated(agent, ASKED)
    for given in ({"thinking": False}, "thinking=false", ["thinking=False"]):
        assert stored_ids(["The cat"], agent, template_option=given) == [expected]
    assert len(attnflow.list_runs()) == 1
    shown = cli(
        "show", "Hi", "--model", agent, "--chat", "--template-option", "thinking=false", "--json"
    )
    assert json.loads(shown.out)["tokens"][-2:] == ["n", "o"]
    for option, chat, fix in [
        ("thinkng=false", True, "no variable 'thinkng'"),
        ("thinking", True, "NAME=VALUE"),
        ("tokenize=true", True, "cannot set 'tokenize'"),
        ("thinking=false", False, "add --chat"),
    ]:
        with pytest.raises(SettingsError, match=fix):
            attnflow.analyze("Hi", agent, chat=chat, template_option=option)


def test_a_template_is_found_in_the_processors_file(writer, agent):
    folder = shutil.copytree(writer, Path("model"))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": AGENT}))
    assert ids_of(attnflow.analyze("The cat", folder, chat=True)) == templated(agent, ASKED)


def test_tracing_a_long_conversation_reads_each_message_a_few_times(chatter, monkeypatch):
    """Work that grew with tokens times messages took a minute to refuse 4,000 of them."""
    reads = []

    class Counted(chat_tracing._MessageSpan):
        def __iter__(self):
            reads.append(self)
            return super().__iter__()

    monkeypatch.setattr(chat_tracing, "_MessageSpan", Counted)
    with pytest.raises(SentenceError, match="never cut") as refusal:
        attnflow.analyze(ASKED * 4000, chatter, chat=True)
    n_tokens = int(str(refusal.value).split(" has ")[1].split()[0].replace(",", ""))
    assert 4000 <= len(reads) <= n_tokens + 1  # Loading the tokenizer tries one message.
