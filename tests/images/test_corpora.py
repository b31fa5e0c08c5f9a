"""Corpora of images: how they are read and stored, and what pages show of them."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

import attnflow
from attnflow.core.images.picture import Picture
from attnflow.producer.corpus import open_corpus
from attnflow.producer.options import Reading
from support.explorer import Site
from support.images import photo


def write_folder(names=("cats/a.png", "cats/b.PNG", "dogs/a.png")):
    for seed, name in enumerate(names):
        (path := Path("photos", name)).parent.mkdir(parents=True, exist_ok=True)
        photo(seed).save(path, "png")
    return [Path("photos", name) for name in names]


def scores_of(run, view="image_scores", method="saliency"):
    rows = run.to_pandas(view).query(f"method == '{method}'")
    return [each.score.to_numpy() for _, each in rows.groupby("sentence")]


def test_every_form_of_a_corpus_gives_the_same_maps(seeing):
    paths, options = write_folder(), {"model": seeing("vit"), "preset": "explain"}
    expected = [attnflow.analyze(image=x, **options).image_scores["saliency"][0] for x in paths]
    by_folder = attnflow.run("photos", **options)
    assert [json.loads(x)["label"] for x in by_folder.to_pandas("sentences").meta] == [
        "cats",
        "cats",
        "dogs",
    ]
    column = [{"bytes": path.read_bytes(), "path": None} for path in paths]
    pyarrow.parquet.write_table(pyarrow.table({"image": column}), "hub.parquet")
    Path("list.csv").write_text("\n".join(["Photo;id", *(f"{x};{n}" for n, x in enumerate(paths))]))
    listed = (json.dumps({"file_name": str(path.relative_to("photos"))}) for path in paths)
    Path("photos/metadata.jsonl").write_text("\n".join(listed))
    runs = [
        attnflow.run(each, **options)
        for each in ("photos", "hub.parquet", paths, [*map(Image.open, paths)])
    ]
    for run in [by_folder, attnflow.run("list.csv", image_field="photo", **options), *runs]:
        np.testing.assert_allclose(scores_of(run), expected, atol=1e-4)
    assert by_folder.to_pandas("images").path[0] == str(paths[0].absolute())


def test_every_kind_of_file_is_read_as_it_looks():
    grey = np.asarray(photo().convert("L"))
    hidden = photo().convert("RGBA")
    hidden.putalpha(0)
    (turned := Image.Exif())[0x0112] = 6
    upright = photo().transpose(Image.Transpose.ROTATE_270)
    for name, (image, expected, more) in {
        "grey.png": (Image.fromarray(grey), Image.fromarray(grey), {}),
        "deep.png": (Image.fromarray(grey.astype(np.uint16) * 257), Image.fromarray(grey), {}),
        "cmyk.tif": (photo().convert("CMYK"), photo(), {}),
        "clear.png": (hidden, Image.new("RGB", hidden.size, "white"), {}),
        "turned.png": (photo(), upright, {"exif": turned}),
        "turned.tif": (photo(), upright, {"exif": turned}),
        "turned.jpg": (photo(), upright, {"exif": turned, "quality": 100, "subsampling": 0}),
    }.items():
        image.save(name, **more)
        picture = Picture.of(Path(name))
        assert (picture.width, picture.height) == expected.size, name
        difference = np.asarray(picture.pixels(), int) - np.asarray(expected.convert("RGB"))
        assert abs(difference).max() <= 4, name


def test_a_bad_image_fails_alone_with_its_reason(seeing, monkeypatch):
    """With `monkeypatch` the models are not shared, so none remembers an image's pixels."""
    paths = write_folder([f"{name}.png" for name in "abcdef"])
    paths[1].write_bytes(paths[1].read_bytes()[:-400])
    paths[2].write_text("Not an image")
    Image.new("1", (10_000, 9_000)).save(paths[3])
    photo().save(paths[4], save_all=True, append_images=[photo(1)])
    run = attnflow.run("photos", model=seeing("vit"), preset="explain")
    errors = run.to_pandas("sentences").error.fillna("")
    reasons = [
        "",
        "cannot be decoded",
        "is damaged",
        "over 80,000,000 pixels",
        "several frames",
        "",
    ]
    assert [
        reason in error and bool(reason) == bool(error)
        for reason, error in zip(reasons, errors, strict=True)
    ] == [True] * 6
    attnflow.analyze(model=seeing("clip"), image=photo())  # The first model is let go.
    photo(9).save(paths[0])
    assert "has changed since the run" in run.knockout().failures[0]
    run.report("report.html")
    assert attnflow.run("photos", model=seeing("vit"), preset="explain").name != run.name


