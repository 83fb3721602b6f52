"""A call that must run again eagerly starts from the state that it first had."""

import random

import numpy as np
import torch

import gmv_graphdb as gmv


def scale_randomly(x):
    states = x * random.random() * np.random.rand()
    states.data = states.data + 1  # a proxy can't do this
    return states


def test_the_second_run_draws_the_same_numbers_from_python_and_numpy():
    shared, results = gmv.share(scale_randomly, always=True), []
    for function in (shared, scale_randomly):
        random.seed(0)
        np.random.seed(0)
        results.append(function(torch.ones(10, 4)))
    assert torch.equal(*results)
    assert shared.report().shared_calls == 0
