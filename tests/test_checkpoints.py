"""Checkpoints as training scripts leave them, what they say about their images, and models too large to open."""

import argparse
import json
import os
import zipfile
from collections import OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import onnx
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

import teachers
from conftest import PREPROCESSING, TEACHERS, classifier_of
from stillhouse import InputError, distill, limits
from stillhouse.graph.network import Network
from stillhouse.images.framing import Framing
from stillhouse.models.checkpoint import Checkpoint
from stillhouse.models.loading import divide_options, is_pretrained, load_scorer, load_student, load_teacher
from stillhouse.models.sources import timm_models, torchvision_models, transformers_models
from stillhouse.models.weights import build_to_fit, load_into
from stillhouse.settings.options import TeacherOptions

NO_OPTIONS = TeacherOptions()


def under(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def same(module, state):
    return all(torch.equal(tensor, state[name]) for name, tensor in module.state_dict().items())


def photograph(width, height):
    colours = np.random.default_rng(2).integers(0, 256, (9, 9, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize((width, height), Image.Resampling.BICUBIC)


@pytest.fixture
def saved(tmp_path):
    def save(content, key=None, **options):
        torch.save(content, tmp_path / "last.pth", **options)
        return Checkpoint(tmp_path / "last.pth", key)

    return save


@pytest.fixture
def plain():
    return teachers.small().state_dict()


@pytest.mark.parametrize(
    "pack",
    [
        lambda state: {"anything": {"at all": under("learner.encoder.", state)}},
        lambda state: {name.replace("blocks.", "blocks.module."): tensor for name, tensor in state.items()},
        lambda state: state | {"ce.weight": torch.ones(4), "f1.table": torch.eye(4).long()},
        lambda state: under("net.", state) | {"criterion.centres": torch.ones(4, 16), "seen": torch.tensor(3)},
        lambda state: {"model": state, "names": np.array(["a"]), "mask": np.eye(2) > 0, "out": Path("runs")},
        lambda state: {"model": state, "optimizer": {"state": {0: {"exp_avg": torch.ones(3, 3)}}}},
        lambda state: {"model": state, "best_model": dict(state)},
        lambda state: {"model": state, "history": defaultdict(list, loss=[0.5]), "last": deque([1, 2], 5)},
        lambda state: (state, {"epochs": range(9)}, 3),
    ],
)
@pytest.mark.parametrize("zipped", [True, False])
def test_weights_are_found_among_other_things(pack, zipped, plain, saved):
    assert same(load_into(teachers.small(), saved(pack(plain), _use_new_zipfile_serialization=zipped)), plain)


def test_a_recompressed_checkpoint_is_not_mapped(plain, saved, tmp_path):
    with zipfile.ZipFile(saved(plain).path) as old, zipfile.ZipFile(tmp_path / "z", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert same(load_into(teachers.small(), Checkpoint(tmp_path / "z")), plain)


@pytest.mark.parametrize(
    ("pack", "keys"),
    [
        (lambda a, b: {"model": a, "model_ema": under("module.", b)}, ("model", "model_ema")),
        (lambda a, b: {"state_dict": under("net.", a) | under("swa.net.", b)}, ("net", "swa")),
        (lambda a, b: a | under("ema.", b), ("top", "ema")),
        (lambda a, b: {"net": a, "ema": {"decay": 0.9, "shadow": b}}, ("net", "ema.shadow")),
    ],
)
def test_two_sets_of_weights_are_a_question(pack, keys, plain, saved):
    states = plain, teachers.small().state_dict()
    for key in (None, "absent"):
        with pytest.raises(InputError, match=f"--weights-key.*{keys[0]}, .*{keys[1]}"):
            load_into(teachers.small(), saved(pack(*states), key))
    for key, state in zip(keys, states, strict=True):
        assert same(load_into(teachers.small(), saved(pack(*states), key)), state)


@pytest.mark.parametrize("pack", [dict, lambda named: {"shadow_params": list(named.values())}])
def test_an_average_of_the_parameters_alone_is_a_choice_and_takes_the_models_statistics(pack, plain, saved):
    plain["stem.1.running_mean"] += 1
    averaged = dict(teachers.small().named_parameters())
    content = {"model": plain, "ema": pack(averaged)}
    with pytest.raises(InputError, match="model, ema"):
        load_into(teachers.small(), saved(content))
    module, _ = build_to_fit(teachers.Small, saved(content, "ema"))
    assert same(module, plain | averaged)


@pytest.mark.parametrize(
    ("pack", "cause"),
    [
        (lambda state: {name: tensor for name, tensor in state.items() if name != "head.bias"}, "missing.*head.bias"),
        (lambda _: teachers.Small(blocks=3).state_dict(), "not in the model.*blocks.2"),
        (lambda state: state | {"blocks.0.gamma": torch.ones(16)}, "not in the model.*gamma"),
        (lambda state: state | {"head2.weight": torch.ones(2, 4)}, "not in the model.*head2"),
        (lambda state: under("body.", state) | {"top.weight": torch.ones(2, 4)}, "top.weight.*--weights-key body"),
        (lambda state: under("1.", state) | {"0.mean": torch.ones(3)}, "0.mean.*--weights-key 1"),
        (lambda _: {"other": torch.ones(1)}, "do not fit"),
        (lambda _: [torch.ones(1)], "no named tensors"),
    ],
)
def test_weights_of_another_model_are_refused(pack, cause, plain, saved):
    with pytest.raises(InputError, match=cause):
        load_into(teachers.small(), saved(pack(plain)))


@pytest.mark.parametrize(("in_model", "in_file"), [(None, 9), (4, None), (4, 9)])
def test_auxiliary_heads_are_neither_needed_nor_in_the_way(in_model, in_file, saved):
    def build(classes):
        module = nn.Sequential(OrderedDict(aux1=classes and nn.Linear(2, classes), fc=nn.Linear(2, 4)))
        module.aux_logits = bool(classes)
        return module

    trained = build(in_file)
    assert torch.equal(load_into(build(in_model), saved(trained.state_dict())).fc.weight, trained.fc.weight)


def test_the_key_follows_the_weights_and_the_head_avoids_a_run(tmp_path):
    options = TeacherOptions(weights=Path("a.pth"), weights_key="ema", head="colour")
    run, teacher = divide_options(tmp_path, "m.py:build", options, None)
    assert (run.weights_key, run.head, teacher.weights_key, teacher.head) == (None, None, "ema", "colour")
    model, teacher = divide_options("timm:resnet18", "m.py:build", options, Path("b.pth"))
    assert (model.weights_key, teacher.weights_key) == ("ema", None)
    with pytest.raises(InputError, match="give that file with --weights"):
        load_teacher(teachers.small(), TeacherOptions(weights_key="ema"))


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize(("size", "share"), [((3, 40, 40), 0.9), ((3, 32, 56), 0.8), ((3, 40, 40), 1.15)])
def test_images_are_prepared_as_timm_trained_with(mode, size, share, saved):
    module = timm.create_model("test_resnet", num_classes=3)
    arguments = {"input_size": size, "mean": [0.2, 0.4, 0.6], "std": [0.3], "crop_pct": share, "crop_mode": mode}
    arguments["interpolation"] = "bilinear"
    checkpoint = saved({"state_dict": module.state_dict(), "args": argparse.Namespace(**arguments)})
    source = timm_models.teacher("test_resnet", checkpoint, NO_OPTIONS)
    assert (source.input_shape, source.mean, source.std) == (size, (0.2, 0.4, 0.6), (0.3,))
    transform = timm.data.create_transform(**timm.data.resolve_data_config(arguments, model=module), normalize=False)
    for picture in (photograph(131, 77), photograph(50, 203), photograph(21, 20)):
        assert torch.equal(source.framing.apply(picture, size), transform(picture))


def test_a_timm_model_is_rebuilt_as_it_was_trained(saved):
    module = timm.create_model("test_vit", num_classes=3, img_size=32, global_pool="max", depth=1).eval()
    arguments = {"img_size": 32, "gp": "max", "model_kwargs": {"depth": 1}, "interpolation": "", "mean": None}
    source = timm_models.teacher("test_vit", saved({"model": module.state_dict(), "args": arguments}), NO_OPTIONS)
    images = torch.rand(2, *source.input_shape)
    torch.testing.assert_close(source.module.eval()(images), module(images))
    with pytest.raises(InputError, match="crop_mode"):
        timm_models.teacher("test_vit", saved({"args": {"crop_mode": "odd"}}), NO_OPTIONS)


def test_a_timm_fine_tune_has_no_names_but_its_own(saved, tmp_path):
    module, folder = timm.create_model("test_resnet", num_classes=1000), tmp_path / "model"
    timm.models._hub.save_for_hf(module, folder, safe_serialization=True)
    assert timm_models.teacher(str(folder), None, NO_OPTIONS).classes is None
    config = json.loads((folder / "config.json").read_text())
    names = {str(index): f"part {index}" for index in reversed(range(1000))}
    (folder / "config.json").write_text(json.dumps(config | {"label_names": names}))
    assert timm_models.teacher(str(folder), None, NO_OPTIONS).classes[:2] == ("part 0", "part 1")
    assert timm_models.teacher(str(folder), saved(module.state_dict()), NO_OPTIONS).classes is None

    (folder / "model.safetensors").unlink()
    averaged = timm.create_model("test_resnet", num_classes=1000).state_dict()
    torch.save({"state_dict": module.state_dict(), "state_dict_ema": averaged}, folder / "last.pth.tar")
    with pytest.raises(InputError, match="state_dict_ema"):
        timm_models.teacher(str(folder), None, NO_OPTIONS)


@pytest.fixture
def hf_folder(tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], id2label=dict(enumerate("abc")))
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path / "base")
    return str(tmp_path / "base")


def test_a_transformers_fine_tune_has_no_names_from_its_base(hf_folder, saved):
    base = transformers_models.teacher(hf_folder, None, NO_OPTIONS)
    assert base.classes == ("a", "b", "c")
    state = under("lit.", base.module.state_dict()) | {"loss.weight": torch.ones(3)}
    assert transformers_models.teacher(hf_folder, saved(state), NO_OPTIONS).classes is None
    with pytest.raises(InputError, match="no place for"):
        transformers_models.teacher(hf_folder, saved(state | {"lit.resnet.more.weight": torch.eye(2)}), NO_OPTIONS)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ConvNext", {"size": {"shortest_edge": 48}}),
        ("Levit", {"size": {"shortest_edge": 48}, "crop_size": {"height": 48, "width": 48}}),
        ("PoolFormer", {"size": {"height": 40, "width": 60}, "crop_size": {"height": 40, "width": 60}}),
        ("MobileViT", {"size": {"shortest_edge": 40}, "crop_size": {"height": 48, "width": 48}}),
        ("EfficientNet", {"size": {"height": 48, "width": 48}, "rescale_offset": True, "rescale_factor": 1 / 127.5}),
    ],
)
def test_images_are_prepared_as_a_processor_does(name, settings, hf_folder):
    processor = getattr(transformers, f"{name}ImageProcessor")(**settings)
    processor.save_pretrained(hf_folder)
    description = load_teacher(f"hf:{hf_folder}", NO_OPTIONS).description
    for picture in (photograph(width, 100) for width in (70, 120, 122, 124, 126)):
        expected = description.native.convention.undo(processor(picture, return_tensors="pt")["pixel_values"])[0]
        assert (description.framing.apply(picture, description.input_shape) - expected * 255).abs().max() < 3


