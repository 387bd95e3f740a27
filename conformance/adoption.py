"""Uses framejit as a newcomer would, inside real packages: each job runs plainly and jitted, with equal results.

It needs the `adoption` extra, and downloads two small models.
"""

from __future__ import annotations

import logging
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from conformance.jobs import Jit, parser_for, run_jobs

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
GENERATOR = "distilbert/distilgpt2"
SENTENCES = [" ".join(["a small compiler"] * (1 + number % 5) + ["runs"] * (number % 3)) for number in range(14)]


def sentence_transformers_encode(jit: Jit) -> Any:
    from sentence_transformers import SentenceTransformer

    return jit(SentenceTransformer(ENCODER, device="cpu")).encode(SENTENCES, batch_size=4, convert_to_tensor=True)


def transformers_pipeline(jit: Jit) -> Any:
    from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

    model = jit(AutoModelForCausalLM.from_pretrained(GENERATOR))
    generate = pipeline(
        "text-generation", model=model, tokenizer=AutoTokenizer.from_pretrained(GENERATOR), device="cpu"
    )
    answers = generate(SENTENCES[:2], max_new_tokens=6, do_sample=False, return_tensors=True)
    return [torch.tensor(answer[0]["generated_token_ids"]) for answer in answers]


def _small_language_model() -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2))


def _train(model: Any, folder: str) -> torch.Tensor:
    """Six steps and an evaluation under transformers' Trainer. Returns the losses."""
    from transformers import PrinterCallback, Trainer, TrainingArguments

    rows = [{"input_ids": ids, "labels": ids, "unused": 0} for ids in torch.randint(64, (10, 12))]
    quiet = {"report_to": "none", "disable_tqdm": True, "logging_steps": 1, "use_cpu": True, "save_steps": 4}
    arguments = TrainingArguments(
        folder, per_device_train_batch_size=4, max_steps=6, optim="sgd", learning_rate=0.1, **quiet
    )
    trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return torch.tensor([*losses, trainer.evaluate()["eval_loss"]])


def transformers_trainer(jit: Jit) -> Any:
    from transformers import AutoModelForCausalLM

    model = jit(_small_language_model())
    with tempfile.TemporaryDirectory() as folder:
        losses = _train(model, folder)
        model.save_pretrained(folder)
        return losses, {
            name: value.clone() for name, value in AutoModelForCausalLM.from_pretrained(folder).state_dict().items()
        }


def peft_lora(jit: Jit) -> Any:
    from peft import LoraConfig, get_peft_model, load_peft_weights

    config = LoraConfig(task_type="CAUSAL_LM", r=4, lora_dropout=0.1, target_modules=["q_proj", "v_proj"])
    model = jit(get_peft_model(_small_language_model(), config))
    with tempfile.TemporaryDirectory() as folder:
        losses = _train(model, folder)
        model.save_pretrained(folder)
        adapter = {name: value.clone() for name, value in load_peft_weights(folder, "cpu").items()}
    return losses, adapter, model.merge_and_unload().state_dict()


def lightning_fit(jit: Jit) -> Any:
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self, width: int = 16) -> None:
            super().__init__()
            self.save_hyperparameters()
            self.net = torch.nn.Sequential(torch.nn.Linear(8, width), torch.nn.GELU(), torch.nn.Linear(width, 1))

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.net(x)

        def training_step(self, x: torch.Tensor) -> torch.Tensor:
            loss = F.mse_loss(self(x), x.sum(1, keepdim=True))
            self.log("loss", loss)
            return loss

        def validation_step(self, x: torch.Tensor) -> None:
            self.log("error", F.l1_loss(self(x), x.sum(1, keepdim=True)))

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), lr=0.05)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    loader = torch.utils.data.DataLoader(torch.randn(36, 8), batch_size=8)
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", default_root_dir=folder, **quiet)
        trainer.fit(jit(Regression()), loader, loader)
        restored = Regression.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    return dict(trainer.callback_metrics), restored.state_dict()


JOBS = [sentence_transformers_encode, transformers_pipeline, transformers_trainer, peft_lora, lightning_fit]


def check(job: Callable[[Jit], Any], jit: Jit) -> None:
    def run(jit: Jit) -> Any:
        torch.manual_seed(0)
        return job(jit)

    expected = run(lambda target: target)
    torch.testing.assert_close(run(jit), expected, rtol=1e-3, atol=1e-4)


if __name__ == "__main__":
    sys.exit(run_jobs({job.__name__: job for job in JOBS}, check, parser_for(__doc__).parse_args()))
