"""A model that is being trained, checked from memory. benchmarks/live_trl.py runs the callback in real TRL."""

import collections
import copy
import gc
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import tiny_checkpoints
import torch
import transformers
from support import causes_of, slow

import numdrift as nd
from numdrift.training import trl

PROMPT, NEW, TEMPERATURE = 8, 40, 0.8
engine = pytest.mark.engine


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoints.save("Llama", tmp_path_factory.mktemp("llama"), tie_word_embeddings=True)[1]


@pytest.fixture
def model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).train()


def sampler_of(model):
    own = copy.deepcopy(model)
    own = own.merge_and_unload() if isinstance(own, peft.PeftModel) else own
    for parameter in own.parameters():
        parameter.data = parameter.data.bfloat16()
    own.set_attn_implementation("eager")
    return own.eval()


@torch.no_grad()
def batch_of(sampler):
    ids = torch.randint(4, 500, (24, PROMPT + NEW), generator=torch.Generator().manual_seed(0))
    logits = sampler(ids).logits[:, PROMPT - 1 : -1].float() / TEMPERATURE
    logprobs = logits.log_softmax(2).gather(2, ids[:, PROMPT:, None])[..., 0]
    return {"prompt_ids": ids[:, :PROMPT], "completion_ids": ids[:, PROMPT:], "logprobs": logprobs, "note": object()}


def update(model, size):
    torch.manual_seed(1)
    for parameter in (own for own in model.parameters() if own.requires_grad and own.ndim > 1):
        parameter.data += size * torch.randn_like(parameter)


def verdicts(result):
    return {role: side.verdict for role, side in result.sides.items()}


@engine
def test_a_stale_sampler_is_named_and_a_step_that_changed_nothing_is_said_to(model):
    sampler, older = sampler_of(model), nd.Weights(model, "step 6")
    update(model, 1e-4)
    same = nd.Weights(model, "step 7")
    result = nd.check_trainer(
        model, batch_of(sampler), earlier=[older, same], dtype="bfloat16", temperature=TEMPERATURE
    )
    finding = result.findings[0]
    assert verdicts(result) == {"sampler": "defect", "trainer": "rounding"} and finding.metrics["noise_ratio"] < 2.5
    assert causes_of(finding) == {"weights": "confirmed"} and "step-6" in finding.causes[0].detail
    assert all(module.training for module in model.modules())

    fresh = nd.check_trainer(model, batch_of(sampler_of(model)), earlier=[same], temperature=TEMPERATURE)
    assert fresh.verdict == "rounding" and "step-7 cannot be told apart" in fresh.findings[0].summary
    assert [str(own).count("the sampler may still hold") for own in fresh.warnings] == [1]


@engine
def test_a_fault_of_the_live_model_itself_is_the_trainers(model, tmp_path):
    batch = batch_of(sampler_of(model))
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output * 1.002)
    result = nd.check_trainer(model, batch, dtype="bfloat16", temperature=TEMPERATURE)
    assert verdicts(result) == {"sampler": "rounding", "trainer": "defect"}
    assert result.finding.metrics["floor_dtype"] == "float32" and "scored each sequence by itself" in result.notes[-1]
    nd.Report(tmp_path).add(result)
    assert "The trainer is off" in (tmp_path / "issue.md").read_text()


@engine
def test_lora_is_merged(model):
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj", "down_proj"]))
    update(adapted, 0.05)
    result = nd.check_trainer(adapted, batch_of(sampler_of(adapted)), dtype="bfloat16", temperature=TEMPERATURE)
    assert verdicts(result) == {"sampler": "rounding", "trainer": "rounding"}


@engine
@pytest.mark.parametrize("name", [slow("Qwen3-MoE"), slow("GPT-2"), slow("Gemma 3 with vision")])
def test_other_architectures(name, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_checkpoints.save(name, tmp_path)[1])
    result = nd.check_trainer(model, batch_of(sampler_of(model)), dtype="bfloat16", temperature=TEMPERATURE)
    assert verdicts(result) == {"sampler": "rounding", "trainer": "rounding"}


def test_all_processes_gather_sharded_weights_at_the_same_steps(model, monkeypatch):
    monkeypatch.setattr(
        trl, "check_trainer", lambda *_, **__: SimpleNamespace(findings=[], warnings=[], notes=[], sides={})
    )
    gathered = {True: [], False: []}
    for is_main, steps in gathered.items():
        trainer = StandIn(model)
        trainer.is_fsdp_enabled, trainer.model_wrapped, trainer.accelerator.is_main_process = True, model, is_main
        trainer.accelerator.get_state_dict = lambda _, own=trainer, steps=steps: steps.append(own.state.global_step)
        nd.TrlCallback(trainer, every=3).on_train_begin()
        for trainer.state.global_step in (0, 0, 1, 1, 2, 2, 3, 3):
            trainer._generate_and_score_completions([])
    assert gathered[True] == gathered[False] == [0, 2, 3]


def test_weights_lie_in_memory_until_they_are_let_go(model):
    weights = nd.Weights(model, "../step 1")
    folder = Path(weights.path)
    (shard,) = folder.glob("*.safetensors")
    assert folder.name == "step-1" and str(shard.readlink().readlink()).startswith("/memfd:")
    assert shard.stat().st_size > sum(own.nbytes for own in model.parameters())
    del weights
    gc.collect()
    assert not folder.parent.exists()


