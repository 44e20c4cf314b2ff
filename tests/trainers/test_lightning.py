"""The strategy, under the real Lightning, against Lightning's own."""

import json
import os
import pickle
import subprocess
import sys

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

import bucketline
from launched import as_under_torchrun, documented, logged, needs
from ranks import assert_same_on_all_ranks, cases_on_ranks, free_port

pytestmark = needs("lightning", "pytorch_lightning", "tensorboard")


def stock(**options):
    from lightning.pytorch.strategies import DDPStrategy

    return DDPStrategy(**options)


def ours(**options):
    return bucketline.lightning.DDPStrategy(**options)


def models():
    import lightning_models

    return lightning_models


def assert_alike(model, expected):
    assert type(model.wrappers[0]) is bucketline.DistributedDataParallel
    assert type(expected.wrappers[0]) is torch.nn.parallel.DistributedDataParallel
    assert model.losses == pytest.approx(expected.losses[-len(model.losses) :], rel=1e-5)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert_same_on_all_ranks(model.parameters())


def compare(make, **options):
    model = models().fit(make(), ours(), **options)
    assert_alike(model, models().fit(make(), stock(), **options))
    return model


def steps_of(model):
    return model.wrappers[0].timings(1)[0]["step"] + 1


@cases_on_ranks(2, backend="gloo", around=as_under_torchrun)
class TestAgainstStock:
    def test_accumulation_and_clipping(me):
        model = compare(models().Regression, accumulate_grad_batches=4, gradient_clip_val=0.5)
        # Each epoch has 6 batches, and ends with a step.
        assert (len(model.losses), steps_of(model)) == (12, 4)

    def test_a_checkpoint_of_either_strategy_resumes_under_the_other(me):
        options = {"accumulate_grad_batches": 2}
        for first, second in [(stock, ours), (ours, stock)]:
            trainer = models().trainer(first(), max_epochs=1, **options)
            trainer.fit(models().Regression(), models().batches())
            trainer.save_checkpoint("half-way.ckpt")
            resumed = models().fit(models().Regression(), second(), ckpt_path="half-way.ckpt", **options)
            whole = models().fit(models().Regression(), first(), **options)
            assert resumed.losses == pytest.approx(whole.losses[6:], rel=1e-5)
            torch.testing.assert_close(resumed.state_dict(), whole.state_dict())

    def test_a_policys_state_resumes_bit_for_bit(me):
        def fit(**options):
            return models().fit(models().Regression(), ours(reduction="top-k"), **options)

        for name, strategy in [("with", ours(reduction="top-k")), ("without", ours())]:
            trainer = models().trainer(strategy, max_epochs=1)
            trainer.fit(models().Regression(), models().batches())
            trainer.save_checkpoint(f"{name}-state.ckpt")
        assert fit(ckpt_path="with-state.ckpt").losses == fit().losses[6:]
        with pytest.warns(UserWarning, match="no state of the reduction policy. The policy starts afresh"):
            fit(ckpt_path="without-state.ckpt")

    def test_bf16(me):
        for precision in ("bf16-mixed", "bf16-true"):
            compare(models().Regression, precision=precision, accumulate_grad_batches=2)

    def test_f16_with_a_loss_scaler_that_overflows_at_first(me):
        from lightning.pytorch.plugins import MixedPrecision

        def fit(strategy, scaler):
            plugin = MixedPrecision("16-mixed", "cpu", scaler)
            model = models().fit(models().Regression(), strategy, plugins=plugin, gradient_clip_val=0.5)
            assert 2**8 < scaler.get_scale() < 2**18
            return model

        expected = fit(stock(), torch.amp.GradScaler("cpu", 2.0**18))
        for scaler in (torch.amp.GradScaler, bucketline.GradScaler):
            assert_alike(fit(ours(), scaler("cpu", 2.0**18)), expected)

    def test_manual_optimisation_with_accumulation(me):
        assert steps_of(compare(models().Manual)) == 6

    def test_manual_optimisation_with_a_static_graph(me):
        model = models().fit(models().EveryBatch(), ours(static_graph=True))
        assert_alike(model, models().fit(models().EveryBatch(), stock()))

    def test_two_optimizers_that_take_turns_need_no_flag(me):
        model = models().fit(models().TakingTurns(), ours())
        assert_alike(model, models().fit(models().TakingTurns(), stock(find_unused_parameters=True)))
        assert steps_of(model) == 24

    def test_a_manual_loss_that_reaches_no_parameter_counts_as_zero(me):
        model = models().IdleOnRank1()
        model.reaches_parameters = False
        assert_alike(models().fit(model, ours()), models().fit(models().IdleOnRank1(), stock()))

    def test_a_layer_added_under_manual_optimisation_is_refused(me):
        class Growing(models().EveryBatch):
            def on_train_start(self):
                self.body.append(torch.nn.Linear(16, 16))

        with pytest.raises(RuntimeError, match="wrap the model again"):
            models().fit(Growing(), ours())

    def test_a_communication_hook(me):
        class Hooked(models().Regression):
            def on_train_start(self):
                self.trainer.model.register_comm_hook(None, fp16_compress_hook)

        compare(Hooked)

    def test_the_model_is_unwrapped_and_can_be_validated_and_fitted_again(me):
        def run(strategy):
            model, trainer = models().Regression(), models().trainer(strategy, max_epochs=1)
            trainer.fit(model, models().batches(), models().batches())
            assert trainer.model is model
            trainer.validate(model, models().batches(), verbose=False)
            trainer.fit_loop.max_epochs = 2
            trainer.fit(model, models().batches(), models().batches())
            return model

        assert_alike(run(ours()), run(stock()))

    def test_options_reach_the_wrapper_also_in_a_spawned_process(me):
        strategy = ours(
            bucketing=bucketline.Policy("fine-grained", cap_mb=0),
            reduction="half",
            dashboard="127.0.0.1:0",
            record="run.jsonl",
            broadcast_buffers=False,
        )
        (wrapper,) = models().fit(models().Regression(), pickle.loads(pickle.dumps(strategy))).wrappers
        plan = wrapper.plan()
        assert (plan.bucketing, plan.reduction, len(plan.buckets)) == ("fine-grained", "half", 6)
        assert not wrapper.broadcast_buffers
        assert (wrapper.dashboard_url is not None) == (me.rank == 0)
        assert (me.folder / "run.jsonl").exists()

    def test_the_name_bucketline_under_both_packages(me):
        import lightning_fabric
        import pytorch_lightning

        assert_alike(models().fit(models().Regression(), "bucketline"), models().fit(models().Regression(), stock()))
        ours = bucketline.pytorch_lightning
        assert type(models().trainer("bucketline", pytorch_lightning).strategy) is ours.DDPStrategy
        assert (
            type(lightning_fabric.Fabric(accelerator="cpu", strategy="bucketline", devices=2).strategy)
            is ours.FabricStrategy
        )

    def test_fabric_accumulates_and_resumes_a_policys_state(me):
        train = models().train_with_fabric
        fabric, model, losses = train("bucketline")
        assert losses == pytest.approx(train("ddp")[2], rel=1e-5)
        assert len(fabric.strategy.wrapper_of(model).timings()) == 6

        def lossy(**options):
            return train(bucketline.lightning.FabricStrategy(reduction="top-k"), **options)[2]

        assert lossy(save="fabric.ckpt") + lossy(load="fabric.ckpt") == lossy(epochs=2)

    def test_tensorboard_gets_the_figures_at_lightnings_steps_also_after_a_resume(me):
        from lightning.pytorch.loggers import TensorBoardLogger

        for epochs, checkpoint, steps in [(1, None, [1, 3, 5]), (2, "logged.ckpt", [7, 9, 11])]:
            options = {"logger": TensorBoardLogger(f"logs-{epochs}"), "log_every_n_steps": 2, "max_epochs": epochs}
            trainer = models().trainer(ours(), callbacks=[bucketline.lightning.MetricsCallback()], **options)
            trainer.fit(models().Regression(), models().batches(), ckpt_path=checkpoint)
            trainer.save_checkpoint("logged.ckpt")
            if me.rank == 0:
                times = logged(f"logs-{epochs}")["bucketline/backward_ms"]
                assert [*times] == steps and min(times.values()) > 0

    def test_the_package_pytorch_lightning(me):
        import pytorch_lightning

        strategy = bucketline.pytorch_lightning.DDPStrategy()
        model = models().fit(models().regression(pytorch_lightning)(), strategy, library=pytorch_lightning)
        assert_alike(model, models().fit(models().Regression(), stock()))


def test_the_manuals_script_starts_its_own_ranks(tmp_path):
    (tmp_path / "train.py").write_text(documented("Lightning"))
    environment = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    done = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "distributed_backend=bucketline" in done.stderr
    lines = [json.loads(line) for line in (tmp_path / "run.jsonl").read_text().splitlines()]
    assert [len(line["step"]["ranks"]) for line in lines if "step" in line] == [2] * 8
