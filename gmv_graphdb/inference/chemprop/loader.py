"""Build a `ChempropNetwork` from a `.pt` or `.ckpt` file. Whatever it does not recognise is refused."""

import inspect
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from gmv_graphdb.errors import ModelError
from gmv_graphdb.inference.checkpoint import Placeholder, read_checkpoint
from gmv_graphdb.inference.chemprop.features import FeatureEncoder, find_feature_mode
from gmv_graphdb.inference.chemprop.network import (
    HEADS,
    Aggregation,
    ChempropNetwork,
    Head,
    MessagePassing,
    OutputColumn,
    Predictor,
)
from gmv_graphdb.inference.user_code import describe_exception

type Hyperparameters = Mapping[str, Any]
type Weights = dict[str, Tensor]

# The hyperparameters that are implemented, or that affect only training.
_KNOWN_HYPERPARAMETERS = {
    "model": "message_passing agg predictor batch_norm X_d_transform metrics warmup_epochs init_lr max_lr "
    "final_lr _instantiator",
    "message_passing": "cls d_v d_e d_h bias depth dropout activation undirected d_vd V_d_transform "
    "graph_transform",
    "agg": "cls dim norm output_size",
    "predictor": "cls n_tasks n_classes input_dim hidden_dim n_layers dropout activation criterion "
    "task_weights threshold output_transform spectral_activation",
}
_TRAINING_KEY_PREFIXES = ("metrics.", "predictor.criterion.")
_AGGREGATIONS = ("MeanAggregation", "SumAggregation", "NormAggregation", "AttentiveAggregation")
_ACTIVATIONS = {"relu": nn.ReLU, "prelu": nn.PReLU, "tanh": nn.Tanh, "elu": nn.ELU, "selu": nn.SELU}
_EXTRA_DESCRIPTORS = "it was trained with extra descriptors or --molecule-featurizers"


class _Unsupported(Exception):
    """The message says which feature of the model is not implemented."""


def load_network(path: Path) -> ChempropNetwork:
    """Return the network in `path`, a file that chemprop v2 saved."""
    checkpoint = read_checkpoint(path)
    content = checkpoint if isinstance(checkpoint, Mapping) else {}
    settings = content.get("hyper_parameters")
    if "args" in content and any(".encoder." in key for key in content.get("state_dict", ())):
        raise ModelError(f"{path} is a model of chemprop v1. Convert it with `chemprop convert`.")
    if not isinstance(settings, Mapping) or "message_passing" not in settings:
        raise ModelError(
            f"{path} is not a model of chemprop v2. For another checkpoint, name the model's class too: "
            f"--model net.py:Net --weights {path}."
        )
    try:
        return _build_network(settings, dict(content["state_dict"]), content.get("output_columns"))
    except _Unsupported as error:
        raise ModelError(
            f"{path} is not supported: {error}. Use `chemprop predict`, or gmv.share(model) in Python."
        ) from None
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ModelError(
            f"{path} is incomplete, or from an unknown version of chemprop ({describe_exception(error)}). "
            "Save it again with chemprop.models.save_model."
        ) from error


def _build_network(settings: Hyperparameters, weights: Weights, tasks: list[str] | None) -> ChempropNetwork:
    message_passing, features = _build_message_passing(settings["message_passing"], weights)
    for part, known_names in _KNOWN_HYPERPARAMETERS.items():
        for name, value in (settings if part == "model" else settings[part]).items():
            if name not in known_names.split() and value is not None and value is not False:
                raise _Unsupported(f"it has the unknown hyperparameter `{name}`")
    width = message_passing.W_o.out_features
    if weights["predictor.ffn.0.0.weight"].size(1) != width:
        raise _Unsupported(_EXTRA_DESCRIPTORS)
    predictor, columns = _build_predictor(settings["predictor"], weights, tasks)
    batch_norm = nn.BatchNorm1d(width) if "bn.running_mean" in weights else nn.Identity()
    aggregation = _build_aggregation(settings["agg"], weights)
    network = ChempropNetwork(features, message_passing, aggregation, batch_norm, predictor, columns)
    weights = {key: value for key, value in weights.items() if not key.startswith(_TRAINING_KEY_PREFIXES)}
    missing_keys, unexpected_keys = network.load_state_dict(weights, strict=False)
    if unexpected_keys:
        raise _Unsupported(f"it has the extra weights `{unexpected_keys[0]}`")
    for key in missing_keys:
        if not key.startswith(("features.", "predictor.output_transform.")):
            raise KeyError(key)
    return network


