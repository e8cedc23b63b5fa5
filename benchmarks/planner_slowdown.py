"""Fits the model of slowdown to half of Lucid's measured pairs, and gives its error on the other half.

    python benchmarks/planner_slowdown.py single_data.csv colocate_info.csv

docs/benchmarks.md says whose files these are. Exits 1 if the error is over its budget, or if the fit is not
the constant that the product uses.
"""

from __future__ import annotations

import csv
import random
import sys
from statistics import fmean

from slurm_fraction.planner.slowdown import OVERLAP, speeds

BUDGET = 0.06
SEED = 0
JOB = ("model", "dataset", "batchsize", "amp")


def read(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def measured_pairs(singles, pairs):
    """For each pair, both jobs' SM use alone, and both jobs' speed together."""
    alone = {tuple(row[key] for key in JOB): float(row["gpu_util"]) for row in read(singles)}
    return [
        (
            [alone[tuple(row[key + side] for key in JOB)] for side in "12"],
            [float(row["speed" + side]) for side in "12"],
        )
        for row in read(pairs)
    ]


def errors(pairs, overlap):
    """Of each pair's mean speed. A positive error promises more than was measured."""
    return [fmean(speeds(uses, overlap)) - fmean(measured) for uses, measured in pairs]


def mean_error(pairs, overlap):
    return fmean(map(abs, errors(pairs, overlap)))


def main(paths):
    if not paths:
        print("Skipped: this needs Lucid's single_data.csv and colocate_info.csv as arguments.")
        return 0
    if len(paths) != 2:
        sys.exit(__doc__)
    pairs = measured_pairs(*paths)
    random.Random(SEED).shuffle(pairs)
    fitted_on, held_out = pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :]
    overlap = min((step / 100 for step in range(101)), key=lambda overlap: mean_error(fitted_on, overlap))
    error = mean_error(held_out, overlap)
    each_job = fmean(abs(a - b) for uses, real in held_out for a, b in zip(speeds(uses, overlap), real))
    print(f"Fitted on {len(fitted_on)} pairs: overlap {overlap}. The product uses {OVERLAP}.")
    print(f"On the other {len(held_out)}, the mean error of a pair's mean speed is {error:.3f}.")
    print(f"Its bias is {fmean(errors(held_out, overlap)):+.3f}, and one job's mean error is {each_job:.3f}.")
    print(f"With no overlap the error is {mean_error(held_out, 0):.3f}.")
    print("Summed SM use, pairs, measured speed, modelled speed")
    for low, high in ((0, 100), (100, 120), (120, 140), (140, 160), (160, 180), (180, 200)):
        band = [(uses, real) for uses, real in held_out if low < sum(uses) <= high]
        measured = fmean(fmean(real) for _, real in band)
        modelled = fmean(fmean(speeds(uses, overlap)) for uses, _ in band)
        print(f"  {low}-{high}%  {len(band)}  {measured:.2f}  {modelled:.2f}")
    return 0 if error <= BUDGET and overlap == OVERLAP else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
