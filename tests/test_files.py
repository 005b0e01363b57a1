"""Images, labels and settings as people save them."""

import unicodedata

import numpy as np
import pytest
from PIL import Image

import teachers
from conftest import as_bytes, record_of
from stillhouse.images import files as pictures
from stillhouse.settings.presets import resolve_settings

NAMES = ("zebra", "Café", "mole", "ant")  # Not in sort order.
IMAGES, LABELS = teachers.patterns(24, seed=6)
PICTURES = [Image.fromarray(image) for image in as_bytes(IMAGES)]


@pytest.fixture
def scored(teacher_flags, command, tmp_path):
    (tmp_path / "names.txt").write_text("\n".join(NAMES), encoding="utf-8")
    model, *flags = teacher_flags
    return lambda data: command("evaluate", model, data, *flags, "--labels", tmp_path / "names.txt", "--json")


@pytest.fixture
def class_folders(tmp_path):
    for index, (picture, label) in enumerate(zip(PICTURES, LABELS, strict=True)):
        home = tmp_path / "data" / unicodedata.normalize("NFD", NAMES[label]) / ("nested" if index % 3 else "")
        home.mkdir(parents=True, exist_ok=True)
        picture.save(
            home / f"é{index}.{['PNG', 'tiff', 'bmp', 'WebP', 'JPG'][index % 5]}", quality=100, lossless=True
        ) if index % 5 != 1 else picture.save(home / f"{index}.tiff")
    for stray in (".DS_Store", "ant/._0.png", "ant/Thumbs.db", "notes.txt"):
        (tmp_path / "data" / stray).write_bytes(b"\0stray")
    return tmp_path / "data"


@pytest.fixture
def flat_folder(tmp_path):
    (tmp_path / "flat").mkdir()
    for index, picture in enumerate(PICTURES):
        picture.save(tmp_path / f"flat/{index}.png")
    return tmp_path / "flat"


def test_class_folders_are_matched_by_name(class_folders, scored):
    scores = scored(class_folders).json
    assert (scores["images"], scores["top1"]) == (24, 100)
    # Wilson's interval for 24 of 24 starts at n / (n + z²).
    assert scores["intervals"]["top1"]["low"] == pytest.approx(100 * 24 / (24 + 1.96**2), abs=0.01)
    (class_folders / "ant").rename(class_folders / "bee")
    assert scored(class_folders).refused("'bee'")


def test_the_worst_class_comes_first(class_folders, scored):
    for file in list((class_folders / "ant").rglob("é*"))[:2]:
        file.rename(class_folders / "mole" / file.name)
    worst = scored(class_folders).json["worst_classes"][0]
    assert (worst["name"], worst["images"], worst["top1"]) == ("mole", 8, 75)


def test_an_unreadable_image_stops_evaluate_and_is_counted_by_distill(
    class_folders, scored, teacher_flags, command, tmp_path
):
    PICTURES[0].resize((200, 200)).save(broken := class_folders / "ant/broken.jpg")
    broken.write_bytes(broken.read_bytes()[:1500])
    assert scored(class_folders).refused("broken.jpg")
    outcome = command(
        "distill", *teacher_flags, "--images", class_folders, "--shrink=2", "--steps=2", "--out", tmp_path / "run"
    )
    assert "1 unreadable" in outcome.out
    assert record_of(tmp_path / "run")["images"]["own"]["used"] == 24


def test_a_large_folder_is_sampled(teacher_flags, command, flat_folder, tmp_path):
    for index in range(3000):
        (flat_folder / f"copy{index}.png").hardlink_to(flat_folder / f"{index % 24}.png")
    command("distill", *teacher_flags, "--images", flat_folder, "--shrink=2", "--steps=2", "--out", tmp_path / "run")
    own = record_of(tmp_path / "run")["images"]["own"]
    assert own["found"] == 3024
    assert 0 < own["used"] < 500


