"""Tokenises text or JSON Lines into shards, once, so that hosts need not do it at every start."""

import argparse
import sys

from training.data import shards, tokenizer
from training.errors import UserError, explained


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m training.prepare", description=__doc__)
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="files, folders or globs, local or gs://")
    parser.add_argument("--out", required=True, metavar="FOLDER", help="where the shards go, local or gs://")
    parser.add_argument("--tokenizer", default="bytes", help="bytes (the default), or a Hugging Face name or folder")
    options = parser.parse_args()
    try:
        with explained(f"tokenise into {options.out}"):
            index = shards.write(options.inputs, tokenizer.load(options.tokenizer), options.out)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    chats = f" in {index.conversations:,} conversations" if index.conversations else ""
    print(f"{index.tokens:,} tokens{chats}, SHA-256 {index.sha256:.12}. Train on them with: data.train={options.out}")


if __name__ == "__main__":
    main()
