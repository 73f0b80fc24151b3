"""A network exported to ONNX, and run by ONNX Runtime."""

import logging
import warnings
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor, nn


@cache
def has_onnxruntime() -> bool:
    """Return whether the packages needed to export and run an ONNX model are installed."""
    return all(map(find_spec, ("onnx", "onnxscript", "onnxruntime")))


def export_to_onnxruntime(
    network: nn.Module, inputs: Tensor, dynamic_batch: bool
) -> Callable[[np.ndarray], np.ndarray]:
    """Export `network`, and return a function that runs it on as many threads as PyTorch uses.

    Unless `dynamic_batch`, the graph accepts only the shape of `inputs`.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # an error is raised as well
    example = inputs[[0, 0, 0]] if dynamic_batch else inputs  # the exporter specializes a size of 1
    shapes = ({0: torch.export.Dim.DYNAMIC},) if dynamic_batch else None
    for exporter in ("torch.onnx", "onnxscript"):
        logging.getLogger(exporter).setLevel(logging.ERROR)
    with TemporaryDirectory(prefix="xdeepfm-") as directory, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the exporter warns about its own internals
        path = Path(directory) / "network.onnx"
        torch.onnx.export(
            network, (example,), path, input_names=["inputs"], dynamic_shapes=shapes, verbose=False
        )
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    outputs = [session.get_outputs()[0].name]
    return lambda array: session.run(outputs, {"inputs": array})[0]
