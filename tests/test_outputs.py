"""Whatever a model returns is read as what it is, or refused with the cause."""

from collections import namedtuple

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

import teachers
from onnx_kit import Function, assert_logits, export, images, lively, read
from stillhouse import InputError
from stillhouse.graph.network import Network
from stillhouse.models.loading import load_scorer
from stillhouse.models.storage import described
from stillhouse.run.exports.like_teacher import like_teacher
from stillhouse.runtime.onnx_file import DEFAULT_OPSET, graph_to_onnx
from stillhouse.runtime.sessions import open_session
from stillhouse.settings.options import TeacherOptions

BATCH = images()
SHAPE = {"input_shape": (3, 16, 16)}


def ending_in(function, logits=4, channels=3):
    module = lively(teachers.Small(logits, channels, blocks=0), channels=channels)
    module.head.weight.data *= 5
    return Function(lambda x, net: function(net(x)), module)


@pytest.fixture(params=["module", "onnx"])
def given(request, tmp_path):
    """A model in either of the forms whose outputs are found in different ways."""

    def as_spec(module, **more):
        is_file = request.param == "onnx"
        return export(module, tmp_path / "model.onnx", BATCH, free_batch=True, **more) if is_file else module

    return as_spec


def both_readings(spec, **options):
    """The probabilities that distilling sees, and those that scoring sees."""
    options = TeacherOptions(mean=0, std=1, **SHAPE, **options)
    teacher, (logits_of, description) = read(spec, **options.model_dump()), load_scorer(spec, options)
    assert teacher.description == description
    return [description.probabilities(logits) for logits in (Network(teacher.graph)(BATCH), logits_of(BATCH))]


def yes_or_no(scores):
    return torch.stack([1 - scores.flatten(), scores.flatten()], 1)


