"""Genomics and evolution."""

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import below, f16, f32, offsets, uniform
from benchmarks.fields import field_table

CASES = field_table()


@kg.kernel
def kmer_counts(bases, *, k=8):
    i, t = kg.arange(bases.shape[0] - k + 1), kg.arange(k)
    counts = kg.zeros(4**k, kg.i32)
    counts[kg.sum(bases[i + t].astype(kg.i32) << 2 * t, over=t)] += 1
    return counts


@CASES.peer_of(
    "counts of a genome's 8-mers", kmer_counts, lambda n=2**25: [below(4, n, dtype=np.uint8)], small={"n": 40}
)
def _(bases):
    codes = (bases.unfold(0, 8, 1).int() << 2 * torch.arange(8, device=bases.device)).sum(1)
    counts = torch.zeros(4**8, dtype=torch.int32, device=bases.device)
    return counts.index_add_(0, codes, torch.ones_like(codes, dtype=torch.int32))


@kg.kernel
def best_motif_score(bases, weights):
    read, motif, t = kg.axes(3)
    start = kg.arange(bases.shape[1] - weights.shape[1] + 1)
    return kg.max(kg.sum(weights[motif, t, bases[read, start + t]], over=t), over=start).order(read, motif)


@CASES.peer_of(
    "scanning reads for motifs",
    best_motif_score,
    lambda reads=8192, length=150, motifs=64: [below(4, reads, length, dtype=np.uint8), f32(motifs, 12, 4)],
    small={"reads": 3, "length": 20, "motifs": 5},
)
def _(bases, weights):
    return functional.conv1d(functional.one_hot(bases.long(), 4).float().mT, weights.mT).amax(2)


