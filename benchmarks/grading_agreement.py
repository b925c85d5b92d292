"""Where `kvfork grade` and lm-evaluation-harness judge a GSM8K job's samples differently.

It runs that harness's own filters and metric, so it needs `pip install lm-eval`.
"""

import argparse
from collections import Counter
from importlib.resources import files
from pathlib import Path

import yaml

from kvfork.grading.comparison import comparison_of
from kvfork.grading.problems import Problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=Path, nargs="+")
    parser.add_argument("--show", action="store_true", help="print each difference")
    args = parser.parse_args()
    from lm_eval.api.metrics import exact_match_hf_evaluate
    from lm_eval.filters.extraction import RegexFilter

    task = yaml.safe_load((files("lm_eval") / "tasks/gsm8k/gsm8k.yaml").read_text("utf-8"))
    [metric] = task["metric_list"]
    ignored = {name: value for name, value in metric.items() if "ignore" in name}
    math = comparison_of("math")
    problems = [one for path in args.samples for one in Problems(path, "answer", "mean")]
    for named in task["filter_list"]:
        options = {name: value for name, value in named["filter"][0].items() if name != "function"}
        harness, kinds = RegexFilter(**options), Counter()
        for problem in problems:
            reference = math.reference(problem.reference)
            [found] = harness.apply([[sample.text for sample in problem.samples]], [{}])
            for sample, theirs in zip(problem.samples, found, strict=True):
                score = exact_match_hf_evaluate([theirs], [problem.reference], **ignored)
                ours = math.find(sample.text)
                here, there = bool(ours and math.same(reference, ours)), score["exact_match"] == 1
                if there and here and sample.cut_off:
                    kinds["right only there: cut off"] += 1
                elif there == (here and not sample.cut_off):
                    kinds["right in both" if there else "wrong in both"] += 1
                elif theirs == harness.fallback:
                    kinds["right only here: it finds no answer"] += 1
                else:
                    alike = ours and math.same(theirs, ours)
                    cause = "another spelling" if alike else "another part of the text"
                    kinds[f"right only {'there' if there else 'here'}: {cause}"] += 1
                    if args.show:
                        print(ascii((reference, ours, theirs, sample.text[-150:])))
        print(f"{named['name']}, of {kinds.total():,} samples")
        for kind, count in sorted(kinds.items()):
            print(f"{count:8,}  {kind}")


if __name__ == "__main__":
    main()
