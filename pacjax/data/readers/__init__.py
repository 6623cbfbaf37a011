"""Read a table from a file, as people really save it. docs/tables.md gives the rules.

Each format gives cells and labels, both indexed by their places in the file.
"""

import zlib
from lzma import LZMAError
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from pacjax.data.columns import listed
from pacjax.data.readers._binary import read_npz, read_parquet
from pacjax.data.readers._features import make_features
from pacjax.data.readers._labels import declared_classes, listed_classes, make_labels
from pacjax.data.readers._limits import check_bytes, check_shape
from pacjax.data.readers._names import match
from pacjax.data.readers._records import Request, Table
from pacjax.data.readers._strays import check_strays
from pacjax.data.readers._text import read_text
from pacjax.data.readers._workbook import read_workbook

_TEXT = ("", ".csv", ".tsv", ".tab", ".txt", ".dat", ".data", ".train", ".test", ".t", ".tr")
_DAMAGE = (BadZipFile, zlib.error, LZMAError, EOFError, KeyError, SyntaxError, RuntimeError)
_READERS: dict[str, Any] = {
    **dict.fromkeys((*_TEXT, ".libsvm", ".svm", ".scale", ".gz", ".bz2", ".xz", ".zip"), read_text),
    **{".xlsx": read_workbook, ".xlsm": read_workbook, ".npz": read_npz},
    **{".parquet": read_parquet, ".pq": read_parquet},
}


def read_table(path: str | Path, target: str, **options: Any) -> Table:
    """With the options of `Request`. What is wrong or ambiguous raises a ValueError."""
    request, suffix = Request(target, **options), Path(path).suffix.lower()
    try:
        check_bytes(Path(path).stat().st_size)
        if not Path(path).is_file():
            raise ValueError("It is a folder or a stream. Name a file.")
        if suffix not in _READERS:
            raise ValueError(f"{suffix} is not a known format. Use .csv, .xlsx, .parquet or .npz.")
        x, labels = _READERS[suffix](Path(path), request)
        x = _without_dropped(x, request)
        check_shape(len(x), 0 if isinstance(x, np.ndarray) else x.shape[1])
        if not x.size:
            raise ValueError(f"It has no rows, or no column but {labels.name!r}. Export it again.")
        if request.like and (here := _form(x)) != (there := _form(request.like.x)):
            raise ValueError(f"Its rows have {here}, but the training rows have {there}.")
        y = make_labels(labels, request)
        classes = listed_classes(request) if request.classes else declared_classes(labels, y)
        if classes is None and _READERS[suffix] in (read_text, read_workbook):
            check_strays(labels, y, request)
        x, rules = (x, {}) if isinstance(x, np.ndarray) else make_features(x, request)
        return Table(x, y, tuple(request.notes), labels.index, rules, request.mixed, classes)
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror or error}.") from error
    except _DAMAGE as error:
        kind = "an xlsx workbook" if "xls" in suffix else suffix[1:]
        raise ValueError(f"{path} is damaged or not {kind} ({error}). Save it again.") from error
    except ValueError as error:
        raise ValueError(
            " ".join([f"Cannot read {path}.", str(error), *request.notes[:3]])
        ) from error


def _without_dropped(x: Any, request: Request) -> Any:
    if request.drop and isinstance(x, np.ndarray):
        raise ValueError("Its features are one array, whose columns have no names for --drop.")
    for name in request.drop:
        if (found := match(name, list(x))) is not None:
            x = x.drop(columns=found)
        elif not request.like:  # a test file need not have it
            raise ValueError(f"--drop {name!r} is none of the features {listed(x)}.")
    return x


def _form(x: Any) -> str:
    return f"shape {x.shape[1:]}" if isinstance(x, np.ndarray) else "named columns"
