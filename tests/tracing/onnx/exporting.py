"""Exports a function of named tensors with either of torch's exporters, and runs it."""

import io
import os
import warnings

import onnx
import onnxruntime
import torch
from torch import nn

EXPORTERS = ["torchscript", "dynamo"]
# With dynamic sizes, the dynamo exporter takes 5 to 10 s for each call of attention.
EXPORTS_EVERYTHING = "ONNX_EXPORT_EVERYTHING" in os.environ


class Model(nn.Module):
    """`function` takes a dict of tensors, and returns any nest of them."""

    def __init__(self, function, names):
        super().__init__()
        self.function, self.names = function, list(names)

    def forward(self, tensors):
        return self.function(dict(zip(self.names, tensors, strict=True)))


def exported(exporter, function, example, axes=None, **options):
    """A function of such a dict that runs in onnxruntime. `axes` names each dynamic axis."""
    axes = {name: (axes or {}).get(name, {}) for name in example}
    model, arguments = Model(function, example).eval(), (list(example.values()),)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if exporter == "torchscript":
            file = io.BytesIO()
            options |= {"input_names": list(example), "dynamic_axes": axes}
            torch.onnx.export(model, arguments, file, dynamo=False, **options)
            return session_of(onnx.load_from_string(file.getvalue()))
        labels = {label for sizes in axes.values() for label in sizes.values()}
        dims = {label: torch.export.Dim(label, max=4096) for label in labels}
        shapes = [{axis: dims[label] for axis, label in sizes.items()} for sizes in axes.values()]
        options |= {"input_names": list(example), "dynamic_shapes": (shapes,) if dims else None}
        program = torch.onnx.export(model, arguments, dynamo=True, verbose=False, **options)
        return session_of(program.model_proto)


def session_of(graph):
    onnx.checker.check_model(graph)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(
        graph.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )

    def run(tensors):
        feed = {given.name: tensors[given.name].numpy() for given in session.get_inputs()}
        return [torch.from_numpy(result) for result in session.run(None, feed)]

    return run
