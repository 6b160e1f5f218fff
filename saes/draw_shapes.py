"""Draw coloured shapes on varied backgrounds, as data for an SAE on the image encoder.

python saes/draw_shapes.py
"""

import math
import random
from pathlib import Path
from typing import NamedTuple

import typer
from PIL import Image, ImageDraw, ImageOps

SIDE = 512
COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 160, 50),
    "blue": (30, 60, 220),
    "yellow": (245, 220, 30),
    "purple": (140, 40, 180),
    "orange": (250, 140, 20),
    "black": (15, 15, 15),
}
# The distances of each shape's corners from its middle, at equal angles.
SHAPES = {
    "circle": [1.0] * 48,
    "triangle": [1.15] * 3,
    "square": [1.1] * 4,
    "star": [1.15, 0.5] * 5,
}


class Drawing(NamedTuple):
    """A picture, and the colour and shape of each thing in it with the mask of its pixels."""

    image: Image.Image
    things: list[tuple[str, str, Image.Image]]


def draw(seed: int, colours: list[str] | None = None) -> Drawing:
    """One to three shapes, each in a quarter of its own, of random `colours` unless given."""
    rng, things = random.Random(seed), []
    greys = [tuple(grey + rng.randint(-15, 15) for _ in range(3)) for grey in (170, 235)]
    gradient = Image.linear_gradient("L").rotate(90 * rng.randrange(4)).resize((SIDE, SIDE))
    image = ImageOps.colorize(gradient, *greys)
    colours = colours or rng.choices(list(COLOURS), k=rng.randint(1, 3))
    for colour, quarter in zip(colours, rng.sample(range(4), len(colours)), strict=True):
        shape, radius, rotation = rng.choice(list(SHAPES)), rng.uniform(55, 105), rng.gauss(0, 0.15)
        max_offset = SIDE / 4 - 1.15 * radius
        x, y = (
            SIDE * (1 + 2 * half) / 4 + rng.uniform(-max_offset, max_offset)
            for half in divmod(quarter, 2)
        )
        distances = SHAPES[shape]
        angles = [rotation + math.pi * (2 * n + 1) / len(distances) for n in range(len(distances))]
        corners = [
            (x + radius * distance * math.sin(angle), y + radius * distance * math.cos(angle))
            for distance, angle in zip(distances, angles, strict=True)
        ]
        ImageDraw.Draw(mask := Image.new("L", image.size)).polygon(corners, 255)
        image.paste(
            tuple(max(part + rng.randint(-20, 5), 0) for part in COLOURS[colour]), mask=mask
        )
        things.append((colour, shape, mask))
    return Drawing(image, things)


def main(out: Path = Path("runs/shapes"), count: int = 300) -> None:
    """Write --count pictures under --out. Each file's name says what it shows."""
    out.mkdir(parents=True, exist_ok=True)
    for seed in range(count):
        image, things = draw(seed)
        names = ", ".join(f"{colour} {shape}" for colour, shape, _ in things)
        image.save(out / f"{seed:04d} {names}.png")
    print(f"{count} pictures in {out}")


if __name__ == "__main__":
    typer.run(main)
