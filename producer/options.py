"""The options that say how a corpus is read, and where it goes."""

import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

from attnflow.core.images.families import GIVEN, how_it_sees
from attnflow.core.options.declaring import choice, number, option, switch, take
from attnflow.core.options.rules import require_explaining
from attnflow.core.options.settings import Settings
from attnflow.core.options.values import ANSWER_TARGET, FIELD_TARGET
from attnflow.core.text.spans import NAMED
from attnflow.errors import SettingsError
from attnflow.helpers.checks import flag, name_or_path, one_of
from attnflow.helpers.sizes import parse_size
from attnflow.producer.fields.class_names import ClassField, NumberField
from attnflow.producer.fields.nested import SEVERAL, prefixes
from attnflow.producer.fields.prompt import Prompt

if TYPE_CHECKING:
    from attnflow.attention.tokenizing.reader import Reader

log = logging.getLogger(__name__)

BINARY_FORMATS = ("parquet", "arrow", "xlsx")
FORMATS = ("text", "csv", "tsv", "jsonl", "json", *BINARY_FORMATS, "conllu", "conll", "tmx")
BARE_TEXT = "text"  # In a --prompt, {text} is the whole record if the record has no fields.
WHOLE = "whole"  # For --offsets-in: the whole text, and not one of its fields.
NO_IMAGES = ("none",)  # As the --image-field.
IMAGE_FIELDS = ("image", "images", "file_name", "file_names", "img", "image_path")  # By default.
_DEFAULT_TEXT_FIELDS = ("text", "sentence")
_FORMAT_HELP = f"{', '.join(FORMATS)}.  [default: detected]"
_LONGEST_NAME = 200


def plain_name(name: object) -> str:
    """
    >>> plain_name(" File Name")
    'file_name'
    """
    return str(name).strip().casefold().replace(" ", "_")


def _name(help: str) -> Any:
    return option(None, lambda _, value: str(value), help, metavar="NAME")


def _names(name: str, value: Any) -> tuple[str, ...]:
    names = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return tuple(dict.fromkeys(map(str, names)))


def _prompt(name: str, value: Any) -> str:
    Prompt(value, may_be_fixed=True)
    return str(value)


def _path_of_records(name: str, value: Any) -> str:
    path = value.strip().removeprefix("[*]").removeprefix(".") if isinstance(value, str) else ""
    if not path:
        raise SettingsError(f"--records names a list, as in data[*].qas; not {value!r:.60}.")
    return path


