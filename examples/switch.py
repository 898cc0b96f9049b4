"""Switch a half-finished Trainer run from bitsandbytes' 8-bit AdamW to surestep.

pip install bitsandbytes accelerate && python examples/switch.py
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import surestep

LENGTH, BATCH = 64, 2


class Run(NamedTuple):
    name: str
    losses: list[float]
    """Of the steps after the switch."""
    checkpoint_bytes: int


def compare(model_name: str, steps: int, lr: float) -> list[Run]:
    """Train with bitsandbytes, and repeat the second half with surestep from its checkpoint."""
    text = "\n".join(topics.values())[: 20 * LENGTH * BATCH * steps]
    tokens = AutoTokenizer.from_pretrained(model_name)(text, verbose=False)["input_ids"]
    rows = torch.tensor(tokens).unfold(0, LENGTH, LENGTH)
    dataset = [{"input_ids": row, "labels": row} for row in rows]
    half = steps // 2

    def train(name: str, folder: Path, checkpoint: str | None = None, **options: Any) -> Run:
        args = TrainingArguments(
            output_dir=str(folder),
            optim="adamw_bnb_8bit",
            learning_rate=lr,
            max_steps=steps,
            save_steps=half,
            logging_steps=1,
            per_device_train_batch_size=BATCH,
            report_to="none",
        )
        trainer = Trainer(
            AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32),
            args,
            train_dataset=dataset,
            # The one line.
            optimizer_cls_and_kwargs=surestep.for_trainer(args, **options) if options else None,
        )
        trainer.train(resume_from_checkpoint=checkpoint)
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        size = (folder / f"checkpoint-{steps}" / "optimizer.pt").stat().st_size
        return Run(name, losses[half:], size)

    with tempfile.TemporaryDirectory() as temporary:
        old, new = Path(temporary, "old"), Path(temporary, "new")
        runs, halfway = [train("bitsandbytes, 8 bits", old)], str(old / f"checkpoint-{half}")
        for bits in (8, 4):
            name = f"surestep, {bits} bits"
            runs.append(train(name, new, halfway, state_bits=bits, compact_checkpoints=True))
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20, help="the switch comes after half")
    parser.add_argument("--lr", type=float, default=1e-4)
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2")
    for name, losses, size in compare(options.model, options.steps, options.lr):
        mean = sum(losses) / len(losses)
        print(f"{name:22} mean loss {mean:.4f}, optimizer.pt {size / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
