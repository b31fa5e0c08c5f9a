"""The SQL that sums tokens' numbers into words."""

from collections.abc import Mapping

from attnflow.db.schema.dialects import Dialect


def sum_by_word(
    sql: Dialect, token_rows: str, keys: Mapping[str, str], amounts: Mapping[str, str]
) -> str:
    """A FROM clause with a row for each word `w`, head and value of `keys`. The sums are in `f`.

    `token_rows` has results `h` and ends with the join to tokens `t`. `keys` and `amounts` map
    column names to SQL.
    """
    keys = {"run": "r.name", "sentence": "s.sentence", "head": "h.head", **keys}
    columns = {**keys, **{name: f"sum({value})" for name, value in amounts.items()}}
    listed = ", ".join(f"{value} AS {name}" for name, value in columns.items())
    same = "w.run_id = f.run_id AND w.sentence = f.sentence AND w.word_index = f.word_index"
    return f"""(SELECT s.run_id, t.word_index, {listed}
            FROM {token_rows} AND t.word_index IS NOT NULL
            GROUP BY s.run_id, {", ".join(keys.values())}, t.word_index
        ) f {sql.join("attnflow_words w", same)}"""