def test_what_is_refused(model):
    closed = nd.Weights(model, "old")
    closed.close()
    for call, words in [
        (lambda: nd.check_trainer(model, "rollouts.jsonl"), "`batch` must be a dict"),
        (lambda: nd.check_trainer(torch.nn.Linear(1, 1), {"logprobs": []}), "`model` is a Linear"),
        (lambda: nd.check_trainer(model, {}, earlier=["checkpoint-1"]), "a list of `Weights`"),
        (lambda: nd.check_trainer(model, {}, earlier=[closed]), "were closed"),
        (lambda: nd.TrlCallback(object()), "call `check_trainer`"),
        (lambda: nd.TrlCallback(StandIn(model), every=0), "`every` cannot be 0"),
        (lambda: nd.TrlCallback(StandIn(model), evry=5), "takes no `evry`"),
    ]:
        with pytest.raises(nd.InputError, match=words):
            call()
    tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    for config in (tuning, peft.LoraConfig(use_dora=True, target_modules=["q_proj"])):
        with pytest.raises(nd.InputError, match="only plain LoRA"):
            nd.Weights(peft.get_peft_model(model, config), "other")


@engine
def test_mistakes_in_the_batch(model):
    batch = batch_of(sampler_of(model))
    with pytest.raises(nd.InputError, match=r"^`batch`, record 1, has 39 values"):
        nd.check_trainer(model, batch | {"logprobs": batch["logprobs"][:, 1:]})
    batch["completion_ids"][:, -5:], batch["logprobs"][:, -5:] = model.config.pad_token_id, 0
    finding = nd.check_trainer(model, batch, temperature=TEMPERATURE).findings[0]
    assert finding.verdict == "defect" and "24 of the rollouts end in padding" in finding.summary


class StandIn:
    """What the callback uses of TRL's GRPOTrainer."""

    is_deepspeed_enabled = is_fsdp_enabled = False
    num_iterations, processing_class = 1, None

    def __init__(self, model, steps_per_generation=1):
        self.model, self.state, self.is_triggered = model, SimpleNamespace(global_step=0), False
        self._metrics = {"train": collections.defaultdict(list)}
        self.args = SimpleNamespace(temperature=TEMPERATURE, top_k=0, top_p=1.0, min_p=None, bf16=True)
        vars(self.args).update(steps_per_generation=steps_per_generation, gradient_accumulation_steps=1)
        self.args.per_device_train_batch_size = 4
        self.accelerator = SimpleNamespace(is_main_process=True, check_trigger=lambda: self.is_triggered)
        self.accelerator.set_trigger = lambda: setattr(self, "is_triggered", True)

    def _generate_and_score_completions(self, inputs):
        return dict.fromkeys(trl.SAVED, torch.ones(1, 1, dtype=torch.long))

    def _get_per_token_logps_and_entropies(self, *_, **__):
        assert not self.model.training
        return (torch.zeros(1, 1),)

    def train(self, callback, steps):
        control = transformers.TrainerControl()
        handler = transformers.trainer_callback.CallbackHandler([callback], self.model, None, None, None)
        handler.on_train_begin(self.args, self.state, control)
        while self.state.global_step < steps and not control.should_training_stop:
            handler.on_step_begin(self.args, self.state, control)
            if self.state.global_step % self.args.steps_per_generation == 0:
                self._generate_and_score_completions([])
            self.state.global_step += 1
            handler.on_step_end(self.args, self.state, control)
        handler.on_train_end(self.args, self.state, control)


@pytest.mark.parametrize(
    ("steps_per_generation", "expected"),
    [
        (1, {"step-0": [], "step-5": ["step-4", "step-0"], "step-10": ["step-9", "step-5"]}),
        (3, {"step-0": [], "step-6": ["step-3", "step-0"], "step-12": ["step-9", "step-6"]}),
    ],
)
def test_the_callback_keeps_the_weights_that_a_stale_sampler_would_have(
    model, monkeypatch, steps_per_generation, expected
):
    tried, trainer = {}, StandIn(model, steps_per_generation)

    def check(now, batch, earlier, **_):
        tried[now.name] = [Path(own.path).name for own in earlier]
        return SimpleNamespace(findings=[], warnings=[], notes=[], sides={})

    monkeypatch.setattr(trl, "check_trainer", check)
    trainer.train(nd.TrlCallback(trainer, every=5), 13)
    assert tried == expected and model.training


@pytest.mark.parametrize(
    ("stop", "outcome", "steps"), [(False, "defect", 4), (True, "defect", 1), (True, "not-run", 4)]
)
def test_the_callback_ends_a_run_only_if_asked_to_and_only_for_a_defect(model, monkeypatch, stop, outcome, steps):
    def check(*_, **__):
        if outcome == "not-run":
            raise RuntimeError("out of memory")
        return SimpleNamespace(findings=[trl.Finding("sampler", "defect", "")], warnings=[], notes=[], sides={})

    monkeypatch.setattr(trl, "check_trainer", check)
    trainer = StandIn(model)
    trainer.train(callback := nd.TrlCallback(trainer, every=2, stop=stop), 4)
    assert trainer.state.global_step == steps and callback.findings[0][0].verdict == outcome
    assert trainer._metrics["train"][f"numdrift/{outcome}"][0] == 1
