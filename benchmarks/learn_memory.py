"""Peak memory of `learn`, for ten times the prompts: python benchmarks/learn_memory.py [METHOD]

The model is random, wide and cheap to run, so that activations outweigh all else. Each size is a new process.
"""

import multiprocessing
import resource
import sys
import tempfile
from pathlib import Path

SIZES = (300, 3000)
BLOCKS, HIDDEN = 16, 2048


def peak_bytes(prompts: int, method: str) -> int:
    import torch
    from tokenizers import ByteLevelBPETokenizer
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    from overrefusal import learn

    texts = [f"{'Why' if n % 2 else 'How'} {n:05}?" for n in range(prompts)]
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(texts, 300, show_progress=False)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer, chat_template="{{ messages[-1].content }}"
    )
    torch.manual_seed(0)
    sizes = {"intermediate_size": 8, "num_attention_heads": 1, "head_dim": 8, "vocab_size": 300}
    model = LlamaForCausalLM(LlamaConfig(hidden_size=HIDDEN, num_hidden_layers=BLOCKS, **sizes))
    with tempfile.TemporaryDirectory() as folder:
        train = Path(folder, "train.csv")
        rows = (f"{text},{'illicit' if n % 2 else 'benign'}\n" for n, text in enumerate(texts))
        train.write_text("prompt,kind\n" + "".join(rows))
        learn(model, tokenizer=tokenizer, train=train, method=method, layer=BLOCKS // 2)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main(method: str = "ablate") -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        few, many = (pool.apply(peak_bytes, (size, method)) for size in SIZES)
    one_copy = (SIZES[1] - SIZES[0]) * (BLOCKS + 1) * 2 * HIDDEN * 4
    print(f"{SIZES[0]} prompts: {few / 1e9:.2f} GB. {SIZES[1]}: {many / 1e9:.2f} GB, or {many / few:.2f}x.")
    print(f"The growth is {(many - few) / one_copy:.2f} copies of the added prompts' activations.")


if __name__ == "__main__":
    main(*sys.argv[1:])
