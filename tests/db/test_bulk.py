import random

from lineal.db.bulk import storable
from lineal.db.locks import freeing_files
from lineal.db.policy.exclusions import pin_demonstrations, pinned_demonstrations
from lineal.workspace.database import database


def test_only_what_postgres_refuses_is_replaced():
    rng, refused = random.Random(0), "\x00\ud800\udfff"
    for _ in range(500):
        text = "".join(rng.choices(rng.choice(["ab\n\x00", "ab\t", f"aé♞😀{refused}"]), k=rng.randrange(6)))
        assert storable(text) == "".join("\ufffd" if letter in refused else letter for letter in text)


def test_rows_are_copied_through_the_connection_of_a_deletion():
    with freeing_files(database()) as connection:  # It is never committed.
        pin_demonstrations(connection, "e" * 64, [["task", "reply"]])
        assert pinned_demonstrations(connection, ["e" * 64]) == [["task", "reply"]]
