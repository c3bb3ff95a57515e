"""Factoring one low-rank update: `thin_svd` against `torch.svd_lowrank` on the dense product."""

import argparse
import statistics
import timeit

import torch

from epaup.cli.terminal import print_table
from epaup_tx.read.from_e_paup import thin_svd


def compare(size: int, rank: int, repeats: int) -> list[str]:
    left, right = torch.randn(2, size, rank)
    dense = left @ right.T  # Forming it is not counted against the peer.

    def ours():
        return thin_svd(left.numpy(), right.numpy())

    def theirs():
        return torch.svd_lowrank(dense, q=rank)

    times, errors = [], []
    for factor in (ours, theirs):
        u, s, v = (torch.as_tensor(part).float() for part in factor())
        errors.append(f"{((u * s) @ v.T - dense).norm() / dense.norm():.0e}")
        times.append(statistics.median(timeit.repeat(factor, number=1, repeat=repeats)))
    shown = [f"{1e3 * seconds:.2f} ms" for seconds in times]
    return [f"{size} x {size}, rank {rank}", *shown, f"{times[1] / times[0]:.0f}x", *errors]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[4096, 8192])
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    torch.manual_seed(0)
    header = ["update", "epaup", "svd_lowrank", "faster", "our error", "its error"]
    print_table(header, [compare(size, options.rank, options.repeats) for size in options.sizes])


if __name__ == "__main__":
    main()
