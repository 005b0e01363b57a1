"""Every family of classifier, through either of PyTorch's exporters, is read as the module that it came from."""

import pytest
import timm
import torch
from torchvision import models

from onnx_kit import assert_logits, export, images, lively, operators, read
from stillhouse.cuts.units import find_units
from stillhouse.graph.folding import fold
from stillhouse.graph.landmarks import residual_blocks
from stillhouse.graph.network import value_shapes

SIDE = 32
ATTENTION = "scaled_dot_product_attention"
FIVE = {"num_classes": 5}


def mobilenet_v3():
    block = models.mobilenetv3.InvertedResidualConfig(16, 3, 32, 16, True, "HS", 1, 1, 1.0)
    return models.MobileNetV3([block], 24, **FIVE)


def regnet():
    return models.RegNet(models.regnet.BlockParams([1], [32], [8], [1.0], [2], se_ratio=0.25), **FIVE)


def squeezenet():
    module = models.squeezenet1_1(**FIVE)
    module.features, module.classifier[1] = module.features[:4], torch.nn.Conv2d(128, 5, 1)
    return module


def shufflenet():
    module = models.ShuffleNetV2([2, 1, 1], [8, 16, 16, 16, 24], **FIVE)
    module.stage3 = module.stage4 = torch.nn.Identity()
    return module


def resnet():
    module = timm.models.ResNet(timm.models.BasicBlock, (1, 1, 1, 1), channels=(64, 16, 16, 16), **FIVE)
    module.layer3 = module.layer4 = torch.nn.Identity()
    return module


def tf_efficientnet():
    blocks = timm.models._efficientnet_builder.decode_arch_def([["ir_r1_k5_s2_e2_c16_se0.25"]])
    return timm.models.EfficientNet(blocks, num_features=24, pad_type="same", act_layer=torch.nn.SiLU, **FIVE)


def nfnet():
    config = timm.models.nfnet.NfCfg((1,), (32,), stem_type="3x3", stem_chs=16, attn_layer="eca", attn_kwargs={})
    return timm.models.NormFreeNet(config, **FIVE)


def mobilevit():
    block = timm.models.mobilevit._mobilevit_block(1, 16, 1, 16, 1, 2)
    config = timm.models.ByoModelCfg(blocks=block, stem_chs=16, stem_pool="", act_layer="silu", num_features=24)
    return timm.models.ByobNet(config, **FIVE)


FAMILIES = {
    "torchvision-convnext": lambda: models.ConvNeXt([models.convnext.CNBlockConfig(16, None, 2)], **FIVE),
    "torchvision-densenet": lambda: models.DenseNet(8, (1, 1), 16, **FIVE),
    "torchvision-mobilenet-v2": lambda: models.MobileNetV2(5, 0.25, [[2, 32, 1, 1]]),
    "torchvision-mobilenet-v3": mobilenet_v3,
    "torchvision-regnet": regnet,
    "torchvision-shufflenet": shufflenet,
    "torchvision-squeezenet": squeezenet,
    "torchvision-vit": lambda: models.VisionTransformer(SIDE, 8, 1, 2, 16, 32, **FIVE),
    "timm-efficientnet": tf_efficientnet,
    "timm-mixer": lambda: timm.models.MlpMixer(img_size=SIDE, patch_size=8, num_blocks=1, embed_dim=16, **FIVE),
    "timm-mobilevit": mobilevit,
    "timm-nfnet": nfnet,
    "timm-poolformer": lambda: timm.models.MetaFormer(depths=[1], dims=[16], **FIVE),
    "timm-resnet": resnet,
    "timm-swin": lambda: timm.models.SwinTransformer(
        SIDE, embed_dim=16, depths=(2,), num_heads=(2,), window_size=4, **FIVE
    ),
    "timm-vit": lambda: timm.models.VisionTransformer(SIDE, 8, embed_dim=24, depth=1, num_heads=3, **FIVE),
}


def cuttable(classifier):
    graph = fold(classifier.graph)
    groups = sorted((len(group.units), group.heads) for group in find_units(graph).groups)
    return groups, len(residual_blocks(graph, value_shapes(graph)))


@pytest.mark.parametrize("family", FAMILIES)
def test_both_exporters_give_the_logits_and_the_cuts_of_the_module(family, tmp_path):
    module, batch = lively(FAMILIES[family](), SIDE), images(3, SIDE)
    original = read(module, input_shape=(3, SIDE, SIDE))
    for dynamo in (False, True):
        # Across the families, each exporter gets free and fixed batches.
        is_free = list(FAMILIES).index(family) % 2 == dynamo
        imported = read(export(module, tmp_path / f"{dynamo}.onnx", batch[: 1 + is_free], dynamo, is_free))
        assert_logits(imported, batch, module(batch))
        assert cuttable(imported) == cuttable(original)
        assert operators(imported)[ATTENTION] >= operators(original)[ATTENTION]
