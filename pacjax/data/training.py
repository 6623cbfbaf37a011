"""What a fitted classifier knows of its training rows, so that `certify` can refuse them.

A user's function, or a pipeline, may stand between `certify` and the classifier. So the classifier
announces the rows that it is asked about, and `certify` listens.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from pacjax.data.arrays import Rows, check_like
from pacjax.data.equal_rows import digest, row_keys
from pacjax.data.repeats import FEW_DISTINCT, check_held_out, distinct_rows, same_rows
from pacjax.data.sketch import RowSketch


class Training(NamedTuple):
    digest: str
    """Of the inputs of all training rows; empty if a file did not record it."""
    columns: np.ndarray | None = None
    """The places in a flattened row that the classifier reads; None for all."""
    parts: tuple[Rows, ...] = ()
    """The rows themselves, which a loaded result does not have."""
    classes: np.ndarray | None = None
    sketch: RowSketch = RowSketch()
    """What a loaded result has in their place."""

    def check_without_rows(self, x: np.ndarray, reading: str) -> None:
        """Refuse training rows, as far as the digest and the sketch can tell them."""
        keys = row_keys(x, self.columns)
        if digest(keys) == self.digest and len(np.unique(keys)) > FEW_DISTINCT:
            raise same_rows("x")
        if reading == "auto":
            self.sketch.check_new(keys)

    def new_places(self, rows: Rows, reading: str) -> np.ndarray | None:
        """Refuse rows that are mostly training rows. ``reading`` is a value of ``repeats``.

        Returns the places of the rows that count if equal ones are copies; None if all do.
        """
        self.check_without_rows(rows.x, reading)
        if self.parts:
            check_like(rows, self.parts[0], "y")
            check_held_out(self.parts, rows, self.columns, reading, "x")
        return None if reading == "independent" else distinct_rows(rows, self.parts, self.columns)


class Question(NamedTuple):
    training: Training
    x: np.ndarray
    """The rows to predict, encoded as the training rows were."""


_questions = contextvars.ContextVar[list[Question] | None]("questions", default=None)


def announce(training: Callable[[], Training], x: np.ndarray) -> None:
    """``training`` is called only if someone listens, since a digest reads every row."""
    if (questions := _questions.get()) is not None:
        questions.append(Question(training(), x))


@contextlib.contextmanager
def listening() -> Iterator[list[Question]]:
    """Gives a list, which fills with what is announced in this block."""
    questions: list[Question] = []
    token = _questions.set(questions)
    try:
        yield questions
    finally:
        _questions.reset(token)
