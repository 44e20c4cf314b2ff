"""An optimizer does not apply gradients that were not reduced, and is left alone in every other case."""

import contextlib
import copy
import gc
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import bucketline
from bucketline import DistributedDataParallel
from bucketline._ddp import unreduced
from bucketline._ddp.comparison import Comparisons
from ranks import assert_same_on_all_ranks, cases_on_ranks, on_ranks
from reference import Tagger, batch, net_loss, small_net, tagger_loss


@contextlib.contextmanager
def waiting(seconds):
    with mock.patch.multiple(unreduced, _WAIT_S=seconds, _FIRST_WAIT_S=seconds):
        yield


def patiently(_):
    """On a busy machine, a rank may be later than the others usually wait."""
    return waiting(30)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def train(me, model, optimizer, steps=2, loss=net_loss):
    for step in range(steps):
        optimizer.zero_grad()
        loss(model, me.rank, step).backward()
        optimizer.step()
    optimizer.zero_grad()


def weights(optimizer):
    return [each.detach().clone() for group in optimizer.param_groups for each in group["params"]]


def assert_refused(optimizer, cause, *arguments, **keywords):
    before = weights(optimizer)
    with pytest.raises(RuntimeError, match=rf"not reduced.*{cause}.*check_replicas=False"):
        optimizer.step(*arguments, **keywords)
    assert all(map(torch.equal, weights(optimizer), before))
    dist.barrier()


def reduce_by_hand(model):
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)


def keep_local(_, bucket):
    (future := torch.futures.Future()).set_result(bucket.buffer())
    return future


class Descent(torch.optim.Optimizer):
    """An optimizer from another package."""

    def __init__(self, model, reduces=False, rate=0.1):
        super().__init__(model.parameters(), {})
        self.reduces, self.rate = reduces, rate

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            change = parameter.grad * self.rate
            if self.reduces:
                dist.all_reduce(change)
            parameter -= change