ENDINGS = {
    "one column of a softmax": (2, lambda y: y.softmax(1)[:, 1], yes_or_no),
    "the first of many columns": (4, lambda y: y.softmax(1)[:, :1], yes_or_no),
    "a sum of columns": (4, lambda y: y.softmax(1)[:, 2:].sum(1), yes_or_no),
    "one minus a sigmoid": (1, lambda y: 1 - y.sigmoid(), yes_or_no),
    "a sigmoid spelt out": (1, lambda y: 1 / (1 + (-y).exp()), yes_or_no),
    "a sigmoid and its opposite": (1, lambda y: torch.cat([1 - y.sigmoid(), y.sigmoid()], 1), lambda p: p),
    "one log-probability": (2, lambda y: y.log_softmax(1)[:, 1], lambda s: yes_or_no(s.exp())),
    "a mean of two softmaxes": (4, lambda y: (y.softmax(1) + (2 * y).softmax(1)) / 2, lambda p: p),
    "sigmoids in another order": (4, lambda y: y.sigmoid().flip(1), lambda p: p),
    "logits that lie between 0 and 1": (4, lambda y: 0.5 + y / 20, lambda s: s.softmax(1)),
    "one logit that lies between 0 and 1": (1, lambda y: 0.5 + y / 20, lambda s: yes_or_no(s.sigmoid())),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_scores_are_read_as_what_they_are(ending, given):
    logits, function, meaning = ENDINGS[ending]
    module = ending_in(function, logits)
    for found in both_readings(given(module)):
        torch.testing.assert_close(found, meaning(module(BATCH)), atol=1e-4, rtol=0)


def test_logits_come_from_before_a_softmax_that_saturates(given):
    module = ending_in(lambda y: (100 * y).softmax(1)[:, 1], logits=2)
    assert_logits(read(given(module), **SHAPE), BATCH, 100 * module.parts[0](BATCH).diff(dim=1))


def test_percentages_are_refused(given):
    with pytest.raises(InputError, match="percentages"):
        read(given(ending_in(lambda y: 100 * y.softmax(1))), **SHAPE)


@pytest.mark.parametrize("function", [lambda y: 170 + y, lambda y: y.relu() + 18, lambda y: -5 - y.exp()])
def test_a_regressor_is_refused_unless_it_is_said_to_give_a_logit(function, given):
    spec = given(ending_in(function, logits=1))
    with pytest.raises(InputError, match=r"regressor.*--outputs sigmoid"):
        read(spec, **SHAPE)
    assert read(spec, **SHAPE, outputs="sigmoid").description.class_count == 2


def test_a_classifier_that_says_no_to_all_noise_is_no_regressor():
    whiteness = nn.Linear(3, 1)
    whiteness.weight.data[:], whiteness.bias.data[:] = 10, -27
    assert read(Function(lambda x, layer: layer(x.mean((2, 3))), whiteness), **SHAPE).description.logits == 1


def pooled(*layers, width=16):
    return lively(nn.Sequential(nn.Conv2d(3, width, 3), nn.ReLU(), *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()))


def on_features(head):
    module = lively(teachers.Small(blocks=1))
    module.head = nn.Identity()
    prototypes = torch.randn(32, 16)
    return Function(lambda x, net: head(net(x), prototypes), module)


EMBEDDINGS = {
    "unit length": lambda: ending_in(F.normalize, logits=10),
    "another fixed length": lambda: ending_in(lambda y: 30 * y / y.norm(dim=1, keepdim=True)),
    "after a residual block": lambda: on_features(lambda features, _: features),
    "MobileNet": lambda: pooled(nn.Conv2d(16, 96, 1), nn.BatchNorm2d(96), nn.ReLU6()),
    "MnasNet": lambda: pooled(nn.Conv2d(16, 1280, 1), nn.ReLU()),
    "VGG": lambda: pooled(nn.Conv2d(16, 64, 3), nn.ReLU()),
    "ViT": lambda: timm.models.VisionTransformer(16, 8, embed_dim=24, depth=1, num_heads=3, num_classes=0).eval(),
}
CLASSIFIERS = {
    "SqueezeNet": lambda: pooled(nn.Conv2d(16, 1000, 1), nn.ReLU()),
    "SqueezeNet of 64 classes": lambda: pooled(nn.Conv2d(16, 64, 1), nn.ReLU()),
    "all convolutions": lambda: pooled(nn.Conv2d(16, 10, 3), nn.BatchNorm2d(10), nn.ReLU()),
    "a last layer that narrows": lambda: pooled(nn.Conv2d(48, 32, 3), nn.ReLU(), width=48),
    "Darknet": lambda: pooled(nn.Conv2d(16, 1024, 1)),
    "cosines": lambda: on_features(lambda f, each: 16 * F.linear(F.normalize(f), F.normalize(each))),
    "cosines spelt out": lambda: on_features(lambda f, each: (F.normalize(f)[:, None] * F.normalize(each)).sum(2)),
    "distances": lambda: on_features(lambda f, each: -(f[:, None] - each).square().mean(2)),
}


@pytest.mark.parametrize("kind", EMBEDDINGS)
def test_an_embedding_is_refused_unless_it_is_said_to_be_classes(kind, given):
    spec = given(EMBEDDINGS[kind]())
    with pytest.raises(InputError, match=r"embedding.*--outputs softmax"):
        read(spec, **SHAPE)
    with pytest.raises(InputError, match="embedding"):
        load_scorer(spec, TeacherOptions(mean=0, std=1, **SHAPE))
    assert read(spec, **SHAPE, outputs="softmax").description.outputs == "softmax"


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_a_classifier_that_does_not_end_in_a_linear_layer_is_no_embedding(kind, given):
    module = CLASSIFIERS[kind]()
    for found in both_readings(given(module)):
        torch.testing.assert_close(found, module(BATCH).softmax(1), atol=1e-4, rtol=0)


def two_heads(wrap):
    def forward(x, stem, first, second):
        features = stem(x).mean((2, 3))
        return wrap(first(features), second(features), features)

    return Function(forward, lively(teachers.Small().stem), nn.Linear(16, 3), nn.Linear(16, 5))


@pytest.mark.parametrize(
    ("wrap", "names"),
    [
        (lambda a, b, _: (a, b), ("0", "1")),
        (lambda a, b, _: {"logits": a, "age": b}, ("logits", "age")),
        (lambda a, b, features: {"age": a, "mood": b, "features": features}, ("age", "mood")),
        (lambda a, b, _: namedtuple("Heads", "age mood")(a, b), ("age", "mood")),
    ],
)
def test_of_two_heads_the_user_chooses(wrap, names):
    module = two_heads(wrap)
    with pytest.raises(InputError, match=rf"heads, {names[0]} \(3 scores\) and {names[1]} \(5 scores\): .* --head"):
        read(module, **SHAPE)
    assert [read(module, **SHAPE, head=name).description.logits for name in names] == [3, 5]


def test_the_heads_of_an_onnx_file_go_by_their_names(tmp_path, command):
    module = two_heads(lambda a, b, _: (a, b))
    path = export(module, tmp_path / "model.onnx", BATCH[:1], output_names=["age", "mood"])
    assert command("inspect", path, "--mean=0", "--std=1").refused("age (3 scores) and mood (5 scores)")
    assert command("inspect", path, "--mean=0", "--std=1", "--head=hat").refused("age (3 scores) and mood")
    assert command("inspect", path, "--mean=0", "--std=1", "--head=mood").status == 0
    assert_logits(read(path, head="mood"), BATCH, module(BATCH)[1])


def test_a_head_that_feeds_another_is_a_head_and_an_embedding_is_not(given):
    def chained(x, stem, coarse, fine):
        features = stem(x).mean((2, 3))
        group = coarse(features)
        return group, fine(torch.cat([features, group.softmax(1)], 1))

    def embedded(x, stem, embed, classify):
        embedding = embed(stem(x).mean((2, 3)))
        return embedding, classify(embedding)

    stem = teachers.Small().stem
    with pytest.raises(InputError, match="several heads"):
        read(given(Function(chained, stem, nn.Linear(16, 3), nn.Linear(19, 5))), **SHAPE)
    assert read(given(Function(embedded, stem, nn.Linear(16, 3), nn.Linear(3, 5))), **SHAPE).description.logits == 5


def test_features_probabilities_and_labels_beside_logits_are_no_second_head(given):
    module = two_heads(lambda a, _, features: (features, a.softmax(1), a.argmax(1), a, a.softmax(1).amax(1)))
    assert_logits(read(given(module), **SHAPE), BATCH, module(BATCH)[3])


@pytest.mark.parametrize("function", [lambda y: y - y.mean(0), lambda y: y.softmax(0), lambda y: y / y.abs().max()])
def test_an_answer_that_depends_on_the_batch_is_refused(function, given):
    with pytest.raises(InputError, match="batch"):
        read(given(ending_in(function)), **SHAPE)


@pytest.mark.parametrize(
    ("logits", "function", "sizes"),
    [
        (4, lambda y: y[:, :, None, None].log_softmax(1), (1, 16, 16)),
        (2, lambda y: y.softmax(1)[:, 1], (16, 16)),
        (4, lambda y: y.sigmoid()[:, None].half(), (256,)),
    ],
)
def test_a_file_like_the_teacher_takes_and_gives_what_the_teacher_does(logits, function, sizes, tmp_path):
    module = Function(lambda x, net: net(x.view(-1, 1, 16, 16)), ending_in(function, logits, channels=1))
    native = ((images(channels=1) - 0.5) / 0.25).view(-1, *sizes)
    path = export(module, tmp_path / "model.onnx", native, free_batch=True, output_names=["answer"])
    teacher = read(path, input_shape=(1, 16, 16), mean=0.5, std=0.25)
    file = described(graph_to_onnx(teacher.graph), teacher.description)
    model = like_teacher(file, teacher.description, DEFAULT_OPSET)
    (found,) = open_session(model.SerializeToString()).run(["answer"], {"x": native.numpy()})
    np.testing.assert_allclose(found, module(native).detach().numpy(), atol=1e-3, strict=True)