def _build_message_passing(
    settings: Hyperparameters, weights: Weights
) -> tuple[MessagePassing, FeatureEncoder]:
    name = settings["cls"].__name__
    if name == "MulticomponentMessagePassing":
        raise _Unsupported("it is a multicomponent model, with several SMILES in a row")
    if name.startswith("MAB"):
        raise _Unsupported("it predicts atom or bond targets")
    name = _get_class_name(settings["cls"], ("BondMessagePassing", "AtomMessagePassing"))
    if settings.get("d_vd"):
        raise _Unsupported(_EXTRA_DESCRIPTORS)
    mode = find_feature_mode(settings["d_v"], settings["d_e"])
    if mode is None or any(key.startswith("message_passing.graph_transform.") for key in weights):
        raise _Unsupported(
            f"it takes reactions, or extra or custom features ({settings['d_v']} for an atom and "
            f"{settings['d_e']} for a bond)"
        )
    _check_transform(settings.get("graph_transform"), "GraphTransform")
    for transform in getattr(settings.get("graph_transform"), "state", {}).get("_modules", {}).values():
        _check_transform(transform, "Identity")
    linears = [_build_linear(weights, f"message_passing.{name}") for name in ("W_i", "W_h", "W_o")]
    activation = _build_activation(settings["activation"])
    module = MessagePassing(
        linears, activation, settings["depth"], name == "BondMessagePassing", settings["undirected"]
    )
    return module, FeatureEncoder(mode)


def _build_aggregation(settings: Hyperparameters, weights: Weights) -> Aggregation:
    name = _get_class_name(settings["cls"], _AGGREGATIONS)
    if settings.get("dim"):
        raise _Unsupported(f"it aggregates over dimension {settings['dim']}")
    attention = _build_linear(weights, "agg.W") if name == "AttentiveAggregation" else None
    norm = settings.get("norm", 100.0) if name == "NormAggregation" else 1.0
    return Aggregation(name == "MeanAggregation", attention, float(norm))


def _build_predictor(
    settings: Hyperparameters, weights: Weights, tasks: list[str] | None
) -> tuple[Predictor, list[OutputColumn]]:
    head = HEADS[_get_class_name(settings["cls"], HEADS)]
    _check_transform(settings.get("output_transform"), "UnscaleTransform")
    linear = _build_linear(weights, "predictor.ffn.0.0")
    ffn = nn.Sequential(nn.Sequential(linear))
    while f"predictor.ffn.{len(ffn)}.2.weight" in weights:
        linear = _build_linear(weights, f"predictor.ffn.{len(ffn)}.2")
        ffn.append(nn.Sequential(_build_activation(settings["activation"]), nn.Identity(), linear))
    class_count = settings["n_classes"] if head.has_classes else 1
    task_count = linear.out_features // (head.values_per_task * class_count)
    # A .ckpt has no task names. These are chemprop's defaults.
    tasks = [f"pred_{index}" for index in range(task_count)] if tasks is None else list(map(str, tasks))
    if len(tasks) != task_count:
        raise ValueError(f"it names {len(tasks)} tasks, but has {task_count}")
    predictor = Predictor(ffn, head, task_count, settings.get("spectral_activation"))
    return predictor, _list_output_columns(head, tasks, class_count)


def _list_output_columns(head: Head, tasks: list[str], class_count: int) -> list[OutputColumn]:
    if head.has_classes:
        classes = range(class_count)
        return [OutputColumn(f"{task}_prob_{index}", False, task) for task in tasks for index in classes]
    uncertainties = [OutputColumn(f"{task}_unc", False) for task in tasks if head.values_per_task > 1]
    return [*map(OutputColumn, tasks), *uncertainties]


def _build_linear(weights: Weights, name: str) -> nn.Linear:
    out_features, in_features = weights[f"{name}.weight"].shape
    return nn.Linear(in_features, out_features, bias=f"{name}.bias" in weights)


def _build_activation(saved: str | Placeholder) -> nn.Module:
    """Return the activation that `saved` describes: a name, a member of chemprop's enum, or a module."""
    if isinstance(saved, Placeholder) and isinstance(saved.state, Mapping):
        module_name, _, name = saved.qualified_name.rpartition(".")
        if module_name != nn.modules.activation.__name__ or name not in nn.modules.activation.__all__:
            raise _Unsupported(f"it has the custom activation {saved.qualified_name}")
        module_class = getattr(nn, name)
        names = inspect.signature(module_class).parameters.keys() & saved.state.keys()
        return module_class(**{name: saved.state[name] for name in names})
    name = str(saved.arguments[-1] if isinstance(saved, Placeholder) else saved).lower()
    return nn.LeakyReLU(0.1) if name == "leakyrelu" else _ACTIVATIONS[name]()


def _check_transform(saved: Placeholder | None, expected_name: str) -> None:
    if saved is not None and saved.qualified_name != "torch.nn.modules.linear.Identity":
        _get_class_name(type(saved), [expected_name])


def _get_class_name(saved: type[Placeholder], supported_names: Collection[str]) -> str:
    if not saved.qualified_name.startswith("chemprop.") or saved.__name__ not in supported_names:
        raise _Unsupported(f"it has the custom or unknown module {saved.qualified_name}")
    return saved.__name__
