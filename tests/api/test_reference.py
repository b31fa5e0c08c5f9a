"""The paper's sentence through the real model, against values from HiGHS and Clarabel."""

import numpy as np
import pytest

import attnflow

SENTENCE = "Isabel is pretty cool!"


def numbers(text):
    return np.loadtxt(text.strip().splitlines())


QUERY_TO_KEY, KEY_TO_QUERY = numbers("""
    1.53712 2.59458 1.94080 2.16379 1.84545 1.88410 2.43647 1.98051 2.18816 1.39244 2.43776 1.58008
    1.73733 2.40919 2.10554 2.29221 2.19974 2.19222 2.40753 2.17380 2.17760 1.31951 2.21857 1.68192
""")
PAPER_HEAD_0 = numbers("""
    0.1856 0.2343 0.2421 0.2115 0.2171 0.2589 0.1876
    0.3183 0.1147 0.1390 0.2215 0.2944 0.2558 0.1934
    0.5368 0.0844 0.1566 0.0622 0.0971 0.2055 0.3945
    0.2023 0.0210 0.1331 0.0670 0.0254 0.1758 0.9126
    0.0524 0.1719 0.0822 0.0299 0.0976 0.1114 0.9917
    0.0556 0.0353 0.0766 0.0905 0.1077 0.1714 1.0000
    0.0396 0.1915 0.1929 0.1493 0.1682 0.2833 0.5124
""")
INPUTS_HEAD_0 = numbers("0.8029 0.0927 0.0797 0.1068 0.1520 0.1122 0.3911")


def test_the_papers_direction():
    analysis = attnflow.analyze(SENTENCE, preset="paper")
    assert analysis.tokens == ["[CLS]", "Isabel", "is", "pretty", "cool", "!", "[SEP]"]
    assert analysis.max_flow == pytest.approx(QUERY_TO_KEY, abs=1e-5)
    assert analysis.token_flows[0] == pytest.approx(PAPER_HEAD_0, abs=6e-5)


def test_the_default_direction():
    analysis = attnflow.analyze(SENTENCE)
    assert analysis.max_flow == pytest.approx(KEY_TO_QUERY, abs=1e-5)
    assert analysis.token_flows[0, 0] == pytest.approx(INPUTS_HEAD_0, abs=6e-5)


def test_the_same_values_come_out_in_sql_from_a_padded_batch(db):
    run = attnflow.run(
        ["Hi", SENTENCE, "The keys to the old cabinet are on the table. " * 5], db, preset="paper"
    )
    heads, nodes = run.to_pandas("head_flows"), run.to_pandas("token_flows")
    assert heads.query("sentence == 1").max_flow.to_numpy() == pytest.approx(QUERY_TO_KEY, abs=1e-5)
    stored = nodes.query("sentence == 1 and head == 0").flow.to_numpy()
    assert stored == pytest.approx(PAPER_HEAD_0.ravel(), abs=6e-5)


def test_the_scores_of_the_game():
    scores = attnflow.analyze(SENTENCE, heads=0, scores="shapley,leave-one-out,solo").scores
    expected = numbers("""
        0.7734 0.1137 0.0950 0.1425 0.1693 0.1209 0.3225
        0.6815 0.0727 0.0520 0.0531 0.0775 0.0512 0.2424
        1.1884 0.2939 0.2957 0.5449 0.5843 0.4391 0.6779
    """)
    assert np.array([s.values[0] for s in scores.values()]) == pytest.approx(expected, abs=6e-5)


def test_abnar_and_zuidemas_own_code():
    scores = attnflow.analyze(SENTENCE, preset="abnar").scores
    expected = numbers("""
        0.1794 0.1244 0.1266 0.1237 0.1260 0.1406 0.1794
        0.3321 0.0302 0.0406 0.0318 0.0389 0.0900 0.4365
    """)
    ours = np.array([s.values[0, :, 0] for s in scores.values()])
    assert ours == pytest.approx(expected, abs=6e-5)


def test_the_papers_solver():
    analysis = attnflow.analyze(SENTENCE, preset="paper", solver="dinic")
    assert analysis.max_flow == pytest.approx(QUERY_TO_KEY, abs=1e-5)
    assert analysis.token_flows[0, 0] == pytest.approx([1, 0.47, 0.07, 0, 0, 0, 0], abs=6e-3)
