"""`enable`, under the real Accelerate and Transformers, against the same code without it."""

import contextlib
import os
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as Stock
from torch.utils.data import DataLoader

import bucketline
from launched import as_under_torchrun, documented, logged, needs
from ranks import assert_same_on_all_ranks, cases_on_ranks, seeded

pytestmark = needs("accelerate", "transformers", "tensorboard")


@contextlib.contextmanager
def undoing_enable():
    from accelerate import Accelerator

    with mock.patch.object(Accelerator, "prepare_model", Accelerator.prepare_model):
        yield


@contextlib.contextmanager
def enabled(**options):
    with undoing_enable():
        bucketline.accelerate.enable(**options)
        yield


def new_accelerator(**options):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    return Accelerator(cpu=True, **options)


class Job:
    def __init__(self, examples=48, before_prepare=lambda _: None, **options):
        self.accelerator = new_accelerator(**options)
        before_prepare(self.accelerator)
        # Each rank starts from other weights, which the wrapper must replace.
        torch.manual_seed(self.accelerator.process_index)
        self.bare = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1))
        optimizer = torch.optim.SGD(self.bare.parameters(), lr=0.05, momentum=0.9)
        batches = DataLoader(torch.randn(examples, 6, generator=seeded(1)), batch_size=4)
        self.model, self.optimizer, self.batches = self.accelerator.prepare(self.bare, optimizer, batches)
        self.losses = []

    def loss(self, batch):
        loss = (self.model(batch) - batch[:, :1]).square().mean()
        self.losses.append(loss.item())
        return loss

    def epoch(self):
        for batch in self.batches:
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward(self.loss(batch))
                if self.accelerator.sync_gradients:
                    self.accelerator.clip_grad_norm_(self.model.parameters(), 0.5)
                self.optimizer.step()
                self.optimizer.zero_grad()
        return self


def compare(run):
    """`run` returns something with a wrapped `model` and its `losses`."""
    expected = run()
    with enabled():
        job = run()
    assert (type(expected.model), type(job.model)) == (Stock, bucketline.DistributedDataParallel)
    assert job.losses == pytest.approx(expected.losses, rel=1e-5)
    torch.testing.assert_close(job.model.state_dict(), expected.model.state_dict())
    assert_same_on_all_ranks(job.model.parameters())
    return job


def steps_of(job):
    return job.model.timings(1)[0]["step"] + 1


class TrainerJob:
    def __init__(self, folder, resume=None, callbacks=None, **options):
        import transformers

        tokens = torch.randint(64, (64, 8), generator=seeded(2))
        config = transformers.GPT2Config(vocab_size=64, n_positions=8, n_embd=16, n_layer=2, n_head=2)
        arguments = transformers.TrainingArguments(
            folder,
            use_cpu=True,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            learning_rate=0.01,
            max_steps=6,
            save_steps=3,
            logging_steps=1,
            disable_tqdm=True,
            **options,
        )
        torch.manual_seed(0)
        examples = [{"input_ids": each, "labels": each} for each in tokens]
        trainer = transformers.Trainer(
            transformers.GPT2LMHeadModel(config), arguments, train_dataset=examples, callbacks=callbacks
        )
        trainer.train(resume_from_checkpoint=resume)
        self.model = trainer.model_wrapped
        self.losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        self.losses.append(trainer.evaluate(examples)["eval_loss"])


