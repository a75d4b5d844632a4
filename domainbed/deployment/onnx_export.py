"""A whole model as one ONNX graph, kept only if onnxruntime agrees with it."""

import contextlib
import io
import json
import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from domainbed.algorithms._utils.ensemble import to_probabilities
from domainbed.deployment.model import Model
from domainbed.errors import DomainBedError, import_extra, one_line, warn
from domainbed.features import stored_embedding
from domainbed.networks.base import Standardize
from domainbed.preparing.names import category_of
from domainbed.system import atomic
from domainbed.system.outputs import ONNX, check_output
from domainbed.training.evaluation import evaluation_batch_size, predicts_from_batch

_TOLERANCE = 1e-3  # of the largest logit, or of 1 if that is smaller
_ML = "ai.onnx.ml"


class _Predictor(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.algorithm, self._gaps = model.algorithm.cpu(), model.gaps
        self._decision = torch.tensor(model.decision or [1.0])

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = self.algorithm.predict(self._gaps.filled(inputs) if self._gaps else inputs)
        probabilities = to_probabilities(logits)
        return probabilities, logits, (probabilities * self._decision).argmax(1)


def check_onnx(path: Path) -> None:
    """Call it before any long work."""
    check_output(path, ONNX, "--onnx")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # on by default, and read once, at the import
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx")


def write_onnx(path: Path, model: Model) -> str:
    """Returns a line for the user. The model is left on the CPU."""
    check_onnx(path)
    predictor, algorithm, description = _Predictor(model), model.algorithm, model.description
    shape = description["input_shape"]
    predictor.eval()
    # Any batch size if that can be traced. ARM branches on it, so its graph is for the trainer's size alone.
    attempts: list[tuple[int, ...]] = [(3, 1, 8)]
    if predicts_from_batch(algorithm):
        size = evaluation_batch_size(algorithm, shape, torch.device("cpu"))
        attempts = [(3, 1, size), (size,)]
    for sizes in attempts:
        probes = [_probe(algorithm, size, shape) for size in sizes]
        if model.gaps:
            probes[-1][-1, ::2] = torch.nan
        try:
            graph = _traced(predictor, probes, description)
            difference = max(_difference(graph, predictor, probe) for probe in probes)
        except Exception as error:  # the exporter and the runtime raise many types
            problem = one_line(error.__cause__ if isinstance(error.__cause__, Exception) else error)[:300]
            continue
        if categories := description["preprocessing"].get("categories") if len(shape) == 1 else None:
            graph = _taking_text(graph, categories, description["channel_names"])
        with atomic.replacing(path) as scratch:
            scratch.write_bytes(graph)
        if len(sizes) == 1:
            warn(
                f"{description['algorithm']} depends on its batch, so {path} takes exactly {sizes[0]} examples."
            )
        if stored_embedding(description):
            warn(f"{path} holds no backbone: it takes features, not images.")
        return f"Wrote {path}; onnxruntime's logits are within {difference:.1g} of torch's"
    raise DomainBedError(
        f"{description['algorithm']} cannot be written as ONNX ({problem}): leave out --onnx."
    )


def _probe(algorithm: nn.Module, size: int, shape: list[int]) -> Tensor:
    """Random inputs and a silent one, on the scale of the training data, where the model knows that."""
    inputs = torch.randn(size, *shape, generator=torch.Generator().manual_seed(size))
    inputs[1:2] = 0
    for module in algorithm.modules():
        if isinstance(module, Standardize) and len(module.mean) >= shape[0]:
            mean, std = (
                values[: shape[0]].view(-1, *[1] * len(shape[1:])) for values in (module.mean, module.std)
            )
            return mean + std * inputs
    return inputs


def _traced(predictor: nn.Module, probes: list[Tensor], description: Mapping[str, Any]) -> bytes:
    with _quietly():
        program = torch.onnx.export(
            predictor,
            (probes[0],),
            dynamo=True,
            verbose=False,
            input_names=["inputs"],
            output_names=["probabilities", "logits", "label"],
            dynamic_shapes=({0: torch.export.Dim("batch")},) if len(probes) > 1 else None,
        )
    assert program is not None
    graph = program.model_proto
    for node in graph.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    graph.metadata_props.add(key="domainbed", value=json.dumps(description))
    return graph.SerializeToString()


def _taking_text(serialised: bytes, categories: list[str], channels: list[str]) -> bytes:
    """The graph behind nodes that make its channels of a table's numbers and of its `categories` as text."""
    import onnx
    from onnx import TensorProto, helper, numpy_helper

    model = onnx.load_from_string(serialised)
    graph, batch = model.graph, model.graph.input[0].type.tensor_type.shape.dim[0]
    columns = [category_of(name, categories) for name in channels]
    order = [place for place, column in enumerate(columns) if column is None]
    inputs = {"inputs": (TensorProto.FLOAT, len(order))} if order else {}
    nodes, parts = [], list(inputs)

    def gather(source: str, places: Any, name: str) -> None:
        graph.initializer.append(numpy_helper.from_array(np.array(places, np.int64), f"{name}_places"))
        nodes.append(helper.make_node("Gather", [source, f"{name}_places"], [name], axis=1))

    for number, category in enumerate(categories):
        order += (own := [place for place, column in enumerate(columns) if column == category])
        if values := [channels[place].removeprefix(f"{category}=") for place in own]:
            gather("categories", number, cells := f"table_cells{number}")
            parts.append(f"table_marks{number}")
            nodes.append(
                helper.make_node(
                    "OneHotEncoder", [cells], parts[-1:], domain=_ML, cats_strings=values, zeros=1
                )
            )
    nodes.append(helper.make_node("Concat", parts, ["table_parts"], axis=1))
    gather("table_parts", np.argsort(order), "table_channels")
    for node in graph.node:
        node.input[:] = ["table_channels" if name == "inputs" else name for name in node.input]
    nodes += graph.node
    inputs["categories"], size = (TensorProto.STRING, len(categories)), batch.dim_param or batch.dim_value
    declared = [
        helper.make_tensor_value_info(name, kind, [size, width]) for name, (kind, width) in inputs.items()
    ]
    model.graph.CopyFrom(helper.make_graph(nodes, graph.name, declared, graph.output, graph.initializer))
    model.opset_import.append(helper.make_opsetid(_ML, 1))
    onnx.checker.check_model(model)
    return model.SerializeToString()


def _difference(graph: bytes, predictor: nn.Module, probe: Tensor) -> float:
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # Windows does not read the variable
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    (theirs,) = session.run(["logits"], {"inputs": probe.numpy()})
    with torch.no_grad():
        ours = predictor(probe)[1].numpy()
    difference = float(np.abs(theirs - ours).max())
    if not difference <= _TOLERANCE * max(1, np.abs(ours).max()):
        raise ValueError(f"onnxruntime's logits differ from torch's by {difference:.2g}")
    return difference


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter's progress and warnings are about torch, and the comparison decides anyway."""
    previous = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous)