@pytest.mark.parametrize(
    "table",
    [
        lambda rows: "\n".join(f"{file},{name}" for file, name in rows),
        lambda rows: "\ufefffile;label\r\n" + "\r\n".join(f"{file};{name}" for file, name in rows) + "\r\n;\r\n",
        lambda rows: (
            "Test set\n\nlabel\tnote\timage\n" + "\n".join(f"{name.upper()}\tok\t{file}" for file, name in rows)
        ),
        lambda rows: "\n".join(f'"./{file}", {NAMES.index(name)} ' for file, name in rows),
        lambda rows: ",file,label\n" + "\n".join(f"{n},{file},{name}" for n, (file, name) in enumerate(rows[::-1])),
    ],
    ids=["bare", "spreadsheet", "titled tabs", "indices", "pandas"],
)
def test_a_csv_of_labels(table, flat_folder, scored):
    rows = [(f"{index}.png", NAMES[label]) for index, label in enumerate(LABELS)]
    (flat_folder / "labels.csv").write_bytes(table(rows).encode())
    assert scored(flat_folder).json["top1"] == 100
    (flat_folder / "5.png").unlink()
    assert scored(flat_folder).refused("5.png")


def test_without_labels_only_agreement_can_be_measured(finished, flat_folder, teacher_flags, command):
    assert command("evaluate", finished, flat_folder).refused("no labels")
    scores = command("evaluate", finished, flat_folder, "--teacher", *teacher_flags, "--json").json
    assert scores["top1"] is None
    assert scores["agreement"] > 85
    (flat_folder / "2024").mkdir()
    (flat_folder / "0.png").rename(flat_folder / "2024/0.png")
    assert command("evaluate", finished, flat_folder, "--teacher", *teacher_flags, "--json").json == scores


def test_weights_for_one_model_are_not_given_to_the_other(flat_folder, teacher_flags, command):
    model, *flags = teacher_flags
    assert command("evaluate", model, flat_folder, "--teacher", model, *flags).refused("needs its trained weights")


def test_every_encoding_of_a_picture_gives_the_same_prediction(teacher_flags, command, tmp_path):
    grey = np.array(PICTURES[0].convert("L"))
    grey[:4, :6] = 255
    picture, exif = Image.fromarray(grey), Image.Exif()
    picture.save(tmp_path / "clean.png")
    exif[0x0112] = 6
    picture.rotate(90).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    picture.convert("RGB").convert("CMYK").save(tmp_path / "print.tif")
    Image.fromarray(np.dstack([grey * (grey < 255), (grey < 255) * 255]).astype(np.uint8)).save(tmp_path / "clear.png")
    predictions = command("predict", teacher_flags[0], tmp_path, *teacher_flags[1:], "--json").json
    assert len(predictions) == 5
    assert all(each["top"] == predictions[0]["top"] for each in predictions)
    assert predictions[0]["index"] == 0


def test_an_enormous_picture_is_refused(teacher_flags, command, tmp_path):
    Image.new("1", (13_000, pictures.MAX_PICTURE_PIXELS // 13_000 + 1)).save(tmp_path / "vast.png")
    assert command("predict", teacher_flags[0], tmp_path / "vast.png", *teacher_flags[1:]).refused("limit")


def test_a_labels_file_from_windows(teacher_flags, command, tmp_path):
    def inspected(content):
        (tmp_path / "names.txt").write_bytes(content)
        return command("inspect", *teacher_flags, "--labels", tmp_path / "names.txt", "--json")

    text = " \r\n".join(NAMES) + "\r\n\r\n"
    assert inspected(text.encode("utf-8-sig")).json["description"]["classes"] == list(NAMES)
    assert inspected(text.encode("utf-16")).refused("UTF-8")
    assert inspected(b"one\ntwo").refused("2 names")


def test_a_config_from_windows_yields_to_the_command_line(tmp_path):
    text = 'shrink = 3\r\nbudget = "90s"\r\ninput-shape = "3x16x16"\r\nweights = "w.pth"\r\nmethod = "balanced"\r\n'
    (tmp_path / "job.toml").write_bytes(text.encode("utf-8-sig"))
    settings = resolve_settings({"speedup": 4}, tmp_path / "job.toml")
    assert (settings.shrink, settings.speedup, settings.budget, settings.input_shape) == (None, 4, 90, (3, 16, 16))
    assert (settings.weights, settings.synthesis) == (tmp_path / "w.pth", "none")
