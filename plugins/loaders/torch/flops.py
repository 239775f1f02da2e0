"""Counts the floating-point operations of a torch network's matrix products, convolutions and attention.

The counts equal those of `torch.utils.flop_counter`. That counter omits the CPU's fused kernels.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


def count_call_flops(function: Callable[[], object]) -> int:
    with _ProductCounter() as counter:
        function()
    return 2 * counter.product_count


def warm_up() -> None:
    """The first count in a process imports torch's compiler, which takes longer than most evaluations."""
    count_call_flops(partial(torch.ones, 1))


class _ProductCounter(TorchDispatchMode):
    product_count = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # In inference mode, composite operators such as `linear` arrive whole.
        with self:
            result = function.decompose(*args, **kwargs or {})
        if result is NotImplemented:
            result = function(*args, **kwargs or {})
            self.product_count += _count_products(function.overloadpacket.__name__, args, result)
        return result


def _count_products(operator: str, arguments: Sequence[Any], result: Any) -> int:
    match operator, arguments:
        case ("mm" | "bmm" | "mv", (left, *_)) | ("addmm" | "baddbmm" | "addmv", (_, left, *_)):
            return result.numel() * left.shape[-1]
        case "convolution" | "_convolution", (inputs, weight, _, _, _, _, is_transposed, *_):
            return (inputs if is_transposed else result).numel() * weight.shape[1:].numel()
        case "mkldnn_rnn_layer", (inputs, weight_ih, weight_hh, *_):
            return inputs.shape[:-1].numel() * (weight_ih.numel() + weight_hh.numel())
        case "_scaled_dot_product_flash_attention_for_cpu", (query, key, value, *_):
            return _count_attention(query, key, value)
        case "_native_multi_head_attention", (query, key, value, *_):
            return _count_attention_layer(query, key, value)
        case "_transformer_encoder_layer_fwd", (tokens, *_):
            feed_forward_size = arguments[14].numel() + arguments[16].numel()
            return _count_attention_layer(tokens, tokens, tokens) + tokens.shape[:-1].numel() * feed_forward_size
    return 0


def _count_attention(query: Tensor, key: Tensor, value: Tensor) -> int:
    return query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _count_attention_layer(query: Tensor, key: Tensor, value: Tensor) -> int:
    """The attention itself, and the projections of the query, key, value and output."""
    return _count_attention(query, key, value) + query.shape[-1] * (2 * query.numel() + key.numel() + value.numel())
