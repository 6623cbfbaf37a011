"""Read a table from a file, as people really save it. docs/tables.md gives the rules."""

import lzma
import os
import zipfile
import zlib
from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np

from pacjax.data.readers._binary import read_npz, read_parquet
from pacjax.data.readers._features import make_table
from pacjax.data.readers._labels import make_labels
from pacjax.data.readers._libsvm import is_libsvm, read_libsvm
from pacjax.data.readers._limits import check_bytes, check_shape
from pacjax.data.readers._records import Table
from pacjax.data.readers._text import read_delimited, read_lines
from pacjax.data.readers._workbook import read_workbook

_TEXT = {"", ".csv", ".tsv", ".tab", ".txt", ".dat", ".data", ".train", ".test", ".libsvm", ".svm"}
_TEXT |= {".svmlight", ".scale", ".t", ".tr", ".gz", ".bz2", ".xz", ".zip"}
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, KeyError, SyntaxError)


def read_table(
    path: str | os.PathLike[str],
    target: str,
    *,
    header: bool = True,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    not_missing: Collection[str] = (),
    like: Table | None = None,
    set_aside: Callable[[int], np.ndarray] = np.arange,
) -> Table:
    """Read features, and the labels in column `target`. Options left at None are worked out.

    With `like`, the training table, columns get its names, order and kinds, and labels its
    spelling. `set_aside` takes the number of rows, and gives those that alone may decide how
    features are typed. Whatever is wrong or ambiguous raises a ValueError with the remedy.
    """
    file, suffix, notes = Path(path), Path(path).suffix.lower(), list[str]()
    try:
        check_bytes(file.stat().st_size)
        if not file.is_file():
            raise ValueError("It is a folder or a stream. Name a file.")
        if suffix in (".xlsx", ".xlsm"):
            source = read_workbook(file, target, header, sheet)
        elif suffix in (".parquet", ".pq", ".npz"):
            source = (read_npz if suffix == ".npz" else read_parquet)(file, target)
        elif suffix not in _TEXT:
            raise ValueError(f"{suffix} is not a known format. Use .csv, .xlsx, .parquet or .npz.")
        elif is_libsvm(lines := read_lines(file, encoding, notes)):
            source = read_libsvm(lines, set_aside, list(like.rules) if like else None)
        else:
            source = read_delimited(lines, target, header, separator)
        check_shape(len(source.places), len(source.columns) - 1)
        if not len(source.places):
            raise ValueError("It has no rows of data. Export the table again.")
        if len(source.columns) == 1 and source.array is None:
            raise ValueError(f"It has no column but {source.label!r}. It needs a feature.")
        here, there = (
            f"shape {x.shape[1:]}" if isinstance(x, np.ndarray) else "named columns"
            for x in (source.array, like.x if like else source.array)
        )
        if here != there:
            raise ValueError(f"Its rows have {here}, but the training rows have {there}.")
        kept, source = (
            {word.lower() for word in not_missing} - {""},
            source._replace(notes=notes + source.notes),
        )
        y = make_labels(source, decimal, kept, like.y if like else None)
        if source.array is not None:
            return Table(source.array, y, tuple(source.notes), source.places, {}, set())
        return make_table(source, y, set_aside(len(y)), decimal, kept, like)
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror or error}.") from error
    except _DAMAGE as error:
        kind = "an xlsx workbook" if "xls" in suffix else suffix[1:]
        raise ValueError(
            f"{path} is damaged, locked or not {kind} ({error}). Save it again."
        ) from error
    except ValueError as error:
        raise ValueError(" ".join([f"Cannot read {path}.", str(error), *notes])) from error