def _file(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or value == "":
        raise SettingsError(f"{flag(name)} is the path of a file; not {value!r:.60}.")
    return os.path.expanduser(value)  # noqa: PTH111 (Path's own raises on an unknown user)


def _delimiter(name: str, value: Any) -> str:
    value = {"tab": "\t", "\\t": "\t"}.get(value, value)
    if not isinstance(value, str) or len(value) != 1 or value in '"\r\n':
        raise SettingsError(f"--delimiter is one character, or tab; not {value!r}.")
    return value


def _encoding(name: str, value: Any) -> str:
    try:
        b"\0\0\0\0".decode(value)
    except (LookupError, ValueError, TypeError) as error:
        raise SettingsError(f"--encoding is a name such as utf-8; not {value!r}.") from error
    return str(value)


def _run_name(name: str, value: Any) -> str:
    if not (isinstance(value, str) and value.isprintable() and value == value.strip()):
        raise SettingsError(f"--name is printable text with no space at either end; not {value!r}.")
    if not 0 < len(value) <= _LONGEST_NAME:
        raise SettingsError(f"--name has 1 to {_LONGEST_NAME} characters; not {len(value)}.")
    return value


@dataclass
class Reading:
    format: str | None = option(
        None, partial(one_of, choices=FORMATS), _FORMAT_HELP, metavar="NAME"
    )
    text_field: tuple[str, ...] = option(
        (),
        _names,
        "The field with the text. Repeat it for several sentences from each record. Any field may "
        "be nested: a.b, a[0] or a[*].b.",
        multiple=True,
        metavar="NAME",
    )
    prompt: str | None = option(
        None, _prompt, 'Build each text from its fields: "Q: {question}\\nA:".', metavar="TEMPLATE"
    )
    records: str | None = option(
        None,
        _path_of_records,
        "The list whose items are the records, as in data[*].paragraphs[*].qas.",
        metavar="PATH",
    )
    image_field: tuple[str, ...] = option(
        (),
        _names,
        "The field with an image's path or bytes, or a list of them; or none. Repeat it for "
        "several.  [default: image, images or file_name, if the model reads images]",
        multiple=True,
        metavar="NAME",
    )
    split: str | None = _name("Only this split of a data set's folder, such as test.")
    pair_field: str | None = _name("The second sentence of a pair, where it is not empty.")
    id_field: str | None = _name("Each record's id, stored as external_id.  [default: id]")
    target_field: str | None = _name("Each sentence's target: a word, its index, or START:END.")
    label_field: str | None = _name("Each sentence's --label.")
    versus_field: str | None = _name("Each sentence's --versus.")
    literal_labels: bool = switch(
        False, "Numbers in those fields are numerals, or the model's own class numbers."
    )
    answer_field: str | None = _name("Each prompt's --answer.")
    spans_field: str | None = _name('Each text\'s named spans: {"subject": [0, 8], "verb": "are"}.')
    answer_file: str | None = option(
        None, _file, "The prompts' answers, one on each line.", metavar="FILE"
    )
    context_field: str | None = _name(
        "The field of the --prompt that is the context. Only its spans are an answer's sources."
    )
    system_field: str | None = _name("Each chat's system prompt.")
    ignore_field: tuple[str, ...] = option(
        (),
        _names,
        "A field such as system or tools that the chat template is not to get.",
        multiple=True,
        metavar="NAME",
    )
    offsets_in: str | None = option(
        None,
        lambda _, value: str(value).strip(),
        "What the numbers of targets, spans and evidence count from, under a --prompt.",
        metavar=f"{WHOLE}|FIELD",
    )
    target_in: str | None = choice(
        None,
        ("first", "second"),
        "The text of a pair that those numbers count from.  [default: first for a word's index]",
    )
    encoding: str | None = option(
        None, _encoding, "The files' text encoding.  [default: detected]", metavar="NAME"
    )
    delimiter: str | None = option(
        None, _delimiter, "What divides a table's cells.  [default: detected]", metavar="MARK|tab"
    )
    quoting: str | None = choice(None, ("csv", "none"), "Whether quotes enclose cells.")
    header: bool = switch(True, "Whether a table has one. If not, its columns are named 1, 2, ...")
    sheet: str | None = _name("A workbook's sheet.")
    limit: int | None = number(None, "Take only the first N records.")
    sample: int | None = number(None, "Take N records at random.")
    shuffle_words: bool = switch(False, "Shuffle each text's words, as a baseline for `compare`.")
    seed: int = number(0, "For --sample and --shuffle-words.  [default: 0]", least=0, metavar="S")
    evidence_field: str | None = None  # Only for `evaluate`.
    chat: bool = False  # This and `spans` are copied from the `Settings`.
    spans: str | None = None
    on_progress: Callable[[str], None] = lambda progress: None  # Gets progress messages.
    model_type: Callable[[], str] = lambda: ""  # Asked only of a corpus that may hold images.
    sources_of_images: set[str] = field(default_factory=set, init=False)  # Found while reading.
    class_fields: set[ClassField] = field(default_factory=set, init=False)  # Found while reading.
    number_fields: set[NumberField] = field(default_factory=set, init=False)
    _warned: set[str] = field(default_factory=set, init=False)

    @classmethod
    def take_from(cls, options: dict[str, Any]) -> Self:
        """Remove the reading options from `options`, and check them."""
        given = take(cls, options)
        if "seed" in given and not ("sample" in given or given.get("shuffle_words")):
            raise SettingsError("--seed chooses a sample; give --sample N too, or --shuffle-words.")
        if "target_in" in given and "pair_field" not in given:
            raise SettingsError("--target-in is for a --target-field beside a --pair-field.")
        if given.keys() >= {"system_field", "pair_field"}:
            raise SettingsError("A --system-field takes no pair; join the texts with --prompt.")
        if "prompt" in given and given.get("text_field"):
            raise SettingsError(
                "--prompt builds the text, so leave out --text-field; name that field in the "
                f"prompt, as {{{given['text_field'][0]}}}."
            )
        if given.keys() >= {"answer_field", "answer_file"}:
            raise SettingsError("Give --answer-field NAME, or --answer-file FILE, but not both.")
        reading = cls(**given)
        reading._check_offsets_in()
        reading._check_lists()
        reading._check_context_field()
        return reading

    def _check_offsets_in(self) -> None:
        if self.offsets_in in (None, WHOLE):
            return
        if self.target_in == "second":
            raise SettingsError("Give --offsets-in FIELD, or --target-in second, but not both.")
        name = self.prompt and Prompt(self.prompt).range_name(str(self.offsets_in))
        if not name:
            raise SettingsError(
                f"--offsets-in is {WHOLE}, or a field of the --prompt; not {self.offsets_in!r}."
            )
        self.offsets_in = name

    def _check_context_field(self) -> None:
        if self.context_field is None:
            return
        if not self.prompt:
            raise SettingsError("--context-field names a field of the --prompt; give one.")
        prompt = Prompt(self.prompt, may_be_fixed=True)
        if self.context_field in self.image_field:
            return
        if not (name := prompt.range_name(self.context_field.strip())):
            raise SettingsError(
                f"--context-field is a field of the --prompt, which has "
                f"{', '.join(prompt.fields)}; not {self.context_field!r}."
            )
        self.context_field = name

    def _check_lists(self) -> None:
        """Refuse [*] in a field of one value, and in a field that would go with a list of texts."""
        names = ["pair_field", "id_field", "target_field", "answer_field"]
        if any(map(SEVERAL.search, self.text_field)):
            names += ["label_field", "versus_field", "spans_field"]
        for name in names:
            if SEVERAL.search(path := getattr(self, name) or ""):
                raise SettingsError(
                    f"{flag(name)} {path} gives several values for one sentence. Name one, as with "
                    "[0], or make each item a record with --records."
                )

    def with_implied_target(self, options: dict[str, Any]) -> dict[str, Any]:
        """`options`, with the --target or --spans that a field or an answer implies."""
        options = options | {"context_field": self.context_field}
        if self.spans_field:
            if options.get("spans") not in (None, NAMED):
                raise SettingsError("Give --spans, or --spans-field NAME, but not both.")
            options = options | {"spans": NAMED}
        if self.answer_field or self.answer_file:
            if self.target_field or options.get("target") not in (None, ANSWER_TARGET):
                raise SettingsError("The flow ends in the answer; give it no other target.")
            return options | {"target": ANSWER_TARGET}
        if self.target_field and options.get("target") is None:
            return options | {"target": FIELD_TARGET}
        if bool(self.target_field) != (options.get("target") == FIELD_TARGET):
            raise SettingsError("Give --target, or --target-field NAME, but not both.")
        return options

    def adopt_settings(self, settings: Settings) -> None:
        """Refuse field options that conflict with the run's settings, and copy some of those."""
        self.chat, self.spans = settings.chat, settings.spans
        if (self.system_field or self.ignore_field) and not self.chat:
            raise SettingsError("--system-field and --ignore-field are for a chat; add --chat.")
        has_label_fields = bool(self.label_field or self.versus_field)
        if settings.label_ids and not (has_label_fields or settings.label or settings.versus):
            raise SettingsError("--label-ids says what the labels are; give --label-field NAME.")
        if self.literal_labels and (settings.label_ids or not has_label_fields):
            raise SettingsError("--literal-labels is for a --label-field, without --label-ids.")
        if self.spans == "fields" and not self.prompt:
            raise SettingsError("--spans fields takes the fields of a --prompt; give one.")
        if self.context_field and (self.spans in (None, "messages", NAMED) or not settings.answers):
            raise SettingsError(
                "--context-field is for an answer's sources. Give an answer or --generate N, and "
                "--preset cite or --spans sentences, paragraphs or fields."
            )
        if self.spans == NAMED and not self.spans_field:
            raise SettingsError("Named spans come from a field; give --spans-field NAME.")
        if self.shuffle_words and self.spans and (self.prompt or self.spans_field):
            raise SettingsError(
                "--shuffle-words would move words out of their fields and ranges; leave it out, or "
                "leave out the spans."
            )
        if self.answer_field and settings.generate:
            raise SettingsError("Give --generate, or --answer-field NAME, but not both.")
        if self.answer_file and (settings.generate or settings.answer):
            other = "--generate" if settings.generate else "--answer"
            raise SettingsError(f"Give {other}, or --answer-file FILE, but not both.")
        if settings.answers and has_label_fields:
            raise SettingsError("The answer is what is explained; leave out the labels' fields.")
        require_explaining(settings, label_field=self.label_field, versus_field=self.versus_field)
        for name in ("label", "versus", "answer"):
            if getattr(settings, name) and getattr(self, f"{name}_field"):
                raise SettingsError(f"Give --{name}, or --{name}-field NAME, but not both.")

    def with_images(self, settings: Settings) -> Settings:
        """For a corpus that has been opened."""
        return settings.with_options(images=GIVEN) if self.sources_of_images else settings

    def check_pairs(self, tokenizer: "Reader") -> None:
        if tokenizer.embeds and not self.pair_field:
            raise SettingsError(
                f"{tokenizer.settings.model} compares two texts; give the second as --pair-field."
            )
        if tokenizer.needs_pairs and not self.pair_field:
            raise SettingsError(
                f"{tokenizer.settings.model} answers a question from a context; give the question "
                "as --text-field, and the context as --pair-field."
            )

    def check_classes(self, tokenizer: "Reader") -> None:
        """Refuse numbers in the labels' fields that may mean something else to the model."""
        task, model = tokenizer.info.task, tokenizer.settings.model
        if not task:
            return
        for each in sorted(self.class_fields):
            each.check(task, model, literal=self.literal_labels)
        is_settled = self.literal_labels or tokenizer.settings.label_ids
        if task.predicts_tokens and self.number_fields and not is_settled:
            option, name, example = min(self.number_fields)
            raise SettingsError(
                f"{option} {name} holds numbers, such as {example}. Give --label-ids if they are "
                f"token ids of {model}, or --literal-labels if they are the numerals to predict."
            )

    @cached_property
    def text_columns(self) -> tuple[str, ...]:
        """The fields that --text-field or --prompt names, except {text}: it may be a whole line."""
        names = Prompt(self.prompt, may_be_fixed=True).fields if self.prompt else ()
        return self.text_field or tuple(name for name in names if name.casefold() != BARE_TEXT)

    @cached_property
    def outer_names(self) -> set[str]:
        """The lower-case names of fields that may hold a nested text: `a` and `a.b` for a.b.c."""
        paths = (name.strip().casefold() for name in self.text_columns)
        return {outer for path in paths for outer in prefixes(path)[1:]}

    @property
    def text_names(self) -> set[str]:
        """The lower-case names by which a text column is recognised."""
        names = self.text_columns or self.default_names
        names += self.image_field or ("file_name",)
        return {name.strip().casefold() for name in names} | self.outer_names

    def names_a_column(self, cell: object) -> bool:
        """Whether a header would have this cell, for the column of the texts or of the images."""
        if str(cell).strip().casefold() in self.text_names:
            return True
        return plain_name(cell) in IMAGE_FIELDS and bool(how_it_sees(self.model_type()))

    @property
    def default_names(self) -> tuple[str, ...]:
        """The default names of the text field."""
        return _DEFAULT_TEXT_FIELDS + ("messages",) * self.chat

    def warn(self, message: str) -> None:
        """Log each warning only once, although a file is read several times."""
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)


