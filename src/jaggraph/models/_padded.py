"""Networks on padded nodes, `[B, L, F]`, in which an event's real nodes come first.

Each returns node states `[B, L, width]`, 0 for padding, and event summaries `[B, 2 * width + 1]`.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from jaggraph.models._layers import at_least_float32, mlp, summarize


class Transformer(nn.Module):
    """Masked self-attention with a class token and no position encoding, so node order does not matter."""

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
        """`mask`, `[B, L]`, is true for real nodes."""
        states = self.embed(x.where(mask[..., None], 0))
        states = torch.cat([self.token.expand(x.shape[0], -1, -1), states], dim=1)
        # The token is always visible, so an event with no nodes still has something to attend to.
        visible = pad(mask, (1, 0), value=True)[:, None, None]
        for layer in self.layers:
            states = layer(states, visible)
        states = self.norm(states)
        nodes = states[:, 1:].where(mask[..., None], 0)
        return nodes, summarize(states[:, 0], at_least_float32(nodes).sum(1), mask.sum(1))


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
        # [B, L, 3 * W] -> 3 x [B, heads, L, W / heads]
        query, key, value = self.project(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.merge(
            scaled_dot_product_attention(query, key, value, visible).transpose(1, 2).flatten(2)
        )
        out: Tensor = x + self.feed(x)
        return out


class GRU(nn.Module):
    """A GRU over each event's nodes in their order, packed so that it never reads padding."""

    def __init__(self, in_features: int, width: int = 64, depth: int = 2, dropout: float = 0.0) -> None:
        super().__init__()
        self.rnn = nn.GRU(in_features, width, depth, batch_first=True, dropout=dropout if depth > 1 else 0.0)

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """`lengths`, `[B]`, is each event's number of real nodes."""
        length = x.shape[1]
        mask = (torch.arange(length, device=x.device) < lengths.to(x.device)[:, None])[..., None]
        # Packing refuses an empty sequence, so it gets one step of zeros, whose result is discarded.
        steps = pad(x.where(mask, 0), (0, 0, 0, 1))
        if torch.onnx.is_in_onnx_export():
            # Packing cannot be exported. It only saves work, as no real node comes after padding.
            states = _in_onnx(self.rnn, steps)
        else:
            packed = pack_padded_sequence(
                steps, lengths.cpu().clamp(min=1), batch_first=True, enforce_sorted=False
            )
            states, _ = pad_packed_sequence(self.rnn(packed)[0], batch_first=True, total_length=length + 1)
        counts = mask.sum((1, 2))
        last = states[torch.arange(x.shape[0], device=x.device), (counts - 1).clamp(min=0)]
        states, last = states[:, :length].where(mask, 0), last.where(counts[:, None] > 0, 0)
        return states, summarize(last, at_least_float32(states).sum(1), counts)


def _in_onnx(rnn: nn.GRU, x: Tensor) -> Tensor:
    """The states of `rnn`, from ONNX's own operator. Torch cannot export a length that depends on data."""
    x, width = x.transpose(0, 1), rnn.hidden_size
    gates = torch.arange(3 * width).view(3, width)[[1, 0, 2]].flatten()  # ONNX has the update gate first.
    for layer in rnn.all_weights:
        of_input, of_state, *biases = (each[gates][None] for each in layer)
        x = torch.onnx.ops.symbolic(
            "GRU",
            (x, of_input, of_state, torch.cat(biases, dim=1)),
            {"hidden_size": width, "linear_before_reset": 1},
            dtype=x.dtype,
            shape=(x.shape[0], 1, x.shape[1], width),  # [L, directions, B, W]
        )[:, 0]
    return x.transpose(0, 1)
