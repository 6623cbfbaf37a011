"""What all plots share: colours, axes, and the user's text made safe."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colours, which stay distinct under colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
HELD_OUT = COLOURS[0]
CERTIFICATE = COLOURS[1]
ESTIMATE = COLOURS[2]
TRAINING = "#999999"
MARKERS = "o^sDvP"
# Every error bar reaches this many standard errors to either side, and its legend says so.
REACH = 2
ERRORS = f"± {REACH} s.e. over samples"
_MAX_NAME = 40


def axes(ax: "Axes | None", height: float = 4.0) -> "Axes":
    """The given ones, or those of a new figure of that many inches."""
    if ax is not None:
        if not hasattr(ax, "plot"):
            raise TypeError(f"ax must be one Axes, but is of type {type(ax).__name__}.")
        return ax
    import matplotlib.pyplot as plt  # slow to import

    return plt.subplots(figsize=(6.4, height), layout="constrained")[1]


def literal(name: Any, most: int = _MAX_NAME) -> str:
    """The user's text on one line, and safe from being read as mathtext."""
    line = " ".join(str(name).split())
    if len(line) > most:
        line = f"{line[: most // 2]}…{line[-most // 2 :]}"
    return line.replace("$", r"\$")


def legend_above(ax: "Axes", handles: list[Any], labels: list[str], num_columns: int) -> None:
    """Outside the axes, where it hides no data."""
    if not handles:
        return
    legend = ax.legend(
        handles,
        ["label"] * len(labels),
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=num_columns,
        frameon=False,
        fontsize="small",
        borderaxespad=0.2,
    )
    for entry, label in zip(legend.get_texts(), labels, strict=True):
        entry.set_text(label)  # given as a label, a name like "_a" would be left out


def loss_name(settings: dict[str, Any]) -> str:
    """Of the loss that a result with these settings certifies."""
    if settings["class_weight"] is not None:
        return "balanced error"
    return "loss" if settings["custom_loss"] else "error"
