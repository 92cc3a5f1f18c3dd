"""Labels as people lay them out, scored with a model that gets every sample right."""

import json

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from rich.console import Console
from torch import nn

import automl
from automl.api.arguments import gather_inputs
from automl.config.inputs import DataSettings
from automl.config.schema import SampleSettings
from automl.data.image_files import decoded
from automl.data.loading import load_data
from automl.data.pixels import ImageTransform
from automl.models.conventions import Conventions
from automl.reporting.inspection import print_inspection

ANIMALS = ("ant", "bee", "cat")
SPLITS = ("train/{}", "test/{}")


class Shade(nn.Module):
    """Output k is the largest for an image whose red and green bytes spell k."""

    def __init__(self, count):
        super().__init__()
        self.count, self.mix = count, nn.Conv2d(3, 1, 1, bias=False)
        self.mix.weight.data = torch.tensor([255.0, 255 * 256, 0]).view(1, 3, 1, 1)

    def forward(self, images):
        return -(self.mix(images).mean((2, 3)) - torch.arange(self.count)).abs()


def write(root, classes, places=SPLITS, each=12):
    classes = classes if isinstance(classes, dict) else dict(enumerate(classes))
    for split, place in enumerate(places):
        for output, name in classes.items():
            (folder := root / place.format(name)).mkdir(parents=True, exist_ok=True)
            for number in range(each):
                colour = (output % 256, output // 256, 50 * split + number)
                Image.new("RGB", (2, 2), colour).save(folder / f"img{output}_{split}{number}.png")
    return root


def load(root, count, known=None, **settings):
    settings = DataSettings(source=str(root), **settings)
    return load_data(settings, SampleSettings(), known, Shade(count))


def assert_right(data, count, samples):
    assert data.label_problem is None
    splits = [each.batch(range(len(each))) for each in (data.train, data.reward, data.test)]
    assert sum(map(len, splits)) == samples
    for batch in splits:
        assert torch.equal(Shade(count)(batch.inputs).argmax(1), batch.target)


@pytest.mark.parametrize(
    ("count", "classes"),
    [
        (12, [str(n) for n in range(12)]),
        (12, sorted(str(n) for n in range(12))),  # As ImageFolder numbers them.
        (12, [str(n) for n in range(1, 13)]),
        (12, [f"class{n}" for n in range(12)]),
        (12, {3: "3", 7: "7", 10: "10"}),
        (3, ["ant", "Bee", "cat"]),
        (3, ["Bee", "ant", "cat"]),
        (10, ANIMALS),
    ],
)
def test_classes_are_numbered_as_the_model_predicts(tmp_path, count, classes):
    data = load(write(tmp_path, classes), count)
    assert_right(data, count, 24 * len(classes))
    for output, name in classes.items() if isinstance(classes, dict) else enumerate(classes):
        assert data.preprocessing["classes"][output] == name


@pytest.mark.parametrize(
    "places",
    [
        ("training_set/{}", "test_set/{}"),
        ("train/images/{}", "test/images/{}"),
        ("train/{}/images", "test/{}/images"),
        ("data/seg_train/seg_train/{}", "data/seg_test/seg_test/{}"),
        ("TrainData/{}", "testset/{}"),
        ("train2017/{}", "test2017/{}"),
        ("{}/train", "{}/test"),
    ],
)
def test_split_folders_are_told_from_classes(tmp_path, places):
    data = load(write(tmp_path, ANIMALS, places), 3)
    assert_right(data, 3, 72)
    assert (len(data.test), data.test_held_out, data.notes) == (36, False, ())


@pytest.mark.parametrize(
    "classes", [("bus", "car", "train"), ("boat", "bullet_train", "car", "test_tube")]
)
def test_a_class_may_be_named_like_a_split(tmp_path, classes):
    count = len(classes)
    assert_right(load(write(tmp_path, classes, ["{}"]), count), count, 12 * count)


def test_an_empty_folder_keeps_its_place_if_the_model_counts_it(tmp_path):
    write(tmp_path, {0: "ant", 2: "cat"})
    (tmp_path / "train" / "bee").mkdir()
    assert_right(load(tmp_path, 3), 3, 48)


@pytest.mark.parametrize(
    ("count", "classes", "message"),
    [
        (3, {1: "bee", 2: "cat"}, "is output [01], but the model gives its samples output [12]"),
        (3, ("bee", "ant", "cat"), "the order is another"),
        (6, {0: "a", 1: "b", 2: "c", 3: "d", 5: "f"}, "'f' is output 4, but"),
        (2, ANIMALS, r"3 classes \(ant, bee, cat\) and the model 2"),
    ],
)
def test_classes_that_cannot_be_numbered_are_refused(tmp_path, count, classes, message):
    write(tmp_path, classes)
    with pytest.raises(automl.InputError, match=rf"{message}.*data\.classes"):
        automl.evaluate(Shade(count), str(tmp_path))
    with pytest.raises(automl.InputError, match=message):
        automl.train(Shade(count), str(tmp_path), finetune={"steps": 1}, progress=False)
    assert load(tmp_path, count, label=False).label_problem is None


def test_a_missing_class_is_found_among_few_images_and_can_be_named(tmp_path):
    write(tmp_path, {0: "a", 1: "b", 2: "c", 3: "d", 5: "f"}, each=3)
    assert "not clear which classes are missing" in load(tmp_path, 6).label_problem
    assert_right(load(tmp_path, 6, classes=list("abcdef")), 6, 30)


def test_only_a_training_may_number_classes_that_the_model_cannot_tell_apart(tmp_path):
    write(tmp_path, {100 + n: str(n) for n in range(12)})
    assert "bear out no numbering" in load(tmp_path, 12).label_problem
    data = load(tmp_path, 12, Conventions(may_guess=True))
    batch = data.test.batch(range(len(data.test)))
    assert torch.equal((255 * batch.inputs[:, 0, 0, 0]).round() - 100, batch.target)


def test_wordnet_ids_need_no_setting_whatever_the_model_calls_its_classes(tmp_path):
    ids = timm.data.ImageNetInfo().label_names()
    write(tmp_path, {n: ids[n] for n in range(0, 1000, 50)}, ["train/{}"], each=1)
    write(tmp_path, {n: ids[n] for n in range(7, 1000, 50)}, ["test/{}"], each=1)
    for names in (ids, [f"thing {n}" for n in range(1000)], None):
        assert_right(load(tmp_path, 1000, Conventions(classes=names)), 1000, 40)


def test_names_in_an_array_are_checked_too(tmp_path):
    images = np.zeros((60, 3, 2, 2), np.uint8)
    images[:, 0] = (np.arange(60) % 3)[:, None, None]
    np.savez(tmp_path / "a.npz", x=images, y=["c2", "c9", "c10"] * 20, weights=np.ones(60))
    data = load(tmp_path / "a.npz", 3)
    assert_right(data, 3, 60)
    assert data.notes == ("Arrays in a.npz that are not used: weights.",)
    assert load(tmp_path / "a.npz", 3, label=False).test.batch([0]).target is None


def test_one_folder_of_photos_is_no_class(tmp_path):
    assert load(write(tmp_path, {2: "photos"}, ["{}"], each=30), 3).test.batch([0]).target is None


def test_images_that_cannot_be_decoded_are_refused(tmp_path):
    (write(tmp_path, ANIMALS) / "train" / "bee" / "IMG_1.HEIC").write_bytes(b"ftypheic")
    with pytest.raises(automl.InputError, match=r"IMG_1\.HEIC.*Convert them"):
        load(tmp_path, 3)


@pytest.mark.parametrize(
    "form", ["labels/train/{}.txt", "Annotations/{}.xml", "masks/{}.png", "a.csv", "coco.json"]
)
def test_labels_in_files_are_never_passed_over(tmp_path, form):
    write(tmp_path, ["train"], ["images/{}"], each=30)
    images = sorted(tmp_path.rglob("*.png"))
    (tmp_path / form).parent.mkdir(parents=True, exist_ok=True)
    for image in images:
        listed = json.dumps([each.name for each in images]).encode()
        (tmp_path / form.format(image.stem)).write_bytes(
            image.read_bytes() if "{}" in form else listed
        )
    with pytest.raises(automl.InputError, match=r"labels the images.*data\.label=false"):
        load(tmp_path, 3)
    data = load(tmp_path, 3, label=False)
    assert len(data.train) + len(data.reward) + len(data.test) == 30
    assert form.partition("{")[0] in data.notes[0]


def test_files_that_are_not_used_are_named_in_the_result(tmp_path):
    root = write(tmp_path / "pets", ANIMALS)
    write(root, ["ant"], ["holdout/{}", "val/unknown"], each=1)
    (root / "README.md").write_text("Pets")
    (root / "train" / "ant" / "clip.mp4").write_text("")
    job = {"compress": ["bits"], "budget": {"bits": 8}, "export": {"formats": []}}
    result = automl.apply(Shade(3), "uniform", data=str(root), progress=False, **job)
    assert (
        "Files in pets that are not used: holdout/ant/img0_00.png, train/ant/clip.mp4, "
        "val/unknown/img0_10.png."
    ) in result.summary["warnings"]


def test_inspect_shows_a_sample_with_its_label(tmp_path):
    write(tmp_path, [str(n) for n in range(1, 13)])
    facts = automl.inspect(Shade(12), str(tmp_path), compress=["bits"], budget={"bits": 8})
    sample = facts["sample"]
    assert sample["label"] == Image.open(sample["origin"]).getpixel((0, 0))[0]
    assert sample["class"] == str(sample["label"] + 1)
    console = Console(record=True, width=200)
    print_inspection(console, facts)
    shown = f"label: {sample['label']} ({sample['class']}), from its folder, by their own numbers"
    assert shown in console.export_text()


def test_folders_of_numbers_are_quantities_for_one_output(tmp_path):
    write(tmp_path, {n: str(n) for n in (9, 18, 40)})
    model = nn.Sequential(Shade(1).mix, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    task = gather_inputs(model, str(tmp_path), {}, ()).load()
    assert task.objective.metric.name == "mse"
    torch.testing.assert_close(model(task.example.inputs)[:, 0], task.example.target)


def write_deep(root, stored):
    shades = np.arange(2, 250, 8)
    for shade in shades:
        Image.fromarray(stored(np.full((2, 2), shade))).save(root / f"{shade}.tif")
    return shades.tolist()


@pytest.mark.parametrize(
    ("dtype", "white"),
    [("f4", 1), ("f4", 255), ("i4", 255), ("i4", 65535), ("u2", 255), ("u2", 65535)],
)
def test_deep_images_give_what_bytes_do(tmp_path, dtype, white):
    shades = write_deep(tmp_path, lambda values: (values * white / 255).astype(dtype))
    data = load(tmp_path, 3)
    seen = [each.batch(range(len(each))).inputs for each in (data.train, data.reward, data.test)]
    assert sorted((255 * torch.cat(seen)[:, 0, 0, 0]).round().tolist()) == shades


@pytest.mark.parametrize(
    "stored",
    [
        lambda values: (values * 16).astype("u2"),
        lambda values: (values / 128 - 1).astype("f4"),
        lambda values: (values / 200).astype("f4"),
        lambda values: (values * np.nan).astype("f4"),
    ],
)
def test_deep_images_of_another_range_are_refused(tmp_path, stored):
    write_deep(tmp_path, stored)
    with pytest.raises(automl.InputError, match=r"\.tif cannot be .*its values"):
        load(tmp_path, 3).train.batch(range(18))


def test_a_picture_that_would_be_read_in_part_is_refused(tmp_path):
    page, stroke = Image.new("L", (4, 4), 9), Image.new("RGBA", (4, 4))
    stroke.putpixel((1, 1), (0, 0, 0, 255))
    pixels = ImageTransform.of(DataSettings(source=""))
    page.save(tmp_path / "previewed.tif", save_all=True, append_images=[page.resize((2, 2))])
    assert (255 * decoded(pixels, [tmp_path / "previewed.tif"])).round().sum() == 16 * 9
    page.save(tmp_path / "stack.tif", save_all=True, append_images=[page])
    stroke.save(tmp_path / "sketch.png")
    for name, cause in (("stack.tif", "several pages"), ("sketch.png", "its transparency")):
        with pytest.raises(automl.InputError, match=f"{name}.*{cause}"):
            decoded(pixels, [tmp_path / name])
