"""What is stored of one sentence, as rows to show."""

from collections.abc import Sequence

from attnflow.db.database import Database
from attnflow.db.read.query import Fetched, fetch
from attnflow.db.runs import RunSpec
from attnflow.db.schema.dialects import literal


class SentenceRows:
    def __init__(self, database: Database, run: RunSpec, index: int) -> None:
        self._database = database
        self._this = f"run = {literal(run.name)} AND sentence = {index}"

    def about(self) -> Fetched:
        return self._select("source, line, external_id, field, meta", "sentences")

    def heads(self) -> Fetched:
        return self._select("head, max_flow, bottleneck_layer", "head_flows", " ORDER BY head")

    def words(self, head: int | None, measure: str) -> Fetched:
        """`measure` is `flow_share`, or a score. With no `head`, the mean over them all."""
        view, name, which = "word_scores", "score", f"method = {literal(measure)}"
        if measure == "flow_share":
            view, name, which = "word_flows", measure, "level = 0"
        which += "" if head is None else f" AND head = {head}"
        rest = f" AND {which}\nGROUP BY 1, 2 ORDER BY 1"
        return self._select(f"word_index, word, avg({name}) AS {name}", view, rest)

    def sources(self, head: int, method: str, answer_word: int) -> Fetched:
        rest = f" AND head = {head} AND method = {literal(method)}"
        rest += f"\nAND answer_word_index = {answer_word} ORDER BY word_index"
        return self._select("word_index, word, score", "answer_word_scores", rest)

    def sizes(self, head: int, method: str, steps: Sequence[int]) -> Fetched:
        """For each token that these steps of an answer read, the sum of its scores' sizes."""
        rest = f" AND head = {head} AND method = {literal(method)}"
        rest += f"\nAND step IN ({', '.join(map(str, steps))}) GROUP BY position"
        return self._select("position, sum(abs(score)) AS size", "answer_scores", rest)

    def level(self, head: int, level: int) -> Fetched:
        rest = f" AND head = {head} AND level = {level} ORDER BY position"
        return self._select("position, token, attention_share, flow_share", "token_flows", rest)

    def edges_sql(self, head: int, layer: int | None = None) -> str:
        columns = "layer, query_position, key_position, attention, flow"
        rest = f" AND head = {head}" + ("" if layer is None else f" AND layer = {layer}")
        return f"SELECT {columns} FROM edge_flows\nWHERE {self._this}{rest} ORDER BY flow DESC"

    def _select(self, columns: str, view: str, rest: str = "") -> Fetched:
        return fetch(self._database, f"SELECT {columns} FROM {view}\nWHERE {self._this}{rest}")
