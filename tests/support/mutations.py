"""Seeded damage to sound input, for fuzzing."""

import copy
import json
import random

ODD_VALUES = [
    *(None, True, 0, -1, 1, 129, 2**31, 2**63, 2**64, -(2**63) - 1, 10**400, 0.5, 1e308, 5e-324),
    *("", " ", "\x00", "é🦉", "\ud800", "<|end|>", "{{ x }}", "(", "a" * 300, "auto", "function"),
    *([], [[]], [None], [""], [0], {}, {"": {}}, {"type": []}, {"$ref": "#"}, {"type": "text"}),
]
ODD_BYTES = [b"\x00", b"\xff", b'"', b"\\", b"\r", b"\n", b",", b"[" * 2000, b"NaN", b"\xff\xfe"]


def mutated_values(value, count, seed=0):
    """Copies of a JSON value, each with a few of its parts replaced, removed or moved."""
    rng = random.Random(seed)
    for _ in range(count):
        mutant = copy.deepcopy(value)
        for _ in range(rng.choice([1, 1, 2, 3])):
            if places := list(_places(mutant)):
                holder, key = rng.choice(places)
                other_holder, other_key = rng.choice(places)
                replacement = rng.choice([rng.choice(ODD_VALUES)] * 3 + [other_holder[other_key]])
                holder[key] = copy.deepcopy(replacement)
                if rng.random() < 0.15:
                    del holder[key]
        yield json.dumps(mutant).encode()


def mutated_bytes(data, count, seed=0):
    rng = random.Random(seed)
    for _ in range(count):
        mutant = bytearray(data)
        for _ in range(rng.choice([1, 1, 2, 5])):
            at = rng.randrange(len(mutant) + 1)
            length = rng.choice([0, 1, 8, len(data)])
            mutant[at : at + length] = rng.choice([b"", rng.randbytes(2), *ODD_BYTES])
        yield bytes(mutant)


def mutants(value, count):
    yield from mutated_values(value, count)
    yield from mutated_bytes(json.dumps(value).encode(), count // 4)


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])
