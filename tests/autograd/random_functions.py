"""Seeded functions of three 4x4 tensors, which run under either library."""

import random

UNARY = ("sin", "cos", "tanh", "sigmoid", "neg")
BINARY = ("add", "sub", "mul")
SHAPE = (4, 4)


def one_node_steps(seed):
    """(method, operand positions) for ops that are one node in both libraries."""
    chance, steps = random.Random(seed), []
    for known in range(3, 3 + chance.randint(1, 25)):
        name = chance.choice(UNARY + BINARY * 2)
        steps.append((name, [chance.randrange(known) for _ in range(1 + (name in BINARY))]))
    return steps


def run_steps(steps, inputs):
    values = list(inputs)
    for name, (first, *others) in steps:
        values.append(getattr(values[first], name)(*(values[i] for i in others)))
    return values


def _through_row(m, a, b, i):
    a = a.clone()
    a[i].mul_(b[0])
    return a


def _through_stale_view(m, a, b, i):
    a = a.clone()
    view = a.transpose(0, 1)
    a.add_(b.sin())
    view[i:].mul_(0.5)
    return view


def _assigned(m, a, b, i):
    a = a.clone()
    a[:, i] = b[i]
    a[i, :2] = 0.25
    return a


def _into_plain_memory(m, a, b, i):
    plain = m.constant([[1.0] * 4] * 4)
    plain[i:].copy_(a[i:] * b[:1])
    return plain


STEPS = [
    lambda m, a, b, i: getattr(a, UNARY[i])(),
    lambda m, a, b, i: a * b,
    lambda m, a, b, i: a - b[i] * 0.5,
    lambda m, a, b, i: a / (b.abs() + 1),
    lambda m, a, b, i: a * 1 + m.constant([0.5, 1.0, 2.0, 3.0]) * b[:, i : i + 1],
    lambda m, a, b, i: (a @ b.transpose(0, 1)).tanh(),
    lambda m, a, b, i: a.softmax(i % 2) + b.mean(i // 2, keepdim=True),
    lambda m, a, b, i: m.where(a.sin() > 0.3, a, b * 2),
    lambda m, a, b, i: a.detach() * b,
    lambda m, a, b, i: m.cat([a[: 1 + i % 3], b[1 + i % 3 :]]),
    lambda m, a, b, i: m.cat(a.split(2, 1)[::-1], 1) + b.argmax(1),
    lambda m, a, b, i: a.permute(1, 0).reshape(2, 8).cumsum(1).reshape(4, 4).sin(),
    lambda m, a, b, i: a[i].expand(4, 4) + m.F.layer_norm(b + m.constant([0.0, 1.0, 2.0, 3.0]), (4,)),
    lambda m, a, b, i: a.clone().add_(b).sigmoid_(),
    _through_row,
    _through_stale_view,
    _assigned,
    _into_plain_memory,
]


def mixed_function(seed):
    """Views, writes, broadcasts and ops with no derivative. It takes a Library first."""
    chance = random.Random(seed)
    plan = [
        (chance.choice(STEPS), chance.randrange(known), chance.randrange(known), chance.randrange(4))
        for known in range(3, 3 + chance.randint(2, 12))
    ]
    results = [-1, *(chance.randrange(3 + len(plan)) for _ in range(2))]

    def function(m, *inputs):
        values = list(inputs)
        for step, a, b, i in plan:
            values.append(step(m, values[a], values[b], i))
        return [values[i] for i in results]

    return function
