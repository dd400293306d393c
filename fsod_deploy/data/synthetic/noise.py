"""Images for when a user gives none."""

import io

import numpy as np
from PIL import Image


def generated_images(count: int = 8) -> list[bytes]:
    """JPEGs with detail at every scale, so that they weigh and decode like photographs."""
    random = np.random.default_rng(0)
    images = []
    for _ in range(count):
        pixels = np.full((600, 800, 3), 128.0)
        for cells, contrast in ((4, 0.6), (20, 0.3), (100, 0.15), (400, 0.1)):
            noise = Image.fromarray(random.integers(0, 256, (cells * 3 // 4, cells, 3), np.uint8))
            pixels += contrast * (np.asarray(noise.resize((800, 600))) - 128.0)
        file = io.BytesIO()
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=90)
        images.append(file.getvalue())
    return images
