"""Read pictures and sound, and make up stand-ins for them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from ptekit.errors import PtekitError, explained
from ptekit.files import PathLike
from ptekit.limits import PIXELS, TENSOR_BYTES, require_within

Waveform = np.ndarray[Any, np.dtype[np.float32]]

_HIGHEST_RATE = 1 << 20

SUFFIXES = {
    "image": frozenset(
        {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif"}
    ),
    "audio": frozenset({".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff", ".aif"}),
}


def read_image(source: str | Path | Image.Image) -> Image.Image:
    """Give the picture upright, in 8-bit RGB."""
    if not isinstance(source, Image.Image):
        if Path(source).is_dir():
            raise PtekitError(f"{source} is a folder. Name the pictures in it, as in {Path(source, '*.jpg')}.")
        if not Path(source).is_file():
            raise PtekitError(f"there is no image file {source}. Name a picture, such as a JPEG or a PNG.")
        fix = "Remove it, or save it again as a smaller JPEG or PNG."
        with explained(f"cannot read the image {source}", fix), Image.open(source, formats=_formats()) as file:
            require_within(file.width * file.height, PIXELS, "pixels", source, fix)
            return read_image(ImageOps.exif_transpose(file))
    if source.mode.startswith("I;16") or (source.mode == "I" and np.asarray(source).max() > 255):
        # Pillow's own conversion clips.
        source = Image.fromarray((np.asarray(source) >> 8).clip(0, 255).astype(np.uint8))
    if source.mode == "F" and np.asarray(source).max() <= 1:
        source = source.point(lambda value: value * 255 + 0.5)
    return source.convert("RGB")


def _formats() -> list[str]:
    """Pillow goes by content and not by name, and would hand PostScript to Ghostscript."""
    return [kind for suffix, kind in Image.registered_extensions().items() if suffix in SUFFIXES["image"]]


def read_audio(path: PathLike, rate: int) -> Waveform:
    """Give the recording in mono at `rate`."""
    import soundfile
    from scipy.signal import resample_poly

    with explained(f"cannot read the recording {path}"), open(path, "rb") as raw, soundfile.SoundFile(raw) as file:
        own_rate = file.samplerate
        values = file.frames * max(file.channels, rate / own_rate)
        require_within(4 * values, TENSOR_BYTES, "bytes of sound", path, "Split the recording.")
        require_within(own_rate, _HIGHEST_RATE, "samples a second", path, "Convert it.")
        channels = file.read(dtype="float32", always_2d=True)
    return np.asarray(resample_poly(channels.mean(axis=1), rate, own_rate), dtype=np.float32)


def as_waveform(samples: Any) -> Waveform:
    """Take floats from -1 to 1, or PCM in 16 or 32 bits, with or without an axis of channels."""
    array = np.asarray(samples)
    is_pcm = array.dtype in (np.int16, np.int32)
    if not (is_pcm or array.dtype.kind == "f") or array.ndim not in (1, 2):
        raise PtekitError(f"sound cannot be {array.dtype}{list(array.shape)}. Pass a file, floats, int16 or int32.")
    array = array / -np.iinfo(array.dtype).min if is_pcm else array
    return np.asarray(array.mean(int(np.argmin(array.shape))) if array.ndim == 2 else array, dtype=np.float32)


def quietest_moment(waveform: Waveform, rate: int) -> int:
    """Find the middle of the quietest fifth of a second in the last third."""
    start, span = 2 * len(waveform) // 3, min(rate // 5, len(waveform) // 6 + 1)
    energy = np.cumsum(np.square(waveform[start:], dtype=np.float64))
    return start + int((energy[span:] - energy[:-span]).argmin()) + span // 2 + 1


def made_up_image(rng: np.random.Generator, size: int = 256) -> Image.Image:
    """Draw overlapping discs of all sizes, which have the edges and the spectrum of a photograph."""
    image = Image.new("RGB", (size, size), "grey")
    canvas = ImageDraw.Draw(image)
    for radius in np.sort(size / 2 / np.sqrt(rng.uniform(1, 600, 400)))[::-1]:
        x, y = rng.uniform(0, size, 2)
        colour = np.clip(rng.uniform(20, 235) + rng.normal(0, 30, 3), 0, 255).astype(int)
        canvas.ellipse((x - radius, y - radius, x + radius, y + radius), fill=tuple(colour.tolist()))
    return image.filter(ImageFilter.GaussianBlur(0.7))


def made_up_audio(rng: np.random.Generator, length: int, rate: int) -> Waveform:
    """Hum at a wandering pitch, in syllables, over faint noise."""
    time = np.arange(length) / rate
    phase = 2 * np.pi * np.cumsum(rng.uniform(100, 220) * (1 + 0.2 * np.sin(rng.uniform(2, 6) * time))) / rate
    voice = sum(rng.uniform() / harmonic * np.sin(harmonic * phase) for harmonic in range(1, 16))
    syllables = np.sin(rng.uniform(8, 14) * time) ** 2
    return np.asarray(0.1 * voice * syllables + rng.normal(0, 0.003, length), dtype=np.float32)