@kg.kernel
def allele_frequencies(packed):
    variant, person = kg.arange(packed.shape[0]), kg.arange(4 * packed.shape[1])
    genotype = packed[variant, person // 4] >> person % 4 * 2 & 3
    is_called = genotype != 3
    return (kg.sum(genotype * is_called, over=person) / (2 * kg.sum(is_called, over=person) + 1)).order(variant)


@CASES.peer_of(
    "allele frequencies from 2-bit genotypes",
    allele_frequencies,
    lambda variants=50_000, fours=2500: [below(256, variants, fours, dtype=np.uint8)],
    small={"variants": 3, "fours": 7},
)
def _(packed):
    genotype = packed[..., None] >> 2 * torch.arange(4, device=packed.device, dtype=torch.uint8) & 3
    return (genotype * (genotype != 3)).sum((1, 2)) / (2 * (genotype != 3).sum((1, 2)) + 1)


@kg.kernel
def edit_distances(reads, barcodes):
    (pair,) = kg.axes(1)
    length = barcodes.shape[1]
    j = kg.arange(length + 1)
    row = kg.empty((reads.shape[0], length + 1), kg.i32)
    row[pair, j] = j
    for i in range(reads.shape[1]):
        diagonal = row[pair, 0]
        row[pair, 0] = i + 1
        for k in range(length):
            above = row[pair, k + 1]
            changed = diagonal + kg.where(reads[pair, i] == barcodes[pair, k], 0, 1)
            row[pair, k + 1] = kg.minimum(changed, kg.minimum(above, row[pair, k]) + 1)
            diagonal = above
    return row[pair, length].order(pair)


@CASES.peer_of(
    "edit distances of DNA barcodes",
    edit_distances,
    lambda n=200_000, length=12: [below(4, n, length, dtype=np.uint8), below(4, n, length + 2, dtype=np.uint8)],
    small={"n": 5, "length": 4},
)
def _(reads, barcodes):
    j = torch.arange(barcodes.shape[1] + 1, device=reads.device, dtype=torch.int32)[:, None]
    row = j.expand(-1, len(reads))
    for base in reads.T:
        row = torch.cat([row[:1] + 1, torch.minimum(row[:-1] + (base != barcodes.T), row[1:] + 1)])
        row = (row - j).cummin(0).values + j
    return row[-1]


@kg.kernel
def common_ancestors(parents, pairs):
    (pair,) = kg.axes(1)
    a, b = pairs[pair, 0], pairs[pair, 1]
    while a != b:
        a, b = kg.minimum(a, b), parents[kg.maximum(a, b)]
    return a.order(pair)


@CASES.peer_of(
    "common ancestors in a taxonomy",
    common_ancestors,
    lambda n=10**7, taxa=2_000_003: [np.arange(-1, taxa - 1, dtype=np.int32).clip(0) // 8, below(taxa, n, 2)],
    small={"n": 20, "taxa": 100},
)
def _(parents, pairs):
    a, b = pairs.unbind(1)
    for _ in range(14):  # The tree is seven levels deep, and one of the two climbs at a time.
        a, b = a.minimum(b), torch.where(a == b, b, parents[a.maximum(b)])
    return a


@kg.kernel
def read_depths(starts, lengths, reference):
    (read,) = kg.axes(1)
    base = kg.arange(reference.shape[0])
    changes = kg.zeros(reference.shape[0] + 1, kg.i32)
    changes[starts[read]] += 1
    changes[kg.minimum(starts[read] + lengths[read], reference.shape[0])] -= 1
    return kg.where(reference[base] == 4, 0, kg.cumsum(changes[base], over=base)).order(base)


@CASES.peer_of(
    "depth of reads along a chromosome",
    read_depths,
    lambda reads=9 * 10**6, bases=46_709_983: [
        np.sort(np.random.default_rng(0).integers(0, bases, reads, np.int32)),
        below(300, reads),
        below(5, bases, dtype=np.uint8),
    ],
    small={"reads": 30, "bases": 400},
)
def _(starts, lengths, reference):
    ends, ones = (starts + lengths).clamp(max=len(reference)), torch.ones_like(starts)
    changes = starts.new_zeros(len(reference) + 1).index_add(0, starts, ones).index_add(0, ends, -ones)
    return torch.where(reference == 4, 0, changes[:-1].cumsum(0, dtype=torch.int32))


@kg.kernel
def diagonal_means(contacts):
    sample, i, distance = (kg.arange(extent) for extent in contacts.shape)
    total = kg.sum(contacts.get(sample, i, i + distance, fill=0), over=i)
    return (total / (contacts.shape[1] - distance)).order(sample, distance)


@CASES.peer_of(
    "a genome's contacts by distance",
    diagonal_means,
    lambda samples=3, n=4981: [f32(samples, n, n)],
    small={"samples": 2, "n": 7},
)
def _(contacts):
    samples, n, _ = contacts.shape
    sheared = functional.pad(contacts.triu().flatten(1), (0, n)).view(samples, n, n + 1)
    return sheared.sum(1)[:, :n] / (n - torch.arange(n, device=contacts.device))


@kg.kernel
def prune_branches(left, right, changes):
    """Felsenstein's likelihoods at a node from those at its children, and the logarithm of each site's scale."""
    site, rate, parent, child = kg.axes(4)
    a, b = (
        kg.sum(changes[side, rate, parent, child] * below[site, rate, child], over=child)
        for side, below in enumerate((left, right))
    )
    scale = kg.max(a * b, over=(rate, parent))
    return (a * b / scale).order(site, rate, parent), kg.log(scale).order(site)


@CASES.peer_of(
    "likelihoods at a node of a phylogeny",
    prune_branches,
    lambda sites=2_500_000: [uniform(0, 1, sites, 4, 4), uniform(0.01, 1, sites, 4, 4), uniform(0, 0.5, 2, 4, 4, 4)],
    small={"sites": 5},
)
def _(left, right, changes):
    both = (changes[0] * left[:, :, None]).sum(3) * (changes[1] * right[:, :, None]).sum(3)
    scale = both.amax((1, 2))
    return both / scale[:, None, None], scale.log()


@kg.kernel
def linkage_scores(genotypes):
    """Each variant's squared correlations with those of its block, summed. The genotypes are standardised."""
    block, variant, other, person = kg.axes(4)
    r = kg.mean(genotypes[block, variant, person] * genotypes[block, other, person], over=person)
    return kg.sum(r**2 - (1 - r**2) / (genotypes.shape[2] - 2), over=other).astype(kg.f16).order(block, variant)


@CASES.peer_of(
    "scores of linkage disequilibrium, f16",
    linkage_scores,
    lambda blocks=20, variants=2000, people=2504: [f16(blocks, variants, people)],
    needs_matrices=True,
    small={"blocks": 2, "variants": 4, "people": 9},
)
def _(genotypes):
    people = genotypes.shape[2]
    squares = ((genotypes @ genotypes.mT).float() / people).square()
    return (squares - (1 - squares) / (people - 2)).sum(2).half()


@kg.kernel
def genotype_likelihoods(starts, bases, qualities, alleles):
    """Phred-scaled likelihoods of 0, 1 and 2 copies of each site's second allele, from the reads piled on it."""
    site, copies = kg.arange(starts.shape[0] - 1), kg.arange(3)
    total = 0.0
    for read in kg.tiles(starts[site], starts[site + 1]):
        wrong = 10 ** (qualities[read] / -10)
        first, second = (kg.where(bases[read] == alleles[site, k], 1 - wrong, wrong / 3) for k in range(2))
        total += kg.sum(kg.log10(first * (1 - copies / 2) + second * copies / 2), over=read)
    return (10 * (kg.max(total, over=copies) - total)).order(site, copies)


def pileups(sites: int, depth: int) -> list:
    starts = offsets(np.random.default_rng(0).negative_binomial(8, 8 / (8 + depth), sites))
    reads = int(starts[-1])
    alleles = (uniform(0, 4, sites, 1).astype(np.uint8) + np.uint8([0, 2])) % 4
    return [starts, below(4, reads, dtype=np.uint8), uniform(10, 41, reads).astype(np.uint8), alleles]


@CASES.peer_of(
    "genotypes' likelihoods from piles of reads",
    genotype_likelihoods,
    lambda sites=400_000, depth=30: pileups(sites, depth),
    small={"sites": 5, "depth": 6},
)
def _(starts, bases, qualities, alleles):
    site = torch.repeat_interleave(starts.diff(), output_size=len(bases))
    wrong, share = 10 ** (qualities[:, None] / -10), torch.arange(3, device=bases.device) / 2
    first, second = torch.where(bases[:, None] == alleles[site], 1 - wrong, wrong / 3).split(1, 1)
    total = wrong.new_zeros(len(alleles), 3).index_add_(0, site, (first * (1 - share) + second * share).log10())
    return 10 * (total.amax(1, keepdim=True) - total)


@kg.kernel
def column_entropies(counts):
    n, k, t = kg.axes(3)
    p = counts[n, k, t] / kg.sum(counts[n, k, t], over=k)
    return (-kg.sum(p * kg.log(p), over=k)).order(n, t)


@CASES.peer_of(
    "entropies of an alignment's columns",
    column_entropies,
    lambda n=300, k=21, t=9001: [uniform(0.1, 5, n, k, t)],
    small={"n": 3, "k": 5, "t": 7},
)
def _(counts):
    p = counts / counts.sum(1, keepdim=True)
    return -(p * p.log()).sum(1)
