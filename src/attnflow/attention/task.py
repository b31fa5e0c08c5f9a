"""What a model was trained to predict, which is what its gradients explain."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import transformers

from attnflow.core.settings import Settings
from attnflow.errors import ModelError, SettingsError

CLASSIFIER, MASKED, CAUSAL = "classifier", "masked", "causal"
_SINGLE_LABEL = "single_label_classification"


class Task(NamedTuple):
    kind: str
    network_class: Any
    predictor: str  # as in `Settings`, unless a target names another
    labels: tuple[str, ...]  # a classifier's

    def class_number(self, label: str) -> int:
        """A name counts before a number: a class may be called "1"."""
        if self.labels.count(label) == 1:
            return self.labels.index(label)
        if label.isdecimal() and int(label) < len(self.labels):
            return int(label)
        listed = ", ".join(self.labels[:12]) + (", ..." if len(self.labels) > 12 else "")
        raise SettingsError(
            f"--label is one of {listed}, or a number from 0 to {len(self.labels) - 1}; "
            f"not {label!r}."
        )


def is_listed_as_decoder(config: Any) -> bool:
    """Such a model predicts from its last token, whatever it attends to."""
    if config.is_encoder_decoder:
        return False
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        return bool(getattr(config, "is_decoder", False))
    return _language_model(config) is not None


def _language_model(config: Any) -> Any:
    """The class with a head for the next token. A multimodal one may also have one for text."""
    whole = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    return whole or transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)


def task_of(config: Any) -> Task | None:
    """The head that a checkpoint says it was saved with, if it is one that we can explain."""
    if config.is_encoder_decoder:
        return None
    causal = is_listed_as_decoder(config)
    saved: Sequence[str] = config.architectures or ()
    classifier: Any = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(type(config), None)
    if classifier and classifier.__name__ in saved:
        # A regression, or a set of independent labels, has no one class to set against the rest.
        if config.num_labels < 2 or config.problem_type not in (None, _SINGLE_LABEL):
            return None
        labels = tuple(str(config.id2label[number]) for number in range(config.num_labels))
        pooled = getattr(config, "classifier_pooling", None) == "mean"
        return Task(
            CLASSIFIER, classifier, "all" if pooled else "last" if causal else "first", labels
        )
    masked: Any = transformers.MODEL_FOR_MASKED_LM_MAPPING.get(type(config), None)
    model = _language_model(config) if causal else masked
    # Older checkpoints name no class, or the one for pretraining. Loading checks the weights.
    if model and (not saved or model.__name__ in saved or saved[0].endswith("ForPreTraining")):
        return Task(CAUSAL, model, "last", ()) if causal else Task(MASKED, model, "mask", ())
    return None


def require_task(task: Task | None, name: str) -> Task:
    if task is None:
        raise ModelError(
            f"{name} has no trained head that gradients can explain; choose a single-label "
            "classifier or a masked or causal language model, and no encoder-decoder."
        )
    return task


def fit_to_task(settings: Settings, task: Task) -> Settings:
    """Settle where the prediction is made, and spell a named class in one way."""
    settings = settings.predicting_from(task.predictor)
    if task.kind != CLASSIFIER:
        if settings.label is not None:
            raise SettingsError(
                f"{settings.model} is a language model, and has no classes; leave out --label."
            )
        return settings.with_options(
            predictor=task.predictor if settings.target == "all" else "target"
        )
    if task.predictor == "first" and settings.drop != "none":
        raise SettingsError(
            f"{settings.model} predicts from its first token, which --drop {settings.drop} "
            "removes; leave out --drop."
        )
    elsewhere = settings.target == "last" or (
        isinstance(settings.target, int) and settings.target > 0
    )
    if not settings.residual and (
        elsewhere if task.predictor == "first" else settings.target == "first"
    ):
        raise SettingsError(
            f"{settings.model} predicts from its {task.predictor} token, so no gradient reaches "
            f"--target {settings.target}; leave it out, or add a --residual."
        )
    label = settings.label
    if label is not None and task.labels.count(name := task.labels[task.class_number(label)]) == 1:
        label = name
    return settings.with_options(predictor=task.predictor, label=label)
