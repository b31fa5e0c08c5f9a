"""A conversation as one text: its messages, with a line break between them.

Whatever else a chat template reads, such as tools and calls of them, goes into `Record.chat`.
These functions raise `SentenceError` with the reason why a sentence fails.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, cast

from attnflow.core.text.answers import ASSISTANT
from attnflow.core.text.records import UNSTORABLE, ChatExtras, Record, Turn, text_fault
from attnflow.errors import SentenceError
from attnflow.producer.fields.cells import is_numpy_text, parse_cell

# The fields beside the messages that a template reads. `functions` is OpenAI's older `tools`.
SYSTEM_FIELDS = (  # In lower case.
    *("system", "instructions", "system_prompt", "systemprompt", "system_message"),
    *("system_instruction", "systeminstruction", "preamble"),
)
CONTEXT_FIELDS = (*SYSTEM_FIELDS, "tools", "functions", "documents")

_ROLES = ("system", "developer", "user", "tool", "function", "ipython", ASSISTANT)
_SHAREGPT_KEYS = {"from": "role", "value": "content", "role": "role", "content": "content"}
_SHAREGPT_ROLES = {"human": "user", "gpt": ASSISTANT, "observation": "tool"}
_SHAREGPT_CALL = "function_call"
_AS_TEXT = re.compile(
    r"""\s*\[\s*\{\s*(["'](role|content|from)["']\s*:|.*["'](role|from)["']: ["'](user|human))""",
    re.IGNORECASE | re.DOTALL,
)
_BLOCKS_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](type|text|cache_control)["']\s*:""")
_RECORD_AS_TEXT = re.compile(r'\s*\{.*"(messages|conversations)"\s*:\s*\[', re.DOTALL)


class _Message(NamedTuple):
    role: str
    content: str
    others: dict[str, Any]  # Its other keys for the template, and `content` if that is null.


def is_conversation(value: Any) -> bool:
    """Whether a value is a list of messages, or a table's cell that spells one out."""
    if isinstance(value, str):
        return bool(_AS_TEXT.match(value))
    return isinstance(value, list | tuple) and any(isinstance(each, Mapping) for each in value)


def split_record(value: Any) -> tuple[Any, Mapping[str, Any]]:
    """The messages and the fields of a chat that is given as a record, or as a record's JSON."""
    if isinstance(value, str) and _RECORD_AS_TEXT.match(value):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not isinstance(value, Mapping):
        return value, {}
    if not is_conversation(messages := value.get("messages") or value.get("conversations")):
        raise SentenceError("it is a record with no list of `messages`")
    return messages, value


def read_conversation(value: Any, fields: Mapping[Any, Any], *, answered: bool = False) -> Record:
    """`fields` are the record's other fields. If `answered`, the last message is the answer."""
    messages = _messages(value)
    answer = _answer(messages.pop()) if answered else None
    messages = _with_system_prompt(messages, _system_prompt(fields))
    extras = _tools_and_documents(fields)
    last = messages[-1] if messages else _Message("", "", {})
    if last.role == ASSISTANT and "tool_calls" not in last.others and not answered:
        # The model continues this turn. An empty one equals the generation prompt, so drop it.
        extras |= {"continues": True} if last.content.strip() else {}
        messages = messages if last.content.strip() else messages[:-1]
    if any(message.others for message in messages):
        extras["messages"] = [message.others for message in messages]
    turns: list[Turn] = []
    for role, content, _ in messages:
        start = turns[-1].end + 1 if turns else 0
        turns.append(Turn(role, start, start + len(content)))
    text = "\n".join(message.content for message in messages)
    if fault := text_fault(text):
        raise SentenceError(fault)
    return Record(text, answer=answer, turns=tuple(turns), chat=_as_json(extras))


def read_context(fields: Mapping[Any, Any]) -> str | None:
    """`Record.chat` for a plain text, which is the user's one message."""
    return _as_json(_tools_and_documents(fields))


def read_answer(value: Any) -> Any:
    """The answer's text. Datasets often give a completion as a list of one message."""
    if not is_conversation(value):
        return value
    first, *more = _messages(value)
    if more or first.role != ASSISTANT:
        raise SentenceError("its answer is a list of messages, and not just one of the assistant")
    return _answer(first)


def without_null_keys(value: Any) -> Any:
    """Arrow gives each object the keys of all others in its column, with null values. A chat
    template would write those into the prompt. Only a message's null `content` has a meaning.
    """
    if isinstance(value, list):
        return [without_null_keys(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    return {
        key: without_null_keys(item)
        for key, item in value.items()
        if item is not None or (key == "content" and "tool_calls" in value)
    }


def _answer(message: _Message) -> str:
    if "tool_calls" in message.others:
        raise SentenceError(
            "its answer is a tool call; give the call as text, as the model would write it, or "
            "leave it out and use --generate"
        )
    if message.role != ASSISTANT or text_fault(message.content):
        raise SentenceError("its last message is no answer of the assistant")
    return message.content


def _system_prompt(fields: Mapping[Any, Any]) -> str | None:
    """It may be a text or a list of text blocks, as a message's content may."""
    prompts: dict[str, str] = {}
    for name in SYSTEM_FIELDS:
        given = _field(fields, name)
        if isinstance(given, str) and _BLOCKS_AS_TEXT.match(given):
            given = _parsed(given, f"blocks of `{name}`")
        blocks = list(given) if isinstance(given, list | tuple) else [given]
        text = "" if given is None else _text_of_blocks(blocks)
        if text is None:
            raise SentenceError(
                f"its `{name}` is no text; if it is no system prompt, give --ignore-field {name}"
            )
        prompts |= {name: text} if text.strip() else {}
    if len({text.strip() for text in prompts.values()}) > 1:
        first, second, *_ = prompts
        raise SentenceError(f"its `{first}` and `{second}` differ; name one as --system-field")
    return next(iter(prompts.values()), None)


def _with_system_prompt(messages: list[_Message], prompt: str | None) -> list[_Message]:
    own = next((message.content for message in messages[:1] if message.role == "system"), None)
    if prompt and own is not None and own.strip() != prompt.strip():
        raise SentenceError("its system prompt and its system message differ; keep one of them")
    return [_Message("system", prompt, {}), *messages] if prompt and own is None else messages


def _tools_and_documents(fields: Mapping[Any, Any]) -> ChatExtras:
    extras: Any = {}
    functions = [{"type": "function", "function": each} for each in _listed(fields, "functions")]
    for name, more in (("tools", functions), ("documents", [])):
        if listed := _listed(fields, name) + more:
            extras[name] = listed
    return cast(ChatExtras, extras)


def _listed(fields: Mapping[Any, Any], name: str) -> list[Any]:
    """A field's list or lone object, which may be written as JSON."""
    given = _field(fields, name)
    if isinstance(given, str) and given.lstrip().startswith(("[", "{")):
        given = _parsed(given, name)
    if isinstance(given, Mapping):
        return [given] if given else []
    if isinstance(given, list | tuple):
        return list(given)
    if given and str(given).strip() not in ("", "null"):
        raise SentenceError(
            f"its `{name}` is no list; if the model need not read it, give --ignore-field {name}"
        )
    return []


def _field(fields: Mapping[Any, Any], name: str) -> Any:
    alike = (value for key, value in fields.items() if str(key).strip().casefold() == name)
    return fields.get(name, next(alike, None))


def _as_json(extras: ChatExtras) -> str | None:
    written = json.dumps(extras, ensure_ascii=False, default=str) if extras else None
    if written and UNSTORABLE.search(written):
        raise SentenceError("its tools, documents or calls are not valid text")
    return written


def _messages(value: Any) -> list[_Message]:
    listed = _parsed(value, "messages") if isinstance(value, str) else value
    return [_message(number, each) for number, each in enumerate(listed, 1)]


def _parsed(text: str, what: str) -> Any:
    if isinstance(parsed := parse_cell(text), str):
        raise SentenceError(f"its {what} are not valid JSON; write them with json.dumps")
    return without_null_keys(parsed) if is_numpy_text(text) else parsed


def _message(number: int, given: Any) -> _Message:
    """Parquet gives every message all the keys that any has, so a null key counts as absent."""
    pairs = given.items() if isinstance(given, Mapping) else ()
    others = {
        _SHAREGPT_KEYS.get(str(key).casefold(), str(key)): value
        for key, value in pairs
        if value is not None and (value or key != "tool_calls")
    }
    role, content = str(others.pop("role", None)).strip().casefold(), others.pop("content", None)
    role = _SHAREGPT_ROLES.get(role, role)
    if role == _SHAREGPT_CALL:
        return _Message(ASSISTANT, "", others | {"tool_calls": _calls(content)})
    if call := others.pop(_SHAREGPT_CALL, None):  # OpenAI's older form of `tool_calls`.
        others.setdefault("tool_calls", _calls(call))
    if role not in _ROLES:
        raise SentenceError(f"its message {number} needs a `role`: one of {', '.join(_ROLES)}")
    if content is None and "tool_calls" in others:
        return _Message(role, "", others | {"content": None if "content" in given else ""})
    if isinstance(content, list):  # Multimodal chats have a list of parts.
        content = _text_of_blocks(content)
    if not isinstance(content, str):
        raise SentenceError(f"its message {number} needs text as its `content`")
    return _Message(role, content, others)


def _text_of_blocks(blocks: list[Any]) -> str | None:
    """Each block on a line of its own, as vLLM joins them. None if one is not text."""
    texts: list[Any] = [each.get("text") if isinstance(each, Mapping) else each for each in blocks]
    return "\n".join(filter(None, texts)) if all(isinstance(t, str) for t in texts) else None


def _calls(content: Any) -> list[dict[str, Any]]:
    """ShareGPT writes a call, or a list of them, as JSON with a `name` and `arguments`."""
    parsed = _parsed(content, "function calls") if isinstance(content, str) else content
    calls = parsed if isinstance(parsed, list) else [parsed]
    if not all(isinstance(call, Mapping) and "name" in call for call in calls):
        raise SentenceError("a function call in it has no `name`")
    return [{"type": "function", "function": call} for call in calls]
