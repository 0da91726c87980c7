"""Finance and economics."""

import numpy as np
import torch

import kgen as kg
from benchmarks.case import below, f32, offsets, uniform
from benchmarks.fields import field_table

CASES = field_table()


@kg.kernel
def black_scholes(spot, strike, years):
    (i,) = kg.axes(1)
    s, k, t = kg.exp(spot[i]), kg.exp(strike[i]), abs(years[i]) + 0.1
    d1 = (kg.log(s / k) + 0.065 * t) / (0.3 * kg.sqrt(t))
    d2 = d1 - 0.3 * kg.sqrt(t)
    return (s * (1 + kg.erf(d1 / 2**0.5)) / 2 - k * kg.exp(-0.02 * t) * (1 + kg.erf(d2 / 2**0.5)) / 2).order(i)


@CASES.peer_of("Black-Scholes prices", black_scholes, lambda n=2**25: [f32(n, scale=0.3)] * 3, small={"n": 20})
def _(spot, strike, years):
    s, k, t = spot.exp(), strike.exp(), years.abs() + 0.1
    d1 = ((s / k).log() + 0.065 * t) / (0.3 * t.sqrt())
    return s * torch.special.ndtr(d1) - k * torch.exp(-0.02 * t) * torch.special.ndtr(d1 - 0.3 * t.sqrt())


@kg.kernel
def worst_drawdown(returns):
    p, t = kg.axes(2)
    wealth = kg.exp(kg.cumsum(returns[p, t], over=t))
    return kg.max(1 - wealth / kg.cummax(wealth, over=t), over=t).order(p)


@CASES.peer_of(
    "worst drawdown of paths", worst_drawdown, lambda n=2**18, t=252: [f32(n, t, scale=0.01)], small={"n": 5, "t": 30}
)
def _(returns):
    wealth = returns.cumsum(1).exp()
    return (1 - wealth / wealth.cummax(1).values).amax(1)


@kg.kernel
def rolling_deviation(x):
    (s,), t, k = kg.axes(1), kg.arange(x.shape[1] - 19), kg.arange(20)
    window = x[s, t + k]
    return kg.sqrt(kg.mean((window - kg.mean(window, over=k)) ** 2, over=k)).order(s, t)


@CASES.peer_of(
    "rolling deviation over 20", rolling_deviation, lambda n=4096, t=8192: [f32(n, t)], small={"n": 3, "t": 30}
)
def _(x):
    return x.unfold(1, 20, 1).std(-1, correction=0)


@kg.kernel
def binomial_tree(spot, strike, *, steps=64):
    option, node = kg.arange(spot.shape[0]), kg.arange(steps + 1)
    value = kg.maximum(kg.exp(spot[option] + 0.03 * (2 * node - steps)) - kg.exp(strike[option]), 0).order(option, node)
    for _ in range(steps):
        value[option, node] = 0.499 * (value[option, node] + value.get(option, node + 1, fill=0))
    return value[option, 0].order(option)


@CASES.peer_of("options on a binomial tree", binomial_tree, lambda n=100_000: [f32(n, scale=0.2)] * 2, small={"n": 3})
def _(spot, strike):
    value = (
        (spot[:, None] + 0.03 * (2 * torch.arange(65, device=spot.device) - 64)).exp() - strike[:, None].exp()
    ).relu()
    for _ in range(64):
        value = 0.499 * (value[:, :-1] + value[:, 1:])
    return value[:, 0]


@kg.kernel
def layered_losses(losses, attachments, limits):
    year, event, layer = kg.axes(3)
    paid = kg.clip(kg.exp(losses[year, event]) - kg.abs(attachments[layer]), 0, kg.abs(limits[layer]))
    return kg.mean(kg.minimum(kg.sum(paid, over=event), 20), over=year).order(layer)


@CASES.peer_of(
    "reinsurance layers over simulated years",
    layered_losses,
    lambda years=500_000, events=40, layers=30: [f32(years, events), f32(layers), f32(layers)],
    small={"years": 5, "events": 9, "layers": 3},
)
def _(losses, attachments, limits):
    return (losses.exp()[..., None] - attachments.abs()).relu().minimum(limits.abs()).sum(1).clamp(max=20).mean(0)


@kg.kernel
def shares_of_market(tastes, traits, prices):
    market, buyer, product, k = kg.axes(4)
    appeal = kg.exp(kg.sum(tastes[buyer, k] * traits[market, product, k], over=k) - prices[market, product])
    return kg.mean(appeal / (1 + kg.sum(appeal, over=product)), over=buyer).order(market, product)


@CASES.peer_of(
    "market shares in a mixed logit",
    shares_of_market,
    lambda markets=2000, buyers=1000, products=25: [
        f32(buyers, 5),
        f32(markets, products, 5, scale=0.3),
        f32(markets, products),
    ],
    small={"markets": 2, "buyers": 9, "products": 3},
)
def _(tastes, traits, prices):
    appeal = (traits @ tastes.T - prices[..., None]).exp()
    return (appeal / (1 + appeal.sum(1, keepdim=True))).mean(2)


