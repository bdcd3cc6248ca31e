import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from studies import log_study

import bayes_cts as cts
from bayes_cts.data.design import Design, require_identified
from bayes_cts.errors import InputError


@pytest.fixture
def samples():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "group": np.tile(["case", "control", "L2/3"], 12),
            "sex": np.repeat(["F", "M"], 18),
            "age at death": rng.uniform(20, 80, 36),
            "rin": rng.normal(7, 1, 36),
            "dose": np.tile([10, 2], 18),
        },
        index=[f"s{i}" for i in range(36)],
    )


def coefficients(design, response):
    return np.linalg.lstsq(np.c_[np.ones(len(response)), design.matrix], response)[0][1:]


def test_contrasts_recover_differences_of_group_means(samples):
    response = pd.Series(np.random.default_rng(1).normal(size=36), samples.index)
    means = response.groupby([samples.group, samples.sex]).mean()
    design = Design("~ group * sex", samples)
    fitted = coefficients(design, response)
    in_women, in_men = means["case"] - means["L2/3"]

    def estimate(*args, **kwargs):
        (weights,) = design.contrasts(*args, **kwargs).values()
        return weights @ fitted

    assert estimate("group", ("case", "L2/3")) == pytest.approx((in_women + in_men) / 2)
    assert estimate("group", ("case", "L2/3"), at={"sex": "M"}) == pytest.approx(in_men)
    assert estimate("group:sex", ("case", "L2/3")) == pytest.approx(in_men - in_women)
    assert estimate("group", {"case": 1, "L2/3": -1}, at={"sex": "F"}) == pytest.approx(in_women)


def test_numbers_are_reported_in_their_own_unit(samples):
    design = Design("~ `age at death` + np.log(rin) + I(rin ** 2)", samples)
    fitted = coefficients(design, 0.3 * samples["age at death"] - 2 * np.log(samples.rin))
    assert design.contrasts("age at death")["per unit of age at death"] @ fitted == pytest.approx(0.3)
    assert design.contrasts("np.log(rin)")["per unit of np.log(rin)"] @ fitted == pytest.approx(-2)


def test_baseline_rule(samples):
    def labels(table, term, **options):
        return list(Design("~ group + C(dose)", table, **options).contrasts(term))

    assert labels(samples, "group") == ["L2/3 vs control", "case vs control"]
    assert labels(samples, "dose") == ["10 vs 2"]
    assert labels(samples, "group", baseline={"group": "case"})[0] == "L2/3 vs case"
    ordered = samples.assign(group=pd.Categorical(samples.group, ["L2/3", "case", "control"]))
    assert labels(ordered, "group")[0] == "case vs L2/3"


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.integers(2, 6), st.data())
def test_no_level_is_privileged_by_the_prior(count, data):
    design = Design("~ group", pd.DataFrame({"group": list("abcdef"[:count]) * 2}))
    pair = data.draw(st.permutations("abcdef"[:count]))[:2]
    (weights,) = design.contrasts("group", pair).values()
    assert weights @ design.prior_covariance @ weights == pytest.approx(1)


@pytest.mark.parametrize(
    ("formula", "change", "message"),
    [
        ("~ batch", {}, "'batch', which the sample table lacks"),
        ("~ np.log(batch)", {}, "'batch', which the sample table lacks"),
        ("~ rin", {"rin": [np.nan] + [1.0] * 35}, "missing for 's0'"),
        ("~ rin", {"rin": 1.0}, "same in every sample"),
        ("~ sex", {"sex": "F"}, "no other group"),
        ("~ sex", {"sex": pd.Categorical(["F", "M"] * 18, ["F", "M", "X"])}, "No sample has sex = 'X'"),
        ("~ group:sex", {}, r"Write group \* sex"),
        ("y ~ sex", {}, "must be a formula"),
        ("~ sex +", {}, "must be a formula"),
    ],
)
def test_bad_formulas_name_the_cause(samples, formula, change, message):
    with pytest.raises(InputError, match=message):
        Design(formula, samples.assign(**change))


def test_unidentified_designs_name_the_cause(samples):
    fractions = pd.DataFrame(np.random.default_rng(2).dirichlet([3] * 3, 36), samples.index, list("ABC"))

    def check(fractions, cell, bulk, table=samples):
        require_identified(fractions, Design(cell, table), Design(bulk, table))

    check(fractions, "~ sex", "~ rin")
    with pytest.raises(InputError, match=r"'sex\[M\]', 'site\[M\]' are confounded"):
        check(fractions, "~ sex", "~ site", samples.assign(site=samples.sex))
    with pytest.raises(InputError, match=r"36 mean parameters .* only 36 samples"):
        check(fractions, "~ group * sex * rin", None)
    with pytest.raises(InputError, match="'the fraction of A', 'the fraction of B'"):
        check(fractions.assign(B=fractions.A), None, None)


def test_a_stray_word_does_not_turn_a_measurement_into_groups(tmp_path, monkeypatch):
    ages = [str(age) for age in np.arange(40) % 12 + 30]
    study = log_study().assign(age=["n.d.", *ages[1:]])
    model = cts.BMIND(study, bulk_effects="~ age")
    for analysis in (model.fit, lambda: cts.interaction_test(study, "condition", bulk_effects="~ age")):
        with pytest.raises(cts.InputError, match=r"'n\.d\.'.*C\(age\)"):
            analysis()
    assert (
        len(cts.BMIND(study, bulk_effects="~ C(age)").fit("g0", method="laplace").posterior.bulk_term) == 12
    )

    with monkeypatch.context() as patch:  # as version 0.1.0 would have saved it
        patch.setattr(Design, "require_intact_numbers", lambda self: None)
        cts.save(model.fit("g0", method="laplace"), tmp_path / "old.nc")
    assert cts.write_report(cts.load(tmp_path / "old.nc"), tmp_path / "old.html").exists()
    assert cts.model_of(cts.load(tmp_path / "old.nc")).bulk_design.columns == model.bulk_design.columns
