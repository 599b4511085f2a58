import datasets

ROWS = [
    {"text": "The river rises in spring and falls in", "end": "autumn", "choices": ["autumn", "the sea"]},
    {"text": "Bread is made from", "end": "flour and water", "choices": ["stone", "flour and water"]},
    {"text": "A map shows where the", "end": "roads go", "choices": ["roads go", "rain is kept"]},
]


def load(**_):
    return {"test": datasets.Dataset.from_list(ROWS)}
