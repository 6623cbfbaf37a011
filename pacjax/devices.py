"""Where work runs: precision, threads, devices and processes.

A unit of work is the same compiled program on the same arguments wherever it runs. That is why a
seed gives one certificate on any number of devices: in a chaotic sampler, a batch shape that
changed with the device count would turn rounding into Monte Carlo error.
"""

import contextlib
import functools
import os
import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from threadpoolctl import ThreadpoolController

T = TypeVar("T")
U = TypeVar("U")

_RUNS_PER_BATCH = 4
_worker = threading.local()

turn = threading.RLock()
"""Held for a whole analysis. NumPyro's handlers and BLAS's threads belong to the process, so two
analyses at once would draw each other's sites and change each other's rounding."""


def working_dtype() -> np.dtype:
    """float64 if the caller has switched it on in JAX, else float32."""
    return np.dtype(jax.dtypes.canonicalize_dtype(float))


@contextlib.contextmanager
def precision(dtype: Any) -> Iterator[None]:
    """Exact matrix products in ``dtype``. JAX keeps both settings per thread."""
    with jax.enable_x64(np.dtype(dtype) == np.float64), jax.default_matmul_precision("highest"):
        yield


@contextlib.contextmanager
def host_float64() -> Iterator[None]:
    """For kernels and losses, which need float64 even where the accelerator has none."""
    platforms = jax.config.jax_platforms or "cpu"  # JAX_PLATFORMS=cuda leaves no CPU backend
    host = jax.local_devices(backend="cpu" if "cpu" in platforms else None)[0]
    with precision(np.float64), jax.default_device(host):
        yield


class _OneBlasThread:
    """The limit is the process's, so only the last of overlapping users may lift it."""

    def __init__(self) -> None:
        self._lock, self._num_users, self._limit = threading.Lock(), 0, contextlib.ExitStack()

    @functools.cached_property
    def _pools(self) -> ThreadpoolController:
        import scipy.linalg  # noqa: F401 (its BLAS must be loaded to be found)

        return ThreadpoolController()

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if self._num_users == 0:
                self._limit.enter_context(self._pools.limit(limits=1, user_api="blas"))
            self._num_users += 1
        try:
            yield
        finally:
            with self._lock:
                self._num_users -= 1
                if self._num_users == 0:
                    self._limit.close()


one_blas_thread = _OneBlasThread()
"""On small matrices BLAS's own threads cost more than they give, and spin between calls."""


def runs_per_batch() -> int:
    """Runs to vectorise together. A CPU does better with one run to a core."""
    return 1 if jax.default_backend() == "cpu" else _RUNS_PER_BATCH


def num_threads() -> int:
    """How many items `map_local` works on at once."""
    return max(len(own_devices()), _num_cores())


def is_alone() -> bool:
    """Whether this is the only process, which then need not agree with any on when to stop."""
    return jax.process_count() == 1


def describe() -> str:
    return f"{jax.device_count()} × {jax.local_devices()[0].device_kind}"


def _num_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def check_cancelled() -> None:
    """Long work calls this between steps, so that Ctrl-C reaches every thread."""
    if getattr(_worker, "cancelled", None) is not None and _worker.cancelled.is_set():
        raise CancelledError


def spans(total: int, size: int) -> Iterator[slice]:
    for start in range(0, total, size):
        check_cancelled()
        yield slice(start, min(start + size, total))


def map_here(function: Callable[[T], U], items: Sequence[T]) -> list[U]:
    """``function`` of each item, on the default device, with a thread for each core."""
    return _map(function, items, [jax.config.jax_default_device])


def map_local(function: Callable[[T], U], items: Sequence[T]) -> list[U]:
    """``function`` of each item, dealt out over this process's devices and cores."""
    return _map(function, items, own_devices())


def own_devices() -> list[Any]:
    """The user's default device, else all of this process's. None is JAX's own pick."""
    many = jax.config.jax_default_device is None and jax.local_device_count() > 1
    return jax.local_devices() if many else [jax.config.jax_default_device]


def _map(function: Callable[[T], U], items: Sequence[T], devices: list[Any]) -> list[U]:
    width = max(len(devices), _num_cores())
    dtype, cancelled = working_dtype(), threading.Event()

    def work(place: int) -> U:
        _worker.cancelled = cancelled
        with precision(dtype), jax.default_device(devices[place % len(devices)]):
            return function(items[place])

    with ThreadPoolExecutor(max(1, min(width, len(items)))) as pool:
        try:
            return list(pool.map(work, range(len(items))))
        finally:
            cancelled.set()
            pool.shutdown(cancel_futures=True)


def map_everywhere(function: Callable[[T], U], items: Sequence[T]) -> list[U]:
    """As `map_local`, over all processes of ``jax.distributed``. Each gets every answer."""
    size = jax.process_count()
    shares = _gather(map_local(function, items[jax.process_index() :: size]))
    return [shares[place % size][place // size] for place in range(len(items))]


def own_share(num_items: int) -> int:
    """How many of that many items `map_everywhere` gives this process."""
    return len(range(jax.process_index(), num_items, jax.process_count()))


def agree(value: T) -> T:
    """The first process's value. Hosts may round differently, but must follow one plan."""
    if jax.process_count() == 1:
        return value
    return _gather(value if jax.process_index() == 0 else None)[0]


def _gather(value: Any) -> list[Any]:
    """Every process's value. Sent as bytes, so that float64 survives devices that lack it."""
    if jax.process_count() == 1:
        return [value]
    message = np.frombuffer(pickle.dumps(value), np.uint8)
    with jax.default_device(None):
        sizes = multihost_utils.process_allgather(np.int32(len(message)))
        padded = multihost_utils.process_allgather(np.pad(message, (0, sizes.max() - len(message))))
    return [pickle.loads(row[:size].tobytes()) for row, size in zip(padded, sizes, strict=True)]
