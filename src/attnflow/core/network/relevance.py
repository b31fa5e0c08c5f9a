"""The `relevance` score of each token. A network of spans gets it from beside the model."""

import numpy as np

from attnflow.core.arrays import Floats
from attnflow.core.network.spec import NetworkSpec
from attnflow.core.text.records import Encoding


def token_relevance(spec: NetworkSpec, read: Floats, residuals: Floats, tokens: Encoding) -> Floats:
    """The mean of a token's input relevance and the total relevance of the edges with it as key.

    `read` (N, layer, token) sums those edges in each layer, and `residuals` is the stream's part.

    Two cases use a formula that ranks tokens better. If the model predicts from its first token,
    each other token gets the relevance through its position, averaged over layers (in other models
    this would favour the predicting token). An encoder-decoder's source token gets the sum of its
    cross-attention edges. A single head's score omits the residual stream, which is in no head.
    """
    passing = read if spec.settings.splits_relevance else read + residuals
    values = (passing[:, 0] + read.sum(1)) / 2
    if depth := spec.settings.encoder_layers:
        decoded = (passing[:, depth] + read.sum(1)) / 2
        values = np.where(tokens["decoded"], decoded, read[:, depth:].sum(1))
    elif spec.settings.predictor == "first":
        values[:, 1:] = passing.mean(1)[:, 1:]
    return np.asarray(discount_attention_sink(spec.causal, values, read[:, 0]) * tokens["kept"])


def discount_attention_sink(causal: bool, whole: Floats, first_layer: Floats) -> Floats:
    """Score a decoder's first token by layer 0 alone. In later layers it is an attention sink, and
    gets about the same relevance whichever word it is.
    """
    if causal:
        whole[:, 0] = first_layer[:, 0]
    return whole
