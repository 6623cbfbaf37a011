"""An exception as one message, in the command's own terms."""

import argparse
import re
import traceback
from pathlib import Path

from pacjax.cli._arguments import PRIOR_NAMES

_KEYWORD = re.compile(
    r'(?<![\w-])(tolerance|method|prior_fraction|max_seconds|repeats)=(?:"(\w+)"|([\d.]*\d))'
)
_PHRASES = {
    "pass force=True": "give --force",
    "pass allow_target_in_x=True": "give --allow-target-in-x",
    'class_weight="balanced"': "--balanced",
    "Leave it out of x": "Leave it out with --drop",
    "delete it. If it is a measurement": "leave it out with --drop. If it is a measurement",
    "in classes=, or pass an ordered pandas Categorical": "with --class",
    "label in classes=": "label with --class",
    "rows in test ": "rows in the --test file ",
    "or pass a pandas DataFrame, which is scaled": "or save it as a table, which is scaled",
}
_READY = re.compile(r"priors\.(linear|mlp|rbf|tree)\(\)")


def prior_files(arguments: argparse.Namespace) -> list[str]:
    given = getattr(arguments, "prior", None) or []
    return [text.rpartition(":")[0] for text in given if text not in PRIOR_NAMES]


def with_flags(message: str) -> str:
    """The library's remedies name keywords; the command's user needs flags."""
    message = _KEYWORD.sub(lambda m: f"--{m[1].replace('_', '-')} {m[2] or m[3]}", message)
    for phrase, flag in _PHRASES.items():
        message = message.replace(phrase, flag)
    return _READY.sub(r"--prior \1", message)


def _place_in(files: list[str], error: BaseException | None) -> str:
    """The last line of the user's own code that the error, or its cause, passed through."""
    known = {str(Path(file).expanduser().absolute()): file for file in files}
    while error is not None:
        for frame in reversed(traceback.extract_tb(error.__traceback__)):
            if frame.filename in known:
                return f"{known[frame.filename]}, line {frame.lineno}: "
        error = error.__cause__
    return ""


def explain(error: Exception, arguments: argparse.Namespace) -> str:
    place = _place_in(prior_files(arguments), error)
    message = " ".join(str(error).strip().partition("\n\n")[0].split())
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in message:
        return f"Out of memory ({message}). Use fewer rows or a smaller prior."
    if not place and isinstance(error, ValueError | TypeError | OSError):
        return with_flags(message)
    return (
        f"{place}{type(error).__name__}: {message.rstrip('.')}. For the traceback, run "
        "'python -X dev -m pacjax' with the same arguments."
    )