def test_a_processor_without_a_fixed_size_asks_for_one(hf_folder):
    transformers.ViTImageProcessor(do_resize=False).save_pretrained(hf_folder)
    with pytest.raises(InputError, match="--input-shape"):
        load_teacher(f"hf:{hf_folder}", NO_OPTIONS)


@pytest.mark.parametrize("size", [(30_000, 1), (1, 30_000)])
def test_only_the_kept_part_of_a_sliver_is_resized(size, monkeypatch):
    line = np.zeros(30_000, np.uint8)
    line[15_000:] = 200
    picture, resize = Image.fromarray(line.reshape(size[::-1])), Image.Image.resize

    def small_resize(self, size, *rest):
        assert size[0] * size[1] < 1e6
        return resize(self, size, *rest)

    monkeypatch.setattr(Image.Image, "resize", small_resize)
    framed = Framing(224).apply(picture, (3, 224, 224))[0].float()
    ramp = torch.linspace(0, 200, 224).expand(224, -1)
    torch.testing.assert_close(framed if size[1] == 1 else framed.T, ramp, atol=2, rtol=0)


@pytest.fixture
def nothing_large_is_made(monkeypatch):
    initialise = nn.init.kaiming_uniform_

    def small_only(tensor, *arguments, **options):
        assert tensor.is_meta or tensor.numel() < 1e6
        return initialise(tensor, *arguments, **options)

    monkeypatch.setattr(nn.init, "kaiming_uniform_", small_only)


