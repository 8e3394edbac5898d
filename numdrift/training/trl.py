"""A callback for TRL's GRPOTrainer, which checks the sampler and the trainer every so many steps."""

from __future__ import annotations

import contextlib
import inspect
import io
import traceback
from collections.abc import Callable
from typing import Any

from numdrift.compare.rollouts.saved import Sampling
from numdrift.records.errors import InputError
from numdrift.records.progress import progress
from numdrift.records.results import Finding, Verdicts, unjudged
from numdrift.records.sentences import said_by, say
from numdrift.training.check import check_trainer
from numdrift.training.weights import Weights, live_model

GENERATES = "_generate_and_score_completions"
SAVED = ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "tool_mask", "sampling_per_token_logps")
VERDICTS = ("defect", "inconclusive", "not-run")  # each is logged as 1 or 0


class TrlCallback:
    """Checks the first generation, and then one every `every` optimizer steps.

    >>> trainer.add_callback(TrlCallback(trainer, every=50))

    It prints each verdict, logs it as `numdrift/...`, and keeps it in `findings`, by step. Training goes on whatever
    happens, unless `stop` is set: then a `defect` ends it after that step, with a checkpoint. To name a stale sampler,
    it keeps the weights of the previous check and of the previous generation in memory, unless `keep_weights` is off.
    `options` go to `check_trainer`.
    """

    def __init__(
        self, trainer: Any, every: int = 100, *, stop: bool = False, keep_weights: bool = True, **options: Any
    ) -> None:
        if not hasattr(trainer, GENERATES):
            raise InputError("`TrlCallback` takes TRL's GRPOTrainer. For any other trainer, call `check_trainer`.")
        if type(every) is not int or every < 1:
            raise InputError(f"`every` cannot be {every!r}. Give a number of optimizer steps, 1 or more.")
        if unknown := options.keys() - set(inspect.signature(check_trainer).parameters) - set(Sampling.model_fields):
            raise InputError(f"`TrlCallback` takes no `{min(unknown)}`. Its further options are `check_trainer`'s.")
        self.trainer, self.every, self.stop, self.keep_weights = trainer, every, stop, keep_weights
        self.options = {"search_minutes": 5.0, **options}  # other processes wait, and give up after a while
        self.findings: dict[int, list[Finding]] = {}
        self._due, self._copied, self._must_stop = 0, -1, False
        self._earlier: dict[int, Weights] = {}

    def __getattr__(self, name: str) -> Callable[..., None]:
        """The events that it ignores. With transformers' base class, `import numdrift` would import torch."""
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda *_, **__: None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        """TRL gives a callback no batch, so its method is wrapped."""
        self._due, self._copied, self._must_stop = 0, -1, False
        generate = getattr(type(self.trainer), GENERATES).__get__(self.trainer)

        def generate_and_check(*args: Any, **kwargs: Any) -> Any:
            batch = generate(*args, **kwargs)
            if self.trainer.model.training:
                self._after_generating(batch, self.trainer.state.global_step)
            return batch

        setattr(self.trainer, GENERATES, generate_and_check)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._must_stop:
            control.should_training_stop = control.should_save = control.should_log = True

    def on_train_end(self, *_: Any, **__: Any) -> None:
        vars(self.trainer).pop(GENERATES, None)
        self._earlier.clear()

    def _after_generating(self, batch: dict[str, Any], step: int) -> None:
        trainer, is_due = self.trainer, step >= self._due
        if is_due:
            self._due = step + self.every
        generated_every = trainer.args.steps_per_generation * trainer.num_iterations
        is_last_before = step + -(-generated_every // trainer.args.gradient_accumulation_steps) >= self._due
        if not (is_due or (self.keep_weights and is_last_before and step != self._copied)):
            return
        self._copied = step  # all processes must decide alike, or one would wait for the others
        try:
            self._check(batch, step) if is_due else self._keep(step, self._weights(step))
        except Exception as error:  # a check must never cost a run
            if not isinstance(error, InputError):
                traceback.print_exc()
            why = say("The check could not run: {}", said_by(error))
            self._report(step, Verdicts([unjudged(say("step-{}", step), why)]))
        if is_due and self.stop:
            if any(own.verdict == "defect" for own in self.findings.get(step, [])):
                trainer.accelerator.set_trigger()
            self._must_stop = self._must_stop or trainer.accelerator.check_trigger()

    def _weights(self, step: int) -> Weights | None:
        """All processes take part in gathering them, and the first keeps them."""
        trainer = self.trainer
        is_sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
        state = trainer.accelerator.get_state_dict(trainer.model_wrapped) if is_sharded else None
        if not trainer.accelerator.is_main_process:
            return None
        return Weights(trainer.model, f"step-{step}", trainer.processing_class, state)

    def _keep(self, step: int, weights: Weights | None) -> None:
        if weights and self.keep_weights:
            self._earlier[step] = weights

    def _check(self, batch: dict[str, Any], step: int) -> None:
        trainer, args = self.trainer, self.trainer.args
        with live_model() as live:
            record = {name: batch.get(name) for name in SAVED} | {"trainer_logprobs": live.trl_logprobs(trainer, batch)}
        earlier, self._earlier = [self._earlier[own] for own in sorted(self._earlier, reverse=True)], {}
        if (now := self._weights(step)) is None:
            return
        self._keep(step, now)
        if batch.get("images") is not None:
            raise InputError("The batch has images, and only text can be judged.")
        stated = {"temperature": args.temperature, "top_k": args.top_k, "top_p": args.top_p, "min_p": args.min_p}
        stated |= {
            "dtype": _sampler_dtype(trainer),
            "trainer_dtype": "bfloat16" if args.bf16 else "float16" if args.fp16 else None,
        }
        options = {name: own for name, own in stated.items() if own is not None} | self.options
        progress(f"numdrift: checking step {step}")
        with contextlib.redirect_stdout(io.StringIO()):
            result = check_trainer(now, record, earlier=earlier, **options)
        self._report(step, Verdicts(result.findings, result.warnings + result.notes))
        for role, side in result.sides.items():
            trainer._metrics["train"][f"numdrift/{role}_noise_ratio"].append(side.ratio)

    def _report(self, step: int, verdicts: Verdicts) -> None:
        self.findings[step] = verdicts.findings
        progress(f"numdrift: {verdicts!r}")
        found = {own.verdict for own in verdicts.findings if own.verdict != "not-run" or own.is_unjudged}
        for verdict in VERDICTS:
            self.trainer._metrics["train"][f"numdrift/{verdict}"].append(float(verdict in found))


def _sampler_dtype(trainer: Any) -> str | None:
    """Known where vLLM runs inside the trainer."""
    llm = getattr(getattr(trainer, "vllm_generation", None), "llm", None)
    return str(llm.llm_engine.model_config.dtype).removeprefix("torch.") if llm else None
