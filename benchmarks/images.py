"""python -m benchmarks.images TEST FOLDER

FOLDER holds photos and a `metadata.jsonl`, whose field `mask` is the path of each object's mask.

  maps       ViT's maps beside their rivals, on every second photo
  occlusion  the same with occlusion, on every tenth photo
  sinks      how much of the minimum cut lies at ViT's sinks
  time       an explained photo, in passes of the bare model
  objects    whether SmolVLM's top cell for the field `object` lies on that object
  memory     SmolVLM's peak memory, as an image is cut into more tiles
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

import attnflow
from attnflow.core.images.cells import corners
from attnflow.evaluation.images import IMAGE_RANKINGS, read_mask
from attnflow.helpers.intervals import Estimate
from benchmarks.common import race, report
from benchmarks.processes import scratch

_VIT, _SMOLVLM = "google/vit-base-patch16-224", "HuggingFaceTB/SmolVLM-256M-Instruct"
_PROMPT, _OPENING = "Describe the image.", "In this image I can see a "
Photo = dict[str, Any]


def read_photos(folder: Path) -> list[Photo]:
    rows = map(json.loads, (folder / "metadata.jsonl").read_text("utf-8").splitlines())
    return [
        row | {"image": str(folder / row.pop("file_name")), "mask": str(folder / row["mask"])}
        for row in rows
    ]


def maps(photos: list[Photo]) -> None:
    quick = [name for name in IMAGE_RANKINGS if name != "occlusion"]
    _report_maps("Every second photo", photos[1::2], quick)


def occlusion(photos: list[Photo]) -> None:
    _report_maps("With occlusion", photos[1::10], ["gradient-rollout", "saliency", "occlusion"])


def _report_maps(title: str, photos: list[Photo], methods: list[str]) -> None:
    found = attnflow.evaluate(photos, _VIT, methods=methods, evidence_field="mask")
    rows = [(row["method"], row) for row in found.to_list()]
    rivals = [name for name in methods if name.startswith(("gradient", "node", "occlusion"))]
    for rival in rivals:
        rows.append((f"saliency less {rival}", found.to_list(rival)[methods.index("saliency")]))
    cells = [[name, *(str(Estimate.in_row(row, m)) for m in found.names)] for name, row in rows]
    report(f"{title}: {len(found.sentences)} photos", ["map", *found.names], cells)


def sinks(photos: list[Photo]) -> None:
    with scratch() as folder:
        scores = attnflow.run(photos[1::10], folder / "a.db", model=_VIT).to_pandas("image_scores")
    by_cell = scores.pivot_table("score", ["sentence", "cell"], "method")
    by_cell["found"] = by_cell["sink"] * by_cell["cut-share"]
    totals = by_cell.groupby("sentence").sum()
    shares = totals["sink"] / by_cell.groupby("sentence").size(), totals.found / totals["cut-share"]
    columns = ["photos", "sinks' share of the patches", "their share of the patches' cut"]
    report("Sinks", columns, [[len(totals), *(str(Estimate.of(np.array(s))) for s in shares)]])


def time(photos: list[Photo]) -> None:
    """The model's loading is left out, as the difference between a long run and a short one."""
    model = transformers.AutoModelForImageClassification.from_pretrained(_VIT).requires_grad_(False)
    pixels, few, more = torch.rand(4, 3, 224, 224, requires_grad=True), 4, 24

    def bare() -> None:
        for _ in range(more // len(pixels)):
            model(pixels).logits[:, 0].sum().backward()

    def run(count: int) -> None:
        with scratch() as folder:
            done = attnflow.run(photos[:count], folder / "a.db", model=_VIT, preset="explain")
            assert done.status().done == count

    runners = {"bare": bare, "few": lambda: run(few), "more": lambda: run(few + more)}
    passes, short, long = (seconds / more for seconds in race(runners, rounds=2).values())
    columns = ["forward and backward, s", "explained and stored, s", "ratio"]
    report("A photo", columns, [[passes, long - short, (long - short) / passes]])


def objects(photos: list[Photo]) -> None:
    hits = [_top_cells_on_object(photo) for photo in photos]
    halves = {"even rows": hits[::2], "odd rows": hits[1::2], "all": hits}
    rows = [
        [name, *(str(Estimate.of(np.array([h[name] for h in half]))) for half in halves.values())]
        for name in hits[0]
    ]
    report(f"Over a tenth of the top cell is the object: {len(hits)}", ["map", *halves], rows)


def _top_cells_on_object(photo: Photo) -> dict[str, float]:
    found = attnflow.analyze(
        _PROMPT,
        _SMOLVLM,
        image=photo["image"],
        answer=_OPENING + photo["object"],
        preset="explain",
        processor_option="do_image_splitting=false",
    )
    mask, boxes = read_mask(photo["mask"], found.images[0]), corners(found.cells).round()
    on = np.array([mask[y0:y1, x0:x1].mean() > 0.1 for x0, y0, x1, y1 in boxes.astype(int)])
    off_centre = np.hypot(*((boxes[:, :2] + boxes[:, 2:]) / mask.shape[::-1] - 1).T)
    scores = found.answer_image_scores["saliency"][len(_OPENING.split())]
    hits = {"chance": on.mean(), "centre": on[off_centre.argmin()], "saliency": on[scores.argmax()]}
    return {name: float(hit) for name, hit in hits.items()}


def memory(photos: list[Photo]) -> None:
    rows = []
    for edge in (512, 1024, 1536, 2048):
        with scratch() as folder:
            Image.open(photos[0]["image"]).resize((edge, edge)).save(folder / "a.png")
            command = [sys.executable, "-m", "benchmarks.timed", sys.executable, "-m", "attnflow"]
            command += ["show", _PROMPT, "--image", str(folder / "a.png"), "--model", _SMOLVLM]
            command += ["--preset", "explain", "--answer", "A photo."]
            command += ["--processor-option", f'size={{"longest_edge": {edge}}}']
            printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        tiles = (edge // 512) ** 2 + (edge > 512)
        rows.append([tiles, *map(float, printed.split()[-2:])])
    report("An explained answer about one image", ["tiles", "s", "MiB"], rows)


if __name__ == "__main__":
    tests = {each.__name__: each for each in (maps, occlusion, sinks, time, objects, memory)}
    if len(sys.argv) != 3 or sys.argv[1] not in tests:
        sys.exit(__doc__)
    tests[sys.argv[1]](read_photos(Path(sys.argv[2]).resolve()))
