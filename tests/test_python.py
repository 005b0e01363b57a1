"""The Python interface, and what `evaluate` and `predict` keep, import and print."""

import io
import json
import shutil
import subprocess
import sys
import weakref

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from scipy.stats import binomtest

import stillhouse
from conftest import ROOT, as_bytes
from stillhouse import InputError, cli
from stillhouse.assessment.accuracy import score
from stillhouse.assessment.datasets import open_dataset
from stillhouse.assessment.inference import Model
from stillhouse.assessment.predictions import classify
from stillhouse.images.files import open_pictures
from stillhouse.images.framing import Framing
from stillhouse.models.classifier import Description, Native
from stillhouse.models.conventions import Convention
from stillhouse.progress import Progress

STORED = ROOT / "tests/stored/format-1"
FLOATS = torch.randint(256, (5, 3, 16, 16), generator=torch.Generator().manual_seed(0)) / 255
BYTES = as_bytes(FLOATS)
QUIET = Progress(quiet=True)


@pytest.fixture
def run(tmp_path):
    return stillhouse.Run(shutil.copytree(STORED, tmp_path / "run"), json.loads((STORED / "run.json").read_bytes()))


def model_of(logits_of, classes, outputs="softmax"):
    native = Native(Convention((0.0,), (1.0,)))
    return Model(logits_of, Description((1, 8, 8), classes, outputs, None, Framing(), native))


def looking_up(logits, outputs="softmax"):
    """A model, and images that each show the number of their row of logits."""
    model = model_of(lambda images: logits[(images[:, 0, 0, 0] * 255).round().long()], logits.shape[1], outputs)
    return model, np.arange(len(logits), dtype=np.uint8).repeat(64).reshape(-1, 8, 8)


def test_the_package_lists_its_interface():
    assert [name for name in dir(stillhouse) if not name.startswith("_")] == sorted(stillhouse.__all__)


def test_a_run_shows_itself_briefly(run):
    assert run.speedup == run.record["speedup"]
    assert f"{run.speedup:.2f}x" in repr(run)
    assert len(repr(run).replace(str(run.path), "")) < 80


def test_a_run_serves_wherever_its_folder_does(run):
    answers = stillhouse.load(run)(FLOATS).argmax(1)
    assert [each.index for each in stillhouse.predict(run, FLOATS)] == answers.tolist()
    scores = stillhouse.evaluate(run, FLOATS, targets=answers, teacher=run)
    assert (scores.top1, scores.agreement) == (100, 100)
    assert stillhouse.inspect(run).description.input_shape == (3, 16, 16)
    assert stillhouse.export(run, int8=True).path.parent == run.path


def test_a_run_is_scored_by_the_file_that_ships(run):
    model = onnx.load(run.onnx)
    model.graph.node[-1].output[0] = "before"
    model.graph.node.append(onnx.helper.make_node("Neg", ["before"], ["logits"]))
    onnx.save(model, run.onnx)
    least_likely = stillhouse.load(run)(FLOATS).argmin(1)
    assert stillhouse.evaluate(run.path, FLOATS, targets=least_likely).top1 == 100
    assert [each.index for each in stillhouse.predict(str(run.path), FLOATS)] == least_likely.tolist()


@pytest.mark.parametrize(
    "images",
    [
        BYTES,
        BYTES / 255,
        BYTES.transpose(0, 3, 1, 2),
        np.concatenate([BYTES, np.full((5, 16, 16, 1), 255, np.uint8)], axis=3),
        FLOATS.clone().requires_grad_(),
        list(FLOATS),
        [Image.fromarray(BYTES[0]), BYTES[1], FLOATS[2:]],
    ],
    ids=["bytes", "floats", "channels first", "opaque", "tensor", "tensors", "mixed"],
)
def test_images_in_memory_keep_their_pixels(images):
    pictures = open_pictures(images)
    assert np.array_equal([np.asarray(pictures.read(index)) for index in range(len(pictures))], BYTES)


@pytest.mark.parametrize(
    ("images", "count"),
    [(BYTES[0], 1), (FLOATS[0], 1), (FLOATS[0, 0], 1), (Image.fromarray(BYTES[0]), 1), (BYTES[..., 0], 5)],
)
def test_one_image_is_told_from_a_batch_of_grey_ones(images, count):
    pictures = open_pictures(images)
    assert (len(pictures), pictures.read(0).size) == (count, (16, 16))


def test_an_opened_photograph_is_read_as_its_file_is(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(BYTES[0]).rotate(90).save(tmp_path / "turned.png", exif=exif)
    with Image.open(tmp_path / "turned.png") as opened:
        assert np.array_equal(open_pictures(opened).read(0), BYTES[0])
    with Image.open(tmp_path / "turned.png") as unread:
        pass
    with pytest.raises(InputError, match="closed"):
        open_pictures(unread).read(0)


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        ((FLOATS - 0.5) / 0.25, "normalisation"),
        (BYTES.astype(np.float32), "from 0 to 255:"),
        (FLOATS * torch.nan, "nan"),
        (BYTES.astype(np.uint16), "uint16"),
        (torch.zeros(2, 5, 16, 16), "channels"),
        (BYTES[..., 0][:3], "one colour image or three grey ones"),
        (BYTES[:0], "no images"),
        ([], "no images"),
        ([(FLOATS[0], 1)], "not tuple"),
        (None, "not NoneType"),
    ],
)
def test_doubtful_images_are_refused(images, cause):
    with pytest.raises(InputError, match=cause):
        open_pictures(images, for_grey_model=True)


