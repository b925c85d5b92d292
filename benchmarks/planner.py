"""The planner's speed, scaling and memory: python benchmarks/planner.py FOLDER_OF_TRACES

The folder holds azure_conv.csv and mooncake_conversation.jsonl (see docs/planner.md).
"""

import argparse
import resource
import sys
import time
from pathlib import Path

from kvfork import plan


def timed(trace=None, policy="cow", **options):
    """Seconds of processor time, reading the trace included, and the plan."""
    start = time.process_time()
    result = plan(trace, kv_bytes_per_token=131_072, policy=policy, **options)
    return time.process_time() - start, result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path)
    traces = parser.parse_args().traces

    seconds, result = timed(traces / "azure_conv.csv", n=4)
    rate = 4 * result["output_tokens"] / seconds
    print(f"azure_conv.csv, n=4, cow: {seconds:.1f} s, {rate:,.0f} sampled tokens a second")

    shape = {"prompt_length": 500, "output_length": 40, "n": 4}
    for name, options in {
        "steady arrivals": {"request_rate": 20},
        "a backlog in a small pool": {"num_blocks": 1000},
    }.items():
        few, many = (timed(**shape, **options, requests=count)[0] for count in (2000, 20_000))
        print(f"10 times the requests, {name}: {many / few:.1f} times as long ({many:.1f} s)")

    near, far = (timed(**shape, requests=2000, request_rate=rate)[0] for rate in (1e-2, 1e-5))
    print(f"1,000 times the idle time: {far / near:.2f} times as long")

    seconds, result = timed(traces / "mooncake_conversation.jsonl", "cow+prefix")
    cached = result["runs"][0]["policies"]["cow+prefix"]["peak_cached_blocks"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    gib = peak / (2**30 if sys.platform == "darwin" else 2**20)
    print(f"Mooncake, block size 16: {cached:,} cached blocks, {gib:.2f} GiB, {seconds:.0f} s")


if __name__ == "__main__":
    main()
