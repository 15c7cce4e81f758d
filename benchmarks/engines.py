"""Unmasked forward passes by inference engines for the CPU, where they are installed.

Each is handed its inputs in its own layout, outside the time that is measured.
"""

from functools import partial

import torch

from .peers import installed


def _heads_first(qkv):
    return [x.transpose(1, 2).contiguous() for x in qkv]


def _as_one_operator(ops, q, k, v):
    return ops.scaled_dot_product_attention(q, k, v)


def _as_products(ops, q, k, v):
    """OpenVINO fuses these into one kernel, and then does not transpose k beforehand."""
    scale = ops.convert(ops.constant(q.shape[3] ** -0.5), q.get_element_type())
    scores = ops.multiply(ops.matmul(q, k, transpose_a=False, transpose_b=True), scale)
    return ops.matmul(ops.softmax(scores, 3), v, transpose_a=False, transpose_b=False)


def _openvino(form, qkv):
    if not (ov := installed("openvino")):
        return None
    inputs = _heads_first(qkv)
    out = torch.empty_like(inputs[0])
    element = {torch.float32: ov.Type.f32, torch.bfloat16: ov.Type.bf16}[out.dtype]
    parameters = [ov.opset13.parameter(list(x.shape), element) for x in inputs]
    model = ov.Model([form(ov.opset13, *parameters)], parameters)
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": element,
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,  # or it may take fewer threads than that
        "ENABLE_CPU_PINNING": False,  # the calling thread also runs the other contenders
    }
    request = ov.Core().compile_model(model, "CPU", settings).create_infer_request()

    def shared(x):  # as bytes, since NumPy has no bfloat16
        return ov.Tensor(x.view(torch.uint8).numpy(), ov.Shape(list(x.shape)), element)

    request.set_output_tensor(shared(out))
    tensors = [shared(x) for x in inputs]

    def run():
        request.infer(tensors, share_inputs=True, share_outputs=True)
        return (out.transpose(1, 2),)

    return run


def _onnxruntime(qkv):
    """MultiHeadAttention is its operator with a flash kernel. It has none for bfloat16."""
    ort, onnx = installed("onnxruntime"), installed("onnx")
    q = qkv[0]
    if not (ort and onnx) or q.dtype is not torch.float32:
        return None
    inputs = [q.flatten(2), *_heads_first(qkv[1:])]
    feed = {name: x.numpy() for name, x in zip("qkv", inputs, strict=True)}
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
        attention (float[?,?,?] q, float[?,?,?,?] k, float[?,?,?,?] v) => (float[?,?,?] out) {{
            out = com.microsoft.MultiHeadAttention <num_heads = {q.shape[2]}> (q, k, v)
        }}""")
    options = ort.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between calls
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return lambda: (torch.from_numpy(session.run(None, feed)[0]).view(q.shape),)


def _zentorch(qkv):
    """The operator that its compiler puts in SDPA's place."""
    if not installed("zentorch"):
        return None
    inputs = _heads_first(qkv)
    return lambda: (torch.ops.zentorch.zentorch_sdpa(*inputs)[0].transpose(1, 2),)


def forward_passes(qkv):
    """By name. q, k and v are (batch, seqlen, heads, dim)."""
    builders = {
        "OpenVINO's SDPA": partial(_openvino, _as_one_operator),
        "OpenVINO's fused products": partial(_openvino, _as_products),
        "onnxruntime": _onnxruntime,
        "zentorch": _zentorch,
    }
    return {name: run for name, build in builders.items() if (run := build(qkv))}
