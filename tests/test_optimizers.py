"""Muon, 8-bit AdamW under FSDP and the newer schedules, each beside its library's own."""

import pytest
import torch
import transformers
from launch import CAUSAL_LM, logged, on_ranks, refused, train, weights
from text_cases import ROWS, causal_terms, load, mean_loss, prepare_case
from transformers import optimization

import rawloop as rl


@pytest.fixture
def flags(translate_flags, tmp_path):
    return prepare_case("causal_lm", translate_flags, tmp_path)[1]


@pytest.mark.parametrize(("ranks", "fsdp"), [(1, False), (2, True)])
def test_muon_trains_the_hidden_matrices_and_adamw_the_rest(ranks, fsdp, flags):
    flags |= {"optim": "muon", "max_steps": 3, "warmup_steps": None, "lr_scheduler_type": "constant", "fsdp": fsdp}
    train(CAUSAL_LM, flags | {"disable_dropout": True, "max_grad_norm": 0, "adam_epsilon": 1e-3}, ranks)
    model, tokenizer, _ = load(flags["model_name_or_path"], transformers.AutoModelForCausalLM)
    start = {name: weight.clone() for name, weight in model.state_dict().items()}
    matrices, others = ([w for name, w in model.named_parameters() if ("proj" in name) == kind] for kind in (1, 0))
    muon = torch.optim.Muon(matrices, 1e-2, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(others, 1e-2, eps=1e-3, weight_decay=0)
    for step in range(3):
        rows = [ROWS[row] for row in rl.step_rows(step, size=len(ROWS), batch_size=7, seed=42)]
        mean_loss(causal_terms, model, tokenizer, None, rows).backward()
        muon.step(), adamw.step(), model.zero_grad()
    for name, actual in weights(flags["output_dir"] / "model").items():  # Muon works in bf16
        assert (actual - model.state_dict()[name]).norm() < 0.08 * (actual - start[name]).norm(), name


def compare_with_bitsandbytes():
    from bitsandbytes.optim import AdamW8bit

    _, _, device = rl.ddp_setup()
    nets = []
    for sharded in (False, True):
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Linear(512, 33), torch.nn.Linear(33, 4))
        net = rl.shard(net, device) if sharded else net
        optimizer = (rl.adamw_8bit if sharded else AdamW8bit)(rl.decay_param_groups(net, 0.1), lr=1e-2)
        for _ in range(4):
            net(torch.randn(8, 512)).square().sum().backward()
            optimizer.step(), optimizer.zero_grad()
        nets.append(net)
    assert optimizer.state[net[0].weight]["exp_avg"].dtype == torch.uint8
    torch.testing.assert_close([w.full_tensor() for w in net.parameters()], [*nets[0].parameters()], atol=1e-5, rtol=0)


def test_sharded_8_bit_adamw_makes_bitsandbytes_update():
    pytest.importorskip("bitsandbytes")
    on_ranks(2, compare_with_bitsandbytes)


@pytest.mark.parametrize("kind", ["cosine", "warmup_stable_decay"])
def test_a_floor_and_a_late_decay_give_the_rates_of_transformers(kind, flags):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-2)
    if kind == "cosine":
        schedule = optimization.get_cosine_with_min_lr_schedule_with_warmup(optimizer, 2, 10, min_lr_rate=0.1)
    else:
        schedule = optimization.get_wsd_schedule(optimizer, 2, 4, 10, decay_type="linear", min_lr_ratio=0.1)
        flags["decay_ratio"] = 0.4
    train(CAUSAL_LM, flags | {"lr_scheduler_type": kind, "min_lr_ratio": 0.1, "max_steps": 10})
    rates = [rate for _, rate in logged(flags["output_dir"], "learning_rate")]
    assert rates[2:] == pytest.approx([1e-2 * schedule.lr_lambdas[0](step) for step in range(2, 10)])


def test_eval_on_start_scores_the_starting_weights_once(flags):
    flags |= {"eval_on_start": True, "max_steps": 2}
    assert "needs evaluation data" in refused(CAUSAL_LM, flags)
    train(CAUSAL_LM, (flags := flags | {"eval_data_path": flags["data_path"]}) | {"stop_after_step": 1})
    train(CAUSAL_LM, flags)
    start = mean_loss(causal_terms, *load(flags["model_name_or_path"], transformers.AutoModelForCausalLM), ROWS).item()
    (first, loss), (last, _) = logged(flags["output_dir"], "eval_loss")
    assert (first, loss, last) == (0, pytest.approx(start, rel=1e-5), 2)
