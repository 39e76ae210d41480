"""Pictures of routing and load. They need the extra `plot`. Each draws on `ax`, or on new axes, and returns them."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from moemesh import checks
from moemesh.errors import InputError, MoemeshError
from moemesh.sharding import Placement, device_loads, utilization
from moemesh.sharding.load_record import check_load

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["device_load", "expert_load", "load_difference", "routing"]


def expert_load(load: ArrayLike, *, title: str = "Expert load", ax: "Axes | None" = None) -> "Axes":
    """A heat map of `load` [moe_layers, experts], as multiples of an even share."""
    return _heat_map(_in_even_shares(load), title, "× an even share", ax, cmap="magma_r", vmin=0)


def load_difference(first: ArrayLike, second: ArrayLike, names: Sequence[str], *, ax: "Axes | None" = None) -> "Axes":
    """Which experts one kind of text uses more than another."""
    difference = _in_even_shares(first) - _in_even_shares(second)  # [moe_layers, experts]
    limit = np.abs(difference).max()
    if limit == 0:  # equal loads would give the colours no range
        limit = 1
    title = f"Red: more for {names[0]}. Blue: more for {names[1]}"
    return _heat_map(difference, title, "difference, in even shares", ax, cmap="RdBu_r", vmin=-limit, vmax=limit)


def device_load(
    load: ArrayLike, placements: Mapping[str, Placement], devices: int, *, ax: "Axes | None" = None
) -> "Axes":
    """For each named placement, a band from the idlest device of each layer to the busiest, which sets the pace."""
    ax = _axes(ax)
    for name, placement in placements.items():
        loads = device_loads(load, placement, devices)  # [moe_layers, devices]
        shares = _in_even_shares(loads)
        layers = np.arange(len(loads))
        (line,) = ax.plot(layers, shares.max(1), marker=".", label=f"{name}: utilisation {utilization(loads):.0%}")
        ax.fill_between(layers, shares.min(1), shares.max(1), color=line.get_color(), alpha=0.2, linewidth=0)

    ax.set(title=f"From the idlest to the busiest of {devices} devices", xlabel="MoE layer", ylabel="× an even share")
    ax.locator_params(axis="x", integer=True)
    ax.legend(frameon=False)
    return ax


def routing(experts: ArrayLike, tokens: Sequence[str], layer: int = 0, *, ax: "Axes | None" = None) -> "Axes":
    """The experts that each token used in one layer, from `Completion.experts`. Darker is a higher rank."""
    chosen = np.asarray(experts)  # [tokens, moe_layers, top_k]
    if chosen.ndim != 3 or len(tokens) > len(chosen):
        raise InputError("routing needs experts [tokens, moe_layers, top_k], and no more labels than it has tokens")
    _, moe_layers, top_k = chosen.shape
    in_layer = chosen[: len(tokens), checks.integer("layer", layer, 0, moe_layers - 1)]  # [tokens, top_k]
    ax = _axes(ax)

    shade_of_rank = np.linspace(1, 0.3, top_k)
    grid = np.zeros((chosen.max() + 1, len(tokens)))  # [experts, tokens]
    grid[in_layer.T, np.arange(len(tokens))] = shade_of_rank[:, None]
    ax.imshow(grid, cmap="Blues", aspect="auto", interpolation="nearest")

    labels = [repr(token)[1:-1] for token in tokens]  # with escapes for line breaks and the like
    ax.set_xticks(range(len(tokens)), labels, rotation=90, family="monospace", parse_math=False)
    ax.set(title=f"The experts of each token in layer {layer}", ylabel="expert")
    return ax


def _in_even_shares(load: ArrayLike) -> np.ndarray:
    """Divides each row by its mean. A row of zeros stays so."""
    counts = check_load(load)
    return counts / np.maximum(counts.mean(1, keepdims=True), 1e-30)


def _heat_map(
    values: np.ndarray, title: str, unit: str, ax: "Axes | None", *, cmap: str, vmin: float, vmax: float | None = None
) -> "Axes":
    ax = _axes(ax)
    image = ax.imshow(values, aspect="auto", interpolation="nearest", cmap=cmap, vmin=vmin, vmax=vmax)
    ax.figure.colorbar(image, ax=ax, label=unit)
    ax.set(title=title, xlabel="expert", ylabel="MoE layer")
    ax.locator_params(integer=True)
    return ax


def _axes(ax: "Axes | None") -> "Axes":
    """The caller's axes, or those of a new figure."""
    try:
        from matplotlib import pyplot
    except ImportError:
        raise MoemeshError("plots need matplotlib: install moemesh with the extra [plot]") from None
    if ax is not None:
        return ax
    _, new_axes = pyplot.subplots(figsize=(7, 3.6), layout="constrained")
    return new_axes
