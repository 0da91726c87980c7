"""Kernels from many fields, written as a user would. `field_cases` has their inputs and answers."""

import kgen as kg

# Images


@kg.kernel
def sobel(rgb):
    y, x = kg.arange(rgb.shape[0]), kg.arange(rgb.shape[1])
    grey = ((77 * rgb[y, x, 0] + 150 * rgb[y, x, 1] + 29 * rgb[y, x, 2]) >> 8).astype(kg.u8).order(y, x)

    def at(dy, dx):
        return grey[kg.clip(y + dy, 0, rgb.shape[0] - 1), kg.clip(x + dx, 0, rgb.shape[1] - 1)]

    taps = ((-1, 1), (0, 2), (1, 1))
    across = sum([weight * (at(d, 1) - at(d, -1)) for d, weight in taps])
    down = sum([weight * (at(1, d) - at(-1, d)) for d, weight in taps])
    return across.astype(kg.i16).order(y, x), kg.minimum(kg.abs(across) + kg.abs(down), 255).astype(kg.u8).order(y, x)


@kg.kernel
def median_filter(image):
    """The median of nine is the least value that at least five do not exceed."""
    y, x, a, b = kg.arange(image.shape[0] - 2), kg.arange(image.shape[1] - 2), kg.arange(9), kg.arange(9)
    candidate = image[y + a // 3, x + a % 3]
    rank = kg.sum(image[y + b // 3, x + b % 3] <= candidate, over=b)
    return kg.min(kg.where(rank >= 5, candidate, 255), over=a).order(y, x)


@kg.kernel
def block_dct(image):
    rows, columns = kg.arange(image.shape[0] // 8), kg.arange(image.shape[1] // 8)
    u, v, y, x = [kg.arange(8) for _ in range(4)]
    pixel = image[8 * rows + y, 8 * columns + x].astype(kg.f32) - 128
    across = kg.sum(pixel * kg.cos((x + 0.5) * v * kg.pi / 8), over=x)
    return kg.sum(across * kg.cos((y + 0.5) * u * kg.pi / 8), over=y).order((rows, u), (columns, v))


@kg.kernel
def bounding_boxes(labels, *, count):
    y, x, label = *kg.axes(2), kg.arange(count)
    boxes = kg.zeros((count, 4), kg.i16)
    boxes[label, kg.arange(2)] = 32767
    for column, (position, op) in enumerate([(y, "min"), (x, "min"), (y, "max"), (x, "max")]):
        kg.scatter(boxes, (labels[y, x], column), position, op=op, where=labels[y, x] >= 0)
    return boxes


# Simulation


@kg.kernel
def life(cells, generations):
    height, width = cells.shape
    y, x, dy, dx = *kg.axes(2), kg.arange(3), kg.arange(3)
    for _ in range(generations):
        alive = kg.sum(cells[(y + dy - 1) % height, (x + dx - 1) % width], over=(dy, dx))
        cells[y, x] = (alive == 3) | (cells[y, x] & (alive == 4))


@kg.kernel
def deposit(position, charge, *, side):
    """Cloud-in-cell, on a periodic grid."""
    (p,), dy, dx = kg.axes(1), kg.arange(2), kg.arange(2)
    grid = kg.zeros((side, side), kg.f32)
    y, x = kg.floor(position[p, 0]) + dy, kg.floor(position[p, 1]) + dx
    share = (1 - kg.abs(position[p, 0] - y)) * (1 - kg.abs(position[p, 1] - x))
    grid[y.astype(kg.i32) % side, x.astype(kg.i32) % side] += charge[p] * share
    return grid


@kg.kernel
def pendulums(angle, dt, *, frames, every):
    (p,) = kg.axes(1)
    track = kg.empty((frames, angle.shape[0]), kg.f16)
    theta, speed = angle[p], 0.0
    for frame in range(frames):
        for _ in range(every):
            speed -= dt * kg.sin(theta)
            theta += dt * speed
        track[frame, p] = theta
    return track, kg.mean(speed**2 / 2 - kg.cos(theta), over=p)


# Sparse data and graphs


@kg.kernel
def page_rank(sources, targets, rounds, *, nodes):
    (e,), n = kg.axes(1), kg.arange(nodes)
    degree = kg.zeros((nodes,), kg.i32)
    degree[sources[e]] += 1
    rank = kg.cast(1 / nodes, kg.f32).order(n)
    for _ in range(rounds):
        inflow = kg.zeros((nodes,), kg.f32)
        inflow[targets[e]] += rank[sources[e]] / degree[sources[e]]
        rank[n] = 0.85 * inflow[n] + (1 - 0.85 * kg.sum(inflow[n], over=n)) / nodes
    return rank


@kg.kernel
def shortest_paths(edges, lengths, distance, rounds):
    (e,) = kg.axes(1)
    for _ in range(rounds):
        kg.scatter(distance, (edges[e, 1],), distance[edges[e, 0]] + lengths[e], op="min")


@kg.kernel
def segment_softmax(starts, x):
    row = kg.arange(starts.shape[0] - 1)
    out = kg.zeros(x.shape, x.dtype)
    peak, total = -kg.inf, 0.0
    for j in kg.tiles(starts[row], starts[row + 1]):
        peak = kg.maximum(peak, kg.max(x[j], over=j))
    for j in kg.tiles(starts[row], starts[row + 1]):
        total += kg.sum(kg.exp(x[j] - peak), over=j)
    for j in kg.tiles(starts[row], starts[row + 1]):
        out[j] = kg.exp(x[j] - peak) / total
    return out


@kg.kernel
def roots(parent):
    (i,) = kg.axes(1)
    node, depth = i, 0
    while parent[node] != node:
        node, depth = parent[node], depth + 1
    return node.order(i), kg.max(depth, over=i)


@kg.kernel
def run_lengths(x):
    (i,) = kg.axes(1)
    run = kg.cumsum((i > 0) & (x[i] != x.get(i - 1, fill=0)), over=i)
    values, lengths = kg.zeros(x.shape, x.dtype), kg.zeros(x.shape, kg.u16)
    kg.scatter(values, (run,), x[i], where=(i == 0) | (x[i] != x.get(i - 1, fill=0)))
    lengths[run] += 1
    return values, lengths


# Hashing, searching and sorting


@kg.kernel
def crc32(messages, lengths):
    (m,) = kg.axes(1)
    crc, at = kg.cast(0xFFFFFFFF, kg.u32), 0
    while at < lengths[m]:
        crc ^= messages[m, at]
        for _ in range(8):
            crc = (crc >> 1) ^ (0xEDB88320 * (crc & 1))
        at += 1
    return (~crc).order(m)


def mix(h):
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        h = (h ^ (h >> shift)) * factor
    return h ^ (h >> 16)


@kg.kernel
def sketches(keys, seeds, *, width):
    """A count-min sketch, HyperLogLog's registers and a MinHash signature."""
    k, s = kg.axes(2)
    hashed = mix(keys[k] ^ seeds[s])
    counts, registers = kg.zeros((seeds.shape[0], width), kg.u32), kg.zeros((64,), kg.u8)
    counts[s, kg.mulhi(hashed, width)] += 1
    kg.scatter(registers, (mix(keys[k]) & 63,), kg.clz(mix(keys[k])) + 1, op="max")
    return counts, registers, kg.min(hashed, over=k).order(s)


@kg.kernel
def nearest_code(queries, codes):
    q, c, word = kg.axes(3)
    distance = kg.sum(kg.popcount(queries[q, word] ^ codes[c, word]), over=word)
    return kg.argmin(distance, over=c).order(q), kg.min(distance, over=c).astype(kg.u8).order(q)


@kg.kernel
def interpolate(x, knots, heights):
    (i,) = kg.axes(1)
    low, high = 0, knots.shape[0] - 1
    while high - low > 1:
        middle = (low + high) // 2
        right = knots[middle] <= x[i]
        low, high = kg.where(right, middle, low), kg.where(right, high, middle)
    share = kg.clip((x[i] - knots[low]) / (knots[high] - knots[low]), 0, 1)
    return (heights[low] + share * (heights[high] - heights[low])).order(i)


@kg.kernel
def radix_sort(keys, *, bits):
    (i,) = kg.axes(1)
    for bit in range(bits):
        is_one = ((keys[i] >> bit) & 1).astype(kg.i32)
        ones = kg.cumsum(is_one, over=i)
        keys[kg.where(is_one == 1, keys.shape[0] - kg.sum(is_one, over=i) + ones - 1, i - ones)] = keys[i]


@kg.kernel
def bitonic_sort(x, *, levels):
    r, i = kg.axes(2)
    for level in range(levels):
        for back in range(level + 1):
            partner = i ^ (1 << (level - back))
            takes_less = (i < partner) == ((i & (2 << level)) == 0)
            x[r, i] = kg.where(takes_less, kg.minimum(x[r, i], x[r, partner]), kg.maximum(x[r, i], x[r, partner]))


@kg.kernel
def find(text, pattern):
    i, (j,) = kg.arange(text.shape[0] - pattern.shape[0] + 1), kg.axes(1)
    found = kg.all(text[i + j] == pattern[j], over=j)
    return found.order(i), kg.argmax(found, over=i), kg.any(found, over=i)


# Sequence models


@kg.kernel
def recurrent_layer(x, w, u):
    b, n, k, d = kg.axes(4)
    hidden = kg.zeros((x.shape[0], u.shape[0]), kg.f32)
    out = kg.empty((x.shape[0], x.shape[1], u.shape[0]), x.dtype)
    for t in range(x.shape[1]):
        hidden[b, n] = kg.tanh(kg.sum(x[b, t, d] * w[n, d], over=d) + kg.sum(hidden[b, k] * u[n, k], over=k))
        out[b, t, n] = hidden[b, n]
    return out


@kg.kernel
def window_attention(q, k, v, lengths, *, window):
    b, i, d, e = kg.axes(4)
    total, acc = 0.0, 0.0
    for j in kg.tiles(kg.maximum(i - window + 1, 0), kg.minimum(i + 1, lengths[b])):
        weight = kg.exp(5 * kg.tanh(kg.sum(q[b, i, d] * k[b, j, d], over=d) / 5))
        total += kg.sum(weight, over=j)
        acc += kg.sum(weight * v[b, j, e], over=j)
    return kg.where(total > 0, acc / total, 0).order(b, i, e)


@kg.kernel
def paged_decode(q, keys, values, pages, lengths):
    b, h, d, e = kg.axes(4)
    size = keys.shape[1]
    peak, total, acc = -kg.inf, 0.0, 0.0
    for j in kg.tiles(lengths[b]):
        page = pages[b, j // size]
        score = kg.sum(q[b, h, d] * keys[page, j % size, d], over=d)
        top = kg.maximum(peak, kg.max(score, over=j))
        weight, decay = kg.exp(score - top), kg.exp(peak - top)
        total, peak = total * decay + kg.sum(weight, over=j), top
        acc = acc * decay + kg.sum(weight * values[page, j % size, e], over=j)
    return (acc / total).order(b, h, e)


@kg.kernel
def advantages(rewards, done, discount):
    """A scan from the end, which each `done` restarts."""
    b, t = kg.axes(2)
    back = rewards.shape[1] - 1 - t
    step = kg.where(done[b, back], 0.0, discount), rewards[b, back] + 0 * rewards[b, t]
    out = kg.empty(rewards.shape, kg.f32)
    out[b, back] = kg.scan(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), step, over=t)[1]
    return out


@kg.kernel
def four_bit_linear(x, packed, scales):
    m, n, k = kg.axes(3)
    weight = ((packed[n, k // 2] >> (4 * (k % 2))) & 15).astype(kg.i32) - 8
    return kg.sum(x[m, k] * (weight * scales[n, k // 16]).astype(kg.bf16), over=k).astype(kg.f32).order(m, n)


# Linear algebra


@kg.kernel
def cholesky(a):
    """In place, for a batch of matrices."""
    b, i, j = kg.axes(3)
    for column in range(a.shape[1]):
        known = 0.0
        for k in kg.tiles(column):
            known += kg.sum(a[b, i, k] * a[b, column, k], over=k)
        rest = (a[b, i, column] - known).order(b, i)
        a[b, i, column] = kg.where(i >= column, rest[b, i] * kg.rsqrt(rest[b, column]), 0)
    return kg.sum(2 * kg.log(a[b, j, j]), over=j).order(b)


@kg.kernel
def solve(system):
    """Gauss-Jordan elimination with row pivots, on a matrix with its right-hand side as the last column."""
    i, j = kg.axes(2)
    for k in range(system.shape[0]):
        pivot = kg.argmax(kg.where(i >= k, kg.abs(system[i, k]), -1), over=i)
        upper, lower = system[k, j], system[pivot, j] / system[pivot, k]
        system[pivot, j] = upper
        system[k, j] = lower
        system[i, j] -= kg.where(i == k, 0, system[i, k] * lower)
    return system[i, -1].order(i)


@kg.kernel
def conjugate_gradients(a, b, rounds):
    i, j = kg.axes(2)
    x, residual, direction = 0.0, b[i], b[i].order(i)
    norm = kg.sum(residual**2, over=i)
    for _ in range(rounds):
        image = kg.sum(a[i, j] * direction[j], over=j)
        step = norm / kg.sum(direction[i] * image, over=i)
        x, residual = x + step * direction[i], residual - step * image
        last, norm = norm, kg.sum(residual**2, over=i)
        direction[i] = residual + norm / last * direction[i]
    return x.order(i)


@kg.kernel
def tridiagonal(below, diagonal, above, x):
    """The Thomas algorithm, one system a column, in place."""
    (s,) = kg.axes(1)
    ratios = kg.empty(x.shape, kg.f32)
    ratio, value = 0.0, 0.0
    for i in range(x.shape[0]):
        pivot = diagonal[i, s] - below[i, s] * ratio
        ratio, value = above[i, s] / pivot, (x[i, s] - below[i, s] * value) / pivot
        ratios[i, s] = ratio
        x[i, s] = value
    for i in range(x.shape[0] - 2, -1, -1):
        x[i, s] -= ratios[i, s] * x[i + 1, s]


@kg.kernel
def fourier(x, *, levels):
    """Stockham's FFT on rows of (real, imaginary) pairs, in place."""
    (r,), i = kg.axes(1), kg.arange(x.shape[1] // 2)
    for level in range(levels):
        span = 1 << level
        angle = -kg.pi * (i % span) / span
        a, b = x[r, i, 0], x[r, i, 1]
        c, d = x[r, i + x.shape[1] // 2, 0], x[r, i + x.shape[1] // 2, 1]
        c, d = c * kg.cos(angle) - d * kg.sin(angle), c * kg.sin(angle) + d * kg.cos(angle)
        for offset, sign in ((0, 1), (span, -1)):
            x[r, 2 * i - i % span + offset, 0] = a + sign * c
            x[r, 2 * i - i % span + offset, 1] = b + sign * d


@kg.kernel
def correlation(x):
    n, i, j = kg.axes(3)

    def standard(column):
        centred = x[n, column] - kg.mean(x[n, column], over=n)
        return centred * kg.rsqrt(kg.sum(centred**2, over=n))

    return kg.sum(standard(i) * standard(j), over=n).order(i, j)


# Dynamic programming


@kg.kernel
def knapsack(weights, values, *, capacity):
    room = kg.arange(capacity + 1)
    best = kg.zeros((capacity + 1,), kg.i32)
    for item in range(weights.shape[0]):
        best[room] = kg.maximum(best[room], best.get(room - weights[item], fill=-(2**30)) + values[item])
    return best


@kg.kernel
def all_distances(d, squarings):
    i, j, k = kg.axes(3)
    for _ in range(squarings):
        d[i, j] = kg.min(d[i, k] + d[k, j], over=k)


@kg.kernel
def time_warp(a, b):
    """Dynamic time warping, by anti-diagonals."""
    (i,) = kg.axes(1)
    table = kg.zeros((a.shape[0], b.shape[0]), kg.f32)
    for diagonal in range(a.shape[0] + b.shape[0] - 1):
        j = diagonal - i
        up, left, corner = [table.get(i - di, j - dj, fill=kg.inf) for di, dj in ((1, 0), (0, 1), (1, 1))]
        before = kg.where(diagonal == 0, 0, kg.minimum(kg.minimum(up, left), corner))
        kg.scatter(table, (i, j), before + kg.abs(a[i] - b.get(j, fill=0)), where=(j >= 0) & (j < b.shape[0]))
    return table[-1, -1]


@kg.kernel
def best_stretch(x):
    """The largest sum of consecutive values, and the deepest fall of a running product from its peak."""
    (i,) = kg.axes(1)
    running, wealth = kg.cumsum(x[i], over=i), kg.cumprod(1 + x[i] / 4096, over=i)
    lowest = -kg.cummax(x[i] - running, over=i)
    return kg.max(running - lowest, over=i), kg.min(wealth / kg.cummax(wealth, over=i), over=i)


# Geometry


@kg.kernel
def inside_polygon(points, corners):
    p, e = kg.axes(2)
    following = (e + 1) % corners.shape[0]
    x0, y0, x1, y1 = corners[e, 0], corners[e, 1], corners[following, 0], corners[following, 1]
    crosses = (y0 > points[p, 1]) != (y1 > points[p, 1])
    crosses &= points[p, 0] < x0 + (x1 - x0) * (points[p, 1] - y0) / (y1 - y0)
    return (kg.sum(crosses, over=e) % 2 == 1).order(p), kg.sum(x0 * y1 - x1 * y0, over=e) / 2


@kg.kernel
def k_means(points, centres, rounds):
    p, c, d = kg.axes(3)
    for _ in range(rounds):
        nearest = kg.argmin(kg.sum((points[p, d] - centres[c, d]) ** 2, over=d), over=c)
        sums, counts = kg.zeros(centres.shape, kg.f32), kg.zeros((centres.shape[0],), kg.i32)
        sums[nearest, d] += points[p, d]
        counts[nearest] += 1
        kg.scatter(centres, (c, d), sums[c, d] / counts[c], where=counts[c] > 0)


@kg.kernel
def farthest_points(points, *, count):
    b, p, d = kg.axes(3)
    chosen = kg.empty((points.shape[0], count), kg.i32)
    distance, last = kg.inf, 0
    for n in range(count):
        chosen[b, n] = last
        distance = kg.minimum(distance, kg.sum((points[b, p, d] - points[b, last, d]) ** 2, over=d))
        last = kg.argmax(distance, over=p)
    return chosen


@kg.kernel
def splat(points, *, side):
    """A depth buffer, and each pixel's bearing from the centre where something was drawn."""
    (p,), y, x = kg.axes(1), kg.arange(side), kg.arange(side)
    depth = kg.cast(kg.inf, kg.f32).order(y, x)
    row, column = [kg.floor(points[p, d]).astype(kg.i32) for d in (0, 1)]
    seen = (row >= 0) & (row < side) & (column >= 0) & (column < side)
    kg.scatter(depth, (row, column), points[p, 2], op="min", where=seen)
    return depth, kg.where(kg.isfinite(depth[y, x]), kg.atan2(y - side / 2, x - side / 2 + 0.5), 0).order(y, x)


@kg.kernel
def suppress(boxes, limit):
    """Non-maximum suppression of boxes sorted by score."""
    i, d = kg.arange(boxes.shape[0]), kg.arange(2)
    keep = kg.cast(True, kg.bool).order(i)
    for best in range(boxes.shape[0]):
        sides = kg.minimum(boxes[i, d + 2], boxes[best, d + 2]) - kg.maximum(boxes[i, d], boxes[best, d])
        keep[i] = keep[i] & ~(keep[best] & (i > best) & (kg.prod(kg.maximum(sides, 0), over=d) > limit))
    return keep