@cases_on_ranks(around=patiently)
class TestRefused:
    def test_training_through_the_module(me):
        for steps_before in (0, 2):
            wrapped = DistributedDataParallel(small_net())
            optimizer = sgd(wrapped)
            train(me, wrapped, optimizer, steps_before)
            net_loss(wrapped.module, me.rank, 5).backward()
            assert_refused(optimizer, r"0\.weight differs between rank \d and rank \d.*`\.module`")
            assert bool(optimizer.state) == bool(steps_before)
            train(me, wrapped, optimizer)
            assert_same_on_all_ranks(wrapped.parameters())

    def test_a_wrapper_dropped_before_its_first_step(me):
        model = DistributedDataParallel(small_net()).module
        gc.collect()
        optimizer = sgd(model)
        # Equal batches give equal gradients, which must not end the watch.
        train(me, model, optimizer, loss=lambda model, _, step: net_loss(model, 0, step))
        net_loss(model, me.rank, 0).backward()
        assert_refused(optimizer, "dropped before its first step")

    def test_the_last_micro_batch_under_no_sync(me):
        for model, loss in [(small_net(), net_loss), (Tagger(), tagger_loss)]:
            wrapped = DistributedDataParallel(model)
            loss(wrapped, me.rank, 0).backward()
            with wrapped.no_sync():
                loss(wrapped, me.rank, 1).backward()
            assert_refused(torch.optim.SGD([next(model.parameters())], 0.1), "no_sync")

    def test_autograd_grad_put_into_grad(me):
        for through_wrapper in (True, False):
            wrapped = DistributedDataParallel(small_net())
            train(me, wrapped, sgd(wrapped))
            parameters = list(wrapped.parameters())
            loss = net_loss(wrapped if through_wrapper else wrapped.module, me.rank, 0)
            for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
                parameter.grad = gradient
            assert_refused(sgd(wrapped), r"autograd\.grad")

    def test_autograd_grad_added_to_reduced_gradients(me):
        for comes_first in (True, False):
            wrapped = DistributedDataParallel(small_net())
            parameters, output = list(wrapped.parameters()), wrapped(batch(me.rank, 0))
            if not comes_first:
                output.sum().backward(retain_graph=True)
            extra = torch.autograd.grad(output.square().sum(), parameters, retain_graph=True)
            if comes_first:
                output.sum().backward()
            for parameter, gradient in zip(parameters, extra, strict=True):
                parameter.grad += gradient
            assert_refused(sgd(wrapped), r"autograd\.grad")

    def test_a_gradient_set_by_hand_on_a_parameter_that_backward_never_reaches(me):
        model = small_net()
        model.task_weights = nn.Parameter(torch.ones(2))
        wrapped = DistributedDataParallel(model)
        optimizer = sgd(wrapped)
        for is_equal in (False, True, False):
            net_loss(wrapped, me.rank, 0).backward()
            model.task_weights.grad = torch.full((2,), 1.0 if is_equal else float(me.rank == 2))
            optimizer.step() if is_equal else assert_refused(optimizer, r"task_weights.*autograd\.grad")

    def test_an_optimizer_whose_first_changes_agree_by_chance(me):
        wrapped = DistributedDataParallel(small_net())
        optimizer = Descent(wrapped, rate=0)
        optimizer.register_step_post_hook(lambda *_: wrapped.module[0].weight.data.clamp_(-0.2, 0.2))
        net_loss(wrapped.module, me.rank, 0).backward()
        optimizer.step()
        optimizer.rate = 0.1
        assert_refused(optimizer, "module")

    def test_one_parameter_left_out_of_a_reduction_by_hand(me):
        wrapped = DistributedDataParallel(small_net())
        optimizer = sgd(wrapped)
        for step in range(4):
            optimizer.zero_grad()
            with wrapped.no_sync():
                wrapped(batch(me.rank, step)).square().sum().backward()
            for parameter in list(wrapped.parameters())[: 4 if step < 3 else 3]:
                dist.all_reduce(parameter.grad)
            optimizer.step() if step < 3 else assert_refused(optimizer, r"2\.bias")

    def test_a_closure(me):
        wrapped = DistributedDataParallel(small_net())

        def closure():
            wrapped.zero_grad()
            (loss := net_loss(wrapped.module, me.rank, 0)).backward()
            return loss

        assert_refused(sgd(wrapped), "module", closure=closure)
        assert_refused(torch.optim.LBFGS(wrapped.parameters()), "module", closure)

    def test_optimizers_around_other_optimizers(me):
        wrapped = DistributedDataParallel(small_net())
        net_loss(wrapped.module, me.rank, 0).backward()
        assert_refused(ZeroRedundancyOptimizer(wrapped.parameters(), torch.optim.Adam), "module")
        wrapped = DistributedDataParallel(small_net().bfloat16())
        wrapped.module(batch(me.rank, 0).bfloat16()).sin().sum().backward()
        assert_refused(bucketline.MasterWeights(sgd(wrapped)), "module")

    def test_an_optimizer_from_another_package_is_undone(me):
        wrapped = DistributedDataParallel(small_net())
        optimizer = Descent(wrapped, rate=0)
        net_loss(wrapped.module, me.rank, 0).backward()
        optimizer.step()
        optimizer.rate = 0.1
        assert_refused(optimizer, "module")

    def test_a_subclass_whose_base_runs_the_hooks_again(me):
        class Logging(torch.optim.SGD):
            def step(self, closure=None):
                return super().step(closure)

        wrapped = DistributedDataParallel(small_net())
        sgd(wrapped)
        net_loss(wrapped.module, me.rank, 0).backward()
        assert_refused(Logging(wrapped.parameters(), 0.1), "module")

    def test_a_compiled_step(me):
        wrapped = DistributedDataParallel(small_net())
        optimizer = torch.optim.Adam(wrapped.parameters())
        optimizer.step = torch.compile(optimizer.step, backend="eager")
        train(me, wrapped, optimizer)
        net_loss(wrapped.module, me.rank, 0).backward()
        assert_refused(optimizer, "module")

    def test_a_step_after_a_backward_that_raised(me):
        def fail(_):
            raise ValueError

        wrapped = DistributedDataParallel(small_net())
        with wrapped.module[0].weight.register_hook(fail), pytest.raises(ValueError):
            net_loss(wrapped, me.rank, 0).backward()
        assert_refused(sgd(wrapped), "backward raised")

    def test_a_rank_that_comes_after_the_others_have_raised(me):
        wrapped = DistributedDataParallel(small_net())
        net_loss(wrapped.module, me.rank, 0).backward()
        if me.rank == 0:
            dist.barrier()
        assert_refused(sgd(wrapped), "module")
        if me.rank != 0:
            dist.barrier()

    def test_one_rank_alone_adds_a_micro_batch(me):
        wrapped = DistributedDataParallel(small_net())
        optimizer = sgd(wrapped)
        net_loss(wrapped, me.rank, 0).backward()
        if me.rank != 1:
            optimizer.step()
            dist.barrier()
            return
        with wrapped.no_sync(), waiting(0.1):
            net_loss(wrapped, me.rank, 1).backward()
            assert_refused(optimizer, "no other has.*no_sync")


