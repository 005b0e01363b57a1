"""ONNX files as other tools write them. Expected values come from the module, or from ONNX Runtime."""

import weakref

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization
from torch import nn

import stillhouse
import teachers
from conftest import onnx_outputs
from onnx_kit import Function, assert_logits, edited, export, images, lively, operators, read, written
from stillhouse import InputError
from stillhouse.graph.folding import fold
from stillhouse.graph.network import Network
from stillhouse.models import onnx_teacher
from stillhouse.models.loading import load_scorer
from stillhouse.models.onnx_import import interpreter
from stillhouse.models.storage import load_classifier, save_classifier
from stillhouse.runtime.int8 import Int8
from stillhouse.runtime.onnx_file import graph_to_onnx
from stillhouse.runtime.ranges import record_ranges
from stillhouse.settings.options import TeacherOptions

BATCH = images()
MICROSOFT = {"domain": "com.microsoft"}
LAYERS = ("conv2d", "linear", "relu", "gelu", "layer_norm", "scaled_dot_product_attention")


def random(*shape):
    return (torch.randn(shape) / np.prod(shape[1:]) ** 0.5).numpy()


def layers(classifier):
    return [node.op for node in classifier.graph.nodes if node.op in LAYERS]


def between_layers(path, nodes, weights=None, **more):
    """A classifier in which `nodes` turn `a`, of 4 channels, into `b`. No pooling hides where each value lies."""
    weights = {"w": random(4, 3, 3, 3)} | (weights or {})
    nodes = [("Conv", "x,w", "a", {"pads": [1, 1, 1, 1]}), *nodes]
    size = onnx_outputs(written(path, [*nodes, ("Flatten", "b", "y")], weights, **more), BATCH).shape[1]
    ending = [("Flatten", "b", "c"), ("MatMul", "c,v", "y")]
    return written(path, nodes + ending, weights | {"v": random(5, size).T}, **more)


@torch.no_grad()
def in_seven_bits(module):
    """Quantising these weights loses nothing, so a quantised file's float graph is the module itself."""
    for weight in (part.weight.flatten(1) for part in module.modules() if isinstance(part, nn.Conv2d | nn.Linear)):
        step = weight.abs().amax(1, keepdim=True) / 64
        weight.copy_((weight / step).round() * step)
    return module


@pytest.fixture
def convolutional():
    return in_seven_bits(lively(teachers.Small(blocks=1)))


@pytest.fixture
def transformer():
    module = timm.models.VisionTransformer(16, 4, embed_dim=24, depth=1, num_heads=3, num_classes=5)
    return in_seven_bits(lively(module))


@pytest.fixture
def file(convolutional, tmp_path):
    return export(convolutional, tmp_path / "model.onnx", BATCH, free_batch=True)


@pytest.mark.parametrize(("opset", "count"), [(9, 1), (11, 2), (14, 3), (20, 4)])
def test_a_transformer_gets_its_layers_back_from_any_opset_and_fixed_batch(opset, count, transformer, tmp_path):
    transformer.blocks[0].attn.fused_attn = opset >= 14
    imported = read(export(transformer, tmp_path / "model.onnx", images(count), opset_version=opset))
    assert_logits(imported, BATCH, transformer(BATCH))
    transformer.blocks[0].attn.fused_attn = True
    assert layers(imported) == layers(read(transformer, input_shape=(3, 16, 16)))


def test_a_fixed_batch_of_as_many_images_as_there_are_heads(transformer, tmp_path):
    imported = read(export(transformer, tmp_path / "model.onnx", BATCH, dynamo=True))
    assert_logits(imported, BATCH, transformer(BATCH))


def test_a_hard_sigmoid_is_known_and_the_floor_under_a_divisor_is_no_relu(tmp_path):
    nodes = [("HardSigmoid", "a", "gate", {"alpha": 1 / 6}), ("Floor", "gate", "zero"), ("Mul", "zero,a", "none")]
    nodes += [("Clip", "none,tiny", "floored"), ("Div", "none,floored", "ratio"), ("Add", "ratio,gate", "b")]
    path = between_layers(tmp_path / "model.onnx", nodes, {"tiny": np.float32(1e-12)})
    assert_logits(imported := read(path), BATCH, onnx_outputs(path, BATCH))
    assert [operators(imported)[op] for op in ("hardsigmoid", "relu")] == [1, 0]


