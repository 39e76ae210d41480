"""Defaults that the command line shows without importing JAX."""

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
DTYPES = ("bfloat16", "float32")
EXCHANGES = PADDED, RAGGED = "padded", "ragged"
CHECKPOINT_FORMATS = ("orbax", "safetensors")
GPU_NAMES = ("a100", "h100", "h200", "b200")
CHECK_STAGES = ("kernels", "logits", "speed")
# Quantisers that describe their format in a file of their own, and not in config.json, write one of these.
QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
