"""The combinations of options that are refused, each with the reason and the fix."""

from typing import Any

from attnflow.core.options.options import Options
from attnflow.core.options.scores import DEFAULT_SAMPLES, SCORES
from attnflow.errors import SettingsError
from attnflow.helpers.checks import flag


def require_explaining(options: Options, **given: Any) -> None:
    """Refuse options that say what to explain, if nothing is explained."""
    for name, value in given.items():
        if value is not None and not options.weighting.explains:
            raise SettingsError(
                f"{flag(name)} says what to explain; add --preset explain, or --weights gradient."
            )


def check_together(options: Options) -> None:
    _check_scores(options)
    _check_explaining(options)
    _check_answers(options)
    _check_spans(options)
    if not options.keys_first and options.target != "all":
        raise SettingsError(
            "Query-to-key flow ends at the last layer's keys, where a target means nothing; "
            "use --target all or --direction key-to-query."
        )
    if options.drop == "first" and options.target in ("first", 0):
        raise SettingsError("--drop first removes the target; choose another --target.")
    if options.template_option and not options.chat:
        raise SettingsError("--template-option is for the chat template; add --chat.")
    if options.joint and options.solver != "closest":
        raise SettingsError(
            "Only the closest flow says how parallel heads share an edge; leave out --solver, "
            "or use --heads mean."
        )
    if options.top_edges is not None and options.store != "edges":
        raise SettingsError("--top-edges stores edges; leave out --store, or use --store edges.")


def _check_explaining(options: Options) -> None:
    require_explaining(options, label=options.label, versus=options.versus)
    if options.label is not None and options.label == options.versus:
        raise SettingsError(f"--label and --versus are both {options.label!r}; change either.")
    if options.weighting.conserved and options.residual:
        raise SettingsError("Relevance has the residual's true share; leave out --residual.")
    if options.weighting.conserved and not options.keys_first:
        raise SettingsError(
            "Relevance flows from the input to the prediction; use --direction key-to-query."
        )


def _check_answers(options: Options) -> None:
    if options.generate and options.answer:
        raise SettingsError("Give --generate, or --answer, but not both.")
    if (options.generate or options.answer) and not options.answers:
        raise SettingsError("With an answer, the answer is the target; give no other target.")
    if options.answers and (options.label or options.versus):
        raise SettingsError("The answer is what is explained; leave out --label and --versus.")
    if options.answers and not options.keys_first:
        raise SettingsError("Flow runs from a prompt to its answer; use key-to-query.")
    if options.target_lang and not options.answers:
        raise SettingsError("--target-lang needs an answer; give one, or --generate N.")
    if options.top_scores and not (options.answers and options.scores):
        raise SettingsError(
            "--top-scores is for an answer's scores; give --generate or an answer, and a "
            "preset with scores, such as explain."
        )


def _check_spans(options: Options) -> None:
    if options.spans == "messages" and not options.chat:
        raise SettingsError("--spans messages divides a conversation; add --chat.")
    if options.nodes == "tokens":
        return
    if options.weights not in ("attention", "relevance"):
        raise SettingsError(
            "--nodes spans takes --weights attention or relevance. To read other scores by "
            "span, give only --spans."
        )
    if options.top_scores:
        raise SettingsError("--top-scores is for tokens and words; leave it out with spans.")
    if corrected := [name for name in options.scores if SCORES[name].needs_decoder]:
        raise SettingsError(
            f"The score {corrected[0]} corrects for a token's position; use --nodes tokens."
        )


def _check_scores(options: Options) -> None:
    for score in options.scores:
        if SCORES[score].needs_keys_first and not options.keys_first:
            raise SettingsError(
                f"The score {score} follows information from the input, which query-to-key "
                "edges do not; use --direction key-to-query, or other --scores."
            )
        if (needed := SCORES[score].weights or options.weights) != options.weights:
            raise SettingsError(
                f"The score {score} needs --weights {needed}; use that, or other --scores."
            )
        if SCORES[score].needs_closest_flow and options.solver != "closest":
            raise SettingsError(
                f"The score {score} is defined on the closest flow; leave out --solver, or "
                "choose other --scores."
            )
    if options.samples != DEFAULT_SAMPLES and "shapley" not in options.scores:
        raise SettingsError("--samples is for Shapley values; add --scores shapley.")