@dataclass(frozen=True)
class Storing:
    name: str | None = option(
        None, _run_name, "The run's name.  [default: the file's stem and a hash]"
    )
    append: bool = switch(False, "Add these sentences to the run --name.")
    files: str | None = option(
        None,
        name_or_path,
        "A new database keeps its results as Parquet files in DIR, and remembers that. For large "
        "corpora.",
        metavar="DIR",
        envvar="ATTNFLOW_FILES",
        show_envvar=True,
    )
    overlap: str | None = choice(
        None,
        ("skip", "keep"),
        "What --append does with sentences whose text the run already has.  [default: refuse if "
        "there are many]",
    )
    batch_tokens: int | None = number(
        None,
        "The most tokens in a batch, with padding. It changes results only by rounding.  "
        "[default: 2,048; 16,384 on a GPU and for `submit`]",
    )
    tensor_budget: int | None = option(
        None,
        lambda name, value: parse_size(flag(name), value),
        "The most bytes of attention waiting to be solved, for all the database's runs.  "
        "[default: as last given, or 1GiB]",
        metavar="SIZE",
    )

    def __post_init__(self) -> None:
        if self.append and self.name is None:
            raise SettingsError("--append needs the --name of the run to grow.")
        if self.overlap and not self.append:
            raise SettingsError("--overlap says what --append does; give --append too.")
