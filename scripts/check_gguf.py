"""Checks kvfork's reading of GGUF against llama.cpp's source, which llama-cpp-python's has too.

Each family goes through llama.cpp's own converter, and must then give transformers' logits and
tokens. The real vocabularies in its models/ must give the ids that are listed beside them.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import torch
from checkpoints import configure
from gguf_cases import GGUF_CASES
from mxfp4_checkpoints import save_mxfp4
from tiny import prompt_of, reference, save_tiny
from transformers import AutoTokenizer, GemmaTokenizer
from transformers.tokenization_utils_base import generate_merges
from wrappers import build_wrapper

from kvfork import LLM
from kvfork.loading.gguf.header import Header
from kvfork.loading.gguf.tokenizer import Vocabulary
from kvfork.params import DEFAULT_MODEL

PIECES = 600
SENTENCEPIECE = ("gemma2", "gemma3", "gemma4", "gemma4_moe", "phi3", "mistral", "qwen2")
FUSED = ("biased", "qwen3_5_moe")
TEXT = "It's 1234 o'clock,  naïve 世界!\n\n\tend "
# These two run in the converter's environment.
TRAIN = f"""
import sys, sentencepiece
from pydoc_data.topics import topics
for prefix in True, False:
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(topics["objects"].splitlines()), model_type="bpe", minloglevel=2,
        model_prefix=f"{{sys.argv[1]}}/{{prefix}}", vocab_size={PIECES}, byte_fallback=True,
        add_dummy_prefix=prefix, remove_extra_whitespaces=False, normalization_rule_name="identity",
    )
    ids = sentencepiece.SentencePieceProcessor(f"{{sys.argv[1]}}/{{prefix}}.model").encode({TEXT!r})
    open(f"{{sys.argv[1]}}/{{prefix}}.json", "w").write(str(ids))
"""
CONVERT = """
import json, os, runpy, sys
converter, jobs = sys.argv[1], json.loads(sys.argv[2])
sys.path.insert(0, os.path.dirname(converter))
for job in jobs:
    sys.argv = [converter, "--outtype", "f32", *job]
    try:
        runpy.run_path(converter, run_name="__main__")
    except Exception as error:
        print(f"the converter failed on {os.path.basename(job[0])}: {error!r}")
"""


def save(name: str, folder: Path) -> tuple[torch.nn.Module, list[int]]:
    """The model, and the ids of `TEXT`. The converter wants a tokenizer that it knows."""
    pieces, smol = name in SENTENCEPIECE, AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    vocab = PIECES if pieces else len(smol)
    if name == "qwen3_vl":
        model = build_wrapper(name, vocab_size=vocab)
        model.save_pretrained(folder)
    else:
        kind, _, settings = deepcopy(GGUF_CASES[name.removesuffix("_mxfp4")])
        settings |= {key: vocab for key in ("vocab_size", *settings) if key.startswith("vocab_")}
        save_tiny(folder, kind, tokenizer=False, **settings)
        model = save_mxfp4(folder) if name.endswith("_mxfp4") else reference(str(folder))
    if not pieces:
        smol.save_pretrained(folder)
        if name == "qwen3_5_moe":  # For its own type, transformers swaps in Qwen's tokenizer.
            configure(folder, model_type="qwen3_5_text")
        return model, smol.encode(TEXT, add_special_tokens=False)
    trained = folder.parent / str(not name.startswith("gemma"))
    if name.startswith("gemma4"):  # Its converter reads only tokenizer.json.
        lines = trained.with_suffix(".vocab").read_text().splitlines()
        ids = {line.split("\t")[0]: at for at, line in enumerate(lines)}
        named = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": None, "mask_token": None}
        GemmaTokenizer(ids, generate_merges(ids), **named).save_pretrained(folder)
    else:
        shutil.copy(trained.with_suffix(".model"), folder / "tokenizer.model")
    return model, json.loads(trained.with_suffix(".json").read_text())


def check_families(converter: Path, python: str, names: list[str], backends: list[str]) -> bool:
    with TemporaryDirectory() as scratch:
        subprocess.run([python, "-c", TRAIN, scratch], check=True)
        expected, jobs = {}, []
        for name in names:
            folder = Path(scratch, name)
            expected[name] = save(name, folder)
            options = ["--no-mtp"] if name.startswith("qwen3_5") else []
            options += ["--fuse-qkv", "--fuse-gate-up-exps"] if name in FUSED else []
            jobs.append([str(folder), "--outfile", f"{folder}.gguf", *options])
        command = [python, "-c", CONVERT, converter, json.dumps(jobs)]
        if (done := subprocess.run(command, stderr=subprocess.PIPE, text=True)).returncode:
            sys.exit(done.stderr[-3000:])
        results = [
            check_family(Path(scratch, f"{name}.gguf"), backend, *expected[name])
            for name in names
            for backend in backends
        ]
    return all(results)


@torch.no_grad()
def check_family(path: Path, backend: str, model: torch.nn.Module, ids: list[int]) -> bool:
    tokens = prompt_of(60)
    logprobs = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(1)
    try:
        with LLM(path, backend=backend, dtype="float32", num_blocks=64) as llm:
            [found] = llm.logprobs(llm.branch(tokens[:1]), [tokens[1:]])
            same = llm.tokenizer.encode(TEXT, add_special_tokens=False) == ids
            same &= llm.tokenizer.decode(ids) == TEXT
    except ValueError as error:
        print(f"{path.stem}, {backend}: {error}")
        return False
    gap = (torch.tensor(found) - logprobs[range(59), tokens[1:]]).abs().max().item()
    print(
        f"{path.stem}, {backend}: logprobs within {gap:.1e}, {'same' if same else 'OTHER'} tokens"
    )
    return same and gap < 1e-3


def check_vocabulary(path: Path) -> bool:
    """Being refused is no failure."""
    start = time.process_time()
    try:
        tokenizer = Vocabulary(Header(path), 1 << 20).tokenizer()
    except ValueError as error:
        print(f"{path.name}: refused: {error}")
        return True
    seconds = time.process_time() - start
    mark = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(mark).split(mark)
    lines, wrong = Path(f"{path}.out").read_text().splitlines(), []
    for text, line in zip(texts, lines, strict=True):
        ids = list(map(int, line.split()))
        if tokenizer.encode(text, add_special_tokens=False) != ids or tokenizer.decode(ids) != text:
            wrong.append(text[:40])
    print(f"{path.name}: read in {seconds:.1f} s; of {len(texts)} texts, wrong: {wrong or 'none'}")
    return not wrong


def main() -> None:
    names = [*GGUF_CASES, "gpt_oss_mxfp4", "qwen3_vl"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("converter", type=Path, help="llama.cpp's convert_hf_to_gguf.py")
    parser.add_argument("--python", default=sys.executable, help="one that has sentencepiece")
    parser.add_argument("--only", nargs="+", choices=[*names, "vocabularies"])
    parser.add_argument("--backends", nargs="+", default=["native", "torch"])
    args = parser.parse_args()
    only, results = args.only or [*names, "vocabularies"], []
    if chosen := [name for name in names if name in only]:
        results.append(check_families(args.converter, args.python, chosen, args.backends))
    if "vocabularies" in only:
        samples = sorted(args.converter.parent.glob("models/ggml-vocab-*.gguf.inp"))
        results += [check_vocabulary(path.with_suffix("")) for path in samples]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
