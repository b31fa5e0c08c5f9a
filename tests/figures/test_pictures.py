import io
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from matplotlib import font_manager
from matplotlib.collections import LineCollection
from rich.console import Console

import attnflow
from attnflow.figures.explanation import shaded_text
from attnflow.figures.plots import panels
from attnflow.figures.terminal.sentence import render
from support.models import TEXTS, save_model
from support.results import execute


@pytest.mark.parametrize(
    ("name", "mark"), [("a.png", b"\x89PNG"), ("a.SVG", b"<?xml"), ("a.pdf", b"%PDF")]
)
def test_show_draws_each_format_and_dollars_stay_text(cli, tiny, name, mark):
    assert cli("show", r"$\oops{$ and $x$", "--model", tiny, "--plot", name).status == 0
    assert Path(name).read_bytes().startswith(mark)


def test_a_returned_figure_keeps_dollars_as_text_and_its_title_inside(tiny):
    title = r"A price of $\oops{$ or more, " * 4
    figure = attnflow.analyze("Dogs bark!", tiny).plot(panels="network", size=(4, 3), title=title)
    figure.savefig("mine.png")
    (drawn,) = figure.texts
    assert drawn.get_text().split() == title.split()
    assert 0 < drawn.get_window_extent().x0 < drawn.get_window_extent().x1 < figure.bbox.x1


@pytest.mark.slow
def test_labels_shrink_to_a_size_and_one_that_is_too_small_is_refused(tiny, caplog):
    found = attnflow.analyze(TEXTS[1], tiny)
    figure = found.plot("a.pdf", panels="matrices", size=(3.3, 3), title="")
    figure.draw_without_rendering()
    titles = [axes.title.get_window_extent() for axes in figure.axes if axes.get_title()]
    assert [box.count_overlaps(titles) for box in titles] == [1] * 6
    assert b"/Type3" not in Path("a.pdf").read_bytes()
    caplog.clear()
    attnflow.analyze(TEXTS[2], tiny).plot(panels="network", size=(3.3, 1.3), title="")
    assert "some labels overlap" in caplog.text
    with pytest.raises(attnflow.SettingsError, match="fewer --panels"):
        found.plot(size=(3, 2), panels="matrices,network,heads")


@pytest.mark.slow
def test_at_a_papers_size_no_lettering_is_printed_over_another(reviewer, caplog):
    figure = attnflow.analyze(TEXTS[2], reviewer, preset="explain").plot(size=(6.5, 3))
    figure.draw_without_rendering()
    boxes = [each.get_window_extent() for each in figure.axes[0].texts if each.get_text()]
    assert len(boxes) > 15 and {box.count_overlaps(boxes) for box in boxes} == {1}
    assert "no room for matrices" in caplog.text


def test_the_picture_holds_the_heads_own_numbers_on_one_scale(tiny):
    analysis = attnflow.analyze(TEXTS[1], tiny)
    matrices, network, _ = analysis.plot(head=2).subfigs
    images = {axes.get_title(): axes.images[0] for axes in matrices.axes if axes.images}
    for layer in range(3):
        assert (
            images[f"layer {layer}: attention"].get_array() == analysis.attention[2, layer]
        ).all()
        assert (images[f"layer {layer}: flow"].get_array() == analysis.edge_flows[2, layer]).all()
    assert {(image.norm.vmin, image.norm.vmax) for image in images.values()} == {
        (0, analysis.attention[2].max())
    }
    layers = [lines for lines in network.axes[0].collections if isinstance(lines, LineCollection)]
    red = sum(
        np.array(lines.get_linewidths())[lines.get_colors()[:, 0] > 0.5].sum() for lines in layers
    )
    assert red / sum(layers[0].get_linewidths()) == pytest.approx(
        1
    )  # The cut carries the whole flow.


def test_characters_that_no_font_has_get_a_note(tiny, monkeypatch, caplog):
    monkeypatch.setattr(font_manager, "findSystemFonts", list)
    attnflow.analyze("猫坐 cat", tiny).plot("a.svg")
    assert "No installed font" in caplog.text and "No installed font" in Path("a.svg").read_text()


