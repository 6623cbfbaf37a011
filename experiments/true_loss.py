"""Does the estimate from left-out rows meet the true loss, and is its stated error honest?

For each source, draw many samples. Analyse each, and set `estimated_loss` beside the same
ensemble's loss on 10,000 fresh rows.
"""

import functools
import math
import time
from pathlib import Path
from typing import Any

import common
import numpy as np
import pandas as pd
from sources import Source, sources

import pacjax

NUM_FRESH_ROWS = 10_000


def one_sample(source: Source, seed: int) -> dict[str, Any]:
    rng = np.random.default_rng([source.num_rows, seed])
    x, y = source.draw(rng, source.num_rows + NUM_FRESH_ROWS)
    own = slice(source.num_rows)
    fresh = slice(source.num_rows, None)
    began = time.perf_counter()
    result = pacjax.analyze(
        source.prior, x[own], y[own], seed=seed, progress=False, **source.options
    )
    analysed = time.perf_counter()
    estimate = result.estimated_loss
    estimated = time.perf_counter()
    return {
        "estimate": estimate,
        "error": result.estimated_loss_se,
        "truth": result.evaluate(x[fresh], y[fresh]).loss,
        "bound": result.bound,
        "cost": (estimated - analysed) / (analysed - began),
    }


def summary(name: str, source: Source, samples: pd.DataFrame) -> dict[str, Any]:
    misses = samples["estimate"] - samples["truth"]
    loss = samples["truth"].mean()
    return {
        "source": name,
        "rows": source.num_rows,
        "true loss": loss,
        "bias": misses.mean(),
        "its s.e.": misses.sem(),
        "allowed bias": max(loss / 5, 0.005),
        "stated error": samples["error"].mean(),
        "allowed error": 1.5 * math.sqrt(loss / source.num_rows) + 1 / source.num_rows,
        "real error": math.sqrt((misses**2).mean()),
        "covered": (misses.abs() <= 2 * samples["error"]).mean(),
        "cost": samples["cost"].median(),
        "bounds that failed": (samples["bound"] < samples["truth"]).sum(),
    }


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--mnist", type=Path, required=True, help="folder with its four files")
    parser.add_argument("--samples", type=int, default=16, help="for each source")
    parser.add_argument("--only", default="", help="the sources whose names hold this")
    arguments = parser.parse_args()
    experiment = common.Experiment("true_loss", arguments)
    figure, (ax,) = common.panels(1)
    rows = []
    for name, source in sources(arguments.mnist).items():
        if arguments.only not in name:
            continue
        samples = pd.DataFrame(
            experiment.step(f"{name}, seed {seed}", functools.partial(one_sample, source, seed))
            for seed in range(arguments.samples)
        )
        rows.append(summary(name, source, samples))
        ax.plot(samples["truth"], samples["estimate"], ".", markersize=3)
    table = experiment.show("sources", rows)
    num_samples = len(table) * arguments.samples
    print(f"Two stated errors cover the truth in {table['covered'].mean():.1%} of {num_samples}.")
    ax.axline((0, 0), slope=1, color="black", linewidth=0.8)
    ax.set(xlabel="true loss", ylabel="estimated loss", title="A colour for each source")
    experiment.save("true_loss", figure)


if __name__ == "__main__":
    main()
