"""Made-up pictures. Like photographs, they have objects with edges, textures and smooth light."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw

SIZES = ((48, 32), (224, 224), (320, 240), (200, 300), (256, 256), (400, 180))  # width, height


def draw(size: tuple[int, int], rng: np.random.Generator) -> Image.Image:
    def cloud(cells: int) -> Image.Image:
        colours = rng.normal(rng.uniform(40, 215, 3), 30, (cells, cells, 3))
        colours += rng.normal(0, 30, (cells, cells, 1))
        small = Image.fromarray(colours.clip(0, 255).astype(np.uint8))
        return small.resize(size, Image.Resampling.BICUBIC)

    picture = cloud(3)
    for _ in range(rng.integers(2, 12)):
        outline = Image.new("L", size)
        centre, radius = rng.uniform(0.1, 0.9, 2) * size, rng.uniform(0.05, 0.3) * min(size)
        ImageDraw.Draw(outline).regular_polygon(
            (*centre, radius), int(rng.choice([3, 4, 30])), rng.uniform(0, 90), fill=255
        )
        picture.paste(cloud(int(rng.choice([2, 8, 32, 96]))), mask=outline)
    return picture


def image_probes() -> list[object]:
    """JPEG files in base64. The first is small, as it serves as a bundle's example."""
    rng = np.random.default_rng(0)
    probes: list[object] = []
    for size in SIZES:
        draw(size, rng).save(file := io.BytesIO(), "JPEG")
        probes.append(base64.b64encode(file.getvalue()).decode())
    return probes
