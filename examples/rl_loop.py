"""Teaches a model to use the letter e, by a policy gradient. Needs torch and transformers. Arguments: MODEL STEPS"""

import sys

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from logitrt import LLM, SamplingParams

model, num_steps = sys.argv[1:]
policy = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
optimizer = torch.optim.Adam(policy.parameters(), lr=1e-5)
sampling = SamplingParams(n=8, max_tokens=16, temperature=1.0, logprobs=0, ignore_eos=True)

with LLM(model, deterministic=True, seed=0) as llm:
    for _ in range(int(num_steps)):
        result = llm.generate("Once upon a time", sampling)
        prompt, answers = result.prompt_token_ids, [output.token_ids for output in result.outputs]
        sampled = np.array([output.token_logprobs for output in result.outputs])
        llm.reset_prefix_cache()  # so that the rescoring shares no work with the generating
        ratios = np.exp([score.logprobs for score in llm.score(answers, context=prompt)] - sampled)

        llm.sleep(level=2)  # the trainer has the device to itself
        rewards = torch.tensor([float(output.text.count("e")) for output in result.outputs])
        ids = torch.tensor([prompt + answer for answer in answers])
        logits = policy(ids[:, :-1]).logits[:, len(prompt) - 1 :]
        logprobs = logits.log_softmax(-1).gather(-1, ids[:, len(prompt) :, None]).sum((1, 2))
        advantages = rewards - rewards.mean()
        (-advantages @ logprobs).backward()
        optimizer.step()
        optimizer.zero_grad()
        version = llm.update_weights(policy.state_dict())
        llm.wake_up()

        gain = advantages.numpy() @ ([score.sum for score in llm.score(answers, context=prompt)] - sampled.sum(axis=1))
        print(
            f"version {version}: reward {rewards.mean():.2f}, ratio {ratios.min()} to {ratios.max()}, gain {gain:.4f}"
        )
