"""What figures and pages show of images, and what they say about it."""

import base64
import io
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import attnflow
from attnflow.core.images.cells import CELL
from attnflow.core.images.picture import Picture
from attnflow.figures.answers import AnswerPanel
from attnflow.figures.images.of_sentence import ImagePanel
from attnflow.figures.images.overlay import ImageMap
from attnflow.figures.pages import answers
from support.explorer import Site, assert_sql_gives
from support.images import photo


def write_photos(*names):
    Path("photos").mkdir()
    for seed, name in enumerate(names or ("a.png", "b.png")):
        photo(seed).save(Path("photos", name))
    return "photos"


def plain_map(scores):
    """Of ten by ten cells on grey. Returns it, and each cell's colour from 0 to the deepest, 1."""
    Image.new("RGB", (100, 100), "grey").save("grey.png")
    places = [(x, y, x + 10, y + 10) for y in range(0, 100, 10) for x in range(0, 100, 10)]
    cells = np.array([(0, 0, n, *place) for n, place in enumerate(places)], CELL)
    pictures = [Picture.of(Path("grey.png"))]

    def tints(shown):
        pixels = np.asarray(shown.draw(0, 100), float)[5::10, 5::10]
        return (pixels[..., 2] - pixels[..., 1]).ravel()

    shown = ImageMap(pictures, cells, scores, explains=False)
    return shown, tints(shown) / tints(shown._replace(scores=np.eye(100)[0]))[0]


def test_a_map_of_plain_attention_uses_its_colours_despite_a_floor_and_a_peak():
    shown, depths = plain_map(np.array([*np.linspace(5, 6, 99), 50]))
    np.testing.assert_allclose(depths, [*np.zeros(50), *np.linspace(0, 1, 49), 1], atol=0.04)
    assert "above the median" in shown.key() and "range from 5 to 50." in shown.key()


def test_a_map_of_a_few_cells_keeps_their_proportions():
    _, depths = plain_map(np.array([0.8, 0.2, *np.zeros(98)]))
    np.testing.assert_allclose(depths, [1, 0.25, *np.zeros(98)], atol=0.03)


@pytest.mark.parametrize("score", [0, 0.3])
def test_a_map_of_equal_scores_has_no_colour(score):
    shown, depths = plain_map(np.full(100, score))
    assert not depths.any() and shown.key() == f"Every cell has the score {score}."


def test_a_map_of_one_chain_names_it(seeing):
    found = attnflow.analyze(model=seeing("dinov2"), image=photo())
    assert ImagePanel.of(found, 1, 14).titles == ["", "saliency in chain 1"]
    assert "saliency in chain 0" in found._repr_html_()


def test_a_run_without_sinks_says_so_and_draws_no_chart(seeing):
    attnflow.run(write_photos(), model=seeing("dinov2"), name="r")
    sections = Site("attnflow.db").sections("run?run=r")
    sinks, key = sections["sinks"], sections["images"].note
    assert sinks.picture is None and sinks.empty == "No patch is a sink in 2 images."
    assert "above the median" in key and "hatched" in key and "sink" not in key


@pytest.mark.parametrize(
    ("name", "advised"), [("dinov2", []), ("vit", ["--preset"]), ("clip", ["--preset", "--label"])]
)
def test_a_run_advises_only_what_its_model_takes(name, advised, seeing, cli):
    said = cli("run", write_photos(), "--model", seeing(name), "--name", "r").err
    assert ("--preset explain" in said) == bool(advised)
    assert re.findall(r"--\w+", " ".join(Site("attnflow.db").page("run?run=r").lines)) == advised


def test_only_a_model_that_reads_text_offers_to_try_one(seeing):
    attnflow.run(write_photos(), model=seeing("vit"), name="vit")
    attnflow.run("photos", model=seeing("llava"), prompt="The cat?", name="llava")
    site = Site("attnflow.db")
    listing = site.text("sentences?run=vit")
    assert "Try a text" not in listing + site.text("sentence?run=vit&sentence=9", 400)
    assert "Exact word" not in listing and "show --image" in site.text("try?run=vit", 400)
    assert "Try a text" in site.text("run?run=llava")
    assert "network" in site.sections("try?run=llava&text=Dogs")


def test_each_answer_stands_beside_its_own_photo(seeing, monkeypatch):
    for colour in ("red", "blue"):
        Image.new("RGB", (60, 40), colour).save(f"{colour}.png")
    rows = [{"text": "The cat?", "image": f"{colour}.png"} for colour in ("red", "blue")]
    run = attnflow.run(rows, model=seeing("llava"), preset="cite", generate=2, name="r")

    def strongest_channels():
        run.report("r.html")
        table = re.search('id="answers".*?</table>', Path("r.html").read_text(), re.DOTALL)[0]
        images = (io.BytesIO(base64.b64decode(x)) for x in re.findall('base64,([^"]*)', table))
        return [np.argmax(Image.open(each).getpixel((9, 9))) for each in images]

    assert strongest_channels() == [0, 2]
    cited = "".join(row[-1] for row in Site("attnflow.db").sections("run?run=r")["answers"].rows)
    assert "[image red.png]" in cited and "[image 0]" not in cited
    monkeypatch.setattr(answers, "_WITH_IMAGES", 1)
    assert strongest_channels() == [0] and "have their images" in Path("r.html").read_text()


