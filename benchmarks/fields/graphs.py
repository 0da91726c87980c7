"""Graphs and games."""

import numpy as np
import torch

import kgen as kg
from benchmarks.case import below, f16, f32, offsets, uniform
from benchmarks.fields import field_table
from benchmarks.formulas import sparse_rows

CASES = field_table()


_NEIGHBOURHOOD = tuple((dy, dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1))


@kg.kernel
def life(board):
    h, w = board.shape
    y, x, r, s = kg.arange(h), kg.arange(w), kg.arange(3), kg.arange(3)
    count = kg.sum(board[(y + r - 1) % h, (x + s - 1) % w], over=(r, s)) - board[y, x]
    return ((count == 3) | ((count == 2) & (board[y, x] == 1))).astype(kg.u8).order(y, x)


@CASES.peer_of("Game of Life on a torus", life, lambda n=16384: [below(2, n, n, dtype=np.uint8)], small={"n": 9})
def _(board):
    count = sum(board.roll(step, (0, 1)) for step in _NEIGHBOURHOOD) - board
    return ((count == 3) | ((count == 2) & (board == 1))).to(torch.uint8)


@kg.kernel
def gather_messages(x, source, target, weight):
    e, d = kg.axes(2)
    out = kg.zeros(x.shape, x.dtype)
    out[target[e], d] += weight[e] * x[source[e], d]
    return out


@CASES.peer_of(
    "messages along a graph's edges",
    gather_messages,
    lambda n=200_000, d=64: [f32(n, d), below(n, 10 * n), below(n - 1, 10 * n), f32(10 * n)],
    small={"n": 9, "d": 5},
)
def _(x, source, target, weight):
    return torch.zeros_like(x).index_add_(0, target, weight[:, None] * x[source])


@kg.kernel
def edge_scores(x, source, target):
    e, d = kg.axes(2)
    return kg.sigmoid(kg.sum(x[source[e], d] * x[target[e], d], over=d) / 8).order(e)


@CASES.peer_of(
    "dot products along edges",
    edge_scores,
    lambda n=200_000, d=96: [f32(n, d), below(n, 10 * n), below(n - 1, 10 * n)],
    small={"n": 9, "d": 5},
)
def _(x, source, target):
    return torch.sigmoid((x[source] * x[target]).sum(1) / 8)


@kg.kernel
def shortest_paths_step(d):
    i, j, k = kg.axes(3)
    return kg.min(d[i, k] + d[k, j], over=k).order(i, j)


@CASES.peer_of("min-plus product", shortest_paths_step, lambda n=1024: [f32(n, n)], small={"n": 20})
def _(d):
    return (d[:, :, None] + d[None]).amin(1)


@kg.kernel
def sparse_times_dense(starts, columns, values, x):
    row, (d,) = kg.arange(starts.shape[0] - 1), kg.axes(1)
    total = 0.0
    for j in range(starts[row], starts[row + 1]):
        total += values[j] * x[columns[j], d]
    return total.order(row, d)


@CASES.peer_of(
    "CSR times a matrix, as a loop",
    sparse_times_dense,
    lambda n=200_000, d=64: [*sparse_rows(np.random.default_rng(0).geometric(1 / 16, n), 200_000), f32(200_000, d)],
    small={"n": 9, "d": 3},
)
@torch.compiler.disable
def _(starts, columns, values, x):
    return torch.sparse_csr_tensor(starts, columns, values, (len(starts) - 1, len(x)), check_invariants=False) @ x


@kg.kernel
def segment_softmax(scores, starts):
    row, out = kg.arange(starts.shape[0] - 1), kg.empty(scores.shape, scores.dtype)
    total = 0.0
    for j in kg.tiles(starts[row], starts[row + 1]):
        total += kg.sum(kg.exp(scores[j]), over=j)
    for j in kg.tiles(starts[row], starts[row + 1]):
        out[j] = kg.exp(scores[j]) / total
    return out


def _segments(n=10**6):
    starts = offsets(np.random.default_rng(0).geometric(1 / 20, n))
    return [f32(int(starts[-1])), starts]


@CASES.peer_of("softmax within segments", segment_softmax, _segments, small={"n": 5})
def _(scores, starts):
    row = torch.repeat_interleave(starts.diff(), output_size=len(scores))
    return scores.exp() / scores.new_zeros(len(starts) - 1).index_add_(0, row, scores.exp())[row]


@kg.kernel
def tour_lengths(tours, distances):
    tour, stop = kg.axes(2)
    return kg.sum(distances[tours[tour, stop], tours.get(tour, stop + 1, mode="wrap")], over=stop).order(tour)


