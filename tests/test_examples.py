"""The examples, and the code in the manual and the docstrings, run and give what they claim."""

import doctest
import operator
import re

import pytest
import torch

import surestep
from tests.distributed.old_fsdp2 import RUNS_ON_CPU
from tests.support import ROOT, run_python

EXAMPLES = ROOT / "examples"


def losses(output):
    return [float(number) for number in re.findall(r"loss (\d+\.\d+)", output)]


def code_in(page, containing=""):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return [code for code in blocks if containing in code]


def steps_of(optimizer):
    return {entry["step"].item() for entry in optimizer.state.values()}


@pytest.mark.parametrize(
    "name", [*sorted({*surestep.__all__} - {"rules"}), "rules.optimizer", "rules.check"]
)
def test_docstring_examples(name):
    if (
        name in ("compile_blocks", "describe_blocks", "watch_compiles")
        and torch.__version__ < "2.6"
    ):
        pytest.skip("needs torch 2.6")
    public = operator.attrgetter(name)(surestep)
    example = doctest.DocTestParser().get_doctest(public.__doc__, {}, name, None, 0)
    assert example.examples or issubclass(public, Warning)
    assert doctest.DocTestRunner().run(example).failed == 0


def test_the_readmes_first_example_trains():
    exec(code_in("README.md")[0], names := {})
    assert steps_of(names["optimizer"]) == {1}


def test_the_start_pages_loops_train():
    ordinary, in_backward = code_in("docs/start.md")
    for code in (ordinary, in_backward):
        exec(code, names := {})
        assert steps_of(names["optimizer"]) == {3}


def test_the_checkpoint_example_hands_8_bit_state_to_torch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [code] = code_in("docs/checkpoints.md")
    exec(code, names := {})
    names["optimizer"].step()
    assert type(names["optimizer"]) is torch.optim.AdamW
    assert steps_of(names["optimizer"]) == {2}


def test_the_memory_pages_examples_train_and_average():
    exec("\n".join(code_in("docs/memory.md")), names := {})
    assert (steps_of(names["optimizer"]), names["ema"].optimization_step) == ({1}, 1)


def test_the_state_example_resets_a_row():
    [code] = code_in("docs/formats.md", "optimizer.state")
    exec(code, names := {})
    assert names["state"]["exp_avg"][4:6].mean(1).tolist() == pytest.approx([0.095, 0.05], rel=0.03)


def test_the_distributed_pages_example_changes_the_format_of_a_running_optimizer():
    exec(code_in("README.md")[0], names := {})
    [code] = code_in("docs/distributed.md")
    exec(code, names)
    optimizer = names["optimizer"]
    optimizer.step()
    assert surestep.describe(optimizer).parameters[0].format == "4-bit"
    assert optimizer.state_dict()["param_groups"][0]["compact_version"] == 1


@pytest.mark.skipif(torch.__version__ < "2.6", reason="needs torch 2.6")
def test_the_compile_pages_examples_find_the_blocks():
    model = torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(8, 2, 8) for _ in range(2)))
    names = {"surestep": surestep, "model": model, "train_for_a_few_steps": lambda: None}
    for code in code_in("docs/compile.md"):
        exec(code, names)
    assert list(surestep.describe_blocks(model).blocks) == ["0", "1"]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    listed = re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", readme, re.MULTILINE)
    assert sorted(listed) == sorted(page.name for page in (ROOT / "docs").glob("*.md"))


def test_every_link_within_the_manual_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in anchors, (page.name, path, anchor)


def test_the_manuals_tables_show_the_recorded_results():
    from benchmarks import markdown, tables

    pages = [page.read_text() for page in tables.PAGES]
    assert [markdown.filled(text, tables.TABLES) for text in pages] == pages
    assert sorted(re.findall(r"<!-- generated: (\w+)", "".join(pages))) == sorted(tables.TABLES)


def test_the_demo_ends_with_torchs_loss_in_less_memory():
    output = run_python(EXAMPLES / "demo.py", "--steps", 5)
    rows = {line.split()[0]: line.split()[1:] for line in output.splitlines() if "AdamW" in line}
    (loss, _, memory), ours = map(float, rows["torch.optim.AdamW"]), rows["surestep.AdamW"]
    assert float(ours[0]) == pytest.approx(loss, abs=1e-3)
    assert float(rows["surestep.AdamW(state_bits=4)"][2]) < memory / 7


def test_fine_tuning_follows_torch(tmp_path, monkeypatch, capsys):
    transformers = pytest.importorskip("transformers")
    from examples import finetune

    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=384)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    monkeypatch.setattr(
        finetune.AutoTokenizer, "from_pretrained", lambda _: transformers.ByT5Tokenizer()
    )
    (text := tmp_path / "text.txt").write_text("Sure steps make short journeys. " * 20)
    runs = []
    for optimizer in ("surestep", "torch"):
        options = f"--optimizer={optimizer}", f"--model={tmp_path}", "--steps=8", "--lr=0.01"
        monkeypatch.setattr("sys.argv", ["finetune.py", str(text), *options])
        finetune.main()
        runs.append(losses(capsys.readouterr().out))
    assert runs[0] == pytest.approx(runs[1], abs=1e-3)
    assert runs[0][-1] < runs[0][0] - 1


def test_a_switched_run_follows_bitsandbytes_with_a_smaller_checkpoint(tmp_path, monkeypatch):
    transformers, _ = map(pytest.importorskip, ["transformers", "bitsandbytes"])
    from examples import switch

    config = transformers.GPT2Config(n_embd=64, n_layer=1, n_head=2, vocab_size=384)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    monkeypatch.setattr(
        switch.AutoTokenizer, "from_pretrained", lambda _: transformers.ByT5Tokenizer()
    )
    theirs, *ours = switch.compare(str(tmp_path), steps=6, lr=0.01)
    for run in ours:
        assert run.losses == pytest.approx(theirs.losses, abs=0.05)
        assert run.checkpoint_bytes < theirs.checkpoint_bytes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252", "utf-16-le"])
def test_fine_tuning_reads_text_as_it_is_saved_or_names_the_fix(tmp_path, encoding):
    pytest.importorskip("transformers")
    from examples.finetune import read_text

    (path := tmp_path / "text.txt").write_bytes("café\r\nau lait".encode(encoding))
    if encoding in ("cp1252", "utf-16-le"):
        with pytest.raises(SystemExit, match="--encoding"):
            read_text(path, None)
        assert read_text(path, encoding) == "café\nau lait"
    else:
        assert read_text(path, None) == "café\nau lait"


@pytest.mark.skipif(not RUNS_ON_CPU, reason="this torch's FSDP2 needs an accelerator")
@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_the_fsdp2_example_resumes_on_another_number_of_ranks(tmp_path):
    launch = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    first, second = (
        run_python(
            *launch, f"--nproc-per-node={size}", EXAMPLES / "fsdp2.py", tmp_path, "--steps=8"
        )
        for size in (2, 1)
    )
    assert second.startswith("step 9 on 1 ranks")
    assert losses(second)[0] < losses(first)[0] - 1
