from dataclasses import replace

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

import stillhouse
import teachers
from conftest import PREPROCESSING, classifier_of, onnx_outputs, record_of
from stillhouse.cuts import targets
from stillhouse.cuts.choices import Choices
from stillhouse.cuts.options import dissect, price
from stillhouse.cuts.planning import Planner
from stillhouse.cuts.refit import refit
from stillhouse.cuts.rescale import rescaled
from stillhouse.cuts.students import Carver
from stillhouse.cuts.surgery import cut
from stillhouse.graph.cost import count_macs
from stillhouse.graph.folding import fold
from stillhouse.graph.network import Network
from stillhouse.images.bank import to_bytes
from stillhouse.models.architectures import CifarResNet
from stillhouse.models.storage import load_classifier
from stillhouse.settings.presets import resolve_settings

CLASSES = {"num_classes": 5}
TINY_TRANSFORMER = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 96}


def from_config(kind, **config):
    return transformers.AutoModelForImageClassification.from_config(kind(num_labels=5, **config))


def vit():
    return timm.models.VisionTransformer(32, 4, embed_dim=48, depth=2, num_heads=3, **CLASSES)


ARCHITECTURES = {
    "timm basic blocks": lambda: timm.create_model("resnet10t", channels=(16, 16, 32, 32), **CLASSES),
    "timm SE bottlenecks": lambda: timm.create_model(
        "seresnet50", layers=(2, 1, 1, 1), channels=(8, 8, 16, 16), base_width=64, **CLASSES
    ),
    "timm EfficientNet": lambda: timm.create_model("test_efficientnet", **CLASSES),
    "timm ConvNeXt": lambda: timm.create_model("test_convnext", **CLASSES),
    "timm ViT": vit,
    "timm Mixer": lambda: timm.models.MlpMixer(img_size=32, patch_size=8, num_blocks=2, embed_dim=32, **CLASSES),
    "timm Swin": lambda: timm.models.SwinTransformer(
        32, 4, embed_dim=16, depths=(2, 1), num_heads=(2, 4), window_size=4, **CLASSES
    ),
    "torchvision VGG": lambda: nn.Sequential(
        torchvision.models.vgg.make_layers([16, "M", 32, 32, "M", 32, "M"]),
        nn.Flatten(),
        nn.Linear(512, 64),
        nn.ReLU(),
        nn.Linear(64, 5),
    ),
    "torchvision SqueezeNet": lambda: torchvision.models.squeezenet1_1(**CLASSES),
    "torchvision DenseNet": lambda: torchvision.models.DenseNet(8, (2, 2), 16, **CLASSES),
    "torchvision MobileNetV2": lambda: torchvision.models.MobileNetV2(
        inverted_residual_setting=[[1, 16, 1, 1], [6, 24, 2, 2]], **CLASSES
    ),
    "torchvision ShuffleNet": lambda: torchvision.models.ShuffleNetV2([2, 1, 1], [16, 32, 48, 64, 64], **CLASSES),
    "torchvision ViT": lambda: torchvision.models.VisionTransformer(32, 8, 2, 3, 48, 96, **CLASSES),
    "transformers ResNet": lambda: from_config(
        transformers.ResNetConfig, embedding_size=16, hidden_sizes=[32, 64], depths=[2, 1]
    ),
    "transformers ViT": lambda: from_config(transformers.ViTConfig, image_size=32, patch_size=8, **TINY_TRANSFORMER),
    "transformers ConvNeXt": lambda: from_config(
        transformers.ConvNextConfig, num_stages=2, hidden_sizes=[16, 32], depths=[1, 2]
    ),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_family_is_carved_trained_saved_and_exported(name, tmp_path):
    module, options = ARCHITECTURES[name](), {"input_shape": (3, 32, 32), "mean": 0.5, "std": 0.25}
    for layer in module.modules():
        # Some classifiers start at zero, where any student would agree.
        if isinstance(layer, nn.Linear) and not layer.weight.any():
            layer.reset_parameters()
    # Without resizing, the target has to be met by cuts to the layers.
    run = stillhouse.distill(module, shrink=1.5, steps=3, batch_size=8, rescale=False, out=tmp_path, **options)
    assert 1.5 * count_macs(load_classifier(run.path).graph) <= count_macs(classifier_of(module, **options).graph)
    images = torch.rand(3, 3, 32, 32)
    logits = stillhouse.load(run.path)(images)
    assert logits.any()
    torch.testing.assert_close(onnx_outputs(run.onnx, images), logits, atol=1e-4, rtol=1e-3)


def test_macs_have_the_published_and_worked_values():
    assert round(count_macs(classifier_of(CifarResNet(56, 10, 3), input_shape=(3, 32, 32)).graph) / 1e5) == 1255
    tokens, width = 65, 48
    block = tokens * 12 * width**2 + 2 * tokens**2 * width
    assert count_macs(classifier_of(vit(), input_shape=(3, 32, 32)).graph) == 64 * 48 * width + 2 * block + 5 * width


def test_folding_keeps_the_answers(trained):
    graph, images = classifier_of(trained).graph, torch.rand(4, 3, 16, 16)
    assert not any(node.op == "batch_norm" for node in fold(graph).nodes)
    torch.testing.assert_close(Network(fold(graph))(images), trained((images - 0.5) / 0.25), atol=1e-4, rtol=1e-4)


def carved_error(module, teacher, **options):
    graph, images = classifier_of(module).graph, teachers.patterns(256, seed=7)[0]
    settings = resolve_settings({"rescale": False} | options)
    start = Carver(graph, settings, None).carve(to_bytes(images[:128]), teacher.hardware, 32)
    with torch.no_grad():
        expected = Network(graph)(images[128:])
        return start, float((Network(start.graph)(images[128:]) - expected).norm() / expected.norm())


def test_the_refit_removes_most_of_the_error(trained, teacher):
    assert carved_error(trained, teacher, shrink=3)[1] < 0.5 * carved_error(trained, teacher, shrink=3, refit=False)[1]


@pytest.mark.parametrize(
    "geometry",
    [
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": (3, 5), "padding": (0, 2), "stride": (1, 2)},
        {"kernel_size": 3, "padding": 2, "dilation": 2, "stride": 2},
        {"kernel_size": (3, 1), "stride": 2},
        {"kernel_size": 1, "stride": 2},
    ],
)
def test_factoring_keeps_a_layer_of_low_rank_and_costs_what_was_planned(geometry):
    middle = nn.Conv2d(12, 16, **geometry)
    rows, columns = middle.kernel_size
    middle.weight.data = torch.einsum("orw,rih->oihw", torch.randn(16, 4, columns), torch.randn(4, 12, rows)) / 10
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5)]
    module = nn.Sequential(nn.Conv2d(3, 12, 3, padding=1), nn.ReLU(), middle, nn.ReLU(), *head).eval()
    anatomy, images = dissect(classifier_of(module).graph), teachers.patterns(64, seed=7)[0]
    options, (layer,) = price(anatomy, to_bytes(images), 32, 2), anatomy.factorable
    assert options.factoring[layer.name][4] < 1e-3 * options.factoring[layer.name][2]

    only_factoring = replace(options, thinning={}, factoring={layer.name: {4: 0.0}})
    offer = Planner(anatomy, only_factoring, targets.MACS).plan(0.0)
    carved = cut(anatomy, options, offer.cuts)
    assert count_macs(carved.graph) == offer.cost < count_macs(anatomy.graph)
    for graph in (carved.graph, refit(anatomy.graph, carved, to_bytes(images), ())):
        torch.testing.assert_close(Network(graph)(images), Network(anatomy.graph)(images), atol=1e-3, rtol=1e-3)


