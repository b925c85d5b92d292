"""Self-consistency: sample many solutions to each word problem, and let their answers vote."""

from word_problems import NUMBER, as_chat, parse_arguments, same_number

from kvfork import LLM, SamplingParams

args, problems = parse_arguments(__doc__)
params = SamplingParams(n=args.n, temperature=0.7, max_tokens=args.max_tokens, seed=0)
with LLM(args.model) as llm:
    results = llm.chat([as_chat(question) for question, _ in problems], params)

right = 0
for (_, answer), result in zip(problems, results, strict=True):
    votes = result.vote(NUMBER)  # Each sample votes for the last number that it wrote.
    winner, count = next(iter(votes.items()), (None, 0))
    right += same_number(winner, answer)
    print(
        f"expected {answer}, voted {winner} ({count} of {args.n}, {votes.cut_off} cut off); "
        f"sharing saved {result.memory['memory_saved_pct']}% of the blocks"
    )
print(f"{right} of {len(problems)} right")
