import pytest

from attnflow.attention.checkpoints.hub import pin
from attnflow.attention.explaining.backward import Backward
from attnflow.attention.loading import Checkpoint
from attnflow.core.halt import Halt, Halted
from attnflow.core.options.settings import Settings


@pytest.mark.parametrize("weights", ["signed", "relevance"])
def test_cancelling_stops_a_backward_pass_at_the_next_layer(writer, monkeypatch, weights):
    settings = Settings(writer, weights=weights, predictor="last", heads="mean")
    model = Checkpoint(pin(writer, None), "cpu").for_weights(settings)
    halt, collect, reached = Halt(), Backward.collect, []

    def cancelled_meanwhile(backward, *arguments, **options):
        for layer, attention in enumerate(backward.trace.attention):
            attention.register_hook(lambda _, layer=layer: reached.append(layer))
        halt.set()
        return collect(backward, *arguments, **options)

    monkeypatch.setattr(Backward, "collect", cancelled_meanwhile)
    with pytest.raises(Halted):
        halt.run(model.edge_weights, model.info.network(settings), [model.trial_sentence()[0]])
    assert reached == [2]
