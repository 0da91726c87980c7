"""Losses, gradients and optimisers."""

import numpy as np
import torch
from torch.nn import functional

import kgen as kg
from benchmarks.case import below, f16, f32, uniform
from benchmarks.fields import field_table

CASES = field_table()


@kg.kernel
def distillation_loss(student, teacher):
    r, v = kg.axes(2)

    def log_softmax(x):
        shifted = x[r, v] - kg.max(x[r, v], over=v).astype(kg.f32)
        return shifted - kg.log(kg.sum(kg.exp(shifted), over=v))

    wanted = log_softmax(teacher)
    return kg.sum(kg.exp(wanted) * (wanted - log_softmax(student)), over=v).order(r)


@CASES.peer_of(
    "KL divergence of two models' logits, f16",
    distillation_loss,
    lambda n=2048, v=32000: [f16(n, v), f16(n, v, scale=2)],
    small={"n": 3, "v": 50},
)
def _(student, teacher):
    wanted = teacher.float().log_softmax(1)
    return (wanted.exp() * (wanted - student.float().log_softmax(1))).sum(1)


@kg.kernel
def contrastive_loss(images, texts):
    i, j, d = kg.axes(3)
    logits = 10 * kg.sum(images[i, d] * texts[j, d], over=d)
    peak = kg.max(logits, over=j)
    matched = 10 * kg.sum(images[i, d] * texts[i, d], over=d)
    return (peak + kg.log(kg.sum(kg.exp(logits - peak), over=j)) - matched).order(i)


@CASES.peer_of(
    "a contrastive loss, f16",
    contrastive_loss,
    lambda n=8192, d=512: [f16(n, d, scale=0.05)] * 2,
    needs_matrices=True,
    small={"n": 9, "d": 8},
)
def _(images, texts):
    logits = 10 * (images @ texts.T).float()
    return logits.logsumexp(1) - logits.diagonal()


@kg.kernel
def gram_matrices(features):
    n, a, b, y, x = kg.axes(5)
    return kg.mean(features[n, a, y, x] * features[n, b, y, x], over=(y, x)).astype(kg.f16).order(n, a, b)


@CASES.peer_of(
    "Gram matrices for style transfer, f16",
    gram_matrices,
    lambda n=8, channels=256, side=128: [f16(n, channels, side, side)],
    needs_matrices=True,
    small={"n": 2, "channels": 3, "side": 4},
)
def _(features):
    flat = features.flatten(2)
    return flat @ flat.mT / flat.shape[2]


@kg.kernel
def filter_gradient(images, errors):
    n, c, o, y, x = kg.axes(5)
    r, s = kg.arange(3), kg.arange(3)
    near = images.get(n, c, y + r - 1, x + s - 1, fill=0)
    return kg.sum(errors[n, o, y, x] * near, over=(n, y, x)).astype(kg.f16).order(o, c, r, s)


@CASES.peer_of(
    "the gradient of a convolution's filters, f16",
    filter_gradient,
    lambda n=128, c=192, side=35: [f16(n, c, side, side), f16(n, c, side, side, scale=0.01)],
    needs_matrices=True,
    small={"n": 2, "c": 3, "side": 4},
)
def _(images, errors):
    return torch.nn.grad.conv2d_weight(images, (errors.shape[1], images.shape[1], 3, 3), errors, padding=1)


@kg.kernel
def lamb_step(weights, gradients, means, squares):
    layer, i, j = kg.axes(3)
    weight, gradient = weights[layer, i, j], gradients[layer, i, j]
    mean, square = 0.9 * means[layer, i, j] + 0.1 * gradient, 0.999 * squares[layer, i, j] + 0.001 * gradient**2
    update = mean / (kg.sqrt(square) + 1e-6) + 0.01 * weight
    trust = kg.sqrt(kg.sum(weight**2, over=(i, j)) / kg.sum(update**2, over=(i, j)))
    return tuple(v.order(layer, i, j) for v in (weight - 0.01 * trust * update, mean, square))


@CASES.peer_of(
    "a step of the LAMB optimiser",
    lamb_step,
    lambda layers=12, h=768, w=3072: [*[f32(layers, h, w)] * 3, uniform(0.1, 2, layers, h, w)],
    small={"layers": 2, "h": 3, "w": 5},
)
def _(weights, gradients, means, squares):
    means, squares = 0.9 * means + 0.1 * gradients, 0.999 * squares + 0.001 * gradients**2
    update = means / (squares.sqrt() + 1e-6) + 0.01 * weights
    trust = weights.norm(dim=(1, 2), keepdim=True) / update.norm(dim=(1, 2), keepdim=True)
    return weights - 0.01 * trust * update, means, squares


