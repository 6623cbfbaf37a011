"""`CertifiedClassifier` as scikit-learn and its users expect one."""

import subprocess
import sys

import datasets
import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import check_estimator

import pacjax
from pacjax import CertifiedClassifier, priors

X, Y, (X_TEST, Y_TEST) = datasets.teacher(60, 3)


@pytest.mark.slow
def test_it_passes_scikit_learns_checks():
    """With a process, which compiles least."""
    why = {"check_classifier_data_not_an_array": "a DataFrame is scaled, and an array is not"}
    model = CertifiedClassifier(priors.rbf(), effort=0.05)
    found = check_estimator(model, expected_failed_checks=why, on_skip=None)
    assert sum(check["status"] == "passed" for check in found) > 40
    # The rest of that check.
    from_lists = model.fit(X.tolist(), Y.tolist()).predict(X_TEST.tolist())
    assert (from_lists == model.fit(X, Y).predict(X_TEST)).all()


@pytest.mark.slow
def test_the_bound_is_that_of_what_predicts():
    vote, one = (CertifiedClassifier(effort=0.1, rule=r).fit(X, Y) for r in ("vote", "single"))
    result = pacjax.analyze(priors.linear(), X, Y, effort=0.1)
    assert (vote.result_.bound, vote.bound_) == (result.bound, result.vote_bound)
    assert one.bound_ == result.single().bound > 1 - one.score(X_TEST, Y_TEST)
    assert (one.predict(X_TEST) == result.single().predict(X_TEST)).all()
    assert (one.predict_proba(X_TEST).argmax(axis=1) == one.predict(X_TEST)).all()
    with pytest.raises(ValueError, match="rule must be one of"):
        CertifiedClassifier(rule="mean").fit(X, Y)


@pytest.mark.slow
def test_a_pipeline_with_a_table_and_a_choice_of_priors_is_cross_validated():
    frame = pd.DataFrame({"size": 1e4 * X[:, 0], "side": np.where(Y, "up", "down")})
    model = CertifiedClassifier({"a": priors.rbf(2.0), "b": priors.rbf(4.0)}, effort=0.1)
    pipeline = make_pipeline(FunctionTransformer(), model)
    found = cross_validate(pipeline, frame, Y, cv=2, return_estimator=True, error_score="raise")
    for fitted, score in zip(found["estimator"], found["test_score"], strict=True):
        assert 1 - score < 0.2 and sum(fitted[-1].result_.delta_budget.values()) < 0.0251
        assert list(fitted[-1].feature_names_in_) == ["size", "side"]


@pytest.mark.slow
def test_without_scikit_learn_all_else_imports():
    code = "import sys; sys.modules['sklearn'] = None\nfrom pacjax import *\nCertifiedClassifier()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ImportError: CertifiedClassifier needs scikit-learn" in done.stderr
