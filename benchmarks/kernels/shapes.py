"""The weights that the kernels are timed on, as outputs by inputs: QKV, attention's output, gate and up, and down."""

# The cost model in wattline.kernels.cost is fitted to these.
FITTED = {
    "Llama-3.1-8B": [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)],
    "Qwen2.5-7B": [(4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944)],
    "Qwen3-32B": [(10240, 5120), (5120, 8192), (51200, 5120), (5120, 25600)],
}
SMALL = [(5120, 2048), (2048, 4096), (1280, 8192)]  # fitted too: Qwen3-30B-A3B's attention, and a 70B model's shard
# Nothing is fitted or tuned to these.
UNSEEN = {
    "Gemma-3-12B": [(8192, 3840), (3840, 4096), (30720, 3840), (3840, 15360)],
    "Phi-4": [(7680, 5120), (5120, 5120), (35840, 5120), (5120, 17920)],
    "Mistral-Small-24B": [(6144, 5120), (5120, 4096), (65536, 5120), (5120, 32768)],
}
# Experts, experts a token, the model's width and an expert's.
EXPERT_LAYERS = {"Qwen3-30B-A3B": (128, 8, 2048, 768), "Mixtral-8x7B": (8, 2, 4096, 14336)}
