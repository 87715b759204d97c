"""`ImageFolder` against Pillow, on good files and bad."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_image
from torch.fx.experimental.proxy_tensor import make_fx

from abreast import ImageFolder, RandomAccessDataset, normalize_images

PHOTO = Image.fromarray(load_sample_image("china.jpg"))
SMALL = PHOTO.resize((96, 64))


def save(root, name, image=SMALL, **options):
    path = root / name
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def difference(tensor, image):
    """In grey levels, on average."""
    return np.abs(tensor.permute(1, 2, 0).numpy().astype(float) - np.asarray(image)).mean()


def coordinates(root, width=200, height=100):
    """A folder with one image whose red is its column and whose green is its row."""
    columns, rows = np.meshgrid(np.arange(width), np.arange(height))
    save(root, "a/0.png", Image.fromarray(np.stack([columns, rows, rows], axis=2).astype(np.uint8)))
    return root


def test_classes_and_files_are_sorted_and_hidden_ones_left_out(tmp_path):
    real = ["cat/b.png", "cat/z.JPG", "cat/more/a.png", "chién/日本.jpeg"]
    for name in [*real, ".ipynb_checkpoints/a.png", "cat/.ipynb_checkpoints/a.png", "cat/._a.png", "loose.png"]:
        save(tmp_path, name)
    for name in (".DS_Store", "cat/.DS_Store", "cat/notes.txt"):
        (tmp_path / name).write_text("not an image")
    folder = ImageFolder(tmp_path, size=(8, 12))
    assert folder.classes == ["cat", "chién"] and folder.paths == [str(tmp_path / name) for name in real]
    ((images, labels),) = RandomAccessDataset(folder, batch_size=4)
    assert (images.shape, images.dtype, labels.tolist()) == ((4, 3, 8, 12), torch.uint8, [0, 0, 0, 1])
    last, _ = ImageFolder(tmp_path, size=(8, 12), channels_last=True).read_batch(range(4))
    assert images.is_contiguous() and last.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(images, last)


def test_a_folder_that_lacks_a_class_keeps_the_training_labels(tmp_path):
    save(tmp_path, "dog/a.png")
    assert ImageFolder(tmp_path, size=8, classes=["cat", "dog"])[0][1] == 1
    with pytest.raises(ValueError, match="dog"):
        ImageFolder(tmp_path, size=8, classes=["cat"])


@pytest.mark.parametrize("size", [(640, 427), (451, 449), (1001, 901), (1803, 1797), (90, 60)], ids=str)
def test_a_jpeg_of_any_size_is_within_two_grey_levels_of_pillow(tmp_path, size):
    tiled = np.pad(np.asarray(PHOTO), ((0, 1400), (0, 1200), (0, 0)), "reflect")
    path = save(tmp_path, "a/0.jpg", Image.fromarray(tiled[: size[1], : size[0]]), quality=90)
    image, _ = ImageFolder(tmp_path, size=224)[0]
    assert difference(image, Image.open(path).resize((224, 224), Image.BILINEAR)) < 2


@pytest.mark.parametrize(
    ("mode", "ending"),
    [("L", "jpg"), ("CMYK", "jpg"), ("RGB", "webp"), ("RGB", "bmp"), *((m, "png") for m in ("1", "LA", "P", "RGBA"))],
)
def test_every_mode_becomes_rgb(tmp_path, mode, ending):
    path = save(tmp_path, f"a/0.{ending}", SMALL.convert(mode))
    assert difference(ImageFolder(tmp_path, size=(64, 96))[0][0], Image.open(path).convert("RGB")) < 0.5


@pytest.mark.parametrize("ending", ["png", "tiff", "pgm"])
def test_sixteen_bits_are_scaled_not_clipped(tmp_path, ending):
    grey = SMALL.convert("L")
    save(tmp_path, f"a/0.{ending}", Image.fromarray(np.asarray(grey).astype(np.uint16) * 257))
    assert difference(ImageFolder(tmp_path, size=(64, 96))[0][0], grey.convert("RGB")) == 0


def test_a_png_named_jpg_is_read(tmp_path):
    save(tmp_path, "a/0.jpg", format="PNG")
    assert difference(ImageFolder(tmp_path, size=(64, 96))[0][0], SMALL) == 0


@pytest.mark.parametrize("ending", ["jpg", "png", "tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_and_their_crops_are_upright(tmp_path, orientation, ending):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save(tmp_path / "turned", f"a/0.{ending}", SMALL.resize((6, 4)).resize((96, 64)), exif=exif)
    with open(path, "rb") as file:
        upright = ImageOps.exif_transpose(Image.open(file)).convert("RGB")
    assert difference(ImageFolder(tmp_path / "turned", size=upright.size[::-1])[0][0], upright) < 0.5

    save(tmp_path / "upright", "a/0.png", upright)
    crops = []
    for name in ("turned", "upright"):
        torch.manual_seed(0)
        crops.append(ImageFolder(tmp_path / name, size=(40, 60), crop="random").read_batch([0] * 8)[0].float())
    assert (crops[0] - crops[1]).abs().mean() < 3


def test_the_center_crop_is_a_resize_to_256_and_a_crop_to_224(tmp_path):
    image = PHOTO.resize((768, 512))
    save(tmp_path, "a/0.png", image)
    expected = image.resize((384, 256), Image.BILINEAR).crop((80, 16, 304, 240))
    assert difference(ImageFolder(tmp_path, size=224, crop="center")[0][0], expected) < 0.5


def test_random_crops_cover_their_ranges_and_half_are_flipped(tmp_path):
    folder = ImageFolder(coordinates(tmp_path), size=100, crop="random", flip=True, scale=(0.1, 0.3))
    torch.manual_seed(0)
    images = folder.read_batch([0] * 300)[0].int()
    left, right, top, bottom = images[:, 0, 0, 0], images[:, 0, 0, -1], images[:, 1, 0, 0], images[:, 1, -1, 0]
    widths, heights = (right - left).abs() + 1, bottom - top + 1
    areas, ratios = widths * heights / 20_000, widths / heights
    assert 0.09 < areas.min() < 0.11 and 0.28 < areas.max() < 0.31
    assert 0.72 < ratios.min() < 0.8 and 1.28 < ratios.max() < 1.38
    assert left.min() < 5 and left.max() > 195 and top.min() < 3 and bottom.max() > 97
    assert 120 < (left > right).sum() < 180


def test_a_crop_that_cannot_fit_falls_back_to_the_centre(tmp_path):
    image, _ = ImageFolder(coordinates(tmp_path, 250, 3), size=(3, 4), crop="random")[0]
    assert image[0, 0].tolist() == [123, 124, 125, 126]


def test_augmentation_depends_on_the_seed_and_epoch_alone(tmp_path):
    folder = ImageFolder(coordinates(tmp_path), size=8, crop="random", flip=True)
    plain, pooled = (RandomAccessDataset(folder, indices=[0] * 12, batch_size=2, seed=0) for _ in range(2))
    first, second = (torch.cat([images for images, _ in plain]) for _ in range(2))
    with ThreadPoolExecutor(3) as pool:
        assert torch.equal(torch.cat([images for images, _ in pooled.get_data(pool)]), first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("ending", ["jpg", "png"])
@pytest.mark.parametrize("kept", [0, 0.02, 0.6])
def test_a_truncated_image_is_named(tmp_path, ending, kept):
    save(tmp_path, "a/good.png")
    path = save(tmp_path, f"a/short.{ending}")
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(OSError, match=f"short.{ending}"):
        list(RandomAccessDataset(ImageFolder(tmp_path, size=8), batch_size=2))


@pytest.mark.parametrize("ending", ["jpg", "png"])
def test_an_image_past_the_pixel_limit_is_refused_from_its_header(tmp_path, ending):
    path = save(tmp_path, f"a/huge.{ending}")
    path.write_bytes(path.read_bytes()[:800])
    with pytest.raises(OSError, match=rf"huge.{ending}.*96 x 64 pixels, over max_pixels=6000"):
        ImageFolder(tmp_path, size=8, max_pixels=6000)[0]


@pytest.mark.parametrize(
    "options",
    [{"size": 0}, {"size": (1, 2, 3)}, {"crop": "centre"}, {"scale": (1, 0.5)}, {"classes": ["a", "a"]}],
    ids=str,
)
def test_a_bad_option_is_named(tmp_path, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}="):
        ImageFolder(coordinates(tmp_path), **{"size": 8} | options)


def test_a_folder_without_images_and_a_missing_decoder_name_the_fix(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="<class>"):
        ImageFolder(tmp_path, size=8)
    (coordinates(tmp_path) / "empty").mkdir()
    with pytest.raises(FileNotFoundError, match="'empty'"):
        ImageFolder(tmp_path, size=8)
    monkeypatch.setitem(sys.modules, "simplejpeg", None)
    with pytest.raises(ModuleNotFoundError, match="pip install pillow simplejpeg"):
        ImageFolder(tmp_path, size=8)


def test_normalization_can_be_recorded():
    images, other = torch.randint(256, (2, 2, 3, 4, 4), dtype=torch.uint8)
    recorded = make_fx(lambda images: normalize_images(images, (0.1, 0.2, 0.3), (1, 2, 4)))(images)
    mean, std = torch.tensor([[0.1, 0.2, 0.3], [1, 2, 4]])[..., None, None]
    torch.testing.assert_close(recorded(other), (other / 255 - mean) / std)
    with pytest.raises(TypeError, match="uint8"):
        normalize_images(images.float())
    with pytest.raises(ValueError, match="NCHW"):
        normalize_images(images.permute(0, 2, 3, 1))
