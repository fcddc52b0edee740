"""What Transformers answers with a checkpoint, for engines whose weights are in question."""

import torch
from transformers import AutoModelForCausalLM

from rig.prompts import tokens_of


class Oracle:
    def __init__(self, folder):
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def gave(self, prompt, answer):
        return self.error(prompt, answer) < 1e-3

    def error(self, prompt, answer):
        """How far any of the answer's logprobs is from its token's, or from the likeliest one's."""
        tokens = tokens_of(answer)
        with torch.inference_mode():
            logits = self._model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        logprobs = logits.log_softmax(-1)
        reported = torch.tensor(answer["choices"][0]["logprobs"]["token_logprobs"])
        chosen, best = logprobs[range(len(tokens)), tokens], logprobs.max(-1).values
        return max(float((reported - one).abs().max()) for one in (chosen, best))
