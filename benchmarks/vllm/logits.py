"""A real model, quantized by `wattline quantize`, in stock vLLM and with the plug-in: do their logits agree?

    python benchmarks/vllm/logits.py make TEXT FOLDER     on any machine: cut SmolLM2 down, and quantize it
    python benchmarks/vllm/logits.py compare FOLDER       on an H100 or H200, with Wattline installed beside vLLM

They agree if they differ by less than the scheme's own rounding moves vLLM's from the unquantized model's. Prompts are
read whole, through the compiled graph; then single tokens, through its CUDA graphs.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from server import ENVIRONMENT

SOURCE, LAYERS, WORDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 2, 2048
SCHEMES = ("fp8", "w4a16", "w8a8")
LENGTHS = (1, 1, 1, 9, 70, 600)


def make(text, folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import wattline

    model = AutoModelForCausalLM.from_pretrained(SOURCE, num_hidden_layers=LAYERS, dtype=torch.bfloat16)
    model.resize_token_embeddings(WORDS)
    with tempfile.TemporaryDirectory() as whole:
        model.save_pretrained(whole)
        AutoTokenizer.from_pretrained(SOURCE).save_pretrained(whole)
        _cut_tokenizer(Path(whole, "tokenizer.json"))
        for scheme in SCHEMES:
            wattline.quantize_model(whole, text=text, scheme=scheme, out=folder / scheme, samples=16, eval_samples=4)
        tokens = AutoTokenizer.from_pretrained(whole)(Path(text).read_text()[:20_000]).input_ids
    prompts = [tokens[700 * place : 700 * place + length + 1] for place, length in enumerate(LENGTHS)]
    with torch.no_grad():
        exact = torch.cat([model.float()(torch.tensor([each])).logits[0].log_softmax(1) for each in prompts])
    torch.save({"prompts": prompts, "exact": exact[:, ::8].half()}, folder / "exact.pt")


def _cut_tokenizer(path):
    tokenizer = json.loads(path.read_text())
    bpe = tokenizer["model"]
    bpe["vocab"] = {word: token for word, token in bpe["vocab"].items() if token < WORDS}
    bpe["merges"] = [pair for pair in bpe["merges"] if {*pair, "".join(pair)} <= bpe["vocab"].keys()]
    path.write_text(json.dumps(tokenizer))


def run(model, out):
    """Every eighth word's log-probability after each token of each prompt."""
    from vllm import LLM, SamplingParams

    limits = {"max_model_len": 1024, "max_num_seqs": 4, "kv_cache_memory_bytes": 2**27, "gpu_memory_utilization": 0.02}
    engine = LLM(str(model), max_logprobs=WORDS, skip_tokenizer_init=True, **limits)
    asked, rows = SamplingParams(max_tokens=1, prompt_logprobs=WORDS, logprobs=WORDS, detokenize=False), []
    for prompt in torch.load(model.parent / "exact.pt")["prompts"]:
        (result,) = engine.generate({"prompt_token_ids": prompt}, asked, use_tqdm=False)
        for place in (*result.prompt_logprobs[1:], *result.outputs[0].logprobs):
            rows.append([place[word].logprob for word in range(0, WORDS, 8)])
    torch.save(torch.tensor(rows), out)


def compare(folder):
    runs = {}
    for model in (folder / scheme for scheme in SCHEMES if (folder / scheme).exists()):
        for switch in "01":
            out, environment = folder / f"{model.name}-{switch}.pt", ENVIRONMENT | {"WATTLINE_KERNELS": switch}
            with out.with_suffix(".log").open("w") as log:
                command = [sys.executable, __file__, "run", model, out]
                runs[out] = subprocess.Popen(command, env=os.environ | environment, stdout=log, stderr=log)
    failed, exact = (
        [out.stem for out, process in runs.items() if process.wait()],
        torch.load(folder / "exact.pt")["exact"],
    )
    for stock, ours in zip(list(runs)[::2], list(runs)[1::2], strict=True):
        if stock.exists() and ours.exists():
            apart, rounding = (
                (torch.load(stock) - other).square().mean().sqrt() for other in (torch.load(ours), exact)
            )
            taken = ours.with_suffix(".log").read_text().count("runs on Wattline's")
            print(
                f"{stock.stem[:-2]}: {taken} kinds of layer taken; RMS {apart:.4f} from stock, rounding {rounding:.4f}"
            )
            failed += [stock.stem[:-2]] * (not taken or not apart < rounding)
    sys.exit(f"failed: {', '.join(failed)}; see the logs in {folder}" if failed else 0)


if __name__ == "__main__":
    {"make": make, "run": run, "compare": compare}[sys.argv[1]](*map(Path, sys.argv[2:]))