@kg.kernel
def newton_schulz(x):
    layer, i, j, m, k = kg.axes(5)
    gram = kg.sum(x[layer, i, k] * x[layer, j, k], over=k).astype(kg.f16).order(layer, i, j)
    mixer = -4.775 * gram[layer, i, j] + 2.0315 * kg.sum(gram[layer, i, m] * gram[layer, m, j], over=m)
    new = 3.4445 * x[layer, i, k] + kg.sum(mixer.astype(kg.f16) * x[layer, j, k], over=j)
    return new.astype(kg.f16).order(layer, i, k)


@CASES.peer_of(
    "a step of Muon's orthogonalisation, f16",
    newton_schulz,
    lambda layers=24, h=768, w=3072: [f16(layers, h, w, scale=0.01)],
    needs_matrices=True,
    small={"layers": 2, "h": 5, "w": 300},
)
def _(x):
    gram = x @ x.mT
    return torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)


@kg.kernel
def rms_norm_backward(upstream, x, gains):
    row, c = kg.axes(2)
    inverse = kg.rsqrt(kg.mean(x[row, c] ** 2, over=c) + 1e-6)
    normed, pulled = x[row, c] * inverse, upstream[row, c] * gains[c]
    of_x = (pulled - normed * kg.mean(pulled * normed, over=c)) * inverse
    return of_x.astype(kg.f16).order(row, c), kg.sum(upstream[row, c] * normed, over=row).order(c)


@CASES.peer_of(
    "the gradients of an RMS norm, f16",
    rms_norm_backward,
    lambda rows=16_384, c=3584: [f16(rows, c, scale=0.1), f16(rows, c), f16(c)],
    small={"rows": 5, "c": 11},
)
def _(upstream, x, gains):
    upstream, x = upstream.float(), x.float()
    inverse = (x.square().mean(1, keepdim=True) + 1e-6).rsqrt()
    normed, pulled = x * inverse, upstream * gains
    of_x = (pulled - normed * (pulled * normed).mean(1, keepdim=True)) * inverse
    return of_x.half(), (upstream * normed).sum(0).half()


@kg.kernel
def attention_backward(q, k, v, out, upstream, log_totals):
    """Computes the weights again, from the logarithms of their totals that the forward pass kept."""
    h, i, j, d, e = kg.axes(5)
    scale = q.shape[2] ** -0.5
    weight = kg.exp(kg.sum(q[h, i, d] * k[h, j, d], over=d) * scale - log_totals[h, i])
    of_weight = kg.sum(upstream[h, i, e] * v[h, j, e], over=e)
    of_score = (weight * (of_weight - kg.sum(upstream[h, i, e] * out[h, i, e], over=e)) * scale).astype(kg.f16)
    return (
        kg.sum(of_score * k[h, j, d], over=j).astype(kg.f16).order(h, i, d),
        kg.sum(of_score * q[h, i, d], over=i).astype(kg.f16).order(h, j, d),
        kg.sum(weight.astype(kg.f16) * upstream[h, i, e], over=i).astype(kg.f16).order(h, j, e),
    )


@CASES.peer_of(
    "the gradients of attention, f16",
    attention_backward,
    lambda heads=40, t=1500, d=64: [
        *[f16(heads, t, d)] * 3,
        f16(heads, t, d, scale=0.05),
        f16(heads, t, d),
        uniform(0.4, 0.6, heads, t) + np.float32(np.log(t)),
    ],
    needs_matrices=True,
    small={"heads": 2, "t": 7, "d": 4},
)
def _(q, k, v, out, upstream, log_totals):
    scale = q.shape[2] ** -0.5
    weight = (q @ k.mT * scale - log_totals[..., None]).exp()
    of_score = (weight * (upstream @ v.mT - (upstream.float() * out).sum(2, keepdim=True)) * scale).half()
    return of_score @ k, of_score.mT @ q, weight.half().mT @ upstream


@kg.kernel
def capped_head_losses(hidden, embeddings, targets):
    """A language model's last layer and its cross-entropy, with logits that are softly capped at 30."""
    token, word, c = kg.axes(3)
    logit = 30 * kg.tanh(kg.sum(hidden[token, c] * embeddings[word, c], over=c) / 30)
    peak = kg.max(logit, over=word)
    log_total = peak + kg.log(kg.sum(kg.exp(logit - peak), over=word))
    return (log_total - logit.at(word, targets[token])).astype(kg.f16).order(token)


@CASES.peer_of(
    "a language model's head and capped loss, f16",
    capped_head_losses,
    lambda tokens=2048, words=50_304, c=1152: [f16(tokens, c), f16(words, c, scale=0.06), below(words, tokens)],
    needs_matrices=True,
    small={"tokens": 4, "words": 11, "c": 6},
)
def _(hidden, embeddings, targets):
    logits = 30 * ((hidden @ embeddings.T).float() / 30).tanh()
    return functional.cross_entropy(logits, targets.long(), reduction="none").half()