@kg.kernel
def price_bars(starts, prices, sizes):
    """The opening, highest, lowest, closing and mean price of each bar's trades."""
    bar, field = kg.arange(starts.shape[0] - 1), kg.arange(5)
    high, low, value, volume = -kg.inf, kg.inf, 0.0, 0
    for trade in kg.tiles(starts[bar], starts[bar + 1]):
        high = kg.maximum(high, kg.max(prices[trade], over=trade))
        low = kg.minimum(low, kg.min(prices[trade], over=trade))
        value += kg.sum(prices[trade] * sizes[trade], over=trade)
        volume += kg.sum(sizes[trade], over=trade)
    fields = prices[starts[bar]], high, low, prices[starts[bar + 1] - 1], value / volume
    return kg.stack(fields, field).order(bar, field)


def trades(bars: int, usual: int) -> list[np.ndarray]:
    starts = offsets(np.random.default_rng(0).geometric(1 / usual, bars))
    return [starts, uniform(90, 110, starts[-1]), uniform(1, 500, starts[-1]).astype(np.int32)]


@CASES.peer_of(
    "bars of prices from trades",
    price_bars,
    lambda bars=195_000, usual=170: trades(bars, usual),
    small={"bars": 5, "usual": 4},
)
def _(starts, prices, sizes):
    def each(values, how):
        return torch.segment_reduce(values, how, offsets=starts, unsafe=True)

    mean = each(prices * sizes, "sum") / each(sizes.float(), "sum")
    return torch.stack((prices[starts[:-1]], each(prices, "max"), each(prices, "min"), prices[starts[1:] - 1], mean), 1)


@kg.kernel
def autocall_payoffs(levels):
    """A note ends early once all its shares are above par. If not, it bears the loss if one ever fell below 60%."""
    path, share = kg.axes(2)
    dates, lowest, payoff = levels.shape[1], 1.0, 0.0
    for date in range(dates):
        worst = kg.min(levels[path, date, share], over=share)
        if worst >= 1:
            payoff = (1 + 0.02 * (date + 1)) * kg.exp(-0.01 * (date + 1))
            break
        lowest = kg.minimum(lowest, worst)
        if date == dates - 1:
            payoff = (worst if lowest < 0.6 else 1.0) * kg.exp(-0.01 * dates)
    return payoff.order(path)


def share_paths(paths: int, dates: int) -> np.ndarray:
    steps = np.random.default_rng(0).normal(0, 0.1, (min(paths, 100_003), dates, 3))
    return np.resize(np.exp(steps.cumsum(1)).astype(np.float32), (paths, dates, 3))


@CASES.peer_of(
    "payoffs of autocallable notes",
    autocall_payoffs,
    lambda paths=2 * 10**6, dates=20: [share_paths(paths, dates)],
    small={"paths": 30, "dates": 12},
)
def _(levels):
    worst, dates = levels.amin(2), levels.shape[1]
    end = torch.where(worst >= 1, torch.arange(1.0, dates + 1, device=levels.device), torch.inf).amin(1)
    payoff = torch.where(end <= dates, 1 + 0.02 * end, torch.where(worst.amin(1) < 0.6, worst[:, -1], 1))
    return payoff * (-0.01 * end.clamp(max=dates)).exp()


@kg.kernel
def croston_forecasts(sales):
    """Smooths the size of each sale and the gap before it, and leaves both alone in a week with none."""
    (item,) = kg.axes(1)
    size, gap, waited = 1.0, 1.0, 1
    for week in range(sales.shape[1]):
        if sales[item, week] > 0:
            size += 0.15 * (sales[item, week] - size)
            gap += 0.15 * (waited - gap)
            waited = 1
        else:
            waited += 1
    return (size / gap).order(item)


@CASES.peer_of(
    "forecasts of intermittent demand",
    croston_forecasts,
    lambda items=12 * 10**6, weeks=13: [uniform(-20, 10, items, weeks).clip(0).astype(np.int16)],
    small={"items": 6, "weeks": 11},
)
def _(sales):
    size = gap = waited = torch.ones(len(sales), device=sales.device)
    for sold in sales.unbind(1):
        size = torch.where(sold > 0, size + 0.15 * (sold - size), size)
        gap = torch.where(sold > 0, gap + 0.15 * (waited - gap), gap)
        waited = torch.where(sold > 0, 1, waited + 1)
    return size / gap


@kg.kernel
def bond_yields(prices, payments, dates):
    """Newton's method, until the step is too small to matter."""
    bond, k = kg.axes(2)
    rate, step = 0.05, 1.0
    while kg.abs(step) > 1e-5:
        worth = payments[bond, k] * kg.exp(-rate * dates[bond, k])
        step = (kg.sum(worth, over=k) - prices[bond]) / kg.sum(worth * dates[bond, k], over=k)
        rate += step
    return rate.order(bond)


