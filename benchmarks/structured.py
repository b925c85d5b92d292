"""32 samples under a schema, against as many without one."""

import time
from statistics import median

from workloads import MODELS, TEMPERATURE, TOP_K, TOP_P

from kvfork import LLM, SamplingParams, StructuredOutputsParams

SAMPLES, TOKENS, RUNS = 32, 48, 5
PROMPT = [{"role": "user", "content": "List some people in JSON, with name, age, job and hobbies."}]


def people(text: dict) -> dict:
    """Too long to end within `TOKENS`, so that every step has all the samples."""
    fields = {
        "name": text,
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "job": {"enum": ["teacher", "nurse", "engineer", "other"]},
        "hobbies": {"type": "array", "items": text, "maxItems": 3},
    }
    person = {
        "type": "object",
        "properties": fields,
        "required": list(fields),
        "additionalProperties": False,
    }
    return {"type": "array", "items": person, "minItems": 8}


def milliseconds(llm: LLM, seed: int, schema: dict | None) -> float:
    params = SamplingParams(
        n=SAMPLES,
        seed=seed,
        max_tokens=TOKENS,
        ignore_eos=True,
        temperature=TEMPERATURE,
        top_k=TOP_K,
        top_p=TOP_P,
        structured_outputs=schema and StructuredOutputsParams(json=schema),
    )
    start = time.perf_counter()
    [result] = llm.chat(PROMPT, params, progress=False)
    assert {len(output.token_ids) for output in result.outputs} == {TOKENS}
    return 1000 * (time.perf_counter() - start) / TOKENS


def main() -> None:
    schemas = {
        "none": None,
        "free strings": people({"type": "string"}),
        "strings of at most 40": people({"type": "string", "maxLength": 40}),
    }
    with LLM(MODELS["135M"], speculate=False) as llm:
        rounds = [
            [milliseconds(llm, seed, schema) for schema in schemas.values()]
            for seed in range(1 + RUNS)
        ]
        print(f"{llm.backend}\n\n| schema | ms a step | over none | at its first use, ms |")
    print("| --- " * 4 + "|")
    for at, name in enumerate(schemas):
        step = median(one[at] for one in rounds[1:])
        ratio = median(one[at] / one[0] for one in rounds[1:])
        print(f"| {name} | {step:.1f} | {ratio - 1:+.1%} | {rounds[0][at]:.1f} |")


if __name__ == "__main__":
    main()
