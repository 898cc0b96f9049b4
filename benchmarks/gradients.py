"""Fine-tune through `Trainer` with and without `grad_bits=8`. Close other programs first.

    python -m benchmarks.gradients

The two runs get the same batches. For the times, their models then take whole steps in turn.
"""

import argparse
import statistics
import tempfile
from functools import partial
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import surestep
from surestep._torch_private import cpu_multiplies_bfloat16
from surestep.cli import timing

MODEL, LENGTH, BATCH, ACCUMULATION, HELD_OUT = "HuggingFaceTB/SmolLM2-135M-Instruct", 64, 1, 4, 48


def _in_fp32(layer: torch.nn.Linear, x: torch.Tensor) -> torch.Tensor:
    """Where a CPU emulates bf16 products, they would take so long that nothing else mattered."""
    return torch.nn.functional.linear(x.float(), layer.weight.float()).to(x.dtype)


def trained(rows: torch.Tensor, steps: int, grad_bits: int | None) -> Trainer:
    dataset = [{"input_ids": row, "labels": row} for row in rows]
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            output_dir=folder,
            learning_rate=1e-4,
            max_steps=steps,
            per_device_train_batch_size=BATCH,
            gradient_accumulation_steps=ACCUMULATION,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear) and not cpu_multiplies_bfloat16():
                layer.forward = partial(_in_fp32, layer)
        trainer = Trainer(model, args, train_dataset=dataset)
        surestep.use(trainer, state_bits=8, grad_bits=grad_bits)
        trainer.train()
    return trainer


def whole_step(trainer: Trainer, rows: torch.Tensor) -> None:
    for batch in rows[: ACCUMULATION * BATCH].split(BATCH):
        trainer.model(batch, labels=batch).loss.backward()
    torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 1.0)
    trainer.optimizer.step()
    trainer.model.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20)
    steps, text = parser.parse_args().steps, "\n".join(dict.fromkeys(topics.values()))
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"]
    rows = torch.tensor(tokens).unfold(0, LENGTH, LENGTH)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    held_out, rows = rows[:HELD_OUT], rows[HELD_OUT:]
    trainers = {str(bits): trained(rows, steps, bits) for bits in (None, 8)}
    for bits, trainer in trainers.items():
        with torch.no_grad():
            losses = [trainer.model(x, labels=x).loss.item() for x in held_out.split(8)]
        print(f"grad_bits={bits}: validation loss {statistics.mean(losses):.4f}")
    functions = {bits: partial(whole_step, trainer, rows) for bits, trainer in trainers.items()}
    plain, narrow = timing.interleave(functions, 7, torch.device("cpu")).values()
    print(f"A step takes {timing.ratio(narrow, plain):.2f} of {statistics.median(plain):.2f} s")


if __name__ == "__main__":
    main()
