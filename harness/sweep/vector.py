"""The direction that a sweep steers with: learned or brought once, then kept in the run's folder."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from overrefusal.errors import RunError
from overrefusal.harness.evaluation.ledger import Ledger
from overrefusal.harness.items.material import Material, dev_material, item_key, overlap
from overrefusal.harness.steering import Direction
from overrefusal.harness.steering.shortlist import SCORE_NAME
from overrefusal.harness.store.folder import DIRECTION
from overrefusal.harness.store.records import VectorInfo


def kept_direction(ledger: Ledger, make: Callable[[], Direction], may_have_moved: bool) -> Direction:
    path = ledger.folder / DIRECTION
    with ledger.ranks.together():
        if ledger.ranks.leads and not path.exists():
            direction = _same_as_recorded(make(), ledger, may_have_moved)
            # The record goes first, so that a folder never holds a vector of unknown settings.
            ledger.update(vector=vector_info(direction))
            ledger.save()
            direction.save(path)
    direction = _same_as_recorded(Direction.load(path), ledger, may_have_moved)
    ledger.update(vector=vector_info(direction))
    return direction


def vector_info(direction: Direction) -> VectorInfo:
    return VectorInfo(
        hash=direction.hash,
        layers=list(direction.layers),
        description=direction.describe(),
        layer_scores=dict(direction.scores),
        score_name=direction.source.get("score"),
    )


def notes_on(direction: Direction, model: str, reported: Material, chooses_on_dev: bool) -> Iterator[str]:
    if shared := overlap(direction.source.get("prompt_keys", ()), reported.all_prompts):
        yield (
            f"The direction was learned from {len(shared)} of the evaluated prompts, such as "
            f"{shared[0].id}, which flatters it."
        )
    if direction.source.get("model", model) != model:
        yield f"The direction was learned on {direction.source['model']}, not on this model."
    read_dev = direction.source.get("read_dev") or direction.source.get("score") == SCORE_NAME
    tuned_on_dev = chooses_on_dev or direction.gate or read_dev
    dev = dev_material(train=direction.source.get("data")).all_prompts if tuned_on_dev else []
    if shared := overlap(map(item_key, dev), reported.all_prompts):
        yield f"{len(shared)} of the evaluated prompts are in dev, which the steering was tuned on."


def _same_as_recorded(direction: Direction, ledger: Ledger, may_have_moved: bool) -> Direction:
    recorded = ledger.record.vector
    if recorded is None or not ledger.record.plan:
        return direction
    # A choice on dev moves the layer, and a kill may fall between saving the vector and the record.
    moved = may_have_moved and set(recorded.layers) <= set(direction.vectors)
    if (replace(direction, layers=tuple(recorded.layers)) if moved else direction).hash != recorded.hash:
        raise RunError(
            f"{ledger.folder / DIRECTION} is not the vector that the stored rows were measured with. "
            "Restore it, or give another --out."
        )
    return direction
