from lineal.db.rounds import round_on_branch
from lineal.methods.hashing import content_of
from lineal.tasks.queen.sampling import Drawing
from lineal.workspace.database import reading


def test_each_file_is_reported_once_however_often_it_is_drawn_from(queen, tmp_path, caplog):
    paths = [tmp_path / "first.txt", tmp_path / "second.txt"]
    for path in paths:
        path.write_text(f"8/8/8/4k3/8/8/4P3/4K3 w - - 0 1\nNo position, in {path.name}\n")
    for number, purpose in ((0, "curriculum"), (0, "roots"), (1, "roots")):
        with reading() as connection:
            this = round_on_branch(connection, queen, number)
        drawing = Drawing(this, this.recipe, purpose)
        drawing.pinned.update(map(content_of, paths))
        for path in paths:
            list(drawing._from_file("positions", path, 1))
    assert [caplog.text.count(f"Skipped 1 records of {path.name}") for path in paths] == [1, 1]
