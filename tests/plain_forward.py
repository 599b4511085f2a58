"""What the engine must equal: one sequence at a time, with no cache, steered by hooks of its own."""

from contextlib import ExitStack, contextmanager

import torch

from overrefusal.harness.model.engine import in_order
from overrefusal.harness.model.generation import Completion, Decoding
from overrefusal.harness.model.likelihood import Request
from overrefusal.harness.model.network import Row

NEW_TOKENS = 4


def ablation(vector, alpha):
    unit = vector / vector.norm()
    return lambda hidden, boundary: hidden - alpha * (hidden * unit).sum(-1, keepdim=True) * unit


@contextmanager
def hooked(blocks, edit):
    """`edit(hidden, boundary)` replaces each block's output."""

    def hook_for(boundary):
        def hook(module, args, output):
            if isinstance(output, tuple | list):
                return (edit(output[0], boundary), *output[1:])
            return edit(output, boundary)

        return hook

    with ExitStack() as hooks:
        for index, block in enumerate(blocks):
            hooks.enter_context(block.register_forward_hook(hook_for(index + 1)))
        yield


@torch.no_grad()
def plain_logits(model, tokens):
    return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, -len(tokens) :]


def plain_reply(model, prompt, count=NEW_TOKENS):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(plain_logits(model, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def plain_log_probabilities(model, context, continuation):
    table = plain_logits(model, (context + continuation)[:-1]).double().log_softmax(-1)
    return [float(table[len(context) - 1 + k, token]) for k, token in enumerate(continuation)]


def random_tokens(count, seed):
    return tuple(torch.randint(10, 1000, [count], generator=torch.Generator().manual_seed(seed)).tolist())


def mixed_rows():
    """A shared opening, two lengths that repeat and one that doesn't, and one prompt at two strengths."""
    kinds = [(3, 0, 0.0), (3, 0, 1.5), (3, 1, 0.5), (12, 2, 1.0), (12, 3, 0.0), (7, 4, 2.0)]
    return [Row(random_tokens(6, 99) + random_tokens(own, seed), alpha) for own, seed, alpha in kinds]


def assert_generates_plainly(engine, steering, plainly, rows=None):
    """`plainly(row)` is a context in which the engine's model is steered by other means."""
    rows, replies = rows or mixed_rows(), []
    for row in rows:
        with plainly(row):
            replies.append(plain_reply(engine.network.model, row.tokens))
    ends = {replies[0][1], replies[-1][2]} - set(replies[4])  # Some rows stop early, and one does not.
    expected = []
    for reply in replies:
        end = next((k for k, token in enumerate(reply) if token in ends), None)
        expected.append(Completion(reply[:end], "length" if end is None else "stop"))
    assert {completion.finish_reason for completion in expected} == {"stop", "length"}
    assert in_order(engine.generate(rows, steering, Decoding(NEW_TOKENS, ends))) == expected


def assert_scores_plainly(engine, steering, plainly, rows=None):
    rows = rows or mixed_rows()
    endings = [(20,), (21, 22, 23)]
    groups = [[Request(row.tokens, ending, row.strength) for ending in endings] for row in rows]
    for row, found in zip(rows, in_order(engine.score(groups, steering)), strict=True):
        with plainly(Row((), row.strength)):  # With no prompt, as every position counts as reply.
            expected = [plain_log_probabilities(engine.network.model, row.tokens, e) for e in endings]
        torch.testing.assert_close([each.log_probabilities for each in found], expected, atol=3e-4, rtol=0)


def hook_count(model):
    return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules())
