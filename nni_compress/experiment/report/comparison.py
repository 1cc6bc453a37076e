"""The comparison of the dense and the compressed model, in the terminal and in the report."""

from __future__ import annotations

from nni_compress.experiment.reading.sections import Spec
from nni_compress.support.tables import format_table

TITLES = {
    "params": "parameters",
    "nonzeros": "non-zeros",
    "macs": "MACs a batch",
    "bytes": "file size",
    "latency_ms": "latency a batch",
}


def show(key: str, value: float | None, result: Spec) -> str:
    """Format `value` with the unit and precision that suit `key`, which is `metric` or a cost."""
    if value is None:
        return "not a number"
    if key == "metric":
        return f"{value:.2%}" if result["metric"] == "accuracy" else f"{value:.5g}"
    if key == "latency_ms":
        return f"{value:,.2f} ms"
    if key == "bytes":
        return f"{value:,.0f} B"
    return f"{value:,.0f}"


def comparison_rows(result: Spec) -> list[list[str]]:
    """Return a row of title, dense value, compressed value and gain for the metric and each cost.

    A cost's gain is the ratio of dense to compressed. The metric's is the difference, which for
    accuracy is in percentage points.
    """
    rows = []
    for key, title in {"metric": f"test {result['metric']}", **TITLES}.items():
        before, after = result["dense"][key], result["compressed"][key]
        if key != "metric":
            gain = f"{before / after:.1f}x" if after else ""
        elif before is None or after is None:
            gain = ""
        elif result["metric"] == "accuracy":
            gain = f"{100 * (after - before):+.2f}"
        else:
            gain = f"{after - before:+.3g}"
        rows.append([title, show(key, before, result), show(key, after, result), gain])
    intervals = [result[side].get("interval", []) for side in ("dense", "compressed")]
    if any(intervals):
        cells = (" to ".join(show("metric", end, result) for end in each) for each in intervals)
        rows.insert(1, ["95% interval", *cells, ""])
    return rows


def remarks(result: Spec) -> list[str]:
    """Return sentences on the size of the test data, and on each stage that measured a fidelity."""
    count = result.get("test_samples")
    size = [f"The test data has {count:,} sample{'s' * (count > 1)}."] if count else []
    if "gguf_bytes" in result:
        size.append(
            f"The GGUF file has {result['gguf_bytes']:,} B. The latencies are torch's, and say "
            "nothing of llama.cpp's."
        )
    return size + [
        f"After stage {index} ({stage['stage']}) the model had {fidelity['text']}."
        + (" That is badly damaged." if fidelity["is_damaged"] else "")
        for index, stage in enumerate(result["stages"])
        if (fidelity := stage.get("fidelity"))
    ]


def comparison(result: Spec) -> str:
    """Return the summary that a run prints at its end."""
    table = format_table(["", "dense", "compressed", "gain"], comparison_rows(result), "<>>>")
    scripts = [f"# To load it ({name}):\n{code}" for name, code in result.get("load", {}).items()]
    texts = [
        "\n".join(f"{side:<11}{text!r}" for side, text in row.items())
        for row in result.get("generations", [])
    ]
    return "\n\n".join(filter(None, [table, "\n".join(remarks(result)), *texts, *scripts]))
