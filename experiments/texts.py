"""Certify a classifier of news stories on a pretrained model's embeddings, with and without a mean.

Needs sentence-transformers, and the folder of NLTK's Reuters-21578 corpus, whose topics were given
by the staff of Reuters and of Carnegie Group. docs/texts.md says what must be true of the model.
"""

import functools
from pathlib import Path
from typing import Any

import common
import numpy as np

import pacjax
from pacjax import priors

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_MOST_TOKENS = 128
# Written from the topics' names alone. Words that were tuned on the rows would void the bounds.
TOPICS = {
    "acq": "a company acquires or merges with another",
    "crude": "crude oil prices and production",
    "earn": "a company reports its earnings",
    "grain": "grain harvests and exports",
    "interest": "interest rates",
    "money-fx": "money markets and foreign exchange",
    "ship": "ships and ports",
    "trade": "international trade and tariffs",
}
# A similarity lies in [−1, 1], and the prior's own scores spread by 1.4. Each of these is paid for.
_SHARPNESSES = (10, 30, 100)
_SIZES = (100, 1000, 5000)


def stories(folder: Path) -> tuple[list[str], np.ndarray]:
    """Those with one topic, among `TOPICS`. They come in order of time, and are shuffled."""
    entries = [line.split() for line in (folder / "cats.txt").read_text().splitlines()]
    entries = [entry for entry in entries if len(entry) == 2 and entry[1] in TOPICS]
    names, labels = np.random.default_rng(0).permutation(entries).T
    return [(folder / name).read_text("latin-1") for name in names], labels


def embedded(texts: list[str], kept: Path) -> np.ndarray:
    if not kept.exists():
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(_MODEL)
        model.max_seq_length = _MOST_TOKENS
        np.save(kept, model.encode(texts, normalize_embeddings=True))
    return np.load(kept)


def certified(x: np.ndarray, y: np.ndarray, topics: np.ndarray, size: int) -> list[dict[str, Any]]:
    def zero_shot(sharpness: float, rows: Any) -> Any:
        return sharpness * rows @ topics.T

    means = {f"mean × {k}": functools.partial(zero_shot, k) for k in _SHARPNESSES}
    candidates = {name: priors.linear(mean=mean) for name, mean in ({"none": None} | means).items()}
    test = x[max(_SIZES) :], y[max(_SIZES) :]
    classes = np.array(list(TOPICS))
    found = pacjax.compare(candidates, x[:size], y[:size], test=test, classes=classes)
    rows = [
        {
            "prior": name,
            "bound": result.bound,
            "held out": result.test_loss,
            "vote": result.vote_test_loss,
            "seconds": result.seconds,
        }
        for name, result in found.results.items()
    ]

    def predict(rows: np.ndarray) -> np.ndarray:
        return classes[zero_shot(1, rows).argmax(axis=1)]

    alone = pacjax.certify(predict, x[:size], y[:size])
    error = float(np.mean(predict(test[0]) != test[1]))
    rows.append({"prior": "zero-shot alone", "bound": alone.bound, "vote": error})
    return [{"rows": size} | row for row in rows]


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("folder", type=Path, help="NLTK's corpora/reuters, unpacked")
    arguments = options.parse_args()
    experiment = common.Experiment("texts", arguments)
    texts, y = stories(arguments.folder)
    x = embedded(texts, experiment.folder / "stories.npy")
    topics = embedded(list(TOPICS.values()), experiment.folder / "topics.npy")
    print(f"{len(y):,} stories")
    each = [
        experiment.step(f"{size} rows", functools.partial(certified, x, y, topics, size))
        for size in _SIZES
    ]
    experiment.show("texts", [row for rows in each for row in rows])


if __name__ == "__main__":
    main()
