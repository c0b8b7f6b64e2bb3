"""The distillation loss, and the update that applies it."""

import copy
import math
from contextlib import closing
from functools import partial

import pytest
import torch

from lineal.methods.rcopd.settings import DistillationSettings
from lineal.methods.rcopd.spans import weigh
from lineal.models import logits
from lineal.models.distributed import Resident
from lineal.models.policy.update import load_learner
from lineal.models.policy.versions import Version
from lineal.models.rcopd.distiller import Distiller, Tuition, taught_rows
from lineal.models.rcopd.loss import capped_divergence
from lineal.recipes.policy import UpdateSettings
from tests.methods.rcopd.scripted import chain, worked_batch
from tests.models.tiny import tiny_decoder

FAR = ([0.7, 0.2, 0.1], [0.2, 0.5, 0.3])
NEAR = ([0.5, 0.3, 0.2], [0.48, 0.31, 0.21])
UNCLIPPED = {"clip": 1e9, "rate": 1e-3}


def divergence(p, q, cap, temperature=1.0):
    scores = (torch.tensor([q]).log() * temperature).requires_grad_()
    [figures] = capped_divergence(scores, torch.tensor([p]).log(), temperature, cap)
    figures[0].backward()
    return figures.tolist(), (scores.grad[0] * temperature).tolist()


@pytest.mark.parametrize(
    ("p", "q", "cap", "figures", "gradient"),
    [
        (*FAR, None, [0.584, 0.584, 0], [-0.5, 0.3, 0.2]),
        (*FAR, 0.05, [-0.243, 0.584, 0.7], [0.06, -0.05, -0.01]),
        (*NEAR, None, [0.000816, 0.000816, 0], [-0.02, 0.01, 0.01]),
        (*NEAR, 0.05, [0.000816, 0.000816, 0], [-0.02, 0.01, 0.01]),
    ],
)
def test_the_worked_cases(p, q, cap, figures, gradient):
    assert divergence(p, q, cap) == (pytest.approx(figures, rel=1e-3), pytest.approx(gradient, abs=1e-6))


def test_the_gradient_is_the_closed_form_for_any_distributions():
    for seed in range(100):
        generator = torch.Generator().manual_seed(seed)
        p, q = (3 * torch.randn(2, 6, generator=generator)).softmax(dim=-1)
        p[0] *= seed % 2  # A teacher may rule a word out.
        p /= p.sum()
        cap = (None, 0.05, 1e-6)[seed % 3]
        (loss, plain, capped), gradient = divergence(p.tolist(), q.tolist(), cap, temperature=1.1)
        free = torch.xlogy(p, p / q) <= (cap or math.inf)
        assert gradient == pytest.approx((q * p[free].sum() - p * free).tolist(), abs=1e-5)
        assert (
            capped == pytest.approx(float(p[~free].sum()), abs=1e-5) and loss <= plain + 1e-6 and plain >= 0
        )


def tuition(groups, cap=None, **settings):
    spans = weigh(groups, DistillationSettings(**settings))
    chains = [one for group in groups for one in group]
    return Tuition([row for pair in zip(chains, spans, strict=True) for row in taught_rows(*pair)], 1.1, cap)


def worked(cap=None):
    return tuition([[one] for one in worked_batch()], cap)


def constant(probabilities):
    """A real model that gives these probabilities at every position, at the temperature 1.1."""
    model = tiny_decoder().model
    model.lm_head = torch.nn.Linear(model.config.hidden_size, 3)
    model.lm_head.weight.data.zero_()
    model.lm_head.bias.data = 1.1 * torch.tensor(probabilities).log()
    return model


@pytest.mark.parametrize(("cap", "loss"), [(None, 0.613), (0.05, -0.255)])
def test_the_worked_batchs_loss(cap, loss):
    found = Distiller(constant(FAR[1]), UpdateSettings(), constant(FAR[0])).accumulate(worked(cap))
    assert (found.loss, found.teacher_kl, found.tokens) == pytest.approx((loss, 0.584, 15), abs=5e-4)
    assert found.capped_mass == pytest.approx(0.7 if cap else 0)


