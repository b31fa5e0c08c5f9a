"""The paper's case study, on its sentence and then on a corpus: does flow concentrate attention?

    python examples/case_study.py CORPUS FOLDER

Writes the pictures, a report and the database into FOLDER, and prints a Markdown table.
"""

import sys
from itertools import product
from pathlib import Path

import attnflow

SENTENCE = "Isabel is pretty cool!"


def main(corpus: str, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for solver in ("closest", "dinic"):
        attnflow.analyze(SENTENCE, preset="paper", solver=solver).plot(
            folder / f"isabel-{solver}.png"
        )

    print(
        "| Direction | Solver | Chains with flow more concentrated, by layer | Mean fall in "
        "entropy, nats |"
    )
    print("|---|---|---|---|")
    for direction, solver in product(("query-to-key", "key-to-query"), ("dinic", "closest")):
        default = (direction, solver) == ("key-to-query", "closest")
        options = {
            "direction": direction,
            "solver": solver,
            "store": "tokens" if default else "heads",
        }
        run = attnflow.run(corpus, folder / "flows.db", **options)
        layers = run.to_pandas("layer_flows")
        fall = layers.attention_entropy - layers.flow_entropy
        parts = ", ".join(f"{part:.0%}" for part in (fall > 0).groupby(layers.layer).mean())
        print(f"| {direction} | {solver} | {parts} | {fall.mean():+.2f} |", flush=True)
    run.report(folder / "report.html")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
