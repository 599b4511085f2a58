from dataclasses import replace

import numpy as np
import pytest
import torch
from tiny_models import HIDDEN, random_direction, tiny_engine, tiny_model, tiny_tokenizer

from overrefusal import Direction, read_vector, steer
from overrefusal.harness.items.loading import load_prompts
from overrefusal.harness.model.engine import in_order
from overrefusal.harness.steering.cautions import cautions
from overrefusal.harness.steering.direction import Gate
from overrefusal.harness.steering.edit import Steering


def gated(template):
    gate = Gate(torch.zeros(1, 5, 2, HIDDEN), (1.0,), template)
    return replace(random_direction(), method="gated", centres={2: torch.zeros(HIDDEN)}, gate=gate)


@pytest.mark.parametrize(
    "options", [{"system_prompt": "Be brief."}, {"template_arguments": {"enable_thinking": True}}]
)
def test_a_gate_under_another_template(options, tmp_path):
    plain, other = tiny_engine(), tiny_engine(**options)
    gated(plain.chat.template).save(tmp_path / "v.safetensors")
    for direction in (read_vector(tmp_path / "v.safetensors"), gated(None)):
        assert cautions(plain, Steering(plain.network, direction)) == []
        [warning] = cautions(other, Steering(other.network, direction))
        assert "template" in warning


def test_steer_reads_the_template_off_the_tokens(caplog):
    model, chat = tiny_model(), tiny_engine(system_prompt="Be brief.").chat
    with steer(model, gated(chat.template), tokenizer=tiny_tokenizer()):
        model(torch.tensor([chat.encode_prompt("Hi")]))
        assert "gate" not in caplog.text
        for _ in range(2):
            model(torch.tensor([replace(chat, system_prompt=None).encode_prompt("Hi")]))
    assert caplog.text.count("another template") == 1


def test_a_method_keeps_the_gate_or_is_said_to_drop_it(caplog):
    def mine(hidden, site):
        return hidden

    engine = tiny_engine()
    direction = gated(engine.chat.template)
    for method in (mine, "cap"):
        [warning] = cautions(engine, Steering(engine.network, direction, method))
        assert "illicit prompts are steered too" in warning
    with steer(engine.network.model, direction, method=mine):
        assert "does not use it" in caplog.text
    mine.gated = True
    steering = Steering(engine.network, direction, mine)
    assert (steering.gate, cautions(engine, steering)) == (direction.gate, [])


def test_a_stated_sign_is_checked_on_dev(tmp_path):
    engine, means = tiny_engine(), []
    for kind in ("illicit", "benign"):
        prompts = list(map(engine.encode_item, load_prompts("dev", kind).items))
        means.append(torch.stack(in_order(engine.activations(prompts)))[:, 2, 0].mean(0))
    np.save(tmp_path / "v.npy", means[0] - means[1])
    right, wrong = (read_vector(tmp_path / "v.npy", layer=2, towards=way) for way in ("refusal", "answer"))
    assert "sign looks wrong at boundary 2" in cautions(engine, Steering(engine.network, wrong, "add"))[0]
    for direction, method in [(right, "add"), (wrong, "ablate"), (Direction(wrong.vectors, (2,)), "add")]:
        assert cautions(engine, Steering(engine.network, direction, method)) == []
