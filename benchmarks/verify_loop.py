"""Plan, serve with our engine, verify, recalibrate, and verify on another stretch of a trace. Needs a GPU.

    python benchmarks/verify_loop.py AzureLLMInferenceTrace_conv.csv --gpu h100-sxm --out runs

It does so for bf16 defaults and for the set-up that `plan` finds to take least energy, and compares the two.
The weights are random, so no download is needed; energy comes from NVML.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from own_server import WATTLINE, starting

from wattline.passport.store import load_passport

SETTINGS = ("weights", "kv", "max_sequences", "max_step_tokens", "max_length")
FIGURES = ("tpot_p50_ms", "tpot_p95_ms", "ttft_p50_ms", "joules_per_accepted_token")
JUDGED = ("tpot_p50_ms", "joules_per_accepted_token")


def wattline(*args: object) -> dict:
    done = subprocess.run([*WATTLINE, *map(str, args), "--json"], stdout=subprocess.PIPE, text=True)
    if done.returncode > 1 or not done.stdout:
        sys.exit(2)
    return json.loads(done.stdout)


def shown(title: str, result: dict, within: float) -> bool:
    measured, figures = result["measured"], result["figures"]
    print(f"  {title}: {measured['requests']} requests, attainment {figures['attainment']['measured']['value']:.1%}")
    for name in FIGURES:
        if (figure := figures.get(name)) and figure["error"] is not None:
            values = (f"{side} {figure[side]['value']:8.3f}" for side in ("measured", "predicted"))
            print(f"    {name:<26} {', '.join(values)}: {figure['error']:+.1%}")
    for warning in result["warnings"]:
        print(f"    warning: {warning}")
    errors = [figures.get(name, {}).get("error") for name in JUDGED]
    return all(error is not None and abs(error) <= within for error in errors)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--gpu", default="h100-sxm")
    parser.add_argument("--model", default="llama-3.1-8b")
    parser.add_argument("--seconds", type=int, default=90, help="of each stretch")
    parser.add_argument("--starts", type=int, nargs=2, default=(60, 600), help="of the two stretches, in seconds")
    parser.add_argument("--ttft", default="2s")
    parser.add_argument("--tpot", default="100ms")
    parser.add_argument("--weights", default="bf16,fp8,w8a8,w4a16", help="that the plan may choose from")
    parser.add_argument("--kv", default="bf16,fp8")
    parser.add_argument("--only", choices=("default", "chosen"))
    parser.add_argument("--device", default="cuda", help="cpu tries the steps, with no energy")
    args = parser.parse_args()

    limit_w = load_passport(args.gpu).card.power_limit_w  # nothing here changes a setting of the card
    question = [args.model, "--gpu", args.gpu, "--traffic", args.trace, "--ttft", args.ttft, "--tpot", args.tpot]
    question += ["--engine", "wattline", "--max-gpus", 1, "--tp", 1, "--power-limit", limit_w, "--max-length", 8192]
    choices = {
        "default": ["--weights", "bf16", "--max-sequences", 256],
        "chosen": ["--weights", args.weights, "--kv", args.kv, "--objective", "energy", "--max-sequences", 256],
    }
    meter, held, joules = ["--nvml"] * (args.device != "cpu"), True, {}
    for name in [args.only] if args.only else choices:
        folder = args.out / name
        if (best := wattline("plan", *question, *choices[name], "--out", folder)["best"]) is None:
            sys.exit("no set-up on one GPU meets the target; loosen --ttft or --tpot")
        print(f"{name}: {best['setup']['weights']} weights, {best['setup']['kv']} KV", flush=True)
        with starting(args.model, device=args.device, **{key: best["setup"][key] for key in SETTINGS}) as address:
            common = ["verify", folder, "--url", address(), *meter, "--warmup", 48, "--duration", f"{args.seconds}s"]
            starts = [("--start", f"{start_s}s") for start_s in args.starts]
            first = wattline(*common, *starts[0], "--uncalibrated", "--recalibrate", "--out", folder / "first")
            held &= shown("before recalibration", first, 0.10)
            if first["recalibration"]:
                factors = first["recalibration"]["deployment"]["factors"]
                print("    factors:", {key: round(factor, 3) for key, factor in factors.items()})
            second = wattline(*common, *starts[1], "--out", folder / "second")
            held &= shown("another stretch, after it", second, 0.05)
        if energy := second["figures"]["joules_per_accepted_token"]["measured"]:
            joules[name] = energy["value"]
    if len(joules) == 2:
        print(f"accepted tokens a joule, chosen over default: {joules['default'] / joules['chosen']:.2f}×")
    return int(not held)


if __name__ == "__main__":
    sys.exit(main())
