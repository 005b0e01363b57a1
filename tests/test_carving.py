import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

import stillhouse
import teachers
from conftest import PREPROCESSING, classifier_of, onnx_outputs
from stillhouse.carving import quotas
from stillhouse.carving.carved import CarvedStudents
from stillhouse.carving.carver import Carver, Route
from stillhouse.carving.refit import refit
from stillhouse.carving.timer import Timer
from stillhouse.cuts.factor import Factor
from stillhouse.cuts.rescale import rescaled
from stillhouse.cuts.tokens import Tokens
from stillhouse.graph.cost import count_macs
from stillhouse.graph.folding import fold
from stillhouse.graph.network import Network
from stillhouse.images.bank import to_bytes
from stillhouse.models.architectures import CifarResNet
from stillhouse.models.logits import spread_errors
from stillhouse.models.storage import load_classifier
from stillhouse.runtime.target import Target
from stillhouse.settings.goal import Goal
from stillhouse.settings.options import CarvingOptions
from stillhouse.stand_ins.recentring import Recentring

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


def carved(module, shrink, refit=True):
    """On real images and with no rescaling, so that only the carver is at stake. With the error of its logits."""
    classifier, images = classifier_of(module), to_bytes(teachers.patterns(192, seed=7)[0])
    timer = Timer(classifier.graph, Target())
    students = CarvedStudents(classifier, Goal(shrink=shrink), timer, CarvingOptions(rescale=False, refit=refit), False)
    students.fit_to(images[:128], 32, Recentring())
    students.price(64)
    graph = students.student(students.quota().confirm(Route((), False)).plan).graph
    logits = (Network(each)(images[128:] / 255).detach() for each in (graph, classifier.graph))
    return graph, spread_errors(*logits, multi_label=False).mean()


def test_the_refit_removes_most_of_the_error(trained):
    assert carved(trained, 3)[1] < 0.25 * carved(trained, 3, refit=False)[1]


def test_the_image_shrinks_where_detail_does_not_matter_and_stays_where_it_does(trained, tmp_path):
    blurring = nn.Sequential(nn.AvgPool2d(7, 1, 3, count_include_pad=False), nn.Conv2d(3, 8, 1), nn.ReLU())
    coarse = nn.Sequential(
        blurring, nn.Conv2d(8, 8, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)
    )
    options = PREPROCESSING | {"shrink": 3, "steps": 2, "images": teachers.patterns(90, seed=7)[0]}
    runs = [stillhouse.distill(m, out=tmp_path / str(n), **options) for n, m in enumerate((coarse.eval(), trained))]
    assert runs[0].record["plan"]["cuts"]["size"]
    assert not runs[1].record["plan"]["cuts"]["size"]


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
    graph, images = classifier_of(module).graph, teachers.patterns(64, seed=7)[0]
    carver = Carver(graph, [Factor])
    carver.price(to_bytes(images), 32)
    ((layer, errors),) = carver.errors[Factor.key].items()
    assert errors[4] < 1e-3 * errors[2]

    carver.errors = {Factor.key: {layer: {4: 0.0}}}
    offer = carver.best(Route((), False), 0.0, quotas.MACS)
    draft = carver.draft(offer.plan)
    assert count_macs(draft.without_refit(shapes_only=True)) == offer.cost < count_macs(graph)
    for factored in (draft.without_refit(), refit(draft, to_bytes(images), (), 16)):
        torch.testing.assert_close(Network(factored)(images), Network(graph)(images), atol=1e-3, rtol=1e-3)


def test_an_idle_block_is_what_gets_dropped(trained):
    module = teachers.Small(blocks=3).eval()
    module.load_state_dict(trained.state_dict(), strict=False)
    module.blocks[2].bn2.weight.data.zero_()
    graph, error = carved(module, 1.4)
    assert not any(name.startswith("blocks.2") for name in graph.tensors)
    assert error < 1e-5