@contextlib.contextmanager
def no_comparison():
    with mock.patch.object(unreduced, "fingerprint", side_effect=AssertionError("gradients were read")):
        yield


@cases_on_ranks(around=lambda _: no_comparison())
class TestOrdinaryStepsCompareNothing:
    def test_accumulating_clipping_and_replacing(me):
        wrapped = DistributedDataParallel(small_net())
        optimizers = [sgd(wrapped.module[0]), sgd(wrapped.module[2])]
        for step in range(3):
            wrapped.zero_grad(set_to_none=step == 1)
            with wrapped.no_sync():
                net_loss(wrapped, me.rank, step).backward()
            net_loss(wrapped, me.rank, step + 10).backward()
            nn.utils.clip_grad_norm_(wrapped.parameters(), 0.1)
            for parameter in wrapped.parameters():
                parameter.grad = parameter.grad.sign()
            for optimizer in optimizers:
                optimizer.step()
        assert_same_on_all_ranks(wrapped.parameters())

    def test_a_gan_with_a_gradient_penalty(me):
        generator, critic = DistributedDataParallel(nn.Linear(6, 6)), DistributedDataParallel(small_net())
        for_generator, for_critic = sgd(generator), sgd(critic)
        for step in range(3):
            for_critic.zero_grad()
            fake = generator(batch(me.rank, step)).detach().requires_grad_()
            score = critic(fake).mean()
            (score + torch.autograd.grad(score, fake, create_graph=True)[0].square().sum()).backward()
            nn.utils.clip_grad_norm_(critic.parameters(), 0.1)
            for_critic.step()
            for_generator.zero_grad()
            critic.module(generator(batch(me.rank, step))).mean().backward()
            for_generator.step()
        assert_same_on_all_ranks([*generator.parameters(), *critic.parameters()])

    def test_a_loss_weighted_by_the_norm_of_a_gradient(me):
        def loss(model, rank, step):
            value = net_loss(model, rank, step)
            return value / torch.autograd.grad(value, list(model.parameters()), retain_graph=True)[0].norm()

        wrapped = DistributedDataParallel(small_net())
        train(me, wrapped, sgd(wrapped), loss=loss)
        assert_same_on_all_ranks(wrapped.parameters())

    def test_zero_with_uneven_inputs(me):
        wrapped = DistributedDataParallel(nn.Linear(6, 3))
        optimizer = ZeroRedundancyOptimizer(wrapped.parameters(), torch.optim.Adam)
        with torch.distributed.algorithms.Join([wrapped, optimizer]):
            train(me, wrapped, optimizer, 2 + me.rank)
        assert_same_on_all_ranks(wrapped.parameters())

    def test_master_weights_under_a_scaler(me):
        wrapped = DistributedDataParallel(small_net().half())
        optimizer, scaler = bucketline.MasterWeights(sgd(wrapped)), bucketline.GradScaler("cpu", init_scale=2.0**18)
        for step in range(8):
            optimizer.zero_grad()
            scaler.scale(wrapped(batch(me.rank, step).half()).float().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
        assert optimizer.state and scaler.get_scale() < 2.0**18

    def test_a_closure_that_is_called_many_times(me):
        wrapped = DistributedDataParallel(small_net())

        def closure():
            wrapped.zero_grad()
            (loss := net_loss(wrapped, me.rank, 0)).backward()
            dist.all_reduce(loss := loss.detach())
            return loss

        torch.optim.LBFGS(wrapped.parameters(), max_iter=3).step(closure)
        assert len(wrapped.timings()) == 3

    def test_an_ignored_parameter(me):
        model = small_net()
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["2.bias"])
        wrapped = DistributedDataParallel(model)
        train(me, wrapped, sgd(wrapped))
        assert_same_on_all_ranks(model[0].parameters())

    def test_a_hook_that_keeps_gradients_local(me):
        wrapped = DistributedDataParallel(small_net())
        wrapped.register_comm_hook(None, keep_local)
        train(me, wrapped, optimizer := sgd(wrapped))
        assert optimizer.state

    def test_a_model_that_is_wrapped_again(me):
        for keeps_first in (True, False):
            first = DistributedDataParallel(model := small_net())
            first = first if keeps_first else None
            wrapped = DistributedDataParallel(model)
            train(me, wrapped, sgd(model))
            assert_same_on_all_ranks(model.parameters())

    def test_a_model_that_is_unwrapped_after_training(me):
        wrapped = DistributedDataParallel(model := small_net())
        train(me, wrapped, optimizer := sgd(model))
        # The graph holds the reducer.
        loss = net_loss(wrapped, me.rank, 0)
        loss.backward()
        del wrapped
        gc.collect()
        before = weights(optimizer)
        train(me, model, optimizer)
        assert not any(map(torch.equal, weights(optimizer), before))

    def test_ranks_that_differ_on_purpose_or_are_alone(me):
        for options in ({"check_replicas": False}, {"process_group": dist.new_subgroups(1)[0]}):
            wrapped = DistributedDataParallel(small_net(), **options)
            train(me, wrapped.module, optimizer := sgd(wrapped))
            assert optimizer.state


