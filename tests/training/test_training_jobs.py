"""Small versions of the benchmark's jobs, and the libraries that people train with."""

import copy
import functools
import os
import subprocess
import sys

import pytest
import torch
import training_jobs
from alike import assert_replays_both_ways, graphed, visible
from helpers import assert_close
from training_jobs import Job, step_of

import dsgraph as dg


def resnet():
    from torchvision.models import resnet

    model = resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1], num_classes=10)
    model.layer2 = model.layer3 = model.layer4 = torch.nn.Identity()
    model.fc = torch.nn.Linear(64, 10)
    return training_jobs.policy()._replace(
        model=model, batch=lambda: (torch.randn(2, 3, 16, 16), torch.arange(2))
    )


def bert_model(**options):
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    return BertForSequenceClassification(BertConfig(vocab_size=50, **sizes, **options))


def bert():
    def batch():
        mask = (torch.arange(9) < torch.randint(2, 9, (3, 1))).long()
        return torch.randint(50, (3, 9)) * mask, mask, torch.randint(2, (3,))

    return Job(
        bert_model(), batch, lambda model, ids, mask, labels: model(ids, mask, labels=labels).loss, 1e-3
    )


def lora():
    import peft
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(
        GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    )
    config = peft.LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM")
    return Job(
        peft.get_peft_model(model, config).train(),
        lambda: (torch.randint(50, (2, 9)),),
        lambda model, ids: model(input_ids=ids, labels=ids).loss,
        1e-3,
    )


@pytest.mark.parametrize("is_whole", [True, False], ids=["whole step", "model"])
@pytest.mark.parametrize("build", [training_jobs.policy, resnet, bert, lora])
def test_a_job_follows_eagers_losses(build, is_whole, place):
    job = build()
    eager = job._replace(model=copy.deepcopy(job.model.to(place)))
    wrapper = (
        dg.Graphed(step_of(job, job.model), strict=True) if is_whole else graphed(job.model, strict=False)
    )
    curves = []
    for step in (wrapper if is_whole else step_of(job, wrapper), step_of(eager, eager.model)):
        torch.manual_seed(0)
        curves.append(torch.stack([step(*(x.to(place) for x in job.batch())) for _ in range(5)]))
    assert_close(*curves, rtol=1e-3, atol=1e-4)
    stats = dg.stats(wrapper)
    assert stats.replays >= 3 and (is_whole or stats.backward.replays >= 3), dg.explain(wrapper)


@pytest.mark.parametrize("wrap", [graphed, functools.partial(dg.graph_submodules, differentiable=True)])
def test_transformers_trainer_saves_an_ordinary_checkpoint(wrap, tmp_path):
    from transformers import Trainer, TrainingArguments

    model = bert_model()
    eager = copy.deepcopy(model)
    rows = [{"input_ids": torch.randint(1, 50, (9,)), "labels": at % 2, "unused": 0} for at in range(24)]
    for name, own in (("graphed", wrapper := wrap(model)), ("eager", eager)):
        options = {"per_device_train_batch_size": 4, "num_train_epochs": 1, "learning_rate": 1e-3}
        arguments = TrainingArguments(tmp_path / name, use_cpu=True, report_to=[], **options)
        Trainer(own, arguments, train_dataset=rows).train()
    assert dg.stats(wrapper).replays >= 4 and dg.stats(wrapper).backward.replays >= 4
    loaded = type(eager).from_pretrained(tmp_path / "graphed" / "checkpoint-6")
    assert_close(visible(loaded)[0], visible(eager)[0], rtol=1e-3, atol=1e-3)


def train_on_one_of_two_ranks(rank, folder):
    from alike import Function, convnet
    from torch.nn.parallel import DistributedDataParallel

    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = Function(lambda self, x: self.used(x), used=convnet(), unused=torch.nn.Linear(2, 2))
    eager = copy.deepcopy(model)
    for own in (wrapper := graphed(model), eager):
        parallel = DistributedDataParallel(own, find_unused_parameters=True)
        optimizer = torch.optim.SGD(parallel.parameters(), 0.1)
        torch.manual_seed(rank)
        for _ in range(4):
            optimizer.zero_grad()
            with parallel.no_sync():
                parallel(torch.randn(4, 3, 12, 12)).square().mean().backward()
            parallel(torch.randn(4, 3, 12, 12)).square().mean().backward()
            optimizer.step()
    assert_close(visible(model), visible(eager), rtol=1e-4, atol=1e-5)
    assert_replays_both_ways(wrapper)
    torch.distributed.destroy_process_group()


def test_distributed_data_parallel_gives_eagers_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    code = "import test_training_jobs as own; own.train_on_one_of_two_ranks"
    commands = ([sys.executable, "-c", f"{code}({rank}, {str(tmp_path)!r})"] for rank in range(2))
    ranks = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for command in commands]
    try:
        for rank in ranks:
            errors = rank.communicate(timeout=120)[1]
            assert rank.returncode == 0, errors
    finally:
        for rank in ranks:
            rank.kill()