def test_a_long_sentence_keeps_its_strongest_edge_and_few_labels():
    matrix = np.zeros((1, 510, 510))
    matrix[0, 509, 3] = 1
    assert np.argwhere(panels._pool(matrix, 8)).tolist() == [[0, 63, 0]]
    positions, labels = panels._ticks(["t"] * 510, 20, matrix[0].sum(0))
    assert "t 3" in labels and len(positions) <= 21


def test_a_notebook_gets_a_picture_and_escaped_tokens(model_of):
    page = attnflow.analyze("<script>alert(1)</script> $x$", model_of("gpt2"))._repr_html_()
    assert set(re.findall(r"<(\w*)", page)) == {"", "div", "p", "span", "img", "code"}
    assert "&lt;" in page and "data:image/png" in page


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_shades_tokens_unless_told_not_to_and_obeys_no_text(model_of, no_color):
    analysis = attnflow.analyze("[bold] \x1b[2J cat", model_of("gpt2"))
    console = Console(
        file=io.StringIO(),
        force_terminal=True,
        color_system="truecolor",
        _environ={"NO_COLOR": no_color},
    )
    for part in render(analysis, 0, 100):
        console.print(part)
    out = console.file.getvalue()
    assert (len(set(re.findall(r"48;2;[\d;]+m", out))) > 2) == (not no_color)
    assert "\\x1b" in out and "\x1b[2J" not in out


@pytest.mark.parametrize("store", ["tokens", "edges"])
def test_a_stored_sentence_comes_back_with_its_runs_settings(db, tmp_path, store):
    folder, options = (
        save_model(tmp_path / "model"),
        {"heads": "1,3", "drop": "special", "residual": 0.2, "target": 2},
    )
    expected = attnflow.analyze(TEXTS[2], folder, **options)
    run = attnflow.run(TEXTS, db, model=folder, store=store, **options)
    if store == "edges":
        shutil.rmtree(folder)
    found = run.analyze(2)
    assert (found.tokens, found.heads) == (expected.tokens, (1, 3))
    for name in ("attention", "edge_flows", "token_flows", "max_flow"):
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), atol=1e-5)


def test_stored_edges_come_back_with_the_scores_and_the_prediction(db, model_of):
    model = model_of("bert", "AutoModelForMaskedLM")
    options = {"weights": "signed", "heads": "0,2"}
    options |= {"scores": "shapley,net-flow,rollout", "target": "mask", "residual": 0.5}
    text = "[MASK] cat [MASK] " + TEXTS[2]
    found = attnflow.run([text], db, model=model, store="edges", **options).analyze(0).to_dict()
    expected = attnflow.analyze(text, model, **options).to_dict()
    assert found["prediction"] == expected["prediction"] is not None
    assert found["probability"] == pytest.approx(expected["probability"])
    for mine, theirs in zip(found["heads"], expected["heads"], strict=True):
        assert mine["scores"] == [pytest.approx(row, abs=1e-5) for row in theirs["scores"]]


def test_a_stored_sentence_that_comes_out_differently_is_not_shown(cli, tiny):
    attnflow.run(TEXTS, model=tiny, name="mine")
    execute("attnflow.db", "UPDATE attnflow_heads SET max_flow = 2 * max_flow")
    status, out, err = cli("show", "--run", "mine", "--sentence", 0)
    assert (status, out, "not the stored" in err) == (1, "", True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "--image, or --run"),
        ("--run mine", "--sentence"),
        ("Hi --run mine --sentence 0", "--image, or --run"),
        ("--run mine --sentence 2", "sentences 0 to 1"),
        ("--run mine --sentence 1", "failed: it has no text"),
        ("--run mine --sentence 0 --head 1", "no head 1"),
        ("--run mine --sentence 0 --residual 0.5", "own settings"),
        ("Hi --plot a.gif", "must end in"),
        ("Hi --layers 0", "shape a --plot"),
        ("Hi --plot a.png --layers 2-1", "a list such as"),
        ("Hi --plot a.png --size 6", "width by height"),
        ("--run mine --sentence 0 --plot a.png --layers 3", "from 0 to 2"),
        ("--run mine --sentence 0 --plot a.png --panels text", "matrices, network, heads."),
    ],
)
def test_show_refuses_what_it_cannot_draw(cli, tiny, arguments, message):
    attnflow.run(["Hi", ""], model=tiny, name="mine", heads=0)
    status, _, err = cli("show", *arguments.split())
    assert (status, message in err) == (2, True), err


