"""The settings of one gated delta-net layer, which the CPU and CUDA versions both follow."""

from dataclasses import dataclass

UNIT_EPS = 1e-6  # added to the squared length of Q and of K


@dataclass(frozen=True)
class DeltaNetShape:
    """The layer takes two rows for each token: `qkv` [qkv_size], and `decay` [2 * value_heads], which is b and then a.

    `qkv` goes through a causal convolution by channel and a SiLU, and Q and K are scaled to unit length. Each value
    head's state decays by exp(-exp(log_rate) * softplus(a + time_bias)), and takes a delta-rule step of sigmoid(b).
    The result is the state read with Q / sqrt(key_dim), under an RMS norm by head. The gate is left to the next stage.
    """

    key_heads: int
    value_heads: int  # adjacent ones share a key head
    key_dim: int
    value_dim: int
    conv_size: int  # how many tokens the convolution reads
    norm_eps: float

    @property
    def qkv_size(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.attended_size

    @property
    def attended_size(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def group_size(self) -> int:
        """How many value heads share a key head."""
        return self.value_heads // self.key_heads

    @property
    def matrices_size(self) -> int:
        return self.attended_size * self.key_dim

    @property
    def state_size(self) -> int:
        """The float32 values that a sequence keeps: a matrix for each value head, and the convolution's last inputs."""
        return self.matrices_size + (self.conv_size - 1) * self.qkv_size
