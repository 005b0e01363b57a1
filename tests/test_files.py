"""Images, labels and settings as people save them."""

import struct
import tracemalloc
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image

import teachers
from conftest import as_bytes, record_of
from stillhouse import InputError
from stillhouse.assessment.datasets import open_dataset
from stillhouse.images import archives
from stillhouse.images.files import open_pictures, read_picture
from stillhouse.images.framing import Framing
from stillhouse.limits import MAX_PICTURE_PIXELS
from stillhouse.models.classifier import Description, Native
from stillhouse.models.conventions import Convention
from stillhouse.models.label_files import read_labels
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
    Image.new("1", (13_000, MAX_PICTURE_PIXELS // 13_000 + 1)).save(tmp_path / "vast.png")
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


def described(classes, outputs="softmax"):
    """Of a model with these class names, or with this many nameless classes."""
    count, names = (classes, None) if isinstance(classes, int) else (len(classes), tuple(classes))
    return Description((3, 16, 16), count, outputs, names, Framing(), Native(Convention((0.0,), (1.0,))))


def filed(home, folders):
    for index, name in enumerate(folders):
        (home / name).mkdir(exist_ok=True)
        PICTURES[0].save(home / name / f"image{index}.png")
    return home


def classes_by_folder(data, classes, labels_needed=True):
    dataset = open_dataset(data, None, described(classes), labels_needed)
    return {file.parent.name: index for file, index in zip(dataset.pictures.items, dataset.labels.classes, strict=True)}


def test_evaluate_says_how_it_matched_the_labels(class_folders, teacher_flags, command):
    (class_folders / "notes.csv").write_text("not,a,table of labels")
    first_line = command("evaluate", teacher_flags[0], class_folders, *teacher_flags[1:]).out.splitlines()[0]
    assert "ant = 1, mole = 2, zebra = 3" in first_line
    assert "in sort order" in first_line
    assert "not from notes.csv" in first_line


def test_a_csv_beside_class_folders_counts_only_when_it_is_asked_for(tmp_path):
    (filed(tmp_path, ["ant", "mole"]) / "old.csv").write_text("image0.png,mole\nimage1.png,ant")
    assert classes_by_folder(tmp_path, NAMES) == {"ant": 3, "mole": 2}
    assert classes_by_folder(tmp_path / "old.csv", NAMES) == {"ant": 2, "mole": 3}
    # Without names, the folders' claim is no better than the table's.
    with pytest.raises(InputError, match=r"old\.csv and the folders"):
        classes_by_folder(tmp_path, 2)
    (tmp_path / "mole").rename(tmp_path / "moel")
    with pytest.raises(InputError, match="'moel'"):
        classes_by_folder(tmp_path, NAMES)


def test_a_csv_labels_images_whose_folders_are_no_classes(tmp_path):
    (filed(tmp_path, ["may", "june"]) / "labels.csv").write_text("file,label\nimage0.png,2.0\nimage1.png,3.0")
    assert classes_by_folder(tmp_path, NAMES) == {"may": 2, "june": 3}


@pytest.mark.parametrize(
    ("classes", "folders", "cause"),
    [
        (NAMES, ["ant", "moel"], "'moel'"),
        (NAMES, ["ant", ""], "in no class folder"),
        (NAMES, ["0", "1", "2x"], "'2x'"),
        (4, ["0", "1", "2x"], "'2x'"),
        (4, ["1", "2", "3", "4"], "'4'"),
    ],
)
def test_one_stray_does_not_drop_the_labels_where_they_are_optional(classes, folders, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        open_dataset(filed(tmp_path, folders), None, described(classes), labels_needed=False)
    assert open_dataset(tmp_path, None, described(classes), labels_needed=False, ignore_labels=True).labels is None


@pytest.mark.parametrize("prefix", ["", "grade"])
def test_numbered_folders_need_their_order_settled(prefix, tmp_path):
    names = [f"{prefix}{number}" for number in range(11)]
    with pytest.raises(InputError, match=r"ambiguous.*--labels"):
        classes_by_folder(filed(tmp_path, names), 11)
    assert classes_by_folder(tmp_path, names)[f"{prefix}2"] == 2
    assert classes_by_folder(tmp_path, sorted(names))[f"{prefix}2"] == 3
    for number in range(10):
        (tmp_path / names[number]).rename(tmp_path / f"{prefix}0{number}")
    assert classes_by_folder(tmp_path, 11)[f"{prefix}02"] == 2


def test_wordnet_identifiers_and_synonyms_match(tmp_path):
    classes = ["n01440764 tench, Tinca tinca", "n01443537 goldfish, Carassius auratus"]
    assert classes_by_folder(filed(tmp_path, ["n01443537", "tench"]), classes) == {"n01443537": 1, "tench": 0}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('image0.png,"ant\nimage1.png,mole\n', "line 1: a quotation mark is not closed"),
        ('image0.png,ant\nimage1.png,"' + "mole\n" * 40_000, "line 2 is not valid CSV"),
        ("file,label\nimage0.png,ant,mole\nimage1.png,mole", "line 2: 'image0.png' needs exactly one label"),
        ("file,label\nimage0.png,ant\nimage1.png", "line 3: 'image1.png' needs exactly one label"),
        ("file,predicted_label\nimage0.png,ant\nimage1.png,mole", "a model's answers"),
        ("image0.png,bee\nimage1.png,cow", "'bee'"),
        ("", "should have a column"),
        ("\0\0\0", "should have a column"),
    ],
    ids=["quote", "long quote", "extra cell", "short row", "predictions", "other classes", "empty", "binary"],
)
def test_a_malformed_csv_is_refused_with_its_cause(text, cause, tmp_path):
    (filed(tmp_path, ["", ""]) / "labels.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        classes_by_folder(tmp_path, NAMES, labels_needed=False)


@pytest.mark.parametrize(
    "text",
    [
        "0 owl\n1 red fox\n2 elk",
        "2,elk\n0,owl\n1,red fox",
        "1: owl\n2: red fox\n3: elk",
        "1. owl\n2. red fox\n3. elk",
        "elk\t2\nowl\t0\nred fox\t1",
        "red fox 1\nowl 0\nelk 2",
        'Classes;\n;\nid;name\n"0";"owl"\n"1";"red fox"\n"2";"elk"\n;',
        "names:\n  0: owl\n  1: red fox\n  2: elk",
        "id,count,name\n0.0,70,owl\n1.0,50,red fox\n2.0,9,elk",
        "owl, red fox, elk",
        '["owl", "red fox", "elk"]',
        '{"id2label": {"2": "elk", "0": "owl", "1": "red fox"}}',
        '{"elk": 2, "owl": 0, "red fox": 1}',
        "{0: 'owl',\n 1: 'red fox',\n 2: 'elk'}",
    ],
)
def test_the_usual_forms_of_a_label_file(text, tmp_path):
    (tmp_path / "labels").write_text(text)
    assert read_labels(tmp_path / "labels") == ("owl", "red fox", "elk")


@pytest.mark.parametrize(
    "names",
    [
        ("0", "1", "10", "2"),
        ("50 mph", "30 mph", "stop"),
        ("1 star", "2 stars"),
        ("grade 1", "grade 0"),
        ("0-9", "10-19"),
        ("[other]", "tench, Tinca tinca"),
        ("5 spot ladybird", "7 spot burnet"),
    ],
)
def test_numbers_and_marks_that_belong_to_the_names_stay(names, tmp_path):
    (tmp_path / "labels").write_text("\n".join(names))
    assert read_labels(tmp_path / "labels") == names


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0 owl\n1 fox\n3 elk", "lack 2"),
        ("0,owl\n1,fox\n1,elk", "lack 2"),
        ("0,owl\nfox\n2,elk", "'fox' has no index"),
        ("id,name,label\n0,owl,bird\n1,fox,mammal", "3 columns"),
        ("0,1\n1,2\n2,0", "which column"),
        ('["owl", "fox"', "not valid JSON"),
        ('{"owl": "bird"}', "should hold a list"),
        ("\n", "no class names"),
    ],
)
def test_a_label_file_that_cannot_be_trusted_is_refused(text, cause, tmp_path):
    (tmp_path / "labels").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_labels(tmp_path / "labels")


