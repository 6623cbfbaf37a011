"""Engines made by hand, for tests that go below `analyze`."""

import dataclasses

import numpy as np

from pacjax import devices
from pacjax.certificate.certify import spend
from pacjax.data.options import Options
from pacjax.data.study import make_study
from pacjax.engines.contract import Problem
from pacjax.families.table import family_of
from pacjax.progress.bar import untracked


def make_engine(kind, prior, x, y, classes=(0, 1), **settings):
    options = Options(progress=False, **settings)
    study = make_study(x, y, None, list(classes), dataclasses.replace(options, prior_fraction=0))
    with devices.precision(np.float32):
        family, study = family_of(prior).of(prior, study, options)
    events = spend(options, len(x), kind.soft_only)
    return kind(Problem(family, study.rows, options), events, untracked)
