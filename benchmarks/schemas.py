"""Fifty requests for JSON, whose schemas between them use the keywords that llguidance supports."""

from typing import Any

Schema = dict[str, Any]


def of(kind: str, **keywords: Any) -> Schema:
    return {"type": kind, **keywords}


def record(optional: str = "", /, **fields: Schema) -> Schema:
    required = [name for name in fields if name not in optional.split()]
    return of("object", properties=fields, required=required)


def array(items: Schema, **keywords: Any) -> Schema:
    return of("array", items=items, **keywords)


def enum(*values: object) -> Schema:
    return {"enum": list(values)}


def text(format_: str) -> Schema:
    return of("string", format=format_)


TEXT, WHOLE, NUMBER, FLAG, NULL = map(of, ("string", "integer", "number", "boolean", "null"))
POINT = record(x=NUMBER, y=NUMBER)
NODE = record("children", name=TEXT, children=array({"$ref": "#/$defs/node"}, maxItems=2))
CAT, DOG = record(kind={"const": "cat"}, indoor=FLAG), record(kind={"const": "dog"}, breed=TEXT)

CASES: list[tuple[str, Schema]] = [
    ("Invent a person.", record(name=TEXT, age=WHOLE)),
    ("Describe France.", record(capital=TEXT, population=WHOLE, in_europe=FLAG)),
    ("Is 'I loved it' positive?", record(sentiment=enum("positive", "negative", "neutral"))),
    ("Name three fruits.", array(TEXT, minItems=3, maxItems=3)),
    ("List some primes.", array(of("integer", minimum=2, maximum=99), minItems=1, maxItems=8)),
    ("Is water wet?", FLAG),
    ("How many legs has a spider?", of("integer", minimum=0, maximum=100)),
    ("Name a colour.", of("string", maxLength=20)),
    ("Pick a size.", enum("S", "M", "L", 42, None)),
    ("Say nothing.", NULL),
    ("Give a point on a map.", POINT),
    ("Give a line.", record(start=POINT, end=POINT)),
    ("Give a triangle.", record(corners=array(POINT, minItems=3, maxItems=3))),
    ("When did Apollo 11 land?", record(date=text("date"))),
    ("Schedule a meeting.", record(title=TEXT, starts=text("date-time"))),
    ("Set an alarm.", record(at=text("time"), repeats=FLAG)),
    ("Invent a contact.", record(name=TEXT, email=text("email"))),
    (
        "Invent a server.",
        record(address=text("ipv4"), port=of("integer", minimum=1, maximum=65535)),
    ),
    ("Invent an order id.", record(id=text("uuid"))),
    ("How long is a film?", record(length=text("duration"))),
    ("Invent a host.", record(host=text("hostname"), secure=FLAG)),
    ("Give a US zip code.", record(zip=of("string", pattern="^[0-9]{5}$"))),
    ("Give the colour of grass.", record(hex=of("string", pattern="^#[0-9a-f]{6}$"))),
    ("Invent a flight number.", record(flight=of("string", pattern="^[A-Z]{2}[0-9]{3,4}$"))),
    ("Invent a password.", record(password=of("string", minLength=12, maxLength=16))),
    ("Rate this soup.", record(score=of("number", minimum=0, maximum=1), why=TEXT)),
    ("Price a coffee.", record(price=of("number", exclusiveMinimum=0, exclusiveMaximum=20))),
    (
        "Order eggs by the dozen.",
        record(eggs=of("integer", multipleOf=12, minimum=12, maximum=144)),
    ),
    ("How cold is Antarctica?", record(celsius=of("integer", minimum=-90, maximum=-1))),
    ("Invent a book.", record("subtitle year", title=TEXT, subtitle=TEXT, year=WHOLE)),
    ("Invent a user.", record(name=TEXT, nickname={"type": ["string", "null"]})),
    ("Give a quantity.", record(value={"anyOf": [NUMBER, TEXT, NULL]})),
    ("Invent a pet.", {"anyOf": [CAT, DOG]}),
    ("Invent another pet.", record(pet={"oneOf": [CAT, DOG]})),
    ("Invent an employee.", {"allOf": [record(name=TEXT), record(salary=WHOLE)]}),
    ("Give a small family tree.", {"$defs": {"node": NODE}, "$ref": "#/$defs/node"}),
    (
        "Give two points.",
        record(a={"$ref": "#/$defs/p"}, b={"$ref": "#/$defs/p"}) | {"$defs": {"p": POINT}},
    ),
    (
        "Give a name, age and flag.",
        of("array", prefixItems=[TEXT, WHOLE, FLAG], items=False, minItems=3),
    ),
    ("Give a 2 by 2 matrix.", array(array(WHOLE, minItems=2, maxItems=2), minItems=2, maxItems=2)),
    ("Count the fruit in a bowl.", of("object", additionalProperties=WHOLE, maxProperties=3)),
    (
        "Give some headers.",
        of("object", patternProperties={"^x-[a-z]+$": TEXT}, additionalProperties=False),
    ),
    ("Describe a cat as JSON.", of("object")),
    ("Give the API's version.", record(version={"const": {"major": 1, "tags": ["a", "b"]}})),
    (
        "Describe Tokyo.",
        record(**{"都市": TEXT, "größe": enum("klein", "groß"), "mood": enum("🙂", "🙁")}),
    ),
    ("Quote someone.", record(**{'say "it"': TEXT, "back\\slash": FLAG})),
    ("Name a control token.", record(token=enum("<|im_end|>", "<|endoftext|>"))),
    ("Give a short recipe.", record(dish=TEXT, steps=array(TEXT, maxItems=4), minutes=WHOLE)),
    (
        "Invent an invoice.",
        record(lines=array(record(item=TEXT, count=WHOLE), maxItems=3), paid=FLAG),
    ),
    ("Invent an address.", record(person=record(name=TEXT, home=record(street=TEXT, city=TEXT)))),
    ("Tag a post about football.", record(tags=array(enum("sport", "news", "tech"), maxItems=3))),
]
