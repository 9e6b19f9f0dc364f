"""How many weights each layer keeps."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

from runner.errors import UserError
from runner.sparse.pruning.options import RigLOptions
from runner.sparse.pruning.selection import prune_sparing_layers, survivors
from runner.sparse.stages import Tensors
from runner.utils.patterns import matches, require_matches

Counts = dict[str, int]

_AGREEMENT = 1e-3  # between sparse.sparsity and what sparse.layers adds up to, when it names them all


class Allocation:
    """The layers in `sparse.layers` get what they ask for. The others share what is left of the total."""

    def __init__(self, options: RigLOptions, shapes: Mapping[str, Sequence[int]]) -> None:
        sizes = {name: math.prod(shape) for name, shape in shapes.items()}
        self._sparsity, self._shapes = options.sparsity, shapes
        self._named = _named_counts(options, sizes)
        self._sizes = {name: size for name, size in sizes.items() if name not in self._named}
        self.names_all = not self._sizes
        size, named = sum(sizes.values()), sum(self._named.values())
        self._left = size - round(options.sparsity * size) - named
        least, most = 1 - (named + sum(self._sizes.values())) / size, 1 - (named + len(self._sizes)) / size
        if self.names_all and abs(most - options.sparsity) > _AGREEMENT:
            raise UserError(
                f"sparse.layers names every layer, and adds up to a sparsity of {most:.4f}, not {options.sparsity:g}. "
                f"Set sparse.sparsity={most:.4f}, or name fewer layers."
            )
        if self._sizes and not len(self._sizes) <= self._left <= sum(self._sizes.values()):
            cause = "leaves a layer no weight" if self._left < len(self._sizes) else "is too low"
            raise UserError(
                f"sparse.sparsity={options.sparsity:g} {cause}{' beside sparse.layers' * bool(self._named)}. "
                f"It counts all layers together: set it between {least:.6g} and {most:.6g}."
            )

    def by_shape(self, is_erk: bool) -> Counts:
        """ERK's density is a layer's summed dimensions over their product, so its count follows the sum."""
        shares = {name: sum(self._shapes[name]) if is_erk else size for name, size in self._sizes.items()}
        counts = apportion(self._left, shares, self._sizes)
        if emptied := [name for name, count in counts.items() if not count]:
            raise UserError(
                f"sparse.sparsity={self._sparsity:g} would leave no weight in {', '.join(emptied)}. "
                "Lower it, or name the layer in sparse.exclude or sparse.layers."
            )
        return counts | self._named

    def by_magnitude(self, weights: Tensors, masks: Tensors) -> Counts:
        """What one threshold for all layers leaves in each. Masks that are too sparse fill up in proportion."""
        own = {name: masks[name] for name in self._sizes}
        if own:
            own, emptied = prune_sparing_layers(weights, own, sum(self._sizes.values()) - self._left)
            if emptied:
                raise UserError(
                    f"One threshold at sparse.sparsity={self._sparsity:g} would leave no weight in "
                    f"{', '.join(emptied)}. Lower it, or set sparse.distribution=erk."
                )
        counts = {name: survivors(mask) for name, mask in own.items()}
        if sum(counts.values()) < self._left:
            counts = apportion(self._left, {name: max(count, 1) for name, count in counts.items()}, self._sizes)
        return counts | self._named


def apportion(total: int, shares: Counts, limits: Counts) -> Counts:
    """Whole numbers that add up to `total`, in proportion to `shares` wherever that stays within `limits`."""
    quotas: dict[str, Fraction] = {}
    left, claimed = Fraction(total), sum(shares.values())
    # Those that fill up first come first, and pass what they cannot hold on to the rest.
    for name in sorted(shares, key=lambda name: Fraction(limits[name], shares[name])):
        quotas[name] = min(left * shares[name] / claimed, Fraction(limits[name]))
        left, claimed = left - quotas[name], claimed - shares[name]
    counts = {name: int(quotas[name]) for name in shares}
    for name in sorted(shares, key=lambda name: counts[name] - quotas[name])[: total - sum(counts.values())]:
        counts[name] += 1
    return counts


def _named_counts(options: RigLOptions, sizes: Counts) -> Counts:
    patterns = [rule.match for rule in options.layers]
    require_matches("sparse.layers", patterns, list(sizes), "prunable layer outside sparse.exclude and freeze")
    counts = {}
    for name, size in sizes.items():
        sparsity = next((rule.sparsity for rule in options.layers if matches(name, rule.match)), None)
        if sparsity is not None:
            counts[name] = size - round(sparsity * size)
            if not counts[name]:
                raise UserError(
                    f"sparse.layers would leave no weight in {name}, which has {size}. Give it less than {sparsity:g}."
                )
    return counts
