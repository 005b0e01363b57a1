"""Every form of TEACHER is understood as its own library understands it."""

import json

import numpy as np
import onnx
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import stillhouse
import teachers
from conftest import PREPROCESSING, PREPROCESSING_FLAGS, ROOT, TEACHERS, classifier_of, onnx_outputs
from stillhouse.graph.network import Network
from stillhouse.models.loading import load_teacher
from stillhouse.settings.options import TeacherOptions

SHARED = ROOT.parent / "shared/data"
IMAGES = teachers.patterns(6, seed=3)[0]


def logits_of(spec, images=IMAGES, **options):
    with torch.no_grad():
        return Network(load_teacher(spec, TeacherOptions(**options)).graph)(images)


@pytest.fixture
def expected(trained):
    return trained((IMAGES - 0.5) / 0.25).detach()


@pytest.fixture
def photograph(tmp_path):
    colours = np.random.default_rng(1).integers(0, 256, (6, 9, 3), dtype=np.uint8)
    Image.fromarray(colours).resize((450, 300), Image.Resampling.BICUBIC).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


def probabilities_of(spec, photograph, **options):
    (prediction,) = stillhouse.predict(spec, photograph, top=1000, **options)
    return torch.tensor([guess.probability for guess in sorted(prediction.top, key=lambda guess: guess.index)])


@pytest.mark.skipif(not SHARED.exists(), reason="needs the reference weights")
def test_the_reference_teacher_has_its_published_score(command):
    flags = [
        "--weights",
        SHARED / "cifar10-resnet56.safetensors",
        "--mean=0.485,0.456,0.406",
        "--std=0.229,0.224,0.225",
    ]
    assert (
        command("evaluate", "builtin:cifar-resnet56", SHARED / "cifar10-test.npz", *flags, "--json").json["top1"]
        == 93.39
    )


@pytest.mark.parametrize("container", [None, "state_dict", "model"])
@pytest.mark.parametrize("prefix", ["", "module.", "model.", "_orig_mod.", "module._orig_mod."])
def test_checkpoints_open_as_people_save_them(container, prefix, trained, expected, tmp_path):
    state = {
        prefix + name: tensor.half() if tensor.is_floating_point() else tensor
        for name, tensor in trained.state_dict().items()
    }
    torch.save({container: state, "best": np.float64(0.9)} if container else state, tmp_path / "last.pth")
    logits = logits_of(f"{TEACHERS}:small", weights=tmp_path / "last.pth", **PREPROCESSING)
    torch.testing.assert_close(logits, expected, atol=0.05, rtol=0)


def test_a_factory_in_an_importable_module(files, expected):
    torch.testing.assert_close(
        logits_of("teachers:small", weights=files / "weights.safetensors", **PREPROCESSING), expected
    )


class Wrapped(nn.Module):
    def __init__(self, inner, wrap):
        super().__init__()
        self.inner, self.wrap = inner, wrap

    def forward(self, x):
        return self.wrap(self.inner(x), self.inner.stem(x).mean((2, 3)))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda logits, _: logits.softmax(1),
        lambda logits, _: logits.log_softmax(1),
        lambda logits, features: (logits, features),
        lambda logits, features: (features, logits),
        lambda logits, features: (features[:, :2], logits),
        lambda logits, features: {"features": features, "logits": logits},
        lambda logits, _: transformers.modeling_outputs.ImageClassifierOutput(logits=logits),
        lambda logits, _: logits[:, :, None, None],
    ],
)
def test_logits_are_found_in_any_kind_of_output(wrap, trained, expected):
    torch.testing.assert_close(logits_of(Wrapped(trained, wrap), **PREPROCESSING), expected, atol=1e-4, rtol=1e-4)


def test_sigmoid_outputs_are_never_taken_for_a_softmax(trained, expected):
    module = Wrapped(trained, lambda logits, _: logits.sigmoid())
    assert classifier_of(module).description.multi_label
    torch.testing.assert_close(logits_of(module, **PREPROCESSING), expected, atol=1e-4, rtol=1e-4)


def test_a_sigmoid_that_happens_to_sum_to_one_is_still_a_sigmoid(trained):
    module = Wrapped(trained, lambda logits, _: (logits / 100 + torch.tensor([12.0, -12, -12, -12])).sigmoid())
    assert classifier_of(module).description.multi_label


