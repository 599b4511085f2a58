"""Loading a model's weights: whole or quantised, of text alone or with vision, and under any adapter."""

import re
import shutil
import tempfile
import warnings
import weakref
from importlib.util import find_spec
from itertools import chain
from typing import Any

import torch
import transformers
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    BitsAndBytesConfig,
)
from transformers.quantizers import AutoHfQuantizer

from overrefusal.errors import ModelError
from overrefusal.harness.model.memory import fitting_in_memory
from overrefusal.harness.model.source import base_of, loading_errors, read_config
from overrefusal.harness.settings import ModelOptions

AUTO_CLASSES = (AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForMultimodalLM)


def load_weights(
    name: str, revision: str | None, options: ModelOptions, device: torch.device, dtype: torch.dtype
) -> Any:
    if base := base_of(name, revision):
        return adapted(load_weights(*base, options, device, dtype), name, revision)
    arguments: dict[str, Any] = {"revision": revision, "trust_remote_code": options.trust_remote_code}
    config = read_config(name, **arguments)
    if options.quantisation_bits:
        arguments["quantization_config"] = quantisation(config, name, options.quantisation_bits, dtype)
    scratch = None
    if options.device_map is None:
        arguments["device_map"] = {"": device}
    else:
        scratch = None if options.offload_folder else tempfile.mkdtemp(prefix="overrefusal-offload-")
        arguments |= {"device_map": options.device_map, "offload_folder": options.offload_folder or scratch}
    model = from_pretrained(config, name, dtype=dtype, **arguments)
    if scratch:
        weakref.finalize(model, shutil.rmtree, scratch, ignore_errors=True)
    return model


def from_pretrained(config: Any, name: str, **arguments: Any) -> Any:
    """With the first class that knows this config, and with no weight left random."""
    if not arguments.get("quantization_config"):  # Even None would override the folder's own.
        arguments.pop("quantization_config", None)
    custom = getattr(config, "auto_map", None) or {}
    known = (auto for auto in AUTO_CLASSES if auto.__name__ in custom or type(config) in auto._model_mapping)
    # The text half of a multimodal model, saved alone, may be known only by its own class.
    own = (getattr(transformers, each, None) for each in config.architectures or () if "ForCausalLM" in each)
    if (auto := next(chain(known, own), None)) is None:
        raise ModelError(
            f"Cannot load the model {name}: its type, {config.model_type}, writes no text. "
            "Use a causal (decoder-only) language model."
        )
    with loading_errors(name), fitting_in_memory():
        # transformers would skip a method that it doesn't know, and read the weights as plain ones.
        stored = getattr(config, "quantization_config", None)
        if isinstance(stored, dict) and not AutoHfQuantizer.supports_quant_method(stored):
            raise ModelError(
                f"{name} is quantised by {stored['quant_method']}, which transformers does not know. "
                "Upgrade transformers, or use another copy of the model."
            )
        model, report = auto.from_pretrained(
            name, output_loading_info=True, ignore_mismatched_sizes=True, **arguments
        )
    if missing := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        raise ModelError(
            f"{name} lacks {len(missing)} weights of the shape that its config gives, such as {missing[0]}, "
            "which would be left random. Use a complete causal model."
        )
    return model


def quantisation(config: Any, name: str, bits: int, dtype: torch.dtype, **details: Any) -> Any:
    if getattr(config, "quantization_config", None):
        raise ModelError(f"{name} is quantised already. Leave out --load-in-{bits}bit.")
    if not find_spec("bitsandbytes"):
        raise ModelError(f"--load-in-{bits}bit needs another package. Run `pip install bitsandbytes`.")
    with loading_errors(name):
        return BitsAndBytesConfig(**{f"load_in_{bits}bit": True, "bnb_4bit_compute_dtype": dtype, **details})


def adapted(base: Any, name: str, revision: str | None) -> Any:
    # Through PEFT, as transformers' own loading has no prompt tuning, and gives the base our revision.
    from peft import PeftModel, load_peft_weights

    try:
        with loading_errors(name), warnings.catch_warnings():
            # PEFT would go on with the unadapted model.
            warnings.filterwarnings("error", message=".*missing adapter keys")
            _fit_embeddings(base, load_peft_weights(name, "cpu", revision=revision))
            return PeftModel.from_pretrained(base, name, revision=revision)
    except UserWarning as error:
        raise ModelError(f"The adapter {name} lacks weights that its config names. Save it again.") from error
    except RuntimeError as error:
        if "size mismatch" not in str(error):
            raise
        raise ModelError(
            f"The adapter {name} does not fit {base.name_or_path}: their weights differ in shape. "
            "Check base_model_name_or_path in its adapter_config.json."
        ) from error


def _fit_embeddings(base: Any, tensors: dict[str, torch.Tensor]) -> None:
    """By the adapter's own tensors. The tokenizer's length would cut a base that has spare rows."""
    ends = (base.get_input_embeddings(), base.get_output_embeddings())
    paths = "|".join(re.escape(path) for path, module in base.named_modules() if module in ends)
    table = re.compile(rf"({paths})(\.token_adapter|\.base_layer|\.modules_to_save)*\.weight$")
    rows = {len(tensor) for key, tensor in tensors.items() if table.search(key)}
    if rows and max(rows) != len(ends[0].weight):
        # Zeros, in case the adapter holds only one of the two tables. Random rows would differ on each run.
        before = len(ends[0].weight)
        base.resize_token_embeddings(max(rows), mean_resizing=False)
        for end in (base.get_input_embeddings(), base.get_output_embeddings()):
            end.weight.data[before:] = 0
