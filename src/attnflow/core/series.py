"""The columns of each kind of series: the short table of numbers that one row of results holds.

Their order is a storage format, so a new column goes at the end.
"""

# A row for each layer. These are also the names of `HeadFlows`' methods.
LAYERS = (
    *("cut_share", "flow_entropy", "attention_entropy"),
    *("flow_special_share", "attention_special_share", "attention_total"),
)
LAYER_MEASURES = tuple(name for name in LAYERS if name != "attention_total")
# In a joint network, a row for each layer and real head.
LAYER_HEADS = ("attention", "flow", "cut_share")
HEAD_RELEVANCE = ("relevance",)
HEAD_SCORES = ("score",)  # A row for each layer, real head and node.
FLOWS = ("flow", "attention")  # A row for each level and node.
EDGES = ("query", "key", "attention", "flow")
SCORES = ("node", "target", "score", "error")
CELL_SCORES = ("node", "score")
STEPS = ("step", "node", "score")
PATCHES = ("layer", "head", "estimate", "exact")  # An MLP has no head.
TOKEN_PATCHES = (*PATCHES, "position")