def test_dropping_tokens_keeps_the_most_attended_and_fuses_the_rest():
    module, images = vit().eval(), torch.rand(3, 3, 32, 32)
    for block in module.blocks:
        block.attn.qkv.weight.data *= 20
    carver = Carver(classifier_of(module, input_shape=(3, 32, 32), mean=0, std=1).graph, [Tokens])
    whole, halved = (carver.draft({"tokens": {"tokens": percent}}).graph for percent in (100, 50))
    torch.testing.assert_close(Network(whole)(images), module(images), atol=1e-5, rtol=1e-4)
    assert count_macs(halved) < count_macs(whole) < 0.7 * count_macs(carver.graph)

    first, x = module.blocks[0], module._pos_embed(module.patch_embed(images))
    query, key, _ = first.attn.qkv(first.norm1(x)).unflatten(2, (3, 3, 16)).unbind(2)
    weights = (torch.einsum("bhd,bnhd->bhn", query[:, 0], key) / 4).softmax(2).mean(1)[:, 1:]
    x = x + first.attn(first.norm1(x))
    kept = weights > weights.median(1, keepdim=True).values
    fused = ((weights * ~kept)[..., None] * x[:, 1:]).sum(1) / (weights * ~kept).sum(1, keepdim=True)
    x = torch.cat([x[:, :1], x[:, 1:][kept].view(3, 32, -1), fused[:, None]], 1)
    expected = module.forward_head(module.norm(module.blocks[1](x + first.mlp(first.norm2(x)))))
    assert not torch.allclose(expected, module(images), atol=1e-3)
    torch.testing.assert_close(Network(halved)(images), expected, atol=1e-5, rtol=1e-4)


def test_a_transformer_that_averages_its_tokens_keeps_them_all():
    module = timm.models.VisionTransformer(32, 4, embed_dim=48, depth=2, num_heads=3, global_pool="avg", **CLASSES)
    assert not Carver(classifier_of(module, input_shape=(3, 32, 32)).graph, [Tokens]).cut(Tokens).places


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


@pytest.mark.usefixtures("clockless")
def test_speedup_follows_the_clock_and_not_the_macs(trained, tmp_path):
    run = stillhouse.distill(trained, speedup=2, int8=False, steps=2, out=tmp_path, **PREPROCESSING)
    assert 4 <= run.record["shrink"] < 6.5
    assert not any(layer["change"].endswith("int8") for layer in run.record["layers"])


@pytest.mark.usefixtures("clockless")
def test_int8_spares_other_cuts_and_its_student_loads_as_float_and_teaches(trained, files, tmp_path):
    run = stillhouse.distill(trained, speedup=2, steps=20, out=tmp_path / "run", **PREPROCESSING)
    assert run.record["shrink"] < 3
    assert run.record["cuts"][0].startswith("int8")
    images = teachers.patterns(64, seed=3)[0]
    rounded, exact = onnx_outputs(run.onnx, images), stillhouse.load(run)(images)
    assert 1e-3 < (rounded - exact).norm() / exact.norm() < 0.1
    assert torch.equal(onnx_outputs(stillhouse.export(run, opset=14).path, images), rounded)
    again = stillhouse.distill(run.onnx, shrink=1.1, steps=2, out=tmp_path / "again")
    assert stillhouse.evaluate(again, files / "test.npz").top1 > 85


@pytest.mark.usefixtures("clockless")
def test_a_speed_out_of_reach_is_refused_with_one_that_is_not(trained, tmp_path):
    with pytest.raises(stillhouse.InputError, match="out of reach") as refusal:
        stillhouse.distill(trained, speedup=500, steps=2, out=tmp_path, **PREPROCESSING)
    most = float(str(refusal.value).split()[-1])
    assert stillhouse.distill(trained, speedup=most, steps=2, out=tmp_path, **PREPROCESSING).record["shrink"] > 10


def test_the_most_shrink_that_is_offered_can_be_had(trained, teacher, tmp_path):
    most = quotas.most_shrink(Carver(teacher.graph))
    assert stillhouse.distill(trained, shrink=most, steps=1, out=tmp_path, **PREPROCESSING).record["shrink"] >= most
