"""Networks on padded nodes, `[B, L, F]`, in which an event's real nodes come first.

Each returns node states `[B, L, width]`, 0 for padding, and event summaries `[B, 2 * width + 1]`.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from jaggraph.models._layers import at_least_float32, mlp, summarize


class Transformer(nn.Module):
    """Self-attention over each event's nodes, with a class token that summarises the event.

    It has no position encoding, so the order of the nodes does not matter.

    Args:
        in_features: The number of features of each node.
        width: The number of hidden features.
        depth: The number of layers.
        dropout: The dropout rate.
        heads: The number of attention heads, which must divide `width`.
    """

    def __init__(
        self, in_features: int, width: int = 64, depth: int = 2, dropout: float = 0.0, heads: int = 4
    ) -> None:
        super().__init__()
        if heads < 1 or width % heads:
            raise ValueError(f"width ({width}) must be a multiple of heads ({heads})")
        self.embed = mlp(in_features, width, 2)
        self.token = nn.Parameter(torch.randn(1, 1, width) * 0.02)
        self.layers = nn.ModuleList(_Attention(width, heads, dropout) for _ in range(depth))
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The states of the nodes, `[B, L, width]`, and a summary of each event, `[B, 2 * width + 1]`.

        Args:
            x: The nodes' features, `[B, L, F]`.
            mask: True for the real nodes, `[B, L]`.
        """
        is_real = mask[..., None]
        embedded = self.embed(x.where(is_real, 0))
        tokens = self.token.expand(x.shape[0], -1, -1)
        states = torch.cat([tokens, embedded], dim=1)  # [B, 1 + L, W]
        # The token is always visible, so an event with no nodes still has something to attend to.
        visible = pad(mask, (1, 0), value=True)[:, None, None]
        for layer in self.layers:
            states = layer(states, visible)
        states = self.norm(states)

        token_states = states[:, 0]
        node_states = states[:, 1:].where(is_real, 0)
        totals = at_least_float32(node_states).sum(1)
        return node_states, summarize(token_states, totals, mask.sum(1))


class _Attention(nn.Module):
    """A pre-norm encoder layer. In evaluation, torch's own ignores autocast on the CPU and then fails."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.feed = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width),
            nn.GELU(),
            nn.Linear(2 * width, width),
            nn.Dropout(dropout),
        )

    def forward(self, x: Tensor, visible: Tensor) -> Tensor:
        """Takes and gives `[B, L, W]`. `visible`, `[B, 1, 1, L]`, has the nodes that may be attended to."""
        projected = self.project(x).unflatten(2, (3, self.heads, -1))  # [B, L, 3, heads, W / heads]
        query, key, value = projected.permute(2, 0, 3, 1, 4)  # each [B, heads, L, W / heads]
        attended = scaled_dot_product_attention(query, key, value, visible)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        out: Tensor = x + self.feed(x)
        return out


class GRU(nn.Module):
    """A GRU that reads each event's nodes in their order, and stops before the padding.

    Args:
        in_features: The number of features of each node.
        width: The number of hidden features.
        depth: The number of layers.
        dropout: The dropout rate.
    """

    def __init__(self, in_features: int, width: int = 64, depth: int = 2, dropout: float = 0.0) -> None:
        super().__init__()
        # Torch drops out between layers only, and warns if there is just one.
        between_layers = dropout if depth > 1 else 0.0
        self.rnn = nn.GRU(in_features, width, depth, batch_first=True, dropout=between_layers)

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """The states of the nodes, `[B, L, width]`, and a summary of each event, `[B, 2 * width + 1]`.

        Args:
            x: The nodes' features, `[B, L, F]`, with the padding on the right.
            lengths: The number of real nodes in each event, `[B]`.
        """
        padded_length = x.shape[1]
        slots = torch.arange(padded_length, device=x.device)
        is_real = (slots < lengths.to(x.device)[:, None])[..., None]  # [B, L, 1]
        # Packing refuses an empty sequence, so it gets one step of zeros, whose result is discarded.
        steps = pad(x.where(is_real, 0), (0, 0, 0, 1))  # [B, L + 1, F]
        if torch.onnx.is_in_onnx_export():
            # Packing cannot be exported. It only saves work, as no real node comes after padding.
            states = _states_in_onnx(self.rnn, steps)
        else:
            states = _states_by_packing(self.rnn, steps, lengths.cpu().clamp(min=1))

        counts = is_real.sum((1, 2))  # `lengths`, on the device of `x`
        events = torch.arange(x.shape[0], device=x.device)
        last_slots = (counts - 1).clamp(min=0)
        last_states = states[events, last_slots].where(counts[:, None] > 0, 0)
        node_states = states[:, :padded_length].where(is_real, 0)
        totals = at_least_float32(node_states).sum(1)
        return node_states, summarize(last_states, totals, counts)


def _states_by_packing(rnn: nn.GRU, x: Tensor, lengths: Tensor) -> Tensor:
    """The states of `rnn`, `[B, L, W]`, for the first `lengths` steps of `x`, `[B, L, F]`."""
    packed_x = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    packed_states, _ = rnn(packed_x)
    states, _ = pad_packed_sequence(packed_states, batch_first=True, total_length=x.shape[1])
    return states


def _states_in_onnx(rnn: nn.GRU, x: Tensor) -> Tensor:
    """The states of `rnn`, from ONNX's own operator. Torch cannot export a length that depends on data."""
    width = rnn.hidden_size
    # Torch stacks the weights of the reset, update and new gates. ONNX has the update gate first.
    rows_by_gate = torch.arange(3 * width).view(3, width)
    onnx_rows = rows_by_gate[[1, 0, 2]].flatten()

    steps = x.transpose(0, 1)  # [L, B, F]
    for layer in rnn.all_weights:
        # ONNX's tensors have an axis of directions, of which there is one.
        input_weights, state_weights, *biases = [weights[onnx_rows][None] for weights in layer]
        states = torch.onnx.ops.symbolic(
            "GRU",
            (steps, input_weights, state_weights, torch.cat(biases, dim=1)),
            {"hidden_size": width, "linear_before_reset": 1},
            dtype=steps.dtype,
            shape=(steps.shape[0], 1, steps.shape[1], width),  # [L, directions, B, W]
        )
        steps = states[:, 0]
    return steps.transpose(0, 1)
