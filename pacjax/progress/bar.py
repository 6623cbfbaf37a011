"""A progress bar that shows itself only when the work turns out to be long."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from tqdm import tqdm

from pacjax.devices import check_cancelled
from pacjax.progress.clock import NO_LIMIT, Clock

Tick = Callable[[], None]
_QUIET_SECONDS = 2
_PLAIN = {"leave": False, "position": 0, "smoothing": 0}
_COUNTED = "{desc}: {percentage:3.0f}%|{bar}| {remaining} left"
_OPEN = "{desc}: {n} steps in {elapsed}"
_TIMED = "{desc}: {percentage:3.0f}%|{bar}| at most {unit} left"

worth_keeping = threading.Event()
"""Set while Ctrl-C would leave something to return."""


@contextlib.contextmanager
def keeping() -> Iterator[None]:
    """For work that sets `worth_keeping`, and catches the interrupt."""
    before = worth_keeping.is_set()
    try:
        yield
    finally:
        if not before:
            worth_keeping.clear()


@contextlib.contextmanager
def track(label: str, total: int | None, show: bool, clock: Clock = NO_LIMIT) -> Iterator[Tick]:
    """Yields a function to call, from any thread, after each step.

    Under a time budget the bar shows how much of that is gone, and otherwise how many steps.
    """
    lock, whole = threading.Lock(), clock.whole
    style: dict[str, Any] = {"bar_format": _COUNTED if total else _OPEN, "total": total}
    if whole.is_set:
        style = {"bar_format": _TIMED, "total": whole.seconds, "miniters": 0}
    delay = max(_QUIET_SECONDS - whole.used, 1e-3) if whole.is_set else _QUIET_SECONDS
    with tqdm(desc=label, delay=delay, disable=not show, **style | _PLAIN) as bar:

        def tick() -> None:
            check_cancelled()
            with lock:
                if whole.is_set:
                    bar.unit = tqdm.format_interval(max(whole.left, 0))
                bar.update(min(whole.used, whole.seconds) - bar.n if whole.is_set else 1)

        yield tick


def in_time(tick: Tick, clock: Clock) -> Tick:
    """The same, but it gives up once the clock is overdue."""

    def checked() -> None:
        clock.check()
        tick()

    return checked