def bonds(n: int, coupons: int) -> list[np.ndarray]:
    payments = np.repeat(uniform(0.5, 4, n, 1), coupons, 1)
    payments[:, -1] += 100
    return [uniform(70, 110, n), payments, uniform(0.1, 0.5, n, 1) + np.arange(coupons, dtype=np.float32) / 2]


@CASES.peer_of(
    "yields of bonds", bond_yields, lambda n=1_500_000, coupons=20: bonds(n, coupons), small={"n": 7, "coupons": 12}
)
def _(prices, payments, dates):
    rate = torch.full_like(prices, 0.05)
    for _ in range(5):
        worth = payments * (-rate[:, None] * dates).exp()
        rate = rate + (worth.sum(1) - prices) / (worth * dates).sum(1)
    return rate


@kg.kernel
def tax_revenues(incomes, weights, filing, thresholds, rises):
    """What each reform raises from a survey's households. The marginal rate rises at each threshold."""
    reform, household, bracket = kg.axes(3)
    above = kg.maximum(incomes[household] - thresholds[reform, filing[household], bracket], 0)
    owed = kg.sum(above * rises[reform, bracket], over=bracket)
    return kg.sum(owed * weights[household], over=household).order(reform)


@CASES.peer_of(
    "revenues of tax reforms",
    tax_revenues,
    lambda households=250_000, reforms=100, brackets=7: [
        uniform(0, 3e5, households),
        uniform(100, 900, households),
        below(4, households),
        np.sort(uniform(0, 2e5, reforms, 4, brackets)),
        uniform(0.02, 0.1, reforms, brackets),
    ],
    small={"households": 9, "reforms": 3, "brackets": 4},
)
def _(incomes, weights, filing, thresholds, rises):
    return (((incomes[:, None] - thresholds[:, filing]).relu() * rises[:, None]).sum(2) * weights).sum(1)


@kg.kernel
def sweep_costs(prices, sizes, orders):
    """A market order takes each level of the book in turn, until it is filled."""
    (book,) = kg.axes(1)
    left, cost = orders[book], 0.0
    for level in range(prices.shape[1]):
        taken = kg.minimum(left, sizes[book, level])
        cost += taken * prices[book, level]
        left -= taken
        if left == 0:
            break
    return cost.order(book), left.order(book)


@CASES.peer_of(
    "market orders sweeping their books",
    sweep_costs,
    lambda books=1_500_000, levels=20: [
        uniform(90, 110, books, 1) + np.arange(levels, dtype=np.float32) / 100,
        below(500, books, levels),
        below(300 * levels, books),
    ],
    small={"books": 19, "levels": 10},
)
def _(prices, sizes, orders):
    before = sizes.cumsum(1, dtype=torch.int32) - sizes
    taken = torch.minimum((orders[:, None] - before).clamp(min=0), sizes)
    return (taken * prices).sum(1), orders - taken.sum(1, dtype=torch.int32)


@kg.kernel
def migrated_exposures(migrations, exposures):
    """Each scenario has a matrix of moves between ratings for each quarter. The last rating is default."""
    scenario, rating, before = kg.axes(3)
    held = exposures[scenario, rating]
    for quarter in range(migrations.shape[1]):
        held = kg.sum(held.at(rating, before) * migrations[scenario, quarter, before, rating], over=before)
    return held.order(scenario, rating)


def rating_moves(n: int, quarters: int, ratings: int) -> list[np.ndarray]:
    moves = np.eye(ratings, dtype=np.float32) + uniform(0, 0.03, n, quarters, ratings, ratings)
    moves[:, :, -1, :-1] = 0
    return [moves / moves.sum(3, keepdims=True), uniform(0, 1, n, ratings)]


@CASES.peer_of(
    "migrations of credit ratings",
    migrated_exposures,
    lambda n=120_000, quarters=12, ratings=8: rating_moves(n, quarters, ratings),
    small={"n": 3, "quarters": 5, "ratings": 4},
)
def _(migrations, held):
    for moves in migrations.unbind(1):
        held = (held[:, :, None] * moves).sum(1)
    return held


@kg.kernel
def rolling_ranks(prices):
    """The share of the last twenty days on which each stock was cheaper than it is today."""
    (stock,) = kg.axes(1)
    day, back = kg.arange(prices.shape[0] - 20), kg.arange(20)
    return kg.mean(prices[day + back, stock] < prices[day + 20, stock], over=back).order(day, stock)


@CASES.peer_of(
    "rolling ranks of prices",
    rolling_ranks,
    lambda days=2500, stocks=6000: [uniform(10, 200, days + 20, stocks)],
    small={"days": 5, "stocks": 3},
)
def _(prices):
    return (prices[:-1].unfold(0, 20, 1) < prices[20:, :, None]).float().mean(2)
