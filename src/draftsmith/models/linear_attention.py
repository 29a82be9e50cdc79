"""Short convolutions, Gated DeltaNet and Mamba-2 over a tree of tokens.

transformers' layers call a few functions of their own module for these. During our forward passes they get the ones
here, just as attention layers get our attention function. A prefill still uses transformers' chunked kernels.

The chunked form of a recurrence (arXiv 2406.06484, 2405.21060) relates tokens through a causal mask. With the tree
mask in its place, one pass gives every node the output of its own path.
"""

import inspect
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from draftsmith.models.decode_backend import ForwardBatch
from draftsmith.models.introspection import Patch, UnsupportedModelError
from draftsmith.models.recurrent_cache import ConvState, RecurrentCache, SSMState, State, StateKey, StateSpec
from draftsmith.models.tensors import batched_index

# Each function for a whole chunk, with the one that a layer calls for a single token.
_DELTA_RULES = {
    "torch_chunk_gated_delta_rule": "torch_recurrent_gated_delta_rule",
    "chunk_kimi_delta_attention": "recurrent_kimi_delta_attention",
}
_L2_NORM_EPS = 1e-6


class TreeMetadata:
    """What the layers on one device need to know of a forward pass."""

    def __init__(self, batch: ForwardBatch, device: torch.device) -> None:
        self.slots = batch.slots
        self.tree_mask = batch.tree_mask.to(device)
        self.prefill_lens = None if batch.prefill_lens is None else batch.prefill_lens.to(device)
        self.is_new_sequence = batch.seq_lens.to(device) == 0
        _, query_len, self.num_nodes = self.tree_mask.shape
        self.new_nodes = slice(self.num_nodes - query_len, self.num_nodes)
        self._conv_taps: dict[int, Tensor] = {}

    @cached_property
    def is_padding(self) -> Tensor:
        assert self.prefill_lens is not None
        return torch.arange(self.num_nodes, device=self.prefill_lens.device) >= self.prefill_lens[:, None]

    def conv_taps(self, kernel_size: int) -> Tensor:
        """Return [batch, query_len, kernel size]: each node's last inputs, as indices into window and nodes."""
        if kernel_size not in self._conv_taps:
            visible = F.pad(self.tree_mask, (kernel_size - 1, 0), value=True)
            self._conv_taps[kernel_size] = visible.byte().argsort(dim=-1, stable=True)[..., -kernel_size:]
        return self._conv_taps[kernel_size]


class LayerCache:
    """A mixer gets this as its `cache`. It hands it on to our functions, as the cache or as the initial state."""

    def __init__(self, layer_id: int, cache: RecurrentCache, metadata: TreeMetadata) -> None:
        self.metadata = metadata
        self._layer_id = layer_id
        self._cache = cache

    def state(self, kind: type[State], describe: Callable[[], StateSpec]) -> State:
        state = self._cache.layer(self._layer_id, kind, self.metadata.slots)
        if self.metadata.prefill_lens is not None:  # the slot may still hold an earlier sequence
            state[0].masked_fill_(self.metadata.is_new_sequence.view(-1, *[1] * (state[0].ndim - 1)), 0)
        return state

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> "LayerCache":
        return self

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    def update_recurrent_state(self, state: object, layer_idx: int, state_idx: int = 0) -> None:
        if state is not None:  # our functions store the state themselves, and return none
            raise UnsupportedModelError("its recurrent layers are neither a gated delta rule nor Mamba-2")


class ProbeCache(LayerCache):
    """Notes which states a layer asks for, and gives it empty ones."""

    def __init__(self, layer_id: int, specs: dict[StateKey, StateSpec], metadata: TreeMetadata) -> None:
        self.metadata = metadata
        self._layer_id = layer_id
        self._specs = specs

    def state(self, kind: type[State], describe: Callable[[], StateSpec]) -> State:
        key = (self._layer_id, kind)
        if key in self._specs:
            raise UnsupportedModelError("a layer of it has several convolutions or recurrences")
        self._specs[key] = describe()
        cache = RecurrentCache({key: self._specs[key]}, 1, self.metadata.num_nodes)
        return cache.layer(self._layer_id, kind, self.metadata.slots)


