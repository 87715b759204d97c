"""Decodes an image file to upright RGB and resamples a part of it, mostly outside the interpreter lock."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from abreast.dataset.checks import require

Box = tuple[float, float, float, float]  # Top, left, height and width, as fractions of the upright image's.
ChooseBox = Callable[[int, int], Box]  # From the upright image's height and width.

_ORIENTATION_TAG = 0x0112
# For each EXIF orientation: whether to swap the axes, and then the step along the rows and along the columns.
_TURNS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
_UPRIGHT = (False, 1, 1)


def decoders() -> tuple[Any, Any]:
    packages = "pillow simplejpeg"
    return require("PIL.Image", packages, "ImageFolder"), require("simplejpeg", packages, "ImageFolder")


class Decoder:
    """JPEG goes through libjpeg-turbo, at a reduced size where that leaves enough pixels, and the rest to Pillow."""

    def __init__(self, size: tuple[int, int], max_pixels: int) -> None:
        self._size, self._max_pixels = size, max_pixels
        self._pillow, self._turbo = decoders()

    def __call__(self, data: bytes, choose_box: ChooseBox) -> torch.Tensor:
        """The chosen part, as a uint8 tensor of 3 x height x width."""
        pixels, box = self._jpeg(data, choose_box) or self._any_format(data, choose_box)
        (top, bottom), (left, right) = _span(box[0], box[2], pixels.shape[0]), _span(box[1], box[3], pixels.shape[1])
        # uint8 in channels-last order takes torch's SIMD kernel, whose filter is that of Pillow's bilinear resize.
        part = torch.from_numpy(np.ascontiguousarray(pixels[top:bottom, left:right])[None]).permute(0, 3, 1, 2)
        return F.interpolate(part, self._size, mode="bilinear", antialias=True)[0]

    def _jpeg(self, data: bytes, choose_box: ChooseBox) -> tuple[np.ndarray, Box] | None:
        """`None` for what Pillow must judge: other formats, CMYK, and files with any flaw."""
        if not data.startswith(b"\xff\xd8"):
            return None
        try:
            height, width, colours, _ = self._turbo.decode_jpeg_header(data)
        except (ValueError, KeyError):
            return None
        self._check_size(height, width)
        if colours in ("CMYK", "YCCK"):
            return None
        turn = _turn(self._pillow.open(io.BytesIO(data))) if data.find(b"Exif\0\0", 0, 1 << 18) >= 0 else _UPRIGHT
        upright = (width, height) if turn[0] else (height, width)
        box = choose_box(*upright)
        spare = min(box[2] * upright[0] / self._size[0], box[3] * upright[1] / self._size[1])
        factor = next((factor for factor in (8, 4, 2) if factor <= spare), 1)
        try:
            pixels = self._turbo.decode_jpeg(data, min_height=-(-height // factor), min_width=-(-width // factor))
        except ValueError:
            return None
        return _turned(pixels, turn), box

    def _any_format(self, data: bytes, choose_box: ChooseBox) -> tuple[np.ndarray, Box]:
        with self._pillow.open(io.BytesIO(data)) as image:
            self._check_size(image.height, image.width)
            image.load()  # Before the orientation is read: a TIFF is turned as it loads.
            if image.mode == "F" or (
                image.mode == "I" and not 0 <= min(image.getextrema()) <= max(image.getextrema()) < 1 << 16
            ):
                raise ValueError("Its pixels have 32 bits, and no set range: convert it to 8 or 16 bits.")
            if image.mode.startswith("I"):  # Pillow's own conversion would clip 16 bits, not scale them.
                pixels = np.repeat((np.asarray(image) >> 8).astype(np.uint8)[..., None], 3, axis=2)
            else:
                image.info.pop("transparency", None)
                pixels = np.array(image if image.mode == "RGB" else image.convert("RGB"))
            pixels = _turned(pixels, _turn(image))
        return pixels, choose_box(*pixels.shape[:2])

    def _check_size(self, height: int, width: int) -> None:
        if height * width > self._max_pixels:
            raise ValueError(
                f"It has {width} x {height} pixels, over max_pixels={self._max_pixels}: shrink it, or raise the limit."
            )


def _turn(image: Any) -> tuple[bool, int, int]:
    return _TURNS.get(image.getexif().get(_ORIENTATION_TAG), _UPRIGHT)


def _turned(pixels: np.ndarray, turn: tuple[bool, int, int]) -> np.ndarray:
    swap, rows, columns = turn
    return pixels if turn == _UPRIGHT else (pixels.swapaxes(0, 1) if swap else pixels)[::rows, ::columns].copy()


def _span(start: float, length: float, pixels: int) -> tuple[int, int]:
    first = min(round(start * pixels), pixels - 1)
    return first, max(first + 1, round((start + length) * pixels))
