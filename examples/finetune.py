"""Fine-tune a Hugging Face language model on a text file.

python examples/finetune.py book.txt --state-bits 8 --output tuned
"""

import argparse
import codecs
from pathlib import Path

import torch
from rich.progress import track
from transformers import AutoModelForCausalLM, AutoTokenizer

import surestep


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a plain text file")
    parser.add_argument("--encoding", help="default: UTF-8, or what a byte order mark says")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--optimizer", choices=("surestep", "torch"), default="surestep")
    parser.add_argument("--state-bits", type=int, choices=(32, 16, 8, 4))
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--steps", type=positive, default=50)
    parser.add_argument("--batch-size", type=positive, default=2)
    parser.add_argument("--length", type=positive, default=128, help="tokens in a sequence")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--output", type=Path, help="a folder to save the tuned model in")
    options = parser.parse_args()
    if options.state_bits and options.optimizer == "torch":
        parser.error("--state-bits needs --optimizer surestep")
    return options


def read_text(path: Path, encoding: str | None) -> str:
    try:
        data = path.read_bytes()
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode(encoding or ("utf-16" if is_utf16 else "utf-8-sig"))
    except OSError as error:
        raise SystemExit(f"Cannot read {path}: {error.strerror}.") from None
    except (UnicodeError, LookupError) as error:
        raise SystemExit(f"Cannot decode {path}: {error}. Try --encoding cp1252.") from None
    if "\0" in text:
        raise SystemExit(f"{path} holds NUL bytes. If it is text, try --encoding utf-16-le.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def main() -> None:
    options = parse_arguments()
    text = read_text(options.text, options.encoding)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < 2:
        raise SystemExit(f"{options.text} has too little text to train on.")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(options.model)
    model.to(device, getattr(torch, options.dtype)).train()
    limit = getattr(model.config, "max_position_embeddings", options.length)
    if not 2 <= options.length <= limit:
        raise SystemExit(f"--length must be from 2 to {limit} for this model.")
    if options.optimizer == "torch":
        optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)
    else:
        optimizer = surestep.AdamW(model.parameters(), lr=options.lr, state_bits=options.state_bits)

    torch.manual_seed(0)
    windows = tokens.unfold(0, min(options.length, len(tokens)), 1)
    for step in track(range(1, options.steps + 1), "Fine-tuning", transient=True):
        batch = windows[torch.randint(len(windows), (options.batch_size,))].to(device)
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}")

    if options.output:
        model.save_pretrained(options.output)
        tokenizer.save_pretrained(options.output)


if __name__ == "__main__":
    main()
