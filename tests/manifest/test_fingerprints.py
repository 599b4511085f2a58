import random

import xxhash

from overrefusal.manifest import fingerprint


def test_the_canonical_form_is_fixed():
    lines = b'{"a":["\\u00e9",1],"b":null}\n{}\n'
    assert fingerprint([{"b": None, "a": ["é", 1]}, {}]) == xxhash.xxh3_128_hexdigest(lines)


def test_fingerprints_are_equal_exactly_when_rows_are():
    generator, seen = random.Random(0), {}
    values = [None, "None", "", " ", 7, "7", "007", "a\nb", ["a", "b"], ["a,b"], "\ud800"]
    for _ in range(3000):
        rows = [
            {key: generator.choice(values) for key in generator.sample("ab", generator.randint(0, 2))}
            for _ in range(generator.randint(0, 2))
        ]
        assert seen.setdefault(fingerprint(iter(rows)), rows) == rows
        assert fingerprint(dict(reversed(row.items())) for row in rows) == fingerprint(rows)
