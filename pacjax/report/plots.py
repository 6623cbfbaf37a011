"""Plots of records. Each draws on the axes given, or on new ones, and returns them."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from pacjax.certificate.record import Draws, Record
from pacjax.report.text import two_figures, upward

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colours, which stay distinct under colour blindness.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_BLUE, _RED, _GREY = _COLOURS[0], _COLOURS[1], "#999999"
_MARKERS = "o^sDvP"
_MAX_BARS = 40
_MAX_NAME = 40
# The commonest class's error is drawn if it is at most this many times the longest bar.
_IN_SIGHT = 2


def _axes(ax: "Axes | None", height: float = 4.0) -> "Axes":
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt  # slow to import

    return plt.subplots(figsize=(6.4, height), layout="constrained")[1]


def _literal(name: Any) -> str:
    """The user's text on one line, and safe from being read as mathtext."""
    line = " ".join(str(name).split())
    if len(line) > _MAX_NAME:
        line = f"{line[: _MAX_NAME // 2]}…{line[-_MAX_NAME // 2 :]}"
    return line.replace("$", r"\$")


def comparison_height(table: pd.DataFrame) -> float:
    return 1.6 + 0.45 * len(table)


def comparison(table: pd.DataFrame, delta: float, ax: "Axes | None") -> "Axes":
    ax, places = _axes(ax, comparison_height(table)), np.arange(len(table))
    bounds, held_out = (table[name].to_numpy(float) for name in ("bound", "test_loss"))
    series = [("certificate", bounds, _RED)]
    if np.isfinite(held_out).any():
        series.append(("held-out loss", held_out, _BLUE))
    thickness = 0.76 / len(series)
    for number, (label, values, colour) in enumerate(series):
        centres = places + (number - (len(series) - 1) / 2) * thickness
        bars = ax.barh(centres, np.nan_to_num(values), thickness, color=colour, label=label)
        write, absent = (upward, "failed") if number == 0 else ("{:.4f}".format, "")
        words = [write(value) if math.isfinite(value) else absent for value in values]
        ax.bar_label(bars, words, padding=3, fontsize="small")
    longest = np.nan_to_num([bounds, held_out]).max() or 1.0
    if (baseline := table["commonest_class_error"].min()) < _IN_SIGHT * longest:
        ax.axvline(baseline, color="black", linestyle=":", label="commonest class")
        longest = max(longest, baseline)
    ax.set_yticks(places, [_literal(name) for name in table.index])
    ax.set(xlim=(0, 1.15 * longest), ylim=(len(table) - 0.5, -0.5))
    ax.set_xlabel(f"loss (the certificates hold together with probability {1 - delta:.10g})")
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False, fontsize="small")
    return ax


def curve(table: pd.DataFrame, delta: float, ax: "Axes | None") -> "Axes":
    ax, sizes = _axes(ax), table.index.to_numpy(float)
    for name, label, colour, style in (
        ("bound", "certificate", _RED, "o-"),
        ("test_loss", "held-out loss", _BLUE, "s-"),
        ("train_loss", "training loss", _GREY, "^-"),
        ("commonest_class_error", "commonest class's error", "black", ":"),
    ):
        if np.isfinite(values := table[name].to_numpy(float)).any():
            ax.plot(sizes, values, style, color=colour, label=label, clip_on=False)
    ax.set(xscale="log", ylim=(0, None), ylabel="loss")
    ax.set_xticks(sizes, [f"{size:,.0f}" for size in sizes])
    ax.set_xticks([], minor=True)
    ax.set_xlabel(f"rows (the certificates hold together with probability {1 - delta:.10g})")
    if ax.lines:
        ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False)
    return ax