@pytest.mark.parametrize("files", [None, "flows"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("registers", {"preset": "paper", "store": "edges"}),
        ("siglip", {"preset": "explain", "label": "The cat", "heads": "joint"}),
        ("idefics3", {"preset": "explain", "prompt": "The cat?", "generate": 3}),
        ("gemma3", {"preset": "cite", "prompt": "The cat?", "answer": "Hi. Dogs bark."}),
    ],
)
def test_every_store_and_copy_has_what_python_gives(db, files, name, options, seeing):
    corpus = [write_folder()[0], photo(5, (40, 90))]
    run = attnflow.run(corpus, db, model=seeing(name), name="r", files=files, **options)
    run.export("copy.db", files=None if files else "copied")
    for each in (run, attnflow.load("r", "copy.db")):
        found = [*map(each.analyze, range(2))]
        for stored, analysis in zip(scores_of(each), found, strict=True):
            np.testing.assert_allclose(stored, analysis.image_scores["saliency"].ravel(), atol=1e-4)
        by_word = [
            x.answer_image_scores["saliency"].ravel() for x in found if x.answer_image_scores
        ]
        for stored, values in zip(scores_of(each, "answer_image_scores"), by_word, strict=True):
            np.testing.assert_allclose(stored, values[~np.isnan(values)], atol=1e-4)
        assert each.to_pandas("images").height.tolist() == [44, 90]
        assert each.to_pandas("image_cells").x1.tolist() == [
            x for a in found for x in a.cells["x1"]
        ]
    assert not run.knockout("spans" if name == "gemma3" else "route").failures
    site = Site(db)
    assert "<img" in site.text("run?run=r") and "<img" in site.text("sentences?run=r")
    assert site.sections("sentence?run=r&sentence=1&model=1&token=3")["image"].rows
    assert "<image" in site.text("sentence?run=r&sentence=1&download=image.svg")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("clip", []),
        ("vit", ["--preset", "explain"]),
        ("llava", ["Hi", "--answer", "Dogs bark", "--preset", "explain"]),
    ],
)
def test_show_prints_and_draws_the_map(cli, name, options, seeing):
    path, *_ = write_folder()
    asked = ["show", "--image", path, "--model", seeing(name), *options]
    assert "The cells with most saliency" in cli(*asked, "--plot", "a.png").out
    colours = np.asarray(Image.open("a.png").convert("RGB"), int)
    assert (np.ptp(colours, axis=-1) > 60).mean() > 0.01
    printed = json.loads(cli(*asked, "--json").out)
    assert printed["images"][0]["width"] == 60 and printed["image_scores"][0]["x1"] > 0


def test_the_overlay_colours_the_cell_and_hatches_the_crop(seeing):
    from attnflow.figures.images.overlay import ImageMap

    found = attnflow.analyze(model=seeing("clip"), image=Image.new("RGB", (200, 100), "grey"))
    shown = ImageMap(found.images, found.cells, np.eye(16)[6])
    pixels = np.asarray(shown.draw(0, 200), int)
    rows, columns = np.nonzero(pixels[..., 0] > pixels[..., 2] + 100)
    box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert box == pytest.approx([100, 30, 120, 50], abs=1)
    assert np.ptp(pixels[:, :55]) > 30 and np.ptp(pixels[60:85, 65:135]) == 0
    assert "hatched" in shown.key() and "<image" in found._repr_html_()


def test_runs_of_images_are_compared_and_not_patched(seeing):
    write_folder()
    a, b = (attnflow.run("photos", model=seeing(x), name=x) for x in ("vit", "deit"))
    flows = [each.to_pandas("head_flows").max_flow.mean() for each in (a, b)]
    (overall,) = [
        row for row in attnflow.compare(a, b).overall if row["measure"] == "flow_per_token"
    ]
    assert overall["difference"] == pytest.approx(flows[1] / 18 - flows[0] / 17, abs=1e-5)
    assert Site("attnflow.db").text("pair?run=vit&other=deit").count("<image") == 2
    with pytest.raises(attnflow.SettingsError, match="no images"):
        a.patch("label")


