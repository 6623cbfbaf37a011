"""A result in words. The text is ASCII, so that any terminal or log can hold it."""

import math
import textwrap
from collections.abc import Mapping
from typing import Any

import pandas as pd

from pacjax.certificate.baselines import COMMONEST, HOLDOUT
from pacjax.certificate.record import Record
from pacjax.engines.contract import Target

DIAGNOSTICS_TITLE = "Diagnostics (ArviZ, on the certified draws)"
_WIDTH, _MOST_CLASSES = 96, 10
_ASK_FOR_HOLDOUT = "often tighter; in Python, result.baselines['holdout_bound'] computes it"
_FORMATS = {"ess_bulk": "{:.0f}", "ess_tail": "{:.0f}", "r_hat": "{:.3f}"}


def upward(bound: float) -> str:
    """Four decimals, or three figures of a small bound; never rounded down."""
    places = max(4, 2 - math.floor(math.log10(bound))) if bound > 0 else 4
    return f"{math.ceil(bound * 10**places) / 10**places:.{places}f}"


def two_figures(error: float) -> str:
    return f"{error:.2g}" if error < 10 else f"{error:.0f}"


def name_target(target: Target, num_rows: int, custom_loss: bool) -> str:
    if target.kind == "tolerance set" and custom_loss:
        return f"tolerance set: training loss at most {target.value / num_rows:.4g}"
    if target.kind == "tolerance set":
        return f"tolerance set: at most {target.value:.0f} training errors"
    if target.kind == "gibbs":
        unit = "unit of loss" if custom_loss else "error"
        return f"gibbs: {target.value:.3g} nats per training {unit}"
    if target.kind == "probit":
        return f"probit: label noise of scale {target.value:.3g}"
    return target.kind


def _claim(bound: float, delta: float) -> str:
    return f"true loss <= {upward(bound)} with probability {1 - delta:.10g}"


def headline(record: Record) -> str:
    return f"Certificate: {_claim(record.bound, record.delta)}"


def scope(record: Record) -> str:
    what = "loss" if record.settings["custom_loss"] else "error"
    distinct = (
        "" if record.num_distinct is None else f", or the {record.num_distinct:,} distinct ones,"
    )
    return (
        f"It covers the average {what} of the {record.num_draws:,} draws in this result, however "
        f"they mixed, if the {record.num_certified:,} certified rows{distinct} are independent "
        "draws from the data's distribution and the prior was fixed without them."
    )


def _conditioning(record: Record, kind: str) -> str:
    if kind == "version space":
        return "version space: the prior conditioned on no training loss"
    if kind == "variational":
        return "variational: a Gaussian trained to minimise the bound"
    if kind == "tolerance set":
        return record.target
    why = {"auto": "; the version space was out of reach or far looser"}
    return f"{record.target} (a soft target{why.get(record.settings['tolerance'], '')})"


def _by_class(bounds: Mapping[Any, float]) -> str:
    words = ", ".join(f"{name!s:.24}: {upward(bound)}" for name, bound in bounds.items())
    if len(bounds) > _MOST_CLASSES or not (words.isascii() and words.isprintable()):
        words = f"from {upward(min(bounds.values()))} to {upward(max(bounds.values()))}"
    return f"{words} (a claim with a delta of its own)"


def facts(record: Record, kind: str) -> list[tuple[str, str]]:
    """Labelled lines, the bounds first."""
    lines, known = [], record.baselines.known()
    if known[COMMONEST] is not None:
        words = f"{known[COMMONEST]:.4f} (the error of always answering it, on the certified rows)"
        lines.append(("commonest class", words))
    holdout, words = known[HOLDOUT], _ASK_FOR_HOLDOUT
    if holdout is not None:
        verdict = "tighter" if holdout < record.bound else "looser"
        words = f"bound {upward(holdout)} ({verdict}; the same prior, trained on part of the rows "
        words += "and tested on the rest)"
    lines.append(("a plain hold-out", words))
    lines.append(("McAllester's bound", upward(record.bounds["mcallester"])))
    if record.vote_bound is not None:
        lines.append(("majority vote's bound", upward(record.vote_bound)))
    if record.class_bounds:
        lines.append(("bounds by class", _by_class(record.class_bounds)))
    if record.prior_bound is not None:
        text = f"{upward(record.prior_bound)} (its test-set bound; a claim with a delta of its own)"
        lines.append(("learned prior alone", text))
    if record.test_loss is not None and record.test_bound is not None:
        text = f"{record.test_loss:.4f} on {record.num_test:,} rows"
        text += f" (test-set bound {upward(record.test_bound)})"
        if record.vote_test_loss is not None:
            text += f"; majority vote {record.vote_test_loss:.4f}"
        lines.append(("held-out loss", text))
    lines += [
        ("training loss", f"{record.train_loss:.4f}"),
        ("target", _conditioning(record, kind)),
    ]
    if not math.isnan(record.log_normalizer):
        name = "ln Z" if record.whole_set_bound is None else "ln P(U)"
        each = " ".join(f"{value:.2f}" for value in record.run_log_masses[:16])
        lines += [
            (name, f"{record.log_normalizer:.2f} +/- {two_figures(record.log_normalizer_se)}"),
            (f"ln Z of {record.num_runs} runs", each + " ..." * (record.num_runs > 16)),
        ]
    used = next(iter(record.bounds))
    shares = [f"{v:.3g} {k}{' (used)' * (k == used)}" for k, v in record.delta_budget.items()]
    if (num_priors := record.settings["num_priors"]) > 1:
        shares[-1] += f"; this result's part of {record.delta:g}, among {num_priors}"
    nats = f"{record.kl:.2f} nats, or {record.kl / record.num_certified:.3g} per row"
    return [*lines, ("KL from the prior", nats), ("delta", ", ".join(shares))]


