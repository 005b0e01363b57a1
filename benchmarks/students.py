"""Students that start from random weights. Load them as `students.py:NAME`.

A named student starts from the teacher's tensors of the same name and shape. So these have names of their own, except
that a `..._sharing` one has the teacher's for its stem and its classifier, which `balanced` must share.
"""

from collections import OrderedDict

from torch import nn

from stillhouse.models.architectures import CifarResNet


def _network(stem: nn.Conv2d, body: list[nn.Module]) -> nn.Sequential:
    start = OrderedDict(conv1=stem, bn1=nn.BatchNorm2d(16), body=nn.Sequential(nn.ReLU(), *body))
    return nn.Sequential(start | OrderedDict(pool=nn.AdaptiveAvgPool2d(1), flat=nn.Flatten(), linear=nn.Linear(64, 10)))


def four_layers_sharing() -> nn.Module:
    def layer(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    stem = nn.Conv2d(1, 16, 3, padding=1, bias=False)
    return _network(stem, [*layer(16, 32, 2), *layer(32, 64, 2), *layer(64, 64, 1)])


def four_layers() -> nn.Module:
    return nn.Sequential(four_layers_sharing())


def resnet20_sharing() -> nn.Module:
    parts = CifarResNet(20, 10, 3)
    return _network(parts.conv1, [parts.layer1, parts.layer2, parts.layer3])


def resnet20() -> nn.Module:
    return nn.Sequential(resnet20_sharing())