def find_mixers(layer: nn.Module) -> list[nn.Module]:
    """Return the modules that keep a state. Each kind of them has a short convolution."""
    return [module for module in layer.modules() if any(isinstance(child, nn.Conv1d) for child in module.children())]


def function_patches(mixer: nn.Module) -> list[Patch]:
    module: Any = inspect.getmodule(type(mixer))
    if not hasattr(module, "causal_conv1d_forward"):
        raise UnsupportedModelError("its convolutions do not call transformers' causal_conv1d_forward")
    patches = [Patch(module, "causal_conv1d_forward", partial(_causal_conv, module.causal_conv1d_fn))]
    if hasattr(module, "mamba2_scan_forward"):
        patches.append(Patch(module, "mamba2_scan_forward", partial(_mamba2_scan, module.mamba2_chunk_scan)))
    for chunk_name, step_name in _DELTA_RULES.items():
        if hasattr(module, chunk_name):
            delta_rule = partial(_delta_rule, getattr(module, chunk_name))
            patches += [Patch(module, chunk_name, delta_rule), Patch(module, step_name, delta_rule)]
    return patches


def _causal_conv(
    prefill_kernel: Callable[..., Tensor],
    conv1d: nn.Conv1d,
    hidden_states: Tensor,
    cache: LayerCache,
    layer_idx: int,
    activation: str | None = None,
    **_: Any,
) -> Tensor:
    """The input and the output are [batch, channels, query_len]."""
    if conv1d.dilation != (1,):
        raise UnsupportedModelError("it has a dilated convolution")
    metadata = cache.metadata
    inputs = hidden_states.mT
    weight = conv1d.weight[:, 0]
    (kernel_size,) = conv1d.kernel_size
    state = cache.state(ConvState, partial(StateSpec.of_conv, inputs, kernel_size))
    if metadata.prefill_lens is not None:
        output = prefill_kernel(torch.cat([state.window, inputs], 1).mT, weight, conv1d.bias, activation=activation)
        state.append(inputs, metadata.prefill_lens)
        return output[..., kernel_size - 1 :]

    state.inputs[:, metadata.new_nodes] = inputs
    history = torch.cat([state.window, state.inputs[:, : metadata.num_nodes]], 1)
    taps = batched_index(history, metadata.conv_taps(kernel_size).flatten(1)).unflatten(1, (-1, kernel_size))
    output = (taps.float() * weight.T.contiguous()).sum(2)
    if conv1d.bias is not None:
        output = output + conv1d.bias
    return (ACT2FN[activation](output) if activation else output).to(inputs.dtype).mT