@pytest.mark.usefixtures("nothing_large_is_made")
@pytest.mark.parametrize("form", ["timm:{}", "hf:{}", "{}/m.py:build", "torchvision:vit_h_14", "builtin:wrn-94-19"])
def test_a_huge_architecture_is_refused_before_it_is_built_or_read(form, tmp_path):
    (tmp_path / "m.py").write_text("import torch\ndef build(): return torch.nn.Linear(50_000, 50_000)")
    config = {"architecture": "test_vit", "model_args": {"embed_dim": 8192, "depth": 1}, "pretrained_cfg": {}}
    if form.startswith("hf"):
        config = {"model_type": "vit", "hidden_size": 12_288, "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="limit is 2 GB"):
        load_teacher(form.format(tmp_path), TeacherOptions(weights=tmp_path / "never-read.pth"))


@pytest.mark.parametrize("name", ["whole.pt", "model.onnx", "student.safetensors"])
def test_a_huge_file_is_refused_before_it_is_read(name, tmp_path):
    (tmp_path / name).touch()
    os.truncate(tmp_path / name, 2_100_000_000)
    with pytest.raises(InputError, match=r"2\.1 GB"):
        load_teacher(tmp_path if "student" in name else tmp_path / name, TeacherOptions(trust=True))


@pytest.mark.parametrize("load", [load_teacher, load_scorer])
def test_external_onnx_data_counts_towards_the_limit(load, tmp_path):
    weight = onnx.TensorProto(name="w", dims=[30_000, 30_000], data_type=1, data_location=onnx.TensorProto.EXTERNAL)
    weight.external_data.add(key="location", value="model.data")
    model = onnx.helper.make_model(onnx.helper.make_graph([], "huge", [], [], [weight]))
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match=r"3\.6 GB"):
        load(tmp_path / "model.onnx", NO_OPTIONS)


