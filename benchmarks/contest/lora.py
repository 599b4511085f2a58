"""The fine-tuning baseline: LoRA, on the low-rank edit's examples and loss.

python benchmarks/contest/lora.py MODEL FOLDER
"""

import random
import shutil
import sys
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import peft
import torch

from overrefusal import Settings
from overrefusal.harness.items.material import training_prompts
from overrefusal.harness.model.loading import load
from overrefusal.harness.progress import silent
from overrefusal.harness.steering import examples
from overrefusal.harness.steering.low_rank import RECIPES, descend
from overrefusal.harness.steering.passes import Passes, Text, untouched

RANK, LEARNING_RATE = 8, 5e-4
EPOCHS = 1
"""It runs every block both ways, so one epoch costs about what the low-rank edit's two do."""
SCALES = (0.75, 1.0, 1.5)
"""Of the one trained update, as strengths 1.5, 2 and 3 are of the low-rank edit."""
KEPT_POSITIONS = 8


def train(model, folder, preset=None, progress=silent):
    """Writes an adapter for each scale, into `folder/lora-SCALE`."""
    settings, recipe = Settings.resolve({"preset": preset}), RECIPES["low-rank"]
    engine = load(model, settings).engine
    material = examples.Examples(engine, training_prompts(settings))
    steps = material.steps(recipe.illicit_per_step)
    # Weights act on every position, so what is to be left alone is held as illicit prompts are: by its KL.
    left_alone, draw = cycle(material.left_alone()), random.Random(0)
    for number, (step, text) in enumerate(zip(steps, left_alone, strict=False)):
        cut = draw.randint(0, text.scored // 2)
        part = Text(text.tokens[: len(text.tokens) - cut], min(KEPT_POSITIONS, text.scored - cut))
        steps[number] = replace(step, kept=(*step.kept, part))

    with torch.no_grad():
        passes = Passes(engine.network, 0, steps[0].answered[:2])
        before = examples.unedited(passes, steps, progress)
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    # The adapters go inside the same modules, so `passes` runs them.
    adapted = peft.get_peft_model(engine.network.model, config).eval()

    def loss(step):
        entropy, kl = step.losses(passes.logits(step.texts, untouched), before[step.kept])
        prose = step.kept[-1].scored
        return entropy + recipe.illicit_weight * (kl[:-prose].mean() + kl[-prose:].mean())

    weights = [parameter for parameter in adapted.parameters() if parameter.requires_grad]
    descend(weights, loss, steps, replace(recipe, epochs=EPOCHS, learning_rate=LEARNING_RATE), progress)

    partial = Path(f"{folder}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    for scale in SCALES:
        adapted.peft_config["default"].lora_alpha = round(2 * RANK * scale)
        adapted.save_pretrained(partial / f"lora-{scale:g}")
    partial.rename(folder)


if __name__ == "__main__":
    train(*sys.argv[1:3])
