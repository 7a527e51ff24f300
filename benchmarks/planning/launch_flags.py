"""Check every flag that a plan's launch lines can hold, and the metrics that we read, against the engines' source.

usage: pip download --no-deps vllm==0.36.0 sglang==1.0.1 -d WHEELS
       python -m benchmarks.planning.launch_flags WHEELS

Each wheel in WHEELS is checked against the lines for its own version. The wheels are only read, not installed.
Exits 1 if a release does not declare a flag, never spells a flag's value, or has none of a quantity's metrics.
The routers are packages of their own, and tests/planning/deploy gives their lines to their parsers.
"""

import ast
import re
import shlex
import sys
import zipfile
from pathlib import Path

from msgspec.structs import replace

from wattline.passport.store import load_passport
from wattline.planning.launch import launch_lines
from wattline.serving.configuration import Configuration, Speculation
from wattline.serving.engines import release
from wattline.telemetry import engine_metrics as metrics
from wattline.workload.model import load_model

PARSERS = {
    "vllm": r"vllm/(engine/arg_utils|entrypoints/\w+/cli_args)\.py",
    "sglang": r"sglang/srt/(server_args|arg_groups/(fields/\w+|choices))\.py",
}
CHOICES = {  # where the values of flags are listed, besides the parsers
    "vllm": r"vllm/(config/(cache|speculative|kv_transfer)|model_executor/layers/quantization/__init__"
    r"|distributed/kv_transfer/kv_connector/factory)\.py",
    "sglang": r"sglang/srt/speculative/spec_info\.py",
}
METRICS = {"vllm": r"vllm/v1/metrics/loggers\.py", "sglang": r"sglang/srt/(observability|metrics)/\w*collector\.py"}
QUANTITIES = (
    *(*metrics.LOAD.values(), *metrics.TOKENS.values(), *metrics.LENGTHS.values()),
    *(metrics.PREFIX_HITS, metrics.PREFIX_QUERIES, metrics.FINISHED, metrics.TTFT, metrics.ITL, metrics.E2E_LATENCY),
    (metrics.CACHE_CONFIG, metrics.KV_TOKENS),
)


def source(archive, pattern):
    return "\n".join(archive.read(name).decode() for name in archive.namelist() if re.fullmatch(pattern, name))


def declared(text):
    """The flags of `add_argument` calls, of vLLM's `FrontendArgs`, and of SGLang's fields annotated with `A`."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "add_argument":
            yield from (argument.value for argument in node.args if isinstance(argument, ast.Constant))
        elif isinstance(node, ast.ClassDef) and node.name == "FrontendArgs":
            fields = (each.target.id for each in node.body if isinstance(each, ast.AnnAssign))
            yield from ("--" + name.replace("_", "-") for name in fields)
        elif isinstance(node, ast.AnnAssign) and (annotation := ast.unparse(node.annotation)).startswith("A["):
            renamed = re.search(r"cli_name='([^']+)'", annotation)
            if "no_cli=True" not in annotation:
                yield renamed[1] if renamed else "--" + node.target.id.replace("_", "-")


def written(engine, version):
    """The flags of lines that use every option, and the words in their values."""
    model = replace(load_model("qwen3-235b-a22b"), source="1", kv="fp8", unscaled_context=4096)
    config = Configuration(engine, version, "fp8", "fp8", tp=2, pp=2, ep=2, memory_fraction=0.9, prefix_cache=False)
    config = replace(config, graph_tokens=2048)
    draft = Speculation(3, 0.6, replace(model, source="1"))
    pools = [(replace(config, speculation=Speculation(3, 0.6)), 1), (replace(config, kv="bf16", speculation=draft), 1)]
    *lines, _router = launch_lines(model, load_passport("h100-sxm").card, pools, "round-robin")
    words = [word for line in lines for word in shlex.split(line, comments=True)[3:]]
    values = " ".join(word for word in words if not word.startswith("--"))
    named = set(re.findall(r"[A-Za-z]\w+", values)) - {"DRAFT_HEAD", "max_position_embeddings"}
    return {word for word in words if word.startswith("--")}, named


def faults(wheel, engine, version):
    with zipfile.ZipFile(wheel) as archive:
        parser, choices, published = (source(archive, each[engine]) for each in (PARSERS, CHOICES, METRICS))
    known, (flags, values) = set(declared(parser)), written(engine, version)
    # vLLM gives each of its Boolean flags a --no- form, and a counter's name gains _total as it is published.
    yield from (flag for flag in flags if not {flag, flag.replace("--no-", "--")} & known)
    yield from (value for value in values if not re.search(rf'"{value}"|\b{value}( =|:)', parser + choices))
    for names in QUANTITIES:
        own = [name for name in names if name.startswith(engine)]
        if not any(f'"{spelt}"' in published for name in own for spelt in (name, name.removesuffix("_total"))):
            yield own[0]


def main():
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    wheels = [(*wheel.name.split("-")[:2], wheel) for name in PARSERS for wheel in Path(sys.argv[1]).glob(f"{name}-*")]
    if not wheels:
        sys.exit(f"{sys.argv[1]} has no wheel of vllm or sglang")
    holds = True
    for engine, version, wheel in sorted(wheels, key=lambda each: (each[0], release(each[1]))):
        unknown = sorted(faults(wheel, engine, version))
        print(f"{engine} {version}:", f"lacks {', '.join(unknown)}" if unknown else "has every flag, value and metric")
        holds &= not unknown
    sys.exit(not holds)


if __name__ == "__main__":
    main()
