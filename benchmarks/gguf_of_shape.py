"""Converts a checkpoint that has no tokenizer. It runs in llama.cpp's environment.

Usage: gguf_of_shape.py LLAMA_CPP_SOURCE FOLDER f16|bf16 TARGET
"""

import json
import sys
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory


def main(source: str, folder: str, dtype: str, target: str) -> None:
    sys.path[:0] = [source, f"{source}/gguf-py"]
    gguf, conversion = import_module("gguf"), import_module("conversion")
    config = json.loads(Path(folder, "config.json").read_text())
    converter = conversion.get_model_class(config["architectures"][0])

    class Converter(converter):
        model_arch, no_mtp = converter.model_arch, True

        def set_vocab(self) -> None:
            self.gguf_writer.add_tokenizer_model("none")
            self.gguf_writer.add_vocab_size(config["vocab_size"])

    with TemporaryDirectory() as links:
        for file in Path(folder).iterdir():
            Path(links, file.name).symlink_to(file.resolve())
        # Gemma's converter counts the tokens, and drops the embeddings past them.
        tokens = {"model": {"vocab": [0] * config["vocab_size"]}, "added_tokens": []}
        Path(links, "tokenizer.json").write_text(json.dumps(tokens))
        Converter(Path(links), gguf.LlamaFileType[f"MOSTLY_{dtype.upper()}"], Path(target)).write()


if __name__ == "__main__":
    main(*sys.argv[1:])