def test_batch_norms_keep_their_statistics(convolutional, tmp_path):
    graph = read(export(convolutional, tmp_path / "model.onnx", BATCH, do_constant_folding=False)).graph
    first = next(node for node in graph.nodes if node.op == "batch_norm")
    assert torch.equal(graph.tensors[first["running_var"]], convolutional.stem[1].running_var)
    assert first["weight"] in graph.learned
    assert first["running_var"] not in graph.learned


def test_unsorted_nodes_and_weights_behind_a_chain_of_nodes(file, convolutional):
    def hide(model):
        for weight in model.graph.initializer:
            name, doubles = weight.name, numpy_helper.from_array(numpy_helper.to_array(weight).astype("float64"))
            model.graph.node.append(helper.make_node("Cast", [f"{name}/same"], [name], to=TensorProto.FLOAT))
            model.graph.node.append(helper.make_node("Identity", [f"{name}/stored"], [f"{name}/same"]))
            model.graph.node.append(helper.make_node("Constant", [], [f"{name}/stored"], value=doubles))
        del model.graph.initializer[:]

    imported = read(edited(file, hide))
    assert_logits(imported, BATCH, convolutional(BATCH))
    assert imported.graph.learned == imported.graph.tensors.keys()


def test_weights_in_a_file_beside_the_model(file, convolutional):
    onnx.save(onnx.load(file), file, save_as_external_data=True, location="weights", size_threshold=64)
    assert_logits(read(file), BATCH, convolutional(BATCH))
    file.with_name("weights").unlink()
    with pytest.raises(InputError, match="cannot open"):
        read(file)


def test_a_file_in_half_precision(convolutional, tmp_path):
    expected = convolutional(BATCH)
    imported = read(export(convolutional.half(), tmp_path / "model.onnx", BATCH.half()))
    assert_logits(imported, BATCH, expected, share=0.05)