@pytest.mark.filterwarnings("ignore")
def test_an_onnx_file_with_features_before_its_scores(trained, expected, tmp_path):
    module = Wrapped(trained, lambda logits, features: (features, logits)).eval()
    torch.onnx.export(module, (IMAGES[:1],), tmp_path / "two.onnx", dynamo=False)
    torch.testing.assert_close(logits_of(tmp_path / "two.onnx", **PREPROCESSING), expected, atol=1e-4, rtol=1e-4)


def test_fine_tuned_transformers_weights_under_the_names_of_their_file(tmp_path):
    config = {"image_size": 16, "patch_size": 8, "hidden_size": 12, "num_hidden_layers": 1, "intermediate_size": 8}
    for name, classes in (("base", 3), ("tuned", 7)):
        module = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=classes, **config)).eval()
        module.save_pretrained(tmp_path / name)
    torch.save({"model." + name: tensor for name, tensor in module.state_dict().items()}, tmp_path / "tuned.pth")
    for file in ("tuned/model.safetensors", "tuned.pth"):
        logits = logits_of(f"hf:{tmp_path}/base", weights=tmp_path / file, input_shape=(3, 16, 16), mean=0, std=1)
        torch.testing.assert_close(logits, module(IMAGES).logits.detach())


def test_a_timm_folder_agrees_with_its_own_transform(photograph, tmp_path):
    module = timm.create_model("test_resnet", num_classes=3).eval()
    timm.models._hub.save_for_hf(module, tmp_path / "model", {"label_names": ["a", "b", "c"]}, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    expected = module(transform(Image.open(photograph))[None]).softmax(1)[0].detach()
    torch.testing.assert_close(probabilities_of(f"timm:{tmp_path}/model", photograph), expected, atol=1e-4, rtol=0)
    assert stillhouse.inspect(f"timm:{tmp_path}/model").description.classes == ("a", "b", "c")

    config = json.loads((tmp_path / "model/config.json").read_text())
    del config["pretrained_cfg"]["mean"]
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    with pytest.raises(stillhouse.InputError, match="--mean"):
        stillhouse.inspect(f"timm:{tmp_path}/model")


@pytest.mark.parametrize(
    ("spec", "build"),
    [("timm:test_resnet", timm.create_model), ("torchvision:squeezenet1_1", torchvision.models.get_model)],
)
def test_fine_tuned_weights_bring_their_own_number_of_classes(spec, build, tmp_path):
    save_file(build(spec.partition(":")[2], num_classes=7).state_dict(), tmp_path / "tuned.safetensors")
    description = load_teacher(spec, TeacherOptions(weights=tmp_path / "tuned.safetensors")).description
    assert (description.logits, description.classes) == (7, None)


@pytest.mark.parametrize(
    "processor",
    [
        lambda: transformers.ConvNextImageProcessor(size={"shortest_edge": 64}),
        lambda: transformers.ViTImageProcessor(size={"height": 48, "width": 48}),
        lambda: transformers.MobileViTImageProcessor(size={"shortest_edge": 72}, crop_size={"height": 64, "width": 64}),
    ],
)
def test_a_transformers_folder_agrees_with_its_own_processor(processor, photograph, tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], id2label=dict(enumerate("abc")))
    module, processor = transformers.ResNetForImageClassification(config).eval(), processor()
    module.save_pretrained(tmp_path / "model")
    processor.save_pretrained(tmp_path / "model")
    expected = module(**processor(Image.open(photograph), return_tensors="pt")).logits.softmax(1)[0].detach()
    torch.testing.assert_close(probabilities_of(f"hf:{tmp_path}/model", photograph), expected, atol=3e-3, rtol=0)
    assert stillhouse.inspect(f"hf:{tmp_path}/model").description.classes == ("a", "b", "c")


def timm_folder(folder, classes=3, **preprocessing):
    """As timm publishes it. A setting of None is left out."""
    module = timm.create_model("resnet10t", num_classes=classes).eval()
    timm.models._hub.save_for_hf(module, folder, {"label_names": list("abc")[:classes]}, safe_serialization=True)
    config = json.loads((folder / "config.json").read_text())
    config.pop("model_args", None)
    stated = config["pretrained_cfg"] | {"input_size": [3, 48, 48]} | preprocessing
    config["pretrained_cfg"] = {key: value for key, value in stated.items() if value is not None}
    (folder / "config.json").write_text(json.dumps(config))
    return module


