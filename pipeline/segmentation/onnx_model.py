"""A model as one ONNX graph, from an image of any size to its mask, windows included."""

import json
import logging
import warnings

import onnx
import onnx.inliner
import onnxscript  # noqa: F401  torch's exporter needs it, and this import names it when it is missing
import torch

from ...models.catalog import PATCH
from ...storage.errors import UserError
from ..model_files import ModelFile
from ..workers import load_network
from .predict import most_whole_pixels

OPSET = 20
MOST_PARAMETERS = 500_000_000  # one ONNX file holds 2 GB

# `Predictor` in ONNX's text form. A whole image is the case of one window.
_GRAPH = """
<ir_version: 10, opset_import: ["" : {opset}, "labelmill" : 1]>
labelmill (uint8[height, width, 3] image) => (uint8[height, width] mask, float[height, width] confidence)
<int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[2] plane = {{2, 3}},
 int64[1] side = {{{side}}}, int64[1] stride = {{{stride}}}, int64[1] most_whole = {{{most_whole}}},
 int64[1] patch = {{{patch}}}, int64[1] half_patch = {{{half_patch}}}, float[1, 1, 1, 1] nothing = {{0}}>
{{
    size = Shape <end = 2> (image)
    floats = Cast <to = 1> (image)
    planes = Transpose <perm = [2, 0, 1]> (floats)
    pixels = Unsqueeze (planes, zero)
    area = ReduceProd (size)
    is_large = Greater (area, most_whole)
    clipped = Min (size, side)
    window = Where (is_large, clipped, size)
    nudged = Add (window, half_patch)
    patches = Div (nudged, patch)
    grid = Max (patches, one)
    input_size = Mul (grid, patch)
    last = Sub (size, window)
    past = Add (last, stride)
    short = Sub (past, one)
    strides = Div (short, stride)
    counts = Add (strides, one)
    last_top, last_left = Split <num_outputs = 2> (last)
    rows, columns = Split <num_outputs = 2> (counts)
    total = Loop (rows, "", nothing) <body = row_of_windows (int64 row, bool go, above) => (bool go_on, with_row) {{
        go_on = Identity (go)
        row_start = Mul (row, stride)
        top = Min (row_start, last_top)
        strip = Loop (columns, "", nothing) <body =
                one_window (int64 column, bool run, before) => (bool run_on, with_window) {{
            run_on = Identity (run)
            column_start = Mul (column, stride)
            left = Min (column_start, last_left)
            start = Concat <axis = 0> (top, left)
            stop = Add (start, window)
            cut = Slice (pixels, start, stop, plane)
            fitted = Resize <{bilinear}> (cut, "", "", input_size)
            logits = labelmill.network (fitted)
            full = Resize <{bilinear}> (logits, "", "", window)
            probabilities = Softmax <axis = 1> (full)
            right = Sub (last_left, left)
            sides = Concat <axis = 0> (zero, left, zero, right)
            widened = Pad (probabilities, sides, "", plane)
            with_window = Add (before, widened)
        }}>
        bottom = Sub (last_top, top)
        ends = Concat <axis = 0> (top, zero, bottom, zero)
        placed = Pad (strip, ends, "", plane)
        with_row = Add (above, placed)
    }}>
    sums = Squeeze (total, zero)
    best = ArgMax <axis = 0, keepdims = 0> (sums)
    mask = Cast <to = 2> (best)
    top_sum = ReduceMax <keepdims = 0> (sums, zero)
    all_sums = ReduceSum <keepdims = 0> (sums, zero)
    confidence = Div (top_sum, all_sums)
}}
"""


def onnx_model(file: ModelFile) -> bytes:
    card, network = file.card, load_network(file)
    if sum(parameter.numel() for parameter in network.parameters()) > MOST_PARAMETERS:
        raise UserError(f"{card.encoder} is too large for one ONNX file. Export a model up to dinov2-large.")
    text = _GRAPH.format(
        opset=OPSET,
        side=card.crop,
        stride=2 * card.crop // 3,
        most_whole=most_whole_pixels(card.inference, card.crop),
        patch=PATCH,
        half_patch=PATCH // 2,
        bilinear='mode = "linear", coordinate_transformation_mode = "align_corners", axes = [2, 3]',
    )
    model, core = onnx.parser.parse_model(text), _traced(network)
    # The weights stay at the top, where both loops can see them.
    names = [weight.name for weight in core.graph.initializer]
    model.graph.initializer.extend(core.graph.initializer)
    _find_call(model.graph).input.extend(names)
    inputs, outputs = [core.graph.input[0].name, *names], [core.graph.output[0].name]
    model.functions.append(
        onnx.helper.make_function("labelmill", "network", inputs, outputs, core.graph.node, core.opset_import)
    )
    model = onnx.inliner.inline_local_functions(model)
    onnx.helper.set_model_props(model, {"classes": json.dumps(card.classes)})
    return model.SerializeToString()


def _traced(network: torch.nn.Module) -> onnx.ModelProto:
    sides = {axis: PATCH * torch.export.Dim(name) for axis, name in ((2, "rows"), (3, "columns"))}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        example = (torch.zeros(1, 3, 8 * PATCH, 11 * PATCH),)
        program = torch.onnx.export(network, example, dynamic_shapes=(sides,), opset_version=OPSET, verbose=False)
    assert program is not None
    core = program.model_proto
    for node in core.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    return onnx.compose.add_prefix(core, "network/")


def _find_call(graph: onnx.GraphProto) -> onnx.NodeProto:
    loop = next((node for node in graph.node if node.op_type == "Loop"), None)
    return _find_call(loop.attribute[0].g) if loop else next(node for node in graph.node if node.domain == "labelmill")