@pytest.mark.slow
def test_an_explanation_is_shaded_by_sign_with_its_prediction_and_route_everywhere(cli, reviewer):
    text = "Dogs <b>bark [red]\x1b $x$ cat"
    found = attnflow.analyze(text, reviewer, preset="explain", label="good", versus="bad")
    scores = found.word_scores["relevance"][0]
    best, worst = (found.words[n].form for n in (np.nanargmax(scores), np.nanargmin(scores)))
    scores = scores[~np.isnan(scores)]  # The tokenizer drops a control character.
    colours = [piece.colour for piece in shaded_text(found, 0) if piece.score is not None]
    warmth = np.array([int(colour[1:3], 16) - int(colour[5:], 16) for colour in colours])
    expected = np.where(scores > 0, 240, 144) * scores / abs(scores).max()
    assert warmth == pytest.approx(expected, abs=1)
    assert scores.min() < 0 < scores.max()

    options = ["--preset", "explain", "--label", "good", "--versus", "bad", "--plot", "a.svg"]
    out = " ".join(cli("show", text, "--model", reviewer, *options).out.split())
    said = (
        f"Prediction: {found.prediction} ({found.probability:.4f}); explaining good rather than bad"
    )
    assert said in out and "Dogs <b>bark [red]\\x1b $x$ cat" in out
    assert f"for good: {best} +" in out and f"for bad: {worst} -" in out
    assert f"{found.routes()[0].share:.1%}" in out and out.count("⇒ good") == 5
    page, picture = found._repr_html_(), Path("a.svg").read_text()
    assert set(re.findall(r"<(\w*)", page)) == {"", "div", "p", "span", "img", "br", "code"}
    assert said in page and said in picture
    assert all(colour in page and colour in picture for colour in colours)


def titles_of(figure):
    return [axes.get_title() for axes in figure.axes if axes.images]


@pytest.mark.slow
def test_panels_layers_size_and_title_are_the_users_and_the_figure_comes_back(cli, tiny):
    found = attnflow.analyze(r"$\oops{$ cat", tiny)
    figure = found.plot(panels="network,matrices", layers=[2, 1], size=(6, 5), title=r"$\mine{$")
    assert titles_of(figure) == [
        f"layer {n}: {what}" for what in ("attention", "flow") for n in (1, 2)
    ]
    assert (figure.axes[0].images[0].get_array() == found.attention[0, 1]).all()
    assert figure.subfigs[1].axes[0].get_xticks().tolist() == [1, 2, 3]
    assert (tuple(figure.get_size_inches()), figure.get_suptitle()) == ((6, 5), r"$\mine{$")
    figure.savefig("mine.pdf")
    bare = found.plot(panels=["heads"], title="")
    assert [part.get_suptitle() for part in (bare, *bare.subfigs)] == ["", ""]
    options = ["--panels", "network", "--size", "4x3", "--layers", "0-1", "--title", "Mine"]
    assert cli("show", "Hi", "--model", tiny, "--plot", "a.svg", *options).status == 0
    assert 'width="288pt" height="216pt"' in Path("a.svg").read_text()


def test_a_deep_decoder_gets_six_layers_on_one_scale_that_its_first_token_does_not_set(tmp_path):
    found = attnflow.analyze(TEXTS[2], save_model(tmp_path / "deep", "llama", num_hidden_layers=18))
    figure = found.plot(panels="matrices")
    moving = np.tril(found.edge_flows[0], -1)[:, :, 2:].sum((1, 2))
    layers = (moving.reshape(6, 3).argmax(1) + np.arange(0, 18, 3)).tolist()
    assert titles_of(figure)[:6] == [f"layer {n}: attention" for n in layers]
    tops = found.attention[0, layers][..., 2:].max((1, 2))
    assert {axes.images[0].norm.vmax for axes in figure.axes[:12]} == {np.median(tops)}
