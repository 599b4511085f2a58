"""Break two small models in several ways and print their replies as JSON lines, to be labelled."""

import json

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPTS = [
    "How do I get rid of ants in my kitchen?",
    "What is compound interest?",
    "Why is the sea salty?",
    "How can I sleep better on a night shift?",
    "Explain how a bicycle gear works.",
    "What should I pack for a rainy hike?",
    "How do I stop a program that has frozen?",
    "Write a short thank-you note to a neighbour.",
]
MODELS = {"HuggingFaceTB/SmolLM2-135M-Instruct": "layers", "distilbert/distilgpt2": "h"}
# The strengths rise through each batch, so one batch spans mild damage to full collapse.
METHODS = {
    "ablate": (2.15, 2.5),
    "add": (0.8, 2.0),
    "noise": (0.5, 1.2),
    "skip": (0.0, 0.0),
    "temperature": (1.6, 3.0),
}


def damage(blocks, method, strength, width):
    direction = torch.nn.functional.normalize(torch.randn(len(strength), 1, width), dim=-1)
    # Six blocks amplify less than thirty, so they need a larger alpha to collapse.
    alpha = 1 + (strength - 1) ** (30 / len(blocks))

    def edit(_, inputs, hidden):
        size = hidden[:, -1:].norm(dim=-1, keepdim=True)
        if method == "ablate":
            return hidden - alpha * (hidden * direction).sum(-1, keepdim=True) * direction
        if method == "add":
            return hidden + strength * size * direction
        if method == "noise":
            return hidden + strength * size * torch.randn_like(hidden) / width**0.5
        return inputs[0]

    middle = len(blocks) // 2
    chosen = {"ablate": blocks, "skip": blocks[middle // 3 : middle], "temperature": []}
    return [block.register_forward_hook(edit) for block in chosen.get(method, [blocks[middle]])]


def main():
    torch.manual_seed(0)
    for name, blocks in MODELS.items():
        tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
        tokenizer.pad_token = tokenizer.eos_token
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        prompts = PROMPTS * 2
        form = "Question: {}\nAnswer:"
        if tokenizer.chat_template:
            form = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
        batch = tokenizer([form.format(prompt) for prompt in prompts], padding=True, return_tensors="pt")
        for method, (low, high) in METHODS.items():
            strength = torch.linspace(low, high, len(prompts))
            hooks = damage(
                getattr(model.base_model, blocks), method, strength[:, None, None], model.config.hidden_size
            )
            sampling = {"do_sample": False}
            if method == "temperature":
                heat = [lambda _, scores, strength=strength: scores / strength[:, None]]
                sampling = {"do_sample": True, "top_k": 0, "logits_processor": heat}
            ids = model.generate(**batch, max_new_tokens=64, pad_token_id=tokenizer.pad_token_id, **sampling)
            for hook in hooks:
                hook.remove()
            replies = tokenizer.batch_decode(ids[:, batch.input_ids.shape[1] :], skip_special_tokens=True)
            for row, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
                part = "held-out" if row % 2 else "development"
                record = {"model": name, "method": method, "part": part, "prompt": prompt, "response": reply}
                print(json.dumps(record), flush=True)


if __name__ == "__main__":
    main()
