import pytest
from tiny_models import random_direction

from overrefusal import sweep


@pytest.fixture
def small(tiny_folder, tmp_path):
    """A sweep of a few rows on the tiny model, with a vector unless told otherwise."""

    def run(out="run", model=tiny_folder, **options):
        defaults = {
            "vector": random_direction(),
            "alphas": [1],
            "limit": 3,
            "max_new_tokens": 6,
            "judge": "reference",
            "measures": ["refusal", "control", "perplexity"],
        }
        return sweep(model, tmp_path / out, **defaults | options)

    return run


@pytest.fixture(autouse=True)
def no_figures(without_figures):
    pass