def diagnostics_cells(record: Record) -> pd.DataFrame:
    return record.diagnostics.apply(
        lambda cells: cells.map(_FORMATS.get(cells.name, "{:.4g}").format)
    )


def wrap(text: str, first: str = "  ") -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=first, subsequent_indent=" " * len(first))


def report(record: Record, kind: str) -> str:
    lines = [headline(record), wrap(scope(record)), ""]
    lines += [wrap(value, f"  {label:<23}") for label, value in facts(record, kind)]
    lines += ["", DIAGNOSTICS_TITLE, textwrap.indent(diagnostics_cells(record).to_string(), "  ")]
    for title, sentences in (("Notes", record.notes), ("Warnings", record.warnings)):
        if sentences:
            lines += ["", title, *(wrap(sentence, "  - ") for sentence in sentences)]
    return "\n".join(lines)


def single_report(
    bound: float, delta: float, train_loss: float, test_loss: float | None, kl: float
) -> str:
    held_out = "" if test_loss is None else f", held-out loss {test_loss:.4f}"
    facts = f"  training loss {train_loss:.4f}{held_out}, KL from the prior {kl:.2f} nats"
    return f"One classifier: {_claim(bound, delta)}\n{facts}"


def trained_report(
    bound: float,
    delta: float,
    num_errors: int,
    num_rows: int,
    baseline: float,
    num_distinct: int | None,
) -> str:
    words = (
        f"It made {num_errors:,} errors on {num_rows:,} rows; always answering the commonest class "
        f"errs on {baseline:.4f} of them{', which the bound does not beat' * (bound >= baseline)}. "
        "The bound holds if they are independent draws from the data's distribution, and played no "
        "part in training or choosing the model."
    )
    if num_distinct is not None:
        words += (
            f" Only {num_distinct:,} of them are distinct and new, so the bound is the larger of "
            "that from all and that from those. If equal rows are independent draws, pass "
            'repeats="independent".'
        )
    return f"Certificate: {_claim(bound, delta)}\n{wrap(words)}"


def comparison_parts(
    table: pd.DataFrame,
    results: Mapping[Any, Record],
    delta: float,
    kinds: list[str],
    what: str = "priors",
) -> tuple[str, pd.DataFrame, list[str]]:
    """A headline, cells and remarks. ``kinds`` are those of the results' targets."""
    head = (
        f"Certificates for {len(table)} {what}, all true at once"
        if len(table) > 1
        else "A certificate, true"
    )
    head += f" with probability {1 - delta:.10g}"
    table = table if "tied_with" in table else table.assign(tied_with="")
    return head, _cells(table, kinds) if results else pd.DataFrame(), _remarks(table, results)


def _cells(table: pd.DataFrame, kinds: list[str]) -> pd.DataFrame:
    done = table[table["error"] == ""]
    shown = {
        "bound": done["bound"].map(upward) + done["tied_with"].map(lambda t: "~" if t else " "),
        "target": kinds,
    }
    if done["log_mass"].notna().any():
        masses = done[["log_mass", "log_mass_se"]].to_numpy()
        shown["ln P(U)"] = ["" if math.isnan(v) else f"{v:.1f} +/- {e:.1f}" for v, e in masses]
    shown["KL"] = done["kl"].map("{:.1f}".format)
    shown["KL/row"] = done["kl_per_row"].map("{:.3f}".format)
    shown["train"] = done["train_loss"].map("{:.3f}".format)
    if done["test_loss"].notna().any():
        shown["held-out"] = done["test_loss"].map("{:.3f}".format)
        shown["gap"] = done["gap"].map("{:.3f}".format)
    shown |= {"checks": done["diagnostics"], "secs": done["seconds"].map("{:.1f}".format)}
    return pd.DataFrame(shown, index=done.index).rename_axis(None)


def _remarks(table: pd.DataFrame, results: Mapping[Any, Record]) -> list[str]:
    ties = table["tied_with"].items()
    remarks = [f"~ {name} is within Monte Carlo error of {rest}." for name, rest in ties if rest]
    if len(errors := table["commonest_class_error"].dropna().map("{:.4f}".format).unique()):
        span = errors[0] if len(errors) == 1 else f"{min(errors)} to {max(errors)}"
        remarks.insert(0, f"Always answering the commonest class errs on {span} of the rows.")
    remarks += [f"{name} failed. {why}" for name, why in table["error"].items() if why]
    remarks += [f"A plain hold-out is {_ASK_FOR_HOLDOUT}."] * bool(results)
    warnings = [result.warnings for result in results.values()]
    shared = _common(warnings) if len(results) > 1 else []
    remarks += shared
    remarks += [f"{n}: {w}" for n, r in results.items() for w in r.warnings if w not in shared]
    return remarks + _common([result.notes for result in results.values()])


def _common(lists: list[tuple[str, ...]]) -> list[str]:
    return [words for words in next(iter(lists), ()) if all(words in each for each in lists)]


def comparison_report(headline: str, cells: pd.DataFrame, remarks: list[str]) -> str:
    lines = [headline, "", *[textwrap.indent(cells.to_string(), "  "), ""] * (len(cells) > 0)]
    return "\n".join(lines + [wrap(remark, "  - ") for remark in remarks]).rstrip()
