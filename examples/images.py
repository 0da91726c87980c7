"""Kernels on 8-bit images."""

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
