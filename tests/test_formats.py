"""Files written in each released format must keep opening, whole. Never regenerate them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bayes_cts as cts

FORMATS = Path(__file__).parent / "formats"


@pytest.mark.parametrize("name", ["BMIND", "CARseq", "CountMIND"])
def test_a_result_of_format_1_gives_the_same_tests(name):
    with cts.load(FORMATS / f"{name}_1.nc") as idata:
        expected = pd.read_csv(FORMATS / "differential_1.csv").query("model == @name")
        table = cts.differential(idata, "condition")
        np.testing.assert_allclose(table[["log2_fc", "p_value"]], expected[["log2_fc", "p_value"]], rtol=0.01)
        assert cts.diagnose(idata).converged.all()
        assert type(cts.model_of(idata)).__name__ == name


def test_a_reference_of_format_1_opens():
    reference = cts.Reference.load(FORMATS / "reference_1.nc")
    assert reference.covariance.shape == (30, 5, 5)
    assert set(reference.conditions) == {"healthy", "severe"}
