"""A run's default name, and the check that a resumed run has the same settings."""

import hashlib
import json
import re
from dataclasses import replace

from attnflow.core.options.settings import Settings
from attnflow.db.runs import RunSpec
from attnflow.errors import RunConflictError
from attnflow.helpers.checks import as_typed
from attnflow.producer.corpus import Corpus
from attnflow.version import MATHS_VERSION


def default_name(corpus: Corpus, settings: Settings) -> str:
    """The same corpus and settings give the same name, so the same command resumes its run."""
    # Options at their defaults are left out, so that a new option renames no run.
    defaults = Settings().to_dict()
    given = settings.to_dict().items()
    chosen = {name: value for name, value in given if value not in (defaults[name], None)}
    identity = json.dumps([corpus.digest, chosen, MATHS_VERSION], sort_keys=True)
    stem = re.sub(r"[^\w.-]+", "_", corpus.stem).strip("-._")[:60] or "corpus"
    return f"{stem}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}"


def check_same_settings(run: RunSpec, settings: Settings) -> None:
    stops = run.settings.stop_tokens
    if differences := run.settings.differences(replace(settings, stop_tokens=stops)):
        raise RunConflictError(
            f"The run {run.name} has {'; '.join(differences)}. Use its settings, or another --name."
        )
    if stops != settings.stop_tokens:
        raise RunConflictError(
            f"The run {run.name} ends its answers at the token ids {as_typed(stops)}, but the "
            f"model's generation_config.json now says {as_typed(settings.stop_tokens)}. Restore "
            "that file, or choose another --name."
        )