def test_a_keras_file_is_read_channels_first(tmp_path):
    to_first, to_last = {"perm": [0, 3, 1, 2]}, {"perm": [0, 2, 3, 1]}
    nodes = [
        ("Transpose", "x", "a", to_first),
        ("Conv", "a,w1", "b", {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
        ("Transpose", "b", "c", to_last),
        ("Add", "c,b1", "d"),
        ("Relu", "d", "e"),
        ("Transpose", "e", "f", to_first),
        ("MaxPool", "f", "g", {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [0, 0, 1, 1]}),
        ("Conv", "g,w2", "h"),
        ("GlobalAveragePool", "h", "i"),
        ("Squeeze", "i,axes", "j"),
        ("MatMul", "j,w3", "k"),
        ("Softmax", "k", "y"),
    ]
    weights = {"w1": random(8, 3, 3, 3), "b1": random(8), "w2": random(6, 8, 1, 1), "w3": random(6, 5), "axes": [2, 3]}
    imported = read(path := written(tmp_path / "model.onnx", nodes, weights, ("unk__1", 16, 16, 3)))
    expected = onnx_outputs(path, BATCH.permute(0, 2, 3, 1))
    torch.testing.assert_close(Network(imported.graph)(BATCH).softmax(1), expected)
    assert operators(imported)["permute"] == 0


def test_a_custom_vision_file(tmp_path):
    nodes = [
        ("ImageScaler", "x", "a", {"scale": 1 / 64, "bias": [-1.0, -2.0, -3.0]}),
        ("Conv", "a,w", "b"),
        ("GlobalAveragePool", "b", "c"),
        ("Softmax", "c", "d"),
        ("Flatten", "d", "e"),
        ("ZipMap", "e", "y", {"domain": "ai.onnx.ml", "classlabels_strings": ["rust", "dent"]}),
    ]
    path = written(tmp_path / "model.onnx", nodes, {"w": (weight := random(2, 3, 3, 3))}, (1, 3, 16, 16), opset=7)
    metadata = {"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "NominalRange_0_255"}
    edited(path, lambda model: helper.set_model_props(model, metadata))
    imported = read(edited(path, lambda model: model.CopyFrom(onnx.shape_inference.infer_shapes(model))))
    assert onnx.load(path).graph.output[0].type.sequence_type.elem_type.HasField("map_type")
    scaled = BATCH.flip(1) * 255 / 64 - torch.tensor([1, 2, 3]).view(3, 1, 1)
    assert_logits(imported, BATCH, F.conv2d(scaled, torch.from_numpy(weight)).mean((2, 3)))
    assert imported.description.classes == ("rust", "dent")


@pytest.mark.parametrize(
    ("metadata", "given", "white"),
    [
        ({"Image.BitmapPixelFormat": "Bgr8"}, None, 255),
        ({"image.bitmappixelformat": "RGB8"}, None, 255),
        ({"Image.BitmapPixelFormat": "Gray8"}, None, 255),
        ({"Image.BitmapPixelFormat": "Rgb8"}, 1, 1),
        ({"Image.BitmapPixelFormat": "Rgb8", "Image.NominalPixelRange": "Normalized_0_1"}, None, 1),
    ],
)
def test_eight_bit_pixels_run_to_255_unless_a_range_is_stated(metadata, given, white, file):
    edited(file, lambda model: helper.set_model_props(model, metadata))
    assert read(file, input_range=given).description.native.convention.input_range == white


@pytest.mark.parametrize(
    "pool",
    [
        nn.MaxPool2d(2, 2, 1, ceil_mode=True),
        nn.MaxPool2d((2, 3), (2, 4), (1, 0), ceil_mode=True),
        nn.MaxPool2d((1, 2), 3, dilation=(1, 3), ceil_mode=True),
        nn.AvgPool2d((2, 3), (2, 4), (1, 0), ceil_mode=True),
        nn.AvgPool2d(3, 4, 1, ceil_mode=True),
    ],
    ids=str,
)
def test_written_pooling_has_as_many_windows_by_the_specification_as_in_pytorch(pool, tmp_path):
    batch = images(side=15)
    module = nn.Sequential(nn.Conv2d(3, 4, 1), pool, nn.Flatten(), nn.LazyLinear(5)).eval()
    expected = module(batch).detach()
    onnx.save(model := graph_to_onnx(read(module, input_shape=(3, 15, 15)).graph), path := tmp_path / "student.onnx")
    (pooled,) = (node.output[0] for node in model.graph.node if node.op_type.endswith("Pool"))
    inferred = next(v for v in onnx.shape_inference.infer_shapes(model).graph.value_info if v.name == pooled)
    assert [size.dim_value for size in inferred.type.tensor_type.shape.dim[2:]] == list(pool(batch).shape[2:])
    torch.testing.assert_close(onnx_outputs(path, batch), expected)


def test_an_ultralytics_file_names_its_classes_and_its_size(file):
    def describe(model):
        helper.set_model_props(model, {"names": "{1: 'b', 0: 'a', 2: 'c', 3: 'd'}", "imgsz": "[24, 32]"})
        for size in model.graph.input[0].type.tensor_type.shape.dim[2:]:
            size.dim_param = "free"

    description = read(edited(file, describe)).description
    assert (description.classes, description.input_shape) == (("a", "b", "c", "d"), (3, 24, 32))


@pytest.mark.parametrize(("sizes", "options"), [((16, 16), {}), ((256,), {"input_shape": (1, 16, 16)})])
def test_grey_images_without_a_channel_axis(sizes, options, tmp_path):
    module = lively(Function(lambda x, net: net(x.view(-1, 1, 16, 16)), teachers.Small(channels=1)), channels=1)
    grey = images(channels=1)
    assert_logits(
        read(export(module, tmp_path / "model.onnx", grey[:1].view(1, *sizes)), **options), grey, module(grey)
    )


def test_one_image_of_bytes_without_a_batch_axis(convolutional, tmp_path):
    module = Function(lambda x, net: net(x.permute(2, 0, 1)[None].float() / 255)[0], convolutional)
    path = export(module, tmp_path / "model.onnx", torch.zeros(16, 16, 3, dtype=torch.uint8))
    assert_logits(read(path), BATCH, convolutional(BATCH))


HALF, TWICE, SMALLER = (np.float32([1, 1, scale, scale]) for scale in (0.5, 2, 0.7))
LAST_IN_PADDING = {"kernel_shape": [2, 3], "strides": [2, 3], "pads": [0, 2, 1, 1], "ceil_mode": 1}


@pytest.mark.parametrize(
    ("opset", "node", "weights"),
    [
        (7, ("Upsample", "a", "b", {"scales": TWICE.tolist(), "mode": "linear"}), {}),
        (10, ("Resize", "a,s", "b"), {"s": HALF}),
        (13, ("Resize", "a,,s", "b", {"mode": "linear", "coordinate_transformation_mode": "asymmetric"}), {"s": TWICE}),
        (13, ("Resize", "a,,s", "b", {"mode": "cubic", "cubic_coeff_a": -0.5}), {"s": SMALLER}),
        (18, ("Resize", "a,,s", "b", {"mode": "linear", "antialias": 1}), {"s": SMALLER}),
        (18, ("Resize", "a,,,s", "b", {"mode": "linear", "antialias": 1, "axes": [2, 3]}), {"s": [7, 10]}),
        (18, ("Resize", "a,,,s", "b", {"mode": "linear", "axes": [2, 3]}), {"s": [7, 10]}),
        (7, ("LRN", "a", "b", {"size": 3, "alpha": 2.0}), {}),
        (7, ("Pad", "a", "b", {"pads": [0, 0, 1, 2, 0, 0, 2, 0], "mode": "reflect"}), {}),
        (7, ("AveragePool", "a", "b", {"kernel_shape": [3, 3], "strides": [2, 2], "auto_pad": "SAME_UPPER"}), {}),
        (12, ("MaxPool", "a", "b", {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1}), {}),
        (22, ("MaxPool", "a", "b", LAST_IN_PADDING), {}),
        (22, ("AveragePool", "a", "b", LAST_IN_PADDING), {}),
        (22, ("AveragePool", "a", "b", LAST_IN_PADDING | {"count_include_pad": 1}), {}),
        (11, ("Softmax", "a", "b", {"axis": 2}), {}),
        (13, ("SpaceToDepth", "a", "b", {"blocksize": 2}), {}),
        (13, ("Gather", "a,i", "b", {"axis": 1}), {"i": [-1, 0]}),
        (13, ("QuickGelu", "a", "b", MICROSOFT), {}),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else "",
)
def test_operators_follow_their_attributes(opset, node, weights, tmp_path):
    path = between_layers(tmp_path / "model.onnx", [node], weights, opset=opset)
    assert_logits(read(path), BATCH, onnx_outputs(path, BATCH), share=1e-3)


def test_a_wrong_conversion_is_caught_behind_a_saturated_softmax(tmp_path, monkeypatch):
    nodes = [("Conv", "x,w,b", "a"), ("Tanh", "a", "t"), ("Mul", "t,k", "u"), ("GlobalAveragePool", "u", "p")]
    weights = {"w": random(2, 3, 3, 3), "b": np.float32([9, 0]), "k": np.float32(100)}
    path = written(tmp_path / "model.onnx", [*nodes, ("Softmax", "p", "y", {"axis": 1})], weights)
    read(path)
    monkeypatch.setitem(interpreter.OPERATORS, "Tanh", lambda call: call[0].sigmoid())
    with pytest.raises(InputError, match="other answers"):
        read(path)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, *batches):
        self.batches = iter({"x": batch.numpy()} for batch in batches)

    def get_next(self):
        return next(self.batches, None)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize("activations", ["QUInt8", "QInt8"])
def test_a_quantised_file_is_read_as_its_float_graph(form, activations, file, convolutional):
    path, settings = file.with_name("int8.onnx"), {"per_channel": True, "reduce_range": True}
    settings |= {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType[activations]}
    # Ranges that no image passes.
    quantization.quantize_static(file, path, Calibration(BATCH, 3 * images(8) - 1), **settings)
    imported = read(path)
    assert_logits(imported, BATCH, convolutional(BATCH))
    assert layers(imported) == layers(read(file))


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize(
    ("activation", "percentile"), [(nn.ReLU6, 99.999), (nn.Hardtanh, 99.999), (nn.ReLU, 90), (nn.SiLU, 90)]
)
def test_the_clipping_that_a_range_does_is_kept(activation, percentile, form, tmp_path):
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), activation(), nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8))
    module = lively(module.extend([activation(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)]))
    module[1].weight.data *= 5
    module[4].weight.data *= 5
    exact, path = export(module, tmp_path / "float.onnx", BATCH, free_batch=True), tmp_path / "int8.onnx"
    settings = {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType.QUInt8}
    settings |= {"calibrate_method": quantization.CalibrationMethod.Percentile, "reduce_range": True}
    settings |= {"extra_options": {"CalibPercentile": percentile}}
    quantization.quantize_static(exact, path, Calibration(images(8)), **settings)
    assert_logits(imported := read(path), images(8), onnx_outputs(path, images(8)), share=0.15)
    assert operators(imported)["relu6"] == (2 if activation is nn.ReLU6 else 0)


