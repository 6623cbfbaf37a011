"""Keeping the finished priors of a comparison in a file, and taking them back."""

import warnings
from collections.abc import Mapping
from typing import Any

from pacjax.data.options import Options
from pacjax.data.study import Study
from pacjax.families.table import family_of
from pacjax.result import Result, restored
from pacjax.storage import checkpoints, comparisons, saving
from pacjax.storage.files import PathLike
from pacjax.sweeps.running import Failures, ranked, tabulate


class Checkpoint:
    """It is written whole after each prior that is finished."""

    def __init__(
        self, path: PathLike, priors: Mapping[Any, Any], study: Study, options: Options
    ) -> None:
        self.path, self.priors, self.options = path, priors, options
        self.made_from = checkpoints.provenance(priors, study, options)
        saved = checkpoints.finished(path, self.made_from)
        pairs = zip(priors, comparisons.spell(priors), strict=True)
        self.files = {name: saved[spelled] for name, spelled in pairs if spelled in saved}

    def resume(self) -> dict[Any, Result]:
        results = {}
        for name, content in self.files.items():
            saved = saving.decode(content, self.path)
            try:
                family_of(self.priors[name])  # None would pass for any prior
                results[name] = restored(saved, self.priors[name])
            except (TypeError, ValueError) as error:
                why = f"was made with another prior under the name {name!r}"
                raise checkpoints.refusal(self.path, why) from error
        return results

    def keep(self, results: dict[Any, Result], failed: Failures) -> None:
        # The seed repeats the runs that Ctrl-C cut short, and adds the rest. Under a clock it would
        # make another plan, which is a retry.
        if not self.options.clock.is_set and any(r._interrupted for r in results.values()):
            return
        results = ranked(results)
        self.files = {n: self.files.get(n) or result._as_file() for n, result in results.items()}
        parts = tabulate(results, failed), self.files, self.options.delta, self.made_from
        try:
            comparisons.save(self.path, comparisons.SavedComparison(*parts))
        except OSError as error:
            warnings.warn(f"{error} The comparison goes on, without a checkpoint.", stacklevel=5)
