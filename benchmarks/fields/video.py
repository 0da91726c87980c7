"""Colour, cameras and codecs."""

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import below, f32, uniform
from benchmarks.fields import field_table

CASES = field_table()


@kg.kernel
def normalise_photos(images, mean, deviation):
    n, y, x, c = kg.axes(4)
    return ((images[n, y, x, c] / 255 - mean[c]) / (2 + deviation[c] ** 2)).astype(kg.f16).order(n, c, y, x)


@CASES.peer_of(
    "u8 photos to planes of f16",
    normalise_photos,
    lambda n=512, side=224: [below(256, n, side, side, 3, dtype=np.uint8), f32(3), f32(3)],
    small={"n": 2, "side": 6},
)
def _(images, mean, deviation):
    return ((images / 255 - mean) / (2 + deviation**2)).half().permute(0, 3, 1, 2).contiguous()


@kg.kernel
def blend(top, bottom):
    y, x, c = kg.axes(3)
    alpha = top[y, x, 3] / 255
    return (top[y, x, c] * alpha + bottom[y, x, c] * (1 - alpha) + 0.5).astype(kg.u8).order(y, x, c)


@CASES.peer_of(
    "alpha blending of RGBA",
    blend,
    lambda h=4320, w=7680: [below(256, h, w, 4, dtype=np.uint8), below(255, h, w, 4, dtype=np.uint8)],
    small={"h": 5, "w": 7},
)
def _(top, bottom):
    alpha = top[..., 3:] / 255
    return (top * alpha + bottom * (1 - alpha) + 0.5).to(torch.uint8)