RAMP = np.arange(256).reshape(16, 16)


def write_with_pillow(dtype):
    return lambda path, values: Image.fromarray(values.astype(dtype)).save(path)


def write_colour_png(path, values):
    """Pillow writes no 16-bit colour."""
    rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in values)
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def write_12_bit_pgm(path, values):
    path.write_bytes(b"P5 16 16 4095\n" + values.astype(">u2").tobytes())


def write_12_bit_tiff(path, values):
    packed = bytes.fromhex("".join(f"{value:03x}" for value in values.flat))
    tags = {256: 16, 257: 16, 258: 12, 259: 1, 262: 1, 273: 8, 278: 16, 279: len(packed)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    path.write_bytes(struct.pack("<2sHI", b"II", 42, 8 + len(packed)) + packed + b"\x08\0" + entries + bytes(4))


@pytest.mark.parametrize(
    ("name", "write", "white", "grey"),
    [
        ("full.png", write_with_pillow("uint16"), 65535, RAMP),
        ("stretched and dark.png", write_with_pillow("uint16"), 65535, RAMP // 8),
        ("sixteen in thirty-two.tif", write_with_pillow("int32"), 65535, RAMP),
        ("colour.png", write_colour_png, 65535, RAMP),
        ("stated and dark.pgm", write_12_bit_pgm, 4095, RAMP // 8),
        ("stated.tif", write_12_bit_tiff, 4095, RAMP),
    ],
)
def test_deep_pixels_of_a_known_range_are_scaled(name, write, white, grey, tmp_path):
    write(tmp_path / name, (grey * white / 255).round().astype(int))
    assert np.array_equal(np.asarray(read_picture(tmp_path / name))[..., 1], grey)


@pytest.mark.parametrize(
    ("name", "write", "values"),
    [
        ("twelve.png", write_with_pillow("uint16"), RAMP * 16),
        ("fourteen.tif", write_with_pillow("uint16"), RAMP * 64),
        ("twelve in colour.png", write_colour_png, RAMP * 16),
        ("eight in thirty-two.tif", write_with_pillow("int32"), RAMP),
        ("thirty-two.tif", write_with_pillow("int32"), RAMP << 20),
        ("signed.tif", write_with_pillow("int32"), RAMP * 200 - 1000),
        ("floats.tif", write_with_pillow("float32"), RAMP / 255),
    ],
)
def test_deep_pixels_of_an_unknown_range_are_refused(name, write, values, tmp_path):
    write(tmp_path / name, values)
    with pytest.raises(InputError, match=r"bit.*white is unknown"):
        read_picture(tmp_path / name)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_large_npz_is_read_an_image_at_a_time(save, monkeypatch, tmp_path):
    images = np.arange(200, dtype=np.uint8).repeat(128 * 128 * 3).reshape(200, 128, 128, 3)
    save(tmp_path / "set.npz", labels=np.arange(200) % 4, images=images)
    monkeypatch.setattr(archives, "MOST_BYTES_IN_MEMORY", images.nbytes // 2)
    tracemalloc.start()
    try:
        dataset = open_dataset(tmp_path / "set.npz", None, described(4), labels_needed=True)
        corners = [dataset.pictures.read(index).getpixel((127, 127))[2] for index in range(200)]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert corners == list(range(200))
    assert peak < images.nbytes / 4
    if save is np.savez:
        assert open_pictures(tmp_path / "set.npz").read(150).getpixel((0, 0))[0] == 150
    else:
        with pytest.raises(InputError, match="not savez_compressed"):
            open_pictures(tmp_path / "set.npz")


def test_the_columns_of_several_labels_an_image_follow_their_names(tmp_path):
    rows = np.array([[1, 0, 0], [0, 1, 1]])
    np.savez(tmp_path / "set.npz", images=as_bytes(IMAGES[:2]), labels=rows, classes=["elk", "owl", "fox"])
    dataset = open_dataset(tmp_path / "set.npz", None, described(["owl", "fox", "elk"], "sigmoid"), labels_needed=True)
    assert dataset.labels.classes.tolist() == [[False, False, True], [True, True, False]]