def _edges(values: np.ndarray, num_rows: int, reach: float) -> np.ndarray:
    """Bins that each hold equally many of the values that a count of errors can take."""
    width = max(math.ceil(np.ptp(values) * num_rows / _MAX_BARS), int(reach * num_rows / 150), 1)
    first = round(values.min() * num_rows) - 0.5
    num_bins = int((values.max() * num_rows - first) // width) + 1
    return (first + width * np.arange(num_bins + 1)) / num_rows


def losses(record: Record, draws: Draws, ax: "Axes | None") -> "Axes":
    ax, held = _axes(ax), draws.counts > 0
    shares = draws.counts[held] / draws.counts.sum()
    for name, label, num_rows, colour in (
        ("train_loss", "training", record.num_certified, _GREY),
        ("test_loss", "held-out", record.num_test, _BLUE),
    ):
        if name not in draws.stats:
            continue
        values, label = draws.stats[name][held], f"{label} loss, mean {getattr(record, name):.4f}"
        if np.ptp(values) == 0:  # a bar of height 1 would flatten the other histogram
            ax.axvline(values[0], color=colour, linewidth=3, label=label)
            continue
        edges = _edges(values, num_rows, record.bound)
        ax.hist(values, edges.tolist(), weights=shares, color=colour, alpha=0.75, label=label)
    label = f"certificate on the mean, {upward(record.bound)}"
    ax.axvline(record.bound, color=_RED, linestyle="--", label=label)
    right = max(ax.get_xlim()[1], 1.05 * record.bound)
    ax.set(xlim=(-0.02 * right, right), ylim=(0, 1.3 * ax.get_ylim()[1]))
    ax.set(xlabel="loss of one draw", ylabel="share of the ensemble")
    ax.legend(loc="upper center", framealpha=1)
    return ax


def path(record: Record, draws: Draws, ax: "Axes | None") -> "Axes":
    from matplotlib.ticker import MaxNLocator  # slow to import

    ax = _axes(ax)
    ax.set(xlabel="step from the prior to the target", ylabel="ln Z so far")
    if draws.paths.shape[1] == 0:
        words = "No path: these draws were not annealed."
        ax.text(0.5, 0.5, words, ha="center", transform=ax.transAxes)
        ax.set(xticks=[], yticks=[])
        return ax
    paths = np.pad(draws.paths, ((0, 0), (1, 0)))
    lines = ax.plot(np.where(np.isfinite(paths), paths, np.nan).T, color=_BLUE, alpha=0.6, lw=1)
    num_dead = int(np.isneginf(record.run_log_masses).sum())
    lines[0].set_label(f"{record.num_runs} runs" + f", {num_dead} of them dead" * bool(num_dead))
    label = f"estimate {record.log_normalizer:.2f} ± {two_figures(record.log_normalizer_se)}"
    ax.axhline(record.log_normalizer, color=_RED, linestyle="--", label=label)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend()
    return ax


class Plane(NamedTuple):
    """An ensemble on a grid over two inputs."""

    across: np.ndarray
    up: np.ndarray
    votes: np.ndarray
    """(up, across, classes)."""
    scores: np.ndarray
    """Of a few draws: (draws, up, across), then classes if there are more than two."""
    names: Sequence[Any]
    """Of the two inputs."""


def two_inputs(x: pd.DataFrame | np.ndarray) -> tuple[list[Any], np.ndarray]:
    """The inputs' names, and their values as floats."""
    frame = x if isinstance(x, pd.DataFrame) else pd.DataFrame(x.reshape(len(x), -1))
    if frame.shape[1] != 2 or any(dtype.kind not in "iuf" for dtype in frame.dtypes):
        raise ValueError(
            f"Boundaries are drawn over two columns of numbers, but x has {frame.shape[1]} "
            f"columns, of type {', '.join(sorted(set(map(str, frame.dtypes))))}. "
            "For other data use plot_losses."
        )
    names = list(frame.columns) if isinstance(x, pd.DataFrame) else ["first input", "second input"]
    return names, frame.to_numpy(np.float64, na_value=np.nan)


def ticks_around(points: np.ndarray, size: int) -> np.ndarray:
    """(2, size): even steps along each input, reaching a little past the points."""
    low, high = np.nanmin(points, axis=0), np.nanmax(points, axis=0)
    margin = np.where(high > low, 0.12 * (high - low), 1)
    return np.linspace(low - margin, high + margin, size, axis=1)


def _margins(scores: np.ndarray) -> list[np.ndarray]:
    """Surfaces whose zeros are one draw's boundaries."""
    if scores.ndim == 2:
        return [scores]
    return [
        scores[..., k] - np.delete(scores, k, axis=2).max(axis=2) for k in range(scores.shape[2])
    ]


def boundaries(
    plane: Plane, points: np.ndarray, index: np.ndarray, classes: np.ndarray, ax: "Axes | None"
) -> "Axes":
    """``index`` is each point's position in ``classes``."""
    from matplotlib import colormaps, colors  # slow to import

    ax, size = _axes(ax, 4.8), len(classes)
    palette = colors.to_rgba_array(_COLOURS)[:size, :3]
    if size > len(_COLOURS):
        palette = colormaps["turbo"](np.linspace(0, 1, size))[:, :3]
    # White where the vote is evenly split, and the winner's colour where it is unanimous.
    lead = np.clip((plane.votes.max(axis=2, keepdims=True) * size - 1) / (size - 1), 0, 1)
    shade = 1 - 0.25 * lead * (1 - palette[plane.votes.argmax(axis=2)])
    extent = (plane.across[0], plane.across[-1], plane.up[0], plane.up[-1])
    ax.imshow(shade, extent=extent, origin="lower", aspect="auto", interpolation="bilinear")
    style: dict[str, Any] = {"colors": "black", "linewidths": 0.6, "alpha": 0.6 / size}
    for scores in plane.scores:
        for surface in _margins(scores):
            if (surface > 0).any() and (surface < 0).any():
                ax.contour(plane.across, plane.up, np.ma.masked_invalid(surface), [0], **style)
    handles = [
        ax.scatter(
            points[index == k, 0],
            points[index == k, 1],
            s=float(np.clip(6000 / len(points), 4, 24)),
            color=palette[k],
            marker=_MARKERS[k % len(_MARKERS)],
            edgecolors="white",
            linewidths=0.3,
            zorder=3,
        )
        for k in range(size)
    ]
    legend = ax.legend(handles, ["class"] * size, loc="upper right", ncols=math.ceil(size / 8))
    for entry, name in zip(legend.get_texts(), classes.tolist(), strict=True):
        entry.set_text(_literal(name))  # given as a label, a name like "_a" would be left out
    ax.set(xlabel=_literal(plane.names[0]), ylabel=_literal(plane.names[1]))
    return ax