def test_an_idle_block_is_what_gets_dropped(trained, teacher):
    module = teachers.Small(blocks=3).eval()
    module.load_state_dict(trained.state_dict(), strict=False)
    module.blocks[2].bn2.weight.data.zero_()
    start, error = carved_error(module, teacher, shrink=1.4)
    assert not any(name.startswith("blocks.2") for name in start.graph.tensors)
    assert error < 1e-3


def test_attention_heads_and_mlp_width_can_be_cut():
    found = stillhouse.inspect(vit(), input_shape=(3, 32, 32), mean=0, std=1).cuttable
    assert (found.blocks, found.head_groups, found.channel_groups) == (4, 2, 2)
    assert found.whole == ["patch_embed.proj", "head"]


def test_a_rescaled_transformer_is_the_same_as_one_built_for_the_smaller_image():
    module, images = vit().eval(), torch.rand(2, 3, 32, 32)
    module.pos_embed.data = torch.linspace(-1, 1, 48) * torch.arange(65)[None, :, None] / 65
    graph = rescaled(classifier_of(module, input_shape=(3, 32, 32), mean=0, std=1).graph, (24, 24))
    module.set_input_size((24, 24))
    expected = module(nn.functional.interpolate(images, 24, mode="bilinear"))
    torch.testing.assert_close(Network(graph)(images), expected, atol=5e-3, rtol=0)


def test_rescaling_a_rescaled_student_resizes_once(teacher):
    twice, once = rescaled(rescaled(teacher.graph, (12, 12)), (10, 10)), rescaled(teacher.graph, (10, 10))
    assert twice.nodes == once.nodes


def test_a_flattened_feature_map_fixes_the_image_size():
    assert rescaled(classifier_of(ARCHITECTURES["torchvision VGG"](), input_shape=(3, 32, 32)).graph, (24, 24)) is None


@pytest.fixture
def slow_to_gain(monkeypatch):
    """A stopwatch for which a student gains only the square root of its fewer MACs."""

    def speedup(stopwatch, graph):
        return (stopwatch.macs / count_macs(graph)) ** 0.5

    def start(stopwatch, teacher):
        stopwatch.macs, stopwatch.teacher_file = count_macs(teacher), None

    monkeypatch.setattr(targets.Stopwatch, "__init__", start)
    monkeypatch.setattr(targets.Stopwatch, "speedup", speedup)


@pytest.mark.usefixtures("slow_to_gain")
def test_speedup_follows_the_stopwatch_and_not_the_macs(trained, tmp_path):
    stillhouse.distill(trained, steps=2, out=tmp_path, **PREPROCESSING)
    assert record_of(tmp_path)["settings"]["speedup"] == 2
    assert record_of(tmp_path)["shrink"] >= 4


def test_the_most_that_is_offered_can_be_had(trained, teacher):
    most = targets.most_shrink(Choices(dissect(teacher.graph), False, set()))
    start, _ = carved_error(trained, teacher, shrink=most)
    assert most * count_macs(start.graph) <= count_macs(teacher.graph)
