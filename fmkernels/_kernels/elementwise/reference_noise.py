"""The noise stream in plain torch. docs/noise.md defines it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def philox(counter: Sequence[Tensor], key: Sequence[Tensor]) -> list[Tensor]:
    """Philox4x32-10. Each word is held in an int64, whose products wrap to the right 64 bits."""
    word0, word1, word2, word3 = counter
    key0, key1 = key
    for _ in range(10):
        product0, product1 = word0 * 0xD2511F53, word2 * 0xCD9E8D57
        word0, word1 = ((product1 >> 32) ^ word1 ^ key0) & _WORD, product1 & _WORD
        word2, word3 = ((product0 >> 32) ^ word3 ^ key1) & _WORD, product0 & _WORD
        key0, key1 = key0 + 0x9E3779B9, key1 + 0xBB67AE85
    return [word0, word1, word2, word3]


def draw(
    seed: Tensor, first_index: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> Tensor:
    index = torch.full((), first_index, dtype=torch.int64, device=seed.device)
    for size, stride in zip(shape, strides):
        index = index[..., None] + stride * torch.arange(size, device=seed.device)
    counter, zero = index >> 2, torch.zeros_like(index)
    words = philox(
        [counter & _WORD, counter >> 32, zero, zero], [seed & _WORD, (seed >> 32) & _WORD]
    )

    second_pair = (index & 2) != 0
    radius_word = torch.where(second_pair, words[2], words[0])
    angle_word = torch.where(second_pair, words[3], words[1])
    uniform = ((radius_word >> 1) | 1).float().to(dtype) * 2.0**-31
    signed_angle_word = (angle_word ^ 0x80000000) - 0x80000000
    angle = signed_angle_word.to(dtype) * (math.pi * 2.0**-31)
    return (-2 * uniform.log()).sqrt() * torch.where((index & 1) != 0, angle.sin(), angle.cos())
