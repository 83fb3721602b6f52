import argparse
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import gmv_graphdb as gmv
from gmv_graphdb.inference.model_loader import ModelSpec

SOURCE = """
import torch
from neighbour_of_the_net import WIDTH

class Net(torch.nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.first, self.norm = torch.nn.Linear(WIDTH, hidden), torch.nn.BatchNorm1d(hidden)

class Lightning(Net):
    load_from_checkpoint = None

    def __init__(self, hidden, pooling="sum"):
        super().__init__(hidden)
        self.pooling = pooling

def build():
    return Net(4)

built = Net(4)
number = 3
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    (tmp_path / "net.py").write_text(SOURCE)
    (tmp_path / "neighbour_of_the_net.py").write_text("WIDTH = 3")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def state():
    return ModelSpec("net.py:build").load_model().state_dict()


def add_prefix(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def load_checkpoint(checkpoint, hidden=4):
    torch.save(checkpoint, "net.pt")
    return ModelSpec("net.py:Net", Path("net.pt"), {"hidden": hidden}).load_model()


@pytest.mark.parametrize("name", ["build", "built"])
def test_a_function_or_an_object_gives_a_model_in_eval_mode(name):
    assert not ModelSpec(f"net.py:{name}").load_model().norm.training


CHECKPOINTS = {
    "bare": lambda state: state,
    "data parallel": lambda state: {"state_dict": add_prefix("module.", state), "epoch": 3},
    "compiled": lambda state: add_prefix("_orig_mod.", state),
    "lightning": lambda state: {"state_dict": add_prefix("model.", state)},
    "lightning with objects": lambda state: {
        "state_dict": add_prefix("model.", state) | {"loss.weight": torch.ones(2)},
        "hyper_parameters": {"optimiser": partial(torch.optim.Adam, lr=0.1), "loss": torch.nn.MSELoss()},
    },
    "own key": lambda state: {"gnn": state, "optimizer": {"state": {0: {"step": torch.ones(1)}}}},
    "with settings": lambda state: {
        "model_state_dict": state,
        "ema": {key: value * 0 for key, value in state.items()},
        "args": argparse.Namespace(hidden=4, directory=Path("runs"), device=torch.device("cpu")),
        "best": [np.float64(0.5), np.float32(1), np.int64(2), np.bool_(True), np.arange(3)],
        "torch": torch.__version__,
    },
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpoints_load_as_training_scripts_save_them(state, kind):
    assert torch.equal(load_checkpoint(CHECKPOINTS[kind](state)).first.weight, state["first.weight"])


def test_weights_that_do_not_fit_are_listed(state):
    state["extra.weight"] = state.pop("norm.bias")
    with pytest.raises(gmv.Error, match=r"(?s)Missing.*norm\.bias.*Not in the model: extra\.weight"):
        load_checkpoint(state)
    with pytest.raises(gmv.Error, match=r"first\.weight is \[4, 3\] but the model's is \[5, 3\]"):
        load_checkpoint(state, hidden=5)


def test_lightning_hyperparameters_are_constructor_arguments(state):
    settings = {"hidden": 4, "pooling": "max", "batch_size": 32}
    torch.save({"state_dict": state, "hyper_parameters": settings}, "net.pt")
    assert ModelSpec("net.py:Lightning", Path("net.pt")).load_model().pooling == "max"
    torch.save({"state_dict": state, "hyper_parameters": settings | {"pooling": torch.nn.ReLU()}}, "net.pt")
    with pytest.raises(gmv.Error, match="--arg pooling"):
        ModelSpec("net.py:Lightning", Path("net.pt")).load_model()
    assert ModelSpec("net.py:Lightning", Path("net.pt"), {"pooling": "mean"}).load_model().pooling == "mean"


def test_layers_beside_the_model_are_not_dropped(state):
    with pytest.raises(gmv.Error, match="do not fit"):
        load_checkpoint(add_prefix("encoder.", state) | {"head.weight": torch.ones(1)})


@pytest.mark.parametrize("settings", [{}, {"hyper_parameters": {}}])
def test_a_checkpoint_never_runs_code(state, settings):
    class CreatesFile:
        def __reduce__(self):
            return open, ("touched", "w")

    with pytest.raises(gmv.Error, match="could run code"):
        load_checkpoint({"state_dict": state, "extra": CreatesFile()} | settings)
    assert not Path("touched").exists()


def test_several_sets_of_weights_are_refused_as_ambiguous(state):
    with pytest.raises(gmv.Error, match="teacher, student"):
        load_checkpoint({"teacher": state, "student": state})


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (ModelSpec("net.py"), "FILE:NAME"),
        (ModelSpec("other.py:Net"), "no file other.py"),
        (ModelSpec("net.py:Nett"), "defines: Net, Lightning, build"),
        (ModelSpec("net.py:Net"), "hidden.*--arg"),
        (ModelSpec("net.py:number"), "type int"),
        (ModelSpec("net.py:built", arguments={"hidden": 2}), "already built"),
        (ModelSpec("no_such_package.net:Net"), "ModuleNotFoundError"),
        (ModelSpec("net.py:build", Path("none.pt")), "no file none.pt"),
        (ModelSpec("net.py:build", Path("net.py")), "not a file of weights"),
        (ModelSpec("net.py:build", device="cuda:99"), "--device cpu"),
    ],
)
def test_a_model_that_cannot_be_loaded_raises_with_the_cause(spec, message):
    with pytest.raises(gmv.Error, match=message):
        spec.load_model()
