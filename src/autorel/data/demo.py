"""A generated shop catalogue with five grades. It shows the workflow and says nothing about real accuracy."""

import random

import pyarrow as pa

GRADES = ("Irrelevant", "Related", "Substitute", "Close", "Exact")
# Each department lists kinds of product, and each kind the words that shoppers use for it.
DEPARTMENTS = (
    (("sofa", "couch"), ("armchair", "recliner"), ("rug", "carpet"), ("bookcase", "bookshelf")),
    (("sneakers", "trainers"), ("boots", "wellingtons"), ("jacket", "coat"), ("trousers", "pants")),
    (("laptop", "notebook computer"), ("headphones", "headset"), ("television", "tv"), ("phone", "mobile")),
    (("kettle", "teapot"), ("frying pan", "skillet"), ("mug", "cup"), ("blender", "smoothie maker")),
    (("bicycle", "bike"), ("tent", "camping shelter"), ("backpack", "rucksack"), ("torch", "flashlight")),
)
COLOURS = (("red", "crimson"), ("blue", "navy"), ("grey", "charcoal"), ("green", "olive"), ("white", "ivory"))
BRANDS = ("Alder", "Brio", "Corvo", "Delta", "Ember", "Fjord", "Garnet", "Halo")
EXTRAS = ("classic", "compact", "deluxe", "lightweight", "new season", "premium", "sturdy", "two year warranty")
ACCESSORIES = ("cover", "cleaning kit", "storage bag", "spare parts")
PAIRS_PER_QUERY = 6
RATER_SLIPS = 0.05
UNSAID_COLOUR = {"right": 0.2, "wrong": 0.6}
"""The share of vague titles that leave out the colour. Such a title is then as likely to have one grade as the next."""


def generate(queries: int, vague: bool = False) -> pa.Table:
    """Pairs for this many different queries, with some labels off by one grade, as raters' are.

    With ``vague``, some titles do not settle their grade, as in a real shop.
    """
    rng = random.Random(0)
    searches = [
        (f"{brand.lower()} {shade} {word}", brand, colour, department, kind)
        for department in DEPARTMENTS
        for kind in department
        for word in kind
        for brand in BRANDS
        for colour in COLOURS
        for shade in colour
    ]
    count = min(queries, len(searches))
    rows: list[tuple[str, ...]] = []
    for number, (query, brand, colour, department, kind) in enumerate(rng.sample(searches, count)):
        for _ in range(PAIRS_PER_QUERY):
            grade = rng.choices(range(5), weights=(24, 14, 16, 18, 28))[0]
            title = _title(rng, grade, brand, colour, department, kind)
            without_colour, shade = title.split(", ")
            if vague and rng.random() < UNSAID_COLOUR["right" if shade in colour else "wrong"]:
                title = without_colour
            if rng.random() < RATER_SLIPS:
                grade = min(4, max(0, grade + rng.choice((-1, 1))))
            rows.append((f"q{number}", query, f"p{len(rows)}", title, GRADES[grade]))
    return pa.table(list(zip(*rows, strict=True)), names=["query_id", "query", "product_id", "title", "label"])


def _title(
    rng: random.Random,
    grade: int,
    brand: str,
    colour: tuple[str, ...],
    department: tuple[tuple[str, ...], ...],
    kind: tuple[str, ...],
) -> str:
    """A title of this grade. Close has the wrong brand or colour, Substitute has both, and Related is an accessory."""
    if grade == 0:
        kind = rng.choice(rng.choice([other for other in DEPARTMENTS if other != department]))
    both = ["brand", "colour"]
    wrong = {4: [], 3: [rng.choice(both)], 2: both}.get(grade, rng.sample(both, rng.randrange(3)))
    if "brand" in wrong:
        brand = rng.choice([other for other in BRANDS if other != brand])
    if "colour" in wrong:
        colour = rng.choice([other for other in COLOURS if other != colour])
    product = rng.choice(kind)
    if grade == 1:
        product = f"{rng.choice(ACCESSORIES)} for {product}"
    elif rng.random() < 0.15:
        product = f"{product} with {rng.choice(ACCESSORIES)}"
    return f"{brand} {rng.choice(EXTRAS)} {product}, {rng.choice(colour)}"