@pytest.mark.parametrize("crop_mode", ["center", "squash"])
def test_a_timm_model_opens_through_transformers(crop_mode, photograph, tmp_path):
    module = timm_folder(folder := tmp_path / "model", crop_mode=crop_mode, mean=[0.2, 0.4, 0.6])
    pixels = transformers.AutoImageProcessor.from_pretrained(folder)(Image.open(photograph))["pixel_values"]
    expected = module(pixels).softmax(1)[0].detach()
    torch.testing.assert_close(probabilities_of(f"hf:{folder}", photograph), expected, atol=1e-4, rtol=0)
    assert load_teacher(f"hf:{folder}", TeacherOptions()).description.classes == ("a", "b", "c")


@pytest.mark.parametrize("library", ["hf", "timm"])
@pytest.mark.parametrize(("change", "cause"), [({"mean": None}, "give --mean"), ({"classes": 0}, "embedding")])
def test_a_timm_folder_without_a_normalisation_or_a_head_is_refused(library, change, cause, tmp_path):
    timm_folder(tmp_path, **change)
    with pytest.raises(stillhouse.InputError, match=cause):
        load_teacher(f"{library}:{tmp_path}", TeacherOptions())


class Vendor(nn.Module):
    """NHWC, BGR, 0 to 255, and probabilities."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, pixels):
        return self.inner((pixels.permute(0, 3, 1, 2).flip(1) / 255 - 0.5) / 0.25).softmax(1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_a_vendors_onnx_file_is_distilled_into_a_drop_in_file(dynamo, trained, expected, command, tmp_path):
    path, native = tmp_path / "vendor.onnx", IMAGES.flip(1).permute(0, 2, 3, 1) * 255
    torch.onnx.export(Vendor(trained).eval(), (native[:1],), path, input_names=["pixels"], dynamo=dynamo)
    flags = ["--mean=0", "--std=1", "--channel-order=bgr", "--input-range=255", "--shrink=1.5", "--steps=40"]
    outcome = command("distill", path, *flags, "--out", tmp_path / "run")
    assert outcome.status == 0, outcome.err
    assert torch.equal(onnx_outputs(tmp_path / "run/student.onnx", IMAGES).argmax(1), expected.argmax(1))
    drop_in = stillhouse.export(tmp_path / "run", like_teacher=True).path
    assert onnx.load(drop_in).graph.input[0].name == "pixels"
    student = stillhouse.load(tmp_path / "run")(IMAGES).softmax(1)
    torch.testing.assert_close(onnx_outputs(drop_in, native), student, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_a_transformer_exported_with_a_batch_of_one(dynamo, tmp_path):
    module = timm.models.VisionTransformer(16, 4, embed_dim=24, depth=1, num_heads=3, num_classes=5).eval()
    torch.onnx.export(module, (IMAGES[:1],), tmp_path / "vit.onnx", dynamo=dynamo)
    torch.testing.assert_close(
        logits_of(tmp_path / "vit.onnx", mean=0, std=1), module(IMAGES).detach(), atol=1e-4, rtol=0
    )


@pytest.mark.filterwarnings("ignore")
def test_an_unsupported_onnx_operator_is_named(trained, command, tmp_path):
    torch.onnx.export(trained, (IMAGES[:1],), tmp_path / "odd.onnx", dynamo=False)
    model = onnx.load(tmp_path / "odd.onnx")
    node = next(node for node in model.graph.node if node.op_type == "Relu")
    node.op_type = "Shrink"
    onnx.save(model, tmp_path / "odd.onnx")
    assert command("inspect", tmp_path / "odd.onnx", "--mean=0", "--std=1").refused("Shrink")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["pickle.pt", "script.pt", "program.pt2"])
def test_whole_models_open_only_with_trust(kind, trained, expected, command, tmp_path):
    path = tmp_path / kind
    if kind == "pickle.pt":
        torch.save(trained, path)
    elif kind == "script.pt":
        torch.jit.script(trained).save(path)
    else:
        torch.export.save(
            torch.export.export(trained, (IMAGES,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)), path
        )
    assert command("inspect", path, *PREPROCESSING_FLAGS).refused("--trust")
    assert command("inspect", path, *PREPROCESSING_FLAGS, "--trust").status == 0
    torch.testing.assert_close(logits_of(path, trust=True, **PREPROCESSING), expected, atol=1e-4, rtol=1e-4)


def test_inspect_says_what_stays_whole(teacher_flags, command):
    lines = command("inspect", *teacher_flags).out.splitlines()
    assert any(line.startswith("stays whole  stem.0; head") for line in lines)
    assert any("2 blocks to drop" in line for line in lines)
