"""`log_model()`: a model as a `torch.export` program, in a folder that MLflow takes for one of its own."""

from __future__ import annotations

import copy
import inspect
import itertools
import json
import platform
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from trackhub import Run, SetupError
from trackhub._base.messages import describe
from trackhub._base.public import public
from trackhub.integrations.torch import _mlflow_loader

_LOADER = "trackhub_exported_torch"
_WRAPPERS = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
# A local label such as "+cpu" is on no package index.
_VERSION = str(torch.__version__).partition("+")[0]

Example = torch.Tensor | Sequence[torch.Tensor] | Mapping[str, torch.Tensor]


@public("trackhub.integrations.torch")
def log_model(run: Run, model: torch.nn.Module, example: Example, *, name: str = "model") -> None:
    """Log the model as it is now, in evaluation mode and for the CPU, so that it loads without its class.

    `example` is a batch of inputs: a tensor, a tuple of arguments, or a dict of keyword arguments. The logged model
    takes any batch size, and otherwise the example's shapes. Only rank 0 exports.

    Raises:
        SetupError: If `torch.export` cannot export the model. Nothing is logged then.
    """
    if run.rank:
        return
    with tempfile.TemporaryDirectory(prefix="trackhub-") as scratch:
        folder = Path(scratch, "model")
        try:
            with torch.random.fork_rng(devices=[]), torch.no_grad():
                _export(_copy_for_cpu(model), example, folder)
        except Exception as error:
            cause = describe(error).strip().partition("\n")[0][:500]
            raise SetupError(
                f"The model cannot be exported, so {name!r} is not logged ({cause}). Check that it runs on the "
                "example and that torch.export takes it, or log its weights with run.log_checkpoint()."
            ) from error
        run.log_artifact(folder, name=name, type="model", metadata={"exported_with": f"torch {_VERSION}"})


def _copy_for_cpu(model: torch.nn.Module) -> torch.nn.Module:
    # `torch.compile` keeps the model in `_orig_mod`.
    while (
        inner := model.module if isinstance(model, _WRAPPERS) else getattr(model, "_orig_mod", None)
    ) is not None:
        model = inner
    # Given to `deepcopy` beforehand, so that the device never holds the weights twice.
    copies: dict[int, Any] = {id(each): each.detach().to("cpu", copy=True) for each in model.buffers()}
    for each in model.parameters():
        copies[id(each)] = torch.nn.Parameter(each.detach().to("cpu", copy=True), requires_grad=False)
    model = copy.deepcopy(model, copies).eval()
    # A class of outputs, such as Transformers', would have to be imported to load the model.
    model.register_forward_hook(lambda _, __, result: _plain(result))
    return model


def _plain(result: Any) -> Any:
    if isinstance(result, Mapping):
        return {key: _plain(value) for key, value in result.items()}
    return tuple(map(_plain, result)) if isinstance(result, (list, tuple)) else result


def _named_inputs(model: torch.nn.Module, example: Example) -> dict[str, torch.Tensor]:
    if isinstance(example, Mapping):
        named = dict(example)
    else:
        own = inspect.signature(model.forward).parameters.values()
        names = [each.name for each in own if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
        values: Sequence[Any] = example if isinstance(example, (list, tuple)) else [example]
        named = dict(
            zip(itertools.chain(names, map("input_{}".format, itertools.count())), values, strict=False)
        )
    if not named or not all(isinstance(each, torch.Tensor) and each.ndim for each in named.values()):
        raise TypeError("the example must be a batch: a tensor, or a tuple or dict of tensors")
    # torch.export takes a size of 1 for a constant. It also stores the example, so a view must not bring its base.
    is_single = all(len(each) == 1 for each in named.values())
    return {name: torch.cat([each.detach().cpu()] * (1 + is_single)) for name, each in named.items()}


def _export(model: torch.nn.Module, example: Example, folder: Path) -> None:
    inputs, by_name = _named_inputs(model, example), isinstance(example, Mapping)
    # Since PyTorch 2.6, AUTO also takes a model that bounds or fixes its batch size.
    batch = getattr(torch.export.Dim, "AUTO", None) or torch.export.Dim("batch")
    arguments, keywords = ((), inputs) if by_name else (tuple(inputs.values()), {})
    shapes = {name: {0: batch} for name in inputs}
    program = torch.export.export(
        model, arguments, keywords, dynamic_shapes=shapes if by_name else tuple(shapes.values())
    )
    (data := folder / "data").mkdir(parents=True)
    torch.export.save(program, str(data / "model.pt2"))
    types = {name: str(each.dtype).removeprefix("torch.") for name, each in inputs.items()}
    _write(data / "inputs.json", {"by_name": by_name, "types": types})

    # Loaded as a server will load it, so that a model that cannot be is found now.
    arrays = {name: _mlflow_loader.as_array(each) for name, each in inputs.items()}
    result = _mlflow_loader.Predictor(data).predict(arrays)
    first = next(iter(arrays.values()))
    size = len(first) if program.range_constraints else None
    given = arrays if len(arrays) > 1 or by_name else first
    _describe_for_mlflow(folder, _schema(given, size), _schema(result, size))


def _schema(arrays: Any, batch_size: int | None) -> str:
    """MLflow's description of an array, or of a dict of arrays. -1 stands for any size."""
    specs = []
    for name, array in arrays.items() if isinstance(arrays, dict) else [(None, arrays)]:
        shape = [-1 if not axis and size == batch_size else size for axis, size in enumerate(array.shape)]
        spec = {"type": "tensor", "tensor-spec": {"dtype": array.dtype.name, "shape": shape}}
        specs.append(spec if name is None else {"name": name, **spec})
    return json.dumps(specs)


def _describe_for_mlflow(folder: Path, inputs: str, outputs: str) -> None:
    python = platform.python_version()
    (folder / "code").mkdir()
    (folder / "code" / f"{_LOADER}.py").write_text(inspect.getsource(_mlflow_loader), encoding="utf-8")
    requirements = ["mlflow", f"torch=={_VERSION}", "numpy"]
    (folder / "requirements.txt").write_text("\n".join(requirements) + "\n", encoding="utf-8")
    _write(
        folder / "python_env.yaml",
        {"python": python, "build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]},
    )
    _write(
        folder / "conda.yaml",
        {"channels": ["conda-forge"], "dependencies": [f"python={python}", "pip", {"pip": requirements}]},
    )
    flavors = {
        "python_function": {
            "loader_module": _LOADER,
            "code": "code",
            "data": "data",
            "python_version": python,
            "env": {"conda": "conda.yaml", "virtualenv": "python_env.yaml"},
        },
        "pytorch": {"model_data": "data", "pytorch_version": str(torch.__version__)},
    }
    _write(folder / "MLmodel", {"flavors": flavors, "signature": {"inputs": inputs, "outputs": outputs}})


def _write(path: Path, content: Mapping[str, Any]) -> None:
    """As JSON, which is YAML too."""
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
