"""A model as one ONNX graph, from an image of any size to its class or its mask, windows included."""

import json
import logging
import warnings

import onnx
import onnx.inliner
import onnxscript  # noqa: F401  torch's exporter needs it, and this import names it when it is missing
import torch

from ..models.network import LEAST_SIDE
from ..models.weights import ModelCard
from ..storage.errors import UserError
from ..storage.tasks import KINDS
from .model_files import ModelFile
from .networks import load_network
from .segmentation.predict import most_whole_pixels

OPSET = 20
MOST_PARAMETERS = 500_000_000  # one ONNX file holds 2 GB

_CLASS_GRAPH = """
<ir_version: 10, opset_import: ["" : {opset}, "labelmill" : 1]>
labelmill (uint8[height, width, 3] image) => (int64[1] class_id, float[1] confidence)
<int64[1] zero = {{0}}, int64[1] one = {{1}}>
{{
    floats = Cast <to = 1> (image)
    planes = Transpose <perm = [2, 0, 1]> (floats)
    pixels = Unsqueeze (planes, zero)
    logits = labelmill.network (pixels)
    probabilities = Softmax <axis = 1> (logits)
    class_id = ArgMax <axis = 1, keepdims = 0> (probabilities)
    confidence = ReduceMax <keepdims = 0> (probabilities, one)
}}
"""

# `MaskPredictor` in ONNX's text form. A whole image is the case of one window.
_GRAPH = """
<ir_version: 10, opset_import: ["" : {opset}, "labelmill" : 1]>
labelmill ({pixel}[height, width, {channels}] image) => (uint8[height, width] mask, float[height, width] confidence)
<int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[2] plane = {{2, 3}},
 int64[1] side = {{{side}}}, int64[1] stride = {{{stride}}}, int64[1] most_whole = {{{most_whole}}},
 int64[1] least = {{{least}}}, int64[1] most = {{{most}}},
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
    enough = Max (patches, least)
    grid = Min (enough, most)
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
    card, kind, patch = file.card, KINDS[file.card.task], file.card.architecture.patch
    if kind.has_boxes:
        raise UserError("A detector has no ONNX form. Use `labelmill label`, or `jobs.load` in Python.")
    network = load_network(file)
    is_fixed = kind.has_masks and (card.inference == "resize" or card.architecture.is_fixed)
    network = network if kind.has_masks else _Squaring(network, card.crop).eval()
    if sum(parameter.numel() for parameter in network.parameters()) > MOST_PARAMETERS:
        raise UserError(f"{card.encoder} is too large for one ONNX file. Export a model up to dinov2-large.")
    text = (_GRAPH if kind.has_masks else _CLASS_GRAPH).format(
        opset=OPSET,
        side=card.crop,
        stride=2 * card.crop // 3,
        most_whole=most_whole_pixels(card.inference, card.crop),
        patch=patch,
        half_patch=patch // 2,
        least=card.crop // patch if is_fixed else 1 if patch > 1 else LEAST_SIDE,
        most=card.crop // patch if is_fixed else 1 << 30,
        pixel="float" if kind.has_volumes else "uint8",
        channels=card.channels,
        bilinear='mode = "linear", coordinate_transformation_mode = "align_corners", axes = [2, 3]',
    )
    model, core = onnx.parser.parse_model(text), _traced(network, card, is_fixed)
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


class _Squaring(torch.nn.Module):
    """A classifier behind `squared`, whose filters ONNX lacks. They are products with their weights here."""

    def __init__(self, network: torch.nn.Module, side: int) -> None:
        super().__init__()
        self.network, self._side = network, side

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        places = [torch.arange(length, dtype=torch.float32) for length in images.shape[2:]]
        is_small = torch.maximum(places[0][-1], places[1][-1]) < self._side
        rows, columns = (self._weights(own, is_small) for own in places)
        return self.network((rows @ images @ columns.T).round().clamp(0, 255))

    def _weights(self, places: torch.Tensor, is_small: torch.Tensor) -> torch.Tensor:
        step = (places[-1] + 1) / self._side
        centres = (torch.arange(self._side)[:, None] + 0.5) * step - 0.5
        triangle = (1 - (centres - places).abs() / step.clamp(min=1)).relu()
        taps = centres.floor() + torch.arange(-3, 5)
        angles = torch.pi * (centres - taps).abs().clamp(min=1e-4)
        is_source = torch.minimum(taps.relu(), places[-1])[..., None] == places
        lanczos = ((angles.sin() * (angles / 4).sin() / angles**2)[..., None] * is_source).sum(1)
        weights = torch.where(is_small, lanczos, triangle)
        return weights / weights.sum(1, keepdim=True)


def _traced(network: torch.nn.Module, card: ModelCard, is_fixed: bool) -> onnx.ModelProto:
    patch = 1 if isinstance(network, _Squaring) else card.architecture.patch
    sides = {axis: patch * torch.export.Dim(name) for axis, name in ((2, "rows"), (3, "columns"))}
    sides = sides if patch > 1 else dict.fromkeys(sides, torch.export.Dim.DYNAMIC)
    size = (card.crop, card.crop) if is_fixed else (8 * patch, 11 * patch) if patch > 1 else (256, 352)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        example, shapes = (torch.zeros(1, card.channels, *size),), None if is_fixed else (sides,)
        try:
            program = torch.onnx.export(network, example, dynamic_shapes=shapes, opset_version=OPSET, verbose=False)
        except torch.onnx.OnnxExporterError as error:
            raise UserError(f"torch cannot export {card.encoder} to ONNX for any size. Use `jobs.load`.") from error
    assert program is not None
    core = program.model_proto
    for node in core.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    return onnx.compose.add_prefix(core, "network/")


def _find_call(graph: onnx.GraphProto) -> onnx.NodeProto:
    loop = next((node for node in graph.node if node.op_type == "Loop"), None)
    return _find_call(loop.attribute[0].g) if loop else next(node for node in graph.node if node.domain == "labelmill")