@kg.kernel
def block_dct(image, basis):
    u, v, r, s = kg.axes(4)
    y, x = kg.arange(image.shape[0] // 8), kg.arange(image.shape[1] // 8)
    rows = kg.sum(image[8 * y + r, 8 * x + s] * basis[v, s], over=s)
    return kg.sum(rows * basis[u, r], over=r).order((y, u), (x, v))


@CASES.peer_of("DCT of 8x8 blocks", block_dct, lambda n=8192: [f32(n, n), f32(8, 8)], small={"n": 16})
def _(image, basis):
    blocks = image.view(len(image) // 8, 8, -1, 8)
    return torch.einsum("yrxs,vs,ur->yuxv", blocks, basis, basis).reshape(image.shape)


@kg.kernel
def demosaic(raw):
    y, x, c = kg.arange(raw.shape[0] // 2), kg.arange(raw.shape[1] // 2), kg.arange(3)
    green = (raw[2 * y, 2 * x + 1] + raw[2 * y + 1, 2 * x]) / 2
    colour = kg.stack((raw[2 * y, 2 * x] * 1.9, green, raw[2 * y + 1, 2 * x + 1] * 1.6), c)
    return ((colour / 8192) ** (1 / 2.2)).astype(kg.f16).order(y, x, c)


@CASES.peer_of(
    "a Bayer mosaic to RGB",
    demosaic,
    lambda h=8000, w=12000: [below(4096, h, w, dtype=np.int16)],
    small={"h": 6, "w": 8},
)
def _(raw):
    green = (raw[::2, 1::2] + raw[1::2, ::2]) / 2
    return ((torch.stack([raw[::2, ::2] * 1.9, green, raw[1::2, 1::2] * 1.6], -1) / 8192) ** (1 / 2.2)).half()


@kg.kernel
def decode_video(luma, chroma):
    frame, y, x = kg.axes(3)
    c = kg.arange(3)
    light, u, v = luma[frame, y, x], chroma[frame, y // 2, x // 2, 0] - 128, chroma[frame, y // 2, x // 2, 1] - 128
    colour = kg.stack((light + 1.5 * v, light - 0.25 * u - 0.75 * v, light + 1.75 * u), c)
    return kg.clip(colour, 0, 255).astype(kg.u8).order(frame, y, x, c)


@CASES.peer_of(
    "NV12 video to RGB",
    decode_video,
    lambda n=32, h=540, w=960: [below(256, n, 2 * h, 2 * w, dtype=np.uint8), below(256, n, h, w, 2, dtype=np.uint8)],
    small={"n": 2, "h": 3, "w": 5},
)
def _(luma, chroma):
    u, v = (chroma.repeat_interleave(2, 1).repeat_interleave(2, 2).float() - 128).unbind(-1)
    return torch.stack([luma + 1.5 * v, luma - 0.25 * u - 0.75 * v, luma + 1.75 * u], -1).clamp(0, 255).to(torch.uint8)


@kg.kernel
def grade_colours(image, table):
    (pixel,), c = kg.axes(1), kg.arange(3)
    red, green, blue = (image[pixel, n] >> 3 for n in range(3))
    return table[red, green, blue, c].order(pixel, c)


@CASES.peer_of(
    "colour grading by a table",
    grade_colours,
    lambda n=2**24: [below(256, n, 3, dtype=np.uint8), below(256, 32, 32, 32, 3, dtype=np.uint8)],
    small={"n": 9},
)
def _(image, table):
    return table[(image >> 3).long().unbind(1)]


@kg.kernel
def block_matches(frame, earlier):
    y, x = kg.arange(frame.shape[0] // 8), kg.arange(frame.shape[1] // 8)
    dy, dx, r, s = kg.arange(9), kg.arange(9), kg.arange(8), kg.arange(8)
    moved = earlier.get(8 * y + r + dy - 4, 8 * x + s + dx - 4, fill=0)
    return kg.min(kg.sum(kg.abs(frame[8 * y + r, 8 * x + s] - moved.astype(kg.i32)), over=(r, s)), over=(dy, dx)).order(
        y, x
    )


@CASES.peer_of(
    "a video encoder's motion search",
    block_matches,
    lambda h=270, w=480: [below(256, 8 * h, 8 * w, dtype=np.uint8)] * 2,
    small={"h": 2, "w": 3},
)
def _(frame, earlier):
    h, w = frame.shape
    moved = functional.pad(earlier.int(), (4, 4, 4, 4)).unfold(0, h, 1).unfold(1, w, 1)
    return (frame - moved).abs().reshape(81, h // 8, 8, w // 8, 8).sum((2, 4), dtype=torch.int32).amin(0)


@kg.kernel
def paeth_filter(images):
    n, y, x, c = kg.axes(4)
    left, up, corner = (images.get(n, y - dy, x - dx, c, fill=0).astype(kg.i32) for dy, dx in ((0, 1), (1, 0), (1, 1)))
    to_left, to_up, to_corner = kg.abs(up - corner), kg.abs(left - corner), kg.abs(left + up - 2 * corner)
    guess = left if to_left <= to_up and to_left <= to_corner else up if to_up <= to_corner else corner
    return (images[n, y, x, c] - guess).astype(kg.u8).order(n, y, x, c)


@CASES.peer_of(
    "PNG's Paeth filter",
    paeth_filter,
    lambda n=12, h=1080, w=1920: [below(256, n, h, w, 3, dtype=np.uint8)],
    small={"n": 2, "h": 4, "w": 5},
)
def _(images):
    padded = functional.pad(images.short(), (0, 0, 1, 0, 1, 0))
    left, up, corner = padded[:, 1:, :-1], padded[:, :-1, 1:], padded[:, :-1, :-1]
    to_left, to_up, to_corner = (up - corner).abs(), (left - corner).abs(), (left + up - 2 * corner).abs()
    guess = torch.where((to_left <= to_up) & (to_left <= to_corner), left, torch.where(to_up <= to_corner, up, corner))
    return (images - guess).to(torch.uint8)


@kg.kernel
def decode_texture(blocks):
    row, column = kg.axes(2)
    y, x, c = kg.arange(4), kg.arange(4), kg.arange(3)
    shift, top = kg.stack((11, 5, 0), c), kg.stack((31, 63, 31), c)
    first, second = ((blocks[row, column, 0] >> (half + shift) & top) * 255 // top for half in (0, 16))
    share = (0, 3, 1, 2)[blocks[row, column, 1] >> (8 * y + 2 * x) & 3]
    return (((3 - share) * first + share * second) // 3).astype(kg.u8).order((row, y), (column, x), c)


@CASES.peer_of(
    "decoding a BC1 texture",
    decode_texture,
    lambda rows=1024, columns=2048: [below(2**32, rows, columns, 2)],
    small={"rows": 2, "columns": 3},
)
def _(blocks):
    colours, codes = blocks[:, None, :, None, None].unbind(-1)
    first, second = (
        torch.cat([(colours >> (half + shift) & top) * 255 // top for shift, top in ((11, 31), (5, 63), (0, 31))], -1)
        for half in (0, 16)
    )
    code = codes >> 2 * torch.arange(16, device=blocks.device, dtype=torch.int32).view(4, 1, 4, 1) & 3
    share = torch.where(code < 2, 3 * code, code - 1)
    return (((3 - share) * first + share * second) // 3).to(torch.uint8).view(4 * len(blocks), -1, 3)


TO_XYZ = ((0.4339, 0.3762, 0.1899), (0.2126, 0.7152, 0.0722), (0.0178, 0.1095, 0.8727))
"""From linear RGB to XYZ, as shares of the white point's."""


@kg.kernel
def cielab(photos):
    n, y, x, c = kg.axes(4)
    level = photos[n, y, x, c] / 255
    red, green, blue = kg.unstack(level / 12.92 if level <= 0.04045 else ((level + 0.055) / 1.055) ** 2.4, c)
    xyz = [r * red + g * green + b * blue for r, g, b in TO_XYZ]
    fx, fy, fz = [t ** (1 / 3) if t > 0.008856 else 7.787 * t + 16 / 116 for t in xyz]
    return kg.stack((116 * fy - 16, 500 * (fx - fy), 200 * (fy - fz)), c).order(n, y, x, c)


@CASES.peer_of(
    "sRGB photos to CIELAB",
    cielab,
    lambda n=3, h=2160, w=3840: [below(256, n, h, w, 3, dtype=np.uint8)],
    small={"n": 2, "h": 3, "w": 5},
)
def _(photos):
    level = photos / 255
    red, green, blue = torch.where(level <= 0.04045, level / 12.92, ((level + 0.055) / 1.055) ** 2.4).unbind(3)
    xyz = (r * red + g * green + b * blue for r, g, b in TO_XYZ)
    fx, fy, fz = (torch.where(t > 0.008856, t ** (1 / 3), 7.787 * t + 16 / 116) for t in xyz)
    return torch.stack((116 * fy - 16, 500 * (fx - fy), 200 * (fy - fz)), 3)


@kg.kernel
def develop_raw(packed, gains):
    """Five bytes hold four pixels: the high eight bits of each, and then all their low bits."""
    n, y, x = kg.axes(3)
    high, low = (packed[n, y, x // 4 * 5 + byte].astype(kg.i32) for byte in (x % 4, 4))
    level = high << 2 | low >> 2 * (x % 4) & 3
    return (kg.maximum(level - 64, 0) / 959 * gains[y, x]).astype(kg.f16).order(n, y, x)


@CASES.peer_of(
    "unpacking a camera's 10-bit frames",
    develop_raw,
    lambda n=8, h=3024, groups=1008: [below(256, n, h, 5 * groups, dtype=np.uint8), uniform(1, 2, h, 4 * groups)],
    small={"n": 2, "h": 3, "groups": 3},
)
def _(packed, gains):
    groups = packed.unflatten(2, (-1, 5)).short()
    shifts = 2 * torch.arange(4, device=packed.device, dtype=torch.int16)
    level = (groups[..., :4] << 2 | groups[..., 4:] >> shifts & 3).flatten(2)
    return ((level - 64).clamp(min=0) / 959 * gains).half()


@kg.kernel
def undistort(frames, lenses):
    camera, c = kg.axes(2)
    _, h, w, _ = frames.shape
    y, x = kg.arange(h), kg.arange(w)
    v, u = y - (h - 1) / 2, x - (w - 1) / 2
    radius = (u * u + v * v) * (4 / (w * w))
    stretch = 1 + radius * (lenses[camera, 0] + radius * lenses[camera, 1])
    v, u = v * stretch + (h - 1) / 2, u * stretch + (w - 1) / 2
    top, left = kg.floor(v).astype(kg.i32), kg.floor(u).astype(kg.i32)
    colour = 0.0
    for row in (top, top + 1):
        for column in (left, left + 1):
            near = frames.get(camera, row, column, c, fill=0)
            colour += (1 - kg.abs(v - row)) * (1 - kg.abs(u - column)) * near
    return kg.round(colour).astype(kg.u8).order(camera, y, x, c)


@CASES.peer_of(
    "undoing the distortion of a car's cameras",
    undistort,
    lambda n=8, h=1208, w=1920: [below(256, n, h, w, 3, dtype=np.uint8), f32(n, 2, scale=0.08)],
    small={"n": 2, "h": 5, "w": 7},
)
def _(frames, lenses):
    _, h, w, _ = frames.shape
    v, u = (torch.arange(extent, device=frames.device) - (extent - 1) / 2 for extent in (h, w))
    radius = (u * u + (v * v)[:, None]) * (4 / (w * w))
    stretch = 1 + radius * (lenses[:, :1, None] + radius * lenses[:, 1:, None])
    grid = torch.stack((u * stretch * (2 / w), v[:, None] * stretch * (2 / h)), 3)
    planes = functional.grid_sample(frames.permute(0, 3, 1, 2).float(), grid, align_corners=False)
    return planes.round().byte().permute(0, 2, 3, 1).contiguous()


@kg.kernel
def halftone(page, screens):
    """A plate for each ink, at twice the page's resolution, with 32 dots in a word."""
    (ink,) = kg.axes(1)
    y, word, bit = kg.arange(2 * page.shape[0]), kg.arange(page.shape[1] // 16), kg.arange(32)
    x = 32 * word + bit
    is_inked = page[y // 2, x // 2, ink] > screens.get(ink, y, x, mode="wrap")
    return kg.sum(is_inked.astype(kg.i32) << bit, over=bit).order(ink, y, word)


@CASES.peer_of(
    "halftoning a page for a press",
    halftone,
    lambda h=3508, words=155, screen=60: [
        below(256, h, 16 * words, 4, dtype=np.uint8),
        below(255, 4, screen, screen, dtype=np.uint8),
    ],
    small={"h": 3, "words": 2, "screen": 5},
)
def _(page, screens):
    y, x = (torch.arange(2 * extent, device=page.device) for extent in page.shape[:2])
    levels = page.permute(2, 0, 1)[:, y[:, None] // 2, x // 2]
    is_inked = levels > screens[:, y[:, None] % screens.shape[1], x % screens.shape[2]]
    return (is_inked.unflatten(2, (-1, 32)).int() << x[:32].int()).sum(3, dtype=torch.int32)


@kg.kernel
def chroma_key(studio, scene):
    """Puts a scene in place of a green screen, and takes the spilt green off what is left."""
    n, y, x, c = kg.axes(4)
    r, g, b = (studio[n, y, x, k].astype(kg.f32) for k in range(3))
    most = kg.maximum(r, b)
    clear = kg.clip((g - most - 10) / 60, 0, 1)
    mixed = (1 - clear) * kg.stack((r, kg.minimum(g, most), b), c) + clear * scene[y, x, c]
    return kg.round(mixed).astype(kg.u8).order(n, y, x, c)


@CASES.peer_of(
    "keying out a green screen",
    chroma_key,
    lambda n=16, h=1080, w=1920: [below(256, n, h, w, 3, dtype=np.uint8), below(256, h, w, 3, dtype=np.uint8)],
    small={"n": 2, "h": 3, "w": 5},
)
def _(studio, scene):
    r, g, b = studio.float().unbind(3)
    most = torch.maximum(r, b)
    clear = ((g - most - 10) / 60).clamp(0, 1)[..., None]
    return ((1 - clear) * torch.stack((r, torch.minimum(g, most), b), 3) + clear * scene).round().byte()
