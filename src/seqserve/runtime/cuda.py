"""How ONNX Runtime's CUDA provider is set up, checked and measured."""

from collections.abc import Callable, Iterable, Sequence
from timeit import repeat
from typing import Any

from .plan import Rows, Run, collate

CUDA = "CUDAExecutionProvider"

FLASH_ATTENTION, EFFICIENT_ATTENTION, UNFUSED_ATTENTION = 1, 2, 16  # bits of `sdpa_kernel`
PROVIDER_OPTIONS = {
    # Left to choose, Hopper and later take cuDNN's attention, which plans again for each shape.
    "sdpa_kernel": str(FLASH_ATTENTION | EFFICIENT_ATTENTION | UNFUSED_ATTENTION),
    # TF32 keeps 10 bits of each factor, as fp16 does. Layers in fp32 are there to keep more.
    "use_tf32": "0",
    # Only format 1 graphs hold Conv nodes. The default times every algorithm on each new shape.
    "cudnn_conv_algo_search": "HEURISTIC",
}

# Arithmetic on shapes is meant to stay on the CPU. These never are.
HEAVY_OPERATORS = {
    *("Conv", "Gelu", "Gemm", "MatMul", "MatMulNBits", "MultiHeadAttention", "RotaryEmbedding"),
    *(f"{kind}LayerNormalization" for kind in ("", "Simplified", "Skip", "SkipSimplified")),
}
INLINED = "_inlfunc_"  # starts the name of a node that came from an operator's body

RUN_SECONDS = 0.010  # a run this short keeps no other request waiting for long
LAUNCH_SHARE = 0.25  # the most of a full run's time that may be its fixed cost
MAX_BATCH_TOKENS = 32_768  # a row has a token or more, and attention launches under 65,536 rows


def misplaced(assignment: Iterable[Any]) -> list[Any]:
    """The network's heavy nodes that are not on the GPU. Framing belongs on the host."""
    return [
        node
        for part in assignment
        if part.ep_name != CUDA
        for node in part.get_nodes()
        if node.op_type in HEAVY_OPERATORS and not node.name.startswith(INLINED)
    ]


def measure_budget(run: Run, samples: Sequence[Rows]) -> int:
    """The padded tokens of a full run, from timing ever more copies of the middle sample."""
    sample = sorted(samples, key=lambda rows: rows.tokens)[len(samples) // 2]

    def seconds(copies: int) -> float:
        batch = collate([sample] * copies)
        # The first run at a size also loads kernels and grows the memory arena.
        return min(repeat(lambda: run(batch), number=1, repeat=3))

    return choose_budget(seconds, sample.tokens)


def choose_budget(seconds: Callable[[int], float], tokens: int) -> int:
    """A budget in tokens, given the time for so many copies of a sample that has `tokens`.

    A small run costs a GPU the same whatever its size, since launching kernels is all of it. The
    batch doubles until that cost is a small share, and further while the run stays short.
    """
    allowed = max(RUN_SECONDS, seconds(1) / LAUNCH_SHARE)
    copies = 1
    while 2 * copies * tokens <= MAX_BATCH_TOKENS and seconds(2 * copies) <= allowed:
        copies *= 2
    return copies * tokens
