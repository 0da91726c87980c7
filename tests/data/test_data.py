"""Datasets, the loader and the transforms."""

import numpy as np
import pytest

import kgen as kg
from kgen import data, ops

IMAGES = np.arange(10 * 2 * 3 * 4, dtype=np.float32).reshape(10, 2, 3, 4) + 1
LABELS = np.arange(10)


pytestmark = pytest.mark.usefixtures("on_the_oracle")


def augmented():
    return data.ArrayDataset(
        IMAGES, LABELS, transform=data.Compose([data.RandomCrop(3, 1), data.RandomHorizontalFlip()])
    )


def epoch(loader):
    return [[part.tolist() for part in batch] for batch in loader]


def order(loader):
    return [label for _, labels in epoch(loader) for label in labels]


@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [4, 4, 2]), (True, [4, 4])])
def test_batches_are_arrays_in_order(drop_last, sizes, plain_gpu, recwarn):
    loader = data.DataLoader(data.ArrayDataset(IMAGES, LABELS), 4, drop_last=drop_last, device=plain_gpu)
    batches = list(loader)
    assert len(loader) == len(sizes)
    assert [(len(x), x.dtype, y.dtype, x.device) for x, y in batches] == [(n, kg.f32, kg.i32, plain_gpu) for n in sizes]
    np.testing.assert_array_equal(np.concatenate([x.numpy() for x, _ in batches]), IMAGES[: sum(sizes)])
    assert not recwarn.list


def test_shuffling_depends_on_the_seed_and_the_epoch():
    a, b, c = (data.DataLoader(augmented(), 3, shuffle=True, seed=seed) for seed in (1, 1, 2))
    assert epoch(a) == epoch(b)
    second, third = order(a), order(a)
    assert sorted(second) == sorted(third) == list(range(10))
    assert third != second == order(b) != order(c)
    for x, y in data.DataLoader(data.ArrayDataset(IMAGES, LABELS), 3, shuffle=True):
        np.testing.assert_array_equal(x.numpy(), IMAGES[y.numpy()])


def test_the_default_seed_comes_from_the_default_stream():
    def drawn(seed):
        ops.random.seed(seed)
        return order(data.DataLoader(augmented(), 10, shuffle=True))

    assert drawn(3) == drawn(3) != drawn(4)


@pytest.mark.parametrize("taken", [1, 3, 4])
def test_a_loader_resumes_where_it_was(taken):
    loader, resumed = (data.DataLoader(augmented(), 3, shuffle=True, seed=seed) for seed in (5, 6))
    batches = iter(loader)
    for _ in range(taken):
        next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert resumed.epoch == taken // 4
    wanted = (epoch(batches) + epoch(loader))[:4]
    assert (epoch(resumed) + epoch(resumed))[:4] == wanted


def test_an_abandoned_epoch_does_not_shorten_the_next():
    loader = data.DataLoader(data.ArrayDataset(IMAGES, LABELS), 4)
    next(iter(loader))
    assert order(loader) == list(range(10))


def test_any_dataset_is_stacked_by_its_parts():
    class Squares(data.Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return {"x": index / 2, "rest": (index**2, np.ones(2, np.uint8))}

    (batch,) = data.DataLoader(Squares(), 5)
    assert (batch["x"].tolist(), batch["x"].dtype) == ([0, 0.5, 1], kg.f32)
    assert (batch["rest"][0].tolist(), batch["rest"][1].shape) == ([0, 1, 4], (3, 2))


@pytest.mark.parametrize(
    ("lengths", "sizes"), [([7, 3], [7, 3]), ([0.7, 0.3], [7, 3]), ([0, 0.25, 0.75], [0, 3, 7]), ([1.0], [10])]
)
def test_split_deals_every_sample_once(lengths, sizes):
    dataset = data.ArrayDataset(IMAGES, LABELS)
    parts = [order(data.DataLoader(part, 4)) for part in data.split(dataset, lengths, seed=1)]
    assert list(map(len, parts)) == sizes
    assert sorted(label for part in parts for label in part) == list(range(10))
    assert parts == [[part[n][1] for n in range(len(part))] for part in data.split(dataset, lengths, seed=1)]
    assert parts != [order(data.DataLoader(part, 4)) for part in data.split(dataset, lengths, seed=2)]


def test_a_crop_reaches_every_position_of_the_padded_image():
    ops.random.seed(0)
    crop, padded = data.RandomCrop((3, 4), padding=(1, 0, 0, 2), fill=-1), np.full((2, 5, 5), -1, np.float32)
    padded[:, :3, 1:] = IMAGES[0]
    windows = {padded[:, y : y + 3, x : x + 4].tobytes() for y in range(3) for x in range(2)}
    assert {crop(IMAGES[0]).tobytes() for _ in range(200)} == windows


def test_a_flip_mirrors_as_often_as_asked():
    ops.random.seed(0)
    np.testing.assert_array_equal(data.RandomHorizontalFlip(1)(IMAGES[0]), IMAGES[0, :, :, ::-1])
    flipped = sum(data.RandomHorizontalFlip(0.2)(IMAGES[0])[0, 0, 0] != 1 for _ in range(1000))
    assert 140 < flipped < 260


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: data.ArrayDataset(IMAGES, LABELS[1:]), "one first extent"),
        (lambda: data.ArrayDataset(), "one first extent"),
        (lambda: data.DataLoader(augmented(), 0), "batch_size must be at least 1"),
        (lambda: data.DataLoader(iter([])), "needs __len__"),
        (lambda: list(data.DataLoader([np.ones(2), np.ones(3)], 2)), "must be alike"),
        (lambda: list(data.DataLoader(["text"])), "no number"),
        (lambda: data.split(augmented(), [5, 4]), "neither 1 nor the 10"),
        (lambda: data.split(augmented(), 0.8), "list of counts"),
        (lambda: data.RandomCrop(5)(IMAGES[0]), "does not fit"),
        (lambda: data.RandomHorizontalFlip(2), "from 0 to 1"),
        (lambda: data.DataLoader(LABELS, 2).load_state_dict(data.DataLoader(LABELS, 3).state_dict()), "batch_size=3"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(kg.ShapeError, match=message):
        make()
