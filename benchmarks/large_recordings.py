"""How the cost of a first call grows with the number of ops. It should grow in proportion.

python benchmarks/large_recordings.py [--torch] [--ops 100000]
"""

import argparse
import ctypes
import importlib
import time

import dsgraph as dg

WIDTH = 32


def chain(x, ops):
    for _ in range(ops // 2):
        x = (x + 1) * 0.5
    return [x]


def writes_to_an_argument(x, ops):
    for i in range(ops // 2):
        x[i % WIDTH].add_(1)
    return [x]


def writes_to_a_temporary(x, ops):
    return writes_to_an_argument(x.clone(), ops)


def many_temporaries(x, ops):
    """All are alive at once. Every other one dies, which leaves holes too small for those that follow."""
    small = [x[0] + i for i in range(ops // 6)]
    total = sum(small[::2]) + sum(part.amax() for part in small[:: ops // 60])
    large = [x[:2] * total.amax() + i for i in range(ops // 12)]
    return [sum(part.amax() for part in large[::-1] + small[::-2])]


def many_outputs(x, ops):
    return [x[0] + i for i in range(ops // 2)]


def reshuffles(x, ops):
    """Each is a view of the last that no one set of strides describes."""
    for _ in range(ops // 3):
        x = x.T.contiguous().view(WIDTH, -1)
    return [x + 1]


PROGRAMS = [chain, writes_to_an_argument, writes_to_a_temporary, many_temporaries, many_outputs, reshuffles]


def example(library, start=0):
    return library.arange(start, start + WIDTH * 15, dtype=library.float64).view(WIDTH, 15)


def seconds_to_record(library, program, ops):
    graphed, x = dg.Graphed(program, strict=True), example(library)
    ctypes.CDLL(None).malloc_trim(0)  # or only the larger size would pay for new pages
    start = time.process_time()
    graphed(x, ops)
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--torch", action="store_true", help="record torch's ops, not dsgraph's")
    parser.add_argument("--ops", type=int, default=100_000)
    options = parser.parse_args()
    library = importlib.import_module("torch") if options.torch else dg
    sizes = options.ops // 4, options.ops
    print(f"| CPU µs per op | {sizes[0]} ops | {sizes[1]} ops | Ratio |\n|---|---|---|---|")
    for program in PROGRAMS:
        seconds_to_record(library, program, 120)
        small, large = (1e6 * seconds_to_record(library, program, ops) / ops for ops in sizes)
        print(f"| {program.__name__} | {small:.1f} | {large:.1f} | {large / small:.2f} |", flush=True)


if __name__ == "__main__":
    main()
