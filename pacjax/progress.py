"""A progress bar that shows itself only when the work turns out to be long."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from tqdm import tqdm

from pacjax.devices import check_cancelled

Tick = Callable[[], None]
_QUIET_SECONDS = 2


@contextlib.contextmanager
def track(label: str, total: int | None, show: bool) -> Iterator[Tick]:
    """Yields a function to call, from any thread, after each step."""
    lock, style = threading.Lock(), {"unit": " steps", "leave": False, "position": 0}
    with tqdm(total=total, desc=label, delay=_QUIET_SECONDS, disable=not show, **style) as bar:

        def tick() -> None:
            check_cancelled()
            with lock:
                bar.update()

        yield tick