def test_a_graph_without_the_files_clipping_is_refused(tmp_path, monkeypatch):
    nodes = [("QuantizeLinear", "a,step,zero", "q"), ("DequantizeLinear", "q,step,zero", "b")]
    path = between_layers(tmp_path / "model.onnx", nodes, {"step": np.float32(1e-3), "zero": np.uint8(100)})
    assert_logits(read(path), BATCH, onnx_outputs(path, BATCH), share=0.05)
    monkeypatch.setattr(onnx_teacher, "keep_clipping_that_matters", lambda *_: None)
    with pytest.raises(InputError, match="other answers"):
        read(path)


def test_probabilities_cut_short_by_a_range_are_still_a_softmax(tmp_path):
    nodes = [("Conv", "x,w", "a"), ("GlobalAveragePool", "a", "p"), ("Flatten", "p", "f"), ("Softmax", "f", "s")]
    nodes += [("QuantizeLinear", "s,step,zero", "q"), ("DequantizeLinear", "q,step,zero", "y")]
    weights = {"w": 9 * random(3, 3, 3, 3), "step": np.float32(0.4 / 255), "zero": np.uint8(0)}
    description = read(path := written(tmp_path / "model.onnx", nodes, weights)).description
    assert load_scorer(path, TeacherOptions(mean=0, std=1))[1] == description
    assert (description.native.emits, description.outputs) == ("probabilities", "softmax")


