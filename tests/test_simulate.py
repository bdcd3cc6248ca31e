import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayes_cts import simulate
from bayes_cts.errors import InputError


def is_case(simulation):
    return (simulation.study.samples["condition"] == "case").to_numpy()


@pytest.mark.parametrize("make", [simulate.carseq, simulate.bmind])
def test_the_seed_fixes_the_data(make):
    first, again, other = (make(30, 40, seed=seed).study for seed in (1, 1, 2))
    assert first.bulk.equals(again.bulk) and not first.bulk.equals(other.bulk)
    assert list(first.samples["condition"].cat.categories) == ["control", "case"]


def test_carseq_counts_have_the_true_means_in_each_group():
    simulation = simulate.carseq(3000, 60, (3, 0.5, 1), changed_share=0.5, fraction_error=0.5)
    samples, shares = simulation.study.samples, simulation.fractions.to_numpy().T
    levels = [simulation.baseline.to_numpy(), (simulation.baseline * 2**simulation.log2_fc).to_numpy()]
    mean = np.where(is_case(simulation), levels[1] @ shares, levels[0] @ shares) * samples["depth"].to_numpy()
    typical = (samples["rin"] - 7.61).abs().to_numpy() < 0.3
    for group in (is_case(simulation), ~is_case(simulation)):
        ratio = (simulation.study.bulk / mean).loc[:, typical & group]
        assert ((ratio.mean(axis=1) - 1).abs() < 4.5 * ratio.sem(axis=1)).all()


def test_carseq_genes_follow_the_papers_distribution():
    logs = np.log(simulate.carseq(4, 20_000, 1).baseline.to_numpy())
    # At the mean RIN, a level is log gamma + 7.61 beta.
    shared = 7.61**2 * 0.05 - 2 * 7.61 * 0.24
    assert logs.mean() == pytest.approx(-0.6 - 7.61 * 0.09, abs=0.05)
    np.testing.assert_allclose(np.cov(logs.T), shared + 2.58 + 0.81 * np.eye(6), atol=0.11)


@pytest.mark.parametrize("folds", [(2, 4, 1), (1, 2, 4, 1, 1, 1), {"Inh": 4, "Exc": 2}])
def test_fold_changes_by_pattern_position_or_name(folds):
    truth = simulate.carseq(10, 100, folds).log2_fc
    assert truth.value_counts().to_dict() == {(0,) * 6: 80, (0, 1, 2, 0, 0, 0): 10, (0, -1, -2, 0, 0, 0): 10}


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.floats(0, 1), st.floats(0, 1), st.integers(0, 100))
def test_one_fold_change_hits_one_type_in_each_changed_gene(share, spread, seed):
    truth = simulate.carseq(6, 50, 2, changed_share=share, effect_spread=spread, seed=seed).log2_fc
    hits = (truth != 0).sum(axis=1)
    assert hits.max() <= 1 and hits.sum() == round(50 * share)


def test_harder_settings():
    hard = simulate.carseq(
        1000,
        400,
        2,
        changed_share=1,
        effect_spread=0.5,
        case_share=0.2,
        composition={"Astro": 2},
        fraction_error=0.2,
    )
    case = is_case(hard)
    assert case.sum() == 200 and (hard.log2_fc != 0).any().all()
    assert np.log(hard.log2_fc.abs().max(axis=1)).std() == pytest.approx(0.5, abs=0.07)
    assert hard.fractions["Astro"][case].mean() == pytest.approx(24.18 / 96.75, abs=0.013)
    assert hard.fractions["Astro"][~case].mean() == pytest.approx(12.09 / 84.66, abs=0.006)
    error = np.log(hard.study.fractions / hard.fractions)
    assert (error["Exc"] - error["Inh"]).std() == pytest.approx(0.2 * 2**0.5, abs=0.025)


def test_the_batch_is_hidden_confounded_and_hits_some_genes():
    simulation = simulate.carseq(400, 300, 1, batch_sd=3, batch_share=0.3, batch_confounding=0.4)
    batch, case = simulation.batch.to_numpy(), is_case(simulation)
    assert batch[case].mean() - batch[~case].mean() == pytest.approx(0.4)
    assert "batch" not in simulation.study.samples
    scaled = simulation.study.bulk / simulation.study.depth
    shift = np.log(scaled.loc[:, batch == 1].mean(axis=1) / scaled.loc[:, batch == 0].mean(axis=1))
    assert (shift.abs() > 0.5).mean() == pytest.approx(0.3 * 0.87, abs=0.1)


def test_bmind_is_its_equation_plus_unit_noise():
    simulation = simulate.bmind(300, 1000, 6, effect_size=3)
    shares, samples = simulation.fractions.to_numpy(), simulation.study.samples
    before = simulation.study.bulk.to_numpy() - simulation.log2_fc.to_numpy() @ shares.T * is_case(simulation)
    noise = before - (samples["c1"] + shares @ np.arange(1, 7) / 10 * samples["c2"]).to_numpy()
    assert noise.mean() == pytest.approx(0, abs=0.008) and noise.std() == pytest.approx(1, abs=0.007)
    changes = simulation.log2_fc.to_numpy()
    assert np.count_nonzero(changes) == 200 * 6 / 3
    np.testing.assert_allclose(changes[changes != 0], 3 * before.std())


def test_score_counts_by_hand():
    simulation = simulate.carseq(6, 10, {"Exc": 2})
    changed = simulation.log2_fc.index[simulation.log2_fc["Exc"] != 0]
    null = simulation.log2_fc.index.difference(changed)
    rows = [
        (null[0], "Exc", 0.001, 0.01),
        (changed[0], "Exc", 0.002, 0.01),
        (changed[0], "Inh", 0.003, 0.01),
        (changed[1], "Exc", 0.004, 0.5),
        (null[1], "OPC", 0.9, 1),
        (null[2], "OPC", np.nan, np.nan),
    ]
    table = pd.DataFrame(rows, columns=["gene", "cell_type", "p_value", "q_value"])
    expected = [2, 1, 2, 2 / 3, 0.5, 0.5, 1, 0.5, 5 / 60]
    np.testing.assert_allclose(simulation.score(table), expected)
    with pytest.raises(InputError, match="repeats"):
        simulation.score(pd.concat([table, table]))
    with pytest.raises(InputError, match="lacks"):
        simulation.score(table.replace("OPC", "T cell"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fold_changes": (2, 1)}, "one number, three"),
        ({"fold_changes": {"Neuron": 2}}, "'Astro'"),
        ({"fold_changes": -1}, "positive ratios"),
        ({"case_share": 0}, "empty"),
        ({"changed_share": 20}, "between 0 and 1"),
        ({"fraction_error": -1}, "positive number"),
        ({"genes": 0}, "at least 1"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(InputError, match=message):
        simulate.carseq(**{"samples": 10, "genes": 20} | options)
