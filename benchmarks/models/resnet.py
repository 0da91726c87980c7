"""ResNet-50, with each batch norm folded into its convolution."""

from typing import Any

from benchmarks.models.weights import Model, Weights


def build(library: Any, weights: Weights, small: bool, batch: int) -> Model:
    """`library` is `kgen.ops` or `torch.nn.functional`, which agree on all that this model needs."""
    width, depths, side, classes = (8, (2, 1), 32, 10) if small else (64, (3, 4, 6, 3), 224, 1000)

    def layer(inputs: int, outputs: int, size: int, stride: int = 1, gain: float = 2.0) -> tuple[Any, ...]:
        filters = weights.normal(outputs, inputs, size, size, scale=(gain / (inputs * size * size)) ** 0.5)
        return filters, weights.normal(outputs, scale=0.1), stride, size // 2

    stem, blocks, channels = layer(3, width, 7, 2), [], width
    for stage, depth in enumerate(depths):
        inner = width << stage
        for number in range(depth):
            stride = 2 if stage and not number else 1
            layers = layer(channels, inner, 1), layer(inner, inner, 3, stride), layer(inner, 4 * inner, 1, gain=0.2)
            blocks.append((*layers, None if number else layer(channels, 4 * inner, 1, stride, gain=1.0)))
            channels = 4 * inner
    head = weights.matrix(classes, channels), weights.normal(classes, scale=0.1)

    def forward(x: Any) -> Any:
        x = library.max_pool2d(library.relu(library.conv2d(x, *stem)), 3, 2, 1)
        for first, second, third, shortcut in blocks:
            skip = x if shortcut is None else library.conv2d(x, *shortcut)
            x = library.relu(library.conv2d(x, *first))
            x = library.relu(library.conv2d(x, *second))
            x = library.relu(library.conv2d(x, *third) + skip)
        return library.linear(x.mean((2, 3)), *head)

    return Model(forward, (weights.normal(min(batch, 2) if small else batch, 3, side, side),))
