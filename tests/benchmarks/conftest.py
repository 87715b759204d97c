"""Times contenders side by side, and prints their ratios after the run."""

import statistics
import time

import pytest
import torch

RESULTS = pytest.StashKey[list[str]]()


def pytest_collection_modifyitems(items):
    for item in items:
        if "race" in item.fixturenames:
            item.add_marker(pytest.mark.timeout(1200))


def seconds(run):
    start = time.perf_counter()
    run()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


@pytest.fixture
def report(request):
    """Adds a line to the summary."""
    lines = request.config.stash.setdefault(RESULTS, [])
    lines.append(request.node.name)
    return lambda line: lines.append(f"    {line}")


@pytest.fixture
def race(benchmark, report):
    """`race(contenders, targets=, rounds=)` returns how many times as fast as each peer the first contender is.

    Every round runs every contender once, so a slow spell of the machine hits them all. A ratio is the median of the
    rounds' ratios. pytest-benchmark's own table shows the first contender.
    """

    def run(contenders, *, targets=None, rounds=7):
        ours, *peers = contenders
        times = {name: [] for name in contenders}
        for contender in contenders.values():
            seconds(contender)

        def run_peers():
            for name in peers:
                times[name].append(seconds(contenders[name]))

        benchmark.pedantic(lambda: times[ours].append(seconds(contenders[ours])), setup=run_peers, rounds=rounds)
        report(f"{ours:42}{statistics.median(times[ours]) * 1e3:10.2f} ms")
        ratios = {}
        for name in peers:
            each = [peer / own for peer, own in zip(times[name], times[ours])]
            ratios[name] = statistics.median(each)
            line = f"{name:42}{statistics.median(times[name]) * 1e3:10.2f} ms {ratios[name]:6.2f}x"
            line += f" ({min(each):.2f} to {max(each):.2f})"
            if target := (targets or {}).get(name):
                line += f"  target {target}x: {'met' if ratios[name] >= target else 'MISSED'}"
            report(line)
        benchmark.extra_info["ratios"] = ratios
        return ratios

    return run


def pytest_terminal_summary(terminalreporter, config):
    if lines := config.stash.get(RESULTS, []):
        terminalreporter.section("each peer's time over Abreast's")
        for line in lines:
            terminalreporter.line(line)