def test_a_text_model_reads_a_table_with_images_as_before(tiny):
    photo().save(out := io.BytesIO(), "png")
    run = attnflow.run([{"text": "The cat", "image": out.getvalue()}], model=tiny)
    assert run.status().done == 1 and run.settings["images"] is None
    write_folder()
    with pytest.raises(attnflow.ModelError, match="cannot read images"):
        attnflow.run("photos", model=tiny)


def test_no_image_or_question_is_left_out_in_silence(seeing, caplog):
    path, *_ = write_folder(["train/a.png", "train/b.png", "test/a.png"])
    options = {"model": seeing("llava"), "heads": "mean"}
    with pytest.raises(attnflow.CorpusError, match=r"fields are question.*--text-field"):
        attnflow.run([{"question": "The cat?", "image": path}], **options)
    for first in ({"text": "Hi"}, {"text": "Hi", "img": None, "image": path}):
        rows = [first, *[{"text": "Hi"}] * 99, {"text": "Dogs?", "img": path}]
        errors = attnflow.run(rows, **options).to_pandas("sentences").error.dropna()
        assert [*errors.index] == [100] and "'img' would not be read" in errors[100]
    Path("photos/classes.txt").write_text("cat\ndog")
    assert len(attnflow.run("photos", prompt="The cat?", **options).to_pandas("images")) == 3
    assert "skipping classes.txt" in caplog.text


def records(source, family="vit", **options):
    reading = Reading.take_from(options)
    reading.model_type = lambda: family
    with open_corpus(source, reading) as corpus:
        return list(corpus.records())


def read(source, family="vit", **options):
    return [record.error or record.text for record in records(source, family, **options)]


