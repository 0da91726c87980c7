"""Kernels on 8-bit images. `python examples/images.py` draws images.png."""

import numpy as np

import kgen as kg


@kg.kernel(signature="u8[H, W]")
def equalize(image):
    """Histogram equalisation: a scatter, a scan and a gather."""
    y, x, level = kg.axes(3)
    counts = kg.zeros((256,), kg.i32)
    counts[image[y, x]] += 1
    table = (kg.cumsum(counts[level], over=level) * 255 // (image.shape[0] * image.shape[1])).order(level)
    return table[image[y, x]].astype(kg.u8).order(y, x)


@kg.kernel(signature="u8[H, W]")
def summed_area(image):
    """The sum of all the pixels above and to the left of each, itself included."""
    y, x = kg.axes(2)
    return kg.cumsum(kg.cumsum(image[y, x], over=x), over=y).order(y, x)


@kg.kernel(signature="u8[H, W, 3]")
def resize(image, *, height=720, width=1280):
    """Bilinear, with pixel centres at half-integers."""
    y, x, (c,) = kg.arange(height), kg.arange(width), kg.axes(1)

    def neighbours(position, old, new):
        exact = kg.clip((position + 0.5) * old / new - 0.5, 0, old - 1)
        low = exact.astype(kg.i32)
        return (low, 1 - (exact - low)), (kg.minimum(low + 1, old - 1), exact - low)

    rows, columns = neighbours(y, image.shape[0], height), neighbours(x, image.shape[1], width)
    return sum([image[row, column, c] * a * b for row, a in rows for column, b in columns]).order(y, x, c)


@kg.kernel(signature="u8[H, W], u8[H, W]")
def disparity(left, right, *, shifts=32, radius=2):
    """Stereo block matching: the shift with the least sum of absolute differences."""
    y, x, shift = kg.arange(left.shape[0]), kg.arange(left.shape[1]), kg.arange(shifts)
    dy, dx = kg.arange(2 * radius + 1), kg.arange(2 * radius + 1)
    row, column = y + dy - radius, x + dx - radius
    difference = left.get(row, column, fill=0) - right.get(row, column - shift, fill=0)
    return kg.argmin(kg.sum(kg.abs(difference), over=(dy, dx)), over=shift).astype(kg.u8).order(y, x)


def hazy_rings(size):
    """Rings of so little contrast that they can hardly be seen."""
    y, x = np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j]
    return (120 + 5 * np.cos(12 * np.hypot(x, y)) + 4 * x).astype(np.uint8)


def stereo_pair(size):
    """Two eyes' views of random dots on a stepped cone, and the shift between them at each pixel of the first."""
    y, x = np.mgrid[:size, :size]
    shift = np.maximum(size // 2 - np.hypot(x - size / 2, y - size / 2).astype(int), 0) // 12
    right = np.random.default_rng(0).integers(0, 256, (size, size), np.uint8)
    return right[y, x - shift], right, shift


if __name__ == "__main__":
    import matplotlib.pyplot as plt

    rings, (left, right, shift) = hazy_rings(144), stereo_pair(144)
    found = disparity(left, right, shifts=8)
    print(f"disparity finds the true shift at {(found == shift).mean():.0%} of the pixels")
    figure, panels = plt.subplots(1, 4, figsize=(9, 2.6), layout="constrained", subplot_kw={"xticks": [], "yticks": []})
    pictures = {"a hazy picture": rings, "equalize": equalize(rings), "one of a stereo pair": left}
    for panel, (title, picture) in zip(panels[:3], pictures.items(), strict=True):
        panel.set_title(title)
        panel.imshow(picture, cmap="gray", vmin=0, vmax=255)
    panels[3].set_title("disparity")
    panels[3].imshow(found)
    figure.savefig("images.png", dpi=80)