SCALED_BY_HAND = [("ReduceMax", "a", "top", {"keepdims": 0}), ("Div", "top,levels", "step")]
SCALED_BY_HAND += [("QuantizeLinear", "a,step,zero", "q")]


@pytest.mark.parametrize("batch", ["batch", 2])
@pytest.mark.parametrize("quantiser", [[("DynamicQuantizeLinear", "a", "q,step,zero")], SCALED_BY_HAND])
def test_a_dynamically_quantised_file_scores_each_image_alone(quantiser, batch, tmp_path):
    nodes = [("Conv", "x,w", "a"), *quantiser, ("DequantizeLinear", "q,step,zero", "b"), ("Flatten", "b", "c")]
    weights = {"w": random(4, 3, 3, 3), "v": random(5, 784).T}
    weights |= {"levels": np.float32(100), "zero": np.uint8(128)} if len(quantiser) > 1 else {}
    path = written(tmp_path / "model.onnx", [*nodes, ("MatMul", "c,v", "y")], weights, (batch, 3, 16, 16))
    unlike = BATCH * torch.tensor([1, 0.1, 0.5]).view(3, 1, 1, 1)
    alone = torch.stack([onnx_outputs(path, image.expand(2, -1, -1, -1))[0] for image in unlike])
    torch.testing.assert_close(load_scorer(path, TeacherOptions(mean=0, std=1))[0](unlike), alone)


def optimised(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_name("optimised.onnx"))
    onnxruntime.InferenceSession(path, options)
    return path.with_name("optimised.onnx")


def in_file(path):
    return {node.op_type for node in onnx.load(path).graph.node}


@pytest.mark.parametrize("fuse", [False, True])
def test_a_dynamically_quantised_file_is_read_as_its_float_graph(fuse, transformer, tmp_path):
    exact, path = export(transformer, tmp_path / "float.onnx", BATCH, free_batch=True), tmp_path / "int8.onnx"
    quantization.quantize_dynamic(exact, path, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True)
    path = optimised(path) if fuse else path
    assert ("DynamicQuantizeMatMul" if fuse else "MatMulInteger") in in_file(path)
    imported = read(path)
    assert_logits(imported, BATCH, transformer(BATCH))
    assert layers(imported) == layers(read(exact))
    assert operators(imported)["mul.Tensor"] == 0


def test_a_file_that_onnx_runtime_has_optimised(file, convolutional):
    path = optimised(file)
    assert "FusedConv" in in_file(path)
    assert_logits(read(path), BATCH, convolutional(BATCH))


def test_packed_attention_and_skip_layer_norm(tmp_path):
    nodes = [
        ("Reshape", "a,shape", "tokens"),
        ("Attention", "tokens,qkv,bias", "attended", MICROSOFT | {"num_heads": 2}),
        ("SkipLayerNormalization", "attended,tokens,gain,shift,extra", "normal,,,total", MICROSOFT),
        ("Add", "normal,total", "b"),
    ]
    weights = {"shape": [0, 64, 16], "qkv": random(16, 48), "bias": random(48)}
    path = between_layers(tmp_path / "model.onnx", nodes, weights | {n: random(16) for n in ("gain", "shift", "extra")})
    assert_logits(imported := read(path), BATCH, onnx_outputs(path, BATCH), share=1e-3)
    assert operators(imported)["scaled_dot_product_attention"] == 1


