"""Options drawn at random, and what the manual says of their combinations.

Add each new option to the end of a draw, so that the seeds that found a fault keep their others.
"""

from attnflow.core.options.scores import SCORES
from support import reference
from support.models import enlarge_logits

CAUSAL = "AutoModelForCausalLM"
MODELS = {
    "classifier": {"family": "bert", "task": "AutoModelForSequenceClassification", "num_labels": 3},
    "large logits": {"family": "gpt2", "task": CAUSAL, "edit": enlarge_logits},
    "llama": {"family": "llama", "task": CAUSAL},
    "sliding window": {"family": "sliding", "task": CAUSAL},
    "hybrid": {"family": "lfm2", "task": CAUSAL},
    "translator": {"family": "t5", "task": "AutoModelForSeq2SeqLM", "num_decoder_layers": 2}
    | {"decoder_start_token_id": 1},
}
# Without special tokens, the first three have one token and the next two have two.
TEXTS = ["Hi", "Dogs", "The", "Dogs bark", "The cat", "Birds sing.", "The mat sat on the cat."]
TEXTS += ["cat purrs", "A longer sentence, with words"]


def draw(rng):
    """Mostly options that fit together, since a refusal tests little. Now and then, any."""

    def sometimes(chance, fits=True):
        return rng.random() < (chance if fits else 0.02)

    model = rng.choice(list(MODELS))
    decoder, translator = MODELS[model]["task"] == CAUSAL, model == "translator"
    answers = sometimes(0.8 if translator else 0.4, decoder or translator)
    weights = "attention"
    if sometimes(0.75, answers or not translator):
        weights = rng.choice(["gradient", "signed", "relevance", "relevance"])
    explains, relevance = weights != "attention", weights == "relevance"
    backwards = sometimes(0.15, not (answers or relevance))
    options = {
        "weights": weights,
        "heads": rng.choice(["each", "mean", "joint", "1,3"]),
        "direction": "query-to-key" if backwards else "key-to-query",
        "drop": rng.choice(["special", "first"])
        if sometimes(0.4, decoder or translator or not explains)
        else "none",
        "residual": rng.choice([0.25, 0.5, 1.0]) if sometimes(0.5, not relevance) else 0.0,
        "special_tokens": not sometimes(0.4),
        "chat": decoder and sometimes(0.25),
        "start_token": sometimes(0.3, decoder),
        "store": rng.choice(["tokens", "edges"]),
    }
    if answers:
        options |= rng.choice([{"generate": rng.randint(1, 3)}, {"answer": rng.choice(TEXTS[:5])}])
    else:
        aims = ["first", "last", 1] if decoder or not explains else ["first"]
        options["target"] = rng.choice(aims) if sometimes(0.6, not backwards) else "all"
        labels = ["mat", "sat", "purr", "Dogs bark"] if decoder else [0, 1, 2]
        for name, label in zip(("label", "versus"), rng.sample(labels, 2), strict=True):
            if sometimes(0.4, explains and not options["chat"]) and not options["chat"]:
                options[name] = label
        if sometimes(0.2) and not (options["chat"] or options.keys() & {"label", "versus"}):
            options["max_tokens"] = 5
    options["scores"] = _some_scores(rng, _fitting_scores(weights, backwards, decoder))
    texts = rng.sample(TEXTS[:3], 1) + rng.sample(TEXTS[3:5], 1) + rng.sample(TEXTS[5:], 2)
    if sometimes(0.5):
        options["spans"] = "messages" if options["chat"] else "sentences"
    for name in ("start_token", "drop"):
        if options[name] in (False, "none") and sometimes(0.5):
            options[name] = None
    if sometimes(0.3):
        options["store"] = "heads"
    if sometimes(0.3, options["heads"] != "joint"):
        _solve_by_dinic(options)
    if "label" in options and options.get("target") != "first" and options.get("target") != 1:
        if decoder and sometimes(0.3):
            ids = dict(zip(("label", "versus"), rng.sample(range(5, 200), 2), strict=True))
            options |= {name: ids[name] for name in ids if name in options} | {"label_ids": True}
        elif sometimes(0.5):
            others = ["cat", "on"] if decoder else [0, 1, 2]
            options["label"] = [each for each in others if each != options.get("versus")][:2]
    store = rng.choice(["sqlite", "sqlite", "postgres"])
    if options["store"] == "tokens" and sometimes(0.4):
        options["store"] = "inputs"
    return model, options, texts, "files" if sometimes(0.15) else store