def train_with_sam(me, steps, reduces_by_hand):
    class Sharpness(torch.optim.Optimizer):
        def step(self, closure):
            with wrapped.no_sync():
                closure()
            start = copy.deepcopy(wrapped.state_dict())
            for parameter in wrapped.parameters():
                parameter.data += 0.05 * parameter.grad
            with wrapped.no_sync() if reduces_by_hand else contextlib.nullcontext():
                closure()
            wrapped.load_state_dict(start)
            if reduces_by_hand:
                reduce_by_hand(wrapped)
            base.step()

    def closure():
        wrapped.zero_grad()
        net_loss(wrapped, me.rank, 0).backward()

    wrapped = DistributedDataParallel(small_net())
    base, optimizer = sgd(wrapped), Sharpness(wrapped.parameters(), {})
    for _ in range(steps):
        optimizer.step(closure)
    assert_same_on_all_ranks(wrapped.parameters())


@cases_on_ranks(around=patiently)
class TestJudgedByValues:
    def test_gradients_reduced_by_hand(me):
        store = dist.distributed_c10d._get_default_store()
        for model, loss in [(small_net(), net_loss), (Tagger(), tagger_loss)]:
            wrapped = DistributedDataParallel(model)
            optimizer, keys = torch.optim.SGD(model.parameters(), 0.1), []
            for step in range(5):
                optimizer.zero_grad()
                loss(model, me.rank, step).backward()
                reduce_by_hand(model)
                optimizer.step()
                dist.barrier()
                keys.append(store.num_keys())
            assert_same_on_all_ranks(wrapped.parameters())
            assert keys[1] == keys[-1]

    def test_sums_in_each_ranks_own_order(me):
        for dtype in (torch.float32, torch.bfloat16):
            wrapped = DistributedDataParallel(small_net().to(dtype))
            wrapped.module(batch(me.rank, 0).to(dtype)).sin().mean().backward()
            for parameter in wrapped.parameters():
                parts = [torch.empty_like(parameter) for _ in range(me.size)]
                dist.all_gather(parts, parameter.grad)
                parameter.grad = sum(parts[me.rank :] + parts[: me.rank])
            (optimizer := sgd(wrapped)).step()
            assert optimizer.state

    def test_an_optimizer_that_reduces_by_itself(me):
        wrapped = DistributedDataParallel(small_net())
        hooked = sgd(wrapped)
        hooked.register_step_pre_hook(lambda *_: reduce_by_hand(wrapped))
        for optimizer in (Descent(wrapped, reduces=True), hooked):
            with wrapped.no_sync():
                train(me, wrapped, optimizer, 3)
        assert_same_on_all_ranks(wrapped.parameters())

    def test_a_rank_is_late_for_the_steps_in_which_such_an_optimizer_is_tested_again(me):
        def late_loss(model, rank, step):
            time.sleep(0.3 * (rank == 0))
            return net_loss(model, rank, step)

        wrapped = DistributedDataParallel(small_net())
        optimizer = Descent(wrapped, reduces=True)
        with wrapped.no_sync():
            train(me, wrapped, optimizer, 1)
            with waiting(0.05):
                train(me, wrapped, optimizer, 4, late_loss)
        assert_same_on_all_ranks(wrapped.parameters())

    def test_zeros_for_an_unused_parameter_under_a_hook_that_keeps_gradients_local(me):
        model = small_net()
        model.unused = nn.Parameter(torch.ones(2))
        wrapped = DistributedDataParallel(model)
        wrapped.register_comm_hook(None, keep_local)
        net_loss(wrapped, me.rank, 0).backward()
        model.unused.grad = torch.zeros(2)
        (optimizer := sgd(wrapped)).step()
        assert model.unused in optimizer.state

    def test_sam_with_a_local_first_closure(me):
        train_with_sam(me, steps=3, reduces_by_hand=False)

    def test_sam_with_only_local_closures_and_a_reduction_of_its_own(me):
        train_with_sam(me, steps=6, reduces_by_hand=True)

    def test_a_dropped_wrapper_that_lies_in_a_cycle(me):
        wrapped = DistributedDataParallel(model := small_net())
        wrapped.__dict__["itself"] = wrapped
        train(me, wrapped, optimizer := sgd(model))
        gc.collect()
        del wrapped
        before = weights(optimizer)
        train(me, model, optimizer)
        assert not any(map(torch.equal, weights(optimizer), before))

    def test_one_rank_steps_on_zeros_to_make_the_optimizers_state(me):
        wrapped = DistributedDataParallel(small_net())
        optimizer = torch.optim.Adam(wrapped.parameters())
        if me.rank == 0:
            for parameter in wrapped.parameters():
                parameter.grad = torch.zeros_like(parameter)
            optimizer.step()
        net_loss(wrapped.module, me.rank, 0).backward()
        reduce_by_hand(wrapped)
        optimizer.step()
        assert optimizer.state

    def test_rank_0_trains_on_alone_while_the_wrapper_lives(me):
        wrapped = DistributedDataParallel(small_net())
        train(me, wrapped, optimizer := sgd(wrapped))
        if me.rank == 0:
            with (
                waiting(1.5),
                mock.patch.object(Comparisons, "_post", autospec=True, side_effect=Comparisons._post) as post,
            ):
                train(me, wrapped.module, optimizer, 20)
            assert post.call_count == 1
        dist.barrier()

    def test_a_rank_that_is_late_once_does_not_end_the_watch(me):
        wrapped = DistributedDataParallel(small_net())
        train(me, wrapped, optimizer := sgd(wrapped))
        net_loss(wrapped.module, me.rank, 0).backward()
        reduce_by_hand(wrapped)
        for turn in range(me.size):
            with waiting(0.01):
                optimizer.step() if turn == me.rank else None
            dist.barrier()
        net_loss(wrapped.module, me.rank, 1).backward()
        assert_refused(optimizer, "module")


@on_ranks(backend=None)
def test_a_rank_trains_on_after_the_others_and_the_store_have_gone(me):
    port = me.folder / "port"
    if me.rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        (me.folder / "draft").write_text(str(store.port))
        (me.folder / "draft").rename(port)
    else:
        while not port.exists():
            time.sleep(0.01)
        store = dist.TCPStore("127.0.0.1", int(port.read_text()))
    dist.init_process_group("gloo", store=store, rank=me.rank, world_size=me.size)
    wrapped = DistributedDataParallel(small_net())
    train(me, wrapped, optimizer := sgd(wrapped))
    dist.barrier()
    if me.rank == 1:
        with pytest.raises(dist.DistError):
            store.wait(["never set"])
        before = weights(optimizer)
        train(me, wrapped.module, optimizer)
        assert not any(map(torch.equal, weights(optimizer), before))
    else:
        dist.destroy_process_group()
        del wrapped, store
        gc.collect()
