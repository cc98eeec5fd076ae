"""Seeded synthetic inputs: web page screenshots and phone photos."""

import random
from pathlib import Path

from PIL import Image, ImageDraw

WORDS = [
    "order",
    "total",
    "invoice",
    "account",
    "search",
    "settings",
    "report",
    "monthly",
    "customer",
    "status",
]


def make_texture(rng: random.Random, size: tuple[int, int], grain: float) -> Image.Image:
    """Return noise at several scales, which compresses about as well as a photograph."""

    def make_noise(divisor: int) -> Image.Image:
        small = (max(2, size[0] // divisor), max(2, size[1] // divisor))
        pixels = rng.randbytes(small[0] * small[1] * 3)
        return Image.frombytes("RGB", small, pixels).resize(size, Image.Resampling.BICUBIC)

    return Image.blend(Image.blend(make_noise(200), make_noise(12), 0.25), make_noise(1), grain)


def make_screenshot(rng: random.Random, scale: int = 1) -> Image.Image:
    page = Image.new("RGB", (1280 * scale, 800 * scale), "white")
    draw = ImageDraw.Draw(page)
    draw.rectangle((0, 0, 1280 * scale, 56 * scale), fill=(30, 41, 59))
    for y in range(76, 780, 24):
        draw.text(
            (32 * scale, y * scale),
            " ".join(rng.choices(WORDS, k=11)),
            fill="black",
            font_size=15 * scale,
        )
    page.paste(make_texture(rng, (440 * scale, 300 * scale), 0.01), (810 * scale, 90 * scale))
    return page


def write_samples(
    directory: Path, seed: int, screenshots: int, retina_screenshots: int, photos: int
) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(screenshots):
        if not (path := directory / f"shot{index}.png").exists():
            make_screenshot(random.Random(f"{seed}s{index}")).save(path)
    for index in range(retina_screenshots):
        if not (path := directory / f"retina{index}.png").exists():
            make_screenshot(random.Random(f"{seed}r{index}"), scale=2).save(path)
    for index in range(photos):
        if not (path := directory / f"photo{index}.jpg").exists():
            make_texture(random.Random(f"{seed}p{index}"), (4032, 3024), 0.07).save(
                path, quality=90
            )
