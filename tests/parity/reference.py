"""The algorithms once more, on plain transformers and peft, one sequence at a time.

Nothing here imports rllib_llm. An episode is a row of a rollout file.
"""

import re
from pathlib import Path

import peft
import torch
import transformers
from torch import nn


def load(folder):
    """A model's folder or an adapter's."""
    if Path(folder, "adapter_config.json").exists():
        base = load(peft.PeftConfig.from_pretrained(folder).base_model_name_or_path)
        wrapper = peft.PeftModel.from_pretrained(base, folder, is_trainable=True)
        return wrapper.get_base_model().eval()
    [declared] = transformers.AutoConfig.from_pretrained(folder).architectures
    model, report = getattr(transformers, declared).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    return model.eval()


def predict(model, episode, temperature):
    """For each sampled token, the log-probs of the whole vocabulary and the last hidden state."""
    outputs = model(torch.tensor([episode["token_ids"][:-1]]), output_hidden_states=True)
    sampled = torch.tensor(episode["loss_mask"][1:])
    logprobs = (outputs.logits[0, sampled] / temperature).log_softmax(-1)
    return logprobs, outputs.hidden_states[-1][0, sampled]


def sampled_tokens(episode):
    return torch.tensor(episode["token_ids"])[torch.tensor(episode["loss_mask"])]


def chosen(logprobs, episode):
    return logprobs.gather(1, sampled_tokens(episode)[:, None])[:, 0]


@torch.no_grad()
def logprobs_of(model, episode, temperature):
    return chosen(predict(model, episode, temperature)[0], episode)


def standardised(values):
    return (values - values.mean()) / (values.std() + 1e-6)


class Reference(nn.Module):
    """Its parameters have the names that a checkpoint gives them."""

    def __init__(self, config, initial_weights, peft_arguments):
        super().__init__()
        self.config = config
        self.model = load(config.model_id)
        self.initial_model = load(config.model_id) if config.kl_coeff else None
        self.teacher = load(config.teacher_model_id) if config.teacher_model_id else None
        for frozen in filter(None, (self.initial_model, self.teacher)):
            frozen.requires_grad_(False)
        if config.lora_rank:
            self._add_adapter(initial_weights, peft_arguments)
        for part in self.model.base_model.children():
            if (
                "vision_config" in self.model.config.sub_configs
                and part is not self.model.get_decoder()
            ):
                part.requires_grad_(False)  # a vision tower, or its projector
        groups = [{"params": [w for w in self.model.parameters() if w.requires_grad]}]
        if config.advantage == "gae":
            self.value_head = nn.Linear(self.model.config.get_text_config().hidden_size, 1)
            nn.init.zeros_(self.value_head.weight)
            nn.init.zeros_(self.value_head.bias)
            groups.append({"params": list(self.value_head.parameters()), "lr": config.vf_lr})
        self.optimizer = torch.optim.AdamW(
            groups, config.lr, config.adam_betas, weight_decay=config.weight_decay
        )

    def _add_adapter(self, initial_weights, peft_arguments):
        """Only its random half is taken from the run."""
        rank = self.config.lora_rank
        arguments = {"target_modules": self.config.lora_target_modules} | peft_arguments
        lora = peft.LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, **arguments)
        peft.get_peft_model(self.model, lora).eval()
        for name, weight in self.trained_weights().items():
            if re.search("lora_A|lora_embedding_B", name) and name in initial_weights:
                weight.data.copy_(initial_weights[name])

    def trained_weights(self):
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def gradient(self, episodes):
        """The gradient of one on-policy step after clipping, and its norm before."""
        self.zero_grad(set_to_none=True)
        self._loss_per_token(episodes).mean().backward()
        weights = self.trained_weights()
        norm = nn.utils.clip_grad_norm_(weights.values(), self.config.grad_clip)
        gradient = {
            n: torch.zeros_like(w) if w.grad is None else w.grad for n, w in weights.items()
        }
        return gradient, norm.item()

    def step(self, gradient):
        for name, weight in self.trained_weights().items():
            weight.grad = gradient[name]
        self.optimizer.step()

    def _loss_per_token(self, episodes):
        config = self.config
        everything, hidden = zip(
            *(predict(self.model, episode, config.temperature) for episode in episodes), strict=True
        )
        logprobs = torch.cat(list(map(chosen, everything, episodes)))
        loss = config.entropy_coeff * torch.cat(
            [(each.exp() * each).sum(-1) for each in everything]
        )
        if config.advantage == "grpo":
            advantages = self._group_advantages(episodes)
        elif config.advantage == "distillation":
            advantages = self._frozen_logprobs(self.teacher, episodes) - logprobs
        else:
            values = [self.value_head(nn.functional.layer_norm(h, h.shape[1:])) for h in hidden]
            returns = torch.cat(list(map(self._lambda_returns, values, episodes)))
            errors = returns - torch.cat(values)[:, 0]
            advantages = standardised(errors)
            loss = loss + config.vf_loss_coeff * errors**2 / 2
        if config.kl_coeff:
            log_ratio = self._frozen_logprobs(self.initial_model, episodes) - logprobs
            loss = loss + config.kl_coeff * (log_ratio.exp() - log_ratio - 1)
        # On policy the ratio is 1, so the clipped loss has the gradient of REINFORCE.
        policy_loss = -advantages.detach() * logprobs
        if config.importance_cap:
            policy_loss = policy_loss * self.importance(episodes)[0]
        is_kept = self.importance(episodes)[1] if config.importance_mask else 1
        return is_kept * (loss + policy_loss)

    def importance(self, episodes):
        """Each token's ratio of learner to sampler after the cap and the mask, and the mask."""
        sampler = torch.tensor([logprob for each in episodes for logprob in each["logprobs"]])
        ratios = (self._frozen_logprobs(self.model, episodes) - sampler).exp()
        low, high = self.config.importance_mask or (0, torch.inf)
        is_kept = (low <= ratios) & (ratios <= high)
        return is_kept * ratios.clamp(max=self.config.importance_cap or torch.inf), is_kept

    def _frozen_logprobs(self, model, episodes):
        return torch.cat([logprobs_of(model, each, self.config.temperature) for each in episodes])

    def _group_advantages(self, episodes):
        """An episode with several rows counts once in its group."""
        distinct = {episode["episode_id"]: episode for episode in episodes}
        scores = torch.tensor([episode["score"] for episode in distinct.values()])
        groups = torch.tensor([episode["group_id"] for episode in distinct.values()])
        for group in groups.unique():
            scores[groups == group] = standardised(scores[groups == group])
        scores = scores[[list(distinct).index(episode["episode_id"]) for episode in episodes]]
        return scores.repeat_interleave(torch.tensor([sum(e["loss_mask"]) for e in episodes]))

    def _lambda_returns(self, values, episode):
        """The only reward is the score, on the last token."""
        gamma, lambda_ = self.config.gamma, self.config.lambda_
        returns = [episode["score"]]
        for next_value in reversed(values[1:, 0].tolist()):
            returns.insert(0, gamma * ((1 - lambda_) * next_value + lambda_ * returns[0]))
        return torch.tensor(returns)
