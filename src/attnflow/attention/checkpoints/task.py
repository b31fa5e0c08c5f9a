"""What a model was trained to predict, which is what its gradients explain."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import transformers

from attnflow.attention.checkpoints.embedders import Embedder
from attnflow.core.images.families import IMAGE_MODELS, MATCHING_MODELS
from attnflow.core.options.settings import Settings
from attnflow.core.options.values import FIELD_TARGET
from attnflow.core.text.objective import labels_in
from attnflow.errors import ModelError, SettingsError

CLASSIFIER, MULTI_LABEL, REGRESSION = "classifier", "multi-label", "regression"
TAGGER, EXTRACTIVE_QA, MASKED, CAUSAL = "tagger", "answer", "masked", "causal"
SIMILARITY, MATCHING = "similarity", "image and text"
EMBEDDER = "attnflow_embedder"  # In an embedding model's config: what `read_embedder` found.
_PROBLEMS = {"multi_label_classification": MULTI_LABEL, "regression": REGRESSION}


class Task(NamedTuple):
    kind: str
    network_class: Any
    predictor: str  # as in `Settings`, unless a target names another
    labels: tuple[str, ...] = ()  # of its classes, tags or outputs

    @property
    def pooled(self) -> bool:
        """Whether it makes one prediction for the whole text."""
        return self.kind in (CLASSIFIER, MULTI_LABEL, REGRESSION, MATCHING)

    @property
    def exclusive(self) -> bool:
        """Whether its outputs compete in a softmax."""
        return self.kind not in (MULTI_LABEL, REGRESSION, MATCHING)

    @property
    def predicts_tokens(self) -> bool:
        """Whether it predicts tokens."""
        return self.kind in (MASKED, CAUSAL)

    def class_number(self, label: str, called: str = "--label") -> int:
        """A name counts before a number: a class may be called "1"."""
        for spell in (str, str.casefold):
            if (names := [*map(spell, self.labels)]).count(spell(label)) == 1:
                return names.index(spell(label))
        digits = label.removesuffix(".0")  # pandas writes 1 as 1.0 in a column with gaps.
        if digits.isdecimal() and int(digits[:18]) < len(self.labels):
            return int(digits)
        synonyms = [name.casefold().split(", ") for name in self.labels]  # As ImageNet has.
        if len(found := [n for n, names in enumerate(synonyms) if label.casefold() in names]) == 1:
            return found[0]
        listed = ", ".join(self.labels[:12]) + (", ..." if len(self.labels) > 12 else "")
        raise SettingsError(
            f"{called} is one of {listed}, or a number from 0 to {len(self.labels) - 1}; "
            f"not {label[:60]!r}."
        )


def is_listed_as_decoder(config: Any) -> bool:
    """Whether transformers lists it as a decoder, which predicts from its last token."""
    if config.is_encoder_decoder:
        return False
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        return bool(getattr(config, "is_decoder", False))
    return _language_model(config) is not None


def _language_model(config: Any) -> Any:
    """The class with a next-token head; for a multimodal model, not its text-only class."""
    whole = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    return whole or transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)


def embedder_of(config: Any) -> Embedder | None:
    saved = getattr(config, EMBEDDER, None)
    return Embedder(*saved) if saved else None


def task_of(config: Any) -> Task | None:
    """The task of the head that the checkpoint was saved with; None if unsupported."""
    if config.is_encoder_decoder:
        return None
    if config.model_type in IMAGE_MODELS:
        return _task_of_images(config)
    if embedder := embedder_of(config):
        task = Task(SIMILARITY, transformers.MODEL_MAPPING[type(config)], "all")
        return task if embedder.supported else None
    causal = is_listed_as_decoder(config)
    saved: Sequence[str] = config.architectures or ()

    def saved_as(classes: Any) -> Any:
        found = classes.get(type(config), None)
        return found if found and found.__name__ in saved else None

    def labels() -> tuple[str, ...]:
        return tuple(str(config.id2label[number]) for number in range(config.num_labels))

    if model := saved_as(transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING):
        kind = _PROBLEMS.get(config.problem_type, CLASSIFIER if len(labels()) > 1 else REGRESSION)
        mean = getattr(config, "classifier_pooling", None) == "mean"
        return Task(kind, model, "all" if mean else "last" if causal else "first", labels())
    if model := saved_as(transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING):
        return Task(TAGGER, model, "target", labels())
    if model := saved_as(transformers.MODEL_FOR_QUESTION_ANSWERING_MAPPING):
        return Task(EXTRACTIVE_QA, model, "all")
    masked: Any = transformers.MODEL_FOR_MASKED_LM_MAPPING.get(type(config), None)
    model = _language_model(config) if causal else masked
    # Older checkpoints name no class, or the one for pretraining. Loading checks the weights.
    if model and (not saved or model.__name__ in saved or saved[0].endswith("ForPreTraining")):
        return Task(CAUSAL, model, "last") if causal else Task(MASKED, model, "mask")
    return None


def _task_of_images(config: Any) -> Task | None:
    """Some heads read only the class token. Others pool the patches, or read two tokens."""
    saved, family = next(iter(config.architectures or ()), ""), config.model_type
    if "ForImageClassification" in saved:
        labels = tuple(str(config.id2label[number]) for number in range(config.num_labels))
        kind = _PROBLEMS.get(config.problem_type, CLASSIFIER if len(labels) > 1 else REGRESSION)
        reads_first = family in ("vit", "deit") and not saved.endswith("WithTeacher")
        return Task(kind, getattr(transformers, saved), "first" if reads_first else "all", labels)
    if family in MATCHING_MODELS:
        predictor = "first" if family == "clip" else "all"
        return Task(MATCHING, transformers.MODEL_MAPPING[type(config)], predictor)
    return None


def seq2seq_task(config: Any) -> Task | None:
    """The task of an encoder-decoder that is given an answer."""
    model = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING.get(type(config), None)
    return Task(CAUSAL, model, "target") if model else None


def require_generating(task: Task | None, name: str) -> Task:
    if task is None or task.kind != CAUSAL:
        raise ModelError(
            f"{name} cannot write an answer; choose a causal language model, or an "
            "encoder-decoder with as many heads on both sides."
        )
    return task


def require_task(task: Task | None, name: str) -> Task:
    if task is None:
        raise ModelError(
            f"{name} has no trained head whose prediction can be explained; choose a model for "
            "classes, tags, scores or extractive answers, a masked or causal language model, an "
            "image classifier, CLIP or SigLIP, or a "
            "sentence-transformers model with mean, first-token or last-token pooling. "
            "An encoder-decoder needs --generate, or an answer. For the flows of plain attention, "
            "leave out --preset and --weights."
        )
    return task


def fit_to_task(settings: Settings, task: Task) -> Settings:
    """Set the positions that the model predicts from, and give labels their class names."""
    settings = settings.predicting_from(task.predictor)
    if task.kind == TAGGER and settings.target == "all":
        raise SettingsError(
            f"{settings.model} tags every word; say which to explain, with --word in `show`, "
            "--target-field for a corpus, or --target N for a position."
        )
    if task.kind == SIMILARITY and (settings.label or settings.versus or settings.chat):
        raise SettingsError(
            f"{settings.model} gives a pair's similarity; leave out --label, --versus and --chat."
        )
    if task.pooled:
        _check_pooling(settings, task)
    at_target = settings.target != "all" and (task.predicts_tokens or task.kind == TAGGER)
    named = {"label": settings.label, "versus": settings.versus}
    for option, label in named.items():
        if label is not None and task.labels and labels_in(label) == [label]:
            name = task.labels[task.class_number(label, f"--{option}")]
            named[option] = name if task.labels.count(name) == 1 else label
    return settings.with_options(predictor="target" if at_target else task.predictor, **named)


def tested_prediction(settings: Settings, task: Task) -> Settings:
    """The settings that say which prediction a knockout tests. Flows of plain attention are tied to
    no label, so they are tested on the model's own prediction.
    """
    if settings.weighting.explains:
        return settings
    if task.kind in (TAGGER, EXTRACTIVE_QA, SIMILARITY, MATCHING):
        raise SettingsError(
            f"These flows do not say which prediction of {settings.model} is meant; make them "
            "with --preset explain."
        )
    at_target = task.predicts_tokens and settings.target not in ("all", "first", "last")
    return replace(settings, predictor="target" if at_target else task.predictor)


def _check_pooling(settings: Settings, task: Task) -> None:
    if task.predictor == "first" and settings.drops:
        raise SettingsError(
            f"{settings.model} predicts from its first token, which --drop {settings.drop} "
            "removes; leave out --drop."
        )
    elsewhere = settings.target == "last" or (
        isinstance(settings.target, int) and settings.target > 0
    )
    elsewhere |= settings.target == FIELD_TARGET and settings.weighting.conserved
    if not settings.residual and (
        elsewhere if task.predictor == "first" else settings.target == "first"
    ):
        aim = "a target word" if settings.target == FIELD_TARGET else f"--target {settings.target}"
        raise SettingsError(
            f"{settings.model} predicts from its {task.predictor} token, so no gradient reaches "
            f"{aim}; leave it out"
            + ("." if settings.weighting.conserved else ", or add a --residual.")
        )