@CASES.peer_of(
    "lengths of a salesman's tours",
    tour_lengths,
    lambda tours=100_000, cities=200: [below(cities, tours, cities, dtype=np.int16), f32(cities, cities)],
    small={"tours": 3, "cities": 7},
)
def _(tours, distances):
    return distances[tours.long(), tours.roll(-1, 1).long()].sum(1)


@kg.kernel
def scores_of_boards(boards, features, hidden):
    board, piece, unit = kg.axes(3)
    summed = kg.sum(features[boards[board, piece], unit], over=piece)
    return kg.sum(kg.clip(summed, 0, 1) ** 2 * hidden[unit], over=unit).order(board)


@CASES.peer_of(
    "evaluating chess positions, f16",
    scores_of_boards,
    lambda n=50_000, units=256: [below(40_960, n, 30), f16(40_960, units, scale=0.1), f32(units)],
    small={"n": 3, "units": 5},
)
def _(boards, features, hidden):
    return (features[boards].float().sum(1).clamp(0, 1) ** 2 * hidden).sum(1)


@kg.kernel
def random_walks(starts, neighbours, dice):
    (walk,) = kg.axes(1)
    path = kg.empty(dice.shape, kg.i32)
    node = walk % (starts.shape[0] - 1)
    for step in range(dice.shape[1]):
        node = neighbours[starts[node] + dice[walk, step] % (starts[node + 1] - starts[node])]
        path[walk, step] = node
    return path


def graph(nodes: int) -> list[np.ndarray]:
    """Where each node's neighbours start, and the neighbours. Every node has at least one."""
    rng = np.random.default_rng(0)
    starts = offsets(rng.geometric(1 / 14, nodes))
    return [starts, rng.integers(0, nodes, starts[-1], np.int32)]


@CASES.peer_of(
    "random walks on a graph",
    random_walks,
    lambda walks=10**6, nodes=169_343, steps=12: [*graph(nodes), below(2**30, walks, steps)],
    small={"walks": 9, "nodes": 7, "steps": 10},
)
def _(starts, neighbours, dice):
    node, path = torch.arange(len(dice), device=dice.device) % (len(starts) - 1), []
    for throw in dice.T:
        node = neighbours[starts[node] + throw % (starts[node + 1] - starts[node])]
        path.append(node)
    return torch.stack(path, 1)


FAR = 2**30


@kg.kernel
def relax_frontier(starts, neighbours, lengths, distances, changed):
    node = kg.arange(starts.shape[0] - 1)
    shorter = distances[node].order(node)
    if changed[node]:
        for edge in range(starts[node], starts[node + 1]):
            kg.scatter(shorter, neighbours[edge], distances[node] + lengths[edge], op="min")
    return shorter


def frontier(nodes: int) -> list:
    starts, neighbours = graph(nodes)
    return [starts, neighbours, below(100, len(neighbours)), below(1000, nodes), uniform(0, 1, nodes) < 0.25]


@CASES.peer_of(
    "relaxing a frontier of shortest paths",
    relax_frontier,
    lambda nodes=1_632_803: frontier(nodes),
    small={"nodes": 20},
)
def _(starts, neighbours, lengths, distances, changed):
    source = torch.repeat_interleave(starts.diff(), output_size=len(neighbours))
    offers = torch.where(changed, distances, FAR)[source] + lengths
    return distances.scatter_reduce(0, neighbours.long(), offers, "amin")


@kg.kernel
def slide_tiles(boards):
    """A move to the left in the game 2048. A cell holds its tile's exponent, or 0."""
    game, row = kg.axes(2)
    moved = kg.zeros(boards.shape, kg.i32)
    filled, last = 0, 0
    for column in range(4):
        tile = boards[game, row, column].astype(kg.i32)
        if tile == 0:
            continue
        if tile == last:
            moved[game, row, filled - 1] = tile + 1
            last = 0
        else:
            moved[game, row, filled] = tile
            filled, last = filled + 1, tile
    return moved


@CASES.peer_of(
    "a move in many games of 2048",
    slide_tiles,
    lambda games=3 * 10**6: [below(5, games, 4, 4, dtype=np.uint8)],
    small={"games": 9},
)
def _(boards):
    cell = torch.arange(4, device=boards.device, dtype=torch.uint8)
    moved, filled, last = torch.zeros_like(boards), torch.zeros_like(boards[..., :1]), 0
    for tile in boards.split(1, 2):
        merges = (tile > 0) & (tile == last)
        filled = filled + ((tile > 0) & ~merges)
        moved = torch.where((tile > 0) & (cell + 1 == filled), tile + merges, moved)
        last = torch.where(tile > 0, tile * ~merges, last)
    return moved.int()


@kg.kernel
def next_hops(addresses, trie):
    """A node has an entry for each value of the next byte: a child's number, or the complement of a port's."""
    (packet,) = kg.axes(1)
    entry = 0
    for byte in range(4):
        entry = trie[entry, addresses[packet, byte]]
        if entry < 0:
            break
    return (~entry).order(packet)


