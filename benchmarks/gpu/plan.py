"""The checks in their order: the riskiest and the most telling first, since time may run out."""

from functools import partial

from benchmarks.gpu import checks, comparisons, kernels, own_models, sweep, training
from benchmarks.gpu.runner import Check
from benchmarks.workloads import PRODUCTS, REDDIT


def _fit(name: str, seconds: float = 45, **options: object) -> Check:
    return Check(f"fit, {name}", partial(training.replay, **options), seconds, pretends=True)


def _own(subject: str, names: list[str]) -> Check:
    part = partial(own_models.steps, names=names)
    return Check(f"to_minibatch, {subject}", part, 30, pretends=True)


def _tests(subject: str, paths: list[str], seconds: float) -> Check:
    part = partial(checks.kernels, subject=subject, paths=paths)
    return Check(f"tests of the {subject}", part, seconds)


CHECKS = [
    _fit("fp32", 120, target_ms=2),  # it also compiles the CPU's kernels
    _fit("host features", features="pinned", target_ms=5),
    Check("tests of the CUDA branches", checks.branches, 120),
    _fit("bf16", precision="bf16", target_ms=1),
    _fit("tf32", precision="tf32"),
    Check("own loop, products", partial(comparisons.step, full=PRODUCTS), 45, pretends=True),
    Check("to_minibatch, own model", comparisons.own_model, 45, pretends=True),
    _own("a batch norm", own_models.NORMS),
    Check("kernels", kernels.measure, 75),
    _tests("kernels", checks.KERNEL_TESTS, 90),
    Check("edge features", comparisons.edge_features, 30, pretends=True),
    _own("other layers", own_models.LAYERS),
    Check("to_minibatch, inference", own_models.inference, 30, pretends=True),
    *(
        _fit(variant, workload=REDDIT, variant=variant)
        for variant in ("maxpool", "gcn", "meanpool")
    ),
    Check("inference", training.inference, 45, pretends=True),
    Check("to_minibatch, mag", comparisons.mag, 45, pretends=True),
    Check("repeatability", checks.repeatability, 60),
    Check("own loop, reddit", partial(comparisons.step, full=REDDIT), 60, pretends=True),
    Check("aggregation", comparisons.aggregation, 120),
    _tests("layers", checks.LAYER_TESTS, 150),
]
SWEEP = [Check("sweep", sweep.measure, 465)]
