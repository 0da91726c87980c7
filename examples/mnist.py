"""Trains an MLP or a CNN to read handwritten digits. Needs the extra "examples".

python examples/mnist.py cnn --download     MNIST, fetched into the folder mnist
python examples/mnist.py mlp --data FOLDER  MNIST's four files, gzipped or not
python examples/mnist.py cnn --digits       the 1,797 small digits that scikit-learn ships
"""

import argparse
import os
import sys
from pathlib import Path

import numpy as np
from tqdm import tqdm

import kgen as kg
from kgen import data, nn, ops, optim

if __package__:
    from . import handwriting
else:
    import handwriting


def mlp(side, kit=nn):
    """A network with one hidden layer, for images of `side` by `side` pixels."""
    return kit.Sequential(kit.Flatten(), kit.Linear(side * side, 256), kit.ReLU(), kit.Linear(256, 10))


def cnn(side, kit=nn):
    """Two convolutions and two linear layers. `kit` may also be `torch.nn`, which builds the same network."""
    return kit.Sequential(
        kit.Conv2d(1, 16, 3, padding=1), kit.ReLU(), kit.MaxPool2d(2),
        kit.Conv2d(16, 32, 3, padding=1), kit.ReLU(), kit.MaxPool2d(2),
        kit.Flatten(), kit.Linear(32 * (side // 4) ** 2, 128), kit.ReLU(), kit.Linear(128, 10),
    )  # fmt: skip


def train(model, dataset, epochs, batch_size, lr):
    """Trains the model with AdamW and a falling learning rate, and returns the loss of each step."""
    optimizer = optim.AdamW(model.parameters(), lr=lr)
    loader = data.DataLoader(dataset, min(batch_size, len(dataset)), shuffle=True, drop_last=True)

    @kg.capture
    def step(images, labels):
        optimizer.zero_grad()
        loss = ops.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    losses, unread = [], []
    with tqdm(total=epochs * len(loader), unit="step") as bar:
        for epoch in range(epochs):
            optimizer.param_groups[0]["lr"] = lr * (1 - epoch / epochs)
            for images, labels in loader:
                unread.append(step(images, labels))
                bar.update()
                # Reading a loss waits for the device, so it is done seldom.
                if len(unread) == 100 or bar.n == bar.total:
                    losses += [loss.item() for loss in unread]
                    bar.set_postfix(epoch=epoch + 1, loss=f"{np.mean(losses[-20:]):.3f}")
                    unread = []
    return losses


@kg.no_grad()
def accuracy(model, dataset):
    """The share of the dataset's images that the model labels rightly."""
    model.eval()
    right = sum((model(images).argmax(axis=1) == labels).sum() for images, labels in data.DataLoader(dataset, 500))
    return right.item() / len(dataset)


def plot(losses, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "step", "ylabel": "training loss", "yscale": "log"})
    axes.plot(losses, linewidth=0.7)
    figure.savefig(path)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=["mlp", "cnn"])
    parser.add_argument("--data", type=Path, default=Path("mnist"), help="the folder of MNIST's files")
    parser.add_argument("--download", action="store_true", help="fetch the files that the folder lacks")
    parser.add_argument("--url", default=handwriting.MIRROR, help="where to fetch them from")
    parser.add_argument("--digits", action="store_true", help="use scikit-learn's digits")
    parser.add_argument("--epochs", type=int, help="default: 3, or 15 for --digits")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--lr", type=float, default=5e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default=os.environ.get("KGEN_DEVICE") or "auto", help='such as "wgpu" or "cpu"')
    parser.add_argument("--plot", type=Path, default=Path("loss.png"))
    parser.add_argument("--save", type=Path, help="write the weights here")
    options = parser.parse_args(arguments)
    try:
        if options.download:
            handwriting.download(options.data, options.url)
        training, test = handwriting.digits() if options.digits else handwriting.mnist(options.data)
        with kg.device(options.device) as device:
            print(f"Training on {device.name}, with {len(training)} images")
            ops.random.seed(options.seed)
            model = {"mlp": mlp, "cnn": cnn}[options.model](training[0][0].shape[-1])
            epochs = options.epochs or (15 if options.digits else 3)
            losses = train(model, training, epochs, options.batch_size, options.lr)
            print(f"Test accuracy: {accuracy(model, test):.2%} of {len(test)} images")
        if options.save:
            kg.save(options.save, model.state_dict())
        plot(losses, options.plot)
    except (handwriting.DataError, kg.Error, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print(f"The loss is plotted in {options.plot}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
