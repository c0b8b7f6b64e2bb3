import random
import re
from types import SimpleNamespace

from lineal.methods.depgpo.credit import assign_credit
from lineal.methods.terminal.evidence import Checked, Command, Evidence, FileVersion, Read
from lineal.web.charts import Point, chart
from lineal.web.depgpo.graphs import dependency_arcs
from lineal.web.queen.boards import picture
from lineal.web.trees import checkpoint_tree


def test_pieces_and_arrows_stand_on_their_squares():
    drawn = picture("7k/8/8/8/8/8/8/K7 w - - 0 1", [None, "a1a2"])
    assert sorted(drawn.pieces) == [("black-king", 315, 0), ("white-king", 0, 315)]
    [(place, outline)] = drawn.arrows
    x, y = map(float, outline.split()[3].split(","))
    assert (place, x // 45, y // 45) == (1, 0, 6)


def test_a_chart_holds_all_its_finite_points_in_order():
    rng = random.Random(0)
    for _ in range(300):
        scale, first = 10 ** rng.uniform(-12, 9), rng.randrange(1000)
        values = [rng.choice([0, 1, rng.uniform(-1, 1)]) * scale for _ in range(rng.randint(1, 30))]
        points = [Point(x, y, y - scale, y + scale) for x, y in enumerate(values, first)]
        drawn = chart([*points, Point(0, float("nan"))], {"level": rng.random() * scale})
        assert len(drawn.points) == len(values) and 2 <= len(drawn.y_ticks) <= 6
        assert all(
            drawn.left <= p.x <= drawn.right and 0 <= p.high <= p.y <= p.low < 170 for p in drawn.points
        )
        assert drawn.points[values.index(max(values))].y == min(point.y for point in drawn.points)
    assert chart([Point(1, float("inf"))]) is None and chart([Point(1, 0)]).zero == 146


def test_only_edges_that_carry_credit_to_the_verifier_are_marked():
    texts = ("echo a > tmp", "echo x > out", "cat tmp", "sed -i s/x/y/ out", "cat tmp >> out")
    written = {0: (b"/tmp", b"a\n"), 1: (b"/out", b"x\n"), 3: (b"/out", b"y\n"), 4: (b"/out", b"y\na\n")}
    evidence = Evidence(
        "",
        1,
        tuple(Command(index, 0, text) for index, text in enumerate(texts)),
        tuple(FileVersion(index, index, path, "text", content) for index, (path, content) in written.items()),
        (Read(2, 2, b"/tmp"), Read(3, 3, b"/out"), Read(4, 4, b"/tmp")),
        checked=(Checked("file", b"/out"),),
    )
    assert {arc.title: arc.marked for arc in dependency_arcs(evidence, assign_credit(evidence)).arcs} == {
        "c0 → c2, file: /tmp": False,
        "c1 → c3, file: /out": False,
        "c0 → c4, file: /tmp": True,
        "The verifier checked what c3 left": True,
        "The verifier checked what c4 left": True,
    }


def test_a_chart_of_several_lines_need_not_begin_at_zero():
    points = [Point(x, 0.5 + x / 100, series=series) for x in range(3) for series in range(3)]
    drawn = chart(points, percent=True, from_zero=False)
    assert (drawn.y_ticks[0][1], drawn.y_ticks[-1][1]) == ("50%", "52%")
    places = [point.x for point in drawn.points]
    assert places == sorted(set(places))
    assert chart([Point(1, 0.5)], from_zero=False).y_ticks[0][1] == "0"


def covered(path):
    """The points along a line of the tree, without its ends. A bend counts as its corner."""
    x = y = 0
    points = set()
    for command, numbers in re.findall(r"([MhHVq])([-\d ]+)", path):
        *_, last = values = [int(number) for number in numbers.split()]
        if command == "M":
            x, y = values
            continue
        if command == "q":
            to_x, to_y = x + values[2], y + values[3]
        else:
            to_x, to_y = {"h": (x + last, y), "H": (last, y), "V": (x, last)}[command]
            points |= {(a, b) for a in range(x, to_x + 1) for b in range(y, to_y + 1)} - {
                (x, y),
                (to_x, to_y),
            }
        x, y = to_x, to_y
    return points


def test_no_line_of_the_tree_crosses_or_covers_another():
    rng = random.Random(0)
    for _ in range(100):
        parents = {key: rng.randrange(1, key) if key > 1 else None for key in range(1, rng.randint(3, 14))}
        along = [rng.choice(list(parents))]
        while parent := parents[along[0]]:
            along.insert(0, parent)
        shared = {"number": 0, "state": "done", "inherited": False, "alias": None, "checkpoint_id": None}
        rounds = {key: SimpleNamespace(id=key, label=str(key), **shared) for key in parents}
        status = SimpleNamespace(
            head=rounds[along[-1]],
            rounds=[rounds[key] for key in along],
            other_rounds=[item for key, item in rounds.items() if key not in along],
        )
        forks = [SimpleNamespace(name="f", forked_from_id=rng.choice(list(parents))) for _ in range(4)]
        nodes = checkpoint_tree(status, parents, [], forks).nodes
        assert len({(node.x, node.y) for node in nodes}) == len(parents) + len(forks)
        assert {node.label for node in nodes if node.y == nodes[0].y} == set(map(str, along))
        lines = [covered(node.edge) for node in nodes[1:]]
        assert all(lines) and sum(map(len, lines)) == len(set().union(*lines))
