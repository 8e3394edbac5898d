"""Sums up the runs of small_faults.py: python benchmarks/small_faults_summary.py RUNS.jsonl [FIGURE.png]

The figure needs faults of several sizes and healthy runs, at several values of `--sample`, for one generator.
"""

import sys
from pathlib import Path

import pandas as pd
from biased_engines import UNLISTED

from numdrift.figures import style
from numdrift.records.sentences import Public, say

PLAIN_LIMIT = 2.5  # floors, for logprobs


def scored(runs: pd.DataFrame) -> pd.DataFrame:
    """A cause is right if the planted module or number is among the changes that it names."""
    named = runs.apply(
        lambda run: [any(own.endswith(str(run["slot"])) for own in each) for each in run["named"]], axis=1
    )
    is_confirmed = runs["confirmed"].str.len() > 0
    is_first = named.map(lambda own: own[:1] == [True])
    return runs.assign(
        listed=~runs["kind"].isin(UNLISTED),
        runs=1,
        plain=runs["plain"] != "rounding",
        seen=(runs["verdict"] != "rounding") | runs["bias_floors"].notna(),
        defect=runs["verdict"] == "defect",
        inconclusive=runs["verdict"] == "inconclusive",
        named=named.map(any),
        confirmed=is_confirmed & is_first,
        wrong=is_confirmed & ~is_first,
    )


@style.styled
def reach(runs: pd.DataFrame) -> style.Chart:
    model = Public(runs["model"].iloc[0])
    healthy, faults = runs[runs["floors"] == 0], runs[runs["floors"] > 0]
    stated = healthy.groupby("sample")["visible"].median()
    title = say(
        "More tokens see smaller faults: {:.2f} floors with {:,} tokens, and {:.2f} with {:,}",
        *(stated.iloc[0], stated.index[0], stated.iloc[-1], stated.index[-1]),
    )
    footer = say("{} in bfloat16 on a CPU. The faults are planted. A floor is the mean error of rounding.", model)
    axes = (figure := style.Chart(title, [footer], 4.2)).add_subplot()
    axes.axhline(PLAIN_LIMIT, color=style.FAINT, linestyle="--", label="The limit without the test for a bias")
    axes.plot(stated, color="#0072B2", marker="o", label="What a healthy run says that it would have seen (median)")
    counts = faults.groupby(["sample", "floors"])[["seen", "runs"]].sum().reset_index()
    axes.scatter(
        counts["sample"], counts["floors"], color="#D55E00", marker="D", label="Planted faults, and how many were seen"
    )
    for own in counts.itertuples():
        axes.annotate(f"{own.seen} of {own.runs}", (own.sample, own.floors), (7, 2), textcoords="offset points")
    axes.set(xscale="log", yscale="log", xlabel="Tokens", ylabel="Size of the fault, in floors")
    axes.set_xticks(samples := sorted(set(runs["sample"])), [f"{own:,}" for own in samples])
    axes.set_yticks(ticks := [0.05, 0.1, 0.2, 0.5, 1, 2.5], map(str, ticks))
    axes.minorticks_off()
    axes.margins(x=0.1)
    axes.legend(loc="lower left")
    return figure


if __name__ == "__main__":
    table = scored(pd.read_json(sys.argv[1], lines=True)).drop_duplicates(["model", "seed", "text"])
    columns = ["runs", "plain", "seen", "defect", "inconclusive", "named", "confirmed", "wrong"]
    print(table[table["floors"] > 0].groupby(["listed", "model", "sample", "floors"])[columns].sum().to_string())
    healthy = table[table["floors"] == 0].assign(vllm=lambda own: own["kernel"] == "vllm")
    sums = dict.fromkeys(["runs", "vllm", "seen", "defect", "inconclusive"], "sum") | {"bias_sample": "max"}
    print(healthy.groupby("model").agg(sums).to_string())
    print(healthy.groupby("kernel")["bias_floors"].agg(["count", "max"]).to_string())
    if sys.argv[2:]:
        own = table[table["listed"] & table["model"].str.contains("SmolLM2")]
        Path(sys.argv[2]).write_bytes(style.Picture(reach(own)).png)