def test_targets_are_names_or_indices(run):
    names = ("w", "z", "y", "x")
    answers = [each.label for each in stillhouse.predict(run, FLOATS, labels=names)]
    answers[0] = next(name for name in names if name != answers[0])
    assert stillhouse.evaluate(run, FLOATS, targets=answers, labels=names).top1 == 80
    for given, cause in [
        ({}, "give targets="),
        ({"labels": [0, 1, 2, 3, 0]}, "as targets="),
        ({"targets": [0, 1]}, "for 5 images"),
        ({"targets": [0, 1, 2, 3, 4]}, "there are 4 classes"),
    ]:
        with pytest.raises(InputError, match=cause):
            stillhouse.evaluate(run, FLOATS, **given)


def test_models_that_number_their_classes_differently_are_not_compared(run, tmp_path):
    model = onnx.load(run.onnx)
    (entry,) = (each for each in model.metadata_props if each.key == "stillhouse")
    for order in ("abcd", "dcba"):
        entry.value = json.dumps(json.loads(entry.value) | {"classes": list(order)})
        onnx.save(model, tmp_path / f"{order}.onnx")
    with pytest.raises(InputError, match="different orders"):
        stillhouse.evaluate(tmp_path / "abcd.onnx", FLOATS, teacher=tmp_path / "dcba.onnx")


def test_counts_over_batches_give_the_figures_of_the_whole():
    logits, truth = torch.randn(150, 8), torch.randint(8, (150,))
    taught = logits + torch.randn(150, 8)
    (model, images), (teacher, _) = looking_up(logits), looking_up(taught)
    scores = score(model, teacher, open_dataset(images, truth, model.description, True), QUIET)
    right = logits.argmax(1) == truth
    for name, hits in {
        "top1": right,
        "top5": (logits.topk(5).indices == truth[:, None]).any(1),
        "teacher_top1": taught.argmax(1) == truth,
        "agreement": taught.argmax(1) == logits.argmax(1),
    }.items():
        wilson, interval = binomtest(int(hits.sum()), 150).proportion_ci(method="wilson"), scores.intervals[name]
        expected = [100 * hits.float().mean().item(), 100 * wilson.low, 100 * wilson.high]
        assert [getattr(scores, name), interval.low, interval.high] == pytest.approx(expected, abs=0.006)
    by_class = sorted(100 * right[truth == index].float().mean().item() for index in range(8))
    assert [each.top1 for each in scores.worst_classes] == pytest.approx(by_class[:5], abs=0.006)


def test_with_several_labels_an_image_any_of_them_is_right():
    model, images = looking_up(torch.tensor([[3.0, 2, 1], [1, 2, 3]]), "sigmoid")
    scores = score(model, None, open_dataset(images, [[1, 1, 0], [0, 1, 0]], model.description, True), QUIET)
    assert scores.top1 == 50
    assert [(each.name, each.images, each.top1) for each in scores.worst_classes] == [("1", 2, 50), ("0", 1, 100)]


def test_tied_logits_go_to_the_first_class():
    logits = torch.randint(2, (40, 30)).float()
    model, images = looking_up(logits)
    assert [each.index for each in classify(model, open_pictures(images), 5, QUIET)] == logits.argmax(1).tolist()


@pytest.mark.parametrize("task", ["evaluate", "predict"])
def test_logits_are_not_kept(task):
    given, most_alive = [], 0

    def logits_of(images):
        nonlocal most_alive
        given.append(weakref.ref(logits := torch.randn(len(images), 1000)))
        most_alive = max(most_alive, sum(len(each()) for each in given if each() is not None))
        return logits

    model, images = model_of(logits_of, 1000), np.zeros((1000, 8, 8), np.uint8)
    if task == "evaluate":
        assert score(model, None, open_dataset(images, [0] * 1000, model.description, True), QUIET).images == 1000
    else:
        assert len(classify(model, open_pictures(images), 5, QUIET)) == 1000
    assert most_alive < 300


@pytest.mark.parametrize("name", ["evaluate", "predict"])
def test_progress_goes_to_standard_error(name, command, tmp_path):
    np.savez(tmp_path / "set.npz", images=BYTES, labels=[0] * 5)
    outcome = command(name, STORED, tmp_path / "set.npz", "--json")
    assert outcome.json
    assert "of 5 images" in outcome.err
    assert not command(name, STORED, tmp_path / "set.npz", "--quiet").err


def test_a_name_that_the_terminal_cannot_encode_is_escaped(monkeypatch, tmp_path):
    (tmp_path / "names.txt").write_text("猫\nb\nc\nd", encoding="utf-8")
    Image.fromarray(BYTES[0]).save(tmp_path / "a.png")
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert cli.run(["predict", str(STORED), str(tmp_path / "a.png"), "--labels", str(tmp_path / "names.txt")]) == 0
    assert rb"\u732b" in terminal.buffer.getvalue()


def test_scoring_a_run_loads_no_code_that_distils(tmp_path):
    np.savez(tmp_path / "set.npz", images=BYTES, labels=[0] * 5)
    code = "import sys; from stillhouse import cli; assert cli.run(sys.argv[1:]) == 0; print(*sys.modules)"
    arguments = [sys.executable, "-c", code, "evaluate", STORED, tmp_path / "set.npz"]
    loaded = set(subprocess.run(arguments, capture_output=True, text=True, check=True).stdout.split())
    assert "onnxruntime" in loaded
    assert not loaded & {"scipy.stats", "onnxscript", "timm", "stillhouse.cuts", "stillhouse.training"}
