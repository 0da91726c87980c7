"""Text, error correction and cryptography."""

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import below, f32, offsets, uniform
from benchmarks.fields import field_table

CASES = field_table()


@kg.kernel
def check_parity(beliefs, members):
    word, (check, k) = kg.arange(beliefs.shape[0]), kg.axes(2)
    belief = beliefs[word, members[check, k]]
    return (kg.prod(kg.sign(belief), over=k) * kg.min(kg.abs(belief), over=k)).order(word, check)


@CASES.peer_of(
    "parity checks of an LDPC decoder",
    check_parity,
    lambda words=8192, bits=4096: [f32(words, bits), below(bits, bits // 2, 6)],
    small={"words": 3, "bits": 10},
)
def _(beliefs, members):
    belief = beliefs[:, members]
    return belief.sign().prod(2) * belief.abs().amin(2)


@kg.kernel
def parity_shards(shards, coefficients, products):
    parity, shard, i = kg.axes(3)
    terms = products[coefficients[parity, shard], shards[shard, i]]
    return kg.reduce(lambda a, b: a ^ b, terms, over=shard, initial=0).astype(kg.u8).order(parity, i)


@CASES.peer_of(
    "Reed-Solomon parity shards",
    parity_shards,
    lambda n=2**23, shards=10: [below(256, *shape, dtype=np.uint8) for shape in [(shards, n), (4, shards), (256, 256)]],
    small={"n": 9, "shards": 3},
)
def _(shards, coefficients, products):
    parity = 0
    for column, shard in zip(coefficients.T, shards, strict=True):
        parity = parity ^ products[column.int()[:, None], shard.int()]
    return parity


@kg.kernel
def nesting_depths(text):
    (i,) = kg.axes(1)
    quoted = kg.cumsum(text[i] == ord('"'), over=i) % 2 == 1
    step = kg.where(text[i] == ord("{"), 1, 0) - kg.where(text[i] == ord("}"), 1, 0)
    return kg.cumsum(kg.where(quoted, 0, step), over=i).order(i)


@CASES.peer_of(
    "depths of nesting in JSON", nesting_depths, lambda n=50_000_017: [below(128, n, dtype=np.uint8)], small={"n": 2000}
)
def _(text):
    quoted = (text == ord('"')).cumsum(0, dtype=torch.int32) % 2 == 1
    step = (text == ord("{")).int() - (text == ord("}")).int()
    return torch.where(quoted, 0, step).cumsum(0, dtype=torch.int32)


@kg.kernel
def checksums(messages, table):
    (message,) = kg.axes(1)
    crc = 0
    for i in range(messages.shape[1]):
        crc = ((crc << 8) ^ table[(crc >> 16) ^ messages[message, i]]) & 0xFFFFFF
    return crc.order(message)


@CASES.peer_of(
    "CRC-24 of aircraft's messages",
    checksums,
    lambda n=2 * 10**7, length=11: [below(256, n, length, dtype=np.uint8), below(2**24, 256)],
    small={"n": 5, "length": 11},
)
def _(messages, table):
    crc = table.new_zeros(len(messages))
    for byte in messages.T:
        crc = ((crc << 8) ^ table[(crc >> 16) ^ byte]) & 0xFFFFFF
    return crc


@kg.kernel
def base64(data, alphabet):
    group, digit = kg.arange(data.shape[0] // 3), kg.arange(4)
    a, b, c = (data[3 * group + i].astype(kg.i32) for i in range(3))
    return alphabet[(a << 16 | b << 8 | c) >> (18 - 6 * digit) & 63].order((group, digit))


@CASES.peer_of(
    "encoding in base 64",
    base64,
    lambda groups=25_000_001: [below(256, 3 * groups, dtype=np.uint8), below(128, 64, dtype=np.uint8)],
    small={"groups": 7},
)
def _(data, alphabet):
    a, b, c = data.view(-1, 3).int().unbind(1)
    shifts = 18 - 6 * torch.arange(4, device=data.device, dtype=torch.int32)
    return alphabet[(a << 16 | b << 8 | c)[:, None] >> shifts & 63].flatten()


@kg.kernel
def code_points(text):
    """The character that starts at each byte, or -1."""
    (i,) = kg.axes(1)
    lead = text[i].astype(kg.i32)

    def tail(k):
        return text.get(i + k, fill=0).astype(kg.i32) & 63

    if lead < 0x80:
        code = lead
    elif lead < 0xC0:
        code = -1
    elif lead < 0xE0:
        code = (lead & 31) << 6 | tail(1)
    elif lead < 0xF0:
        code = (lead & 15) << 12 | tail(1) << 6 | tail(2)
    else:
        code = (lead & 7) << 18 | tail(1) << 12 | tail(2) << 6 | tail(3)
    return code.order(i)


def mixed_text(size: int) -> np.ndarray:
    """Mostly ASCII, with some Cyrillic, Chinese and emoji."""
    rng = np.random.default_rng(0)
    codes = rng.choice([0x30, 0x410, 0x4E00, 0x1F600], 100_003, p=[0.7, 0.15, 0.1, 0.05]) + rng.integers(0, 64, 100_003)
    return np.resize(np.frombuffer("".join(map(chr, codes)).encode(), np.uint8), size)


@CASES.peer_of("decoding UTF-8", code_points, lambda n=60_000_001: [mixed_text(n)], small={"n": 90})
def _(text):
    lead, tails = text.int(), functional.pad(text, (0, 3)) & 63
    code = torch.where(lead < 0xE0, lead & 31, torch.where(lead < 0xF0, lead & 15, lead & 7))
    for k, least in enumerate((0xC0, 0xE0, 0xF0), 1):
        code = torch.where(lead >= least, code << 6 | tails[k : k + len(text)], code)
    return torch.where(lead < 0x80, lead, torch.where(lead < 0xC0, -1, code))


KYBER_PRIME = 3329


@kg.kernel
def kyber_products(matrices, secrets, roots):
    """A matrix of transformed polynomials times a vector. Each pair of coefficients is taken modulo `x^2 - root`."""
    key, row, column, pair, part = kg.axes(5)
    a0, a1 = (matrices[key, row, column, pair, k].astype(kg.i32) for k in range(2))
    b0, b1 = (secrets[key, column, pair, k].astype(kg.i32) for k in range(2))
    product = kg.stack((a0 * b0 + a1 * b1 % KYBER_PRIME * roots[pair], a0 * b1 + a1 * b0), part)
    return (kg.sum(product, over=column) % KYBER_PRIME).order(key, row, pair, part)


@CASES.peer_of(
    "products of Kyber's polynomials",
    kyber_products,
    lambda keys=40_000: [
        below(KYBER_PRIME, keys, 3, 3, 128, 2, dtype=np.int16),
        below(KYBER_PRIME, keys, 3, 128, 2, dtype=np.int16),
        below(KYBER_PRIME, 128),
    ],
    small={"keys": 2},
)
def _(matrices, secrets, roots):
    (a0, a1), (b0, b1) = matrices.int().unbind(4), secrets[:, None].int().unbind(4)
    parts = a0 * b0 + a1 * b1 % KYBER_PRIME * roots, a0 * b1 + a1 * b0
    return torch.stack([part.sum(2, dtype=torch.int32) for part in parts], 3) % KYBER_PRIME


@kg.kernel
def add_big_numbers(a, b):
    """The limbs have 30 bits, and the lowest is first. Each makes a carry, passes one on, or stops it."""
    n, limb = kg.axes(2)
    total = a[n, limb] + b[n, limb]
    below_it = a.get(n, limb - 1, fill=0) + b.get(n, limb - 1, fill=0)
    carry, _ = kg.scan(
        lambda low, high: (high[0] | high[1] & low[0], low[1] & high[1]),
        (below_it >= 2**30, below_it == 2**30 - 1),
        over=limb,
    )
    return (total + carry.astype(kg.i32) & 2**30 - 1).order(n, limb)


def addends(n: int, limbs: int) -> list[np.ndarray]:
    """A quarter of the limbs pass a carry on."""
    a, b = (each.draw(np.random.default_rng(seed)) for seed, each in enumerate([below(2**30, n, limbs)] * 2))
    return [a, np.where(b % 4 == 0, 2**30 - 1 - a, b)]


@CASES.peer_of(
    "sums of 4096-bit numbers",
    add_big_numbers,
    lambda n=200_000, limbs=137: addends(n, limbs),
    small={"n": 3, "limbs": 21},
)
def _(a, b):
    total, limb = a + b, torch.arange(a.shape[1], device=a.device, dtype=torch.int32)
    deciding = torch.where(total == 2**30 - 1, 0, 2 * limb + (total >> 30)).cummax(1).values
    return total + functional.pad(deciding[:, :-1] & 1, (1, 0)) & 2**30 - 1


@kg.kernel
def internet_checksums(packets, lengths):
    """The ones' complement of the sum of each packet's big-endian words. `lengths` counts words."""
    (packet,) = kg.axes(1)
    total = 0
    for word in kg.tiles(lengths[packet]):
        total += kg.sum(packets[packet, 2 * word].astype(kg.i32) * 256 + packets[packet, 2 * word + 1], over=word)
    for _ in range(2):
        total = (total & 0xFFFF) + (total >> 16)
    return (total ^ 0xFFFF).order(packet)


@CASES.peer_of(
    "checksums of packets",
    internet_checksums,
    lambda n=200_000, words=750: [below(256, n, 2 * words, dtype=np.uint8), below(words + 1, n)],
    small={"n": 5, "words": 13},
)
def _(packets, lengths):
    words = packets[:, ::2].int() * 256 + packets[:, 1::2]
    total = (words * (torch.arange(words.shape[1], device=words.device) < lengths[:, None])).sum(1, dtype=torch.int32)
    for _ in range(2):
        total = (total & 0xFFFF) + (total >> 16)
    return total ^ 0xFFFF


@kg.kernel
def parse_cents(text, starts):
    """Reads a column of strings such as -12.50 as whole numbers, passing over the point."""
    row = kg.arange(starts.shape[0] - 1)
    value, sign = 0, 1
    for at in range(starts[row], starts[row + 1]):
        if text[at] == ord("-"):
            sign = -1
        elif text[at] != ord("."):
            value = 10 * value + text[at] - ord("0")
    return (sign * value).order(row)


def amounts(n: int) -> list[np.ndarray]:
    """Strings of five to eight characters, of which one in four has a sign."""
    starts = offsets(uniform(5, 8.99, n).astype(np.int32))
    text = below(10, int(starts[-1]), dtype=np.uint8).draw(np.random.default_rng(0)) + ord("0")
    text[starts[1:] - 3] = ord(".")
    text[starts[:-1][uniform(0, 1, n) < 0.25]] = ord("-")
    return [text, starts]


@CASES.peer_of("parsing amounts of money", parse_cents, lambda n=2 * 10**7: amounts(n), small={"n": 13})
def _(text, starts):
    first, ends = starts[:-1], starts[1:]
    value = torch.zeros_like(first)
    for k in range(8):
        digit = text[(first + k).clamp(max=len(text) - 1)].int() - ord("0")
        value = torch.where((first + k < ends) & (digit >= 0), 10 * value + digit, value)
    return torch.where(text[first] == ord("-"), -value, value)
