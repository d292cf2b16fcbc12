"""What differs when torch's tensors are on a GPU: capturing its ops along with ours."""

import collections
import functools
import gc
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from dsgraph import _C
from dsgraph._base.objects import leaves
from dsgraph._torch import dispatch, gpu_memory, private
from dsgraph._torch.schema import Op, tensors_in

_CAPTURABLE = frozenset(
    """_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention
    _scaled_dot_product_cudnn_attention mm bmm mv dot addmm baddbmm addmv _addmm_activation convolution
    native_layer_norm native_group_norm native_batch_norm cudnn_batch_norm _batch_norm_no_update
    _native_batch_norm_legit_no_training _fused_rms_norm _softmax _safe_softmax _log_softmax
    _thnn_fused_gru_cell _thnn_fused_lstm_cell max_pool2d_with_indices avg_pool2d _adaptive_avg_pool2d
    adaptive_max_pool2d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d
    upsample_bilinear2d upsample_bicubic2d _upsample_nearest_exact2d grid_sampler_2d im2col col2im
    pixel_shuffle pixel_unshuffle constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d
    replication_pad2d cat stack repeat flip roll tril triu embedding index_select gather index index_put
    index_copy index_add scatter scatter_add select_scatter slice_scatter copy _to_copy clone where
    sum mean amax amin max min argmax argmin any all prod var std var_mean cumsum cumprod logsumexp
    linalg_vector_norm topk gelu glu silu hardswish hardsigmoid hardtanh leaky_relu elu softplus mish
    _prelu_kernel floor_divide native_dropout rand rand_like randn randn_like uniform normal bernoulli
    randint masked_fill fill abs rsub eq ne lt le gt ge convolution_backward native_layer_norm_backward
    native_group_norm_backward native_batch_norm_backward cudnn_batch_norm_backward _fused_rms_norm_backward
    max_pool2d_with_indices_backward avg_pool2d_backward _adaptive_avg_pool2d_backward
    embedding_dense_backward upsample_nearest2d_backward upsample_bilinear2d_backward elu_backward
    _scaled_dot_product_flash_attention_backward softplus_backward glu_backward slice_backward
    nll_loss2d_forward nll_loss2d_backward _scaled_dot_product_cudnn_attention_backward""".split()
)
"""With the pointwise ones, the ops known only to queue kernels. Trying the others is not an option, because a
failed capture can damage torch's allocator."""


def is_capturable(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> bool:
    if not op.is_aten or not (op.base_name in _CAPTURABLE or torch.Tag.pointwise in op.tags):
        return False
    if op.name in ("masked_fill.Tensor", "normal.Tensor_Tensor", "normal.float_Tensor"):  # they read a value
        return False
    if op.base_name == "index_put":  # masks and sums need the host
        accumulates = args[3] if len(args) > 3 else kwargs.get("accumulate", False)
        if accumulates or any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1])):
            return False
    # A generator has to be registered with a graph beforehand, and a number in the result came from a wait.
    return (
        all(tensor.is_cuda for tensor in tensors_in((args, kwargs, result)))
        and not any(isinstance(leaf, torch.Generator) for leaf in leaves((args, kwargs)))
        and all(isinstance(leaf, torch.Tensor | None) for leaf in leaves(result))
    )


def allows_tf32(op: Op) -> bool:
    in_cudnn = op.base_name == "convolution" and private.is_cudnn_enabled()
    return bool(private.float32_precision("cuda", "conv" if in_cudnn else "matmul") == "tf32")


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and private.is_capturing()


_capture_lock = threading.RLock()
"""The collector's switch and torch's generators are the whole process's."""
_idle_streams: collections.defaultdict[str, list[int]] = collections.defaultdict(list)


def _capture_on(side: Any, graph: torch.cuda.CUDAGraph, enqueue: Callable[[int], None]) -> None:
    # Beginning a capture writes to generator state that other graphs read, so it has to stay in order.
    current = torch.cuda.current_stream()
    side.wait_stream(current)
    with torch.cuda.stream(side):
        with torch.inference_mode(False):  # that state has to be writable in either mode
            graph.capture_begin(capture_error_mode="thread_local")
        try:
            enqueue(side.cuda_stream)
        finally:
            graph.capture_end()
    current.wait_stream(side)


def capture(device: str, enqueue: Callable[[int], None]) -> tuple[Callable[[], None], int]:
    """Gives a function that launches the graph, and the bytes that the graph keeps.

    Torch owns the capture, since its allocator and its generator have to know of it. Each live graph has a
    stream of its own, because torch keeps a cuBLAS workspace per stream, in the memory of whichever graph
    first needed it.
    """
    with _capture_lock:
        idle = _idle_streams[device]
        stream = idle.pop() if idle else _C.cuda_new_stream(device)
        graph = torch.cuda.CUDAGraph()
        weakref.finalize(graph, idle.append, stream)
        collects = gc.isenabled()
        gc.disable()  # a collection could destroy another graph, which is not allowed meanwhile
        try:
            with torch.cuda.device(device):
                _capture_on(torch.cuda.ExternalStream(stream, device), graph, enqueue)
        except RuntimeError as error:
            if "out of memory" in str(error):  # from torch's allocator, or from the driver
                raise MemoryError(str(error)) from None
            raise
        finally:
            if collects:
                gc.enable()
    return graph.replay, gpu_memory.pool_bytes(graph)


@functools.cache
def fuses_approximate_gelu() -> bool:
    """Whether the GELU that torch fuses into a product is the one with tanh, as cuBLASLt's is."""

    def is_nearer_to_tanh() -> bool:
        ones = torch.ones(8, 8, dtype=torch.float32, device="cuda")
        fused = private.activated_product(ones[0] * -10.5, ones, ones, use_gelu=True)[0, 0].item()
        exact, approximate = (F.gelu(torch.tensor(-2.5), approximate=way).item() for way in ("none", "tanh"))
        return bool(abs(fused - approximate) < abs(fused - exact))

    return bool(dispatch.unseen(is_nearer_to_tanh))
