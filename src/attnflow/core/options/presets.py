"""Each `--preset`, as the options that it stands for."""

from typing import Any

from attnflow.core.options.values import END_TARGET

PRESETS: dict[str, dict[str, Any]] = {
    "heads": {},
    "paper": {"direction": "query-to-key"},
    "abnar": {
        "heads": "mean",
        "residual": 0.5,
        "target": END_TARGET,
        "scores": ("pair-flow", "rollout"),
    },
    "gradient": {"heads": "mean", "weights": "gradient", "scores": ("gradient-flow",)},
    "signed": {
        "heads": "mean",
        "weights": "signed",
        "residual": 0.5,
        "scores": ("net-flow", "net-attention"),
    },
    "explain": {"heads": "mean", "weights": "relevance", "scores": ("relevance", "relevance-flow")},
}
PRESETS["cite"] = PRESETS["explain"] | {"nodes": "spans"}
