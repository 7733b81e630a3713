"""Reads the matrices of AWQ and GPTQ checkpoints."""

import numpy as np

from logitrt.build.weights.formats.int4 import INT32, NIBBLES_PER_WORD, Int4Matrix
from logitrt.build.weights.formats.matrix import FindTensor, find_if_present, unpack_nibbles
from logitrt.build.weights.quantization import WHOLE_ROW, FourBitQuantization
from logitrt.plugins.gemm.formats import LinearFormat
from logitrt.utils.arrays import DTYPES, Array, ceil_div

_ONE_IN_EACH_NIBBLE = np.uint32(0x11111111)
_AWQ_NIBBLE_OF_COLUMN = [0, 4, 1, 5, 2, 6, 3, 7]


class FourBitMatrix(Int4Matrix):
    def __init__(self, find: FindTensor, inputs: int, quantization: FourBitQuantization, stored_group: int) -> None:
        self._quantization = quantization
        self._qweight = find("qweight")
        self._qzeros = find("qzeros")
        scales = find("scales")
        g_idx = find("g_idx") if quantization.reordered else find_if_present(find, "g_idx")
        super().__init__(
            name=self._qweight.name,
            rows=scales.shape[-1] if scales.shape else 0,
            inputs=inputs,
            held_as=LinearFormat("int4", stored_group, quantization.reordered),
            scheme=f"{quantization.method} with group_size={quantization.group_size}",
            group_size=inputs if quantization.group_size == WHOLE_ROW else quantization.group_size,
            scales=scales,
        )
        self._check_tensors()
        if g_idx is not None:
            self._follow_groups(g_idx, "desc_act")

    def _check_tensors(self) -> None:
        groups = ceil_div(self.inputs, self._group_size)
        if self._quantization.method == "awq":
            self._check(self._qweight, (self.inputs, self.rows // NIBBLES_PER_WORD), INT32)
        else:
            self._check(self._qweight, (self.inputs // NIBBLES_PER_WORD, self.rows), INT32)
        self._check(self._qzeros, (groups, ceil_div(self.rows, NIBBLES_PER_WORD)), INT32)
        self._check(self._scales, (groups, self.rows), DTYPES.values())

    def _scales_by_output(self) -> Array:
        return self._scales.map().T

    def _unpacked_weights(self) -> Array:
        words = self._qweight.map()
        return self._unpack_outputs(words) if self._quantization.method == "awq" else unpack_nibbles(words.T)

    def _unpacked_zeros(self) -> Array:
        words = self._qzeros.map()
        if not self._quantization.zeros_less_one:
            return self._unpack_outputs(words)
        if not self._quantization.is_by_gptqmodel and _could_be_by_autogptq(words):
            return (self._unpack_outputs(words) + 1) & 15  # as AutoGPTQ reads them
        # GPTQModel subtracts from the whole word, so a zero point of 0 has borrowed from the next nibble.
        return self._unpack_outputs(words.view(np.uint32) + _ONE_IN_EACH_NIBBLE)

    def _unpack_outputs(self, words: Array) -> Array:
        """From [n, outputs / 8] words to [outputs, n] nibbles."""
        nibbles = unpack_nibbles(words)
        if self._quantization.method == "awq":
            by_word = nibbles.reshape(len(words), -1, NIBBLES_PER_WORD)
            nibbles = by_word[:, :, _AWQ_NIBBLE_OF_COLUMN].reshape(len(words), -1)
        return nibbles[:, : self.rows].T


def _could_be_by_autogptq(zero_words: Array) -> bool:
    """AutoGPTQ ORs a zero point of 0 into its word as -1, which sets that nibble and every later one to 15."""
    is_15 = unpack_nibbles(zero_words).reshape(-1, NIBBLES_PER_WORD) == 15
    return bool((is_15[:, 1:] >= is_15[:, :-1]).all())