def routing_trie(nodes: int) -> np.ndarray:
    """Most routes end at the second or third byte."""
    rng = np.random.default_rng(0)
    trie = ~rng.integers(0, 64, (257 + nodes + nodes // 8 + 1, 256), np.int32)
    edges = (0, 1, 257, 257 + nodes, len(trie))
    for level, share in enumerate((0.9, 0.6, 0.02)):
        entries = trie[edges[level] : edges[level + 1]]
        children = rng.integers(edges[level + 1], edges[level + 2], entries.shape, np.int32)
        np.copyto(entries, children, where=rng.random(entries.shape) < share)
    return trie


@CASES.peer_of(
    "routing packets by their longest prefixes",
    next_hops,
    lambda packets=30 * 10**6, nodes=25_000: [
        np.random.default_rng(1).integers(0, 256, (packets, 4), np.uint8),
        routing_trie(nodes),
    ],
    small={"packets": 200, "nodes": 5},
)
def _(addresses, trie):
    entry = trie[0, addresses[:, 0].int()]
    for byte in addresses.unbind(1)[1:]:
        entry = torch.where(entry < 0, entry, trie[entry.clamp(min=0), byte.int()])
    return ~entry


@kg.kernel
def sudoku_candidates(boards):
    """How many digits each empty cell may still take. An empty cell holds 0."""
    n, y, x = kg.axes(3)
    seen = 0
    for k in range(9):
        seen |= 1 << boards[n, y, k].astype(kg.i32) | 1 << boards[n, k, x].astype(kg.i32)
        seen |= 1 << boards[n, y // 3 * 3 + k // 3, x // 3 * 3 + k % 3].astype(kg.i32)
    return kg.where(boards[n, y, x] == 0, 9 - kg.popcount(seen >> 1), 0).astype(kg.u8).order(n, y, x)


def sudokus(n: int) -> list[np.ndarray]:
    digits = below(27, n, 9, 9, dtype=np.uint8).draw(np.random.default_rng(0))
    return [digits * (digits < 10)]


@CASES.peer_of("candidates in Sudoku boards", sudoku_candidates, lambda n=300_000: sudokus(n), small={"n": 2})
def _(boards):
    has = boards[..., None] == torch.arange(1, 10, device=boards.device)
    in_box = has.view(-1, 3, 3, 3, 3, 9).any(4).any(2).repeat_interleave(3, 1).repeat_interleave(3, 2)
    seen = has.any(2, keepdim=True) | has.any(1, keepdim=True) | in_box
    return (~seen).sum(3, dtype=torch.uint8) * (boards == 0)


@kg.kernel
def skeleton_convolution(x, weights, adjacency):
    """Each of a few graphs over the joints carries its own map of the channels."""
    n, t, joint, other, graph, c, o = kg.axes(7)
    mapped = kg.sum(x[n, t, other, c] * weights[graph, o, c], over=c).astype(kg.f16)
    total = kg.sum(adjacency[graph, joint, other] * mapped, over=(graph, other))
    return kg.maximum(total, 0).astype(kg.f16).order(n, t, joint, o)


@CASES.peer_of(
    "a graph convolution over skeletons, f16",
    skeleton_convolution,
    lambda n=128, t=75, joints=25, c=256: [
        f16(n, t, joints, c),
        f16(3, c, c, scale=0.06),
        f16(3, joints, joints, scale=0.1),
    ],
    needs_matrices=True,
    small={"n": 2, "t": 2, "joints": 3, "c": 5},
)
def _(x, weights, adjacency):
    return torch.einsum("gjk,ntkgo->ntjo", adjacency, torch.einsum("ntkc,goc->ntkgo", x, weights)).relu().contiguous()


@kg.kernel
def relation_scores(entities, relations, heads, kinds):
    """Scores every entity as the tail of each query to a knowledge graph, as DistMult does."""
    query, entity, c = kg.axes(3)
    asked = (entities[heads[query], c] * relations[kinds[query], c]).astype(kg.f16)
    return kg.sigmoid(kg.sum(asked * entities[entity, c], over=c)).astype(kg.f16).order(query, entity)


@CASES.peer_of(
    "links in a knowledge graph, f16",
    relation_scores,
    lambda queries=1024, entities=123_182, c=400: [
        f16(entities, c, scale=0.2),
        f16(37, c),
        below(entities, queries),
        below(37, queries),
    ],
    needs_matrices=True,
    small={"queries": 3, "entities": 7, "c": 5},
)
def _(entities, relations, heads, kinds):
    return (entities[heads] * relations[kinds] @ entities.T).sigmoid()