@cases_on_ranks(2, backend="gloo", around=as_under_torchrun)
class TestAgainstStock:
    def test_accumulation_and_clipping(me):
        job = compare(lambda: Job(gradient_accumulation_steps=4).epoch().epoch())
        # Each epoch has 6 batches, and ends with a step.
        assert (len(job.losses), steps_of(job)) == (12, 4)

    def test_a_checkpoint_resumes(me):
        whole = Job(gradient_accumulation_steps=2).epoch().epoch()
        with enabled():
            first = Job(gradient_accumulation_steps=2).epoch()
            first.accelerator.save_state("half-way")
            first.accelerator.wait_for_everyone()
            second = Job(gradient_accumulation_steps=2)
            second.accelerator.load_state("half-way")
        assert first.losses + second.epoch().losses == pytest.approx(whole.losses, rel=1e-5)
        assert steps_of(second) == 3

    def test_a_policys_state_resumes_bit_for_bit(me):
        def load_by_hand(models, _):
            models.pop().load_state_dict(first.bare.state_dict())

        with enabled(reduction="top-k"):
            whole, first = Job().epoch().epoch(), Job().epoch()
            first.accelerator.save_state("with-state")
            first.accelerator.wait_for_everyone()
            second = Job(before_prepare=lambda accelerator: accelerator.register_load_state_pre_hook(load_by_hand))
            second.accelerator.load_state("with-state")
        assert first.losses + second.epoch().losses == whole.losses

    def test_bf16_and_unwrapping(me):
        job = compare(lambda: Job(mixed_precision="bf16").epoch())
        assert job.accelerator.unwrap_model(job.model) is job.bare
        assert job.accelerator.get_state_dict(job.model).keys() == job.bare.state_dict().keys()

    def test_forwards_without_sync_whose_last_backward_is_made_to_sync(me):
        def run():
            job = Job()
            for batch in job.batches:
                with job.accelerator.no_sync(job.model):
                    first, second = job.loss(batch[:2]), job.loss(batch[2:])
                job.accelerator.backward(first)
                with job.accelerator.trigger_sync_in_backward(job.model):
                    job.accelerator.backward(second)
                job.optimizer.step()
                job.optimizer.zero_grad()
            return job

        assert steps_of(compare(run)) == 6

    def test_uneven_inputs(me):
        from accelerate import Accelerator, DataLoaderConfiguration

        def run():
            job = Job(examples=20, dataloader_config=DataLoaderConfiguration(even_batches=False))
            # Accelerate joins only ranks that have devices.
            with mock.patch.object(Accelerator, "multi_device", True), job.accelerator.join_uneven_inputs([job.model]):
                return job.epoch()

        assert len(compare(run).losses) == 3 - me.rank

    def test_communication_hooks(me):
        from accelerate import DDPCommunicationHookType, DistributedDataParallelKwargs

        for hook, state in [("fp16", {}), ("power_sgd", {"start_powerSGD_iter": 2})]:
            handler = DistributedDataParallelKwargs(comm_hook=DDPCommunicationHookType(hook), comm_state_option=state)
            job = compare(lambda handler=handler: Job(kwargs_handlers=[handler]).epoch())
            assert len(job.model._comm_hooks) == 1

    def test_a_compiled_model(me):
        expected = Job().epoch()
        with enabled(), mock.patch.dict(os.environ):
            job = Job(dynamo_backend="eager").epoch()
        assert type(job.model._orig_mod) is bucketline.DistributedDataParallel
        assert job.losses == pytest.approx(expected.losses, rel=1e-5)

    def test_the_last_calls_options_reach_the_wrapper_over_accelerates(me):
        from accelerate import DistributedDataParallelKwargs

        handler = DistributedDataParallelKwargs(broadcast_buffers=False, find_unused_parameters=True)
        options = {"reduction": "half", "dashboard": "127.0.0.1:0", "record": "run.jsonl"}
        with enabled(bucket_cap_mb=1), enabled(bucketing="fine-grained", find_unused_parameters=False, **options):
            wrapper = Job(kwargs_handlers=[handler]).epoch().model
        assert (wrapper.plan().bucketing, wrapper.plan().reduction) == ("fine-grained", "half")
        assert (wrapper.broadcast_buffers, wrapper.find_unused_parameters) == (False, False)
        assert (wrapper.dashboard_url is not None) == (me.rank == 0)
        assert (me.folder / "run.jsonl").exists()

    def test_a_misspelt_option_is_refused_at_once(me):
        with pytest.raises(TypeError, match=r"no option 'buckting' \(did you mean 'bucketing'\?\)"):
            bucketline.accelerate.enable(buckting="by-name")

    def test_pytorchs_class_is_left_as_it_was(me):
        with enabled(reduction="maen"):
            model = nn.Linear(2, 2)
            assert new_accelerator().prepare_model(model, evaluation_mode=True) is model
            assert nn.parallel.DistributedDataParallel is Stock
            with pytest.raises(RuntimeError, match="did you mean `mean`"):
                Job()
            assert nn.parallel.DistributedDataParallel is Stock

    def test_a_job_without_ddp_gets_a_warning(me):
        from accelerate import DistributedType

        accelerator = new_accelerator()
        accelerator.state.distributed_type = DistributedType.FSDP
        with enabled(), pytest.warns(UserWarning, match="no part in this FSDP job"):
            accelerator.prepare_model(nn.Linear(2, 2), evaluation_mode=True)
        new_accelerator()

    def test_the_trainer_accumulates_and_resumes(me):
        whole = compare(lambda: TrainerJob("whole"))
        assert (len(whole.losses), steps_of(whole)) == (7, 6)
        with enabled():
            resumed = TrainerJob("resumed", resume="whole/checkpoint-3")
        assert resumed.losses == pytest.approx(whole.losses, rel=1e-5)
        assert steps_of(resumed) == 3

    def test_the_trainer_resumes_a_policys_state_bit_for_bit(me):
        with enabled(reduction="top-k"):
            whole = TrainerJob("lossy")
            assert TrainerJob("lossy-resumed", resume="lossy/checkpoint-3").losses == whole.losses
            with mock.patch.object(bucketline.DistributedDataParallel, "load_policy_state_dict") as load:
                TrainerJob("streamed", resume="lossy/checkpoint-3", ignore_data_skip=True)
            load.assert_called_once()

    def test_tensorboard_gets_the_figures_at_the_trainers_steps_also_after_a_resume(me):
        options = {"callbacks": [bucketline.transformers.MetricsCallback], "report_to": "tensorboard"}
        with enabled():
            TrainerJob("unlogged")
            job = TrainerJob("logged", resume="unlogged/checkpoint-3", **options)
        if me.rank == 0:
            figures = logged("logged")
            assert [*figures["train/bucketline/bytes_sent"]] == [*figures["train/loss"]] == [4, 5, 6]
            last = job.model.scalars()["bucketline/exposed_share"]
            assert figures["train/bucketline/exposed_share"][6] == pytest.approx(last)

    def test_the_manuals_loop_logs_to_tensorboard(me):
        from torch.utils.tensorboard import SummaryWriter

        with enabled(reduction="half"), SummaryWriter(f"plain-{me.rank}") as writer:
            model = Job().epoch().model
            exec(documented("TensorBoard and other loggers"), {"model": model, "writer": writer, "step": 70})
        figures = {name: by_step[70] for name, by_step in logged(f"plain-{me.rank}").items()}
        assert figures == pytest.approx(model.scalars())
        assert figures["bucketline/step_ms"] == pytest.approx(model.summary()["mean"]["step_us"] / 1000)

    def test_a_job_of_one_process_says_that_nothing_serves_the_dashboard(me):
        from accelerate import DistributedType

        accelerator = new_accelerator()
        accelerator.state.distributed_type = DistributedType.NO
        with enabled(dashboard=True), pytest.warns(UserWarning, match="nothing serves the dashboard"):
            accelerator.prepare_model(nn.Linear(2, 2))
        new_accelerator()

    def test_the_trainer_in_bf16_with_reentrant_checkpoints(me):
        options = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
        compare(lambda: TrainerJob("mixed", bf16=True, save_strategy="no", **options))

    def test_the_manuals_script(me):
        with undoing_enable():
            exec(documented("Accelerate and the Trainer"), names := {})
        wrapper = names["trainer"].model_wrapped
        assert (wrapper.plan().bucketing, len(wrapper.timings())) == ("fine-grained", 4)