def test_a_photo_that_cannot_be_read_is_a_sentence_that_fails(caplog):
    write_folder(["a.png", "c.NEF"])
    Path("photos/b.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    Path("photos/d.jpg").symlink_to("gone.jpg")
    Path("photos/._a.png").write_bytes(b"What macOS leaves on a memory stick")
    for family in ("vit", "llava"):
        good, heic, raw, link = read("photos", family)
        assert good == "[image a.png]" and "b.HEIC is damaged, or not one of JPEG" in heic
        assert "raw file; export it" in raw and "d.jpg is missing" in link
    Path("photos/metadata.csv").write_text("file_name\na.png\nb.HEIC\nc.NEF\nd.jpg")
    assert read("photos") == [good, heic, raw, link] and not caplog.text


def test_linked_folders_are_read_once():
    write_folder(["cats/a.png", "../elsewhere/b.png"])
    for link, target in {"dogs": "../elsewhere", "kittens": "cats", "up": ".."}.items():
        Path("photos", link).symlink_to(target)
    Path("elsewhere/back").symlink_to("../photos")
    assert read("photos") == ["[image a.png]", "[image b.png]"]


@pytest.mark.parametrize("family", ["vit", "llava"])
def test_a_folder_is_refused_if_its_metadata_leaves_out_an_image(family, caplog):
    write_folder(["train/a.png", "train/b.png", "train/mask.png", "test/a.png"])
    options = {"prompt": "The cat?"} if family == "llava" else {}
    (listing := Path("photos/train/metadata.csv")).write_text("file_name,mask\na.png,mask.png")
    with pytest.raises(attnflow.CorpusError, match=f"2 images .* test/a.png.*name {listing} as"):
        read("photos", family, limit=1, **options)
    with pytest.raises(attnflow.CorpusError, match=r"1 image .* train/b.png"):
        read("photos", family, split="train", **options)
    assert len(read(listing, family, **options)) == 1
    photo().save("here.png")
    listing.write_text('file_name,mask\n./a.png,mask.png\n"b.png,\nhere.png,')
    good, broken, elsewhere = read("photos", family, split="train", **options)
    assert "[image ./a.png]" in good and "quote in it is not closed" in broken
    assert "train/here.png is missing" in elsewhere and not caplog.text


def test_a_refused_folder_starts_no_run(seeing):
    write_folder()
    Path("photos/metadata.jsonl").write_text('{"file_name": "cats/a.png"}')
    with pytest.raises(attnflow.CorpusError, match="no metadata file lists"):
        attnflow.run("photos", model=seeing("vit"), name="streamed")
    assert not Path("attnflow.db").exists()


@pytest.mark.parametrize(
    ("family", "other"), [("vit", "data.parquet"), ("llava", "asked.jsonl"), ("llava", "a.txt")]
)
def test_a_folder_is_refused_if_other_files_may_be_the_corpus(family, other):
    write_folder(["a.png"])
    Path("photos", other).write_text("The cat")
    with pytest.raises(attnflow.CorpusError, match=f"both images, such as a.png, and {other}"):
        read("photos", family)
    if other == "a.txt":
        assert read("photos", family, image_field="none") == read("photos", "bert") == ["The cat"]


def test_images_in_a_field_of_another_name_must_be_named_or_declined():
    path, *_ = write_folder()
    for image in (str(path), [str(path)], photo(), {"bytes": path.read_bytes(), "path": None}):
        rows = [{"text": "The cat?", "photo": image}]
        with pytest.raises(attnflow.CorpusError, match="--image-field 'photo' to read them"):
            read(rows, "llava")
        assert read(rows, "llava", image_field="photo")[0].startswith("[image ")
        assert read(rows, "llava", image_field="none") == read(rows, "bert") == ["The cat?"]


@pytest.mark.parametrize("name", ["metadata.csv", "list.csv"])
@pytest.mark.parametrize(
    "table",
    [
        "File Name;label\r\ncats\\café.png;cat\r\ndogs\\süß.png;dog\r\n",
        "Image Path\ncats/cafe\u0301.png\ndogs/su\u0308ß.png\n",
        "My photos\n\nimage_path\n cats/café.png \n./dogs/süß.png\n",
        "image,label\ncats/café.png,\ndogs/süß.png,\n",
        "img,\ncats/café.png,\ndogs/süß.png,\n",
    ],
)
def test_a_table_as_people_save_it_gives_the_same_images(name, table):
    paths = write_folder(["cats/café.png", "dogs/su\u0308ß.png"])
    (saved := Path("photos", name)).write_bytes(table.encode("utf-8-sig"))
    found = records("photos" if name == "metadata.csv" else saved)
    assert [each.error or each.images[0].digest for each in found] == [
        Picture.of(path).digest for path in paths
    ]


def test_to_a_text_model_the_word_image_is_no_header():
    Path("words.csv").write_text("word\ncat\nimage\ndog")
    assert read("words.csv", "bert") == ["cat", "image", "dog"]


def test_a_file_whose_name_is_not_valid_text_does_not_stop_the_run(seeing):
    write_folder(["a.png", os.fsdecode(b"caf\xe9.png")])
    good, bad = attnflow.run("photos", model=seeing("vit")).to_pandas("sentences").itertuples()
    assert good.state == "done" and "rename it" in bad.error


def test_a_corpus_of_text_is_read_without_pillow():
    Path("texts.jsonl").write_text('{"text": "The cat"}\n' * 200)
    program = """
import sys
from attnflow.producer.corpus import open_corpus
with open_corpus("texts.jsonl") as corpus:
    assert corpus.size == 200 and "PIL" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_what_could_be_misread_is_refused(tmp_path):
    from attnflow.evaluation.images import read_mask

    Image.fromarray(np.full((44, 60), 200, np.int32)).save(deep := tmp_path / "a.tif")
    with pytest.raises(attnflow.SentenceError, match="8 bits or of 16"):
        Picture.of(deep).pixels()
    (mask := Image.new("RGBA", (60, 44))).paste("white", (0, 0, 9, 9))
    mask.save("mask.png")
    with pytest.raises(attnflow.SentenceError, match="opaque ground"):
        read_mask("mask.png", Picture.of(deep))
    Image.fromarray(np.tri(44, 60, dtype=np.uint8) + 1).save("classes.png")
    with pytest.raises(attnflow.SentenceError, match="class numbers"):
        read_mask("classes.png", Picture.of(deep))


def test_a_similarity_is_with_the_label_whatever_it_is_set_against(seeing):
    options = {"model": seeing("siglip"), "image": photo(), "preset": "explain"}
    cat, dogs = (attnflow.analyze(label=x, **options) for x in ("The cat", "Dogs"))
    both = attnflow.analyze(label="The cat", versus="Dogs", **options)
    assert float(both.prediction) == pytest.approx(cat.explained_score, abs=1e-5)
    assert both.explained_score == pytest.approx(
        cat.explained_score - dogs.explained_score, abs=1e-7
    )
