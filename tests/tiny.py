"""Tiny random checkpoints, and transformers as the oracle on them."""

import random
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from kvfork.client.client import LocalClient

BOS, EOS, END_OF_TURN, VOCAB, CONTEXT = 0, 1, 2, 320, 512
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
TEMPLATE = (
    "<s>{% if tools %}tools: {{ tools[0].function.name }}\n{% endif %}{{ greeting }}"
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}<end>\n\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


def tiny_tokenizer():
    """Byte-level, so that most characters span tokens; it adds a BOS, as its template does."""
    merges = [(a, b) for a in "abcdefgh" for b in "abcdefgh"][: VOCAB - 259]
    words = ["<s>", "</s>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words += map("".join, merges)
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BOS)]
    )
    tokenizer.add_special_tokens(words[:3])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def save_tiny(
    folder, kind="llama", *, dtype=torch.float32, shard="1GB", tokenizer=True, **settings
):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | settings))
    randomise(model)
    model.generation_config.eos_token_id = [EOS, END_OF_TURN]
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    if tokenizer:
        tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def randomise(model):
    for name, parameter in model.named_parameters():  # Large enough that every weight matters.
        parameter.data.normal_(1.0 if "norm" in name else 0.0, 0.2)
    for name, tensor in model.state_dict().items():
        if name.endswith(("layer_scalar", "router.scale", "per_expert_scale", "sinks")):
            tensor.normal_(1.0, 0.2)
        elif name.endswith(("expert_bias", "e_score_correction_bias")):
            tensor.normal_(0.0, 0.2)
        elif name.endswith("A_log"):  # Slow decay, so that a wrong state shows for long.
            tensor.normal_(-3.0, 1.0)


def prompt_of(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(3, VOCAB), k=length)


def check_pool(llm):
    """Of its engine, or of each worker that is in this process."""
    workers = [one.client for one in getattr(llm.client, "remotes", ()) if one.life is not None]
    for client in [llm.client] if isinstance(llm.client, LocalClient) else workers:
        client.ask(lambda engine: engine.scheduler.check())


def runner_of(llm):
    return llm.client.ask(lambda engine: engine.runner)


@cache
def reference(model, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(
        model, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )


@torch.no_grad()
def reference_logits(model, prompt, tokens, dtype=torch.float32):
    """The logits that each of `tokens` follows, with the sequence run alone."""
    logits = reference(model, dtype)(torch.tensor([[*prompt, *tokens]])).logits
    return logits[0, len(prompt) - 1 : -1].float()


def reference_logprobs(model, prompt, tokens, dtype=torch.float32, temperature=1.0):
    logprobs = (reference_logits(model, prompt, tokens, dtype) / temperature).log_softmax(-1)
    return logprobs[range(len(tokens)), list(tokens)].tolist()


def assert_exact(model, result):
    for output in result.outputs:
        expected = reference_logprobs(model, result.prompt_token_ids, output.token_ids)
        torch.testing.assert_close(output.token_logprobs, expected, atol=1e-3, rtol=0)