def by_hand(student, teacher, groups, **settings):
    """One forward pass for each token, straight from the definition."""
    loss = 0
    chains = [one for group in groups for one in group]
    for one, spans in zip(chains, weigh(groups, DistillationSettings(**settings)), strict=True):
        for span in spans:
            segment = one.stretches[span.place].segment
            for token in range(span.start, span.end):
                reply = [*segment.kept_ids, *segment.ids[:token]]
                q = (student(torch.tensor([[*one.opening.prompt_ids, *reply]])).logits[0, -1] / 1.1).softmax(
                    0
                )
                if teacher is None:
                    loss -= span.weight * q[segment.ids[token]].log()
                    continue
                p = (
                    (teacher(torch.tensor([[*span.teacher_ids, *reply]])).logits[0, -1] / 1.1)
                    .softmax(0)
                    .detach()
                )
                loss += span.weight * (p * (p / q).log()).sum()
    loss.backward()
    return float(loss.detach())


def gradient(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@pytest.mark.parametrize(
    ("name", "tokens", "most_logits"), [("rcopd", 4096, 2**28), ("rcopd", 1, 600), ("grpo", 9, 600)]
)
def test_the_gradient_is_the_definitions_however_the_batch_is_cut(name, tokens, most_logits, monkeypatch):
    student = tiny_decoder().model
    teacher = tiny_decoder(1).model
    groups = [[one] for one in worked_batch()]
    if name == "grpo":
        teacher = None
        groups = [[chain([text], name=name) for text in ("so!", "wrong", "no")]]
    expected = copy.deepcopy(student)
    loss = by_hand(expected, teacher, groups, name=name)
    monkeypatch.setattr(logits, "MOST_LOGITS", most_logits)
    learner = Distiller(student, UpdateSettings(micro_batch_tokens=tokens, **UNCLIPPED), teacher)
    assert learner.accumulate(tuition(groups, name=name)).loss == pytest.approx(loss, abs=1e-5)
    torch.testing.assert_close(gradient(student), gradient(expected), atol=1e-5, rtol=1e-4)
    assert teacher is None or all(parameter.grad is None for parameter in teacher.parameters())


def test_the_teachers_passes_keep_to_the_micro_batch_too():
    teacher = tiny_decoder(1).model
    sizes = []
    teacher.register_forward_pre_hook(
        lambda _, __, given: sizes.append(given["input_ids"].numel()), with_kwargs=True
    )
    long = chain(["wrong"], repairs=0)
    long.opening = long.opening._replace(reference_ids=(3,) * 40)
    Distiller(tiny_decoder().model, UpdateSettings(micro_batch_tokens=100), teacher).accumulate(
        tuition([[long]] * 6)
    )
    assert sizes == [88] * 3


def test_a_batch_without_a_loss_takes_no_step():
    learner = Distiller(tiny_decoder().model, UpdateSettings(**UNCLIPPED), tiny_decoder(1).model)
    first = learner.update(worked())
    weights = learner.weights_hash()
    assert learner.update(tuition([[chain(["right!"])]])) is None and learner.weights_hash() == weights
    assert learner.update(worked()).loss < first.loss


def test_two_sharded_processes_make_the_update_that_one_makes(tmp_path):
    tiny_decoder().save(tmp_path / "student")
    tiny_decoder(1).save(tmp_path / "teacher")
    found = []
    for processes in (1, 2):
        settings = UpdateSettings(
            processes=processes, sharding="fsdp", micro_batch_tokens=1, passes=2, **UNCLIPPED
        )
        build = partial(
            load_learner, Version(tmp_path / "student"), settings, 0, tmp_path / "teacher", Distiller
        )
        with closing(Resident(processes, build)) as learner:
            found.append(vars(learner.call(Distiller.update, worked())))
    assert found[1] == pytest.approx(found[0], rel=1e-3)
