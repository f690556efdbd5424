"""A mask of padding, order and window, which attention applies without making it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.functional import pad

from tvm_tile.runtime.arrays.torch_modes import tracer_finder
from tvm_tile.runtime.attention import attention as array_attention

from .custom_ops import autocast
from .lazy import LazyTensor
from .ops import attention

_FEW_KEYS = 128
"""Among these, there are too few tiles to repay the kernels that find the dead ones."""
_find_tracer = tracer_finder(torch)


class Pattern(NamedTuple):
    """Which keys a query keeps, as `tt.attention` has it."""

    causal: bool
    window: tuple[int, int | None] | None = None


class LazyMask(LazyTensor):
    """To PyTorch's ops, an additive [batch, 1, queries, keys] mask of zeros and the dtype's least number."""

    pattern: Pattern
    count: Tensor | None
    """How many keys there are up to the last query's own, if not all. A static cache has unused ones."""
    known_count: int | None
    """The same, for eager code only. Compiled code that read it would compile again at each step."""
    is_token: Tensor | None
    """[batch, keys], and false for padding. None if there is none."""
    is_dead: Tensor | None
    """[batch, 1, queries, 1], and true for a query that keeps no key. None if there is none."""
    block_maps: dict[Any, Tensor]
    """The first layer of each kind finds one for the others."""

    @staticmethod
    def make(
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: Any,
        pattern: Pattern,
        count: Tensor | int | None = None,
        is_token: Tensor | None = None,
    ) -> "LazyMask":
        mask: LazyMask = LazyTensor.placeholder(shape, dtype, device).as_subclass(LazyMask)
        mask.pattern, mask.is_token, mask.block_maps = pattern, is_token, {}
        mask.dense = mask.count = mask.known_count = mask.is_dead = None
        if count is not None:
            mask.count = count if isinstance(count, Tensor) else torch.full((), count, device=device)
            mask.known_count = None if torch.compiler.is_compiling() else int(count)
        if is_token is not None:
            (starts, stops), before = mask.key_ranges(), pad(is_token.cumsum(1), (1, 0))
            is_dead = before[:, starts] == before[:, stops]
            if torch.compiler.is_compiling() or is_dead.any():
                mask.is_dead = is_dead[:, None, :, None]
        return mask

    def key_ranges(self) -> tuple[Tensor, Tensor]:
        """The first key that each query keeps by its position, and the one after its last."""
        (queries, keys), (left, right) = self.shape[2:], self.pattern.window or (None, None)
        own = torch.arange(-queries, 0, device=self.device) + (keys if self.count is None else self.count)
        right = 0 if self.pattern.causal else right
        starts = torch.zeros_like(own) if left is None else own - left
        stops = torch.full_like(own, keys) if right is None else own + right + 1
        return starts.clamp(0, keys), stops.clamp(0, keys)

    def compute(self) -> Tensor:
        (starts, stops), keys = self.key_ranges(), torch.arange(self.shape[3], device=self.device)
        keeps = (starts[:, None] <= keys) & (keys < stops[:, None])
        if self.is_token is not None:
            keeps = keeps & self.is_token[:, None, None]
        zeros = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        return zeros.masked_fill_(~keeps, torch.finfo(self.dtype).min)

    def serves(self, q: Tensor, k: Tensor, v: Tensor) -> bool:
        """Whether `attend` gives what the dense mask would. A dead row's gradient needs all its scores."""
        if self.dense is not None or self.shape[2:] != (q.shape[2], k.shape[2]):
            return False
        if self.is_token is not None and self.shape[0] != q.shape[0]:
            return False
        return self.is_dead is None or not _need_gradients(q, k, v)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, **options: Any) -> Any:
        """Attention under this mask. A dead row gives zeros: see `with_dead_rows`."""
        is_token = self.is_token
        if self.count is not None and (torch.compiler.is_compiling() or self.known_count is None):
            options["kv_lengths"] = self.count.expand(q.shape[0])
        elif self.count is not None:  # Views need no kernel of their own.
            used = slice(self.known_count)
            k, v = k[:, :, used], v[:, :, used]
            bias, is_token = (None if each is None else each[..., used] for each in (bias, is_token))
        causal, window = self.pattern
        is_within_window = (
            causal and window is not None and statically_known_true(k.shape[2] <= window[0] + 1)
        )
        options |= {"causal": causal, "window": None if is_within_window else window}
        if is_token is None:
            return attention(q, k, v, mask=bias, **options)
        keeps = is_token[:, None, None]
        if not statically_known_true(k.shape[2] <= _FEW_KEYS):
            if bias is None and not options["dropout"] and _suit_array_calls(q, k, v, options["sinks"]):
                return self._attend_by_blocks(*autocast(q, k, v), mask=keeps, **options)
            options |= self._without_trailing_padding(is_token)
        mask = keeps if bias is None else torch.where(keeps, bias, -torch.inf)
        return attention(q, k, v, mask=mask, **options)

    def _without_trailing_padding(self, is_token: Tensor) -> dict[str, Any]:
        """Options for a custom op, which takes no block map. None where lengths would move the diagonal."""
        (queries, keys), is_causal = self.shape[2:], self.pattern.causal
        starts_together = is_causal and self.count is None and queries == keys
        if not (starts_together or self.pattern == Pattern(causal=False)):
            return {}
        ends = torch.arange(1, keys + 1, device=self.device) * is_token
        return {"kv_lengths": ends.amax(1), "causal": "top_left" if is_causal else False}

    def _attend_by_blocks(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        kind = q.shape, k.shape, v.shape, q.dtype, options["engine"], options["softcap"]
        out = q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2)
        blocks = self.block_maps.get(kind)
        *results, self.block_maps[kind] = array_attention(
            q, k, v, blocks=blocks, return_blocks=True, out=out, **options
        )
        return results if options["return_lse"] else out

    def with_dead_rows(self, out: Tensor, v: Tensor) -> Tensor:
        """Added to a score, the least number swallows it. So a dead row weighs all the keys alike."""
        if self.is_dead is None:
            return out
        means = v.mean(2, keepdim=True).to(out.dtype).repeat_interleave(out.shape[1] // v.shape[1], 1)
        return torch.addcmul(out, self.is_dead, means)


def _suit_array_calls(q: Tensor, *others: Tensor | None) -> bool:
    if torch.compiler.is_compiling() or type(q) is not Tensor or q.is_meta:
        return False
    return not (_need_gradients(q, *others) or _find_tracer(q))


def _need_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