def keeping_tokens(x, vit):
    tokens = vit.blocks(vit._pos_embed(vit.patch_embed(x)))
    best = (tokens[:, 1:] * tokens[:, :1]).sum(2).topk(5, 1).indices
    kept = tokens[:, 1:].gather(1, best[:, :, None].expand(-1, -1, tokens.shape[2]))
    return vit.head(torch.cat([tokens[:, :1], kept], 1).mean(1))


@pytest.mark.parametrize("free_batch", [False, True])
def test_tokens_chosen_by_the_image(free_batch, transformer, tmp_path):
    module = Function(keeping_tokens, transformer)
    imported = read(export(module, tmp_path / "model.onnx", BATCH[:2], free_batch=free_batch))
    save_classifier(imported, tmp_path)
    assert_logits(load_classifier(tmp_path), BATCH, module(BATCH))
    assert [operators(imported)[op] for op in ("argsort", "gather", "where.self")] == [1, 1, 0]


def rescaling_one_channel(x, net):
    x = x.clone()
    x[:, 1] = 2 * x[:, 1] - 1
    return net(x)


@pytest.mark.parametrize("dynamo", [False, True])
def test_assignment_to_a_slice(dynamo, convolutional, tmp_path):
    module = Function(rescaling_one_channel, convolutional)
    assert_logits(read(export(module, tmp_path / "model.onnx", BATCH, dynamo, free_batch=True)), BATCH, module(BATCH))


@pytest.mark.parametrize("kind", ["convolutional", "transformer"])
def test_our_own_int8_file_is_a_teacher(kind, request, tmp_path):
    module = request.getfixturevalue(kind)
    if kind == "transformer":
        module = Function(keeping_tokens, module)
    else:
        module = Function(lambda x, net: net(F.interpolate(x, 12, mode="bilinear")), module)
    graph = fold(read(module, input_shape=(3, 16, 16)).graph)
    int8 = Int8([layer.name for layer in graph.layers()], record_ranges(graph, (255 * images(8)).byte()))
    onnx.save(graph_to_onnx(graph, int8=int8), path := tmp_path / "student.onnx")
    assert in_file(path) >= ({"TopK", "MatMulInteger"} if kind == "transformer" else {"Resize", "QuantizeLinear"})
    assert_logits(imported := read(path), BATCH, module(BATCH), share=0.1)
    assert len(imported.graph.layers()) == len(graph.layers())


@pytest.mark.parametrize("as_file", [False, True])
def test_loading_keeps_no_more_feature_maps_than_running_does(as_file, tmp_path, monkeypatch):
    """All those of a deep teacher of 1,024 pixels would not fit in memory."""
    maps, alive, relu = [], [], torch.relu

    def watched_relu(x):
        maps.append(weakref.ref(result := relu(x)))
        alive.append(sum(each() is not None for each in maps))
        return result

    module = teachers.Small(blocks=8).eval()
    spec = export(module, tmp_path / "model.onnx", BATCH[:1]) if as_file else module
    monkeypatch.setattr(torch.Tensor, "relu", watched_relu)
    monkeypatch.setitem(interpreter.OPERATORS, "Relu", lambda call: watched_relu(call[0]))
    read(spec, input_shape=(3, 16, 16))
    assert 1 <= max(alive) <= 4


def test_a_batch_norm_in_training_mode_is_refused(convolutional, tmp_path):
    convolutional.stem[1] = nn.BatchNorm2d(16, track_running_stats=False)
    with pytest.raises(InputError, match="rest of the batch"):
        read(export(convolutional, tmp_path / "model.onnx", BATCH[:1]))


def test_a_file_that_cannot_be_a_teacher_can_still_be_scored(tmp_path):
    path = between_layers(tmp_path / "model.onnx", [("Shrink", "a", "b")])
    with pytest.raises(InputError, match="operator Shrink"):
        read(path)
    logits_of, _ = load_scorer(path, TeacherOptions(mean=0, std=1))
    torch.testing.assert_close(logits_of(BATCH), onnx_outputs(path, BATCH))


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n", None])
def test_a_damaged_file_is_refused(content, file):
    file.write_bytes(file.read_bytes()[:-200] if content is None else content)
    with pytest.raises(InputError, match="cannot open"):
        stillhouse.inspect(file, mean=0, std=1)