def test_a_model_just_within_the_limit_loads(plain, saved, monkeypatch):
    size, options = 4 * sum(map(torch.numel, plain.values())), {"weights": saved(plain).path, **PREPROCESSING}
    monkeypatch.setattr(limits, "MAX_MODEL_BYTES", size)
    graph = load_teacher(f"{TEACHERS}:small", TeacherOptions(**options)).graph
    assert torch.equal(graph.tensors["head.weight"], plain["head.weight"])
    monkeypatch.setattr(limits, "MAX_MODEL_BYTES", size - 1)
    with pytest.raises(InputError, match="limit"):
        classifier_of(teachers.small())


@pytest.mark.parametrize(("channels", "classes"), [(3, 1000), (1, 4)])
def test_a_tagged_timm_student_starts_from_its_published_weights(channels, classes, monkeypatch, tmp_path):
    published, spec = timm.create_model("test_resnet").eval(), "timm:test_resnet.r160_in1k"
    save_file(published.state_dict(), tmp_path / "hub.safetensors")
    config = timm.models._registry._model_pretrained_cfgs["test_resnet.r160_in1k"]
    for field, value in {"file": str(tmp_path / "hub.safetensors"), "mean": (0.1, 0.2, 0.3), "std": (0.5,) * 3}.items():
        monkeypatch.setattr(config, field, value)
    teacher = classifier_of(teachers.Small(classes, channels), input_shape=(channels, 32, 32)).description
    student = load_student(spec, teacher)

    assert not torch.equal(student.tensors["fc.weight"], published.fc.weight)
    published.fc.weight.data, published.fc.bias.data = student.tensors["fc.weight"], student.tensors["fc.bias"]
    images = torch.rand(2, channels, 32, 32)
    expected = published((images - torch.tensor(config.mean).view(3, 1, 1)) / 0.5)
    torch.testing.assert_close(Network(student)(images), expected)


def test_published_weights_are_not_replaced_by_the_teachers_namesakes(monkeypatch, tmp_path):
    published, teacher = timm.create_model("test_resnet"), timm.create_model("test_resnet", num_classes=4)
    save_file(published.state_dict(), tmp_path / "hub.safetensors")
    config = timm.models._registry._model_pretrained_cfgs["test_resnet.r160_in1k"]
    monkeypatch.setattr(config, "file", str(tmp_path / "hub.safetensors"))
    given = {"student": "timm:test_resnet.r160_in1k", "steps": 1, "synthesis": "none", "save_start": True}
    run = distill(teacher, out=tmp_path / "run", **given, **PREPROCESSING | {"input_shape": (3, 32, 32)})
    start = load_file(run.path / "start/student.safetensors")
    assert torch.equal(start["layer1.0.conv1.weight"], published.layer1[0].conv1.weight)


def test_a_torchvision_student_starts_from_the_weights_that_it_names(monkeypatch):
    published = torchvision.models.squeezenet1_1().state_dict()
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: published)
    source = torchvision_models.backbone("squeezenet1_1.imagenet1k_v1", 4, (32, 32))
    assert torch.equal(source.module.features[0].weight, published["features.0.weight"])
    assert (source.module(torch.rand(1, 3, 32, 32)).shape, source.mean) == ((1, 4), (0.485, 0.456, 0.406))


def test_which_students_are_pretrained(tmp_path):
    (folder := tmp_path / "v1.2").mkdir()
    assert all(map(is_pretrained, [folder, "a.onnx", "timm:resnet18.a1_in1k", "torchvision:resnet18.DEFAULT"]))
    untrained = ["timm:resnet18", f"timm:{folder}", "torchvision:resnet18", "m.py:build", "hf:a/b.c", teachers.small()]
    assert not any(map(is_pretrained, untrained))
