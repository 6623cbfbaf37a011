"""The installed ArviZ takes what `to_arviz` returns, and opens what `save` writes."""

import dataclasses
from urllib.parse import unquote

import arviz as az
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from released import FIXTURES

import pacjax
from pacjax.storage.groups import safe_name

matplotlib.use("agg")
PATH = FIXTURES / "format1_linear_table.nc"
NAMES = ["a/b", "a:b", "a%2Fb", "a%3Ab", "chain", "draw", "w", "w_dim_0", ".", "~w", "σ ", "a\n"]


@pytest.fixture(scope="module")
def result():
    return pacjax.load(PATH)


def test_each_live_run_is_a_chain(result):
    data, chains = result.to_arviz(), result._draws.chains
    assert type(data).__name__ == ("InferenceData" if az.__version__ < "1" else "DataTree")
    assert data.posterior["w"].dims == ("chain", "draw", "w_dim_0")
    assert data.posterior.sizes["chain"] == np.isfinite(result.run_log_masses).sum()
    np.testing.assert_array_equal(data.posterior["b"], result._sites["b"][chains])
    assert list(az.summary(data).index) == ["b", "w[0]", "w[1]", "w[2]"]
    r_hat = az.rhat(data.sample_stats["noise_norm"].to_dataset())["noise_norm"]
    assert float(r_hat) == pytest.approx(result.diagnostics.loc["noise_norm", "r_hat"])
    assert len(az.summary(data, group="sample_stats", var_names="mean_margin")) == 1


@pytest.mark.parametrize("plot", ["plot_trace", "plot_forest"])
def test_arviz_plots_it(result, plot):
    getattr(az, plot)(result.to_arviz(), var_names=["b"])
    plt.close("all")


def test_names_are_escaped_reversibly():
    safe = [safe_name(name) for name in NAMES]
    assert [unquote(name.replace(":", "/")) for name in safe] == NAMES
    assert safe_name("net/Dense_0.kernel") == "net:Dense_0.kernel"


def test_plain_arviz_opens_a_saved_file_whatever_the_names(result, tmp_path):
    rng, size = np.random.default_rng(0), len(result._draws.counts)
    sites = {name: rng.normal(size=(size, 2)) for name in NAMES} | {"on": rng.random(size) < 0.5}
    # As if the model were the user's own, and so not rebuilt.
    state = result._saved.state._replace(ready=None)
    odd = dataclasses.replace(result, _saved=result._saved._replace(sites=sites, state=state))
    odd.save(tmp_path / "odd.nc")
    opened, direct = az.from_netcdf(tmp_path / "odd.nc"), odd.to_arviz()
    assert len(az.summary(opened, kind="stats", var_names=["a:b", "%64raw"])) == 4
    assert len(opened.posterior.data_vars) == len(sites)
    for name, values in direct.posterior.data_vars.items():
        np.testing.assert_array_equal(opened.posterior[name].values, values.values, strict=True)
    assert opened.posterior.attrs["bound"] == result.bound
    assert opened.attrs["pacjax_format"] == 1
    assert opened.attrs["data_fingerprint"] == result.settings["fingerprint"]
    assert list(pacjax.load(tmp_path / "odd.nc").samples) == list(sites)
