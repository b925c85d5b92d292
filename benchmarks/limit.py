"""The least time that a machine could take, for any spec with a 16-bit cache."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from workloads import Workload

from kvfork.models.cache import STATE_VALUE_BYTES, caches_of
from kvfork.models.families import spec_of_loaded
from kvfork.models.spec import AttentionSpec, DeltaRuleSpec, LayerSpec, ModelSpec, weights_in

VALUE_BYTES = 2


class Group(NamedTuple):
    """Sequences that share their first tokens. Each computes `count` more, from `start` on."""

    sequences: int
    shared: int
    start: int
    count: int = 1


def matrix_values(*parts: object) -> int:
    return sum(math.prod(weight.shape) for weight in weights_in(parts) if weight.matrix)


def expert_values(layer: LayerSpec) -> int:
    """Of one expert."""
    experts = layer.experts
    return matrix_values(experts.gate, experts.up, experts.down) // experts.count if experts else 0


@dataclass(frozen=True)
class Costs:
    """Only a prompt's last token needs anything after the last write to the cache.

    With `every_row`, all its tokens count in all layers even so, as most engines compute them.
    """

    spec: ModelSpec
    every_row: bool = False
    weight_bytes: float = VALUE_BYTES  # Of each, on average.

    @classmethod
    def of(cls, config, every_row: bool = False) -> "Costs":
        return cls(spec_of_loaded(config), every_row)

    def step(self, rates: dict, groups: list[Group], experts: int = 0) -> float:
        """The longer of its arithmetic and its reading. `experts` are those used, in all layers."""
        spec = self.spec
        tokens = sum(group.sequences * group.count for group in groups)
        outputs = sum(group.sequences for group in groups)
        head = matrix_values(spec.head)
        inputs = matrix_values(spec.layer_inputs and spec.layer_inputs.projection)
        products = outputs * head + tokens * inputs
        read = self.weight_bytes * (head + inputs + experts * max(map(expert_values, spec.layers)))
        last_writer = max(index for index, cache in enumerate(caches_of(spec)) if cache)
        for index, layer in enumerate(spec.layers):
            whole = self.every_row or index < last_writer
            mixer, expert = layer.mixer, expert_values(layer)
            count, chosen = (layer.experts.count, layer.experts.chosen) if expert else (0, 0)
            dense = matrix_values(layer) - count * expert
            read += self.weight_bytes * dense
            if isinstance(mixer, AttentionSpec):
                writing = matrix_values(mixer.key, mixer.value)
                for group in groups:
                    scored, distinct = _keys(group, mixer.window or math.inf, whole)
                    products += 2 * mixer.heads * mixer.head_size * scored
                    read += 2 * mixer.kv_heads * mixer.head_size * VALUE_BYTES * distinct
            else:
                writing = matrix_values(mixer) - matrix_values(mixer.output)
                read += outputs * mixer.state_values * STATE_VALUE_BYTES
            if isinstance(mixer, DeltaRuleSpec):
                products += tokens * 3 * mixer.value_heads * mixer.key_size * mixer.value_size
            rest = dense - writing + chosen * expert
            products += tokens * writing + (tokens if whole else outputs) * rest
        return max(2 * products / rates["flops"], read / rates["bytes"])

    def limit(self, rates: dict, workload: Workload, experts: Sequence[int] = ()) -> float:
        """`experts` are those that each step of a run used. The prompts count as one step."""
        later = workload.new - 1
        used = experts or [0] * workload.new
        prompts = [Group(1, 0, 0, length) for length in workload.lengths]
        seconds = self.step(rates, prompts, max(used[: len(used) - later]))
        for drawn in range(later):
            groups = [Group(workload.n, length, length + drawn) for length in workload.lengths]
            seconds += self.step(rates, groups, used[drawn - later])
        return seconds


def _keys(group: Group, window: float, whole: bool) -> tuple[float, float]:
    """How many scores a head works out, and how many distinct keys they take."""
    end = group.start + group.count
    first_query = group.start if whole else end - 1
    scored = sum(min(position + 1, window) for position in range(first_query, end))
    first = max(0, first_query + 1 - window)
    own = end - max(first, group.shared)
    return group.sequences * scored, max(0, group.shared - first) + group.sequences * own
