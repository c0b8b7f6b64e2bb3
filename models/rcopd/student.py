"""Answers a chain's needs for tokens: the student's segments, repairs, and the teachers' prompts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from lineal.methods.hashing import derive_seed
from lineal.methods.rcopd.chains import Continue, Ids, Opening, Repair, Segment, Tokenise
from lineal.methods.rcopd.problems import Problem, last_box
from lineal.methods.rcopd.settings import PromptSettings, fill
from lineal.methods.rcopd.steps import Paragraph, split_steps
from lineal.models.decoders import Decoder
from lineal.models.decoding import Completion, Request
from lineal.models.policy.renderer import Renderer
from lineal.models.samplers.protocol import Sampler

Check = Callable[[Sequence[tuple[str, str]]], list[bool]]
"""Takes pairs of a whole reply and the right answer, and says which replies give it."""


@dataclass
class Student:
    """Serves the chains of one shard. A need comes with its chain's place in `problems` and `seeds`."""

    decoder: Decoder
    prompts: PromptSettings
    problems: Sequence[Problem]
    seeds: Sequence[int]
    check: Check
    context: int
    reply_tokens: int
    step_break: str
    held_out: bool = False
    clean: Callable[[str], str] = str
    """Makes sampled text fit for storing."""

    @cached_property
    def renderer(self) -> Renderer:
        return Renderer(self.decoder)

    def _prompt(self, template: str, problem: Problem, **hints: str) -> Ids:
        content = fill(template, problem=problem.statement, **hints)
        return tuple(self.renderer.opening([{"role": "user", "content": content}]))

    def _opening(self, problem: Problem) -> Opening:
        hints = {"solution": problem.solution, "answer": problem.answer}
        reference_ids = () if self.held_out else self._prompt(self.prompts.reference, problem, **hints)
        return Opening(problem, self._prompt(self.prompts.student, problem), reference_ids, self.context)

    @cached_property
    def openings(self) -> list[Opening]:
        distinct = {problem: self._opening(problem) for problem in dict.fromkeys(self.problems)}
        return [distinct[problem] for problem in self.problems]

    def _steps(self, ids: Sequence[int]) -> tuple[Paragraph, ...]:
        def decode(some: Sequence[int]) -> str:
            return self.clean(self.renderer.text(some))

        if self.held_out:  # Nobody will blame a step.
            return (Paragraph(decode(ids), len(ids)),) if ids else ()
        return split_steps(ids, decode, self.step_break)

    def sample(self, sampler: Sampler, needs: Sequence[tuple[int, Continue]]) -> list[Segment]:
        seeds = [derive_seed(self.seeds[index], need.place) for index, need in needs]
        for (index, need), seed in zip(needs, seeds, strict=True):
            prompt = [*self.openings[index].prompt_ids, *need.kept_ids]
            room = max(0, min(self.reply_tokens, self.context - len(prompt)))
            sampler.submit(index, Request(prompt, seed, room))
        ended: dict[int, Completion] = {}
        while len(ended) < len(needs):
            for index, completion in sampler.advance().items():
                ended[index] = completion
                sampler.forget(index)
        steps = {index: self._steps(ended[index].tokens) for index, _ in needs}
        texts = [need.kept + "".join(step.text for step in steps[index]) for index, need in needs]
        answers = [self.problems[index].answer for index, _ in needs]
        verdicts = self.check(list(zip(texts, answers, strict=True)))
        return [
            Segment(
                need.kept_ids,
                seed,
                tuple(ended[index].tokens),
                tuple(ended[index].log_probs),
                ended[index].stop,
                steps[index],
                last_box(text),
                correct,
            )
            for (index, need), seed, text, correct in zip(needs, seeds, texts, verdicts, strict=True)
        ]

    def recite(self, needs: Sequence[tuple[int, Continue]]) -> list[Segment]:
        """Each reference solution, as if the student had written it."""
        segments = []
        for index, _ in needs:
            problem = self.problems[index]
            asked = fill(self.prompts.student, problem=problem.statement)
            [turn] = self.renderer.turns(
                [{"role": "user", "content": asked}, {"role": "assistant", "content": problem.solution}]
            )
            steps = self._steps(turn.reply)
            answer = last_box("".join(step.text for step in steps))
            segments.append(Segment((), 0, tuple(turn.reply), (), "given", steps, answer, True))
        return segments

    def tokenise(self, needs: Sequence[tuple[int, Tokenise]]) -> list[Repair]:
        template = self.renderer.template
        repairs = []
        for index, need in needs:
            problem = self.problems[index]
            found = need.diagnosis
            [ids] = template.encode([template.escape(need.text)], after=need.after or template.cue())
            fault_ids = self._prompt(self.prompts.fault, problem, reason=found.reason, goal=found.goal)
            prefix_ids = self._prompt(self.prompts.prefix, problem, path=found.path_to_anchor)
            repairs.append(Repair(tuple(ids), fault_ids, prefix_ids))
        return repairs
