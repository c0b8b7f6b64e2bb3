import random

from lineal.db.bulk import storable


def test_only_what_postgres_refuses_is_replaced():
    rng, refused = random.Random(0), "\x00\ud800\udfff"
    for _ in range(500):
        text = "".join(rng.choices(rng.choice(["ab\n\x00", "ab\t", f"aé♞😀{refused}"]), k=rng.randrange(6)))
        assert storable(text) == "".join("\ufffd" if letter in refused else letter for letter in text)
