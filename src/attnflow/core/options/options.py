"""The options that a user gives, which decide a run's numbers and what it stores."""

from dataclasses import dataclass
from functools import partial

from attnflow.core.options import values
from attnflow.core.options.declaring import choice, number, option, switch
from attnflow.core.options.scores import DEFAULT_SAMPLES, LEAST_SAMPLES, SCORES
from attnflow.core.options.template_options import check_template_options
from attnflow.core.options.values import ANSWER_TARGET, DEFAULT_MODEL, DIRECTIONS, DTYPES, TARGETS
from attnflow.core.options.weightings import WEIGHTINGS, Weighting
from attnflow.core.text.spans import KINDS, NAMED
from attnflow.helpers.checks import name_or_path, one_of

# The options that identify a model and one of its predictions.
PREDICTION_OPTIONS = (
    *("revision", "base_model", "base_revision", "dtype", "max_tokens", "special_tokens"),
    *("target", "label", "versus", "label_ids", "chat", "generate", "answer"),
    *("start_token", "template_option", "source_lang", "target_lang", "processor_option"),
)

STORES = ("heads", "inputs", "tokens", "edges")  # Each keeps more than the one before.


@dataclass(frozen=True)
class Options:
    """Each field is a keyword, a flag, its check and its help. Properties say what they mean."""

    model: str = option(
        DEFAULT_MODEL,
        name_or_path,
        f"A Hugging Face model.  [default: {DEFAULT_MODEL}]",
        metavar="ID|FOLDER",
    )
    revision: str | None = option(None, name_or_path, "A branch, tag or commit of the model.")
    base_model: str | None = option(
        None,
        name_or_path,
        "The base model of a LoRA adapter.  [default: the one that the adapter names]",
        metavar="ID|FOLDER",
    )
    base_revision: str | None = option(None, name_or_path, "The base model's revision.")
    dtype: str = choice("float32", DTYPES, "The model's precision.  [default: float32]")
    max_tokens: int | None = number(
        None,
        "Cut longer text, or fail it if it is a prompt or is explained.  [default: the model's "
        "limit; at most 512, or 2,048 for those; with --nodes spans, only the model's]",
    )
    heads: str | tuple[int, ...] = option(
        "each",
        values.check_heads,
        "A network for each chain of heads with one index, for the heads' mean, for all heads in "
        "parallel, or for some chains.",
        metavar="each|mean|joint|0,3,7",
    )
    direction: str = choice("key-to-query", DIRECTIONS, "Which way the edges point.")
    drop: str | None = choice(
        "none",
        ("none", "special", "first"),
        "Remove these tokens, and renormalise.  [default: a decoder's start token under plain "
        "attention, and otherwise none]",
    )
    residual: float = option(
        0.0,
        values.check_residual,
        "Use (1 - R) * attention + R * identity.",
        type=float,
        metavar="R",
    )
    target: str | int = option(
        "all",
        values.check_target,
        "The last level's nodes that reach the sink.",
        metavar="|".join([*TARGETS, "N"]),
    )
    weights: str = choice(
        "attention",
        WEIGHTINGS,
        "Attention; that times the prediction's gradient, cut off at 0 or signed; or each edge's "
        "part of the prediction.",
    )
    label: str | None = option(
        None,
        values.check_label,
        "The class, word or answer to explain.  [default: the predicted one]",
        metavar="TEXT",
    )
    scores: tuple[str, ...] = option(
        (),
        values.check_scores,
        f"Numbers for each input token: {', '.join(SCORES)}.",
        metavar="A,B|none",
    )
    samples: int = number(
        DEFAULT_SAMPLES,
        f"Orders to draw for Shapley values above 12 tokens.  [default: {DEFAULT_SAMPLES}]",
        LEAST_SAMPLES,
    )
    solver: str = choice(
        "closest",
        ("closest", "dinic"),
        "The flow closest to the attention, or the paper's: SciPy's Dinic.",
    )
    store: str = choice(
        "tokens",
        STORES,
        "The finest detail to keep; inputs is as tokens, but only level 0.  [default: tokens]",
    )
    top_edges: int | None = number(
        None, "Store the K edges with most flow in each layer of each head.", metavar="K"
    )
    special_tokens: bool = switch(
        True,
        "Whether the tokenizer adds its own, such as [CLS] or a start token.  [default: it does]",
    )
    versus: str | None = option(
        None,
        values.check_label,
        "What to compare the label with.  [default: all else]",
        metavar="TEXT",
    )
    chat: bool = switch(False, "Apply the model's chat template, to a text or a list of messages.")
    generate: int | None = number(None, "Let the model answer greedily, in at most N tokens.")
    answer: str | None = option(None, values.check_answer, "The answer to explain.", metavar="TEXT")
    top_scores: int | None = number(
        None, "Store the K largest scores of each answer token and word.", metavar="K"
    )
    start_token: bool | None = switch(
        False,
        "Put a start token before a decoder's text.  [default: if its tokenizer adds none, except "
        "for a chat, a classifier or an embedding model]",
        negated=True,
    )
    template_option: tuple[str, ...] = option(
        (),
        check_template_options,
        "A variable of the chat template, such as enable_thinking=false. Repeat it for several.",
        multiple=True,
        metavar="NAME=VALUE",
    )
    source_lang: str | None = option(
        None,
        values.check_language,
        "The language that a multilingual translator reads.",
        metavar="CODE",
    )
    target_lang: str | None = option(
        None, values.check_language, "The language that the translator writes.", metavar="CODE"
    )
    spans: str | None = option(
        None,
        partial(one_of, choices=(*KINDS, NAMED)),
        "Divide each text into these parts, and give flows and scores for each.",
        metavar="|".join(KINDS),
    )
    nodes: str = choice(
        "tokens", ("tokens", "spans"), "What a network's nodes are. Spans suit long documents."
    )
    label_ids: bool = switch(False, "The labels are token ids, as in published patching data.")
    processor_option: tuple[str, ...] = option(
        (),
        check_template_options,
        "An option of the model's image processor, such as do_image_splitting=false. Repeat it "
        "for several.",
        multiple=True,
        metavar="NAME=VALUE",
    )

    @property
    def keys_first(self) -> bool:
        """Whether a layer's edges run from its keys to its queries."""
        return self.direction == "key-to-query"

    @property
    def drops(self) -> bool:
        """Whether some tokens are left out of the network."""
        return self.drop not in (None, "none")

    @property
    def joint(self) -> bool:
        """Whether the real heads are the parallel edges of one network."""
        return self.heads == "joint"

    @property
    def chained(self) -> bool:
        """Whether each network chains the heads of one index, through all the layers."""
        return self.heads not in ("mean", "joint")

    @property
    def splits_relevance(self) -> bool:
        """Whether each network has the relevance of only one head index."""
        return self.weighting.conserved and self.chained

    @property
    def answers(self) -> bool:
        """Whether each text is a prompt, whose answer is explained."""
        return self.target == ANSWER_TARGET

    @property
    def needs_task_head(self) -> bool:
        """Whether the model's trained head must run."""
        return self.answers or self.weighting.explains

    @property
    def weighting(self) -> Weighting:
        return WEIGHTINGS[self.weights]

    @property
    def signed_score(self) -> str | None:
        """The score that a text is shaded by."""
        return next((name for name in self.scores if SCORES[name].signed), None)