def test_an_image_has_the_name_that_the_text_gives_it(seeing):
    paths = ["dog.png", "a-very-long-name-1.png"]
    for seed, path in enumerate(paths):
        photo(seed).save(path)
    names = ["[image dog.png]", "[image …ame-1.png]"]
    options = {"model": seeing("llava"), "preset": "explain", "generate": 2}
    found = attnflow.analyze("The cat?", image=paths, **options)
    assert [label for label in found.labels if "image" in label] == names
    assert AnswerPanel.of(found, 0).columns[:2] == names
    attnflow.run([{"text": "The cat?", "images": paths}], name="r", **options)
    sections = Site("attnflow.db").sections("sentence?run=r&model=1")
    assert names[0] in sections["network"].svg() and names[1] in sections["beside"].svg()
    for section in sections.values():
        shown = section.note + str(section.html or (section.picture and section.svg()))
        assert not re.search(r"\[image \d\]|<image>|&lt;image&gt;", shown), section.name


def test_a_words_title_gives_the_end_of_its_scale_even_if_that_is_blue(seeing):
    options = {"image": photo(), "preset": "explain", "answer": "Dogs bark at the cat"}
    panel = ImagePanel.of(attnflow.analyze("The cat?", seeing("llava"), **options), 0, 14)
    assert any(-shown.scores.min() > shown.scores.max() for shown in panel.maps[2:])
    for shown, title in zip(panel.maps[2:], panel.titles[2:], strict=True):
        assert title.endswith(f"(deepest: {abs(shown.scores).max():.2g})")


def test_the_list_gives_a_failed_images_reason(db, seeing):
    Path(write_photos(), "c.png").write_text("no image")
    attnflow.run("photos", db, model=seeing("vit"), name="r")
    site = Site(db)
    listed = site.sections("sentences?run=r")["sentences"]
    *done, failed = (row[listed.columns.index("error")] for row in listed.rows)
    assert done == [None, None] and "c.png" in failed and not listed.folded
    assert_sql_gives(db, listed, listed.columns.index("error") + 1)
    assert "error" not in site.sections("sentences?run=r&state=done")["sentences"].columns


def test_one_image_has_no_intervals(cli, seeing):
    folder, model = write_photos("a.png"), seeing("vit")
    said = cli("evaluate", folder, "--model", model, "--methods", "centre").err
    assert "The values of one image" in said and "95%" not in said
    assert "95%" not in attnflow.evaluate(folder, model, methods="centre")._repr_html_()
    attnflow.run(folder, model=model, preset="explain", name="r")
    assert "95%" not in cli("knockout", "r").err + Site("attnflow.db").page("run?run=r").lines[0]
    photo(1).save("photos/b.png")
    assert (
        "Means of 2 images, with 95%"
        in attnflow.evaluate(folder, model, methods="centre").summary()
    )


def test_a_caption_has_the_sentence_its_file_and_what_is_explained(seeing):
    folder = write_photos("a&b.png", "c.png")
    attnflow.run(folder, model=seeing("vit"), preset="explain", label="dog", name="vit")
    attnflow.run(folder, model=seeing("siglip"), preset="explain", label="A cat", name="siglip")
    options = {"prompt": "The cat?", "preset": "explain", "generate": 1}
    attnflow.run(folder, model=seeing("llava"), name="llava", **options)
    site = Site("attnflow.db")

    def captions(run):
        return re.findall("<bdi[^>]*>(.*?)</bdi>", site.sections(f"run?run={run}")["images"].html)

    assert captions("vit") == ["0: a&amp;b.png", "dog", "1: c.png", "dog"]
    assert captions("siglip") == ["0: a&amp;b.png", "A cat", "1: c.png", "A cat"]
    assert captions("llava")[1].endswith("[cut off]")
    assert "hatched" not in site.sections("run?run=vit")["images"].note


def test_images_are_compared_by_their_flow_and_not_as_one_word(seeing):
    write_photos()
    a, b = (attnflow.run("photos", model=seeing(name), name=name) for name in ("vit", "deit"))
    found = attnflow.compare(a, b)
    mine, theirs = (run.to_pandas("head_flows").groupby("sentence").max_flow for run in (a, b))
    changes = sorted(abs(theirs.mean() / 18 - mine.mean() / 17), reverse=True)
    assert [row["change"] for row in found.sentences] == pytest.approx(changes, abs=1e-6)
    notes = " ".join(found.notes)
    assert not found.words and "17 tokens in A and 18 in B" in notes and "words" not in notes
    pair = Site("attnflow.db").sections("pair?run=vit&other=deit")
    assert pair["a"].note.startswith("Shaded by: saliency, Chain: 0.")
