"""Each rule for shapes and views, against torch at random sizes and layouts.

An operand is spelled with a letter for each size that varies and a digit for each that does not. Now and then
one size is drawn apart from the others with its letter, so that torch broadcasts or raises.
"""

import functools
import random

import pytest
import torch
import torch.nn.functional as F
from sizing import agree, num_built

from dsgraph._torch.templates import backward_shapes, shapes, views

aten = torch.ops.aten
LAYER = torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
WINDOW = torch.hann_window(6)
LSTM, GRU = torch.nn.LSTM(4, 3, 2).eval(), torch.nn.GRU(4, 3, bidirectional=True, batch_first=True).eval()
GPU_ONLY = """_pin_memory cudnn_batch_norm _scaled_dot_product_flash_attention _fused_rms_norm
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention cudnn_batch_norm_backward
    _fused_rms_norm_backward _scaled_dot_product_flash_attention_backward
    _scaled_dot_product_efficient_attention_backward _scaled_dot_product_cudnn_attention_backward""".split()


def each(names, *args, module=torch, **kwargs):
    """Gives a function that applies all the named ones to its tensors, with these further arguments."""
    return lambda *tensors: [getattr(module, name)(*tensors, *args, **kwargs) for name in names.split()]


def gradients(function):
    """Gives a function that runs the backward pass of each of this one's results."""

    @torch.enable_grad()
    def differentiated(*tensors):
        leaves = [x.clone().requires_grad_() for x in tensors]
        return torch.autograd.grad(
            sum(y.square().sum() for y in function(*leaves)), leaves, allow_unused=True
        )

    return differentiated


def index(x, size):
    """Positions below `size`, from any floats."""
    return (x.abs() * 100).long() % size


