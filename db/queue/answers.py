"""Storing answers. A generated answer is stored once, before any of its flows is computed."""

from collections.abc import Iterator, Mapping

from sqlalchemy import Connection, update

from attnflow.core.text.answers import ASSISTANT, append_answer
from attnflow.core.text.records import Answer, Encoding
from attnflow.core.text.spans import answer_sentences
from attnflow.db.columns import Row
from attnflow.db.database import Database
from attnflow.db.queue.batches import read_batch
from attnflow.db.runs import RunSpec, change_run, lock_run
from attnflow.db.schema import tables


def store_answers(
    database: Database,
    run: RunSpec,
    connection: Connection,
    batch_id: int,
    answers: Mapping[int, Answer],
) -> None:
    """Append the answers' tokens to a batch's prompts, except where one is already stored.

    The batch is locked and withdrawn. It keeps its place in the queue, with its final size.
    """
    batch = read_batch(connection, batch_id)
    role = ASSISTANT if run.settings.chat else None
    steps: list[Row] = []
    written: list[Row] = []
    last_spans = {}
    for index, prompt, asked in zip(
        batch.sentences, batch.encodings, batch.objectives, strict=True
    ):
        if index in answers and index in batch.unanswered:
            encoding, objective = append_answer(prompt, asked, answers[index])
            sentence = update(tables.sentences).filter_by(run_id=run.id, sentence=index)
            values = {"encoding": encoding.tobytes(), "objective": objective.to_json()}
            sentence = sentence.values(n_tokens=len(encoding), answer=answers[index].text)
            sentence = sentence.values(answer_truncated=answers[index].truncated)
            connection.execute(sentence.values(values))
            steps += answer_rows(run.id, index, answers[index], encoding)
            written += answer_span_rows(run.id, index, answers[index], encoding)
            last_spans[index] = int(encoding["span"][-1]) if run.settings.spans else None
    database.insert(connection, tables.answer_tokens, steps)
    database.insert(connection, tables.answer_spans, written)
    outside = dict.fromkeys(["char_start", "char_end", "word_index"]) | {"is_special": False}
    tokens = [
        {name: step[name] for name in ("run_id", "sentence", "position", "token")}
        | {**outside, "role": role, "span": last_spans[step["sentence"]]}
        for step in steps
    ]
    database.insert(connection, tables.tokens, tokens)
    size = run.tensor_bytes(read_batch(connection, batch_id).encodings)
    connection.execute(update(tables.batches).filter_by(id=batch_id).values(tensor_bytes=size))
    tokens_left = lock_run(connection, run.id).tokens_left + len(steps)
    change_run(connection, run.id, tokens_left=tokens_left)


def answer_rows(run_id: int, index: int, answer: Answer, encoding: Encoding) -> Iterator[Row]:
    n_prompt, divided = len(encoding) - len(answer.ids), encoding["n_spans"][0]
    for step, (span, word) in enumerate(zip(answer.spans, answer.word_indices, strict=True)):
        start, end = span or (None, None)
        yield {
            "run_id": run_id,
            "sentence": index,
            "step": step,
            "position": n_prompt + step,
            "char_start": start,
            "char_end": end,
            "word_index": word,
            "token": answer.tokens[step],
            "word": None if word is None else answer.words[word].form,
            "answer_span": int(encoding["answer_span"][n_prompt + step]) if divided else None,
        }


def answer_span_rows(run_id: int, index: int, answer: Answer, encoding: Encoding) -> Iterator[Row]:
    key = {"run_id": run_id, "sentence": index}
    for number, span in enumerate(
        answer_sentences(answer, encoding) if encoding["n_spans"][0] else ()
    ):
        yield key | {"answer_span": number, "char_start": span.start, "char_end": span.end}
