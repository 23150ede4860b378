import pytest
import torch
from torch.distributions import Normal

import megatron_dynemb as de
from tests.probes import ids

KEYS = torch.arange(4000)


def truncated(mean, std, low, high):
    cdf = Normal(mean, std).cdf
    bottom, top = cdf(torch.tensor([low, high], dtype=torch.float64))
    return lambda x: (cdf(x) - bottom) / (top - bottom)


@pytest.mark.parametrize(
    ("init", "cdf"),
    [
        (de.Uniform(low=-1, high=3), lambda x: (x + 1) / 4),
        (de.Normal(mean=1, std=2), Normal(1, 2).cdf),
        (de.TruncatedNormal(std=0.5), truncated(0, 0.5, -1, 1)),
        (de.TruncatedNormal(mean=1, std=1, low=1.5, high=4), truncated(1, 1, 1.5, 4)),
    ],
)
def test_values_have_the_distribution_and_are_independent(init, cdf):
    rows = de.Table("t", 100, init=init).read(KEYS).double()
    quantiles = cdf(rows.flatten().sort().values)
    assert quantiles[0] >= 0 and quantiles[-1] <= 1
    # Kolmogorov-Smirnov: a right sampler exceeds 1.95 / sqrt(n) once in a thousand.
    distance = (quantiles - torch.linspace(0, 1, len(quantiles))).abs().max()
    assert distance < 1.95 / len(quantiles) ** 0.5
    for a, b in ((rows[1:], rows[:-1]), (rows[:, 1:], rows[:, :-1])):
        assert torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1].abs() < 0.006


def test_the_normal_is_the_quantile_function_of_the_uniform_far_into_the_tails():
    uniform = de.Table("t", 500, init=de.Uniform(low=-1, high=1)).read(KEYS).double()
    normal = de.Table("t", 500, init=de.Normal(std=1)).read(KEYS).double()
    assert normal.abs().max() > 4.5
    torch.testing.assert_close(normal, 2**0.5 * uniform.erfinv(), rtol=1e-5, atol=0)


def test_a_constant():
    assert de.Table("t", 3, init=de.Constant(value=0.25)).read(ids(1, 2)).unique() == 0.25


def test_a_initial_value_depends_on_seed_name_and_key_alone():
    torch.manual_seed(1)
    row = de.Table("t", 8).read(ids(5))
    torch.manual_seed(2)
    assert torch.equal(de.Table("t", 8).read(ids(9, 5))[1:], row)
    others = de.Table("u", 8).read(ids(5)), de.Table("t", 8, seed=1).read(ids(5))
    for other in (*others, de.Table("t", 8).read(ids(5 + 2**32))):
        assert (other != row).all()


def test_initial_values_never_change_between_releases():
    """Keys that were never stored read as these, so saved models depend on them."""
    assert de.Table("items", 3, seed=7).read(ids(-1))[0].tolist() == [
        0.012558885850012302,
        -0.0009388669859617949,
        0.012215990573167801,
    ]
