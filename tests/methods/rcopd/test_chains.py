"""The rule of a chain, and the weights of its spans."""

import random

import pytest

from lineal.methods.needs import Answered
from lineal.methods.rcopd.chains import FALLBACKS, UNREACHABLE
from lineal.methods.rcopd.settings import DistillationSettings
from lineal.methods.rcopd.spans import Span, lacks_room, token_passes, weigh
from tests.methods.rcopd.scripted import FAULT, PREFIX, REFERENCE, blame, chain, decode, worked_batch


def weighed(chains, **settings):
    return weigh([[one] for one in chains], DistillationSettings(**settings))


def total(spans, *roles):
    return sum(span.weight * (span.end - span.start) for span in spans if not roles or span.role in roles)


def test_the_worked_batch():
    repaired, spent, correct = batch = worked_batch()
    assert [one.ending for one in batch] == ["repaired", "budget_spent", "correct"]
    assert [len(one.segment.ids) for one in repaired.stretches[:2]] == [10, 8]
    assert [len(one.segment.kept_ids) for one in repaired.stretches] == [0, 6, 11]
    assert decode(repaired.stretches[2].segment.kept_ids) == "aaa\nrrd\nrrr"
    assert len(spent.stretches) == 4 and correct.stretches[0].reply is None
    spans = weighed(batch)
    assert spans == [
        [
            Span(0, "prefix", 0, 4, pytest.approx(1 / 120), PREFIX),
            Span(0, "fault", 4, 7, 1 / 8, FAULT),
            Span(1, "prefix", 0, 2, pytest.approx(1 / 120), PREFIX),
            Span(1, "fault", 2, 3, 1 / 8, FAULT),
        ],
        [Span(0, "reference", 0, 5, 1 / 10, REFERENCE)],
        [],
    ]
    assert sum(map(total, spans)) == pytest.approx(1.05)
    # Sampled: 12 + 16 + 14. The teachers read 9 + 11 + 13 + 13, and the student 9 + 11.
    assert token_passes(repaired, spans[0], 1) == 42 + 46 + 3 * 20


@pytest.mark.parametrize(
    ("reply", "ending"),
    [
        (blame(0), "no_error_found"),
        ('{"first_step": null}', "no_error_found"),
        ("I see no JSON.", "bad_diagnosis"),
        (blame(0, 1), "bad_diagnosis"),
        (blame(3), "bad_diagnosis"),
        (blame(2, 1), "bad_diagnosis"),
        (blame(-1), "bad_diagnosis"),
        (blame(True), "bad_diagnosis"),
        (blame(1, repair=" "), "bad_diagnosis"),
        (Answered(blame(1), "cut_off"), "bad_diagnosis"),
        (blame(1, repair="so \\boxed{4}"), "leaked_answer"),
        (blame(2, repair="so \\boxed{4}"), "repaired"),
        (blame(1, 2, repair="so \\boxed{4}"), "repaired"),
        (Answered("It is down.", UNREACHABLE), "error"),
    ],
)
def test_a_reply_decides_the_ending(reply, ending):
    found = chain(["one\ntwo", "!"], [reply])
    assert found.ending == ending
    assert (found.stretches[0].flaw is not None) == (ending == "bad_diagnosis")
    [spans] = weighed([found])
    assert ([span.role for span in spans] == ["reference"]) == (ending in FALLBACKS)
    assert (spans == []) == (ending == "error")


@pytest.mark.parametrize(("continuation", "kept"), [("\n\nx", "r\n\nr"), (" x", "r r"), ("x", "r\nr")])
def test_a_repair_is_set_off_as_its_faulty_step_was(continuation, kept):
    found = chain(["x", continuation, "!"], [blame(1), blame(1)])
    assert decode(found.stretches[2].segment.kept_ids) == kept


def test_no_teacher_reads_past_the_context():
    found = chain(["one\ntwo", "!"], [blame(2)], context=len(FAULT) + 6)
    assert found.ending == "bad_diagnosis" and "context_tokens" in found.stretches[0].flaw
    assert weighed([found], name="rcopd") == [[Span(0, "reference", 0, 7, 1 / 7, REFERENCE)]]
    assert weighed([chain(["one\ntwo"], context=5, repairs=0)]) == [
        [Span(0, "reference", 0, 2, 0.5, REFERENCE)]
    ]
    assert weighed([chain([""])]) == [[]]
    settings = DistillationSettings()
    assert [lacks_room(chain(["one"], context=room, repairs=0), settings) for room in (5, 6)] == [True, False]


def test_the_last_step_of_a_cut_off_attempt_may_not_get_the_answer():
    assert chain(["one\ntw…"], [blame(2, repair="\\boxed{4}")]).ending == "leaked_answer"


def test_opsd_teaches_every_attempt_and_asks_no_diagnoser():
    spans = weighed([chain(["no"], name="opsd"), chain(["yes!"], name="opsd")], name="opsd")
    assert spans == [
        [Span(0, "reference", 0, 2, 1 / 4, REFERENCE)],
        [Span(0, "reference", 0, 4, 1 / 8, REFERENCE)],
    ]


def test_grpo_standardises_within_each_problem():
    groups = [[chain([text], name="grpo") for text in group] for group in (["a!", "b"], ["c!", "d!"])]
    right, wrong, *flat = weigh(groups, DistillationSettings(name="grpo"))
    assert [total(right), total(wrong)] == pytest.approx([0.5**0.5 / 4, -(0.5**0.5) / 4], rel=1e-3)
    assert flat == [[], []] and right[0].teacher_ids is None


def random_chain(rng, repairs):
    texts = ["\n".join("x" * rng.randint(1, 5) for _ in range(rng.randint(1, 4))) for _ in range(repairs + 1)]
    texts = [text + "!" * (rng.random() < 0.4) for text in texts]
    firsts = [rng.randint(0, 9) and rng.randint(1, text.count("\n") + 1) for text in texts]
    return chain(texts, [blame(first, first + (rng.random() < 0.2)) for first in firsts], repairs=repairs)


def test_weights_keep_their_invariants():
    endings = set()
    for seed in range(200):
        rng = random.Random(seed)
        repairs = rng.randint(0, 4)
        prefix_weight = rng.choice([0, 0.1, 2])
        batch = [random_chain(rng, repairs) for _ in range(rng.randint(1, 6))]
        found = weighed(batch, prefix_weight=prefix_weight)
        count = sum(one.ending != "correct" for one in batch)
        assert weighed(batch[::-1], prefix_weight=prefix_weight) == found[::-1]
        for one, spans in zip(batch, found, strict=True):
            endings.add(one.ending)
            assert len(one.stretches) <= repairs + 1
            assert total(spans, "fault", "reference") == pytest.approx(
                0 if one.ending == "correct" else 1 / count
            )
            assert total(spans, "prefix") in (0, pytest.approx(prefix_weight / max(count, 1)))
            taught = [(span.place, token) for span in spans for token in range(span.start, span.end)]
            assert len(set(taught)) == len(taught)
            if one.ending == "repaired":
                faults = [stretch.fault for stretch in one.stretches[:-1]]
                assert set(taught) == {
                    (place, token)
                    for place, (start, end) in enumerate(faults)
                    for token in range(0 if prefix_weight else start, end)
                }
            for before, after in zip(one.stretches, one.stretches[1:], strict=False):
                valid = before.segment.ids[: before.fault[0]]
                assert after.segment.kept_ids == before.segment.kept_ids + valid + before.repair.ids
    assert endings == {"correct", "repaired", "budget_spent", "no_error_found", "bad_diagnosis"}