def conflicts(model, options):
    """Whether the manual says that these options are refused."""
    decoder, translator = MODELS[model]["task"] == CAUSAL, model == "translator"
    options = reference.with_defaults(options, decoder)
    weights, target, drop = options["weights"], options.get("target"), options["drop"]
    explains, answers = weights != "attention", target is None
    backwards = options["direction"] == "query-to-key"
    special_ends = {"first", "last"} if options["special_tokens"] and not decoder else set()
    special_ends |= {"first"} if options["start_token"] else set()
    return any(
        [
            options["start_token"] and not decoder,
            answers and not (decoder or translator),
            explains and translator and not answers,
            not explains and options.keys() & {"label", "versus"},
            backwards and (target != "all" or weights == "relevance"),
            options["residual"] and weights == "relevance",
            drop == "first" and target == "first",
            drop == "special" and target in special_ends,
            drop != "none" and explains and model == "classifier",
            options.get("solver") == "dinic" and options["heads"] == "joint",
        ]
    )


def has_networks_of_spans(model, options):
    by_position = any(SCORES[name].needs_decoder for name in options["scores"])
    two_sided = model == "translator" and "target" not in options
    fits = options["weights"] in ("attention", "relevance") and not (by_position or two_sided)
    return fits and "spans" in options


def draw_with_images(rng, model):
    """Options that fit together, for the image model "vit" or the vision-language model "llava"."""
    prompted = model == "llava"
    weights = rng.choice(["attention", "relevance", *([] if prompted else ["gradient", "signed"])])
    options = {
        "weights": weights,
        "heads": rng.choice(["each", "mean", "joint", "1"]),
        "direction": "key-to-query",
        "drop": "none",
        "residual": 0.0 if weights == "relevance" else rng.choice([0.0, 0.5]),
        "store": rng.choice(["heads", "inputs", "tokens", "edges"]),
    }
    if prompted:
        options["drop"] = rng.choice(["none", "first", "special"])
        options |= rng.choice([{"generate": 2}, {"answer": "Dogs bark"}, {"target": "last"}])
        if "target" in options and options["drop"] == "special":  # The template ends the prompt.
            options["drop"] = "first"
        if rng.random() < 0.5:
            options["spans"] = "sentences"
    elif weights == "attention":
        options["drop"] = rng.choice(["none", "special"])
        options["target"] = rng.choice(["all", "last", 5])
        if options["target"] == "all" and rng.random() < 0.5:
            options["direction"] = "query-to-key"
    else:
        options["target"] = "first"
        for name, label in zip(("label", "versus"), rng.sample(range(3), 2), strict=True):
            if rng.random() < 0.5:
                options[name] = label
    fitting = _fitting_scores(weights, options["direction"] == "query-to-key", prompted)
    options["scores"] = _some_scores(rng, fitting)
    if options["heads"] != "joint" and rng.random() < 0.25:
        _solve_by_dinic(options)
    return options, rng.choice(["sqlite", "sqlite", "postgres", "files"])


def _fitting_scores(weights, backwards, decoder):
    return [
        name
        for name, score in SCORES.items()
        if score.weights in (None, weights)
        and not (score.needs_keys_first and backwards)
        and not score.needs_patches
        and (decoder or not score.needs_decoder)
    ]


def _some_scores(rng, fitting):
    own = [name for name in fitting if SCORES[name].weights]
    return sorted({*own, *rng.sample(fitting, 2)})


def _solve_by_dinic(options):
    options["solver"] = "dinic"
    options["scores"] = [n for n in options["scores"] if not SCORES[n].needs_closest_flow]