def _delta_rule(
    prefill_kernel: Callable[..., tuple[Tensor, Tensor]],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    g: Tensor,
    beta: Tensor,
    initial_state: LayerCache,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """The tensors are [batch, query_len, heads, ...]. The log decay `g` is for a head, or for each key channel."""
    metadata = initial_state.metadata
    num_heads = value.shape[2]
    query, key = (_repeat_heads(heads, num_heads) for heads in (query, key))
    log_decays = g.view(*value.shape[:3], -1)
    state = initial_state.state(SSMState, partial(StateSpec.of_ssm, key, value, log_decays))
    if metadata.prefill_lens is not None:
        # A token that neither decays the state nor writes to it leaves it as it was.
        output, final_state = prefill_kernel(
            query,
            key,
            value,
            g=log_decays.masked_fill(metadata.is_padding[..., None, None], 0).view_as(g),
            beta=beta.masked_fill(metadata.is_padding[..., None], 0),
            initial_state=state.state.contiguous(),
            output_final_state=True,
            use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        )
        state.state.copy_(final_state)
        return output, None

    query, key = query.float(), key.float()
    if use_qk_l2norm_in_kernel:
        query, key = (heads * (heads.square().sum(-1, keepdim=True) + _L2_NORM_EPS).rsqrt() for heads in (query, key))
    query = query * query.shape[-1] ** -0.5
    output = _tree_recurrence(state, metadata, query, key, value.float(), log_decays.float(), beta.float())
    return output.to(value.dtype), None


def _mamba2_scan(
    prefill_kernel: Callable[..., tuple[Tensor, Tensor]],
    mixer: Any,
    hidden_states: Tensor,
    B: Tensor,
    C: Tensor,
    dt: Tensor,
    cache: LayerCache,
    **_: Any,
) -> Tensor:
    """Mamba-2 is linear attention in which C is the query, B the key, and the input times `dt` the value."""
    metadata = cache.metadata
    inputs = hidden_states.unflatten(-1, (mixer.num_heads, mixer.head_dim))
    B, C = (groups.unflatten(-1, (mixer.n_groups, mixer.ssm_state_size)) for groups in (B, C))
    key = _repeat_heads(B, mixer.num_heads).float()
    A = -mixer.A_log.float().exp()
    dt = F.softplus(dt.float() + mixer.dt_bias).clamp(*mixer.time_step_limit)
    log_decays = (dt * A)[..., None]
    state = cache.state(SSMState, partial(StateSpec.of_ssm, key, inputs, log_decays))
    if metadata.prefill_lens is not None:
        dt = dt.masked_fill(metadata.is_padding[..., None], 0)
        options = {"chunk_size": mixer.chunk_size, "D": mixer.D, "return_final_states": True}
        output, final_state = prefill_kernel(inputs, dt, A, B, C, initial_states=state.state.mT.contiguous(), **options)
        state.state.copy_(final_state.mT)
    else:
        query = _repeat_heads(C, mixer.num_heads).float()
        output = _tree_recurrence(state, metadata, query, key, inputs * dt[..., None], log_decays)
        output = output + inputs * mixer.D[:, None]
    return output.flatten(2).to(hidden_states.dtype)


def _tree_recurrence(
    state: SSMState,
    metadata: TreeMetadata,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decays: Tensor,
    beta: Tensor | None = None,
) -> Tensor:
    """Return the output of each new node, and store what it would add to the state. `beta` selects the delta rule."""
    new = metadata.new_nodes
    num_old = new.start
    query_len = query.shape[1]
    mask = metadata.tree_mask
    state.keys[:, new] = key
    # Decays are sums along a path. The part before the new nodes is that of the last old ancestor, which is its least.
    path_decays = torch.einsum("bqn,bnhd->bqhd", mask[..., new].float(), log_decays)
    if num_old:
        old_decays = state.log_decays[:, None, :num_old] * mask[..., :num_old, None, None]
        path_decays = path_decays + old_decays.amin(2)
    state.log_decays[:, new] = path_decays

    # From here on, heads come before nodes. Keys read the state too, to find what it already predicts for them.
    readers = torch.stack([query] if beta is None else [query, key], 1).permute(0, 3, 1, 2, 4)  # [b, h, r, q, d]
    keys, decays = (nodes[:, : new.stop].transpose(1, 2) for nodes in (state.keys, state.log_decays))
    decayed = readers * decays[:, :, None, new].exp()
    from_state = (decayed.flatten(2, 3) @ state.state).unflatten(2, (-1, query_len))
    between = (decays[:, :, new, None] - decays[:, :, None]).masked_fill(~mask[:, None, ..., None], -torch.inf).exp()
    if between.shape[-1] == 1:
        scores = (readers @ keys[:, :, None].mT) * between[:, :, None, ..., 0]
    else:
        scores = torch.einsum("bhrqd,bhqnd->bhrqn", readers, between * keys[:, :, None])

    values = state.values[:, : new.stop].transpose(1, 2)
    value = value.transpose(1, 2)
    if beta is not None:
        # A node writes the error of what its ancestors predict. They come first, so the system is triangular.
        beta = beta.mT[..., None]
        key_scores = scores[:, :, 1]
        error = value - from_state[:, :, 1]
        if num_old:
            error = error - key_scores[..., :num_old] @ values[:, :, :num_old]
        value = beta * error
        if query_len > 1:
            value = torch.linalg.solve_triangular(beta * key_scores[..., new], value, upper=False, unitriangular=True)
    values[:, :, new] = value
    return (from_state[:, :, 0] + scores[:, :, 0] @ values).transpose(1, 2).contiguous()


def _repeat_heads(heads: Tensor, num_heads: int) -> Tensor:
    return heads[:, :, :, None].expand(-1, -1, -1, num_heads // heads.shape[2], -1).flatten(2, 3)
