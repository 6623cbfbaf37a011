"""The LIBSVM format: on each line a label, then index:value for the features that are not 0."""

import re

import numpy as np
import pandas as pd

from pacjax.data.readers._limits import check_shape
from pacjax.data.readers._names import fold
from pacjax.data.readers._records import Request

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_LINE = re.compile(rf"\s*({_NUMBER})(?:\s+qid:\d+)?((?:\s+\d{{1,9}}:{_NUMBER})*+)\s*(?:#.*)?")


def is_libsvm(lines: list[str]) -> bool:
    head = [_LINE.fullmatch(line) for line in lines[:100] if line.partition("#")[0].strip()]
    return 2 * head.count(None) < len(head) and any(found and found[2] for found in head)


def read_libsvm(lines: list[str], request: Request) -> tuple[pd.DataFrame, pd.Series]:
    """The columns are the training table's, or else go as far as the rows set aside do."""
    if fold(request.target) == "last" or (request.target.isdecimal() and request.target != "1"):
        raise ValueError("It reads as LIBSVM, whose labels come first. Give --target first.")
    labels, rows = {}, []
    for place, line in enumerate(lines, start=1):
        if found := _LINE.fullmatch(line):
            labels[place] = found[1]
            rows.append(np.array(found[2].replace(":", " ").split(), float).reshape(-1, 2).T)
        if len(set(rows[-1][0])) < len(rows[-1][0]) if found else line.partition("#")[0].strip():
            raise ValueError(f"Line {place} needs a label, then index:value with each index once.")
    seen = np.concatenate([rows[row][0] for row in request.set_aside(len(rows))] + [[1]])
    check_shape(len(rows), last := int(seen.max()))
    names = [f"column {index}" for index in range(int(seen.min()), last + 1)]
    names = list(request.like.rules) if request.like else names
    indices, values = np.concatenate(rows, axis=1)
    codes, distinct = pd.factorize(indices)
    places = pd.Index(names).get_indexer([f"column {index:.0f}" for index in distinct])[codes]
    matrix = np.zeros((len(names) + 1, len(rows)))  # its last row takes those without a column
    matrix[places, np.repeat(np.arange(len(rows)), [row.shape[1] for row in rows])] = values
    request.notes.append("Read as LIBSVM, whose labels come first.")
    if -1 in places:
        request.notes.append(f"Skipped features past {names[-1]!r}, which no row set aside has.")
    y = pd.Series(labels, name="label").rename_axis("line")
    return pd.DataFrame(matrix[:-1].T, y.index, names), y
