"""The time and the peak memory of `kvfork grade`, on made-up samples of growing number."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEP = "She sells {} - {} = {} eggs at the market, and each of them brings her $2.\n"


def write_samples(path: Path, samples: int, n: int, tokens: int) -> None:
    """As a chat job writes them. A problem has a chance of its own, and a long tail of errors."""
    rng = random.Random(0)
    ids = [rng.randrange(49_152) for _ in range(tokens)]
    logprobs = [-rng.expovariate(3) for _ in range(tokens)]
    shared = json.dumps({"token_ids": ids, "token_logprobs": logprobs})[:-1]
    with path.open("w") as file:
        for row in range(samples // n):
            answer, chance, outputs = rng.randrange(5000), rng.betavariate(0.7, 0.9), []
            steps = "".join(STEP.format(*rng.sample(range(99), 3)) for _ in range(tokens // 25))
            for _ in range(n):
                given = answer + (rng.random() > chance) * int(rng.paretovariate(0.5))
                text = steps + rng.choice(["#### {}", "The answer is {:,}.", "So ${}."]).format(
                    given
                )
                own = {
                    "text": text,
                    "message": {"role": "assistant", "content": text},
                    "finish_reason": "length" if rng.random() < 0.03 else "stop",
                    "cumulative_logprob": -rng.expovariate(0.03),
                }
                outputs.append(f"{shared}, {json.dumps(own)[1:]}")
            fields = {"question": f"Problem {row}", "answer": f"{steps}#### {answer:,}"}
            head = json.dumps({"format_version": 1, "row": row, "job": {"n": n}, "input": fields})
            file.write(f'{head[:-1]}, "outputs": [{", ".join(outputs)}]}}\n')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--n", type=int, default=64, help="samples of a problem")
    parser.add_argument("--tokens", type=int, default=100, help="in a sample")
    args = parser.parse_args()
    print("| samples | n | file, MB | seconds | CPU seconds | peak RSS, MiB |")
    print("| ---: " * 6 + "|")
    for samples in args.samples:
        with tempfile.TemporaryDirectory() as folder:
            write_samples(path := Path(folder, "samples.jsonl"), samples, args.n, args.tokens)
            command = [sys.executable, "-m", "kvfork", "grade", path, "--answer-field=answer"]
            start = time.perf_counter()
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0
            print(
                f"| {samples // args.n * args.n:,} | {args.n:,} | {path.stat().st_size / 1e6:,.0f} "
                f"| {time.perf_counter() - start:.1f} | {usage.ru_utime + usage.ru_stime:.1f} "
                f"| {usage.ru_maxrss / 1024:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
