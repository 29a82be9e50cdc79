"""The state of convolutional and recurrent layers, which cannot be cut back as a KV cache can.

A state holds accepted tokens only. While a tree is run, what each node would add to the state is kept beside it, and
`commit` adds the accepted path. So nothing is ever rolled back, and no state is stored for each draft token.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from draftsmith.models.tensors import batched_index


class ConvState(NamedTuple):
    window: Tensor  # [slots, kernel size - 1, channels]: the inputs at the last accepted tokens
    inputs: Tensor  # [slots, nodes, channels]

    def commit(self, path: Tensor, path_lens: Tensor) -> None:
        self.append(batched_index(self.inputs, path), path_lens)

    def append(self, inputs: Tensor, counts: Tensor) -> None:
        """Move the window over the first `counts` [slots] of `inputs`."""
        offsets = torch.arange(self.window.shape[1], device=counts.device)
        self.window.copy_(batched_index(torch.cat([self.window, inputs], 1), counts[:, None] + offsets))


class SSMState(NamedTuple):
    """Each token decays the state, and then adds the outer product of its key and its value."""

    state: Tensor  # [slots, heads, key size, value size]
    keys: Tensor  # [slots, nodes, heads, key size]
    values: Tensor  # [slots, nodes, heads, value size]
    log_decays: Tensor  # [slots, nodes, heads, 1 or key size]: summed from the root to each node

    def commit(self, path: Tensor, path_lens: Tensor) -> None:
        keys, values, log_decays = (batched_index(nodes, path) for nodes in (self.keys, self.values, self.log_decays))
        total = batched_index(log_decays, path_lens - 1)
        is_padding = (torch.arange(path.shape[1], device=path.device) >= path_lens[:, None])[..., None, None]
        keys = (keys * (total[:, None] - log_decays).exp()).masked_fill(is_padding, 0)
        values = values.masked_fill(is_padding, 0)
        self.state.mul_(total.exp()[..., None])
        self.state.flatten(0, 1).baddbmm_(keys.permute(0, 2, 3, 1).flatten(0, 1), values.transpose(1, 2).flatten(0, 1))


LayerState = ConvState | SSMState
State = TypeVar("State", ConvState, SSMState)


@dataclass(frozen=True)
class StateSpec:
    """What one convolution or one recurrence needs for each sequence."""

    kind: type[LayerState]
    state_shape: tuple[int, ...]
    node_shapes: tuple[tuple[int, ...], ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of_conv(cls, inputs: Tensor, kernel_size: int) -> Self:
        channels = inputs.shape[-1]
        return cls(ConvState, (kernel_size - 1, channels), ((channels,),), inputs.dtype, inputs.device)

    @classmethod
    def of_ssm(cls, keys: Tensor, values: Tensor, log_decays: Tensor) -> Self:
        node_shapes = tuple(tuple(nodes.shape[2:]) for nodes in (keys, values, log_decays))
        return cls(SSMState, (*keys.shape[2:], values.shape[-1]), node_shapes, torch.float32, keys.device)

    def num_bytes(self, max_tree_nodes: int) -> int:
        return (prod(self.state_shape) + max_tree_nodes * sum(map(prod, self.node_shapes))) * self.dtype.itemsize


StateKey = tuple[int, type[LayerState]]  # a layer may have one state of each kind


class RecurrentCache:
    def __init__(self, specs: Mapping[StateKey, StateSpec], max_batch_size: int, max_tree_nodes: int) -> None:
        # Layers of one spec share their tensors, so that one kernel commits them all.
        self._groups: dict[StateSpec, list[Tensor]] = {}
        for spec, num_layers in Counter(specs.values()).items():
            shapes = [spec.state_shape, *((max_tree_nodes, *shape) for shape in spec.node_shapes)]
            self._groups[spec] = [
                torch.zeros(max_batch_size, num_layers, *shape, dtype=spec.dtype, device=spec.device)
                for shape in shapes
            ]
        self._places: dict[StateKey, tuple[StateSpec, int]] = {}
        num_placed: Counter[StateSpec] = Counter()
        for key, spec in specs.items():
            self._places[key] = spec, num_placed[spec]
            num_placed[spec] += 1

    def layer(self, layer_id: int, kind: type[State], slots: slice) -> State:
        spec, index = self._places[layer_id, kind]
        return kind(*(tensor[slots, index] for tensor in self._groups[spec]))

    def commit(self, slots: slice, path: Tensor, path_lens: Tensor) -> None:
        for spec, tensors in self._groups.items():
            num_layers = tensors[0].shape[1]
            paths, lengths = (
                values.to(spec.device)[:, None].expand(-1, num_layers, *values.shape[1:]).flatten(0, 1)
                for values in (path, path_lens)
            )
            spec.kind(*(tensor[slots].flatten(0, 1) for tensor in tensors)).commit(paths, lengths)

    def copy_sequence(self, source: int, destination: int) -> None:
        for tensors in self._groups.values():
            for tensor in tensors:
                tensor[destination] = tensor[source]
