"""Each item's rate, and a logistic regression on a DLRM's inputs. Both learn as examples stream by.

Shapes: N examples, L labels, E ids of the examples' bags, F numbers, I items, U distinct weights.
"""

import zipfile

import numpy as np
from numpy.typing import NDArray

from megatron_dynemb.files import Location, replacing
from megatron_dynemb.recipes import disk_arrays
from megatron_dynemb.recipes.arrays import Ints, find, owners_of
from megatron_dynemb.recipes.ranking.data.examples import Examples
from megatron_dynemb.recipes.ranking.data.memory import Memory
from megatron_dynemb.recipes.ranking.evaluation.metrics import Floats, probabilities_of
from megatron_dynemb.recipes.ranking.features import Features, Inputs
from megatron_dynemb.recipes.run.settings import RecipeError

PASSES = 2
"""Of the regression, unless the model has only one."""
_FILE = "baselines.npz"
_HISTORY, _PRIOR_EXAMPLES = 64, 5.0
_HASH_BITS, _BATCH, _FIRST_SQUARES = 22, 256, 1.0
_RATE_BY_PASSES = {1: 0.5, PASSES: 0.2}


class Baselines:
    def __init__(self, memory: Memory) -> None:
        self._features, labels = Features(memory, history=_HISTORY), len(memory.schema.labels)
        self._rate_name = "item's rate" if "item" in memory.schema.roles else "overall rate"
        self._items_I = np.zeros(0, np.int64)
        self._counts_IL = np.zeros((0, labels + 1))
        """The positives of each label, and then the examples."""
        size = (1 << _HASH_BITS) + self._features.width + 1
        self._weights, self._squares = np.zeros((2, size, labels), np.float32)

    def learn(self, examples: Examples, *, passes: int = 1) -> None:
        for block in examples.in_blocks():
            self._count(block)
        for _ in range(passes):
            for span in disk_arrays.spans(len(examples), 16 * _BATCH):
                block = examples[span]
                for start in range(0, len(block), _BATCH):
                    self._adagrad_step(block[start : start + _BATCH], _RATE_BY_PASSES[passes])

    def logits(self, examples: Examples) -> dict[str, Floats]:
        totals_L = self._counts_IL.sum(0)
        overall_L = (totals_L[:-1] + 0.5) / (totals_L[-1] + 1)
        rows_N = find(self._items_I, examples.items_N)
        counts_NL = np.vstack([self._counts_IL, totals_L * 0])[rows_N]
        hits_NL = counts_NL[:, :-1] + _PRIOR_EXAMPLES * overall_L
        return {
            self._rate_name: np.log(hits_NL / (counts_NL[:, -1:] + _PRIOR_EXAMPLES - hits_NL)),
            "logistic regression": self._linear(*_terms(self._features.of(examples))),
        }

    def has_learned(self, items_N: Ints) -> NDArray[np.bool_]:
        return find(self._items_I, items_N) >= 0

    def export(self, folder: Location) -> None:
        used = np.flatnonzero(self._squares.any(1))
        arrays = {"items": self._items_I, "counts": self._counts_IL, "used": used}
        with replacing(folder / _FILE) as draft:
            weights, squares = self._weights[used], self._squares[used]
            disk_arrays.save_npz(draft, arrays | {"weights": weights, "squares": squares})

    def load(self, folder: Location) -> None:
        try:
            with (folder / _FILE).open("rb") as file:
                arrays = disk_arrays.load_npz(file)
            self._items_I, self._counts_IL, used = arrays["items"], arrays["counts"], arrays["used"]
            self._weights[used], self._squares[used] = arrays["weights"], arrays["squares"]
        except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
            raise RecipeError(f"cannot read {str(folder / _FILE)!r}: {error}") from None

    def _count(self, examples: Examples) -> None:
        items, places_N = np.unique(examples.items_N, return_inverse=True)
        new = items[find(self._items_I, items) < 0]
        at = self._items_I.searchsorted(new)
        self._items_I = np.insert(self._items_I, at, new)
        self._counts_IL = np.insert(self._counts_IL, at, 0, axis=0)
        values_NL = np.c_[examples.labels_NL, np.ones(len(examples))]
        self._counts_IL[self._items_I.searchsorted(items)] += _sums(places_N, values_NL, len(items))

    def _linear(self, owners_E: Ints, slots_E: Ints, values_E: Floats) -> Floats:
        return _sums(owners_E, self._weights[slots_E] * values_E[:, None], owners_E.max() + 1)

    def _adagrad_step(self, examples: Examples, rate: float) -> None:
        owners_E, slots_E, values_E = terms = _terms(self._features.of(examples))
        errors_NL = probabilities_of(self._linear(*terms)) - examples.labels_NL
        slots_U, places_E = np.unique(slots_E, return_inverse=True)
        grads_UL = _sums(places_E, errors_NL[owners_E] * values_E[:, None], len(slots_U))
        self._squares[slots_U] += grads_UL**2
        self._weights[slots_U] -= rate * grads_UL / np.sqrt(self._squares[slots_U] + _FIRST_SQUARES)


def _terms(inputs: Inputs) -> tuple[Ints, Ints, Floats]:
    """Returns each term's example, its weight's place and its value. A bag's values sum to 1."""
    count = len(inputs.numbers_NF)
    numbers_NF = np.c_[inputs.numbers_NF, np.ones(count)]
    owners, values = [owners_of(np.full(count, numbers_NF.shape[1]))], [numbers_NF.ravel()]
    slots = [np.tile(np.arange(numbers_NF.shape[1]), count) + (1 << _HASH_BITS)]
    for at, (keys, lengths_N) in enumerate(inputs.bags):
        mixed = (keys ^ (keys >> 29)) * 0x5851F42D4C957F2D + at
        mixed = (mixed ^ (mixed >> 32)) * 0x2545F4914F6CDD1D
        owners.append(owners_of(lengths_N))
        slots.append((mixed >> (64 - _HASH_BITS)) & ((1 << _HASH_BITS) - 1))
        values.append(1 / lengths_N[owners[-1]])
    return np.concatenate(owners), np.concatenate(slots), np.concatenate(values)


def _sums(groups_E: Ints, values_EL: Floats, count: int) -> Floats:
    return np.stack(
        [np.bincount(groups_E, each, count) for each in values_EL.T], 1, dtype=np.float64
    )
