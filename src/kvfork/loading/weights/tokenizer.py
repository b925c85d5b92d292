"""A tokenizer from its files."""

from importlib import import_module
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from kvfork.loading.weights.repository import Repository, reading
from kvfork.text.template import read_template

_TEKKEN, _SETTINGS = "tekken.json", "tokenizer_config.json"
_PROCESSOR_TEMPLATE = "chat_template.json"  # Where some wrappers keep their only one.
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", _TEKKEN)
_OTHERS = (
    _SETTINGS, "tokenizer.*.json", "special_tokens_map.json", "added_tokens.json", "merges.txt",
    "vocab.txt", "normalizer.json", "chat_template.jinja", "additional_chat_templates/*.jinja",
    _PROCESSOR_TEMPLATE,
)  # fmt: skip


def read_tokenizer(repository: Repository) -> PreTrainedTokenizerBase | None:
    repository.fetch(*_VOCABULARIES, *_OTHERS)
    if not (present := list(filter(repository.has, _VOCABULARIES))):
        return None
    folder = repository.folder
    with reading(f"the tokenizer of {repository}"):
        if present == [_TEKKEN] and not repository.has(_SETTINGS):
            return _from_tekken(folder / _TEKKEN)
        # Some of Mistral's tokenizer.json split text otherwise than the tekken.json beside them.
        mistral = {"mistral_format": False, "fix_mistral_regex": True} if _TEKKEN in present else {}
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, **mistral
        )
        if _is_misread(tokenizer, folder / "tokenizer.json"):
            tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    if not tokenizer.chat_template and repository.has(_PROCESSOR_TEMPLATE):
        tokenizer.chat_template = read_template(folder / _PROCESSOR_TEMPLATE)
    return tokenizer


def _is_misread(tokenizer: PreTrainedTokenizerBase, file: Path) -> bool:
    """Before 5.22, transformers takes a byte-level one that names Llama's class at its word."""
    return (
        type(tokenizer).__name__ == "LlamaTokenizer"
        and file.is_file()
        and isinstance(Tokenizer.from_file(str(file)).decoder, decoders.ByteLevel)
    )


def usable(tokenizer: Any) -> PreTrainedTokenizerBase:
    """mistral_common's tokenizers have no template, and never read a special token in text."""
    if type(tokenizer).__name__ == "MistralCommonBackend":
        with reading("the tokenizer's tekken.json"):
            return _from_tekken(tokenizer.tokenizer.instruct_tokenizer.tokenizer.file_path)
    same: PreTrainedTokenizerBase = tokenizer
    return same


def _from_tekken(path: Path) -> PreTrainedTokenizerBase:
    mistral = import_module("transformers.integrations.mistral")  # Its names load lazily.
    tokenizer: PreTrainedTokenizerBase = mistral.convert_tekken_tokenizer(str(path))
    tokenizer.add_bos_token = True  # As mistral_common does.
    return tokenizer