CASES = [
    # Views
    ("abc", lambda x: (aten.alias(x), x.detach(), x.permute(2, 0, 1), x.transpose(0, -1), x[0].t())),
    ("a1b", lambda x: (x.unsqueeze(1), x.unsqueeze(-1), x.squeeze(), x.squeeze(0), x.squeeze((0, 1)))),
    ("abc", lambda x: (x[2], x[:, -1], x[..., x.shape[2] - 3])),
    ("abc", lambda x: (x[1:], x[:, :4], x[..., -3:], x[2:-1:2], x[:, x.shape[0] :], x[..., : -x.shape[1]])),
    (
        "ab",
        lambda x: (
            x.split([2, x.shape[1] - 2], 1),
            x.chunk(2),
            aten.unsafe_split_with_sizes(x + 1, [1, len(x) - 1]),
        ),
    ),
    ("ab", lambda x: (x.split(4, 1), aten.unsafe_split(x + 1, 3))),
    ("3b", lambda x: x.unbind()),
    ("a1 ab", lambda x, y: (x.expand_as(y), x.expand(2, -1, 3), y.expand(x.shape[0], 1, -1, -1))),
    (
        "abc",
        lambda x: (
            x.reshape(-1),
            x.flatten(1),
            x.flatten(0, 1),
            x.reshape(x.shape[1], -1),
            x[1:].reshape(1, -1),
        ),
    ),
    ("ab4", lambda x: (x.view(x.shape[0], -1, 2, 2), aten._unsafe_view(x + 1, [*x.shape[:2], 2, 2]) * 2)),
    ("ab", lambda x: x.reshape(2, -1)),
    (
        "ab",
        lambda x: (
            (x + 1).as_strided((x.shape[0], 2), (1, 2), 1),
            aten._reshape_alias(x, x.shape, x.stride()),
        ),
    ),
    ("ab", lambda x: (x.unfold(1, 3, 2), x.diagonal(), x.diagonal(1), x.diagonal(-1, 1, 0))),
    ("ab", lambda x: (x + 1).unsqueeze_(1).transpose_(0, 2).squeeze_(1)),
    # Elementwise
    (
        "ab ab",
        lambda x, y: (
            x * y,
            torch.atan2(x, y),
            torch.where(x > 0, x.shape[0], y),
            torch.max(x, y),
            torch.min(x, y),
        ),
    ),
    (
        "abc b1",
        lambda x, y: (x.masked_fill(y > 0, 2), torch.rsub(x, y), torch.floor_divide((x * 4).round(), 2)),
    ),
    ("ab b", lambda x, y: (x.add_(y), x.clone().copy_(y), x.clone().fill_(y[0]), x.clone().zero_())),
    ("ab b", lambda x, y: each("__lshift__ __rshift__", module=aten)(index(x, 9), index(y, 3))),
    ("a3b", lambda x: (F.prelu(x, torch.ones(3) / 2), torch.normal(x, x.abs()), torch.normal(x, 2.0))),
    (
        "abc",
        lambda x: (*each("softmax log_softmax cumsum cumprod logcumsumexp", 1)(x), aten._safe_softmax(x, 1)),
    ),
    ("abc", lambda x: (x.clone(), x.double(), x.tril(), x.triu(1), x.roll(2, 1), x.flip(0), x.nan_to_num())),
    ("abc", each("zeros_like ones_like rand_like randn_like")),
    ("abc", lambda x: (torch.empty_like(x).fill_(1), torch.full_like(x, 3), torch.randint_like(x, 5))),
    ("abc", each("hardswish hardsigmoid hardtanh hardshrink softshrink gelu silu mish elu celu", module=F)),
    ("abc", lambda x: (F.leaky_relu(x), F.softplus(x), F.threshold(x, 0, 2), F.glu(torch.cat([x, x], 2)))),
    (
        "ab",
        lambda x: (x.clone().normal_(), x.clone().uniform_(), x.clone().exponential_(), x.clone().random_(5)),
    ),
    (
        "ab",
        lambda x: (
            x.sigmoid().bernoulli(),
            x.clone().bernoulli_(0.5),
            x.bernoulli(0.5),
            aten.native_dropout(x, 0.5, True),
        ),
    ),
    (
        "ab c",
        lambda x, y: (
            torch.isin(index(x, 5), 2),
            torch.isin(index(x, 5), index(y, 5)),
            torch.bucketize(x.contiguous(), y.sort()[0]),
        ),
    ),
    ("ab", each("sort cummax cummin", 1)),
    # From nothing
    (
        "ab",
        lambda x: (
            *each("zeros ones rand randn", x.shape)(),
            torch.empty(x.shape).fill_(2),
            torch.full(x.shape, 2),
        ),
    ),
    (
        "ab",
        lambda x: (
            x.new_zeros(x.shape[1]),
            x.new_ones(x.shape),
            x.new_full(x.shape, 2),
            x.new_empty(x.shape[0]).zero_(),
        ),
    ),
    (
        "ab",
        lambda x: (
            torch.empty_strided(x.shape, (1, x.shape[0])).copy_(x),
            x.new_empty_strided(x.shape, (1, x.shape[0])).copy_(x),
        ),
    ),
    (
        "ab",
        lambda x: (
            torch.arange(x.shape[0]),
            torch.arange(*x.shape),
            torch.arange(x.shape[0], -1, -2).float(),
        ),
    ),
    ("ab", lambda x: (torch.linspace(0, 1, x.shape[0]), torch.eye(x.shape[0]), torch.eye(*x.shape))),
    # Products
    ("ab bc c", lambda x, y, z: (x @ y, torch.addmm(z, x, y), y @ z, z @ z, torch.addmv(x[0], y, z))),
    ("abc acd b1", lambda x, y, z: (torch.bmm(x, y), torch.baddbmm(z, x, y))),
    ("a2b4 a2c8", lambda q, pairs: F.scaled_dot_product_attention(q, *pairs.chunk(2, -1))),
    ("ab bc", lambda x, y: aten._int_mm((x * 9).char(), (y * 9).char())),
    (
        "3a4",
        lambda x: (
            LSTM(x),
            GRU(x.transpose(0, 1)),
        ),
    ),
    ("ab", F.logsigmoid),
    ("ab", lambda x: aten._fft_c2c(aten._fft_r2c(x, [1], 0, True), [0], 0, True)),
    ("a", lambda x: torch.stft(x.repeat(9), 8, 3, 6, WINDOW, return_complex=True)),
    ("a4b4 a2c4 bc", lambda q, k, mask: F.scaled_dot_product_attention(q, k, k, mask, enable_gqa=True)),
    ("ab4 ab", lambda x, mask: (LAYER(x), LAYER(x, src_key_padding_mask=mask > 2))),
    ("ab4", lambda x: [LAYER.self_attn(x, x, x, average_attn_weights=each) for each in (True, False)]),
    ("ab4", lambda x: LAYER.self_attn(x, x, x, need_weights=False)),
    # Reductions and norms
    ("abc", each("sum mean amax amin argmax argmin logsumexp nansum prod count_nonzero var std", 1)),
    ("abc", lambda x: ((x > 0).any(0, keepdim=True), (x > 0).all(), x.max(), x.min(), x.norm(dim=(0, 2)))),
    (
        "abc",
        lambda x: (*each("max min median", 1)(x), *each("var_mean std_mean", 2, keepdim=True)(x), x.topk(3)),
    ),
    (
        "ab4 b4",
        lambda x, w: (
            F.layer_norm(x, (4,)),
            F.layer_norm(x, w.shape, w),
            torch.native_layer_norm(x, (4,), None, None, 0.1),
        ),
    ),
    ("a4bc", lambda x: (F.group_norm(x, 2, eps=0.1), F.instance_norm(x, eps=0.1))),
    ("a4b 4", lambda x, m: F.batch_norm(x, m, m.exp())),
    ("a4b 4", lambda x, m: aten._batch_norm_no_update(x, m, m, m, m.exp(), 0.1, 0.1)[0]),
    ("a4b 4", lambda x, m: aten._native_batch_norm_legit_no_training(x, m, m, m, m.exp(), 0.1, 0.1)[0]),
    # Indexing and joining
    (
        "ab cd",
        lambda x, y: (
            F.embedding(index(y, 2), x),
            x[index(y, 2)],
            x[:, index(y, 2)],
            x.index_select(1, index(y[0], 2)),
        ),
    ),
    (
        "abc d d",
        lambda x, i, j: (
            x[index(i, 2), :, index(j, 2)],
            aten._unsafe_index(x, [None, index(i, 2), index(j, 2)]),
        ),
    ),
    ("ab cd", lambda x, y: x.gather(0, index(y, 2))),
    (
        "ab cb cb",
        lambda x, i, y: (
            x.scatter(0, index(i, 2), 3.0),
            x.scatter_add(0, index(i, 2), y),
            x.scatter_reduce(0, index(i, 2), y, "amax"),
        ),
    ),
    (
        "ab c cb",
        lambda x, i, y: (
            x.index_add(0, index(i, 2), y),
            x.index_fill(0, index(i, 2), 2),
            torch.cat([x, y]).index_copy(0, torch.arange(i.shape[0]), y),
        ),
    ),
    ("ab c b", lambda x, i, y: (x.index_put((index(i, 2),), y), x.index_put((x > 0,), y[0]))),
    ("ab cb ad", lambda x, y, z: (torch.cat([x, y]), torch.cat([x, z, torch.ones(0)], -1))),
    ("ab ab", lambda x, y: (torch.stack([x, y], 1), x.repeat(2, 1, y.shape[0]))),
    # Images
    ("a3bc", lambda x: (F.pad(x, (1, 2, -1, 0), value=2), F.pad(x, (0, -x.shape[3] % 4)))),
    (
        "a2bc",
        lambda x: [
            F.pad(y, (2, 1) * (y.ndim - 2), mode)
            for mode in ("reflect", "replicate")
            for y in (x[..., 0], x, x[..., None].expand(-1, -1, -1, -1, 3))
        ],
    ),
    (
        "a4bc 6233 6",
        lambda x, w, b: (F.conv2d(x, w, b, groups=2), F.conv2d(x, w, None, (2, 3), (0, 2), (1, 2), 2)),
    ),
    ("a4b 423", lambda x, w: (F.conv1d(x[:, :2], w, stride=2), F.conv_transpose1d(x, w, None, 2, 1, 1))),
    (
        "a3bc",
        lambda x: (
            F.max_pool2d(x, 3, 2, 1),
            F.max_pool2d(x, 2, ceil_mode=True, return_indices=True),
            F.avg_pool2d(x, 3, 3, 1, True),
        ),
    ),
    (
        "a3bc",
        lambda x: [
            F.interpolate(x, scale_factor=by, mode=mode)
            for by in (2, 1.5)
            for mode in ("nearest", "bilinear", "bicubic")
        ],
    ),
    (
        "a3bc de",
        lambda x, y: [
            F.interpolate(x, y.shape, mode=mode, antialias="bi" in mode)
            for mode in ("nearest-exact", "bilinear", "bicubic")
        ],
    ),
    ("a3b", lambda x: (F.interpolate(x, scale_factor=2), F.interpolate(x, 5, mode="linear"))),
    (
        "12abc",
        lambda x: [F.interpolate(x, x.shape[2:][::-1], mode=mode) for mode in ("nearest", "trilinear")],
    ),
    (
        "a4bc",
        lambda x: (F.adaptive_avg_pool2d(x, (2, 3)), F.adaptive_avg_pool2d(x, 1), F.pixel_shuffle(x, 2)),
    ),
    ("12abc", lambda x: F.max_pool3d(x, (2, 3, 1), 2, (0, 1, 0), ceil_mode=True)),
    ("a3bc ade2", lambda x, grid: F.grid_sample(x, grid, align_corners=False)),
    (
        "ab",
        gradients(each("hardtanh hardswish hardsigmoid leaky_relu elu softplus mish logsigmoid", module=F)),
    ),
    ("a4", gradients(lambda x: [x.softmax(0), x.log_softmax(1), F.glu(x), x[1:], x[:, 1], F.dropout(x)])),
    ("ab", gradients(lambda x: torch.native_dropout(x, 0.5, True)[:1])),
    ("ab ab", gradients(each("mse_loss smooth_l1_loss huber_loss", module=F))),
    (
        "ab ab",
        gradients(lambda x, y: [F.binary_cross_entropy(x.sigmoid(), y.detach().sigmoid(), reduction="none")]),
    ),
    ("ab ab", gradients(lambda x, y: [F.binary_cross_entropy_with_logits(x, y.detach())])),
    ("a3 a3bc", gradients(lambda *xs: [F.cross_entropy(x, x.argmin(1)) for x in xs])),
    ("a4 bc", gradients(lambda weight, x: [F.embedding((x > 0).long(), weight)])),
    ("a4b 4", gradients(lambda x, w: [F.layer_norm(x.mT, [4], w).sin(), F.group_norm(x, 2, w).sin()])),
    ("a4b 4", gradients(lambda x, w: [F.batch_norm(x, None, None, w, None, True).sin()])),
    (
        "a2bc 9233",
        gradients(lambda x, w: [F.conv2d(x, w / 9, None, 2, 1), F.max_pool2d(x, 2), F.avg_pool2d(x, 2)]),
    ),
    ("a2bc", gradients(lambda x: [F.adaptive_avg_pool2d(x, 2), F.interpolate(x[0], scale_factor=2)])),
    (
        "a2bc",
        gradients(
            lambda x: [F.interpolate(x, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear")]
        ),
    ),
    (
        "a2bc",
        gradients(
            lambda x: [
                F.pad(y, [1] * n, mode) for y, n in ((x, 4), (x[0], 2)) for mode in ("reflect", "replicate")
            ]
        ),
    ),
    (
        "a2b4 a2c4",
        gradients(lambda q, k: [F.scaled_dot_product_attention(q.contiguous(), *[k.contiguous()] * 2)]),
    ),
]


def operands(spelling, sizes, orders, apart=0.0):
    def tensor(letters, order):
        shape = [
            int(x) if x.isdigit() else sizes[x] + (random.random() < apart) * random.randint(1, 3)
            for x in letters
        ]
        return torch.randn([shape[axis] for axis in order]).permute(*map(order.index, range(len(shape))))

    return tuple(map(tensor, spelling.split(), orders))


def calls(spelling, count):
    """The first calls make a template in which each size of each operand is a symbol of its own."""
    orders = [list(range(len(letters))) for letters in spelling.split()]
    for order in orders:
        choice = random.random()
        if choice < 0.3:
            random.shuffle(order)
        elif choice < 0.5 and len(order) > 2:
            order.append(order.pop(1))
    yield operands(spelling, dict(zip("abcde", (13, 14, 17, 16, 19), strict=True)), orders, apart=0.7)
    for _ in range(2):
        yield operands(
            spelling, dict(zip("abcde", sorted(random.sample(range(5, 13), 5)), strict=True)), orders
        )
    for _ in range(count):
        sizes = {x: random.choice([0, 1, 2, 3, *range(2, 13)]) for x in "abcde"}
        yield operands(spelling, sizes, orders, apart=0.05)


@pytest.mark.parametrize("case", range(len(CASES)))
def test_a_case_serves_other_sizes_as_torch_would(case, request):
    (spelling, function), built = CASES[case], 0
    for seed in range(40 if request.config.getoption("--long") else 3):
        random.seed(seed)
        built += num_built(agree(function, calls(spelling, 14)))
    assert built


def test_every_rule_has_a_case(monkeypatch):
    unused = {*shapes.RULES, *backward_shapes.RULES, *views.RULES} - set(GPU_ONLY)

    def noting(name, rule, *args, **kwargs):
        result = rule(*args, **kwargs)
        unused.discard(name)
        return result

    for table in (shapes.RULES, backward_shapes.RULES, views.RULES):
        for name, rule in table.items():
            monkeypatch.setitem(table, name, functools.partial(noting, name, rule))
    for spelling, function in CASES:
        orders = [list(range(len(letters))) for letters in spelling.split()]
        rounds = (6, 8, 10, 7, 5), (8, 10, 12, 9, 7)
        agree(
            function, [operands(spelling, dict(zip("abcde", sizes, strict=True)), orders) for sizes in rounds]
        )
    assert not unused, " ".join(sorted(unused))
