"""Which losses have diverged. Each curve is a function of the step and a random generator."""

import math
import random

import pytest

from gpuwatch.sampling.loss_trend import LossTrend


def language_model(step, draw):
    return 3 + 7.8 * math.exp(-step / 150) + draw.gauss(0, 0.08)


def classifier(step, draw):
    return (0.02 + 2.3 * math.exp(-step / 100)) * draw.lognormvariate(0, 0.3 + step / 2000)


def judged(curve, seed):
    draw, trend, steps = random.Random(seed), LossTrend(), list(range(1, 3001))
    rises, spikes, trend.opening = [], [], curve(1, draw)
    for start in range(0, len(steps), 7):
        part = steps[start : start + 7]
        spikes += trend.add(part, [curve(step, draw) for step in part])
        rises.append(trend.rise)
    return rises, spikes


STEADY = {
    "language model": language_model,
    "classifier": classifier,
    "warm restarts": lambda step, draw: language_model(step, draw) + math.exp(-(step % 1000) / 300),
    "a term that is phased in": lambda step, draw: 1 + min(step / 500, 3) + draw.gauss(0, 0.05),
    "a distance from its own copy": lambda step, draw: (
        1e-4 if step == 1 else draw.uniform(0.1, 0.2)
    ),
    "a bad start that passes": lambda step, draw: classifier(step, draw) + 40 * (1 < step < 40),
    "policy gradient": lambda step, draw: draw.gauss(step / 100, 1 + step / 100),
    "diffusion": lambda step, draw: (0.1 + math.exp(-step / 50)) * draw.expovariate(1),
    "a spike that passes": lambda step, draw: (
        language_model(step, draw) + (step >= 1500) * 6 * math.exp(-abs(step - 1500) / 40)
    ),
}
DIVERGING = {
    "back to guessing": lambda step, draw: language_model(step, draw) + (step >= 1500) * 4,
    "a dead network": lambda step, draw: classifier(step, draw) if step < 1500 else 2.3,
    "a fine-tuning that breaks": lambda step, draw: draw.gauss(1.3 if step < 1500 else 7, 0.1),
    "an explosion": lambda step, draw: (
        language_model(step, draw) * (1 if step < 1500 else 3 * 1.01 ** (step - 1500))
    ),
}


@pytest.mark.parametrize("name", STEADY)
def test_a_noisy_or_recovering_loss_never_raises_an_alarm(name):
    for seed in range(10):
        assert not any(judged(STEADY[name], seed)[0])


@pytest.mark.parametrize("name", DIVERGING)
def test_a_lasting_rise_is_found_at_its_step(name):
    for seed in range(10):
        rises, _ = judged(DIVERGING[name], seed)
        assert 1497 <= rises[-1].step <= 1500 and rises[1620 // 7] is not None


def test_a_loss_that_the_first_update_threw_up_has_diverged():
    rises, _ = judged(lambda step, draw: 4.2 if step == 1 else draw.uniform(25, 100), 0)
    assert (rises[-1].step, rises[-1].trend) == (2, 4.2)


def test_a_spike_is_one_event_and_plain_noise_is_none():
    assert [spike.step for spike in judged(STEADY["a spike that passes"], 0)[1]] in ([1500], [1501])
    assert judged(language_model, 0)[1] == []
